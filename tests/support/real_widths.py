"""Each family at a real model's widths, with fewer layers, experts and tokens in its vocabulary."""

import json
from pathlib import Path

SHAPES = Path(__file__).parents[2] / "checkpoints"
VOCAB_SIZE = 4096

_DELTA = {"full_attention_interval": 2}
_GEMMA = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 150}
_E2B = {
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "attention_k_eq_v": False,
    "enable_moe_block": False,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "use_double_wide_mlp": True,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": _GEMMA["layer_types"] * 2,
}
_MISTRAL = {"model_type": "mistral", "architectures": None, "sliding_window": 150}
_SHORT_YARN = {
    **{"rope_type": "yarn", "rope_theta": 1e8, "factor": 48.0, "llama_4_scaling_beta": 0.1},
    "original_max_position_embeddings": 128,  # so that a test's prompts pass it
}
# The shape's folder, and what is changed.
CUT_DOWN = {
    "llama": ("llama-3.1-8b", {}),
    "mistral": ("llama-3.1-8b", _MISTRAL),
    "ministral3": ("devstral-small-2", {"rope_parameters": _SHORT_YARN}),
    "qwen2": ("qwen2.5-7b", {}),
    "qwen3": (
        "qwen3-30b-a3b",
        {"model_type": "qwen3", "architectures": None, "intermediate_size": 6144},
    ),
    "qwen3_moe": ("qwen3-30b-a3b", {"num_experts": 32}),
    "qwen3_5": ("qwen3.6-27b", _DELTA),
    "qwen3_5_moe": ("qwen3.6-35b-a3b", _DELTA | {"num_experts": 32}),
    "qwen3_next": ("qwen3-coder-next", _DELTA | {"num_experts": 32}),
    "nemotron_h": (
        "nemotron-3-nano",
        {"hybrid_override_pattern": "ME*M", "n_routed_experts": 16, "time_step_min": 1e-12},
    ),
    "gemma3": ("gemma-3-27b", _GEMMA),
    "gemma4": ("gemma-4-26b-a4b", _GEMMA | {"num_experts": 16}),
    "gemma4-small": ("gemma-4-26b-a4b", _GEMMA | _E2B),
    "gemma4_unified": ("gemma-4-12b", _GEMMA),
    "gpt_oss": ("gpt-oss-20b", {"num_local_experts": 8}),
    "llama4": (
        "llama-4-scout",
        {"num_local_experts": 2, "attention_chunk_size": 200, "no_rope_layer_interval": 2},
    ),
}
QUANTIZED = {
    "gpt_oss": "gpt-oss-20b-mxfp4",
    "qwen3_5": "qwen3.6-27b-fp8",
    "gemma3": "gemma-3-27b-w4a16",
    "qwen3_next": "qwen3-coder-next-nvfp4",
    "llama4": "llama-4-scout-nvfp4",
}


def full_config(shape):
    return json.loads((SHAPES / f"{shape}-shape/config.json").read_text())


def cut_down_config(family):
    plain = family.removesuffix("-quantized")
    shape, changes = CUT_DOWN[plain]
    shape = shape if plain == family else QUANTIZED[plain]
    return full_config(shape) | {"num_hidden_layers": 2, "vocab_size": VOCAB_SIZE} | changes
