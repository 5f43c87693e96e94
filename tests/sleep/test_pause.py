"""Pauses, and updates that keep the state of running sequences."""

import asyncio
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from jaxllm import AsyncLLM, EngineClosedError, EngineSleepingError, InvalidArgumentError
from tests.support.engine import (
    after_each_step,
    assert_nothing_held,
    counted_tokens,
    handle_of,
    interrupted,
    is_draining,
    preempt_within_step,
    stepping_while,
)
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import SAMPLED, make_variant
from tests.support.helpers import (
    collect,
    generate,
    greedy,
    random_prompts,
    small_engine,
    tokens_of,
)
from tests.support.proposers import ALWAYS
from tests.support.replicas import assert_from, eventually, reference, weights
from tests.support.trainers import assert_follows_spans

PROMPTS = random_prompts(40, 5)
KEPT = [("gemma3", None), ("nemotron_h", None), ("qwen3_5", ALWAYS)]
if IS_EXHAUSTIVE:
    KEPT = [(name, None) for name in SAMPLED] + [("qwen3_5", ALWAYS), ("nemotron_h", ALWAYS)]


@pytest.fixture
def llm(shared_llm):
    shared_llm.update_weights(weights(0), weight_version="old")
    yield shared_llm
    shared_llm.resume_generation()
    shared_llm.wake_up()
    assert_nothing_held(shared_llm)


def submit(llm, params=None):
    """Gives the request's id, and a function that waits for its sample."""
    handle, deltas = handle_of(llm), queue.SimpleQueue()
    [request] = handle.inputs.requests(PROMPTS[1], params or greedy(), streams=False)
    handle.submit([request], deltas.put).result()
    return request.id, lambda: deltas.get(timeout=200)[0].output


def keeping(llm, *changes):
    """For `interrupted`: a pause that keeps the state, with `changes` inside it."""
    handle = handle_of(llm)
    return partial(handle.pause, "keep", False), *changes, handle.resume


def update(llm, seed, version="new"):
    return partial(handle_of(llm).update_weights, weights(seed), version)


@pytest.mark.parametrize("clear_cache", [True, False])
@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_running_requests_follow_the_mode_and_new_ones_wait(llm, mode, clear_cache):
    pause = partial(handle_of(llm).pause, mode, clear_cache)
    with (
        ThreadPoolExecutor(1) as thread,
        counted_tokens(llm) as counts,
        interrupted(llm, PROMPTS[0], greedy(), 5, pause) as (running, paused),
    ):
        paused.result()
        num_steps, late = len(counts), thread.submit(generate, llm, PROMPTS[0])
        eventually(lambda: handle_of(llm).snapshot().num_waiting > (mode == "keep" and clear_cache))
        assert (llm.is_paused(), llm.is_sleeping(), len(counts)) == (True, False, num_steps)
        assert "paused" in repr(llm)
        llm.resume_generation()
    assert not llm.is_paused()
    assert_from(0, late.result())
    [whole], [sample] = tokens_of(late.result()), running.result()[0].outputs
    assert sample.token_ids == (whole[:4] if mode == "abort" else whole)
    assert sample.finish_reason == ("abort" if mode == "abort" else "length")
    if mode != "keep":
        assert late.result()[0].num_cached_tokens == (0 if clear_cache else 32)


def test_a_request_that_comes_during_a_wait_is_held_back_and_can_be_aborted(llm):
    may_step = threading.Event()
    with stepping_while(llm, may_step.is_set):
        _, early = submit(llm)
        paused = handle_of(llm).pause("wait", True)
        eventually(lambda: is_draining(llm))
        (_, late), (unwanted, aborted) = submit(llm), submit(llm)
        handle_of(llm).abort([unwanted])
        assert aborted().finish_reason == "abort"
        may_step.set()
        paused.result()
    assert early().finish_reason == "length"
    llm.update_weights(weights(1), weight_version="new")
    llm.resume_generation()
    assert [span.version for span in late().weight_versions] == ["new"]


def test_an_abort_is_the_way_out_of_a_wait(llm):
    with stepping_while(llm, lambda: False):
        _, sample = submit(llm)
        waiting = handle_of(llm).pause("wait", True)
        llm.pause_generation()
    assert (waiting.result(), sample().finish_reason) == (None, "abort")


def test_requests_wait_through_a_sleep_that_drops_the_weights(llm):
    llm.pause_generation()
    llm.sleep(2)
    _, asleep = submit(llm)
    assert llm.wake_up().missing_weights
    _, awake = submit(llm)
    llm.sleep(1, "wait")
    llm.update_weights(weights(0))
    llm.resume_generation()
    with pytest.raises(EngineSleepingError):
        submit(llm)
    llm.wake_up()
    assert [asleep().token_ids, awake().token_ids] == tokens_of(generate(llm, PROMPTS[1])) * 2


