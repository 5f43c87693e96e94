"""`LLM.get_metrics`, read as vLLM's examples read it."""

import jax
import pytest

from tests.support.helpers import generate, greedy, random_prompts, small_engine
from tests.support.replicas import PAIR, generate_on_each, states

pytestmark = pytest.mark.slow


def by_name(llm):
    return {metric.name.removeprefix("vllm:"): metric for metric in llm.get_metrics()}


def test_counters_gauges_and_histograms(shared_llm, tiny_folder):
    generate(shared_llm, random_prompts(9), greedy(3))
    metrics = by_name(shared_llm)
    assert (metrics["prompt_tokens"].value, metrics["generation_tokens"].value) == (9, 3)
    assert metrics["num_requests_running"].value == 0
    assert metrics["prompt_tokens"].labels["model_name"] == str(tiny_folder)
    lengths = metrics["request_prompt_tokens"]
    assert (lengths.count, lengths.sum) == (1, 9)
    assert [lengths.buckets[bound] for bound in ("5.0", "10.0", "+Inf")] == [0, 1, 1]
    assert not any(name.startswith("spec_decode") for name in metrics)


def test_drafts_are_summed_over_replicas(tiny_folder):
    config = {"method": "draft_model", "model": tiny_folder, "num_speculative_tokens": 2}
    # Or the engine would see that so large a draft cannot pay.
    config |= {"num_speculative_tokens_per_batch_size": [[1, 2, 2]]}
    mesh = jax.make_mesh((2,), ("data",))
    with small_engine(tiny_folder, speculative_config=config, mesh=mesh, **PAIR) as llm:
        assert by_name(llm)["spec_decode_num_accepted_tokens_per_pos"].values == [0, 0]
        generate_on_each(llm, random_prompts(9, 9), greedy(13, logprobs=None))
        metrics, each = by_name(llm), [x.stats.num_drafts for x in states(llm)]
    accepted = metrics["spec_decode_num_accepted_tokens_per_pos"].values
    assert all(each)
    # The model drafts for itself, so it is always right.
    assert metrics["spec_decode_num_drafts"].value == sum(each) == accepted[0]
    assert metrics["spec_decode_num_accepted_tokens"].value == sum(accepted) > accepted[0]
    assert metrics["spec_decode_num_draft_tokens"].value >= sum(accepted)
