import logging
import os
import random
import threading
from functools import partial
from unittest import mock

import pytest

from jaxllm import (
    EngineClosedError,
    EngineError,
    EngineSleepingError,
    InvalidArgumentError,
    SamplingParams,
    WeightsMissingError,
)
from jaxllm.runtime.memory import moves
from tests.support.engine import (
    assert_nothing_held,
    cache_arrays,
    counted_tokens,
    handle_of,
    interrupted,
    keeping_host_copies,
    weights_on_device,
)
from tests.support.exhaustive import in_ci
from tests.support.helpers import (
    failing_transfer,
    generate,
    greedy,
    live_bytes,
    random_prompts,
    small_engine,
    tokens_of,
)

PROMPTS = random_prompts(40, 5)
PENALISED = SamplingParams(seed=3, n=3, max_tokens=30, frequency_penalty=1, repetition_penalty=1.5)


@pytest.fixture(scope="module")
def shared_llm(tiny_folder):
    with small_engine(tiny_folder, enable_sleep_mode=True) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    shared_llm.reset_prefix_cache()
    yield shared_llm
    shared_llm.wake_up()
    assert_nothing_held(shared_llm)


@pytest.fixture
def like_a_gpu():
    with keeping_host_copies():
        yield


def answers(llm):
    llm.reset_prefix_cache()
    return [output.outputs for output in generate(llm, PROMPTS)]


def weight_bytes(llm):
    return sum(weight.nbytes for weight in weights_on_device(llm))


@pytest.mark.slow
def test_any_order_of_sleeps_and_wakes(llm):
    expected, rng, asleep, freed = answers(llm), random.Random(0), set(), set()
    for _ in range(80):
        if rng.random() < 0.3:
            level = rng.choice([0, 1, 2])
            report = llm.sleep(level, rng.choice(["abort", "wait", "keep"]))
            asleep = {"weights", "kv_cache"}
            freed |= asleep if level else set()
        else:
            tags = rng.choices(["weights", "kv_cache", "scheduling"], k=rng.randrange(4))
            with pytest.raises(InvalidArgumentError, match=r"weights, kv_cache.*'cache'"):
                llm.wake_up([*tags, "cache"])
            assert llm.is_sleeping() == bool(asleep)
            report = llm.wake_up(tags)
            freed.difference_update(tags)
            asleep = set() if "scheduling" in tags and not freed else asleep.difference(tags)
        assert llm.is_sleeping() == report.is_sleeping == bool(asleep) == (not report)
        if asleep:
            with pytest.raises(EngineSleepingError, match="wake_up"):
                answers(llm)
        else:
            assert answers(llm) == expected


def test_only_level_0_keeps_prefixes(llm):
    generate(llm, PROMPTS)
    for level, num_cached in ((0, 32), (1, 0), (0, 32), (2, 0)):
        llm.sleep(level)
        llm.wake_up()
        assert generate(llm, PROMPTS)[0].num_cached_tokens == num_cached


@pytest.mark.parametrize("dtype", in_ci(["float32", "bfloat16"], ["float16"]))
def test_each_level_frees_what_it_says(own_folder, dtype):
    device, host = live_bytes("device"), live_bytes("pinned_host")
    with small_engine(own_folder, dtype=dtype) as llm:
        expected = answers(llm)
        for level, kept in ((1, weight_bytes(llm)), (2, 0)):
            assert llm.sleep(level).moved_bytes == kept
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


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize("num_steps", [1, 2, 9])
def test_kept_requests_give_the_tokens_that_they_would_have(llm, level, num_steps):
    with counted_tokens(llm) as undisturbed:
        expected = tokens_of(generate(llm, PROMPTS, PENALISED))
    llm.reset_prefix_cache()
    sleep = partial(handle_of(llm).sleep, level, "keep")
    with (
        counted_tokens(llm) as counts,
        interrupted(llm, PROMPTS, PENALISED, num_steps, sleep) as (outputs, slept),
    ):
        slept.result()
        for tags in (["kv_cache"], ["weights"]) if level else ():
            llm.wake_up(tags)
            assert len(counts) == num_steps
            llm.sleep(level, "keep")
        assert not outputs.done()
        llm.wake_up()
        assert tokens_of(outputs.result()) == expected
    if num_steps == 9:  # any sooner, the samples that wait would have shared a cached prompt
        assert (sum(counts) <= sum(undisturbed) + 32) == (level < 2)


