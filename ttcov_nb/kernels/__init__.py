"""Numba kernels, callable from Python and from your own ``@njit`` and ``prange`` code.

Every kernel is serial and releases the GIL. It checks shapes, takes real or complex, read-only and strided arrays,
and keeps single precision single. Modes count from 0. Each takes ``out=``, a C-contiguous array of the result's
shape and dtype that overlaps no input.
"""

from .matvec import kron_matvec, train_matvec
from .parity import pack
from .products import mode_gram, mode_product, unfold
from .rearrangement import partial_trace, rearrange, unrearrange

__all__ = [
    "kron_matvec",
    "mode_gram",
    "mode_product",
    "pack",
    "partial_trace",
    "rearrange",
    "train_matvec",
    "unfold",
    "unrearrange",
]
