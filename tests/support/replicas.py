"""The checks that two replicas must pass wherever they run. It needs no server's packages."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from uuid import uuid4

import jax.numpy as jnp
import psutil
import pytest

from jaxllm import (
    EngineError,
    EngineSleepingError,
    InvalidArgumentError,
    LoRARequest,
    SamplingParams,
    WeightsMissingError,
)
from tests.support import engine
from tests.support.adapters import make_adapter
from tests.support.engine import handle_of, on_replica
from tests.support.families import make_reference
from tests.support.held_adapters import num_adapters
from tests.support.helpers import (
    assert_matches,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    tokens_of,
)
from tests.support.trainers import assert_follows_spans

# Two buckets of each kind, so that little is compiled.
PAIR = {"data_parallel_size": 2, "max_num_seqs": 2, "max_num_batched_tokens": 32}
CHECKED_PAIR = PAIR | {"enable_lora": True, "lora_target_modules": ["v_proj", "down_proj"]}


@cache
def reference(seed):
    """That of seed 0 is in `tiny_folder`."""
    return make_reference("llama", seed=seed)


def weights(seed):
    return reference(seed).state_dict()


def assert_from(seed, outputs, is_greedy=True):
    assert_matches(outputs, partial(reference_logprobs, reference(seed)), is_greedy)


def eventually(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def states(llm):
    return handle_of(llm).snapshot().replicas


def tokens_by_replica(llm):
    return [state.stats.generated_tokens for state in states(llm)]


def wait_for_all(llm, num_restarts=0):
    def are_up():
        now = handle_of(llm).snapshot()
        return now.num_restarts >= num_restarts and {x.health for x in now.replicas} == {"running"}

    eventually(are_up)


def apart(prompts):
    """So that no replica holds their prefixes, and they go by load alone."""
    return [prompt | {"cache_salt": uuid4().hex} for prompt in prompts]


def generate_on_each(llm, prompts, params=None, **keywords):
    """Fails unless every replica took part."""
    before = tokens_by_replica(llm)
    outputs = llm.generate(apart(prompts), params or greedy(), use_tqdm=False, **keywords)
    assert all(now > then for now, then in zip(tokens_by_replica(llm), before, strict=True))
    return outputs


def assert_each_has(llm, seed, version=None):
    outputs = generate_on_each(llm, random_prompts(*[20] * len(states(llm))), greedy(4))
    assert_from(seed, outputs)
    assert version in (None, llm.get_weight_version())
    spans = {span.version for x in outputs for span in x.outputs[0].weight_versions}
    assert spans == {x.weight_version for x in states(llm)} == {llm.get_weight_version()}


def adapter(seed, folder=None):
    targets = CHECKED_PAIR["lora_target_modules"]
    return make_adapter(reference(0), folder, seed, target_modules=targets)


def assert_each_applies(llm, lora_request, oracle):
    outputs = generate_on_each(llm, random_prompts(20, 20), greedy(4), lora_request=lora_request)
    assert_matches(outputs, partial(reference_logprobs, oracle))


@contextmanager
def standing_still(llm, after_steps=0):
    """Every replica takes commands, but only so many steps."""
    indices = range(len(states(llm)))
    for index in indices:
        on_replica(llm, index, engine.limit_steps, after_steps)
    try:
        yield
    finally:
        for index in indices:
            if engine.replicas_of(llm)[index]:
                on_replica(llm, index, engine.limit_steps, None)


@contextmanager
def under_way(llm, prompts, params):
    """Yields the future of the outputs. The requests stand still after some tokens meanwhile."""
    before = tokens_by_replica(llm)
    with ThreadPoolExecutor(1) as thread, standing_still(llm, after_steps=5):
        outputs = thread.submit(generate, llm, apart(prompts), params)
        eventually(lambda: all(map(int.__gt__, tokens_by_replica(llm), before)))
        yield outputs


def kill(llm, index):
    """Returns once the front end knows."""
    victim = engine.replicas_of(llm)[index]
    os.kill(on_replica(llm, index, engine.process_id), signal.SIGKILL)
    eventually(lambda: engine.replicas_of(llm)[index] is not victim)


class ReplicaChecks:
    """A subclass gives the fixture `pair`: an `LLM` of `tiny_folder` with `CHECKED_PAIR`."""

    @pytest.fixture
    def llm(self, pair, tiny_folder):
        pair.wake_up()
        pair.resume_generation()
        wait_for_all(pair)
        pair.update_weights(tiny_folder)
        yield pair
        engine.assert_no_request_is_tracked(pair)

    def test_both_match_transformers(self, llm):
        prompts = random_prompts(70, 5, 33, 16)
        assert_from(0, generate_on_each(llm, prompts, greedy(prompt_logprobs=2)))

    def test_a_seed_gives_the_same_on_both_and_no_seed_does_not(self, llm):
        twice = random_prompts(20) * 2
        seeded = generate_on_each(llm, twice, SamplingParams(seed=5, max_tokens=12, logprobs=1))
        assert_from(0, seeded, is_greedy=False)
        first, second = tokens_of(seeded)
        assert first == second
        first, second = tokens_of(generate_on_each(llm, twice, SamplingParams(max_tokens=12)))
        assert first != second

    def test_each_turn_of_two_agents_finds_its_prefix(self, llm):
        page = engine.capacity_of(llm).page_size
        prompts = [x["prompt_token_ids"] for x in random_prompts(*[2 * page + 8] * 2, seed=1)]
        for turn in range(3):
            prompts.reverse()  # taking turns would send each to the other's replica
            outputs = generate(llm, [{"prompt_token_ids": x} for x in prompts], greedy(20))
            assert_from(0, outputs)
            cached = (len(prompts[0]) - 1) // page * page if turn else 0
            assert [x.num_cached_tokens for x in outputs] == [cached] * 2
            prompts = [x.prompt_token_ids + x.outputs[0].token_ids for x in outputs]

    @pytest.mark.parametrize("level", [1, 2])
    def test_a_sleep_frees_both_and_keeps_their_requests(self, llm, level):
        with under_way(llm, random_prompts(20, 25), greedy(20)) as outputs:
            assert not llm.sleep(level, "keep")
            assert llm.is_sleeping()
            assert not any(on_replica(llm, index, engine.holds_device) for index in (0, 1))
            with pytest.raises(EngineSleepingError):
                generate(llm, random_prompts(5))
            assert llm.wake_up()
        assert_from(0, outputs.result())

    def test_updates_reach_both_awake_and_asleep(self, llm):
        assert llm.update_weights(weights(1), weight_version=7) == "7"
        assert_each_has(llm, 1, "7")
        llm.sleep(1)
        llm.update_weights({name: jnp.asarray(x.numpy()) for name, x in weights(2).items()})
        llm.wake_up()
        assert_each_has(llm, 2)
        llm.sleep(2)
        assert llm.wake_up(["weights"]).missing_weights
        llm.update_weights(iter(weights(1).items()), weight_version="last")
        assert llm.is_sleeping()
        assert llm.wake_up(["kv_cache"])
        assert_each_has(llm, 1, "last")

    def test_a_pause_keeps_the_state_of_both_through_an_update(self, llm):
        old, prompts = llm.get_weight_version(), random_prompts(20, 25)
        with ThreadPoolExecutor(1) as thread, under_way(llm, prompts, greedy(20)) as outputs:
            llm.pause_generation(mode="keep", clear_cache=False)
            llm.sleep(1, "keep")
            late = thread.submit(generate, llm, prompts)
            eventually(lambda: handle_of(llm).snapshot().num_waiting == 2)
            new = llm.update_weights(weights(1))
            llm.wake_up()
            assert llm.is_paused()
            llm.resume_generation()
        assert_from(1, late.result())
        for output in outputs.result():
            assert [x.kept_from for x in output.outputs[0].weight_versions] == [None, old]
            assert_follows_spans(output, {old: reference(0), new: reference(1)})

    def test_both_wake_from_what_one_has_saved(self, llm, tmp_path):
        version = llm.update_weights(weights(1))
        llm.save_checkpoint(tmp_path / "saved")
        llm.sleep(2)
        assert handle_of(llm).can_restore_weights().result()
        assert not llm.wake_up().missing_weights
        assert_each_has(llm, 1, version)

    def test_adapters_reach_both_and_leave_both(self, llm):
        own, before = LoRARequest("policy", 1), on_replica(llm, 1, num_adapters)
        for seed in (1, 2):
            llm.add_lora(own, oracle := adapter(seed))
            llm.wake_up()
            assert_each_applies(llm, own, oracle)
            llm.sleep(seed)
        llm.wake_up()
        assert_each_applies(llm, own, oracle)
        assert on_replica(llm, 1, num_adapters) > before
        assert llm.remove_lora(1)
        assert_each_has(llm, 0)
        eventually(lambda: on_replica(llm, 1, num_adapters) <= before)

    def test_a_prefix_draws_only_requests_with_its_adapter(self, llm):
        """Taking turns would send each to the other's replica."""
        page, requests = engine.capacity_of(llm).page_size, [LoRARequest("policy", 1), None]
        llm.add_lora(requests[0], adapter(1))
        prompts, before = apart(random_prompts(2 * page + 8)) * 2, tokens_by_replica(llm)
        for cached in (0, 2 * page):
            requests.reverse()
            outputs = llm.generate(prompts, greedy(2), use_tqdm=False, lora_request=requests)
            assert [x.num_cached_tokens for x in outputs] == [cached] * 2
        assert tokens_by_replica(llm) == [count + 4 for count in before]
        llm.remove_lora(1)

    @pytest.mark.parametrize("where", ["check", "write"])
    def test_none_serves_after_an_update_that_failed_on_one(self, llm, where):
        version = llm.get_weight_version()
        on_replica(llm, 1, engine.fail_once, where)
        with pytest.raises(EngineError, match=f"replica 1: .*injected failure in {where}"):
            llm.update_weights(weights(1))
        assert [(x.weight_version, x.has_all_weights) for x in states(llm)] == [
            (version, False)
        ] * 2
        with pytest.raises(WeightsMissingError, match="supply them with update_weights"):
            generate(llm, random_prompts(5, 5))
        assert_each_has(llm, 1, llm.update_weights(weights(1)))


