"""Speculation beside the engine's other features, and with a model as the proposer."""

from functools import partial

import jax
import pytest

from jaxllm import SamplingParams
from tests.support import quantizers
from tests.support.engine import (
    assert_nothing_held,
    num_arrays_taken,
    poison_state,
    recorded_runs,
    use_one_bucket_in_ci,
    without_drafts,
)
from tests.support.families import make_reference, make_variant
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
from tests.support.proposers import ALWAYS, NUM_DRAFTS, counted_drafts, proposing

pytestmark = pytest.mark.slow

SIZES = {"max_num_seqs": 2, "max_num_batched_tokens": 16}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}


def test_a_hybrid_on_two_devices_is_always_right_about_itself(tmp_path):
    """So the draft's own pages and recurrent state are right, and it draws with the same noise."""
    reference = make_variant("qwen3_5")
    reference.save_pretrained(tmp_path)
    config = ALWAYS | {"method": "draft_model", "model": str(tmp_path)}
    config |= {"draft_sample_method": "probabilistic"}
    prompts = random_prompts(37, 3)
    sampled = SamplingParams(seed=1, temperature=0.8, max_tokens=30, logprobs=1)
    with small_engine(tmp_path, speculative_config=config, tensor_parallel_size=2, **SIZES) as llm:
        use_one_bucket_in_ci(llm)
        poison_state(llm)
        with counted_drafts(llm) as counts:
            outputs = generate(llm, prompts, [sampled, greedy(40)])
            [resumed] = generate(llm, prompts[0], sampled)
        assert counts.accepted == counts.drafted > 60
        assert resumed.num_cached_tokens
        with without_drafts(llm):
            assert tokens_of(generate(llm, prompts, [sampled, greedy(40)])) == tokens_of(outputs)
        # Its state must also survive drafts that it did not make, and that are rejected.
        with proposing(llm, "random", outputs):
            assert tokens_of(generate(llm, prompts, [sampled, greedy(40)])) == tokens_of(outputs)
        assert_nothing_held(llm)
    assert_matches([*outputs, resumed], partial(reference_logprobs, reference), is_greedy=False)


def test_a_launch_takes_no_layers_that_it_does_not_run(tiny_folder):
    """Each array costs the host time, and the host sets the pace of a small model on a GPU."""

    def count(config, *names):
        with small_engine(tiny_folder, speculative_config=config, **SIZES) as llm:
            return [num_arrays_taken(llm, name, 1) for name in names]

    [plain] = count(None, "decode")
    small_model = {"method": "draft_model", "model": str(tiny_folder)}
    ledger, ring, drafts, results = 2, 1, 1, 2
    shared, inputs = 3, 3  # the embedding, last norm and head; page tables, last tokens and batch
    assert count(ALWAYS, "decode", "draft") == [
        plain + ledger + ring,
        shared + inputs + ledger + ring + drafts,
    ]
    assert count(ALWAYS | small_model, "decode", "draft") == [
        plain + ledger,
        plain - results + shared + ledger + drafts,
    ]


def test_nothing_is_allocated_that_would_move_a_graphs_buffers(tiny_folder):
    """Neither when drafts go on and off, nor between a draft and its check."""
    prompt, params = random_prompts(5), greedy(9)
    with small_engine(tiny_folder, speculative_config=ALWAYS, **SIZES) as llm:
        with recorded_runs(llm) as runs:
            for _ in range(2):
                with_drafts = generate(llm, prompt, params)
                with without_drafts(llm):
                    assert tokens_of(generate(llm, prompt, params)) == tokens_of(with_drafts)
        llm.sleep()
        assert all(x["raw_logits"].is_deleted() for name, x in runs if name == "draft_greedy")
    assert [name for name, _ in runs].count("buffers") == 2
    assert {isinstance(x["packed"], jax.Array) for name, x in runs if name == "verify"} == {True}


def test_quantized_weights_and_fp8_pages(tmp_path):
    quantizers.save_quantized(
        make_variant("qwen3"), tmp_path, quantizers.fp8_blocks, FP8, only="layers"
    )
    prompts, params = random_prompts(20, 5), greedy(30)
    with small_engine(tmp_path, speculative_config=ALWAYS, kv_cache_dtype="fp8", **SIZES) as llm:
        use_one_bucket_in_ci(llm)
        with without_drafts(llm):
            expected = generate(llm, prompts, params)
        poison_state(llm)
        with proposing(llm, "random", expected):
            outputs = generate(llm, prompts, params)
    assert tokens_of(outputs) == tokens_of(expected)
    for ours, theirs in zip(outputs, expected, strict=True):
        wanted = pytest.approx(theirs.outputs[0].cumulative_logprob, abs=1e-3)
        assert ours.outputs[0].cumulative_logprob == wanted


def test_synthetic_acceptance_has_its_length_and_spares_grammars(tiny_folder):
    config = {
        **{"model": str(tiny_folder), "num_speculative_tokens": NUM_DRAFTS},
        **{"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5},
    }
    params = SamplingParams(seed=0, max_tokens=400, ignore_eos=True, logprobs=0)
    with small_engine(tiny_folder, speculative_config=config, **SIZES) as llm:
        with counted_drafts(llm) as counts:
            outputs = generate(llm, random_prompts(5), params)
        with counted_drafts(llm) as of_grammar:
            [formed] = generate(llm, "a", shaped({"n": 1}, regex="[a-c]{9}"))
    # Four standard errors of 160 steps, which accept one draft or two.
    assert counts.accepted / counts.drafted * NUM_DRAFTS == pytest.approx(1.5, abs=0.16)
    # What it reports is true of the tokens that it gave, so later prompts may reuse their pages.
    assert_matches(outputs, partial(reference_logprobs, make_reference("llama")), is_greedy=False)
    assert (of_grammar.drafted, len(formed.outputs[0].text)) == (0, 9)
