"""The decorators that compile kernels.

A public kernel is a `make_jitable` function that validates shapes and allocates, around `compile_kernel` loops and
matrix products. Called from Python, it allocates and multiplies through NumPy. Called from jitted code, it is
compiled whole. No kernel keeps arrays on the stack, so all run on threads with small stacks.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
from numba.extending import register_jitable


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a serial function that releases the GIL, and cache it on disk if a cache directory is writable."""
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc"}}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # Numba found no writable cache directory.
        return cast(Function, numba.njit(**options)(function))


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline a small function into the compiled functions that call it."""
    return cast(Function, numba.njit(inline="always")(function))


def make_jitable[Function: Callable[..., Any]](function: Function) -> Function:
    """Allow jitted code to call a Python function."""
    return cast(Function, register_jitable(function))
