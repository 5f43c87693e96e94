"""Reads a Hugging Face `config.json`, in transformers 4 or 5 spelling."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxllm import _checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.rope import Rope

_MAX_SIZE = 2**27
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class HFConfig:
    """Checked access to a config's fields. A null field takes the `default` argument."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = dict(fields)

    def with_defaults(self, **defaults: Any) -> "HFConfig":
        """Fills absent fields, as a family's config class does. Null ones stay null."""
        return HFConfig(defaults | self.fields)

    def with_overrides(self, overrides: Mapping[str, Any]) -> "HFConfig":
        fields = self.fields | dict(overrides)
        # transformers 5 keeps theta among the rope parameters. An override in either spelling
        # must neither drop it nor be hidden by it.
        if isinstance(self.get("rope_parameters"), Mapping):
            theta = overrides.get("rope_theta", self.section("rope_parameters").get("rope_theta"))
            if theta is not None:
                fields["rope_theta"] = theta
                if "rope_parameters" not in overrides:
                    fields["rope_parameters"] = self.get("rope_parameters") | {"rope_theta": theta}
        if overrides.get("rope_parameters") and "rope_scaling" not in overrides:
            fields.pop("rope_scaling", None)
        return HFConfig(fields)

    def get(self, name: str, default: Any = None) -> Any:
        value = self.fields.get(name)
        return default if value is None else value

    def size(self, name: str, default: int | None = None, limit: int = _MAX_SIZE) -> int:
        value = self._require(name, default)
        is_whole_float = isinstance(value, float) and value.is_integer()
        return check.integer(name, int(value) if is_whole_float else value, 1, limit)

    def positive(self, name: str, default: float | None = None) -> float:
        return check.positive(name, self._require(name, default))

    def flag(self, name: str, default: bool = False) -> bool:
        return check.flag(name, self.get(name, default))

    def section(self, name: str) -> "HFConfig":
        fields = self.get(name, {})
        if not isinstance(fields, Mapping):
            check.refuse(name, "an object", fields)
        return HFConfig(fields)

    def _require(self, name: str, default: Any) -> Any:
        if (value := self.get(name, default)) is None:
            raise InvalidArgumentError(f"{name} is missing")
        return value


def read_rope(config: HFConfig, head_dim: int) -> Rope:
    kind, fields = _rope_fields(config)
    if head_dim % 2 or head_dim < 4:
        check.refuse("head_dim", "even and at least 4", head_dim)
    if fields.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
        raise InvalidArgumentError("partial_rotary_factor is not supported for this family")
    # Only an absent theta takes the default: guessing at a null one would give quiet nonsense.
    theta = fields.fields.get("rope_theta", config.fields.get("rope_theta", 10_000))
    rope = Rope.plain(head_dim, check.number("rope_theta", theta, 2, 1e30))
    if kind == "default":
        return rope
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


def read_max_length(config: HFConfig) -> int:
    """The longest context that the model was trained for, or that its rope is stretched to."""
    kind, fields = _rope_fields(config)
    length = config.size("max_position_embeddings")
    if kind == "yarn":
        return max(length, int(_original_context(config, fields) * fields.positive("factor")))
    return int(length * fields.positive("factor")) if kind == "linear" else length


def _rope_fields(config: HFConfig) -> tuple[str, HFConfig]:
    fields = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if any(isinstance(value, Mapping) for value in fields.fields.values()):
        raise InvalidArgumentError(
            "rope parameters by layer type are not supported for this family"
        )
    kind = fields.get("rope_type", fields.get("type", "default"))
    return check.choice("rope_type", kind, _ROPE_TYPES), fields


def _original_context(config: HFConfig, fields: HFConfig) -> int:
    return fields.size("original_max_position_embeddings", config.size("max_position_embeddings"))


def _yarn_magnitude(fields: HFConfig, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    magnitude = 1 + growth
    if fields.get("mscale") and fields.get("mscale_all_dim"):
        magnitude = 1 + growth * fields.positive("mscale")
        magnitude /= 1 + growth * fields.positive("mscale_all_dim")
    return fields.positive("attention_factor", magnitude)
