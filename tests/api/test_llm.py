import gc
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
import transformers

import jaxllm
from jaxllm import EngineClosedError, EngineError, InvalidArgumentError, SamplingParams
from jaxllm.files.checkpoint import Checkpoint
from tests.support.engine import (
    around_steps,
    assert_nothing_held,
    buffer_addresses,
    cache_arrays,
    capacity_of,
    counted_tokens,
    handle_of,
    shapes_sent_to_host,
    squeezed,
    wait_until_idle,
)
from tests.support.families import VOCAB_SIZE, make_variant
from tests.support.helpers import (
    assert_matches,
    assert_nothing_compiles,
    edit_json,
    generate,
    greedy,
    random_prompts,
    reference_logits,
    reference_logprobs,
    small_engine,
    tokens_of,
)
from tests.support.scripted import byte_ids, ids

ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)
HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture
def llm(shared_llm):
    shared_llm.reset_prefix_cache()
    yield shared_llm
    assert_nothing_held(shared_llm)


def test_every_form_of_prompt(llm):
    token_ids = ids("<s>") + byte_ids("héllo")
    forms = [token_ids, tuple(token_ids), np.array(token_ids), torch.tensor(token_ids)]
    outputs = generate(
        llm, ["héllo", {"prompt": "héllo"}, *({"prompt_token_ids": x} for x in forms)]
    )
    assert [output.prompt for output in outputs] == ["héllo"] * 2 + [None] * 4
    assert all(output.prompt_token_ids == token_ids and output.finished for output in outputs)
    assert tokens_of(outputs) == tokens_of(generate(llm, "héllo")) * 6
    assert len({output.request_id for output in outputs}) == 6
    assert generate(llm, []) == []


def test_chat_has_one_bos(llm):
    expected = ids("<s>") + byte_ids("[user]hi<eot>[assistant]")
    outputs = llm.chat(HELLO, use_tqdm=False) + llm.chat([HELLO, HELLO], use_tqdm=False)
    assert [output.prompt_token_ids for output in outputs] == [expected] * 3
    [custom] = llm.chat(HELLO, chat_template="{{ word }}", chat_template_kwargs={"word": "x"})
    assert (custom.prompt, custom.prompt_token_ids) == ("x", byte_ids("x"))


def test_logprobs_are_raw_and_add_up(llm):
    plain = generate(llm, "a", greedy(1, logprobs=20))[0].outputs[0].logprobs[0]
    unlikely = list(plain)[-1]
    params = SamplingParams(temperature=0.5, logprobs=0, logit_bias={unlikely: 100}, max_tokens=3)
    sample = generate(llm, "a", params)[0].outputs[0]
    assert sample.logprobs[0] == {unlikely: plain[unlikely]}
    assert plain[unlikely].rank == 20
    assert sample.cumulative_logprob == sum(entry[unlikely].logprob for entry in sample.logprobs)


SEEDED = SamplingParams(
    seed=42,
    n=2,
    max_tokens=60,
    ignore_eos=True,
    top_p=0.9,
    top_k=100,
    frequency_penalty=1,
    repetition_penalty=1.5,
)


def test_seeded_draws_ignore_neighbours_and_preemption(llm):
    [prompt], four = random_prompts(20), replace(SEEDED, n=4)
    alone = tokens_of(generate(llm, prompt, four))
    assert len(set(map(tuple, alone))) == 4
    assert tokens_of(generate(llm, prompt, replace(four, seed=42 + 2**32))) != alone

    prompts, params = (
        [*random_prompts(9, 30, seed=1), prompt],
        [greedy(50), SamplingParams(), four],
    )
    assert tokens_of(generate(llm, prompts, params))[2:] == alone
    with squeezed(llm):
        assert tokens_of(generate(llm, prompts, params))[2:] == alone


@pytest.mark.slow
def test_unseeded_calls_differ_but_follow_the_engine_seed(tiny_folder):
    def two_calls(seed):
        with small_engine(tiny_folder, seed=seed) as llm:
            return [tokens_of(generate(llm, "a", SamplingParams())) for _ in range(2)]

    first, second = two_calls(1)
    assert first != second
    assert two_calls(1) == [first, second] != two_calls(2)


def test_penalties_count_this_request_only(llm):
    params = SamplingParams(temperature=0, max_tokens=80, ignore_eos=True, presence_penalty=2)
    first = generate(llm, "a", params)
    assert tokens_of(generate(llm, "a", params)) == tokens_of(first)
    plain = generate(llm, "a", replace(params, presence_penalty=0))
    assert len(set(*tokens_of(first))) > len(set(*tokens_of(plain)))


