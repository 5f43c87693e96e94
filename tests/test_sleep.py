import gc
import os
import random

import jax
import pytest

from jaxllm import (
    EngineError,
    EngineSleepingError,
    InvalidArgumentError,
    SamplingParams,
    WeightsMissingError,
)
from jaxllm.sleep import weight_store
from jaxllm.sleep.device_memory import select_allocator
from jaxllm.sleep.host_memory import available_host_bytes
from tests.helpers import engine_of, generate, random_prompts, small_engine

PROMPTS = random_prompts(40, 5)


@pytest.fixture
def llm(own_folder):
    with small_engine(own_folder, enable_sleep_mode=True) as llm:
        yield llm


def answers(llm):
    llm.reset_prefix_cache()
    return [output.outputs for output in generate(llm, PROMPTS)]


def live_bytes(memory_kind):
    gc.collect()
    return sum(x.nbytes for x in jax.live_arrays() if x.sharding.memory_kind == memory_kind)


def test_any_order_of_sleeps_and_wakes(llm):
    expected, rng, is_asleep = answers(llm), random.Random(0), False
    for _ in range(40):
        is_asleep = rng.random() < 0.5
        llm.sleep(rng.choice([1, 2])) if is_asleep else llm.wake_up()
        assert llm.is_sleeping() == is_asleep
        if is_asleep:
            with pytest.raises(EngineSleepingError, match="wake_up"):
                answers(llm)
        else:
            assert answers(llm) == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_each_level_frees_what_it_says(own_folder, dtype):
    device, host = live_bytes("device"), live_bytes("pinned_host")
    with small_engine(own_folder, dtype=dtype) as llm:
        expected = answers(llm)
        weight_bytes = sum(weight.nbytes for weight in engine_of(llm).weights.on_device)
        for level, kept in ((1, weight_bytes), (2, 0)):
            llm.sleep(level)
            assert (live_bytes("device"), live_bytes("pinned_host")) == (device, host + kept)
            llm.wake_up()
            assert answers(llm) == expected


def test_dummy_weights_wake_the_same(own_folder):
    with small_engine(own_folder, load_format="dummy") as llm:
        expected = answers(llm)
        llm.sleep(2)
        llm.wake_up()
        assert answers(llm) == expected


def test_sleep_aborts_requests_in_flight(llm):
    stream = llm.stream(["a"] * 200, SamplingParams(max_tokens=None, ignore_eos=True))
    next(stream)
    llm.sleep()
    reasons = [output.outputs[0].finish_reason for output in stream if output.finished]
    assert len(reasons) == 200
    assert reasons[-1] == "abort"


@pytest.mark.parametrize("level", [0, 3, "1", True])
def test_a_bad_level_changes_nothing(llm, level):
    with pytest.raises(InvalidArgumentError, match="level"):
        llm.sleep(level)
    assert not llm.is_sleeping()


@pytest.mark.parametrize("level", [1, 2])
def test_a_wake_that_fails_midway_can_be_retried(llm, level, monkeypatch):
    expected, device_put, calls = answers(llm), jax.device_put, iter(range(10**6))
    llm.sleep(level)
    asleep = live_bytes("device")

    def failing_put(*arguments, **keywords):
        if next(calls) == 7:
            raise MemoryError("out of memory")
        return device_put(*arguments, **keywords)

    monkeypatch.setattr(jax, "device_put", failing_put)
    with pytest.raises(EngineError, match="out of memory"):
        llm.wake_up()
    assert llm.is_sleeping()
    assert live_bytes("device") == asleep
    llm.wake_up()
    assert answers(llm) == expected


def test_level_1_is_refused_without_host_memory(llm, monkeypatch):
    expected = answers(llm)
    monkeypatch.setattr(weight_store, "available_host_bytes", lambda: 1000)
    with pytest.raises(EngineError, match=r"host memory.*Level 2"):
        llm.sleep(1)
    assert answers(llm) == expected


def test_level_2_never_loses_or_swaps_the_weights(llm, own_folder):
    expected, file, moved = answers(llm), own_folder / "model.safetensors", own_folder / "moved"
    llm.sleep(2)
    file.rename(moved)
    data = moved.read_bytes()
    file.write_bytes(data[:-4] + bytes(4))
    with pytest.raises(WeightsMissingError, match=r"model\.safetensors was changed"):
        llm.wake_up()
    assert llm.is_sleeping()

    moved.replace(file)
    llm.wake_up()
    file.unlink()
    with pytest.raises(WeightsMissingError):
        llm.sleep(2)
    llm.sleep(1)
    llm.wake_up()
    assert answers(llm) == expected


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
    ],
    ids=["v2", "v1"],
)
def test_host_memory_respects_cgroups(tmp_path, cgroup, files):
    paths = {"proc/self/cgroup": cgroup} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, text in paths.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_host_bytes(tmp_path) == 4300


@pytest.mark.parametrize(
    ("given", "allocator", "fraction"),
    [
        ({}, "cuda_async", "0.95"),
        ({"XLA_PYTHON_CLIENT_ALLOCATOR": "bfc"}, "bfc", None),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, "cuda_async", None),
    ],
)
def test_the_allocator_yields_to_the_user(monkeypatch, given, allocator, fraction):
    monkeypatch.setattr(os, "environ", dict(given))
    select_allocator()
    assert os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] == allocator
    assert os.environ.get("XLA_CLIENT_MEM_FRACTION") == fraction
