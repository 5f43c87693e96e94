"""Steps with drafts on the GPU, through the kernels."""

import json
import random

import numpy as np
import pytest
import torch

from tests.drafts.shapes import REAL_HEADS
from tests.support.engine import backend_of, poison_state, scripted_drafts
from tests.support.gpu_models import save_at_real_widths
from tests.support.helpers import generate, greedy, random_prompts, reference_logprobs, small_engine
from tests.support.proposers import ALWAYS, NUM_DRAFTS, counted_drafts
from tests.support.real_widths import VOCAB_SIZE

pytestmark = pytest.mark.gpu

# Rounding would lead the text away from any script, so chance decides which drafts are kept.
BY_CHANCE = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [0.8, 0.5, 0.3]}
SIZES = {"dtype": "bfloat16", "max_model_len": 1024, "max_num_batched_tokens": 256}


@pytest.mark.parametrize("portable", ["0", "1"], ids=["own kernels", "portable kernels"])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "nemotron_h", "gemma4", "gpt_oss"])
def test_bfloat16_is_as_close_to_float32_as_transformers_own(
    family, portable, tmp_path, monkeypatch
):
    monkeypatch.setenv("_JAXLLM_PORTABLE_KERNELS", portable)
    load, rng = save_at_real_widths(family, tmp_path).from_pretrained, random.Random(0)
    with small_engine(tmp_path, speculative_config=ALWAYS | BY_CHANCE, **SIZES) as llm:
        assert backend_of(llm).mosaic
        poison_state(llm)
        with (
            scripted_drafts(llm, lambda *_: rng.sample(range(VOCAB_SIZE), NUM_DRAFTS)),
            counted_drafts(llm) as counts,
        ):
            prompts = random_prompts(3, 700, 129, vocab_size=VOCAB_SIZE)
            outputs = generate(llm, prompts, [greedy(n, logprobs=20) for n in (400, 80, 80)])
    assert 0 < counts.accepted < counts.drafted

    exact, rounded = (load(tmp_path, dtype=x).cuda() for x in (torch.float32, torch.bfloat16))
    errors = []
    for output in outputs:
        prompt, sample = output.prompt_token_ids, output.outputs[0]
        truth, peer = (reference_logprobs(x, prompt + sample.token_ids) for x in (exact, rounded))
        for row, entries in enumerate(sample.logprobs, len(prompt) - 1):
            for id_, entry in entries.items():
                errors.append(np.array([entry.logprob, peer[row, id_]]) - truth[row, id_])
    ours, theirs = np.sqrt(np.square(errors).mean(axis=0))
    print(f"{family}: rms error {ours:.4f}, transformers' {theirs:.4f}")
    assert ours <= 1.5 * theirs


@pytest.mark.parametrize("name", REAL_HEADS)
def test_each_head_drafts_at_real_widths_and_again_after_a_deep_sleep(name, tmp_path):
    method, target_fields, draft_fields = REAL_HEADS[name]
    (tmp_path / "config.json").write_text(json.dumps(target_fields))
    if draft_fields:
        (tmp_path / method).mkdir()
        (tmp_path / method / "config.json").write_text(json.dumps(draft_fields))
    config = ALWAYS | BY_CHANCE | {"method": method}
    prompts, params = random_prompts(300), greedy(60, ignore_eos=True)
    with small_engine(tmp_path, speculative_config=config, load_format="dummy", **SIZES) as llm:
        assert backend_of(llm).mosaic
        with counted_drafts(llm) as counts:
            [before] = generate(llm, prompts, params)
        llm.sleep(2)
        llm.wake_up()
        poison_state(llm)
        [after] = generate(llm, prompts, params)
    # The text holds the head's own drafts here, so it would show any NaN that the head had read.
    assert counts.accepted > 20
    assert after.outputs == before.outputs
