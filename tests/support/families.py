"""Small random models of every family, built by transformers, which is also the oracle."""

import json

import torch
import transformers

from tests.support.exhaustive import IS_EXHAUSTIVE

VOCAB_SIZE = 300

_SMALL = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_DELTA = {
    "layer_types": [LINEAR, FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 12,
    "head_dim": 32,
}
_DELTA_MOE = _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 28}
_NEMOTRON = {
    "hybrid_override_pattern": "ME*-",
    "num_hidden_layers": 4,
    "mamba_num_heads": 6,
    "mamba_head_dim": 10,
    "n_groups": 2,
    "ssm_state_size": 12,
    "n_routed_experts": 6,
    "moe_intermediate_size": 20,
    "moe_shared_expert_intermediate_size": 28,
    "routed_scaling_factor": 2.5,
    "time_step_min": 1e-12,  # transformers 5.17 wrongly clamps at this
}
_GEMMA = {"layer_types": [SLIDING, FULL], "sliding_window": 21}
_GEMMA3 = _GEMMA | {
    "query_pre_attn_scalar": 11,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_GEMMA4 = _GEMMA | {"global_head_dim": 32, "final_logit_softcapping": 3.0}
_GEMMA4_DENSE = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_MOE = _GEMMA4_DENSE | {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 20,
}
_GEMMA4_SMALL = _GEMMA4 | {
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_hidden_layers": 5,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
_LLAMA4 = {
    "no_rope_layer_interval": 2,
    "interleave_moe_layer_step": 2,
    "intermediate_size_mlp": 72,
    "num_local_experts": 4,
    "attention_chunk_size": 40,
    "floor_scale": 16,
    "rope_parameters": LLAMA3_ROPE | {"high_freq_factor": 1.0},
}
# Its original context is so short that the queries' scale takes several steps within a prompt.
MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 128.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_IMAGES = {"image_size": 28, "patch_size": 14}
_MISTRAL3 = "mistral3", {"vision_config": _TOWER | _IMAGES, "tie_word_embeddings": False}
_PATCHES = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16}
# By the language model's type: the wrapper's, and its other fields.
_WRAPPERS = {
    "qwen3_5_text": ("qwen3_5", {"vision_config": _QWEN_TOWER}),
    "qwen3_5_moe_text": ("qwen3_5_moe", {"vision_config": _QWEN_TOWER}),
    "nemotron_h": (
        "nemotron_h_omni",
        {
            "vision_config": _TOWER | {"video_temporal_patch_size": 2},
            "audio_config": _TOWER | {"projection_hidden_size": 16, "projection_bias": False},
            "vision_hidden_size": 16,
            "projector_hidden_size": 16,
        },
    ),
    "gemma3_text": ("gemma3", {"vision_config": _TOWER | _IMAGES, "mm_tokens_per_image": 4}),
    "gemma4_text": ("gemma4", {"vision_config": _TOWER, "audio_config": _TOWER}),
    "gemma4_unified_text": (
        "gemma4_unified",
        {"vision_config": _PATCHES, "audio_config": {"audio_embed_dim": 16}},
    ),
    "mistral": _MISTRAL3,
    "ministral3": _MISTRAL3,
    "llama4_text": ("llama4", {"vision_config": _TOWER | _IMAGES}),
}

VARIANTS = {
    "llama": ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
    "mistral-window": ("mistral", {"sliding_window": 19}),
    "ministral": ("ministral", {"layer_types": [FULL, SLIDING], "sliding_window": 19}),
    "ministral3": ("ministral3", {"rope_parameters": MINISTRAL3_ROPE}),
    "qwen2": ("qwen2", _QWEN_WINDOW | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3-window": ("qwen3", _QWEN_WINDOW),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"mlp_only_layers": [0]}),
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA_MOE),
    "qwen3_next": ("qwen3_next", _DELTA_MOE),
    "nemotron_h": ("nemotron_h", _NEMOTRON),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma4": ("gemma4_text", _GEMMA4_MOE),
    "gemma4-small": ("gemma4_text", _GEMMA4_SMALL),
    "gemma4_unified": ("gemma4_unified_text", _GEMMA4_DENSE),
    # As wide as the hidden size, like the real one, so that no shape reveals a missed transpose.
    "gpt_oss": (
        "gpt_oss",
        {
            "num_local_experts": 6,
            "intermediate_size": 48,
            "sliding_window": 18,
            "swiglu_limit": 1.5,
        },
    ),
    "llama4": ("llama4_text", _LLAMA4),
}
VARIANTS |= {
    f"{name}-wrapped": (model_type, fields | {"wrapped": True})
    for name, (model_type, fields) in VARIANTS.items()
    if model_type in _WRAPPERS
}
# The engine runs these as it runs some other variant, so by default only their logits are checked.
LOOKALIKES = (
    *("mistral-wrapped", "mistral-window-wrapped"),
    *("ministral", "ministral3", "gemma4_unified"),
)
SAMPLED = [x for x in VARIANTS if x not in LOOKALIKES or IS_EXHAUSTIVE]


def make_variant(name, seed=0, **changes):
    model_type, fields = VARIANTS[name]
    return make_reference(model_type, seed=seed, **fields | changes)


def make_reference(model_type, wrapped=False, seed=0, **fields):
    fields, auto = json.loads(json.dumps(_SMALL | fields)), transformers.AutoModelForCausalLM
    if wrapped:
        text_config = fields | {"model_type": model_type}
        model_type, fields = _WRAPPERS[model_type]
        fields = json.loads(json.dumps(fields)) | {"text_config": text_config}
        auto = transformers.AutoModelForMultimodalLM
    config = transformers.AutoConfig.for_model(model_type, **fields)
    model = auto.from_config(config, dtype=torch.float32).eval()
    # Gemma 4's wrapper needs one. Set any sooner, it would cut that embedding's gradient.
    model.config.get_text_config().pad_token_id = 0
    return randomize(model, seed)


def randomize(model, seed=0):
    """Norms and biases too: at their initial values, skipping one would pass."""
    generator = torch.Generator(model.device).manual_seed(seed)
    saved_buffers = [pair for pair in model.named_buffers() if pair[0] in model.state_dict()]
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *saved_buffers]:
            if not tensor.is_floating_point():
                continue
            if name.endswith("A_log"):  # from a memory of a hundred tokens to one of a single one
                tensor.copy_(torch.linspace(-4, 0.5, len(tensor)))
            elif name.endswith(("put_min", "put_max")):  # Gemma 4's, which then clamp some values
                tensor.uniform_(1, 2, generator=generator).mul_(1 if name.endswith("max") else -1)
            elif tensor.ndim <= 1:
                is_gain = name.endswith(("weight", "scale", "scalar", "running_var", "lambda1"))
                # Around 1, or around 0 where the model adds the 1.
                tensor.normal_(tensor.mean().round().item() * is_gain, 0.2, generator=generator)
            else:
                tensor.normal_(0, tensor.shape[-1] ** -0.5, generator=generator)
            if model.config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
                # Its scores are not scaled, and nearly one-hot attention would magnify rounding
                # errors until they hid real ones.
                tensor *= len(tensor) ** -0.5
    return model
