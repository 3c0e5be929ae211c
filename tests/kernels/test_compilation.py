"""The kernels inside jitted code, on threads, and where Numba cannot compile or cache."""

import json
import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
import reference
from examples import create_array
from numpy.testing import assert_allclose, assert_array_equal

import ttcov_nb as tt
from ttcov_nb.kernels import (
    kron_matvec,
    mode_product,
    pack,
    partial_trace,
    rearrange,
    train_matvec,
    unfold,
    unrearrange,
)

pytestmark = pytest.mark.slow

NOTEBOOK_PATH = Path(__file__).parents[2] / "notebooks" / "4_kernels_and_dask.ipynb"


def run_script(script, **environment):
    process = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True, timeout=900
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@numba.njit
def call_matrix_kernels(S, M):
    Y = rearrange(S, 2, 3, 2)
    traces = partial_trace(S, 2, 3, 2, (0, 2)), partial_trace(S, 2, 3, 2, ())
    return unrearrange(Y), unfold(Y, 1), mode_product(Y, M, 1), traces[0], traces[1], pack(S, 2, 3, 2)[1]


@pytest.mark.parametrize("storage", ["f4", "read-only", "strided"])
def test_jitted_kernels_match_python_kernels(storage):
    S = create_array((12, 12), storage)
    M = create_array((2, 9), "f8")
    for actual, expected in zip(call_matrix_kernels(S, M), call_matrix_kernels.py_func(S, M)):
        assert actual.dtype == expected.dtype
        assert_array_equal(actual, expected)
    with pytest.raises(ValueError, match="S must have shape"):
        call_matrix_kernels(create_array((11, 12), storage), M)


@pytest.mark.parametrize("integer_type", [np.uint8, np.int8, np.uint64])
def test_jitted_mode_lengths_do_not_overflow(integer_type):
    S = create_array((200, 200), "f8")
    jitted = numba.njit(lambda S, p, q, r: rearrange(S, p, q, r))
    assert_array_equal(jitted(S, *map(integer_type, (20, 5, 2))), reference.rearrange(S, 20, 5, 2))
    with pytest.raises(ValueError, match="S must have shape"):  # In eight bits, 19 * 8 * 3 overflows to 200.
        jitted(S, *map(integer_type, (19, 8, 3)))


def test_jitted_kernels_reject_invalid_arguments():
    x = np.ones((2, 2, 2))
    with pytest.raises(ValueError, match="overlap"):
        numba.njit(lambda A, x: kron_matvec(A, A, A, x, x))(np.eye(2), x)
    with pytest.raises(numba.TypingError, match=r"U must have 3 axes.*from_factors"):
        numba.njit(lambda U, W, V, x: train_matvec(U, W, V, x))(*tt.hardtth(np.ones((4, 4, 4)), 1), x)


def test_notebook_hardtth_matches_library():
    cells = ["".join(cell["source"]) for cell in json.loads(NOTEBOOK_PATH.read_text())["cells"]]
    (source,) = (cell for cell in cells if "def run_hardtth" in cell)
    namespace = {"np": np, "numba": numba, "mode_product": mode_product, "unfold": unfold}
    exec(source, namespace)
    Y, _ = tt.simulate.noisy_tensor((4, 3, 5), (2, 3), noise=1.0, seed=0)
    for n_iter in (0, 1, 10):
        actual = np.einsum("aj,jbk,ck->abc", *namespace["run_hardtth"](Y, 3, 4, n_iter))
        expected = np.einsum("aj,jbk,ck->abc", *tt.hardtth(Y, (3, 4), n_iter))
        assert_allclose(actual, expected, atol=1e-9 * np.abs(expected).max())


