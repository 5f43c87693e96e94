"""`allowed_token_ids` and `bad_words`, against transformers' logits processors."""

import asyncio
import json
import random
import re
import threading
from unittest import mock

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from jaxllm import AsyncLLM, InvalidArgumentError, SamplingParams
from jaxllm.engine.requests import token_rules
from jaxllm.engine.requests.token_rules import TokenRules
from jaxllm.text.spelling import spell
from jaxllm.text.tokenizer import Tokenizer
from tests.support.decoders import BYTE_LEVEL, SENTENCEPIECE
from tests.support.engine import assert_nothing_held, handle_of, squeezed
from tests.support.families import VOCAB_SIZE, make_reference
from tests.support.helpers import (
    TOLERANCE,
    collect,
    generate,
    greedy,
    random_prompts,
    reference_logits,
    shaped,
    small_engine,
    tokens_of,
)
from tests.support.scripted import byte_ids, ids

[EOS] = ids("</s>")
LETTERS = byte_ids("abc ")


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with small_engine(tiny_folder, logprobs_mode="processed_logprobs") as llm:
        yield llm
        assert_nothing_held(llm)


def without_bad_words(scores, words, output_ids):
    spellings = [byte_ids(space + word.lstrip()) for word in words for space in ("", " ")]
    # The prompt is no part of a word, and transformers skips words longer than the history.
    history = torch.tensor([[EOS] * 9 + output_ids])
    return transformers.NoBadWordsLogitsProcessor(spellings)(history, scores)


def test_masks_match_transformers_for_random_words_and_outputs():
    rng = random.Random(0)
    for _ in range(300):
        words = ["".join(rng.choices("abc?_", k=rng.randint(1, 4))) for _ in range(5)]
        rules = TokenRules(SamplingParams(bad_words=words), BYTE_LEVEL, 300, [], frozenset())
        output_ids = byte_ids("".join(rng.choices("abc?_ ", k=rng.randrange(7))))
        rules.ban_word_endings(mask := rules.mask.copy(), output_ids)
        expected = without_bad_words(torch.zeros(1, 300), words, output_ids)[0].isfinite()
        actual = np.unpackbits(mask.view(np.uint8), bitorder="little")
        assert np.flatnonzero(actual).tolist() == np.flatnonzero(expected).tolist()


@pytest.mark.slow
def test_the_distribution_of_every_token_matches_transformers(llm):
    words, reference = ["ab", "cc", " ba", "aca"], make_reference("llama")
    params = SamplingParams(
        n=3, seed=0, max_tokens=40, logprobs=5, allowed_token_ids=LETTERS, bad_words=words
    )
    prompts = random_prompts(40, 5)
    restricted, free = generate(llm, prompts, [params, greedy(40)])
    assert tokens_of([free]) == tokens_of(generate(llm, prompts[1], greedy(40)))
    only_letters = transformers.PrefixConstrainedLogitsProcessor(lambda *_: LETTERS, 1)
    for sample in restricted.outputs:
        assert not any(word.strip() in sample.text for word in words)
        logits = reference_logits(reference, restricted.prompt_token_ids + sample.token_ids)
        for count, entries in enumerate(sample.logprobs):
            scores = only_letters(torch.zeros(1, 1), logits[None, 39 + count])
            expected = without_bad_words(scores, words, sample.token_ids[:count])[0].log_softmax(0)
            assert set(entries) == set(np.flatnonzero(expected.isfinite()))
            assert all(abs(x.logprob - expected[id_]) < TOLERANCE for id_, x in entries.items())
    with squeezed(llm):
        assert tokens_of(generate(llm, prompts[0], params)) == tokens_of([restricted])


def test_a_word_is_spelt_with_and_without_the_space_that_sentencepiece_adds():
    backend = tokenizers.Tokenizer.from_str(SENTENCEPIECE.to_str())
    definition = json.loads(backend.to_str())
    vocabulary = definition["model"]["vocab"]
    vocabulary["▁a"], definition["model"]["merges"] = 262, [["▁", "a"]]
    definition["added_tokens"] = []
    definition["pre_tokenizer"] = {
        "type": "Metaspace",
        "replacement": "▁",
        "prepend_scheme": "first",
    }
    tokenizer = Tokenizer(definition, {})
    assert tokenizer.encode("as", False) == [262, vocabulary["s"]]
    assert spell(tokenizer, "as") == [vocabulary["a"], vocabulary["s"]]
    assert spell(tokenizer, " as") == [262, vocabulary["s"]]


