"""Finds the method that a draft's config stands for, and builds its head."""

from collections.abc import Collection, Mapping

import jaxllm._checks as check
from jaxllm.errors import CheckpointError, InvalidArgumentError
from jaxllm.models import find_family
from jaxllm.models.decoder import CausalLM
from jaxllm.models.drafts import dflash, eagle3, gemma_assistant, mtp, separate
from jaxllm.models.drafts.head import Head
from jaxllm.models.hf_config.config import HFConfig, reading

_DRAFT, _TARGET = "the draft's config.json", "config.json"
# By a word in the architecture or model_type. The first that matches counts.
_OTHER_METHODS = {
    "peagle": "P-EAGLE",
    "dspark": "DSpark",
    "dspine": "DSpine",
    "dflash2": "DFlash2",
    "medusa": "Medusa",
    "mlpspeculator": "an MLP speculator",
    "mlp_speculator": "an MLP speculator",
}
_UNKNOWN_HEADS = {
    "eagle": "EAGLE-1 or EAGLE-2",
    "dflash": "a variant of DFlash",
    "assistant": "an assistant of another family than Gemma 4",
    "mtp": "an MTP head apart from its model",
}


def method_of(draft_config: HFConfig) -> str:
    """One of "eagle3", "dflash", "mtp" (Gemma 4's assistant) and "draft_model"."""
    kind = draft_config.get("speculators_model_type")
    if kind in ("eagle3", "dflash"):
        return kind
    if draft_config.get("model_type") in gemma_assistant.MODEL_TYPES:
        return "mtp"
    names = f"{draft_config.get('architectures')} {draft_config.get('model_type')} {kind}".lower()
    _refuse_any(_OTHER_METHODS, names, draft_config)
    if kind is not None:
        _refuse_any(_UNKNOWN_HEADS | {"": "another method"}, names, draft_config)
    if "dflashdraftmodel" in names:
        return "dflash"
    # The first EAGLE-3 heads call themselves Llamas, and only their vocabulary gives them away.
    if "eagle3" in names or (
        "'llamaforcausallm'" in names and draft_config.get("draft_vocab_size")
    ):
        return "eagle3"
    _refuse_any(_UNKNOWN_HEADS, names, draft_config)
    return "draft_model"


def has_native_head(target_config: HFConfig) -> bool:
    """Whether the config declares an MTP head. The files may still lack it."""
    with reading(_TARGET):
        return mtp.count_heads(target_config) > 0


def default_num_drafts(
    method: str, target_config: HFConfig, draft_config: HFConfig | None
) -> int | None:
    """As in vLLM. None where the user must say."""
    if draft_config is None:
        return 1 if method == "mtp" and has_native_head(target_config) else None
    with reading(_DRAFT):
        proposals = draft_config.section("speculators_config").get("proposal_methods")
        first = proposals[0] if isinstance(proposals, list) and proposals else None
        if isinstance(first, Mapping) and first.get("speculative_tokens") is not None:
            return HFConfig(first).size("speculative_tokens")
        if method == "dflash":
            return dflash.max_num_drafts(draft_config)
    return 1 if method == "mtp" else None


def build_head(
    method: str,
    target: CausalLM,
    target_config: HFConfig,
    draft_config: HFConfig | None,
    num_drafts: int,
    stored_names: Collection[str] | None,
) -> Head:
    """With shapes in place of weights. Without a `draft_config`, it is the target's own MTP head.

    `stored_names` are the tensors in the draft's folder, or None for dummy weights.
    """
    check.choice("method", method, ("mtp", "eagle3", "dflash"))
    if draft_config is None:
        if method != "mtp":
            raise InvalidArgumentError(f"the method {method} needs a model in speculative_config")
        with reading(_TARGET):
            return mtp.build(num_drafts, target, target_config)
    if (own := method_of(draft_config)) != method:
        raise InvalidArgumentError(f"method is {method}, but {_DRAFT} is for {own}")
    if method == "dflash":
        with reading(_DRAFT):
            most = dflash.max_num_drafts(draft_config)
        if num_drafts > most:
            expected = f"at most {most}, as the draft's block_size allows"
            check.refuse("num_speculative_tokens", expected, num_drafts)
    with reading(_DRAFT):
        if method == "mtp":
            return gemma_assistant.GemmaAssistant(num_drafts, target, target_config, draft_config)
        _require_family(draft_config, target_config)
        kind: type[separate.SeparateHead] = eagle3.Eagle3 if method == "eagle3" else dflash.DFlash
        return kind(num_drafts, target, draft_config, stored_names)


def _refuse_any(titles: dict[str, str], names: str, config: HFConfig) -> None:
    if title := next((title for word, title in titles.items() if word in names), None):
        fields = ("speculators_model_type", "architectures", "model_type")
        given = " and ".join(f"{x} {config.get(x)!r:.80}" for x in fields if config.get(x))
        raise CheckpointError(
            f"{_DRAFT}, with {given}, is for {title}, which is not supported. A draft may be "
            "EAGLE-3, DFlash, a Gemma 4 assistant or a language model"
        )


def _require_family(draft_config: HFConfig, target_config: HFConfig) -> None:
    """Only speculators' format says what the draft was trained for."""
    trained = draft_config.section("speculators_config").section("verifier").get("architectures")
    own = find_family(target_config).architectures
    # Its early trainer wrote Llama whatever the target was.
    is_known = isinstance(trained, list) and trained not in ([], ["LlamaForCausalLM"])
    if is_known and not any(name in own for name in trained):
        raise InvalidArgumentError(
            f"speculators_config.verifier.architectures is {trained!r:.200}, but the target is a "
            f"{' or '.join(own)}"
        )
