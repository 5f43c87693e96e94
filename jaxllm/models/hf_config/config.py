"""Reads a Hugging Face `config.json`, in transformers 4 or 5 spelling."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jaxllm._checks as check
from jaxllm.errors import CheckpointError, InvalidArgumentError

_MAX_SIZE = 2**24
_FLOAT_RANGE = 1e-20, 1e20  # well within float32's
# Here null says "none", or "as the heads imply". A null theta is refused.
_NULLABLE = (
    *("sliding_window", "attention_chunk_size", "hidden_size_per_layer_input"),
    *("num_key_value_heads", "head_dim", "rope_theta"),
)
_NESTED = ("text_config", "llm_config")  # where a multimodal wrapper keeps its language model


@contextmanager
def reading(origin: str) -> Iterator[None]:
    """A field that is refused inside is the fault of the file `origin`, and not of the caller."""
    try:
        yield
    except InvalidArgumentError as error:
        raise CheckpointError(f"{origin}: {error}") from None


def whole(value: Any) -> Any:
    """Some tools write 2 as 2.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


class HFConfig:
    """Checked access to a config's fields. A null field takes the `default` argument."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = dict(fields)

    def with_defaults(self, **defaults: Any) -> "HFConfig":
        """Fills absent fields, as a family's config class does. Most null ones are absent."""
        given = {k: x for k, x in self.fields.items() if x is not None or k in _NULLABLE}
        return HFConfig(self.fields | defaults | given)

    def with_fields(self, **fields: Any) -> "HFConfig":
        return HFConfig(self.fields | fields)

    def language_model(self) -> "HFConfig":
        """Itself, unless it is a multimodal wrapper's."""
        for name in _NESTED:
            if self.get(name) is not None:
                tied = self.get("tie_word_embeddings")  # the wrapper owns the head
                inner = self.section(name)
                return inner if tied is None else inner.with_fields(tie_word_embeddings=tied)
        return self

    def with_overrides(self, overrides: Mapping[str, Any]) -> "HFConfig":
        """A wrapper's language model takes them too, and then those under its own name."""
        fields = self.fields | dict(overrides)
        for name in _NESTED:
            if isinstance(self.get(name), Mapping):
                own = HFConfig(overrides).section(name).fields
                shared = {key: value for key, value in overrides.items() if key not in _NESTED}
                fields[name] = self.section(name).with_overrides(shared | own).fields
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
        return check.integer(name, whole(self._require(name, default)), 1, limit)

    def positive(self, name: str, default: float | None = None) -> float:
        return check.number(name, self._require(name, default), *_FLOAT_RANGE)

    def flag(self, name: str, default: bool = False) -> bool:
        return check.flag(name, self.get(name, default))

    def integers(self, name: str, default: list[int] | None = None) -> list[int]:
        values = self.get(name, default or [])
        if not isinstance(values, list | tuple):
            check.refuse(name, "a list of integers", values)
        return [check.integer(f"each of {name}", whole(value), 0) for value in values]

    def section(self, name: str) -> "HFConfig":
        fields = self.get(name, {})
        if not isinstance(fields, Mapping):
            check.refuse(name, "an object", fields)
        return HFConfig(fields)

    def _require(self, name: str, default: Any) -> Any:
        if (value := self.get(name, default)) is None:
            raise InvalidArgumentError(f"{name} is missing")
        return value