class RestartChecks(ReplicaChecks):
    """For replicas that have a process of their own, on this machine."""

    def test_a_replica_killed_under_load_fails_only_its_started_streams(self, llm):
        version, restarts = llm.update_weights(weights(1)), handle_of(llm).snapshot().num_restarts
        by_id = {}
        with ThreadPoolExecutor(2) as thread:
            # Each gets a request that does not stream, then a stream, then two that find no seat.
            with standing_still(llm):
                whole = thread.submit(generate, llm, apart(random_prompts(9, 8)), greedy(30))
                eventually(lambda: all(x.has_requests for x in states(llm)))
                stream = llm.stream(apart(random_prompts(*[7] * 6, seed=1)), greedy(30))
                first = thread.submit(next, stream)
                eventually(lambda: [x.num_waiting for x in states(llm)] == [4, 4])
                for index in (0, 1):
                    on_replica(llm, index, engine.limit_steps, 10)
                by_id[first.result().request_id] = [first.result()]
                while len(by_id) < 2:
                    by_id.setdefault((output := next(stream)).request_id, []).append(output)
                kill(llm, 1)
            for output in stream:
                by_id.setdefault(output.request_id, []).append(output)
            assert_from(1, whole.result())
        ends = {id_: outputs[-1].outputs[0] for id_, outputs in by_id.items()}
        [failed] = [id_ for id_, end in ends.items() if end.finish_reason == "error"]
        assert "replica (1) was lost" in ends[failed].stop_reason
        assert len(ends) == 6
        assert_from(1, [joined(outputs) for id_, outputs in by_id.items() if id_ != failed])
        assert 0 < len(tokens_of([joined(by_id[failed])])[0]) < 30
        wait_for_all(llm, restarts + 1)
        assert_each_has(llm, 1, version)  # which no file holds

    def test_a_replica_that_restarts_during_a_pause_joins_it(self, llm):
        restarts = handle_of(llm).snapshot().num_restarts
        with under_way(llm, random_prompts(20, 25), greedy(20)) as outputs:
            llm.pause_generation(mode="keep")
            kill(llm, 1)
            wait_for_all(llm, restarts + 1)
            assert [x.is_paused for x in states(llm)] == [True, True]
            assert handle_of(llm).snapshot().num_waiting == 2
            llm.resume_generation()
        assert_from(0, outputs.result())
        assert_each_has(llm, 0)

    def test_a_replica_that_restarts_gets_adapters_that_no_file_holds(self, llm, tmp_path):
        restarts, saved = handle_of(llm).snapshot().num_restarts, tmp_path / "adapter"
        oracles = {LoRARequest("saved", 1, saved): adapter(1, saved)}
        oracles[own := LoRARequest("policy", 2)] = adapter(2)
        llm.add_lora(own, oracles[own])
        for request, oracle in oracles.items():
            assert_each_applies(llm, request, oracle)
        shutil.rmtree(saved)
        llm.update_weights(oracles[own])
        kill(llm, 1)
        wait_for_all(llm, restarts + 1)
        assert_each_applies(llm, None, oracles[own])
        with pytest.raises(InvalidArgumentError, match="the whole base first"):
            llm.update_weights(adapter(3))
        llm.update_weights(weights(0))
        llm.update_weights(merged := adapter(3))
        assert_each_applies(llm, None, merged)
        llm.update_weights(weights(0))
        for request, oracle in oracles.items():
            assert_each_applies(llm, request, oracle)
            llm.remove_lora(request.lora_int_id)


def joined(deltas):
    """The outputs of one stream of one sample, as one."""
    last = deltas[-1].outputs[0]
    last.token_ids = [id_ for x in deltas for id_ in x.outputs[0].token_ids]
    last.logprobs = [row for x in deltas for row in x.outputs[0].logprobs]
    return deltas[-1]


def have_ended(children):
    def has_ended(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE  # a container may have nobody to reap it
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, children))