def test_samples_prefill_once(llm):
    with counted_tokens(llm) as sizes:
        [output] = generate(llm, random_prompts(97), SamplingParams(n=8, max_tokens=1))
    assert [sample.index for sample in output.outputs] == list(range(8))
    assert sum(sizes) == 97 + 7


def test_prefix_caching_can_be_off(tiny_folder):
    with small_engine(tiny_folder, enable_prefix_caching=False) as llm:
        assert [generate(llm, random_prompts(50))[0].num_cached_tokens for _ in range(2)] == [0, 0]


def test_streamed_equals_unstreamed(llm):
    params = replace(SEEDED, logprobs=2, max_tokens=20)
    [whole], stream = generate(llm, "abc", params), list(llm.stream("abc", params))
    assert [output.finished for output in stream] == [False] * 39 + [True]
    for sample in whole.outputs:
        deltas = [d for output in stream for d in output.outputs if d.index == sample.index]
        assert "".join(delta.text for delta in deltas) == sample.text
        assert [entry for delta in deltas for entry in delta.logprobs] == sample.logprobs
        assert deltas[-1].cumulative_logprob == sample.cumulative_logprob


@pytest.fixture
def steps(llm):
    """Counts steps, and runs `steps.hook` on the engine's thread before each."""

    def counted(step):
        counted.count += 1
        counted.hook()
        step()

    counted.count, counted.hook = 0, lambda: None
    wait_until_idle(llm)
    with around_steps(llm, counted):
        yield counted


def test_leaving_a_stream_aborts_it(llm, steps):
    left = threading.Event()
    steps.hook = lambda: steps.count == 4 and left.wait(60)
    for _ in llm.stream("a", ENDLESS):
        break
    left.set()
    wait_until_idle(llm)
    assert steps.count < 10


def test_ctrl_c_leaves_a_working_engine(llm, steps, request):
    # A shell starts background jobs with the signal ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    expected, interrupted = tokens_of(generate(llm, "abc")), threading.Event()

    def interrupt():
        if steps.count == 5:
            os.kill(os.getpid(), signal.SIGINT)
            interrupted.wait(60)

    wait_until_idle(llm)
    steps.count, steps.hook = 0, interrupt
    with pytest.raises(KeyboardInterrupt):
        generate(llm, ["a"] * 20, ENDLESS)
    interrupted.set()
    wait_until_idle(llm)
    assert steps.count < 10
    assert tokens_of(generate(llm, "abc")) == expected


def test_a_failed_step_fails_its_requests_and_not_the_engine(llm, steps):
    expected = tokens_of(generate(llm, "abc" * 20))
    wait_until_idle(llm)

    def lose_the_state():
        if steps.count == 3:
            cache_arrays(llm)[0].delete()

    steps.count, steps.hook = 0, lose_the_state
    with pytest.raises(EngineError, match=r"a step failed.*delete"):
        generate(llm, ["a", "b"], ENDLESS)
    assert tokens_of(generate(llm, "abc" * 20)) == expected


def test_threads_share_an_engine(llm):
    prompts = random_prompts(*range(3, 40, 3))
    with ThreadPoolExecutor(6) as threads:
        outputs = [output for [output] in threads.map(lambda p: generate(llm, p), prompts)]
    assert tokens_of(outputs) == tokens_of(generate(llm, prompts))


def test_prompt_logprobs_compile_by_bucket_and_only_the_top_reach_the_host(llm, caplog):
    with shapes_sent_to_host(llm) as steps:
        generate(llm, "a", greedy(1, logprobs=None))
    assert steps == [[(1, 1)]]  # only the token

    params, buckets = greedy(1, logprobs=None, prompt_logprobs=1), capacity_of(llm).token_buckets
    for prompt in random_prompts(*buckets):
        generate(llm, prompt, params)
    with assert_nothing_compiles(caplog), shapes_sent_to_host(llm) as steps:
        for prompt in random_prompts(*range(2, 3 * max(buckets), 7)):
            generate(llm, prompt, params)
    assert max(shape[-1] for shapes in steps for shape in shapes if len(shape) > 1) == 20


