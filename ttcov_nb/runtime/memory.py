"""Reject a computation that exceeds the available memory, before allocating for it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_BYTES_PER_VALUE = 8
_MAX_UNCHECKED_BYTES = 2**26  # A smaller allocation is not worth the cost of reading the limits.


class _CgroupInterface(NamedTuple):
    """The file names of one version of the memory controller of Linux control groups."""

    directory: str
    limit_files: tuple[str, ...]
    usage_file: str
    reclaimable_keys: tuple[str, ...]  # In memory.stat. The kernel frees these pages before it enforces a limit.


# By the controller name in /proc/self/cgroup, which is empty for version 2.
_CGROUP_INTERFACES = {
    "": _CgroupInterface(
        directory="",
        limit_files=("memory.max", "memory.high"),
        usage_file="memory.current",
        reclaimable_keys=("active_file", "inactive_file", "slab_reclaimable"),
    ),
    "memory": _CgroupInterface(
        directory="memory",
        limit_files=("memory.limit_in_bytes",),
        usage_file="memory.usage_in_bytes",
        reclaimable_keys=("total_active_file", "total_inactive_file"),
    ),
}


def _read_text(path: Path) -> str:
    """Return the contents of ``path``, or an empty string if it cannot be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _read_cgroup_usage(directory: Path, interface: _CgroupInterface) -> int:
    """Return the bytes that a control group uses and that the kernel cannot reclaim."""
    usage = int(_read_text(directory / interface.usage_file) or 0)
    statistics = dict(line.split() for line in _read_text(directory / "memory.stat").splitlines())
    reclaimable = sum(int(statistics.get(key, 0)) for key in interface.reclaimable_keys)
    return max(0, usage - reclaimable)


def _iterate_cgroup_headroom(root: Path) -> Iterator[int]:
    """Yield the bytes left under each limit of this process's control groups and their ancestors."""
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controller, group_name = line.split(":", 2)
        if controller not in _CGROUP_INTERFACES:
            continue
        interface = _CGROUP_INTERFACES[controller]
        group = Path(group_name.lstrip("/"))
        for ancestor in (group, *group.parents):
            directory = root / "sys/fs/cgroup" / interface.directory / ancestor
            for limit_file in interface.limit_files:
                limit = _read_text(directory / limit_file)
                if limit.isdecimal():  # "max" means no limit.
                    yield int(limit) - _read_cgroup_usage(directory, interface)


def _read_slurm_bytes(name: str) -> int:
    """Return a Slurm memory variable, in megabytes unless it has a suffix; 0 if it is unset or no size."""
    match = re.fullmatch(r"(\d+(?:\.\d*)?)([KMGT]?)B?", os.environ.get(name, "").strip().upper())
    return int(float(match[1]) * 1024 ** ("KMGT".index(match[2] or "M") + 1)) if match else 0


def _iterate_process_headroom() -> Iterator[int]:
    """Yield the bytes left under ``ulimit -v``, ``-d`` and ``-m``, and under a Slurm job's memory request."""
    process = psutil.Process()
    usage = process.memory_info()
    for resource_name, usage_field in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data"), ("RLIMIT_RSS", "rss")):
        if hasattr(psutil, resource_name):
            soft_limit, _ = process.rlimit(getattr(psutil, resource_name))
            if soft_limit != psutil.RLIM_INFINITY:
                yield soft_limit - getattr(usage, usage_field)

    cpu_count = os.environ.get("SLURM_CPUS_ON_NODE", "")
    cpu_bytes = _read_slurm_bytes("SLURM_MEM_PER_CPU") * (int(cpu_count) if cpu_count.isdecimal() else 0)
    job_bytes = _read_slurm_bytes("SLURM_MEM_PER_NODE") or cpu_bytes
    if job_bytes:
        yield job_bytes - usage.rss


def get_available_memory(root: Path = Path("/")) -> int:
    """Return the bytes that this process can still allocate. ``root`` contains the ``proc`` and ``sys`` directories."""
    headrooms = [psutil.virtual_memory().available, *_iterate_cgroup_headroom(root), *_iterate_process_headroom()]
    return max(0, min(headrooms))


def fits_in_memory(value_count: float) -> bool:
    """Whether ``value_count`` more float64 values can be allocated."""
    byte_count = _BYTES_PER_VALUE * value_count
    return byte_count <= _MAX_UNCHECKED_BYTES or byte_count <= get_available_memory()


def require_memory(value_count: float, description: str, advice: str) -> None:
    """Raise MemoryError, with the ``description`` and ``advice``, unless ``value_count`` float64 values fit."""
    if not fits_in_memory(value_count):
        raise MemoryError(
            f"{description} would need {_BYTES_PER_VALUE * value_count / 1e9:,.1f} GB of memory, "
            f"and {get_available_memory() / 1e9:,.1f} GB is available. {advice}"
        )
