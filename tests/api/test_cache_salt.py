"""Prompts share cached prefixes only with those that have the same salt."""

import asyncio
import itertools
import random

import pytest

from jaxllm import AsyncLLM, InvalidArgumentError, SamplingParams
from jaxllm.engine.scheduling.sequence import Sequence, SharedPrompt
from tests.support.engine import counted_tokens
from tests.support.families import make_variant
from tests.support.helpers import generate, greedy, random_prompts, small_engine, tokens_of

[PROMPT] = random_prompts(70)


@pytest.fixture
def llm(shared_llm):
    shared_llm.reset_prefix_cache()
    return shared_llm


def assert_salts_keep_apart(llm):
    salts = [None, "a", "b", "a\0", "\ud800", "é" * 4096]
    outputs = [generate(llm, PROMPT | {"cache_salt": salt})[0] for salt in [*salts, *salts, ""]]
    hits = [output.num_cached_tokens > 0 for output in outputs]
    assert hits == [False] * len(salts) + [True] * (len(salts) + 1)
    assert tokens_of(outputs) == tokens_of(outputs[:1]) * len(outputs)


def test_only_the_same_salt_hits_and_no_salt_changes_a_token(llm):
    assert_salts_keep_apart(llm)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_snapshots_and_windowed_pages_are_salted_too(family, tmp_path):
    make_variant(family).save_pretrained(tmp_path)
    with small_engine(tmp_path) as llm:
        assert_salts_keep_apart(llm)


def test_samples_share_their_salted_prompt_and_neighbours_do_not(llm):
    prompts = [PROMPT | {"cache_salt": salt} for salt in "ab"]
    with counted_tokens(llm) as counts:
        generate(llm, prompts, greedy(1, n=2, temperature=1))
    assert sum(counts) == 2 * (70 + 70 % 16)


def test_generated_pages_keep_the_salt(llm):
    short = {"prompt_token_ids": [1, 2, 3]}
    [[*answer]] = tokens_of(generate(llm, short | {"cache_salt": "a"}, greedy(40, ignore_eos=True)))
    longer = {"prompt_token_ids": [1, 2, 3, *answer]}
    assert generate(llm, longer)[0].num_cached_tokens == 0
    assert generate(llm, longer | {"cache_salt": "a"})[0].num_cached_tokens == 32


@pytest.mark.parametrize("salt", [7, b"secret", ["secret"], "secret" * 700])
def test_a_bad_salt_is_refused_and_not_quoted(llm, salt):
    with pytest.raises(InvalidArgumentError, match="cache_salt must be a string") as raised:
        generate(llm, PROMPT | {"cache_salt": salt})
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("quick_characters", [10, 1000], ids=["on a worker", "at once"])
def test_async_text_keeps_its_salt(tiny_folder, monkeypatch, quick_characters):
    limit = "jaxllm.engine.requests.preparation._MAX_QUICK_CHARACTERS"
    monkeypatch.setattr(limit, quick_characters)

    async def count_cached(llm, salt):
        prompt = {"prompt": "x" * 40, "cache_salt": salt}
        stream = llm.generate(prompt, SamplingParams(max_tokens=1))
        prompt["cache_salt"] = "changed after the call"
        return [output async for output in stream][-1].num_cached_tokens

    async def run():
        async with small_engine(tiny_folder, AsyncLLM) as llm:
            return [await count_cached(llm, salt) for salt in "aba"]

    assert asyncio.run(run()) == [0, 0, 32]


def test_a_key_depends_on_just_the_salts_up_to_its_page():
    rng, page = random.Random(0), 4
    choices = list(itertools.product(range(0, 20, 3), [b"", b"a", b"ab"]))
    cases = [tuple(sorted(rng.sample(choices, rng.randrange(3)))) for _ in range(80)]

    def keys(salts):
        return Sequence(SharedPrompt(range(20), salts), 30).page_keys(0, 5, page)

    for first, second in itertools.combinations(cases, 2):
        for index, (one, other) in enumerate(zip(keys(first), keys(second), strict=True)):
            seen = [[x for x in salts if x[0] < (index + 1) * page] for salts in (first, second)]
            assert (one == other) == (seen[0] == seen[1])
