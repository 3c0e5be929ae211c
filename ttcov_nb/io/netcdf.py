"""Atomic writing and verified reading of named arrays and attributes, as netCDF."""

import errno
import hashlib
import json
import os
import shutil
import stat
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any
from uuid import uuid4

import netCDF4
import numpy as np

# The netCDF library is not thread-safe, so calls must share xarray's lock, which has no public name.
from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK

from ..runtime import Array

type Contents = dict[str, tuple[tuple[str, ...], Array]]  # dims and values, by variable name

_DIGEST_ATTRIBUTE = "ttcov_sha256"
_FIRST_VERSION_WITH_DIGEST = 3
_COMPLEX_DIM = "real_imaginary"
_WRITE_PERMISSIONS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH

if hasattr(os, "register_at_fork"):  # A child process must not inherit a held lock, or a call in progress.
    os.register_at_fork(
        before=NETCDF4_PYTHON_LOCK.acquire,
        after_in_parent=NETCDF4_PYTHON_LOCK.release,
        after_in_child=NETCDF4_PYTHON_LOCK.release,
    )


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


def _write_variable(file: Any, name: str, dims: tuple[str, ...], values: Array) -> None:
    for dim, size in zip(dims, values.shape):
        if dim not in file.dimensions:
            file.createDimension(dim, size)
    variable = file.createVariable(name, values.dtype.newbyteorder("="), dims, fletcher32=True, fill_value=False)
    if values.size:
        variable[...] = values


def _diagnose_write_error(path: Path, error: Exception) -> OSError:
    """Return the system's error, which netCDF hides, by appending to the file again."""
    try:
        with path.open("ab") as file:
            file.write(bytes(2**20))
    except OSError as cause:
        return cause
    return OSError(errno.EIO, str(error))


def write(target: Path, contents: Contents, attrs: Mapping[str, Any]) -> None:
    """Write a temporary file, with a digest, and rename it to ``target``. A failure leaves ``target`` unchanged."""
    real_contents = {name: _split_complex(dims, values) for name, (dims, values) in contents.items()}
    digest = _compute_digest(real_contents, attrs)
    temporary_path = target.with_name(f".ttcov-{uuid4().hex}.tmp")
    try:
        with NETCDF4_PYTHON_LOCK, netCDF4.Dataset(temporary_path, "w") as file:
            file.setncatts({**attrs, _DIGEST_ATTRIBUTE: digest})
            for name, (dims, values) in real_contents.items():
                _write_variable(file, name, dims, values)
        with temporary_path.open("rb+") as written_file:
            os.fsync(written_file.fileno())
        if target.is_file():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except (OSError, RuntimeError) as error:
        cause = _diagnose_write_error(temporary_path, error)
        raise OSError(cause.errno, f"cannot save to {target}: {cause.strerror}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def _parse_file(content: bytes, version_attribute: str) -> tuple[Contents, dict[str, Any]]:
    """Return the variables and attributes; no variables if the file lacks ``version_attribute``."""
    with NETCDF4_PYTHON_LOCK, netCDF4.Dataset("model", memory=content) as file:
        attrs = {name: file.getncattr(name) for name in file.ncattrs()}
        if version_attribute not in attrs:
            return {}, attrs
        file.set_auto_maskandscale(False)
        return {
            name: (variable.dimensions, np.asarray(variable[...])) for name, variable in file.variables.items()
        }, attrs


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
