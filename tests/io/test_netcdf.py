"""Atomic writes, and the rejection of damaged files."""

import multiprocessing
import os
import re
import subprocess
import sys
import threading
import time

import netCDF4
import numpy as np
import pytest
import xarray as xr
from examples import make_dataset, make_smooth_fields
from numpy.testing import assert_array_equal

import ttcov_nb as tt
from ttcov_nb.io import netcdf
from ttcov_nb.io.netcdf import replace_atomically

X = make_smooth_fields(30, (3, 4, 5))
MODEL = tt.fit(X)
VERSION = "ttcov_format_version"
CONTENTS = {
    "real": (("x", "y"), np.arange(6.0).reshape(3, 2).T.astype(">f8")),
    "complex": (("x",), np.array([1j, np.nan])),
    "integer": (("y",), np.arange(3, dtype="i1")),
    "empty": (("z",), np.zeros(0)),
}
ATTRS = {VERSION: 3, "text": "é", "blank": ""}

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, flock and resource limits")


def open_for_editing(path):
    """The netCDF library appends only to files that it wrote to disk itself, so this rewrites the file first."""
    dataset = xr.load_dataset(path, decode_cf=False)
    dataset.to_netcdf(path, encoding={name: {"_FillValue": None} for name in dataset.variables})
    return netCDF4.Dataset(path, "a")


@pytest.fixture
def model_path(tmp_path):
    MODEL.save(tmp_path / "model.nc")
    return tmp_path / "model.nc"


@pytest.fixture
def contents_path(tmp_path):
    netcdf.write(tmp_path / "contents.nc", CONTENTS, ATTRS)
    return tmp_path / "contents.nc"


def test_contents_round_trip(contents_path):
    arrays, attrs = netcdf.read(contents_path, VERSION)
    assert attrs == ATTRS
    assert sorted(arrays) == sorted(CONTENTS)
    for name, (_, expected) in CONTENTS.items():
        assert_array_equal(arrays[name], expected)


@pytest.mark.parametrize(
    "edit",
    [
        lambda file: file["real"].__setitem__((0, 0), 1e-300),
        lambda file: file.setncattr("text", "e"),
        lambda file: file.setncattr(VERSION, 2),
        lambda file: file.delncattr("blank"),
        lambda file: file.delncattr("ttcov_sha256"),
        lambda file: file.renameVariable("integer", "other"),
    ],
    ids=["value", "attribute", "version", "deleted attribute", "deleted digest", "variable name"],
)
def test_edited_file_fails_its_digest(edit, contents_path):
    with open_for_editing(contents_path) as file:
        edit(file)
    with pytest.raises(ValueError, match="no valid digest"):
        netcdf.read(contents_path, VERSION)


@pytest.mark.parametrize("version", [1, 2])
def test_old_formats_need_no_digest(version, contents_path):
    with open_for_editing(contents_path) as file:
        file.setncattr(VERSION, version)
        file.delncattr("ttcov_sha256")
    assert netcdf.read(contents_path, VERSION)[1][VERSION] == version


def test_damaged_chunk_index_never_loads_as_another_model(model_path):
    content = model_path.read_bytes()
    messages = []
    for node in re.finditer(b"TREE", content):
        damaged = bytearray(content)
        damaged[node.start() + 36] ^= 4
        model_path.write_bytes(damaged)
        try:
            loaded = tt.load(model_path)
        except ValueError as error:
            messages.append(str(error))
        else:
            assert_array_equal(loaded.to_dense(), MODEL.to_dense())
            assert_array_equal(loaded.mean, MODEL.mean)
    assert any("no valid digest" in message for message in messages)


def test_truncated_or_corrupt_file_raises(model_path):
    content = model_path.read_bytes()
    flipped = bytearray(content)
    flipped[content.index(MODEL.mean.tobytes()[:16]) + 3] ^= 1
    for damaged in (content[: len(content) // 2], content[:-1], b"", b"text", flipped):
        model_path.write_bytes(damaged)
        with pytest.raises(ValueError, match="truncated or damaged"):
            tt.load(model_path)


def test_missing_foreign_or_newer_file_raises(model_path, tmp_path):
    with pytest.raises(FileNotFoundError):
        tt.load(tmp_path / "missing.nc")
    make_dataset(X).to_netcdf(tmp_path / "data.nc")
    with pytest.raises(ValueError, match="not a ttcov_nb model"):
        tt.load(tmp_path / "data.nc")
    with open_for_editing(model_path) as file:
        file.setncattr(VERSION, 99)
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        tt.load(model_path)


def test_failed_write_leaves_existing_file_unchanged(contents_path):
    content = contents_path.read_bytes()
    with pytest.raises(OSError, match="cannot save to"):
        netcdf.write(contents_path, CONTENTS | {" illegal name": CONTENTS["real"]}, ATTRS)
    assert contents_path.read_bytes() == content
    assert list(contents_path.parent.iterdir()) == [contents_path]


@pytest.mark.slow
@requires_linux
def test_failed_write_reports_system_error(model_path):
    content = model_path.read_bytes()
    code = """
import resource, ttcov_nb as tt
model = tt.load("model.nc")
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
try:
    model.save("model.nc")
except OSError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=model_path.parent, capture_output=True, text=True)
    assert "File too large" in result.stdout
    assert model_path.read_bytes() == content
    assert list(model_path.parent.iterdir()) == [model_path]


@requires_linux
def test_save_replaces_only_regular_writable_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "protected").write_text("content")
    (tmp_path / "protected").chmod(0o444)
    for name, message in (("pipe", "not a regular file"), ("protected", "read-only"), (".", "is a directory")):
        with pytest.raises(OSError, match=message):
            MODEL.save(tmp_path / name)
    assert (tmp_path / "protected").read_text() == "content"


@requires_linux
def test_file_locked_by_another_process_loads(model_path):
    code = "import fcntl; file = open('model.nc'); fcntl.flock(file, fcntl.LOCK_EX); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=model_path.parent, **pipes) as process:
        process.stdout.readline()
        assert tt.load(model_path).ranks == MODEL.ranks
        process.communicate(b"\n")


@requires_linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_child_forked_during_a_load_can_load(model_path):
    lock_acquired = threading.Event()

    def hold_lock():
        with netcdf._LOCK:
            lock_acquired.set()
            time.sleep(0.3)

    threading.Thread(target=hold_lock).start()
    lock_acquired.wait()
    child = multiprocessing.get_context("fork").Process(target=tt.load, args=(model_path,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.fixture(scope="module")
def small_model():
    return tt.fit(np.random.default_rng(0).normal(size=(20, 3, 4)), method="kronecker")


@pytest.mark.parametrize("name", ["a\\b", "é #?"])
def test_save_accepts_any_directory_name(small_model, name, tmp_path):
    (tmp_path / name).mkdir()
    small_model.save(tmp_path / name / "model.nc")
    assert np.array_equal(tt.load(tmp_path / name / "model.nc").to_dense(), small_model.to_dense())


@pytest.mark.skipif(os.geteuid() != 0, reason="changing to an arbitrary group needs root")
def test_save_keeps_the_group_of_a_replaced_file(small_model, tmp_path):
    path = tmp_path / "model.nc"
    path.touch()
    os.chown(path, -1, 1234)
    small_model.save(path)
    assert path.stat().st_gid == 1234


def test_incomplete_file_is_private(tmp_path):
    with replace_atomically(tmp_path / "model.nc") as path:
        path.touch()
        assert path.parent.stat().st_mode & 0o077 == 0
