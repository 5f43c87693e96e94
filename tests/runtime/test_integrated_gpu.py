"""The memory of a GB10, whose GPU shares the host's, on a mock driver."""

from contextlib import nullcontext
from unittest import mock

import pytest

from jaxllm.engine.options import EngineOptions
from jaxllm.engine.planning.memory import usable_bytes
from jaxllm.runtime.memory import cuda_driver, device_memory

GIB = 2**30


@pytest.fixture
def gpu_with(monkeypatch):
    """The driver sees 3 GiB free of 120, since a download has filled the file cache."""

    def gpu_with(is_integrated, host_gib):
        def call(function, *arguments):
            if function == "cuMemGetInfo_v2":
                arguments[0]._obj.value, arguments[1]._obj.value = 3 * GIB, 120 * GIB
            elif function == "cuDeviceGetAttribute":
                assert arguments[1] == 18  # CU_DEVICE_ATTRIBUTE_INTEGRATED, in cuda.h
                arguments[0]._obj.value = is_integrated

        monkeypatch.setattr(cuda_driver, "call", call)
        monkeypatch.setattr(cuda_driver, "context_of", nullcontext)
        monkeypatch.setattr(device_memory, "_find_pool", lambda device: 1)
        monkeypatch.setattr(device_memory, "_run_no_op", lambda device: None)
        monkeypatch.setattr(device_memory, "available_host_bytes", lambda: host_gib * GIB)
        return device_memory.GpuMemory(mock.Mock(memory_stats=dict))

    return gpu_with


@pytest.mark.parametrize(
    ("host_gib", "options", "usable_gib"),
    [
        (114, {}, 102),
        (60, {}, 48),
        (114, {"gpu_memory_utilization": 0.5}, 60),
        (114, {"gpu_memory_utilization": 1}, 102),
        (114, {"kv_cache_memory_bytes": GIB}, 102),
        (5, {}, 0),
    ],
)
def test_the_file_cache_counts_as_free_and_the_system_keeps_a_tenth(
    gpu_with, host_gib, options, usable_gib
):
    usable = usable_bytes(EngineOptions(**options), gpu_with(True, host_gib), 1)
    assert usable.share == usable.most == usable_gib * GIB


def test_another_gpu_is_not_given_the_hosts_memory(gpu_with):
    assert usable_bytes(EngineOptions(), gpu_with(False, 114), 1).most == 3 * GIB
