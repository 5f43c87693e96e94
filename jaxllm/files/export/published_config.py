"""The config and the names under which transformers expects a converted checkpoint's tensors."""

import re
from typing import Any

from jaxllm.files.checkpoint import Checkpoint
from jaxllm.files.naming import without_wrapper
from jaxllm.files.quantization.scheme import ONLINE_FP8_CONFIG
from jaxllm.models import find_family
from jaxllm.models.hf_config.config import HFConfig


def text_only(config: HFConfig) -> dict[str, Any]:
    family, inner = find_family(config), config.language_model()
    fields = dict(inner.fields)
    if not any(name.endswith("CausalLM") for name in family.architectures):  # it wraps a Llama
        family = find_family(HFConfig({"model_type": "llama"}))
    if inner is not config:
        shared = ("bos_token_id", "eos_token_id", "pad_token_id", "quantization_config")
        fields |= {name: config.get(name) for name in shared if config.get(name) is not None}
        text_types = (name for name in family.model_types if name.endswith("_text"))
        fields["model_type"] = next(text_types, family.model_types[0])
    fields["architectures"] = [name for name in family.architectures if name.endswith("CausalLM")]
    if fields.get("quantization_config"):
        fields["quantization_config"] = with_plain_names(fields["quantization_config"])
    return fields


def with_towers(checkpoint: Checkpoint) -> dict[str, Any]:
    """Without the section of a tower that it lacks, which transformers would fill at random."""
    config, kept = checkpoint.config, [own.spec for own in checkpoint.towers.values()]
    sections = {x.section for x in find_family(config).towers} - {x.section for x in kept}
    fields = config.fields | dict.fromkeys(sections)
    if config.get("quantization_config") == ONLINE_FP8_CONFIG:  # which left the towers alone
        prefixes = sorted({re.escape(prefix[:-1]) for spec in kept for prefix in spec.prefixes})
        plain = [r"re:.*\.lm_head$", rf"re:({'|'.join(prefixes)})(\..*)?$"]
        ignored = [*ONLINE_FP8_CONFIG["ignore"], *plain]
        fields["quantization_config"] = ONLINE_FP8_CONFIG | {"ignore": ignored}
    return fields


def wrapped_name(checkpoint: Checkpoint, name: str) -> str:
    """A wrapper keeps its towers and its decoder under `model.`, or else a whole language model."""
    naming, decoder = checkpoint.naming, find_family(checkpoint.config).decoder_name
    if naming.modality_of(name):
        return name
    if next(iter(naming.towers.values()))[0].startswith("model."):
        return re.sub(r"^model\.", f"model.{decoder}.", name)
    return f"{decoder}.{name}"


def with_plain_names(value: Any) -> Any:
    """A quantization config names modules, and they have lost their wrapper's prefix."""
    if isinstance(value, dict):
        return {with_plain_names(key): with_plain_names(x) for key, x in value.items()}
    if isinstance(value, list):
        return list(map(with_plain_names, value))
    if isinstance(value, str):
        kind = "re:" if value.startswith("re:") else ""
        return kind + without_wrapper(value.removeprefix(kind))
    return value
