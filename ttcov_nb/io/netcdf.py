"""Atomic writing and verified reading of named arrays and attributes, as netCDF."""

import errno
import hashlib
import json
import os
import stat
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import xarray as xr

from ..runtime import Array

type Contents = dict[str, tuple[tuple[str, ...], Array]]  # dims and values, by variable name

_DIGEST_ATTRIBUTE = "ttcov_sha256"
_FIRST_VERSION_WITH_DIGEST = 3
_COMPLEX_DIM = "real_imaginary"
_WRITE_PERMISSIONS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH

# The netCDF library is not thread-safe, and a forked child must not inherit a call to it that is in progress.
_LOCK = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)


def check_output_path(path: str | PathLike[str]) -> Path:
    """Return the file that writing to ``path`` would replace. Raise an OSError unless it is new, or writable."""
    expanded_path = Path(path).expanduser()
    target = expanded_path.resolve()
    if not expanded_path.parent.is_dir() or not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: its directory does not exist")
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(f"cannot save to {path}: it is a directory. Name a file")
    if target.exists():
        if not target.is_file():
            raise OSError(f"cannot save to {path}: it is not a regular file")
        if not os.access(target, os.W_OK) or not target.stat().st_mode & _WRITE_PERMISSIONS:
            raise PermissionError(f"cannot save to {path}: the file is read-only")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"cannot save to {path}: its directory is read-only")
    return target


def _compute_digest(contents: Contents, attrs: Mapping[str, Any]) -> str:
    """Return the SHA-256 of a JSON header, followed by each variable's little-endian bytes, in order of name.

    HDF5's own checksums do not cover its chunk index, where a flipped bit gives other values without an error.
    """
    arrays = {}
    variable_headers = {}
    for name, (dims, values) in sorted(contents.items()):
        arrays[name] = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
        variable_headers[name] = [dims, values.shape, arrays[name].dtype.str]
    attribute_headers = {name: np.ravel(value).tolist() for name, value in attrs.items()}
    digest = hashlib.sha256(json.dumps([attribute_headers, variable_headers], sort_keys=True).encode())
    for array in arrays.values():
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _split_complex(dims: tuple[str, ...], values: Array) -> tuple[tuple[str, ...], Array]:
    if not np.iscomplexobj(values):
        return dims, np.asarray(values)
    return (*dims, _COMPLEX_DIM), np.stack([np.real(values), np.imag(values)], axis=-1)


def _join_complex(dims: tuple[str, ...], values: Array) -> Array:
    return values.view(np.result_type(values, np.complex64))[..., 0] if _COMPLEX_DIM in dims else values


def _copy_access(source: Path, destination: Path) -> None:
    """Copy a file's owner, group and mode, as far as permitted. Another group gets none of the group's rights."""
    status = source.stat()
    if hasattr(os, "chown"):
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(destination, owner, group)
    has_same_group = destination.stat().st_gid == status.st_gid
    destination.chmod(stat.S_IMODE(status.st_mode) & (~0 if has_same_group else ~stat.S_IRWXG))


@contextmanager
def replace_atomically(target: Path) -> Iterator[Path]:
    """Yield a path in a private directory, and then move its file to ``target``. A failure leaves that unchanged."""
    try:
        with TemporaryDirectory(prefix=".ttcov-", dir=target.parent) as directory:
            path = Path(directory, "output")
            yield path
            with path.open("rb+") as file:
                os.fsync(file.fileno())
            if target.is_file():
                _copy_access(target, path)
            path.replace(target)
    except OSError as error:
        raise OSError(error.errno, f"cannot save to {target}: {error.strerror}") from error
    except RuntimeError as error:  # from the netCDF library
        raise OSError(errno.EIO, f"cannot save to {target}: {error}") from error


def _read_end_address(content: memoryview) -> int:
    """The length of an HDF5 file without its buffer's padding, from a superblock of version 0, 2 or 3."""
    offset = 40 if content[8] == 0 else 28
    return int.from_bytes(content[offset : offset + 8], "little")


def write(target: Path, contents: Contents, attrs: Mapping[str, Any]) -> None:
    """Replace ``target`` by a file with a digest. It is made in memory, since the netCDF library rewrites paths."""
    real_contents = {name: _split_complex(dims, values) for name, (dims, values) in contents.items()}
    dataset = xr.Dataset(real_contents, attrs={**attrs, _DIGEST_ATTRIBUTE: _compute_digest(real_contents, attrs)})
    encoding = {name: {"fletcher32": True, "_FillValue": None} for name in contents}
    with replace_atomically(target) as path:
        with _LOCK:
            content = dataset.to_netcdf(engine="netcdf4", encoding=encoding)
        path.write_bytes(content[: _read_end_address(content)])


def _parse_file(content: bytes, version_attribute: str) -> tuple[Contents, dict[str, Any]]:
    """Return the variables and attributes; no variables if the file lacks ``version_attribute``."""
    with _LOCK, xr.open_dataset(content, engine="netcdf4", decode_cf=False, create_default_indexes=False) as dataset:
        variables: Any = dataset.variables if version_attribute in dataset.attrs else {}
        return {name: (variable.dims, variable.values) for name, variable in variables.items()}, dict(dataset.attrs)


def read(path: str | PathLike[str], version_attribute: str) -> tuple[dict[str, Array], dict[str, Any]]:
    """Return the arrays and attributes that `write` stored. ``version_attribute`` holds the format version.

    Raises
    ------
    ValueError
        If the file is not netCDF, has no version, or fails its digest. Only formats 1 and 2 may have no digest.
    """
    content = Path(path).expanduser().read_bytes()  # Unlike HDF5, this ignores other processes' file locks.
    try:
        contents, attrs = _parse_file(content, version_attribute)
    except (OSError, RuntimeError, ValueError, LookupError, AttributeError) as error:
        raise ValueError(f"{path} is not a ttcov_nb model: it is not netCDF, or is truncated or damaged") from error
    if version_attribute not in attrs:
        raise ValueError(f"{path} is a netCDF file, but not a ttcov_nb model. Open data with xarray")

    stored_digest = attrs.pop(_DIGEST_ATTRIBUTE, None)
    version = attrs[version_attribute]
    needs_digest = stored_digest is not None or version not in range(_FIRST_VERSION_WITH_DIGEST)
    if needs_digest and stored_digest != _compute_digest(contents, attrs):
        raise ValueError(
            f"{path} has format version {version} and no valid digest of its contents: it was edited, or is "
            "truncated or damaged. Upgrade ttcov_nb if a newer release wrote it"
        )
    return {name: _join_complex(dims, values) for name, (dims, values) in contents.items()}, attrs
