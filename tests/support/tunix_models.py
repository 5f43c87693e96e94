"""Tiny checkpoints of the families that Tunix has too. Nothing here needs torch."""

import json
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from flax import nnx
from safetensors.numpy import save_file
from transformers import PreTrainedTokenizerFast

import jaxllm

VOCAB_SIZE, END = 64, 63
_SIZES = [  # transformers' name, Tunix's, and the value
    ("num_hidden_layers", "num_layers", 2),
    ("hidden_size", "embed_dim", 32),
    ("intermediate_size", "hidden_dim", 48),
    ("num_attention_heads", "num_heads", 4),
    ("num_key_value_heads", "num_kv_heads", 2),
    ("head_dim", "head_dim", 16),
]
_PLAIN = {"vocab_size": VOCAB_SIZE, "rope_theta": 1_000_000, "norm_eps": 1e-6}
_FLOAT32 = {"dtype": jnp.float32, "param_dtype": jnp.float32}
_TIED = {"tie_word_embeddings": True}, _PLAIN | {"use_tied_embedding": True}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
_DELTA = {
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_GEMMA = {"num_embed": VOCAB_SIZE, "sliding_window_size": 5, "global_base_frequency": 1_000_000}
_GEMMA4 = {
    "sliding_window": 5,
    "global_head_dim": 32,
    "final_logit_softcapping": 30.0,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
}
# Tunix's package, transformers' model type, and the fields of each config.
MODELS = {
    "qwen3": ("qwen3", "qwen3", *_TIED),
    "llama3": ("llama3", "llama", {}, _PLAIN),
    "qwen2": ("qwen2", "qwen2", {}, _PLAIN),
    "qwen3-moe": (
        *("qwen3", "qwen3_moe"),
        _EXPERTS | {"moe_intermediate_size": 48, "norm_topk_prob": True},
        _PLAIN | _EXPERTS,
    ),
    "qwen3p5": ("qwen3p5", "qwen3_5_text", _DELTA, _PLAIN | _DELTA | _FLOAT32),
    "gemma3": (
        *("gemma3", "gemma3_text"),
        {"num_hidden_layers": 6, "sliding_window": 5, "query_pre_attn_scalar": 16},
        _GEMMA | {"num_layers": 6, "param_dtype": jnp.float32},
    ),
    "gemma4-shared": (
        *("gemma4", "gemma4_text"),
        _GEMMA4
        | {"num_hidden_layers": 4, "layer_types": _GEMMA4["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8}
        | {"vocab_size_per_layer_input": VOCAB_SIZE},
        _GEMMA | {"num_layers": 4, "frac_shared_layers": 0.5, "per_layer_input_dim": 8},
    ),
    "gemma4-moe": (
        *("gemma4", "gemma4_text"),
        _GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 24, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        _GEMMA
        | _EXPERTS
        | {"enable_moe": True, "expert_dim": 24, "moe_dense_hidden_dim": 48}
        | {"k_eq_v_global": True, "num_global_kv_heads": 1},
    ),
}


def tunix_config(name):
    package, _, _, fields = MODELS[name]
    model = import_module(f"tunix.models.{package}.model")
    if package == "gemma4":
        pattern = model.AttentionType.LOCAL_SLIDING, model.AttentionType.GLOBAL
        fields = fields | {"attention_pattern": pattern, "global_key_size": 32}
    return model.ModelConfig(**{key: value for _, key, value in _SIZES} | fields)


def save_model(name, folder):
    """Random weights, norms included, and a tokenizer of single characters."""
    _, model_type, fields, _ = MODELS[name]
    config = {key: value for key, _, value in _SIZES} | {"vocab_size": VOCAB_SIZE}
    config |= {"model_type": model_type, "rope_theta": 1e6, "max_position_embeddings": 2048}
    (folder / "config.json").write_text(json.dumps(config | fields | {"rms_norm_eps": 1e-6}))
    shapes = jaxllm.load_model(folder, load_format="dummy", use_tqdm_on_load=False)
    rng, tensors = np.random.default_rng(0), {}
    for path, x in nnx.to_flat_state(nnx.state(shapes, nnx.Param)):
        is_vector = x.ndim <= 1
        noise = rng.normal(0, 0.2 if is_vector else x.shape[-1] ** -0.5, x.shape)
        key = ".".join(map(str, path))
        value = np.asarray(np.asarray(x[...]) * is_vector + noise, np.float32)
        if model_type == "gemma4_text" and "q_norm" in key:
            value /= 4  # its scores are not scaled, and sharp attention magnifies rounding
        tensors |= _unstacked(key, value) if model_type == "qwen3_moe" else {key: value}
    save_file(tensors, folder / "model.safetensors")
    tokenizer().save_pretrained(folder)
    return folder


def tokenizer():
    """Tunix masks a sampled padding token. Here one ends its sample, so it is never context."""
    letters = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXY :"
    pieces = {piece: index for index, piece in enumerate([*letters, "<end>"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, []))
    backend.decoder = tokenizers.decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")


def load_actor(name, folder, mesh):
    package = MODELS[name][0]
    params = "params_safetensors" if package.startswith("gemma") else "params"
    create = import_module(f"tunix.models.{package}.{params}").create_model_from_safe_tensors
    return create(str(folder), tunix_config(name), mesh, dtype=jnp.float32)


def make_mesh(devices, shape=(1, 1)):
    return jax.sharding.Mesh(np.reshape(devices, shape), ("fsdp", "tp"))


def _unstacked(key, value):
    """As Qwen publishes its experts."""
    prefix, found, name = key.partition(".experts.")
    if not found:
        return {key: value}
    parts = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
    return {
        f"{prefix}.experts.{index}.{part}.weight": matrix
        for index, expert in enumerate(value)
        for part, matrix in zip(parts, np.split(expert, len(parts)), strict=True)
    }
