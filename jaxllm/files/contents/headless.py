"""Checkpoints of a decoder without its head, as embedding models are published.

Such a model is built as if its head were tied, so that it has no parameter that the files lack.
"""

from collections.abc import Iterable
from contextlib import suppress

from jaxllm.errors import CheckpointError
from jaxllm.files.naming import HEAD, Naming, without_wrapper
from jaxllm.models import find_family
from jaxllm.models.hf_config.config import HFConfig

_PREFIX, _BASE = "model.", "Model"
_HEADS = ("ForCausalLM", "ForConditionalGeneration")


class BaseModelNaming(Naming):
    """Also takes the names of transformers' base models, which lack the prefix `model.`."""

    def plain_name(self, stored_name: str) -> str | None:
        name = super().plain_name(stored_name)
        if name is None or name.startswith((_PREFIX, HEAD)) or self.is_optional(name):
            return name
        return super().plain_name(_PREFIX + stored_name)


def as_causal_lm(config: HFConfig) -> HFConfig | None:
    """The config of the whole language model, if this one names a base model like `Qwen3Model`."""
    listed = config.get("architectures")
    names = listed if isinstance(listed, list | tuple) else [listed]
    if len(names) != 1 or not str(names[0]).endswith(_BASE):
        return None
    stem = str(names[0]).removesuffix(_BASE).removesuffix("Text")
    whole = config.with_fields(architectures=[stem + head for head in _HEADS])
    with suppress(CheckpointError):
        find_family(whole)
        return whole
    return None


def as_base_model(config: HFConfig) -> HFConfig:
    """For saving, so that the checkpoint is still known to have no head."""
    names = find_family(config).architectures
    stems = [name.removesuffix(head) for head in _HEADS for name in names if name.endswith(head)]
    return config.with_fields(architectures=[stems[0] + _BASE])


def lacks_head(stored_names: Iterable[str], is_tied: bool) -> bool:
    """A base model's embedding is no head, though its config may still say that they are tied."""
    names = list(map(without_wrapper, stored_names))
    if any(name.startswith(HEAD) for name in names):
        return False
    return not is_tied or not any(name.startswith(_PREFIX) for name in names)
