"""Long texts, large values, and what `AsyncLLM` leaves to a worker thread."""

import asyncio
import json
import random
import threading
from unittest import mock

import pytest
import tokenizers

from jaxllm import (
    AsyncLLM,
    InvalidArgumentError,
    SamplingParams,
    StructuredOutputsParams,
)
from jaxllm.engine.requests import preparation, prompts
from jaxllm.errors import PromptTooLongError
from jaxllm.text import long_text
from jaxllm.text.tokenizer import Tokenizer
from tests.support.engine import handle_of, stepping_while, tracks_requests
from tests.support.helpers import collect, greedy, shaped, small_engine
from tests.support.vocabularies import PATTERNS, awkward_texts

RUNS = ["", " " * 900, "a" * 901, "1234" * 200, "\n" * 500, "🦙" * 400, "<|end|>" * 99]


def trained(kind):
    pre = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="?", fuse_unk=True))
    options = {"vocab_size": 500, "special_tokens": ["?", "<s>", "<|end|>"], "max_token_length": 8}
    if kind == "sentencepiece":
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    else:
        split = pre.Split(tokenizers.Regex(PATTERNS[kind]), "isolated")
        tokenizer.pre_tokenizer = pre.Sequence([split, pre.ByteLevel(False, use_regex=False)])
    tokenizer.train_from_iterator(awkward_texts(0), tokenizers.trainers.BpeTrainer(**options))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A <|end|>", special_tokens=[("<s>", 1), ("<|end|>", 2)]
    )
    return tokenizer


def reader_of(oracle, max_model_len):
    tokenizer = Tokenizer(json.loads(oracle.to_str()), {})
    return prompts.PromptReader(tokenizer, 500, max_model_len)


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(long_text, "_WINDOW", 600)
    monkeypatch.setattr(long_text, "_MARGIN", 80)
    monkeypatch.setattr(prompts, "_SHORT_TEXT_BYTES", 0)
    monkeypatch.setattr(prompts, "_USUAL_BYTES_PER_TOKEN", 0)


@pytest.mark.parametrize("kind", ["sentencepiece", *PATTERNS])
def test_windows_give_the_tokens_of_the_whole_text(kind, small_windows):
    oracle, rng = trained(kind), random.Random(0)
    for seed in range(8):
        parts = awkward_texts(seed) + rng.choices(RUNS, k=6)
        text = "".join(rng.sample(parts, len(parts)))
        for adds_special in (False, True):
            expected = oracle.encode(text, add_special_tokens=adds_special).ids
            assert list(reader_of(oracle, 100).encode(text, adds_special)) == expected
        assert reader_of(oracle, len(expected) + 1).check_prompt(text)[:2] == (text, expected)
        with pytest.raises(PromptTooLongError):
            reader_of(oracle, len(expected)).check_prompt(text)


@pytest.mark.parametrize("kind", ["sentencepiece", "llama-bpe"])
@pytest.mark.parametrize("unit", ["a b ", "aaaa", "1234", "    "])
def test_an_overlong_prompt_is_refused_after_a_small_part_of_it(kind, unit):
    reader, sizes = reader_of(trained(kind), 32_768), []
    encode = reader.tokenizer.encode_with_offsets
    reader.tokenizer.encode_with_offsets = lambda text: sizes.append(len(text)) or encode(text)
    with pytest.raises(PromptTooLongError, match="maximum context length"):
        reader.check_prompt(unit * 2_000_000)
    assert 0 < max(sizes) <= 2**19
    assert sum(sizes) < 1_500_000


def test_prompts_share_the_objects_of_their_tokens():
    reader = reader_of(trained("qwen2"), 100)
    first, second = (reader.check_prompt({"prompt_token_ids": [int("400")]})[1] for _ in "ab")
    assert first[0] is second[0]


def test_an_error_shows_little_of_a_large_value():
    nested = [[[[[["x" * 100] * 9] * 9] * 9] * 9] * 9]
    for value in (10**5000, nested, dict.fromkeys(range(10**5)), b"x" * 10**6):
        with pytest.raises(InvalidArgumentError, match="temperature") as error:
            SamplingParams(temperature=value)
        assert len(str(error.value)) < 1000


@pytest.fixture(scope="module")
def llm(tiny_folder):
    llm = small_engine(tiny_folder, engine=AsyncLLM)
    yield llm
    assert not tracks_requests(llm)
    llm.close()


def chat_of(text):
    return [{"role": "user", "content": text}]


