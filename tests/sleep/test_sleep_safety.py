"""A sleep finishes or changes nothing, and one that nobody asked for loses nothing."""

import logging
import shutil
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm import EngineError, WeightsMissingError
from jaxllm.runtime.memory import moves, pinned
from jaxllm.sleep import memory
from jaxllm.weights import store
from tests.support.engine import (
    assert_nothing_held,
    cache_arrays,
    counted_tokens,
    gpu_of,
    handle_of,
    interrupted,
    program_runner,
    set_default_sleep_level,
    sleep_level_of,
    sleeper_of,
    weights_on_device,
    weights_on_host,
)
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.helpers import (
    generate,
    greedy,
    live_bytes,
    random_prompts,
    small_engine,
    tokens_of,
)
from tests.support.pretend_gpu import pretend_gpu

PROMPTS, CACHED = random_prompts(20, 5), random_prompts(40, seed=1)
PARAMS = greedy(6, logprobs=None)
HEAD, NORM = "lm_head.weight", "model.norm.weight"
# By device and level. Between them, the devices have every mode at every level.
SAMPLED_MODES = {
    "cpu": [["abort"], ["keep", "wait"], ["wait"]],
    "discrete": [["wait"], ["keep"], ["abort"]],
    "integrated": [["keep"], ["keep", "abort"], ["keep"]],
}


@contextmanager
def engine_on(kind, folder):
    with (
        nullcontext() if kind == "cpu" else pretend_gpu(kind == "integrated"),
        small_engine(folder, enable_sleep_mode=True) as llm,
    ):
        yield llm


def answers(llm):
    return tokens_of(generate(llm, PROMPTS, PARAMS))


def fallible_calls(llm):
    """All that a sleep asks of JAX, the driver and the system."""
    calls = [(jax, "device_put"), (jax, "block_until_ready"), program_runner(llm)]
    calls += [(moves, "available_host_bytes"), (pinned, "start_copy"), (pinned, "wait_for_copies")]
    calls += [(store.TensorSource, "changed_file")]
    if gpu := gpu_of(llm):
        return [*calls, (gpu, "release"), (gpu, "free_and_total_bytes")]
    return [*calls, (memory, "resident_bytes"), (memory, "release_host_memory")]


@contextmanager
def failing_in_sleep(llm, fails):
    """Yields the names of the sleep's calls. Each fails if `fails(names so far)`."""
    sleeper, names = sleeper_of(llm), []
    sleep = sleeper.sleep

    def watched(name, function):
        def call(*arguments, **keywords):
            names.append(name)
            if fails(names):
                raise jax.errors.JaxRuntimeError("injected")
            return function(*arguments, **keywords)

        return call

    def watched_sleep(*arguments):
        with ExitStack() as stack:
            for owner, name in fallible_calls(llm):
                failing = watched(name, getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, failing))
            return sleep(*arguments)

    with mock.patch.object(sleeper, "sleep", watched_sleep):
        yield names


@pytest.mark.slow
@pytest.mark.parametrize("kind", SAMPLED_MODES)
def test_a_sleep_that_fails_at_any_point_finishes_or_changes_nothing(kind, own_folder):
    tensors, outcomes = load_file(own_folder / "model.safetensors"), set()
    update = {name: tensors[name] for name in (HEAD, NORM)}
    save_file(update, update_file := own_folder / "update")

    def attempt(level, mode, fails):
        llm.update_weights(update_file)  # so that the host's copy is out of date
        generate(llm, CACHED, greedy(1, logprobs=None))
        on_host = len(weights_on_host(llm))
        sleep = partial(handle_of(llm).sleep, level, mode)
        with (
            failing_in_sleep(llm, fails) as names,
            interrupted(llm, PROMPTS, PARAMS, 3, sleep) as (outputs, slept),
        ):
            error = slept.exception()
            assert llm.is_sleeping() == (error is None), names
            if error:
                assert "injected" in str(error)
                assert tokens_of(outputs.result()) == expected
                assert generate(llm, CACHED, greedy(1, logprobs=None))[0].num_cached_tokens == 32
                assert len(weights_on_host(llm)) == on_host
            else:
                assert bool(cache_arrays(llm)) == (level == 0)
                assert bool(weights_on_device(llm)) == (level == 0), names
                assert not llm.wake_up().missing_weights
                assert (tokens_of(outputs.result()) == expected) == (mode != "abort")
        assert answers(llm) == expected
        outcomes.add(error is None)
        return names

    with engine_on(kind, own_folder) as llm:
        expected = answers(llm)
        for level, modes in enumerate(SAMPLED_MODES[kind]):
            for mode in ("abort", "keep", "wait") if IS_EXHAUSTIVE else modes:
                names = attempt(level, mode, lambda _: False)
                for name in sorted(set(names)):
                    count = names.count(name)
                    for number in range(1, count + 1) if count < 6 else (1, count):
                        attempt(
                            level, mode, lambda x, a=name, n=number: (x[-1], x.count(a)) == (a, n)
                        )
        assert_nothing_held(llm)
    assert outcomes == {True, False}


def test_the_driver_trims_while_changed_weights_are_on_their_way(own_folder):
    with engine_on("discrete", own_folder) as llm:
        llm.update_weights({HEAD: load_file(own_folder / "model.safetensors")[HEAD]})
        (events := gpu_of(llm).events).clear()
        llm.sleep(1)
        assert events == ["copy", "trim", "wait", "trim"]


def test_weights_whose_copy_fails_after_the_cache_has_gone_stay_on_the_device(own_folder, caplog):
    with engine_on("discrete", own_folder) as llm:
        llm.update_weights({HEAD: -load_file(own_folder / "model.safetensors")[HEAD]})
        expected = answers(llm)
        with failing_in_sleep(llm, lambda names: "release" in names):
            assert llm.sleep(1).is_sleeping
        assert "some weights stay on the device" in caplog.text
        assert len(weights_on_device(llm)) == 1
        assert not llm.wake_up().missing_weights
        assert answers(llm) == expected


