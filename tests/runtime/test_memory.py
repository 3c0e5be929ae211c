"""Memory limits, and the rejection of computations that exceed them."""

import subprocess
import sys

import pytest

from ttcov_nb.runtime.memory import _read_slurm_bytes, get_available_memory

CGROUP_CASES = {
    "limit of an ancestor": (
        "0::/job/step",
        {
            "job/memory.max": 9000,
            "job/memory.current": 8500,
            "job/memory.stat": "inactive_file 500",
            "job/step/memory.max": "max",
        },
    ),
    "memory.high alone": ("0::/", {"memory.max": "max", "memory.high": 3000, "memory.current": 2000}),
    "memory.high below memory.max": ("0::/", {"memory.max": 9000, "memory.high": 3000, "memory.current": 2000}),
    "reclaimable cache": (
        "0::/",
        {
            "memory.max": 2000,
            "memory.current": 2000,
            "memory.stat": "anon 700\nshmem 300\nactive_file 600\ninactive_file 300\nslab_reclaimable 100",
        },
    ),
    "version 1 in a container": (
        "5:cpu,cpuacct:/host\n4:memory:/host",
        {"memory/memory.limit_in_bytes": 3000, "memory/memory.usage_in_bytes": 2000},
    ),
    "version 1 with cache": (
        "4:memory:/",
        {
            "memory/memory.limit_in_bytes": 3000,
            "memory/memory.usage_in_bytes": 3000,
            "memory/memory.stat": "total_active_file 600\ntotal_inactive_file 400",
        },
    ),
}


@pytest.mark.parametrize("case", CGROUP_CASES)
def test_control_group_limits_available_memory(case, tmp_path):
    membership, cgroup_files = CGROUP_CASES[case]
    files = {f"sys/fs/cgroup/{name}": contents for name, contents in cgroup_files.items()}
    files["proc/self/cgroup"] = membership
    for name, contents in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{contents}\n")
    assert get_available_memory(tmp_path) == 1000


def test_slurm_request_limits_available_memory(tmp_path, monkeypatch):
    assert get_available_memory(tmp_path) > 2**20
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    assert get_available_memory(tmp_path) == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="requires resource limits")
@pytest.mark.parametrize(("resource_name", "usage_field"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_oversized_computation_is_rejected_under_resource_limit(resource_name, usage_field):
    source = f"""
import resource, numpy as np, psutil, ttcov_nb as tt
truth = tt.simulate.tensor_train(0, (30, 30, 30), (2, 2), seed=0).truth
limit = psutil.Process().memory_info().{usage_field} + 2**30
resource.setrlimit(resource.{resource_name}, (limit, limit))
for call in (
    truth.to_dense,
    lambda: tt.fit(np.broadcast_to(1.0, (5, 30, 30, 30)), (2, 2), "tucker"),
    lambda: tt.fit(np.broadcast_to(1.0, (5, 2, 20000, 2))),
    lambda: truth.eofs(2000),
    lambda: tt.simulate.tensor_train(0, (4000, 2, 2), (7, 1)),
):
    try:
        call()
    except MemoryError as error:
        print(error)
"""
    process = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True)
    messages = process.stdout.splitlines()
    assert all("GB of memory" in message for message in messages)
    dense_message, tucker_message, long_mode_message, eofs_message, simulation_message = messages
    assert "5.8 GB" in dense_message
    assert "matvec()" in dense_message
    assert "hardtth" in tucker_message
    assert "Split the mode" in long_mode_message
    assert "2,000 EOFs would need" in eofs_message
    assert "Factors of" in simulation_message


@pytest.mark.parametrize("text", ["3G", "3072", "3072M", "3gb"])
def test_slurm_memory_may_have_a_suffix(text, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", text)
    assert _read_slurm_bytes("SLURM_MEM_PER_NODE") == 3 * 2**30