SCHEMA = {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(100)}}
FORM = greedy(2, structured_outputs=StructuredOutputsParams(json=SCHEMA))
SLOW_CALLS = {
    "schema": ("grammars.compile", lambda llm: llm.generate("a", FORM, "x")),
    "chat with a schema": ("grammars.compile", lambda llm: llm.chat(chat_of("a"), FORM, "x")),
    "short regex": ("grammars.compile", lambda llm: llm.generate("a", shaped(regex="a+b"), "x")),
    "long prompt": ("tokenizer.encode", lambda llm: llm.generate("a" * 400, greedy(2), "x")),
    "long chat": ("tokenizer.encode", lambda llm: llm.chat(chat_of("a" * 400), greedy(2), "x")),
    "slow template": ("tokenizer.encode", lambda llm: llm.chat(chat_of("a"), greedy(2), "x")),
}


@pytest.mark.slow
@pytest.mark.parametrize("aborts", [False, True])
@pytest.mark.parametrize("case", SLOW_CALLS)
def test_the_loop_runs_while_a_request_is_prepared(llm, case, aborts, monkeypatch):
    monkeypatch.setattr(preparation, "_MAX_QUICK_CHARACTERS", 300)
    path, call = SLOW_CALLS[case]
    owner, name = getattr(handle_of(llm).inputs, path.split(".")[0]), path.split(".")[1]
    work, has_begun, may_end = getattr(owner, name), threading.Event(), threading.Event()

    def slow_work(*arguments):
        has_begun.set()
        assert may_end.wait(20), "the loop is blocked"
        return work(*arguments)

    async def main():
        task = asyncio.create_task(collect(call(llm)))
        while not (has_begun.is_set() and tracks_requests(llm)):
            await asyncio.sleep(0.001)
        if aborts:
            await llm.abort("x")
        may_end.set()
        return (await task)[-1].outputs[0].finish_reason

    with mock.patch.object(owner, name, slow_work), stepping_while(llm, lambda: not aborts):
        assert asyncio.run(main()) in (["abort"] if aborts else ["length", "stop"])


def test_arguments_may_change_once_the_call_has_returned(llm, monkeypatch):
    monkeypatch.setattr(preparation, "_MAX_QUICK_CHARACTERS", 0)
    messages, params = chat_of("first"), greedy(2)
    stream = llm.chat(messages, params)
    messages[0]["content"], params.max_tokens = "second", 5
    messages.append(messages[0])
    output = asyncio.run(collect(stream))[-1]
    assert output.prompt == "<s>[user]first<eot>[assistant]"
    assert len(output.outputs[0].token_ids) == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda llm: llm.generate({"prompt_token_ids": []}),
        lambda llm: llm.generate("a" * 600),
        lambda llm: llm.generate("a" * 10**6),
        lambda llm: llm.generate({"prompt_token_ids": [1] * 10**6}),
        lambda llm: llm.generate({"prompt_token_ids": [300]}, FORM),
        lambda llm: llm.generate("a" * 10**5, SamplingParams(stop_token_ids=[300])),
        lambda llm: llm.generate("a", shaped(regex="(a")),
        lambda llm: llm.generate("a", shaped(json="{")),
        lambda llm: llm.chat(chat_of("a"), shaped(json={"type": "dog"})),
        lambda llm: llm.chat([]),
        lambda llm: llm.chat("a"),
        lambda llm: llm.chat(chat_of("a" * 600)),
        lambda llm: llm.chat(chat_of("a"), chat_template="{{ raise_exception('no') }}"),
        lambda llm: llm.chat(chat_of("a" * 10**5), unknown=1),
        lambda llm: llm.chat(chat_of("a" * 10**5), "params"),
    ],
)
def test_ordinary_mistakes_are_raised_at_the_call(llm, call, monkeypatch):
    monkeypatch.setattr(preparation, "_MAX_WAIT_S", 20)
    with pytest.raises(InvalidArgumentError):
        call(llm)


def test_many_logprobs_are_unpacked_off_the_loop(llm):
    params = SamplingParams(prompt_logprobs=20, max_tokens=1)
    with mock.patch(
        "jaxllm.engine.requests.logprobs.Logprob", side_effect=lambda *_: threading.get_ident()
    ):
        [output] = asyncio.run(collect(llm.generate("a" * 400, params)))
    assert len(output.prompt_logprobs) == 401
    assert threading.get_ident() not in output.prompt_logprobs[-1].values()
