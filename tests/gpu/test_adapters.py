"""LoRA adapters on the GPU, through the kernels."""

import copy

import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from jaxllm import LoRARequest
from tests.support.adapters import KINDS, make_adapter
from tests.support.engine import backend_of
from tests.support.families import make_reference
from tests.support.helpers import greedy, random_prompts, reference_logprobs, small_engine

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 576, "intermediate_size": 1024, "head_dim": 64, "mlp_only_layers": [0]}
# Every token takes every expert, so that no rounding changes a route.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
# Some versions of PEFT take the names of an MLP for those of experts, which cannot have DoRA.
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def errors_of(output, model):
    """Ours and PEFT's in bfloat16, against PEFT's in float32."""
    sample, prompt = output.outputs[0], output.prompt_token_ids
    models = model, copy.deepcopy(model).to(torch.bfloat16)
    truth, peer = (reference_logprobs(x, prompt + sample.token_ids) for x in models)
    pairs = [
        (entry.logprob - truth[row, id_], peer[row, id_] - truth[row, id_])
        for row, entries in enumerate(sample.logprobs, len(prompt) - 1)
        for id_, entry in entries.items()
    ]
    return np.sqrt(np.square(pairs).mean(axis=0))


# With four slots, the experts' adapters take the grouped kernel.
@pytest.mark.parametrize("max_loras", [1, 4])
def test_bfloat16_is_as_close_to_float32_as_pefts_own(max_loras, tmp_path):
    reference = make_reference("qwen3_moe", **SIZES, **EXPERTS)
    reference.save_pretrained(tmp_path)
    everything = make_adapter(reference, tmp_path / "all", kinds=KINDS, r=6)
    dora = make_adapter(reference, tmp_path / "dora", 1, use_dora=True, target_modules=ATTENTION)
    requests = [LoRARequest("all", 1, tmp_path / "all"), None, LoRARequest("dora", 2)]
    tensors = jax.device_put(load_file(tmp_path / "dora/adapter_model.safetensors"))
    config = {"r": 4, "lora_alpha": 6, "use_dora": True}
    options = {"enable_lora": True, "max_loras": max_loras, "enable_lora_embedding_modules": True}
    sizes = {"max_num_batched_tokens": 128, "kv_cache_memory_bytes": 2**24}
    with small_engine(tmp_path, dtype="bfloat16", **options, **sizes) as llm:
        assert backend_of(llm).mosaic
        llm.add_lora(requests[2], weights=(tensors, config))
        prompts, params = random_prompts(40, 9, 70), greedy(24, logprobs=20)
        outputs = llm.generate(prompts, params, lora_request=requests, use_tqdm=False)
    for output, model in zip(outputs, [everything, reference, dora], strict=True):
        ours, theirs = errors_of(output, model)
        print(f"{max_loras} slots: rms error {ours:.4f}, PEFT's {theirs:.4f}")
        assert ours <= 1.5 * theirs