def test_a_gpu_gets_bfloat16_wherever_the_config_has_its_dtype(tmp_path):
    """float16 overflows in Gemma 3, whose config gives the dtype only at its root."""
    text = json.loads(make_variant("gemma3").config.to_json_string())
    config = {"model_type": "gemma3", "text_config": text | {"dtype": None}}
    options = {"dtype": "auto", "revision": None, "hf_overrides": None, "load_format": "dummy"}
    for stated in ({"torch_dtype": "bfloat16"}, {"dtype": "bfloat16"}, {}):
        (tmp_path / "config.json").write_text(json.dumps(config | stated))
        checkpoint = Checkpoint(tmp_path, **options, device=SimpleNamespace(platform="gpu"))
        assert checkpoint.model.dtype.name == "bfloat16"


@pytest.mark.slow
def test_nothing_compiles_after_warm_up(tiny_folder, caplog):
    with small_engine(tiny_folder, max_num_seqs=3) as llm:
        llm.warm_up()
        with assert_nothing_compiles(caplog):
            for level in (1, 2):
                for length in range(1, 70, 3):
                    all_params = [greedy(3, prompt_logprobs=length % 20), SEEDED, SamplingParams()]
                    count = length % 3 + 1
                    generate(llm, random_prompts(length) * count, all_params[-count:])
                llm.sleep(level)
                llm.wake_up()


def test_processed_logprobs_are_those_of_the_distribution_sampled(tiny_folder):
    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.4),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(8),
            transformers.TopPLogitsWarper(0.8),
        ]
    )
    shaped = SamplingParams(
        repetition_penalty=1.4, temperature=0.7, top_k=8, top_p=0.8, logprobs=20, seed=0
    )
    with small_engine(tiny_folder, logprobs_mode="processed_logprobs") as llm:
        sampled, plain = generate(llm, random_prompts(9, 9), [shaped, greedy(prompt_logprobs=1)])
    assert_matches([plain], lambda token_ids: reference_logprobs(reference, token_ids))
    token_ids = sampled.prompt_token_ids + sampled.outputs[0].token_ids
    logits = reference_logits(reference, token_ids)
    for position, entries in enumerate(sampled.outputs[0].logprobs, start=9):
        row = processors(torch.tensor([token_ids[:position]]), logits[None, position - 1])[0]
        expected = {i: x for i, x in enumerate(row.log_softmax(-1).tolist()) if x > -np.inf}
        assert {i: x.logprob for i, x in entries.items()} == pytest.approx(expected, abs=1e-3)


def device_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


@pytest.mark.slow
@pytest.mark.parametrize("how", ["close", "drop"])
def test_closing_or_dropping_frees_everything(tiny_folder, how):
    gc.collect()
    before, threads = device_bytes(), threading.active_count()
    llm = small_engine(tiny_folder)
    generate(llm, "a")
    assert device_bytes() > before + 100_000
    if how == "close":
        llm.close()
    else:
        del llm
    assert device_bytes() <= before
    assert threading.active_count() <= threads + 1  # tqdm's monitor


def test_a_closed_engine_refuses_everything(tiny_folder):
    with small_engine(tiny_folder, max_model_len=2048) as llm:
        stream = llm.stream(["a"] * 100, ENDLESS)
        next(stream)
    llm.close()
    for use in (lambda: list(stream), lambda: generate(llm, "a"), llm.sleep, llm.wake_up):
        with pytest.raises(EngineClosedError):
            use()


def test_generation_config_gives_the_defaults(own_folder):
    edit_json(own_folder / "generation_config.json", temperature=0.6, top_k=1, max_new_tokens=5)
    with small_engine(own_folder) as llm:
        assert llm.get_default_sampling_params() == SamplingParams(
            temperature=0.6, top_k=1, max_tokens=5
        )
        assert tokens_of(llm.generate("a")) == tokens_of(generate(llm, "a", greedy(5)))


def test_progress_bars_and_notices(tiny_folder, capsys, caplog):
    ignored = {"trust_remote_code": True, "enforce_eager": True, "model_impl": "transformers"}
    with small_engine(tiny_folder, use_tqdm_on_load=True, **ignored) as llm:
        llm.generate("a")
    printed = capsys.readouterr()
    assert not printed.out
    assert all(label in printed.err for label in ("Loading weights", "Compiling", "Generating"))
    assert all(f"{name}={value!r} has no effect" in caplog.text for name, value in ignored.items())
    assert "plain JAX" in caplog.text


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 0},
        {"n": 2, "temperature": 0},
        {"temperature": float("nan")},
        {"temperature": -1},
        {"temperature": "1"},
        {"top_p": 0},
        {"top_k": 0.01},
        {"top_k": -2},
        {"min_p": 1.5},
        {"presence_penalty": 3},
        {"frequency_penalty": None},
        {"repetition_penalty": float("inf")},
        {"seed": 2**64},
        {"max_tokens": -1},
        {"max_tokens": True},
        {"min_tokens": 17},
        {"stop": ""},
        {"stop": [3]},
        {"stop": "a", "detokenize": False},
        {"stop_token_ids": [-1]},
        {"stop_token_ids": 2},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: float("nan")}},
        {"logprobs": -2},
        {"prompt_logprobs": -2},
        {"logprob_token_ids": [-1]},
        {"logprob_token_ids": 3},
        {"logprob_token_ids": range(257)},
        {"logprob_token_ids": [1, 2], "logprobs": 1},
        {"ignore_eos": "no"},
    ],
    ids=str,
)
def test_bad_sampling_params_are_refused_by_name(fields):
    with pytest.raises(InvalidArgumentError, match=next(iter(fields))):
        SamplingParams(**fields)


