"""`max_tokens=0` scores a prompt, and generates nothing."""

import pytest

from jaxllm import InvalidArgumentError, SamplingParams
from tests.support.engine import assert_nothing_held, counted_tokens, stats_of
from tests.support.helpers import generate, greedy, random_prompts
from tests.support.replicas import assert_from

SCORING = greedy(0, prompt_logprobs=2)


def test_prompts_up_to_the_whole_context_are_scored_beside_one_that_generates(shared_llm):
    before = stats_of(shared_llm).generated_tokens
    outputs = generate(shared_llm, random_prompts(512, 1, 40, 9), [SCORING] * 3 + [greedy(5)])
    assert_from(0, outputs)
    assert [len(x.prompt_logprobs) for x in outputs[:3]] == [512, 1, 40]
    assert [(x.outputs[0].token_ids, x.outputs[0].text) for x in outputs[:3]] == [([], "")] * 3
    assert stats_of(shared_llm).generated_tokens - before == 5
    assert_nothing_held(shared_llm)


def test_without_logprobs_it_only_fills_the_cache(shared_llm):
    [prompt] = random_prompts(40, seed=1)
    with counted_tokens(shared_llm) as counts:
        [output] = shared_llm.stream(prompt, SamplingParams(max_tokens=0))
    assert (sum(counts), output.finished, output.prompt_logprobs) == (40, True, None)
    assert generate(shared_llm, prompt)[0].num_cached_tokens == 32


def test_what_cannot_be_scored_is_refused(shared_llm):
    with pytest.raises(InvalidArgumentError, match="513 tokens > 512 maximum"):
        generate(shared_llm, random_prompts(513), greedy(0))
    with pytest.raises(InvalidArgumentError, match="min_tokens"):
        SamplingParams(max_tokens=0, min_tokens=1)
