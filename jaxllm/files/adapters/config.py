"""PEFT's `LoraConfig`. Each field is honoured, known to be harmless, or refused by name."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError

MAX_RANK = 2**14

HONOURED = frozenset(
    {"peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights"}
    | {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"}
    | {"target_parameters", "modules_to_save", "ensure_weight_tying", "bias"}
    | {"peft_version", "auto_mapping", "lora_B_layout"}
)
HARMLESS = frozenset(
    # The tensors show what these chose.
    {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
    | {"modules_to_tie", "target_modules_to_tie"}
    # PEFT turns it off for every layer that our families have.
    | {"fan_in_fan_out"}
    # These only steer training, or are the settings of something that another field turns on.
    | {"inference_mode", "lora_dropout", "runtime_config", "megatron_config", "megatron_core"}
    | {"loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"}
    | {"qalora_group_size", "velora_config", "monteclora_config"}
    | {"unsloth_training_method", "unsloth_load_in_4bit", "unsloth_fused_expert_lora"}
)
REFUSED = {
    "lora_bias": "a bias of the adapter's own",
    "trainable_token_indices": "training single rows of the embedding",
    "layer_replication": "repeating layers",
    "alora_invocation_tokens": "Activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "routing among adapters",
    "kasa_config": "KaSA, which changes the base weights,",
}
_TASKS = ("CAUSAL_LM", "FEATURE_EXTRACTION", "SEQ_2_SEQ_LM")  # the last is a common slip
_BIASES = ("none", "all", "lora_only")
_STARTS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
RANK_MAJOR, BY_EXPERT = _B_LAYOUTS = "rank_major", "grouped_by_expert"


class AdapterConfig:
    """Modules go by the names that the adapter gives them, since its patterns match those."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        given = {name: value for name, value in fields.items() if value is not None}
        _refuse_unsupported(given)
        self._rank = _rank("r", given["r"]) if "r" in given else None
        self._alpha = _alpha("lora_alpha", given.get("lora_alpha"))
        self._ranks = _patterns(given, "rank_pattern", _rank)
        self._alphas = _patterns(given, "alpha_pattern", _alpha)
        self._use_rslora, self.use_dora, self.ties_weights = (
            check.flag(name, given.get(name, False))
            for name in ("use_rslora", "use_dora", "ensure_weight_tying")
        )
        self.trains_biases = check.choice("bias", given.get("bias", "none"), _BIASES) != "none"
        self._parameters = _names(given, "target_parameters")
        self._saved_modules = _names(given, "modules_to_save")
        self.base, self.revision = _text(given, "base_model_name_or_path"), _text(given, "revision")
        version = [int(x) for x in re.findall(r"\d{1,9}", _text(given, "peft_version") or "")]
        # Before, PEFT took every stack of experts for [expert, in, out].
        self.knows_stacks = version >= [0, 19]
        self.b_layout = _b_layout(given)

    def scale(self, module: str, rank: int) -> float:
        """`rank` is that of the module's tensors."""
        if self._parameters and self.targets_parameter(f"{module}.weight"):
            module += ".weight"
        declared = _first_match(self._ranks, module, self._rank or rank)
        if rank != declared:
            raise InvalidArgumentError(
                f"the tensors of {module} have rank {rank}, but r and rank_pattern say {declared}"
            )
        alpha = _first_match(self._alphas, module, self._alpha)
        return alpha / (math.sqrt(rank) if self._use_rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self._parameters)

    def saves_module(self, module: str) -> bool:
        """Whether PEFT trained a copy of it, which nothing is tied to."""
        return module.endswith(self._saved_modules)


def _refuse_unsupported(given: Mapping[str, Any]) -> None:
    for name, choices in (("peft_type", ("LORA",)), ("task_type", _TASKS)):
        value = given.get(name, choices[0])
        check.choice(name, getattr(value, "value", value), choices)
    start = given.get("init_lora_weights", True)
    if not (isinstance(start, bool) or str(start).lower() in _STARTS_THAT_KEEP_THE_BASE):
        raise InvalidArgumentError(
            f"init_lora_weights={start!r:.80} is not supported, since the adapter then belongs to "
            "a changed base. Save it with PEFT's path_initial_model_for_weight_conversion, or if "
            "the model is that changed base, set the field to true"
        )
    for name, value in given.items():
        if name in HONOURED or name in HARMLESS:
            continue
        # An empty section still turns its feature on.
        if name in REFUSED and value not in (False, []):
            raise InvalidArgumentError(f"{name} is set, and {REFUSED[name]} is not supported")
        if value:
            raise InvalidArgumentError(
                f"the field {name!r:.80} is unknown, and may change what the adapter computes. If "
                "it does not, remove it"
            )


def _b_layout(given: Mapping[str, Any]) -> str | None:
    """Of stacked experts. Unsloth has used both, and did not always record which."""
    if "lora_B_layout" in given:
        return check.choice("lora_B_layout", given["lora_B_layout"], _B_LAYOUTS)
    origin = given.get("auto_mapping")
    is_unsloth = isinstance(origin, Mapping) and origin.get("unsloth_fixed")
    return None if is_unsloth or given.get("unsloth_fused_expert_lora") else RANK_MAJOR


def _rank(name: str, value: Any) -> int:
    is_whole = isinstance(value, float) and value.is_integer()
    return check.integer(name, int(value) if is_whole else value, 1, MAX_RANK)


def _alpha(name: str, value: Any) -> float:
    return check.number(name, value, -1e9, 1e9)


def _text(given: Mapping[str, Any], name: str) -> str | None:
    if not isinstance(value := given.get(name), str | None):
        check.refuse(name, "a string", value)
    return value or None


def _names(given: Mapping[str, Any], name: str) -> tuple[str, ...]:
    values = given.get(name, ())
    if not (isinstance(values, list | tuple | set) and all(isinstance(x, str) for x in values)):
        check.refuse(name, "a list of names", values)
    return tuple(values)


def _patterns(
    given: Mapping[str, Any], name: str, read: Callable[[str, Any], float]
) -> list[tuple[re.Pattern[str], float]]:
    if not isinstance(table := given.get(name, {}), Mapping):
        check.refuse(name, "a mapping from patterns to numbers", table)
    try:
        return [
            (re.compile(rf"(.*\.)?({key})$"), read(f"{name}[{key!r:.80}]", value))
            for key, value in table.items()
        ]
    except (re.error, RecursionError, OverflowError) as error:
        raise InvalidArgumentError(f"{name} has an invalid regular expression: {error}") from None


def _first_match(
    patterns: list[tuple[re.Pattern[str], float]], module: str, default: float
) -> float:
    for pattern, value in patterns:
        if pattern.match(module):
            return value
    return default