SMALL_STACK_SCRIPT = """
import ctypes, numba, numpy as np
from ttcov_nb.kernels import *

@numba.njit
def call_kernels(S, U, W, X, outs):
    rearrange(S, 6, 6, 6, out=outs[0])
    unrearrange(outs[0], out=outs[1])
    unfold(X[0], 1, out=outs[2])
    mode_product(X[0], U[0], 1, out=outs[3])
    partial_trace(S, 6, 6, 6, (0, 2), out=outs[4])
    kron_matvec(U[0], U[1], U[0], X[0], out=outs[5])
    train_matvec(U, W, U, X, out=outs[6])
    mode_gram(X, 1, out=outs[7])
    pack(S, 6, 6, 6, out=outs[8])

@numba.njit(parallel=True)
def call_in_parallel(S, U, W, X, outs_by_thread):
    for i in numba.prange(len(outs_by_thread)):
        call_kernels(S, U, W, X, outs_by_thread[np.int64(i)])

# Numba starts its threads at the first parallel call, with glibc's default stack size.
libc = ctypes.CDLL(None)
attributes = ctypes.create_string_buffer(256)
assert libc.pthread_attr_init(attributes) == 0
assert libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(128 * 1024)) == 0
assert libc.pthread_setattr_default_np(attributes) == 0

rng = np.random.default_rng(0)
shapes = [(216, 216), (2, 6, 6), (2, 2, 6, 6), (400, 6, 6, 6)]
S, U, W, X = (rng.normal(size=shape) + 1j * rng.normal(size=shape) for shape in shapes)
expected = (
    rearrange(S, 6, 6, 6), S, unfold(X[0], 1), mode_product(X[0], U[0], 1), partial_trace(S, 6, 6, 6, (0, 2)),
    kron_matvec(U[0], U[1], U[0], X[0]), train_matvec(U, W, U, X), mode_gram(X, 1),
    np.concatenate([block.ravel() for block in pack(S, 6, 6, 6)]),
)
outs_by_thread = tuple(tuple(map(np.zeros_like, expected)) for _ in range(4))
call_in_parallel(S, U, W, X, numba.typed.List(outs_by_thread))
for outs in outs_by_thread:
    for actual, result in zip(outs, expected):
        np.testing.assert_allclose(actual, result, atol=1e-9)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="sets the default stack size through glibc")
def test_every_kernel_runs_inside_prange_on_128_kib_stacks():
    run_script(SMALL_STACK_SCRIPT, NUMBA_THREADING_LAYER="workqueue", NUMBA_NUM_THREADS="2", OPENBLAS_NUM_THREADS="1")


ALLOCATION_SCRIPT = """
import numba, numpy as np
from numba.core.runtime import rtsys
from ttcov_nb.kernels import *

@numba.njit
def call_kernels(S, x, outs, repeat_count):
    for _ in range(repeat_count):
        rearrange(S, 3, 3, 3, out=outs[0])
        unrearrange(outs[0], out=outs[1])
        unfold(x, 1, out=outs[2])
        mode_product(x, x[0], 1, out=outs[3])
        partial_trace(S, 3, 3, 3, (0, 2), out=outs[4])

outs = tuple(np.empty(shape) for shape in [(9, 9, 9), (27, 27), (3, 9), (3, 3, 3), (3, 3)])
counts = []
for repeat_count in (1, 1, 50):
    call_kernels(np.eye(27), np.ones((3, 3, 3)), outs, repeat_count)
    counts.append(rtsys.get_allocation_stats().alloc)
assert counts[2] - counts[1] == counts[1] - counts[0] > 0, counts
"""


def test_kernels_without_workspace_do_not_allocate_with_out():
    run_script(ALLOCATION_SCRIPT, NUMBA_NRT_STATS="1")


def test_fit_without_jit_matches_compiled_fit():
    script = """
import json, warnings, numpy as np, ttcov_nb as tt
warnings.simplefilter("error", RuntimeWarning)
X = tt.simulate.tensor_train(40, (2, 3, 4), (2, 2), seed=0).samples
X[3, 1, 2, 0] = np.nan
models = [tt.fit(X, (2, 2), method) for method in ("regularized", "kronecker", "hardtth", "tucker")]
models.append(tt.fit_covariance(np.eye(24), (2, 3, 4), "threshold", n_samples=100))
assert np.isfinite(models[0].impute(X[3])).all()
print(json.dumps([model.to_dense().tolist() for model in models]))
"""
    expected = json.loads(run_script(script, NUMBA_DISABLE_JIT="0"))
    actual = json.loads(run_script(script, NUMBA_DISABLE_JIT="1"))
    for actual_matrix, expected_matrix in zip(actual, expected, strict=True):
        assert reference.compute_relative_error(actual_matrix, np.array(expected_matrix)) < 1e-6


def fit_variance(seed):
    return tt.fit(tt.simulate.tensor_train(300, (6, 7, 8), (2, 2), seed=seed).samples).variance()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fits_are_identical_across_threads_and_forks():
    expected = [fit_variance(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as executor:
        assert_array_equal(list(executor.map(fit_variance, range(4))), expected)
    if "fork" in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert_array_equal(pool.map_async(fit_variance, range(4)).get(timeout=120), expected)


def test_import_succeeds_without_writable_cache_directory(tmp_path):
    package = shutil.copytree(Path(tt.__file__).parent, tmp_path / "ttcov_nb", ignore=shutil.ignore_patterns("__py*"))
    # A regular file at the path prevents even root from creating the directory.
    (package / "kernels" / "__pycache__").touch()
    (tmp_path / "home").touch()
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": str(tmp_path / "home")}
    script = "import numpy, ttcov_nb as tt; print(tt.__file__, tt.kernels.rearrange(numpy.eye(8), 2, 2, 2).sum())"
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.stdout.split() == [str(package / "__init__.py"), "8.0"], process.stderr