def mutated(**fields):
    params = SamplingParams()
    vars(params).update(fields)
    return params


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ({"prompt_token_ids": [VOCAB_SIZE]}, None, "from 0 to 299"),
        ({"prompt_token_ids": [-1]}, None, "from 0 to 299"),
        ({"prompt_token_ids": [1.0]}, None, "integer"),
        ({"prompt_token_ids": [[1]]}, None, "integer"),
        ({"prompt_token_ids": []}, None, "empty"),
        ({"prompt_token_ids": [1] * 512}, None, "512 tokens leaves no room"),
        ({"prompt": "a", "multi_modal_data": {"image": b"."}}, None, "takes no images"),
        ({"prompt": "a", "prompt_embeds": [[0.0]]}, None, "prompt_embeds"),
        pytest.param("a" * 200_000, None, "200000 characters", id="huge"),
        pytest.param("\ud800", None, "Unicode", id="surrogate"),
        (7, None, "text or"),
        ("a", SamplingParams(logit_bias={VOCAB_SIZE: 1}), "logit_bias"),
        ("a", SamplingParams(stop_token_ids=[VOCAB_SIZE]), "stop_token_ids"),
        ("a", SamplingParams(logprob_token_ids=[VOCAB_SIZE]), "logprob_token_ids"),
        ("a", SamplingParams(logprobs=21), r"logprobs .* max_logprobs \(20\)"),
        ("a", SamplingParams(prompt_logprobs=-1), r"prompt_logprobs .* max_logprobs \(20\)"),
        ("a", mutated(top_p=-1), "top_p"),
        ("a", {"temperature": 0}, "SamplingParams"),
    ],
)
def test_no_part_of_a_refused_batch_runs(llm, steps, prompt, params, message):
    with pytest.raises(ValueError, match=message) as error:
        llm.generate(["fine", prompt], [greedy(), params])
    assert isinstance(error.value, jaxllm.JaxLLMError)
    wait_until_idle(llm)
    assert steps.count == 0


@pytest.mark.parametrize(
    "messages",
    [
        "hi",
        HELLO[0],
        [[]],
        [{"content": "x"}],
        [{"role": "user"}],
        [{"role": "user", "content": [{"type": "image_url"}]}],
    ],
    ids=str,
)
def test_bad_messages_are_refused(llm, messages):
    with pytest.raises(InvalidArgumentError, match="message"):
        llm.chat(messages)


def test_without_a_tokenizer_only_ids_work(tiny_folder):
    with small_engine(tiny_folder, skip_tokenizer_init=True) as llm:
        sample = generate(llm, random_prompts(3))[0].outputs[0]
        assert (sample.text, len(sample.token_ids)) == ("", 12)
        for use in (
            lambda: llm.generate("a"),
            lambda: llm.chat(HELLO),
            lambda: generate(llm, random_prompts(3), greedy(stop="a")),
        ):
            with pytest.raises(InvalidArgumentError, match="skip_tokenizer_init"):
                use()


def test_decode_steps_write_over_the_same_buffers(llm, steps):
    addresses = []

    def record():
        if steps.count > 2:
            addresses.append(buffer_addresses(llm))

    steps.hook = record
    generate(llm, "a", greedy(20, ignore_eos=True))
    assert len(addresses) > 15
    assert all(seen == addresses[0] for seen in addresses)


def test_a_failure_while_queueing_leaves_nothing_queued(llm, steps, monkeypatch):
    tokenizer = handle_of(llm).inputs.tokenizer
    monkeypatch.setattr(tokenizer, "has_token", lambda id_: 1 / (id_ - 7))
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        generate(llm, [{"prompt_token_ids": [1]}, {"prompt_token_ids": [7]}])
    wait_until_idle(llm)
    assert steps.count == 0
