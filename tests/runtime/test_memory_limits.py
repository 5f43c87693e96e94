import os

import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from jaxllm.engine.options import EngineOptions
from jaxllm.runtime.memory.allocator import select_allocator
from jaxllm.runtime.memory.host_memory import available_host_bytes, cgroup_limit_bytes


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        (
            "0::/pod/job",
            {
                "pod/job/memory.max": "max",
                "pod/job/memory.current": "100",
                "pod/memory.max": "9000",
                "pod/memory.current": "5000",
                "pod/memory.stat": "anon 1\ninactive_file 300",
            },
        ),
        (
            "5:cpu:/x\n4:memory:/docker/unseen\n0::/",
            {
                "memory/memory.limit_in_bytes": "9000",
                "memory/memory.usage_in_bytes": "5000",
                "memory/memory.stat": "total_inactive_file 300",
            },
        ),
        (
            "0::/",
            {
                "memory.max": "20000",
                "memory.high": "9000",
                "memory.current": "8000",
                "memory.stat": "anon 4700\ninactive_file 300\nactive_file 3000",
            },
        ),
        (
            "4:memory:/pod/unseen",
            {
                "memory/memory.limit_in_bytes": "9223372036854771712",
                "memory/memory.usage_in_bytes": "8000",
                "memory/memory.stat": "hierarchical_memory_limit 9000\ntotal_active_file 3300",
            },
        ),
    ],
    ids=["v2", "v1", "v2 throttled, with a warm cache", "v1 limited by an unseen parent"],
)
def test_host_memory_respects_cgroups(tmp_path, cgroup, files):
    paths = {"proc/self/cgroup": cgroup} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, text in paths.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_host_bytes(tmp_path) == 4300
    assert cgroup_limit_bytes(tmp_path) == 9000


@pytest.mark.parametrize(
    ("given", "allocator", "fraction"),
    [
        ({}, "cuda_async", 0.95),
        ({"XLA_PYTHON_CLIENT_ALLOCATOR": "bfc"}, "bfc", None),
        ({"XLA_PYTHON_CLIENT_ALLOCATOR": "CUDA_ASYNC"}, "cuda_async", 0.95),
        ({"XLA_PYTHON_CLIENT_ALLOCATOR": "", "XLA_CLIENT_MEM_FRACTION": ""}, "cuda_async", 0.95),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, "cuda_async", 0.5),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, "cuda_async", 0.5),
    ],
)
def test_the_allocator_yields_to_the_user(monkeypatch, given, allocator, fraction):
    monkeypatch.setattr(os, "environ", dict(given))
    select_allocator()
    options = generate_pjrt_gpu_plugin_options()
    assert options["allocator"] == allocator
    assert options.get("preallocate", True) == (allocator == "bfc")
    assert options.get("memory_fraction") == fraction


@pytest.mark.parametrize("name", ["XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"])
def test_a_memory_fraction_may_be_set_after_the_import(monkeypatch, name):
    monkeypatch.setattr(os, "environ", {})
    select_allocator()
    os.environ[name] = ".5"
    EngineOptions().choose_devices()
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == 0.5
