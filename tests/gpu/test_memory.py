"""What sleep and `offload` do to real GPU memory, by the driver's count."""

import ctypes
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
import torch

import jaxllm
from jaxllm.cli.bench_sleep import _fill_from_another_process
from jaxllm.runtime.memory import cuda_driver, pageable
from jaxllm.runtime.memory.device_memory import GpuMemory
from tests.support.engine import handle_of, interrupted
from tests.support.helpers import generate, greedy, random_prompts, small_engine, tokens_of

pytestmark = pytest.mark.gpu

GIB = 2**30
PROMPTS = random_prompts(20, 3)
JAX_FIRST = """
import sys, jax
jax.numpy.ones(1).block_until_ready()
import jaxllm
def in_use():
    return jax.devices()[0].memory_stats()["bytes_in_use"]
with jaxllm.LLM(sys.argv[1], enable_sleep_mode=True, kv_cache_memory_bytes=2**31) as llm:
    for level in (1, 2):
        awake = in_use()
        assert llm.sleep(level).freed_bytes < 2**30 < awake - in_use()
        llm.wake_up()
"""


def free_bytes():
    gpu = GpuMemory(jax.devices()[0])
    gpu.release()
    return gpu.free_and_total_bytes()[0]


def resident_bytes():
    return psutil.Process().memory_info().rss