def test_a_driver_that_fails_after_a_wake_or_an_update_does_not_undo_it(own_folder):
    with engine_on("discrete", own_folder) as llm:
        llm.sleep(1)
        broken = dict.fromkeys(["release", "free_and_total_bytes"], mock.Mock(side_effect=OSError))
        with mock.patch.multiple(gpu_of(llm), **broken):
            assert llm.update_weights({NORM: np.ones(48)}, weight_version="new") == "new"
            assert llm.wake_up()


def test_an_abort_that_cuts_a_wait_short_ends_no_request_if_neither_sleep_succeeds(own_folder):
    with small_engine(own_folder) as llm:
        expected = answers(llm)
        (own_folder / "model.safetensors").unlink()
        sleeps = (partial(handle_of(llm).sleep, 2, mode) for mode in ("wait", "abort"))
        with interrupted(llm, PROMPTS, PARAMS, 2, *sleeps) as (outputs, *slept):
            assert all(isinstance(x.exception(), WeightsMissingError) for x in slept)
            assert tokens_of(outputs.result()) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wanted", "update", "deleted", "host_is_full", "level"),
    [
        (2, None, None, False, 2),
        (2, None, "model", False, 1),
        (2, None, "model", True, None),
        (1, None, None, True, 2),
        (2, "arrays", None, False, 1),
        (1, "arrays", None, True, None),
        (2, "folder", None, False, 1),
        (2, "folder", "update", False, 1),
        (1, "folder", None, True, 2),
        (1, "folder", "update", True, None),
    ],
)
def test_a_sleep_that_nobody_asked_for_takes_a_level_that_loses_nothing(
    own_folder, tmp_path, wanted, update, deleted, host_is_full, level
):
    tensors = {HEAD: -load_file(own_folder / "model.safetensors")[HEAD]}
    (tmp_path / "update").mkdir()
    save_file(tensors, tmp_path / "update/model.safetensors")
    with small_engine(own_folder, sleep_level=wanted) as llm:
        if update:
            llm.update_weights(tensors if update == "arrays" else tmp_path / "update")
        expected = answers(llm)
        if deleted:
            shutil.rmtree(tmp_path / deleted)
        with mock.patch.object(
            moves, "available_host_bytes", return_value=2**40 * (not host_is_full)
        ):
            error = handle_of(llm).sleep_without_loss().exception()
        assert (None if error else sleep_level_of(llm)) == level
        assert llm.is_sleeping() == (level is not None)
        if level == 1:
            shutil.rmtree(tmp_path / "update", ignore_errors=True)
        assert not llm.wake_up().missing_weights
        assert answers(llm) == expected


@pytest.mark.slow
def test_an_integrated_gpu_never_holds_a_weight_twice(own_folder, caplog):
    caplog.set_level(logging.INFO, "jaxllm")
    head = -load_file(own_folder / "model.safetensors")[HEAD]
    device, host = live_bytes("device"), live_bytes("pinned_host")

    def held():
        return live_bytes("device") - device, live_bytes("pinned_host") - host

    def cycle(kept_bytes, meanwhile=lambda: None):
        expected = answers(llm)
        assert held()[1] == llm.sleep(1).moved_bytes == 0
        meanwhile()
        assert held() == (kept_bytes, 0)
        assert not llm.wake_up().missing_weights
        assert (answers(llm) == expected) == (meanwhile is not update)

    def update():
        llm.update_weights({HEAD: head})

    with engine_on("integrated", own_folder) as llm:
        cycle(0)
        cycle(head.nbytes, update)
        cycle(head.nbytes)
        llm.save_checkpoint(own_folder / "saved")
        cycle(0)
        shutil.rmtree(own_folder)
        cycle(sum(x.nbytes for x in weights_on_device(llm)))
    assert caplog.text.count("shares the host's memory") == 1


def test_an_integrated_gpus_unasked_sleep_does_not_trust_an_updates_files(own_folder):
    save_file({HEAD: -load_file(own_folder / "model.safetensors")[HEAD]}, own_folder / "update")
    with engine_on("integrated", own_folder) as llm:
        llm.update_weights(own_folder / "update")
        expected = answers(llm)
        set_default_sleep_level(llm, 2)
        handle_of(llm).sleep_without_loss().result()
        assert len(weights_on_device(llm)) == 1
        (own_folder / "update").unlink()
        assert not llm.wake_up().missing_weights
        assert answers(llm) == expected


@pytest.mark.parametrize("has_room", [True, False])
def test_kept_requests_resume_on_an_integrated_gpu(own_folder, has_room, monkeypatch):
    with engine_on("integrated", own_folder) as llm:
        with counted_tokens(llm) as undisturbed:
            expected = answers(llm)
        llm.reset_prefix_cache()
        monkeypatch.setattr(moves, "available_host_bytes", lambda: 2**40 * has_room)
        sleep = partial(handle_of(llm).sleep, 1, "keep")
        with (
            counted_tokens(llm) as counts,
            interrupted(llm, PROMPTS, PARAMS, 3, sleep) as (outputs, slept),
        ):
            assert bool(slept.result().moved_bytes) == has_room
            with (
                mock.patch.object(memory, "available_host_bytes", return_value=1000),
                pytest.raises(EngineError, match=r"out of memory.*for weights.*Nothing is lost"),
            ):
                llm.wake_up()
            llm.wake_up()
            assert tokens_of(outputs.result()) == expected
        assert (sum(counts) == sum(undisturbed)) == has_room
