"""`logprobs`, `prompt_logprobs`, `logprob_token_ids` and `max_logprobs`, against transformers."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import transformers

from jaxllm import SamplingParams
from jaxllm.errors import InvalidArgumentError
from tests.support.engine import program_names, program_runner
from tests.support.families import VOCAB_SIZE
from tests.support.helpers import (
    TOLERANCE,
    assert_matches,
    assert_nothing_compiles,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    small_engine,
)


@pytest.fixture(scope="module")
def oracle(tiny_folder):
    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    return partial(reference_logprobs, reference)


def assert_listed(output, token_ids, oracle):
    [sample], prompt = output.outputs, output.prompt_token_ids
    expected = oracle(prompt + sample.token_ids)[len(prompt) - 1 : -1]
    for own, entries, row in zip(sample.token_ids, sample.logprobs, expected, strict=True):
        assert entries.keys() == {own, *token_ids}
        values = [entry.logprob for entry in entries.values()]
        np.testing.assert_allclose(values, row[list(entries)], atol=TOLERANCE)
        assert [entries[id_].rank for id_ in token_ids] == list(range(1, 1 + len(token_ids)))
    total = expected[range(len(expected)), sample.token_ids].sum()
    assert sample.cumulative_logprob == pytest.approx(total, abs=TOLERANCE)


@pytest.mark.slow
def test_with_a_count_of_zero_the_device_finds_no_likeliest_tokens(shared_llm, oracle):
    params = SamplingParams(logprobs=0, prompt_logprobs=0, max_tokens=5, ignore_eos=True)
    owner, name = program_runner(shared_llm)
    with mock.patch.object(owner, name, wraps=getattr(owner, name)) as run:
        outputs = generate(shared_llm, random_prompts(3, 50), params)
    assert {x.args[0] for x in run.call_args_list if "logprobs" in x.args[0]} == {"logprobs"}
    assert_matches(outputs, oracle, is_greedy=False)
    assert {len(row) for x in outputs for row in x.prompt_logprobs[1:] + x.outputs[0].logprobs} == {
        1
    }


@pytest.mark.slow
def test_listed_tokens_share_a_step_with_other_requests(shared_llm, oracle):
    few, most = [299, 0, 17], list(range(280, 24, -1))
    params = [
        greedy(logprobs=None, logprob_token_ids=few, prompt_logprobs=2),
        greedy(logprobs=3),
        greedy(logprobs=256, logprob_token_ids=most),
        greedy(logprobs=None, logprob_token_ids=[]),
    ]
    outputs = generate(shared_llm, random_prompts(40, 5, 9, 3), params)
    assert_listed(outputs[0], few, oracle)
    assert {len(row) for row in outputs[0].prompt_logprobs[1:]} <= {2, 3}
    assert_matches(outputs[1:2], oracle)
    assert_listed(outputs[2], most, oracle)
    assert outputs[3].outputs[0].logprobs is None
    assert params[0].logprobs is None


@pytest.mark.slow
def test_a_listed_token_that_was_ruled_out_is_still_reported(tiny_folder):
    params = SamplingParams(allowed_token_ids=[5], logprob_token_ids=[6], max_tokens=1)
    with small_engine(tiny_folder, logprobs_mode="processed_logprobs", max_logprobs=0) as llm:
        [entries] = generate(llm, "a", params)[0].outputs[0].logprobs
        assert not any(
            name.startswith("top_") and "logprobs" in name for name in program_names(llm)
        )
    assert {id_: x.logprob for id_, x in entries.items()} == {5: 0, 6: -np.inf}


@pytest.mark.slow
@pytest.mark.parametrize("limit", [40, -1])
def test_any_count_up_to_the_limit_is_right_and_compiles_nothing(
    tiny_folder, oracle, caplog, limit
):
    counts = [0, 20, 21, 40] + ([257, -1] if limit == -1 else [])
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 200}  # no multiple of a block of rows
    with small_engine(tiny_folder, max_logprobs=limit, **sizes) as llm:
        llm.warm_up()
        with assert_nothing_compiles(caplog):
            for count in counts:
                params = [greedy(3), greedy(3, logprobs=count, prompt_logprobs=count)]
                outputs = generate(llm, random_prompts(7, 230, seed=count + 1), params)
                assert_matches(outputs, oracle)
                width = VOCAB_SIZE if count == -1 else count
                assert {len(row) for row in outputs[1].outputs[0].logprobs} == {max(width, 1)}
                assert {len(row) for row in outputs[1].prompt_logprobs[1:]} <= {width, width + 1}
        if limit > 0:
            with pytest.raises(InvalidArgumentError, match=r"max_logprobs \(40\), got 41"):
                generate(llm, "a", greedy(logprobs=41))


@pytest.mark.parametrize("limit", [-2, 1.5, True])
def test_a_bad_limit_is_refused(tiny_folder, limit):
    with pytest.raises(InvalidArgumentError, match="max_logprobs"):
        small_engine(tiny_folder, max_logprobs=limit)