def test_a_call_that_waits_for_its_own_pause_says_so_and_a_close_ends_it(tiny_folder, caplog):
    with small_engine(tiny_folder, step_timeout=0.1) as llm, ThreadPoolExecutor(1) as thread:
        thread.submit(llm.pause_generation)
        waiting = thread.submit(generate, llm, PROMPTS)
        eventually(lambda: "until another thread calls resume_generation()" in caplog.text)
        assert not threading.Event().wait(0.3)
        assert handle_of(llm).snapshot().health == "running"
        llm.close()
        assert isinstance(waiting.exception(), EngineClosedError)


def test_the_asyncio_interface_pauses_too(tiny_folder, caplog):
    async def pause_and_generate(llm):
        await llm.pause_generation(mode="keep", clear_cache=False)
        return await collect(llm.generate(PROMPTS[1], greedy()))

    async def main():
        async with small_engine(tiny_folder, AsyncLLM) as llm, asyncio.timeout(200):
            task = asyncio.create_task(pause_and_generate(llm))
            while "until another task calls resume_generation()" not in caplog.text:
                await asyncio.sleep(0.01)
            assert await llm.is_paused()
            await llm.update_weights(weights(1))
            await llm.resume_generation()
            assert_from(1, (await task)[-1:])

    asyncio.run(main())


@pytest.mark.parametrize("keywords", [{"mode": "freeze"}, {"clear_cache": "false"}])
def test_bad_arguments_are_refused_by_name(llm, keywords):
    with pytest.raises(InvalidArgumentError, match=next(iter(keywords))):
        llm.pause_generation(**keywords)
    assert not llm.is_paused()


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "drafts"), KEPT)
def test_kept_state_is_transformers_cache_under_swapped_weights(variant, drafts, tmp_path):
    models = {"default": make_variant(variant), "new": make_variant(variant, seed=1)}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    # With so few tokens to choose from, many drafts are right.
    params = greedy(40, allowed_token_ids=[7, 8] if drafts else None)
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "speculative_config": drafts}
    with small_engine(tmp_path / "default", **limits) as llm:
        handle = handle_of(llm)
        changes = keeping(
            llm,
            partial(handle.sleep, 1, "keep"),
            partial(handle.update_weights, tmp_path / "new", "new"),
            partial(handle.wake_up, None),
        )
        with interrupted(llm, PROMPTS[0], params, 8, *changes) as (outputs, *_):
            [output] = outputs.result()
        spans = output.outputs[0].weight_versions
        assert [(x.version, x.kept_from) for x in spans] == [("default", None), ("new", "default")]
        assert_follows_spans(output, models)

        whole = {"prompt_token_ids": output.prompt_token_ids + output.outputs[0].token_ids}
        [later] = generate(llm, whole, greedy(2))
        assert later.num_cached_tokens == 0
        assert_follows_spans(later, models)


def test_spans_name_the_oldest_state_until_it_is_computed_again(llm):
    actions = {5: keeping(llm, update(llm, 1)), 9: keeping(llm, update(llm, 2, "newer"))}
    actions[13] = [partial(preempt_within_step, llm)]
    with after_each_step(llm, lambda count: [act() for act in actions.get(count, ())]):
        [output] = generate(llm, PROMPTS[0], greedy(16))
    spans = [(x.version, x.kept_from) for x in output.outputs[0].weight_versions]
    assert spans == [("old", None), ("new", "old"), ("newer", "old"), ("newer", None)]
    assert_follows_spans(output, {"old": reference(0), "new": reference(1), "newer": reference(2)})
    assert generate(llm, PROMPTS[0])[0].num_cached_tokens == 32


@pytest.mark.parametrize("undo", ["level 2", "reset", "resume"])
def test_state_is_kept_only_while_it_is_wanted_and_there(llm, undo):
    handle = handle_of(llm)
    changes = {
        "level 2": [
            partial(handle.sleep, 2, "keep"),
            update(llm, 1),
            partial(handle.wake_up, None),
        ],
        "reset": [update(llm, 1), handle.clear_cache],
        "resume": [handle.resume, partial(handle.sleep, 0, "keep"), update(llm, 1)],
    }[undo]
    changes = keeping(llm, *changes, partial(handle.wake_up, None))
    with interrupted(llm, PROMPTS[0], greedy(), 5, *changes) as (outputs, *_):
        [output] = outputs.result()
    assert [x.kept_from for x in output.outputs[0].weight_versions] == [None, None]
    assert_follows_spans(output, {"old": reference(0), "new": reference(1)})


def test_a_kept_prefill_serves_no_other_sample_and_scores_no_prompt(llm):
    [prompt], changes = random_prompts(100), keeping(llm, update(llm, 1))
    with interrupted(llm, prompt, greedy(3, n=2, temperature=1), 2, *changes) as (outputs, *_):
        [output] = outputs.result()
    assert [x.weight_versions[0].kept_from for x in output.outputs] == ["old", None]
    del output.outputs[0]
    assert_from(1, [output], is_greedy=False)

    changes = keeping(llm, update(llm, 2))
    with interrupted(llm, prompt, greedy(3, prompt_logprobs=1), 2, *changes) as (outputs, *_):
        assert_from(2, outputs.result())