def start(folder, cache_bytes=8 * GIB):
    return small_engine(folder, kv_cache_memory_bytes=cache_bytes, enable_sleep_mode=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8", "bool", "float8_e4m3fn"])
@pytest.mark.parametrize("device", [None, 0], ids=["uncommitted", "committed"])
def test_large_arrays_come_back_bit_for_bit(dtype, device):
    values = np.random.default_rng(0).integers(-99, 99, (1001, 3, 777)).astype(jnp.dtype(dtype))
    array = jax.device_put(values, None if device is None else jax.devices()[device])
    parked = jaxllm.offload(array)
    back = jaxllm.restore(parked)
    assert parked.sharding.memory_kind == "pinned_host"
    assert (back.sharding, back.committed) == (array.sharding, array.committed)
    assert np.asarray(back).tobytes() == np.asarray(parked).tobytes() == values.tobytes()


def test_offload_gives_back_the_gpu_and_restore_the_host():
    tree = jax.block_until_ready([jnp.full(GIB // 4, index, jnp.float32) for index in range(4)])
    free, resident = free_bytes(), resident_bytes()
    tree = jaxllm.offload(tree, donate=True)
    assert GpuMemory(jax.devices()[0]).free_and_total_bytes()[0] - free > 3.9 * GIB
    assert 3.9 * GIB < resident_bytes() - resident < 4.2 * GIB
    tree = jaxllm.restore(tree)
    assert [float(array[-1]) for array in tree] == [0, 1, 2, 3]
    assert resident_bytes() - resident < 0.5 * GIB


@pytest.mark.parametrize("num_granted", [0, 2])
def test_a_host_that_cannot_pin_sleeps_to_plain_memory(
    num_granted, tiny_folder, monkeypatch, caplog
):
    call, attempts = cuda_driver.call, itertools.count()

    def stingy_call(function, *arguments):
        if function == "cuMemHostRegister_v2" and next(attempts) >= num_granted:
            raise jaxllm.EngineError(f"{function} failed with CUDA_ERROR_OUT_OF_MEMORY (2)")
        call(function, *arguments)

    monkeypatch.setattr(cuda_driver, "call", stingy_call)
    monkeypatch.setattr(pageable, "_is_needed", False)
    wide = {"load_format": "dummy", "hf_overrides": {"intermediate_size": 2**15}}
    with small_engine(tiny_folder, enable_sleep_mode=True, **wide) as llm:
        params, keep = greedy(40), partial(handle_of(llm).sleep, 1, "keep")
        expected = tokens_of(generate(llm, PROMPTS, params))
        for _ in range(2):
            with interrupted(llm, PROMPTS, params, 10, keep) as (kept, slept):
                slept.result()
                llm.wake_up()
                assert tokens_of(kept.result()) == expected
    values = np.random.default_rng(0).random((1000, 1000), np.float32)
    for array in (jnp.asarray(values), jax.device_put(values, jax.devices()[0])):
        back = jaxllm.restore(jaxllm.offload(array))
        assert (back.sharding, back.committed) == (array.sharding, array.committed)
        np.testing.assert_array_equal(back, values)
    assert caplog.text.count("cannot be pinned") == 1


def test_a_wake_without_memory_stays_asleep_and_can_be_retried(tiny_folder):
    with start(tiny_folder) as llm:
        expected = tokens_of(generate(llm, PROMPTS))
        assert llm.sleep().freed_bytes > 7.9 * GIB
        trainer = torch.empty(free_bytes() - 6 * GIB, dtype=torch.uint8, device="cuda")
        try:
            with pytest.raises(jaxllm.EngineError, match=r"out of memory.*8\.00 GiB for kv_cache"):
                llm.wake_up()
            assert llm.is_sleeping()
            assert GpuMemory(jax.devices()[0]).free_and_total_bytes()[0] > 5.5 * GIB
        finally:
            del trainer
            torch.cuda.empty_cache()
        assert llm.wake_up().freed_bytes < -7.9 * GIB
        assert tokens_of(generate(llm, PROMPTS)) == expected


def test_another_process_can_take_the_gpu_from_a_sleeping_engine(tiny_folder):
    available = free_bytes()
    with start(tiny_folder, int(0.8 * available)) as llm:
        expected = tokens_of(generate(llm, PROMPTS))
        llm.sleep()
        assert _fill_from_another_process() > 0.95 * available
        llm.wake_up()
        assert tokens_of(generate(llm, PROMPTS)) == expected


def test_sleep_cycles_take_no_more_memory_on_the_gpu_or_the_host(tiny_folder):
    class Heap(ctypes.Structure):  # glibc's struct mallinfo2
        _fields_ = [(f"field_{index}", ctypes.c_size_t) for index in range(10)]

    read_heap = ctypes.CDLL("libc.so.6").mallinfo2
    read_heap.restype = Heap
    deep = {"load_format": "dummy", "hf_overrides": {"num_hidden_layers": 32}}
    with small_engine(tiny_folder, enable_sleep_mode=True, **deep) as llm:
        gpu, readings = GpuMemory(jax.devices()[0]), []
        for _ in range(120):
            llm.sleep(1)
            readings.append((read_heap().field_7, resident_bytes(), -gpu.free_and_total_bytes()[0]))
            llm.wake_up()
    heap, resident, on_gpu = np.min(readings[-40:], axis=0) - np.min(readings[:40], axis=0)
    assert heap < 3 * 2**20  # a KiB for each array in each wake would add up to more than 15 MiB
    assert resident < 64 * 2**20
    assert on_gpu < 16 * 2**20


def test_dropping_an_engine_frees_the_gpu_again_and_again(tiny_folder):
    free = []
    for _ in range(4):
        generate(start(tiny_folder), PROMPTS)
        free.append(GpuMemory(jax.devices()[0]).free_and_total_bytes()[0])
    assert free[0] - free[-1] < 0.1 * GIB


def test_engines_sleep_and_step_side_by_side(tiny_folder):
    """XLA captures CUDA graphs after each wake, and some driver calls would break a capture."""

    def cycle(llm):
        expected = tokens_of(generate(llm, PROMPTS))
        for _ in range(60):
            llm.sleep()
            llm.wake_up()
            assert tokens_of(generate(llm, PROMPTS)) == expected

    def restart():
        for _ in range(4):
            with start(tiny_folder, GIB // 8) as llm:
                generate(llm, PROMPTS)

    def pause_often(llm, others):
        while not all(other.done() for other in others):
            llm.sleep()
            llm.wake_up()

    first, second = (start(tiny_folder, GIB // 8) for _ in range(2))
    with first, second, ThreadPoolExecutor(2) as threads:
        others = [threads.submit(cycle, first), threads.submit(restart)]
        pause_often(second, others)
        for other in others:
            other.result()


def test_after_jax_has_started_sleep_frees_within_the_process_and_warns_once(tiny_folder):
    environment = {name: x for name, x in os.environ.items() if not name.startswith("XLA_")}
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    command = [sys.executable, "-c", JAX_FIRST, tiny_folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("for this process only") == 1
