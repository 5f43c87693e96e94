"""Routed experts and kept state on the GPU, where steps are graphs of kernels."""

from functools import partial

import numpy as np
import pytest
import torch

from tests.support.engine import handle_of, interrupted
from tests.support.gpu_models import save_at_real_widths
from tests.support.helpers import generate, greedy, random_prompts, small_engine
from tests.support.trainers import reference_routes

pytestmark = pytest.mark.gpu

PROMPTS = random_prompts(300, 3, 129, vocab_size=4096)


def overlap(routes, expected):
    """The share of the chosen experts that are also expected. Rounding swaps the last few."""
    return (routes[..., None] == expected[..., None, :]).any(-1).mean()


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss"])
def test_routes_are_transformers_and_kept_state_survives_an_update(family, tmp_path):
    load = save_at_real_widths(family, tmp_path).from_pretrained
    model, params = load(tmp_path, dtype=torch.float32), greedy(70, ignore_eos=True)
    options = {"dtype": "auto", "max_num_batched_tokens": 256, "enable_return_routed_experts": True}
    with small_engine(tmp_path, **options) as llm:
        outputs = generate(llm, PROMPTS, params)
        [hit] = generate(llm, PROMPTS[0], params)
        llm.reset_prefix_cache()
        handle = handle_of(llm)
        update = partial(handle.update_weights, tmp_path, None)
        changes = partial(handle.pause, "keep", False), update, handle.resume
        [plain] = generate(llm, PROMPTS[1], params)
        with interrupted(llm, PROMPTS[1], params, 30, *changes) as (running, *_):
            [kept] = running.result()
    assert hit.num_cached_tokens
    for output in (*outputs, hit, kept):
        [sample] = output.outputs
        expected = reference_routes(model, output.prompt_token_ids + sample.token_ids[:-1])
        assert overlap(sample.routed_experts[:-69], expected[:-69]) > 0.85
        assert overlap(sample.routed_experts[-69:], expected[-69:]) > 0.85
    # The same weights on kept state give the same bits, which a second prefill would not.
    assert kept.outputs[0].weight_versions[1].kept_from == "default"
    assert kept.outputs[0].logprobs == plain.outputs[0].logprobs
    np.testing.assert_array_equal(kept.outputs[0].routed_experts, plain.outputs[0].routed_experts)
