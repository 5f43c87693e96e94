"""Serving from a few buckets while the others compile."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import transformers

from jaxllm import SamplingParams, _base_llm
from jaxllm._local_engine import start_engine
from jaxllm.engine.step.compiler import Compiler
from jaxllm.engine.step.warm_up import Buckets
from jaxllm.errors import CheckpointError, EngineClosedError, EngineError
from jaxllm.sleep.sleeper import Sleeper
from tests.support.engine import handle_of, missing_programs, program_runner
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import VOCAB_SIZE
from tests.support.helpers import (
    assert_matches,
    assert_nothing_compiles,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    small_engine,
)
from tests.support.media import assert_media_matches, media_prompt, plain_tokens
from tests.support.pictures import picture_file
from tests.support.proposers import ALWAYS, counted_drafts
from tests.support.seeing import IDEFICS3
from tests.support.servers import run_serve_command, wait_until
from tests.support.towers import save_media_model

pytestmark = pytest.mark.slow
THREAD = "jaxllm-warm-up"
start_serving = partial(start_engine, warms_up=True, in_background=True)


@pytest.fixture(scope="module")
def reference(tiny_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)


@pytest.fixture(autouse=True)
def engines_start_as_the_servers_do(monkeypatch):
    monkeypatch.setattr(_base_llm, "start_engine", start_serving)
    yield
    assert not is_compiling()


def is_compiling():
    return THREAD in {thread.name for thread in threading.enumerate()}


@contextmanager
def held_back(folder, key=("decode", 1), error=None, **keywords):
    """An engine whose background thread stands before `key` until the event is set."""
    has_arrived, may_go_on, lower = threading.Event(), threading.Event(), Compiler.lower

    def wait_and_lower(compiler, own):
        if own == key and threading.current_thread().name == THREAD:
            has_arrived.set()
            may_go_on.wait()
            if error:
                raise error
        return lower(compiler, own)

    with (
        mock.patch.object(Compiler, "lower", wait_and_lower),
        small_engine(folder, **keywords) as llm,
    ):
        try:
            assert has_arrived.wait(200)
            yield llm, may_go_on
        finally:
            may_go_on.set()


def steps_for_one_short_prompt(llm, reference):
    owner, name = program_runner(llm)
    with mock.patch.object(owner, name, wraps=getattr(owner, name)) as run:
        outputs = generate(llm, random_prompts(5), greedy(3, prompt_logprobs=1))
    assert_matches(outputs, partial(reference_logprobs, reference))
    return {call.args for call in run.call_args_list if call.args[0] in ("mixed", "decode")}


def test_any_request_runs_on_the_first_buckets_and_later_on_its_own(tiny_folder, reference, caplog):
    costly = {"top_p": 0.9, "presence_penalty": 1, "bad_words": ["ab"], "logprob_token_ids": [1]}
    params = [SamplingParams(top_k=100, **costly), SamplingParams(top_k=5), greedy()]
    with held_back(tiny_folder, pooler_config={"pooling_type": "MEAN"}) as (llm, may_go_on):
        with assert_nothing_compiles(caplog):
            assert steps_for_one_short_prompt(llm, reference) == {("mixed", 32), ("decode", 4)}
            for own in params:
                assert generate(llm, random_prompts(3, 70), own)[1].finished
            assert llm.embed("a", use_tqdm=False)[0].outputs.embedding
        may_go_on.set()
        handle_of(llm).background_warm_up.result(200)
        assert not missing_programs(llm)
        with assert_nothing_compiles(caplog):
            llm.update_weights(reference)
            assert steps_for_one_short_prompt(llm, reference) == {("mixed", 16), ("decode", 1)}


def test_steps_have_drafts_once_their_bucket_is_ready(tiny_folder, reference, caplog):
    config = ALWAYS | {"prompt_lookup_min": 1}
    prompt = {"prompt_token_ids": list(range(VOCAB_SIZE))}  # so that every token has a match
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 7}  # too few for two sequences' drafts
    with held_back(tiny_folder, speculative_config=config, **sizes) as (llm, may_go_on):
        with assert_nothing_compiles(caplog), counted_drafts(llm) as early:
            outputs = generate(llm, prompt)
        may_go_on.set()
        handle_of(llm).background_warm_up.result(200)
        with assert_nothing_compiles(caplog), counted_drafts(llm) as late:
            outputs += generate(llm, prompt)
    assert early.drafted == 0 < late.drafted
    assert_matches(outputs, partial(reference_logprobs, reference))


@pytest.mark.parametrize("error", [None, RuntimeError("injected")][: 1 + IS_EXHAUSTIVE])
def test_text_passes_a_picture_whose_tower_still_compiles(error, tmp_path, caplog):
    model, sizes = save_media_model(IDEFICS3, tmp_path), {"max_num_batched_tokens": 16}
    prompts, key = [media_prompt(model, "{}", picture_file(30, 20))], ("encode_image", 16)
    with (
        held_back(tmp_path, key, error, max_num_seqs=1, **sizes) as (llm, may_go_on),
        ThreadPoolExecutor(1) as thread,
    ):
        with assert_nothing_compiles(caplog):
            waiting = thread.submit(generate, llm, prompts, plain_tokens())
            wait_until(lambda: handle_of(llm).snapshot().num_waiting)
            assert generate(llm, "Text")[0].finished
        assert not waiting.done()
        may_go_on.set()
        assert_media_matches(model, prompts, waiting.result(200))
        if not handle_of(llm).background_warm_up.exception(200):
            with assert_nothing_compiles(caplog):
                llm.update_weights(model.reference)
                llm.sleep(1)
                llm.wake_up()
                outputs = generate(llm, prompts, plain_tokens())
            assert_media_matches(model, prompts, outputs)


@pytest.mark.parametrize("needs_all", [False, True])
def test_a_crop_waits_for_its_own_bucket_only_for_batch_invariance(needs_all):
    compiler = SimpleNamespace(missing=lambda keys: [key for key in keys if key[1] == 16])
    buckets = Buckets({size: [("encode_image", size)] for size in (16, 64)}, compiler, needs_all)
    buckets.takes_only_ready = True
    assert buckets.has_enough() != needs_all


def test_a_sleep_waits_for_the_compiler_and_a_wake_sets_it_going(tiny_folder, reference):
    with held_back(tiny_folder) as (llm, may_go_on):
        llm.sleep(0)
        llm.wake_up()
        asleep = handle_of(llm).sleep(2, "abort")
        assert not wait([asleep], 0.2).done
        may_go_on.set()
        asleep.result(200)
        llm.wake_up("weights")
        assert missing_programs(llm)
        assert not is_compiling()
        llm.wake_up()
        handle_of(llm).background_warm_up.result(200)
        assert steps_for_one_short_prompt(llm, reference) == {("mixed", 16), ("decode", 1)}


def test_a_failure_is_reported_and_the_ready_buckets_go_on(tiny_folder, reference, caplog):
    with held_back(tiny_folder, ("mixed", 16), RuntimeError("no such kernel")) as (llm, may_go_on):
        may_go_on.set()
        with pytest.raises(EngineError, match="no such kernel"):
            handle_of(llm).background_warm_up.result(200)
        assert "compiling failed" in caplog.text
        assert ("mixed", 32) in steps_for_one_short_prompt(llm, reference)
        llm.warm_up()
        assert steps_for_one_short_prompt(llm, reference) == {("mixed", 16), ("decode", 1)}


def test_closing_ends_it(tiny_folder):
    with held_back(tiny_folder) as (llm, may_go_on), ThreadPoolExecutor(1) as thread:
        closed = thread.submit(llm.close)
        assert not wait([closed], 0.2).done
        may_go_on.set()
        closed.result(200)
        with pytest.raises(EngineClosedError):
            handle_of(llm).background_warm_up.result(0)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Sleeper, "start"), (Compiler, "compile_aside")],
    ids=["weights", "programs"],
)
def test_a_failure_before_the_first_buckets_ends_the_start(tiny_folder, owner, name):
    before = threading.active_count()
    with (
        mock.patch.object(owner, name, side_effect=CheckpointError("it broke")),
        pytest.raises(CheckpointError, match="it broke"),
    ):
        small_engine(tiny_folder)
    assert threading.active_count() <= before


@pytest.mark.parametrize("more", [[], ["--idle-sleep-seconds", "1000"]], ids=["awake", "may-sleep"])
def test_a_server_compiles_in_the_background_unless_it_sleeps_by_itself(tiny_folder, caplog, more):
    def use(server):
        options = {"logprobs": True, "top_logprobs": -1, "max_tokens": 1}
        messages = [{"role": "user", "content": "hi"}]
        reply = server.client.chat.completions.create(model="", messages=messages, **options)
        assert len(reply.choices[0].logprobs.content[0].top_logprobs) == VOCAB_SIZE

    sizes = ["--max-num-seqs", "2", "--max-num-batched-tokens", "16", "--max-logprobs", "-1"]
    run_serve_command([str(tiny_folder), "--warm-up", *sizes, *more], use)
    assert ("in the background" in caplog.text) == (not more)
