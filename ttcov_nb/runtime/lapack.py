"""SciPy's BLAS and LAPACK, called without the GIL. SciPy's Python wrappers hold it, which serializes threads."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import scipy
from numba.extending import get_cython_function_address

from . import Array

_PREFIX_BY_TYPE_CODE = {"f": "s", "d": "d", "F": "c", "D": "z"}


@cache
def get_integer_type() -> type[ctypes.c_int32 | ctypes.c_int64]:
    """Return the integer type of ``scipy.linalg.cython_lapack``, which has 64 bits in an ILP64 build of SciPy."""
    blas_build = scipy.show_config(mode="dicts")["Build Dependencies"]["blas"]
    return ctypes.c_int64 if blas_build["cython blas ilp64"] else ctypes.c_int32


@cache
def _load_routine(library: str, name: str) -> Any:
    return ctypes.CFUNCTYPE(None)(get_cython_function_address(f"scipy.linalg.cython_{library}", name))


def _call_routine(library: str, name: str, arguments: Sequence[bytes | int | Array], *outputs: Any) -> None:
    pointers: list[Any] = []
    for argument in arguments:
        if isinstance(argument, bytes):
            pointers.append(argument)
        elif isinstance(argument, int):
            pointers.append(ctypes.byref(get_integer_type()(argument)))
        else:
            buffer = (ctypes.c_char * 0).from_buffer(argument.data)  # Rejects strided and read-only arrays.
            pointers.append(ctypes.byref(buffer))
    first_array = next(argument for argument in arguments if isinstance(argument, np.ndarray))
    _load_routine(library, _PREFIX_BY_TYPE_CODE[first_array.dtype.char] + name)(*pointers, *outputs)


def call_lapack(name: str, *arguments: bytes | int | Array) -> None:
    """Call a routine such as ``"potrf"`` with all its arguments except ``info``; raise LinAlgError if that is not 0.

    The arrays must be writable and C-contiguous, and the first one's dtype selects the precision. LAPACK reads them as
    their transposes, and writes in place.
    """
    info = get_integer_type()()
    _call_routine("lapack", name, arguments, ctypes.byref(info))
    check_lapack_status(name, info.value)


def call_blas(name: str, *arguments: bytes | int | Array) -> None:
    """Call a routine such as ``"trsm"``, with arrays as for `call_lapack`. A scalar factor is an array too."""
    _call_routine("blas", name, arguments)


def check_lapack_status(name: str, info: int) -> None:
    """Raise LinAlgError unless the routine ``name`` returned ``info == 0``."""
    if name == "potrf" and info > 0:
        raise np.linalg.LinAlgError(f"LAPACK's potrf failed with info={info}: the matrix is not positive definite")
    if info != 0:
        raise np.linalg.LinAlgError(f"LAPACK's {name} failed with info={info}")
