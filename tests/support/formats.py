"""Small quantized checkpoints. A format is a quantizer, its config, and options for saving."""

from functools import partial

import torch

from tests.support import quantizers as q
from tests.support.families import VARIANTS, make_reference
from tests.support.published import STATIC_FP8

# Scales come in groups of up to 32.
WIDER = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "intermediate_size_mlp"), 96),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("linear_value_head_dim", "mamba_head_dim"), 16),
    "moe_shared_expert_intermediate_size": 32,
}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [16, 32]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "group_size": 32}
MIXED = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"attn": {"quant_algo": "FP8"}, "mlp": {"quant_algo": "W4A16_NVFP4"}},
}


def compressed(quantize, **options):
    return quantize, quantize.config, options


def modelopt(algorithm, quantize, **options):
    return quantize, {"quantization": {"quant_algo": algorithm}}, options


W4A16 = compressed(q.compressed_int(num_bits=4, strategy="group", group_size=32))
NVFP4 = compressed(q.compressed_nvfp4)
MIXED_FORMATS = {"_proj_[ab]": None, "attn": q.modelopt_fp8, "": q.modelopt_nvfp4}, MIXED, {}
DESC_ACT = partial(q.gptq, desc_act=True), GPTQ, {"only": "layers"}
# The pairings that are published.
PUBLISHED_FORMATS = {
    "fp8-blocks": ("qwen3_5-wrapped", q.fp8_blocks, BLOCKS, {"only": "layers"}),
    "fp8-channels": ("llama4", *compressed(q.compressed_fp8(torch.bfloat16, strategy="channel"))),
    "fp8-static": ("ministral3-wrapped", q.fp8_static, STATIC_FP8, {"only": "layers"}),
    "fp8-tensors": ("llama", *modelopt("FP8", q.modelopt_fp8)),
    "nvfp4-gemma4": ("gemma4-wrapped", *NVFP4),
    "nvfp4-qwen3.6": ("qwen3_5_moe-wrapped", *NVFP4),
    "nvfp4-coder-next": ("qwen3_next", *NVFP4),
    "nvfp4-omni": ("nemotron_h-wrapped", *NVFP4),
    "modelopt-scout": ("llama4-wrapped", *modelopt("NVFP4", q.modelopt_nvfp4, stacked=True)),
    "modelopt-mixed": ("qwen3_5_moe-wrapped", *MIXED_FORMATS),
    "mxfp4": ("gpt_oss", q.mxfp4, {"quant_method": "mxfp4"}, {"only": "experts", "stacked": True}),
    "w4a16": ("gemma3-wrapped", *W4A16),
    "gptq-desc-act": ("gemma3", *DESC_ACT),
    "awq": ("gemma3", q.awq, AWQ, {}),
    "awq-qwen2": ("qwen2", q.awq, AWQ, {}),
    "gptq-qwen2": ("qwen2", {"[qkv]_proj": q.gptq, "layers": q.auto_gptq}, GPTQ, {}),
}
OTHER_FORMATS = {
    "fp8-tensor": compressed(q.compressed_fp8(strategy="tensor")),
    "fp8-partial-blocks": compressed(q.compressed_fp8(strategy="block", block_structure=[40, 64])),
    "w4a16-zeros": compressed(
        q.compressed_int(num_bits=4, strategy="group", group_size=16, symmetric=False)
    ),
    "w8a16": compressed(q.compressed_int(num_bits=8, strategy="channel")),
    "gptq-8": (partial(q.gptq, bits=8), GPTQ | {"bits": 8}, {"only": "layers"}),
    "gptq-v2": (
        *(partial(q.gptq, version=2), GPTQ | {"checkpoint_format": "gptq_v2"}),
        {"only": "layers"},
    ),
}
# Those whose quantizer rounds just as jaxllm does.
ROUNDED = {
    name: case
    for name, case in PUBLISHED_FORMATS.items()
    if not any(part in name for part in ("gptq", "awq", "mxfp4", "static", "blocks"))
} | {name: ("qwen3_moe", *x) for name, x in OTHER_FORMATS.items() if "gptq" not in name}


def wide_reference(variant, seed=0, **more):
    model_type, fields = VARIANTS[variant]
    return make_reference(model_type, seed=seed, **fields | WIDER | more)


def save_in_format(folder, variant, quantize, config, options, seed=0, **more):
    reference = wide_reference(variant, seed, **more)
    tensors = q.save_quantized(reference, folder, quantize, config, seed=seed, **options)
    return reference, tensors
