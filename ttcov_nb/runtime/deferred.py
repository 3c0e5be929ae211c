"""A lazily evaluated value."""

from collections.abc import Callable


class Deferred[Value]:
    """A value, or a function that computes it on first access. Pickling evaluates the function."""

    def __init__(self, source: Value | Callable[[], Value]) -> None:
        self._source = source

    def get(self) -> Value:
        """Return the value, and release the function that computed it."""
        source = self._source
        value = source() if callable(source) else source
        self._source = value
        return value

    def __reduce__(self) -> tuple[type, tuple[Value]]:
        return Deferred, (self.get(),)
