"""Threads, memory limits, progress reporting and the type aliases that every layer uses."""

from typing import Any

from numpy.typing import NDArray

type Array = NDArray[Any]
type Shape = tuple[int, int, int]
type Ranks = tuple[int, int]
