"""Replicas in child processes."""

import copy
import queue
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import psutil
import pytest
import torch

from jaxllm import (
    CheckpointError,
    EngineError,
    EngineSleepingError,
    InvalidArgumentError,
    SamplingParams,
    StructuredOutputsParams,
    WeightsMissingError,
)
from jaxllm.engine.requests.request import ReasoningParams
from jaxllm.text.parsers.answer_start import answer_finder
from tests.support import engine
from tests.support.engine import handle_of, on_replica, stats_of
from tests.support.helpers import (
    assert_matches,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    shaped,
    small_engine,
    tokens_of,
)
from tests.support.replicas import (
    CHECKED_PAIR,
    PAIR,
    RestartChecks,
    apart,
    assert_each_has,
    assert_from,
    eventually,
    generate_on_each,
    joined,
    kill,
    reference,
    standing_still,
    states,
    under_way,
    wait_for_all,
    weights,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(tiny_folder):
    with small_engine(tiny_folder, **CHECKED_PAIR) as llm:
        yield llm


class TestChecks(RestartChecks):
    def test_every_kind_of_request_gives_what_one_engine_gives(self, llm, shared_llm):
        class Mine(SamplingParams):
            """No replica can import this."""

        seeded = partial(SamplingParams, seed=3, n=2, max_tokens=10)
        find = answer_finder("qwen3", "<think>")
        cases = [
            seeded(stop=["a", "EN"], logit_bias={5: 2.0}, repetition_penalty=1.3, min_tokens=2),
            seeded(bad_words=["hello", "xy"], allowed_token_ids=list(range(200, 270))),
            seeded(logprobs=2, logprob_token_ids=[7, 9], top_k=20, top_p=0.8),
            seeded(structured_outputs=StructuredOutputsParams(regex="[a-c]{3}")),
            shaped({"n": 2}, choice=["yes", "no"]),
            Mine(seed=1, max_tokens=4),
            ReasoningParams(
                **{"seed": 1, "max_tokens": 16, "stop": ["!"], "thinking_token_budget": 3},
                find_answer=find,
                reasoning_format="qwen3",
            ),
        ]
        prompts = [{"prompt": f"{number}<think>"} for number in range(len(cases))]
        ours, theirs = (generate(x, prompts, cases) for x in (llm, shared_llm))
        assert list(map(summary, ours)) == list(map(summary, theirs))
        assert "</think>" in ours[-1].outputs[0].text
        chat = [{"role": "user", "content": "hello"}]
        ours, theirs = (x.chat(chat, greedy(5), use_tqdm=False)[0] for x in (llm, shared_llm))
        assert summary(ours) == summary(theirs)

    def test_a_stream_adds_up_to_the_whole_answer(self, llm):
        [prompt], params = random_prompts(40), greedy(prompt_logprobs=1)
        deltas = list(llm.stream(prompt, params))
        assert len(deltas) > 1
        assert all(len(x.prompt_logprobs) == 40 for x in deltas)
        assert_from(0, [joined(deltas)])

    def test_embeddings_match_transformers(self, llm):
        prompts = random_prompts(40, 7, 20)
        outputs = llm.embed(prompts, use_tqdm=False)
        for prompt, output in zip(prompts, outputs, strict=True):
            with torch.no_grad():
                hidden = reference(0).model(torch.tensor([prompt["prompt_token_ids"]]))[0][0, -1]
            np.testing.assert_allclose(output.outputs.embedding, hidden / hidden.norm(), atol=1e-4)

    def test_a_group_of_samples_is_prefilled_once_until_the_cache_is_reset(self, llm):
        prompts, cached = random_prompts(40, 41), []
        for resets in (False, False, True):
            assert not resets or llm.reset_prefix_cache()
            before = [x.stats.cached_tokens for x in states(llm)]
            generate(llm, prompts, SamplingParams(n=3, max_tokens=2))
            cached.append(
                np.subtract([x.stats.cached_tokens for x in states(llm)], before).tolist()
            )
        assert cached == [[2 * 32] * 2, [3 * 32] * 2, [2 * 32] * 2]

    def test_priorities_apply_within_each(self, llm):
        stream = llm.stream(apart(random_prompts(*[5] * 6)), greedy(3), priority=[9, 9, 1, 1, 0, 0])
        order = [int(x.request_id) for x in stream if x.finished]
        first = min(order)
        assert order.index(first) > order.index(first + 4)
        assert order.index(first + 1) > order.index(first + 5)

    def test_leaving_a_stream_aborts_it_on_both(self, llm):
        with standing_still(llm, after_steps=3):
            stream = llm.stream(apart(random_prompts(5, 5)), greedy(400))
            next(stream)
            stream.close()
            eventually(lambda: not any(x.has_requests for x in states(llm)))

    @pytest.mark.parametrize("is_cut_short", [False, True])
    def test_a_sleep_waits_for_requests_until_a_later_one_aborts_them(self, llm, is_cut_short):
        with under_way(llm, random_prompts(20, 25), greedy(20)) as outputs:
            waiting = handle_of(llm).sleep(1, "wait")
            with pytest.raises(EngineSleepingError, match="finishing its requests"):
                generate(llm, random_prompts(5))
            assert not waiting.done()
            if is_cut_short:
                llm.sleep(0)
        assert waiting.result().is_sleeping
        reasons = {x.outputs[0].finish_reason for x in outputs.result()}
        assert reasons == {"abort" if is_cut_short else "length"}

    def test_a_request_takes_its_place_among_changes_that_nobody_waits_for(self, llm):
        handle = handle_of(llm)
        handle.sleep(1, "abort"), handle.update_weights(weights(1), "new"), handle.wake_up(None)
        assert_each_has(llm, 1, "new")

    def test_an_update_can_be_withdrawn_until_it_begins(self, llm):
        handle = handle_of(llm)
        with under_way(llm, random_prompts(20, 25), greedy(20)):
            handle.sleep(0, "wait")
            assert handle.update_weights(weights(1), "new").cancel()
        llm.wake_up()
        assert_each_has(llm, 0)

    def test_a_refused_update_changes_nothing(self, llm, tmp_path):
        version = llm.get_weight_version()
        with pytest.raises(InvalidArgumentError, match="has shape"):
            llm.update_weights({"model.norm.weight": np.ones(3)})
        with pytest.raises(CheckpointError, match=r"^there is no folder"):
            llm.update_weights(tmp_path / "nothing")
        assert_each_has(llm, 0, version)

    def test_a_path_that_holds_other_weights_for_each_is_an_error(self, llm, tmp_path):
        for seed in (1, 2):
            reference(seed).save_pretrained(tmp_path / str(seed))
        on_replica(llm, 1, engine.redirect_next_update, tmp_path / "2")
        with pytest.raises(CheckpointError, match="the replicas found different weights"):
            llm.update_weights(tmp_path / "1")
        assert not any(x.has_all_weights for x in states(llm))

    def test_an_update_in_bfloat16_leaves_no_copy_behind(self, llm):
        rounded = copy.deepcopy(reference(1)).bfloat16()
        arrays = {k: jnp.asarray(x.float().numpy(), "bfloat16") for k, x in weights(1).items()}
        llm.update_weights(arrays)
        outputs, exact = generate_on_each(llm, random_prompts(20, 20)), rounded.float()
        exact.model.rotary_emb = reference(1).model.rotary_emb
        assert_matches(outputs, partial(reference_logprobs, exact))
        shared = [x for x in Path("/proc/self/fd").iterdir() if "jaxllm-update" in str(x.resolve())]
        assert {x.stat().st_size for x in shared} == {0}

    def test_a_sleep_that_fails_on_one_is_undone_even_at_level_2(self, llm):
        version = llm.update_weights(weights(1))
        on_replica(llm, 0, engine.fail_once, "sleep")
        with pytest.raises(EngineError, match=r"replica 0: .*injected"):
            llm.sleep(2)
        assert not llm.is_sleeping()
        assert_each_has(llm, 1, version)

    def test_a_wake_that_fails_on_one_is_undone_without_loss(self, llm):
        llm.sleep(2)
        version = llm.update_weights(weights(1))
        on_replica(llm, 1, engine.fail_once, "wake")
        with pytest.raises(EngineError, match=r"replica 1: .*injected"):
            llm.wake_up()
        assert llm.is_sleeping()
        assert not any(on_replica(llm, index, engine.holds_device) for index in (0, 1))
        assert not llm.wake_up().missing_weights
        assert_each_has(llm, 1, version)

    def test_an_update_survives_a_death_in_the_middle_of_it(self, llm):
        restarts = handle_of(llm).snapshot().num_restarts
        on_replica(llm, 0, engine.die_in_next_update)
        version = llm.update_weights(weights(2))
        assert_from(2, generate(llm, random_prompts(9, 9)))
        eventually(
            lambda: (
                engine.starting_replicas(llm) or handle_of(llm).snapshot().num_restarts > restarts
            )
        )
        llm.sleep(1)  # which must free the new one's device too
        assert not any(on_replica(llm, index, engine.holds_device) for index in (0, 1))
        llm.wake_up()
        assert_each_has(llm, 2, version)

    def test_samples_that_had_ended_are_not_given_twice(self, llm):
        restarts = handle_of(llm).snapshot().num_restarts
        [prompt], params = random_prompts(5), SamplingParams(n=4, seed=1, max_tokens=8)
        expected, ended = generate(llm, prompt, params), stats_of(llm).finished["length"]
        with ThreadPoolExecutor(1) as thread:
            with standing_still(llm, after_steps=12):
                outputs = thread.submit(generate, llm, prompt, params)
                eventually(lambda: stats_of(llm).finished["length"] == ended + 2)
                kill(llm, [x.has_requests for x in states(llm)].index(True))
            assert tokens_of(outputs.result()) == tokens_of(expected)
        wait_for_all(llm, restarts + 1)

    def test_with_every_replica_lost_requests_wait_and_files_restore_the_weights(
        self, llm, tmp_path, monkeypatch
    ):
        monkeypatch.setattr("jaxllm.replicas.dispatch._MAX_LOSSES", 2)
        reference(1).save_pretrained(tmp_path)
        version = llm.update_weights(tmp_path)
        with ThreadPoolExecutor(1) as thread, standing_still(llm):
            suspect = thread.submit(generate, llm, random_prompts(5))
            eventually(lambda: any(x.has_requests for x in states(llm)))
            first = [x.has_requests for x in states(llm)].index(True)
            kill(llm, first), kill(llm, 1 - first)
            assert "in the last of 2 attempts" in suspect.result()[0].outputs[0].stop_reason
        handle, inbox = handle_of(llm), queue.SimpleQueue()
        [request] = handle.inputs.requests(random_prompts(5), greedy(), streams=True)
        handle.submit([request], inbox.put), handle.abort([request.id]).result()
        assert [x.output.finish_reason for x in inbox.get_nowait()] == ["abort"]
        assert_from(1, generate(llm, random_prompts(9)))
        wait_for_all(llm)
        assert_each_has(llm, 1, version)

    def test_weights_that_were_lost_with_every_replica_are_asked_for(self, llm):
        version = llm.update_weights(weights(1))
        llm.sleep(1)
        kill(llm, 0), kill(llm, 1)
        assert not engine.starting_replicas(llm)  # a trainer may have the devices
        assert llm.wake_up().missing_weights
        with pytest.raises(WeightsMissingError):
            generate(llm, random_prompts(9))
        assert llm.get_weight_version() == version
        llm.update_weights(weights(2))
        wait_for_all(llm)
        assert_each_has(llm, 2)


def summary(output):
    def entries(row):
        return [(id_, x.rank, x.decoded_token) for id_, x in row.items()]

    return output.prompt_token_ids, [
        (x.text, x.token_ids, x.finish_reason, x.stop_reason, list(map(entries, x.logprobs or ())))
        for x in output.outputs
    ]


def test_frozen_and_stalled_replicas_are_replaced_and_never_read_changed_files(own_folder, caplog):
    """With tensor parallelism, and against the unseeded samples of one engine."""
    keywords = {"seed": 4, "tensor_parallel_size": 2, "step_timeout": 5}
    prompts, params = random_prompts(9, 9, 9, 9), SamplingParams(max_tokens=8)
    with small_engine(own_folder, **PAIR | keywords | {"data_parallel_size": 1}) as llm:
        expected = [tokens_of(generate(llm, prompts, params)) for _ in range(3)]
    with small_engine(own_folder, **PAIR | keywords) as llm:
        assert tokens_of(generate_on_each(llm, prompts, params)) == expected[0]
        reference(1).save_pretrained(own_folder)
        frozen = psutil.Process(on_replica(llm, 0, engine.process_id))
        frozen.suspend()
        assert tokens_of(generate(llm, prompts, params)) == expected[1]
        assert "replica 0 is lost: it gave no sign of life for 5 s" in caplog.text
        wait_for_all(llm, 1)
        assert not frozen.is_running()
        on_replica(llm, 1, engine.hang_next_step)
        assert tokens_of(generate(llm, apart(prompts), params)) == expected[2]
        # The front end hears of it from the failed requests or from the next sign of life.
        causes = "a step did not return within step_timeout=5 s", "its engine has stalled"
        assert any(f"replica 1 is lost: {cause}" in caplog.text for cause in causes)


def test_warm_up_covers_each_replica_and_one_that_is_restarted(tiny_folder):
    keywords = PAIR | {"max_num_seqs": 1, "max_num_batched_tokens": 16}
    with small_engine(tiny_folder, **keywords) as llm:
        assert on_replica(llm, 1, engine.missing_programs)
        llm.warm_up()
        kill(llm, 0)
        wait_for_all(llm, 1)
        assert not any(on_replica(llm, index, engine.missing_programs) for index in (0, 1))
