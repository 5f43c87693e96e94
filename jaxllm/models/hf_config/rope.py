"""Reads a config's rope and the context that it allows, in transformers 4 or 5 spelling."""

import math
from collections.abc import Mapping
from dataclasses import replace

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.rope import Rope, Temperature
from jaxllm.models.hf_config.config import HFConfig

_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional", "dynamic")
MAX_LENGTH = 2**31 - 1  # positions are int32


def read_rope(config: HFConfig, head_dim: int, may_be_partial: bool = False) -> Rope:
    kind, fields = _rope_fields(config)
    share = fields.get("partial_rotary_factor", config.get("partial_rotary_factor", 1))
    share = check.positive("partial_rotary_factor", share, 1)
    if share != 1 and not (may_be_partial or kind == "proportional"):
        raise InvalidArgumentError("partial_rotary_factor is not supported for this family")
    dim = head_dim if kind == "proportional" else int(head_dim * share)
    if dim % 2 or dim < 4:
        name = "head_dim" if dim == head_dim else "head_dim times partial_rotary_factor"
        check.refuse(name, "even and at least 4", dim)
    # Only an absent theta takes the default: guessing at a null one would give quiet nonsense.
    theta = fields.fields.get("rope_theta", config.fields.get("rope_theta", 10_000))
    theta = config.get("rope_theta") if theta is None else theta
    rope = Rope.plain(dim, check.number("rope_theta", theta, 2, 1e30))
    if kind in ("default", "dynamic"):  # the second differs only past max_position_embeddings
        return rope
    if kind == "proportional":
        return rope.keep_fastest(share).stretch(fields.positive("factor", 1))
    factor = fields.positive("factor")
    if kind == "linear":
        return rope.stretch(factor)
    context = _original_context(config, fields)
    if kind == "llama3":
        low, high = fields.positive("low_freq_factor"), fields.positive("high_freq_factor")
        return rope.stretch_llama3(factor, context, low, high)
    slow, fast = fields.positive("beta_slow", 1), fields.positive("beta_fast", 32)
    rope = rope.stretch_yarn(factor, context, slow, fast, fields.flag("truncate", True))
    return replace(rope, magnitude=_yarn_magnitude(fields, factor))


def read_mrope(config: HFConfig, head_dim: int) -> Rope:
    """Qwen3.5's: partial, and with a position for time, row and column."""
    sections = _rope_fields(config)[1].integers("mrope_section", [11, 11, 10])
    if len(sections) != 3:
        check.refuse("mrope_section", "a list of three integers", sections)
    return read_rope(config, head_dim, may_be_partial=True).interleave_axes(*sections[1:])


def read_temperature(config: HFConfig) -> Temperature | None:
    """Ministral 3 keeps the scaling of its queries among the rope's parameters."""
    _, fields = _rope_fields(config)
    scale = check.number("llama_4_scaling_beta", fields.get("llama_4_scaling_beta", 0), 0, 1e6)
    return Temperature(scale, _original_context(config, fields)) if scale else None


def read_max_length(config: HFConfig) -> int:
    """The longest context that the model was trained for, or that its rope is stretched to."""
    kind, fields = _rope_fields(config)
    length = config.size("max_position_embeddings", limit=MAX_LENGTH)
    if kind == "yarn":
        length = max(length, int(_original_context(config, fields) * fields.positive("factor")))
    elif kind == "linear":
        length = int(length * fields.positive("factor"))
    return check.integer("max_position_embeddings times rope's factor", length, 1, MAX_LENGTH)


def _rope_fields(config: HFConfig) -> tuple[str, HFConfig]:
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    fields = config.section(name)
    if any(isinstance(value, Mapping) for value in fields.fields.values()):
        raise InvalidArgumentError(f"{name} by layer type is not supported for this family")
    # A factor without a type would otherwise be dropped in silence.
    untyped = "default" if fields.get("factor", 1) == 1 else None
    kind = fields.get("rope_type", fields.get("type", untyped))
    if kind == "yarn" and fields.fields.get("factor", 1) is None:  # as transformers reads a null
        length = config.size("max_position_embeddings", limit=MAX_LENGTH)
        fields = fields.with_fields(factor=length / _original_context(config, fields))
    if kind == "dynamic" and fields.get("alpha"):
        raise InvalidArgumentError("dynamic rope with an alpha is not supported")
    return check.choice("rope_type", kind, _ROPE_TYPES), fields


def _original_context(config: HFConfig, fields: HFConfig) -> int:
    length = config.size("max_position_embeddings", limit=MAX_LENGTH)
    return fields.size("original_max_position_embeddings", length, MAX_LENGTH)


def _yarn_magnitude(fields: HFConfig, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    magnitude = 1 + growth
    if fields.get("mscale") and fields.get("mscale_all_dim"):
        magnitude = 1 + growth * fields.positive("mscale")
        magnitude /= 1 + growth * fields.positive("mscale_all_dim")
    return fields.positive("attention_factor", magnitude)
