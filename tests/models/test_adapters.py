"""LoRA adapters in mixed batches, against PEFT."""

import json
from functools import partial

import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from jaxllm import LoRARequest
from jaxllm.files.adapters.adapter import Adapter, LowRank
from tests.support.adapters import KINDS, make_adapter
from tests.support.engine import with_fp8_activations
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import VARIANTS, make_reference, make_variant
from tests.support.formats import OTHER_FORMATS, PUBLISHED_FORMATS, save_in_format
from tests.support.fp8_oracle import prompt_logprobs, save_fp8
from tests.support.helpers import (
    assert_matches,
    greedy,
    random_prompts,
    reference_logprobs,
    small_engine,
)

pytestmark = pytest.mark.slow

OPTIONS = {"enable_lora": True, "max_lora_rank": 6, "enable_lora_embedding_modules": True}
WITH_DORA = ("projections", "embedding", "head")
FORMATS = PUBLISHED_FORMATS | {name: ("qwen3_moe", *x) for name, x in OTHER_FORMATS.items()}
# Output projections that are split by columns and by rows, packed experts, and a packed head.
SPLIT_FORMATS = "fp8-tensors", "gptq-desc-act", "mxfp4", "nvfp4-qwen3.6", "awq"


@pytest.fixture(autouse=True)
def narrow_bands(monkeypatch):
    """DoRA's norms then take several, as they do at real sizes."""
    monkeypatch.setattr("jaxllm.weights.adapter_slots.writes._BAND_VALUES", 1100)


def sampled(cases, *in_ci):
    return cases if IS_EXHAUSTIVE else in_ci


def generate(llm, requests, params=None):
    """One prompt for each request, all at once."""
    prompts = random_prompts(*[13, 2, 41, 7][: len(requests)])
    params = params or greedy(4, prompt_logprobs=2)
    return llm.generate(prompts, params, lora_request=requests, use_tqdm=False)


def save_adapters(reference, folder, *settings):
    """PEFT's models, and the requests for them."""
    paths = [folder / f"adapter-{n}" for n in range(len(settings))]
    models = [make_adapter(reference, paths[n], n, **own) for n, own in enumerate(settings)]
    return models, [LoRARequest(path.name, 1 + n, path) for n, path in enumerate(paths)]


def check_mixed_batch(reference, folder, **keywords):
    """An adapter for every matrix, one with DoRA wherever PEFT has it, and the base model."""
    everything, dora = {"kinds": KINDS, "r": 6}, {"kinds": WITH_DORA, "r": 3, "use_dora": True}
    models, requests = save_adapters(reference, folder, everything, dora)
    with small_engine(folder, max_loras=2, **OPTIONS | keywords) as llm:
        outputs = generate(llm, [requests[0], None, requests[1], requests[0]])
        for request in requests if IS_EXHAUSTIVE else ():  # one token has a product of its own
            outputs += generate(llm, [request])
    for output, model in zip(outputs, [models[0], reference, *models[::-1], *models], strict=False):
        assert_matches([output], partial(reference_logprobs, model))


@pytest.mark.parametrize(
    ("variant", "size"),
    sampled(
        [(x, 1) for x in VARIANTS] + [(x, 2) for x in VARIANTS if "wrapped" not in x],
        ("qwen3", 2),
    ),
)
def test_families_match_peft(variant, size, tmp_path):
    reference = make_variant(variant)
    reference.save_pretrained(tmp_path)
    check_mixed_batch(reference, tmp_path, tensor_parallel_size=size)


@pytest.mark.parametrize(
    ("name", "size"),
    sampled([(x, 1) for x in FORMATS] + [(x, 2) for x in SPLIT_FORMATS], ("fp8-channels", 1)),
)
def test_quantized_bases_match_peft_on_their_exact_values(name, size, tmp_path):
    reference, _ = save_in_format(tmp_path, *FORMATS[name])
    check_mixed_batch(reference, tmp_path, tensor_parallel_size=size)


@pytest.mark.parametrize("family", sampled(["llama", "qwen3_moe"], "qwen3_moe"))
def test_a_base_keeps_its_fp8_activations(family, tmp_path):
    kinds = {"kinds": ("projections",)}
    [model], requests = save_adapters(save_fp8(tmp_path, family), tmp_path, kinds)
    with with_fp8_activations():
        llm = small_engine(tmp_path, max_num_batched_tokens=128, enable_lora=True)
    with llm:
        params = greedy(1, prompt_logprobs=0)
        [output] = llm.generate(random_prompts(100), params, lora_request=requests, use_tqdm=False)
    ours, rounded, plain = prompt_logprobs(output, model)
    assert np.median(np.abs(ours - rounded)) < np.median(np.abs(plain - rounded)) / 20


def test_dora_on_experts_that_suit_the_grouped_matmul_matches_merged_weights(tmp_path):
    """PEFT has no DoRA for stacked experts. These are interleaved, and split by their width."""
    sizes = {"hidden_size": 64, "intermediate_size": 128}
    reference = make_reference("gpt_oss", **VARIANTS["gpt_oss"][1] | sizes)
    reference.save_pretrained(tmp_path)
    rng, matrices = np.random.default_rng(0), {}
    for name, stack in reference.state_dict().items():
        if name.endswith("_proj"):
            num_experts, out_size, in_size = stack.mT.shape
            a = rng.standard_normal((num_experts, 3, in_size), np.float32) / 10
            b = rng.standard_normal((num_experts, out_size, 3), np.float32) / 10
            magnitude = rng.uniform(0.7, 1.3, (num_experts, out_size)).astype(np.float32)
            matrices[name] = LowRank(a, b, 2.0, magnitude)
            directions = torch.nn.functional.normalize(stack.mT + torch.tensor(2 * b @ a), dim=-1)
            stack.mT.copy_(directions * torch.tensor(magnitude)[..., None])
    options = {"max_loras": 5, "lora_target_modules": ["experts"], "tensor_parallel_size": 2}
    with small_engine(tmp_path, enable_lora=True, **options) as llm:
        llm.add_lora(request := LoRARequest("dora", 1), weights=Adapter(matrices, b"dora"))
        outputs = generate(llm, [request], greedy(1, prompt_logprobs=2))
    assert_matches(outputs, partial(reference_logprobs, reference))


def test_a_slot_is_hidden_from_other_tokens_and_from_its_next_adapter(tmp_path):
    reference = make_variant("qwen3_moe")
    reference.save_pretrained(tmp_path)
    large, small = {"kinds": KINDS, "r": 6}, {"r": 2, "target_modules": ["k_proj"]}
    models, requests = save_adapters(reference, tmp_path, large, small, large)
    config = json.loads((tmp_path / "adapter-2/adapter_config.json").read_text())
    with small_engine(tmp_path, max_loras=2, enable_prefix_caching=False, **OPTIONS) as llm:
        for name, value in [("lora_A", np.nan), ("lora_B", np.inf), ("embedding_B", np.nan)]:
            tensors = load_file(tmp_path / "adapter-2/adapter_model.safetensors")
            for tensor in (x for own, x in tensors.items() if name in own):
                tensor[0, 0] = value
            # Only the host's arrays are checked when they are read.
            llm.add_lora(requests[2], weights=(jax.device_put(tensors), config))
            failed, *outputs = generate(llm, [requests[2], requests[0], None], greedy(4))
            assert failed.outputs[0].finish_reason == "error"
            outputs += generate(llm, requests[:2], greedy(4))  # which evicts the broken one
            for output, model in zip(outputs, [models[0], reference, *models[:2]], strict=True):
                assert_matches([output], partial(reference_logprobs, model))
