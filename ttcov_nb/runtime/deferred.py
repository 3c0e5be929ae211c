"""A lazily evaluated value."""

from collections.abc import Callable


class Deferred[Value]:
    """A value, or a function that computes it on first access. Pickling keeps only a value that was computed."""

    def __init__(self, source: Value | Callable[[], Value] | None) -> None:
        self._source = source
        self.is_available = source is not None

    @property
    def computed_value(self) -> Value | None:
        return None if callable(self._source) else self._source

    def get(self) -> Value:
        """Return the value, and release the function that computed it."""
        source = self._source
        assert source is not None
        value = source() if callable(source) else source
        self._source = value
        return value

    def __reduce__(self) -> tuple[type, tuple[Value | None]]:
        return Deferred, (self.computed_value,)