def test_level_1_moves_only_live_pages(llm):
    size, sleep = weight_bytes(llm), partial(handle_of(llm).sleep, 1, "keep")
    cache_bytes = sum(layer.nbytes for layer in cache_arrays(llm))
    with interrupted(llm, PROMPTS, greedy(), 5, sleep) as (_, slept):
        moved = slept.result().moved_bytes
        assert size < moved < size + cache_bytes / 4
        assert llm.wake_up().moved_bytes == moved


@pytest.mark.parametrize(("level", "mode"), [(2, "keep"), (1, "wait"), (0, "abort")])
def test_sleeping_again_over_kept_requests(llm, level, mode):
    expected = tokens_of(generate(llm, PROMPTS))
    with interrupted(llm, PROMPTS, greedy(), 5, partial(handle_of(llm).sleep, 1, "keep")) as (
        got,
        _,
    ):
        llm.sleep(level, mode)
        llm.wake_up()
        for tokens, whole in zip(tokens_of(got.result()), expected, strict=True):
            assert tokens == whole[: len(tokens)]
            assert (tokens == whole) == (mode != "abort")


def test_wait_finishes_requests_refuses_new_ones_and_holds_later_changes(llm):
    expected, new = (
        tokens_of(generate(llm, PROMPTS)),
        handle_of(llm).inputs.requests("a", None, False),
    )
    actions = (
        partial(handle_of(llm).sleep, 1, "wait"),
        partial(handle_of(llm).submit, new, print),
        partial(handle_of(llm).wake_up, "weights"),
    )
    with interrupted(llm, PROMPTS, greedy(), 3, *actions) as (outputs, slept, added, woken):
        assert tokens_of(outputs.result()) == expected
        assert isinstance(added.exception(), EngineSleepingError)
        assert woken.result().moved_bytes == slept.result().moved_bytes > 0
    assert llm.wake_up("kv_cache")


def test_abort_cuts_a_wait_short(llm):
    sleeps = (partial(handle_of(llm).sleep, 1, mode) for mode in ("wait", "abort"))
    with interrupted(llm, PROMPTS, greedy(), 3, *sleeps) as (outputs, *reports):
        assert all(report.result().is_sleeping for report in reports)
        assert {output.outputs[0].finish_reason for output in outputs.result()} == {"abort"}


@pytest.mark.parametrize("mode", ["wait", "keep"])
def test_closing_answers_everyone_who_waits(tiny_folder, mode):
    llm = small_engine(tiny_folder)
    actions = partial(handle_of(llm).sleep, 1, mode), llm.close
    with interrupted(llm, PROMPTS, greedy(), 3, *actions) as (outputs, slept, _):
        assert isinstance(outputs.exception(), EngineClosedError)
        assert isinstance(slept.exception(), EngineClosedError) == (mode == "wait")


def test_a_stream_that_its_own_thread_paused_says_why_it_waits(llm, caplog):
    class Waker(logging.Handler):
        def emit(self, record):
            threading.Thread(target=llm.wake_up).start()

    stream, streams = llm.stream(["a"] * 40, greedy(50)), logging.getLogger("jaxllm")
    next(stream)
    llm.sleep(0, "keep")
    with mock.patch.object(streams, "handlers", [Waker()]):
        assert sum(output.finished for output in stream) == 40
    assert "until another thread calls wake_up()" in caplog.text


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        *(("sleep", {"level": level}) for level in (-1, 3, "1", True)),
        ("sleep", {"mode": "drain"}),
        ("wake_up", {"tags": 1}),
    ],
    ids=str,
)
def test_a_bad_argument_changes_nothing(llm, method, arguments):
    with pytest.raises(InvalidArgumentError, match=next(iter(arguments))):
        getattr(llm, method)(**arguments)
    assert not llm.is_sleeping()


