"""Turns a GGUF file's metadata into the fields of `config.json` and `generation_config.json`."""

from typing import Any

import numpy as np

from jaxllm.files.gguf.blocks import BLOCK_TYPES
from jaxllm.files.gguf.header import Header
from jaxllm.files.gguf.tensors import ROPE_DIVISORS, check_tensors, read_vector
from jaxllm.files.gguf.tokenizer import end_token_ids, named_token_ids
from jaxllm.layers.rope import Rope

# By architecture: the model_type and the class.
_FAMILIES = {
    "llama": ("llama", "LlamaForCausalLM"),
    "mistral3": ("ministral3", "Ministral3ForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
}
# Settings that we do not implement, with the value at which each changes nothing.
_NEUTRAL_SETTINGS = {
    "attention.causal": True,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "rope.scaling.attn_factor": 1,
}
_INFORMATIONAL = ("vocab_size", "rope.scaling.finetuned", "rope.scaling.original_context_length")
_SAMPLING_FIELDS = {
    "temp": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_LLAMA3_LOW, _LLAMA3_HIGH = 1.0, 4.0
_LLAMA3_CONTEXTS = [8192, *(2**power for power in range(4, 21))]


class _Settings:
    """The metadata under the architecture's name. What nobody reads must not go unnoticed."""

    def __init__(self, header: Header, architecture: str) -> None:
        self._header, self._prefix = header, f"{architecture}."
        self._known = set(_INFORMATIONAL)

    def get(self, name: str, kind: type, *default: Any) -> Any:
        self._known.add(name)
        return _as_written(self._header.get(self._prefix + name, kind, *default))

    def refuse_others(self, neutral: dict[str, Any]) -> None:
        for key, value in self._header.metadata.items():
            name = key.removeprefix(self._prefix)
            if name != key and name not in self._known and value != neutral.get(name):
                raise self._header.error(f"has {key} = {value!r:.80}, which is not supported")


def model_config(header: Header) -> dict[str, Any]:
    architecture = _read_architecture(header)
    check_tensors(header)
    settings, tensors = _Settings(header, architecture), header.tensors
    if "token_embd.weight" not in tensors:
        raise header.error("lacks the tensor 'token_embd.weight'")
    hidden_size = settings.get("embedding_length", int)
    num_heads = settings.get("attention.head_count", int)
    head_dim = settings.get("attention.key_length", int, hidden_size // max(num_heads, 1))
    if head_dim < 2 or head_dim % 2:
        raise header.error(f"has heads of size {head_dim}, which rope cannot divide into pairs")
    theta = settings.get("rope.freq_base", float, 10_000.0)
    biased = [name for name in tensors if name.endswith(".bias")]
    model_type, class_name = _FAMILIES[architecture]
    scaling = _rope_scaling(header, settings, head_dim, theta)
    fields = {
        "architectures": [class_name],
        "model_type": model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": settings.get("feed_forward_length", int),
        "num_hidden_layers": settings.get("block_count", int),
        "num_attention_heads": num_heads,
        "num_key_value_heads": settings.get("attention.head_count_kv", int, num_heads),
        "head_dim": head_dim,
        "rms_norm_eps": settings.get("attention.layer_norm_rms_epsilon", float),
        "max_position_embeddings": settings.get("context_length", int),
        "rope_theta": theta,
        "rope_scaling": _for_mistral3(settings, scaling) if architecture == "mistral3" else scaling,
        "attention_bias": any(".attn_" in name for name in biased),
        "mlp_bias": any(".ffn_" in name for name in biased),
        "tie_word_embeddings": "output.weight" not in tensors,
        "bos_token_id": named_token_ids(header).get("bos_token"),
        "eos_token_id": named_token_ids(header).get("eos_token"),
    }
    whole_heads = dict.fromkeys(["attention.value_length", "rope.dimension_count"], head_dim)
    settings.refuse_others(_NEUTRAL_SETTINGS | whole_heads)
    if any(BLOCK_TYPES[entry.type_id].dtype.names for entry in tensors.values()):
        fields["quantization_config"] = {"quant_method": "gguf"}
    return fields


def generation_config(header: Header) -> dict[str, Any]:
    fields = {
        ours: _as_written(header.get(f"general.sampling.{theirs}", float, None))
        for theirs, ours in _SAMPLING_FIELDS.items()
    }
    fields["top_k"] = header.get("general.sampling.top_k", int, None)
    fields = {name: value for name, value in fields.items() if value is not None}
    if fields:  # transformers rejects sampling settings without this
        fields["do_sample"] = True
    return fields | {"eos_token_id": end_token_ids(header) or None}


def _read_architecture(header: Header) -> str:
    if (kind := header.get("general.type", str, "model")) != "model":
        raise header.error(f"is not a language model: its general.type is {kind!r}")
    architecture = header.get("general.architecture", str)
    has_experts = header.get(f"{architecture}.expert_count", int, 0) > 0
    if architecture not in _FAMILIES or has_experts:
        raise header.error(
            f"has the architecture {architecture!r}{' with experts' * has_experts}. From GGUF, "
            f"only dense {', '.join(_FAMILIES)} models load; use the model's safetensors"
        )
    return architecture


def _rope_scaling(
    header: Header, settings: _Settings, head_dim: int, theta: float
) -> dict[str, Any] | None:
    # As in llama.cpp, a factor without a type is linear, and a factor of 0 is none.
    kind = settings.get("rope.scaling.type", str, "linear")
    factor = settings.get("rope.scaling.factor", float, settings.get("rope.scale_linear", float, 0))
    if kind not in ("none", "linear", "yarn"):
        raise header.error(f"has the rope scaling {kind!r}, which is not supported")
    is_scaled = kind != "none" and factor not in (0, 1)
    if ROPE_DIVISORS in header.tensors:
        if is_scaled:
            raise header.error(f"has both {ROPE_DIVISORS} and {kind} rope scaling")
        return _llama3_scaling(header, head_dim, theta)
    fields = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        context = settings.get("context_length", int)
        context = settings.get("rope.scaling.original_context_length", int, context)
        fields["original_max_position_embeddings"] = context
        fields["beta_fast"] = settings.get("rope.scaling.yarn_beta_fast", float, 32.0)
        fields["beta_slow"] = settings.get("rope.scaling.yarn_beta_slow", float, 1.0)
    return fields if is_scaled else None


def _for_mistral3(settings: _Settings, scaling: dict[str, Any] | None) -> dict[str, Any]:
    """Never empty, since the family's default is YaRN and Mistral Small has plain rope."""
    context = settings.get("context_length", int)
    context = settings.get("rope.scaling.original_context_length", int, context)
    fields = {"rope_type": "default", "original_max_position_embeddings": context} | (scaling or {})
    fields["llama_4_scaling_beta"] = settings.get("attention.temperature_scale", float, 0.0)
    if fields["rope_type"] == "yarn":
        divisor = settings.get("rope.scaling.yarn_log_multiplier", float, 0.0)
        fields |= {"mscale": 1.0, "mscale_all_dim": divisor}
    return fields


def _llama3_scaling(header: Header, head_dim: int, theta: float) -> dict[str, Any] | None:
    """The file has only a divisor for each frequency. Finds the settings that give them all."""
    if header.tensors[ROPE_DIVISORS].shape == (head_dim // 2,) and theta > 1:
        divisors = read_vector(header, ROPE_DIVISORS).astype(np.float64)
        if (divisors == 1).all():
            return None
        plain, factor = Rope.plain(head_dim, theta), _as_written(float(divisors.max()))
        for context in _LLAMA3_CONTEXTS if 1 < factor < np.inf else []:
            scaled = plain.stretch_llama3(factor, context, _LLAMA3_LOW, _LLAMA3_HIGH)
            # The converter works in float32.
            if np.allclose(scaled.frequencies * divisors, plain.frequencies, rtol=1e-5, atol=0):
                return {
                    "rope_type": "llama3",
                    "factor": factor,
                    "low_freq_factor": _LLAMA3_LOW,
                    "high_freq_factor": _LLAMA3_HIGH,
                    "original_max_position_embeddings": context,
                }
    raise header.error(f"has a {ROPE_DIVISORS} that is not Llama 3's rope scaling")


def _as_written(value: Any) -> Any:
    """Undoes the rounding to float32, which turns 1e-05 into 9.999999747378752e-06."""
    is_float32 = isinstance(value, float) and abs(value) < 1e38
    return float(str(np.float32(value))) if is_float32 else value