def test_min_tokens_holds_back_an_allowed_eos(llm):
    params = greedy(9, allowed_token_ids=[EOS, 7], min_tokens=4, logit_bias={EOS: 100})
    [sample] = generate(llm, "a", params)[0].outputs
    assert sample.token_ids == [7, 7, 7, 7, EOS]
    assert [set(row) for row in sample.logprobs] == [{7}] * 4 + [{7, EOS}]


def test_a_structured_output_keeps_to_the_lists(llm):
    params = shaped({"allowed_token_ids": byte_ids("ab12"), "bad_words": ["aa"]}, regex=r"\w{20}")
    for sample in generate(llm, "a", params)[0].outputs:
        assert re.fullmatch("[ab12]{20}", sample.text)
        assert "aa" not in sample.text


def test_a_dead_end_fails_its_own_request_without_a_wrong_token(llm):
    only_a = {"allowed_token_ids": byte_ids("a"), "n": 1}
    params = [greedy(**only_a, bad_words=["aaa"]), shaped(only_a, regex="ab"), greedy(5)]
    words, form, free = (output.outputs[0] for output in generate(llm, ["x"] * 3, params))
    assert (words.text, words.finish_reason, form.text) == ("aa", "error", "a")
    assert words.stop_reason == "no token is left to sample under allowed_token_ids and bad_words"
    assert form.stop_reason.endswith("allowed_token_ids and structured_outputs")
    assert free.finish_reason == "length"


def test_suppressed_tokens_stay_out_unless_they_have_a_bias():
    def rules(**fields):
        return TokenRules(SamplingParams(**fields), None, 32, [], frozenset([1, 2]))

    assert rules(allowed_token_ids=[0, 1, 2], logit_bias={2: 0}).mask.tolist() == [0b101]
    with pytest.raises(InvalidArgumentError, match="suppress_tokens"):
        rules(allowed_token_ids=[1])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"allowed_token_ids": []}, "a list of 1 to"),
        ({"allowed_token_ids": 3}, "a list of 1 to"),
        ({"allowed_token_ids": range(10**30)}, "1,048,576"),
        ({"allowed_token_ids": [-1]}, "each of allowed_token_ids"),
        ({"allowed_token_ids": [VOCAB_SIZE]}, "from 0 to 299"),
        ({"allowed_token_ids": byte_ids("a"), "bad_words": ["a"]}, "no token is left"),
        ({"allowed_token_ids": [EOS, 5], "stop_token_ids": [5], "min_tokens": 1}, "and min_tokens"),
        ({"bad_words": "word"}, "a list of at most"),
        ({"bad_words": ["a"] * 4097}, "4,096"),
        ({"bad_words": [""]}, "each of bad_words"),
        ({"bad_words": ["\ud800"]}, "each of bad_words"),
        ({"bad_words": ["a" * 257]}, "1 to 256"),
        ({"bad_words": ["a" * 256] * 257}, "in all"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"thinking_token_budget": 1.5}, "thinking_token_budget"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bad_settings_are_refused(llm, fields, message):
    with pytest.raises(InvalidArgumentError, match=message):
        generate(llm, "a", SamplingParams(**fields))


def test_prompts_share_their_rules_and_a_request_without_any_has_none(llm):
    inputs, params = handle_of(llm).inputs, SamplingParams(bad_words=["ab"])
    first, second, free = inputs.requests(["a"] * 3, [params, params, greedy()], streams=False)
    assert first.token_rules is second.token_rules is not None
    assert free.token_rules is None


def test_a_model_that_does_not_reason_accepts_a_budget(llm):
    limited, free = generate(llm, ["<think>"] * 2, [greedy(thinking_token_budget=0), greedy()])
    assert tokens_of([limited]) == tokens_of([free])


@pytest.mark.slow
def test_a_long_list_of_words_is_tokenized_off_the_event_loop(tiny_folder):
    threads, words = set(), [f"a{number}" for number in range(100)] + ["b"]
    params = greedy(3, bad_words=words, allowed_token_ids=byte_ids("bc"))

    def noting_spell(*arguments):
        threads.add(threading.current_thread())
        return spell(*arguments)

    async def run():
        async with small_engine(tiny_folder, AsyncLLM) as llm:
            stream = llm.generate(prompt := {"prompt_token_ids": [1, 2]}, params, priority=-3)
            prompt["prompt_token_ids"].clear()
            return (await collect(stream))[-1]

    with mock.patch.object(token_rules, "spell", noting_spell):
        output = asyncio.run(run())
    assert (output.prompt_token_ids, output.outputs[0].text) == ([1, 2], "ccc")
    [thread] = threads
    assert thread is not threading.main_thread()
    assert thread.name != "jaxllm-engine"