@pytest.mark.slow
@pytest.mark.parametrize("level", [1, 2])
def test_a_wake_that_fails_at_any_point_can_be_retried(llm, level):
    expected = tokens_of(generate(llm, PROMPTS))
    sleep = partial(handle_of(llm).sleep, level, "keep")
    num_transfers = len(weights_on_device(llm)) + 2
    with interrupted(llm, PROMPTS, greedy(), 5, sleep) as (outputs, slept):
        slept.result()
        asleep = live_bytes("device")
        for number in (0, 7, num_transfers - 1):
            with failing_transfer(number), pytest.raises(EngineError, match="out of memory"):
                llm.wake_up()
            assert llm.is_sleeping()
            assert live_bytes("device") == asleep
        llm.wake_up()
        assert tokens_of(outputs.result()) == expected


def test_level_1_without_host_memory_is_refused_and_requests_go_on(llm, monkeypatch):
    expected = tokens_of(generate(llm, PROMPTS))
    monkeypatch.setattr(moves, "available_host_bytes", lambda: 1000)
    sleep = partial(handle_of(llm).sleep, 1, "abort")
    with interrupted(llm, PROMPTS, greedy(), 3, sleep) as (outputs, slept):
        with pytest.raises(EngineError, match=r"host memory.*Level 2"):
            slept.result()
        assert tokens_of(outputs.result()) == expected
    assert llm.sleep(2).is_sleeping


@pytest.mark.usefixtures("like_a_gpu")
def test_the_host_copy_is_made_at_start_and_refreshed_only_where_it_changed(tiny_folder):
    with small_engine(tiny_folder, enable_sleep_mode=True) as llm:
        assert llm.sleep().moved_bytes == 0
        llm.wake_up()
        gain = weights_on_device(llm)[-1] * 2
        llm.update_weights({"model.norm.weight": gain})
        expected = answers(llm)
        for moved in (gain.nbytes, 0):
            assert llm.sleep().moved_bytes == moved
            llm.wake_up()
            assert answers(llm) == expected


@pytest.mark.usefixtures("like_a_gpu")
def test_without_host_memory_it_warns_and_starts(tiny_folder, monkeypatch, caplog):
    monkeypatch.setattr(moves, "available_host_bytes", lambda: 1000)
    with small_engine(tiny_folder, enable_sleep_mode=True) as llm:
        assert "not copied to the host" in caplog.text
        assert not llm.is_sleeping()


@pytest.mark.slow
@pytest.mark.usefixtures("like_a_gpu")
def test_sleep_level_2_is_the_default_and_copies_nothing(tiny_folder):
    before = live_bytes("pinned_host")
    with small_engine(tiny_folder, enable_sleep_mode=True, sleep_level=2) as llm:
        assert live_bytes("pinned_host") == before
        assert llm.sleep().is_sleeping
        assert live_bytes("pinned_host") == before


def test_level_2_never_loses_or_swaps_the_weights(own_folder):
    with small_engine(own_folder) as llm:
        expected, file, moved = answers(llm), own_folder / "model.safetensors", own_folder / "x"
        llm.sleep(2)
        file.rename(moved)
        file.write_bytes(moved.read_bytes()[:-4] + bytes(4))
        os.utime(file, ns=(0, moved.stat().st_mtime_ns))
        assert "lm_head.weight" in llm.wake_up().missing_weights
        with pytest.raises(WeightsMissingError, match=r"lm_head.*model\.safetensors was changed"):
            answers(llm)

        moved.replace(file)
        assert not llm.wake_up().missing_weights
        file.unlink()
        with pytest.raises(WeightsMissingError, match="level 2 would lose"):
            llm.sleep(2)
        llm.sleep(1)
        llm.wake_up()
        assert answers(llm) == expected
