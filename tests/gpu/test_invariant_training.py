"""On the kernels, a trainer's module gives the bits that an engine sampled with."""

import re

import jax
import numpy as np
import pytest

from jaxllm import LLM, LoRARequest
from tests.support.engine import backend_of
from tests.support.gpu_models import save_at_real_widths
from tests.support.real_widths import VOCAB_SIZE
from tests.support.rollouts import ENGINE, roll_out
from tests.support.training import (
    load,
    logprobs_and_gradients,
    random_segment_ids,
    relative_error,
    wrap_all,
)

pytestmark = pytest.mark.gpu

SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 128, "kv_cache_memory_bytes": 2**29}
TEMPERATURES = 1.0, 0.7


def sample(folder, segment_ids, adapter=None, **keywords):
    keywords |= {"max_model_len": 2048, "skip_tokenizer_init": True, "use_tqdm_on_load": False}
    with LLM(
        folder, dtype="bfloat16", enable_lora=bool(adapter), **ENGINE | SIZES | keywords
    ) as llm:
        assert backend_of(llm).mosaic
        if request := adapter and LoRARequest("policy", 1):
            llm.add_lora(request, adapter)
        return roll_out(llm, segment_ids, TEMPERATURES, VOCAB_SIZE, request)


def count_differences(model, rollouts):
    """Without a gradient. No kernel may be handed a view, which could be misaligned."""
    call = jax.jit(lambda model, tokens, options: model.token_logprobs(tokens, **options))
    compiled = call.lower(model, rollouts.tokens, rollouts.options).compile()
    assert not re.search(
        r"^%?dynamic.slice.fusion.*\{\n(?:.+\n)*?.*mosaic", compiled.as_text(), re.M
    )
    return rollouts.count_differences(compiled(model, rollouts.tokens, rollouts.options))


@pytest.mark.parametrize(
    "family", ["qwen3", "qwen3_5_moe", "nemotron_h", "gemma4-small", "gpt_oss"]
)
def test_packed_rows_under_grad(family, tmp_path):
    save_at_real_widths(family, tmp_path)
    rollouts = sample(tmp_path, random_segment_ids(np.random.default_rng(3), 2, 700))
    model = load(tmp_path, "bfloat16", param_dtype="float32", batch_invariant=True)
    batch = rollouts.tokens, np.ones(rollouts.logprobs.shape, np.float32)
    logprobs, gradients = logprobs_and_gradients(model, *batch, **rollouts.options)
    assert rollouts.count_differences(logprobs) == 0
    assert all(np.isfinite(x).all() for x in gradients.values())
    if family == "qwen3":  # experts would be chosen otherwise
        usual = logprobs_and_gradients(load(tmp_path, "bfloat16"), *batch, **rollouts.options)
        assert rollouts.count_differences(usual[0]) > 0
        errors = {name: relative_error(gradients[name], x) for name, x in usual[1].items()}
        assert max(errors.values()) < 0.05, errors


def test_adapters(tmp_path):
    save_at_real_widths("qwen3_5_moe", tmp_path)
    model = load(tmp_path, "bfloat16", batch_invariant=True)
    wrap_all(model.model, leaving=("k_proj", "down_proj"))
    segment_ids = random_segment_ids(np.random.default_rng(3), 2, 300)
    rollouts = sample(tmp_path, segment_ids, model, max_loras=2, max_lora_rank=32)
    assert count_differences(model, rollouts) == 0


@pytest.mark.parametrize("portable", ["0", "1"], ids=["own kernels", "portable kernels"])
def test_smollm2_over_a_thousand_sampled_tokens(portable, monkeypatch):
    monkeypatch.setenv("_JAXLLM_PORTABLE_KERNELS", portable)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rollouts = sample(name, np.ones((2, 2000), np.int32))
    assert count_differences(load(name, "bfloat16", batch_invariant=True), rollouts) == 0
