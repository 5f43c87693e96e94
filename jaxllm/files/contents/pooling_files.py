"""Reads how a model makes embeddings, from the files that sentence-transformers saves."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jaxllm._checks as check
from jaxllm.errors import CheckpointError, InvalidArgumentError
from jaxllm.files.folder import (
    ENCODER_FILE,
    MODULES_FILE,
    PROMPTS_FILE,
    TOKENIZER_CONFIG_FILE,
    ModelFolder,
)
from jaxllm.models.hf_config.config import HFConfig, whole

_KINDS = {"lasttoken": "LAST", "mean": "MEAN", "cls": "CLS"}
_OLD_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_PIPELINE = ("Transformer", "Pooling", "Normalize")
_POOLED = "sentence_embedding"
_FOLDER_NAME = re.compile(r"\w[\w.-]{0,99}")
# What the library passes on to transformers, and those of the keywords that change no vector.
_KEYWORD_FIELDS = (
    *("model_args", "model_kwargs", "config_args", "config_kwargs"),
    *("tokenizer_args", "processor_kwargs"),
)
_HARMLESS = {"trust_remote_code", "padding_side", "attn_implementation", "dtype", "torch_dtype"}


@dataclass(frozen=True)
class Pooling:
    """The defaults are for a model without those files."""

    kind: str = "LAST"  # or MEAN or CLS, in vLLM's words
    normalizes: bool = True
    dimensions: int | None = None
    max_length: int | None = None
    prompt: str = ""  # goes before each text
    uses_chat_template: bool = False  # a text is then a user's message, and `prompt` the system's
    add_generation_prompt: bool = False
    obstacle: str | None = None  # why the model cannot embed


def has_pooling_files(folder: ModelFolder) -> bool:
    try:
        return folder.has(MODULES_FILE)
    except CheckpointError:  # `read_pooling` reports it
        return True


def pooling_file_names(folder: ModelFolder) -> list[str]:
    """Those that a saved checkpoint takes along, if they are there."""
    if not has_pooling_files(folder):
        return []
    names = [MODULES_FILE, ENCODER_FILE, PROMPTS_FILE]
    with suppress(CheckpointError):
        names += [f"{path}/config.json" for _, path in _read_modules(folder) if path]
    return names


def read_pooling(folder: ModelFolder, config: HFConfig, overrides: Mapping[str, Any]) -> Pooling:
    """`overrides` replace fields. A fault becomes the `obstacle`, since generation can go on."""
    try:
        for fields in (config, config.language_model()):
            if (
                fields.get("is_causal") is False
                or fields.get("use_bidirectional_attention") is True
            ):
                raise CheckpointError("its config asks for bidirectional attention")
        has_files = has_pooling_files(folder)
        pooling = _read_files(folder, overrides.get("kind")) if has_files else Pooling()
    except InvalidArgumentError as error:
        return Pooling(obstacle=f"{folder.name!r} cannot make embeddings: {error}")
    return replace(pooling, **overrides)


def _read_files(folder: ModelFolder, kind: str | None) -> Pooling:
    modules, shared = _read_modules(folder), HFConfig(folder.read_json(PROMPTS_FILE))
    _require(PROMPTS_FILE, shared, "model_type", "SentenceTransformer")
    types = tuple(name for name, _ in modules)
    if unknown := [name for name in types if name not in _PIPELINE]:
        raise CheckpointError(f"the module {unknown[0]!r:.100} in {MODULES_FILE} is not supported")
    if types not in (_PIPELINE, _PIPELINE[:2]) or modules[0][1]:
        raise CheckpointError(
            f"{MODULES_FILE} must list a Transformer in the model's own folder, a Pooling, and at "
            "most a Normalize"
        )
    for _, path in modules[2:]:
        for name in ("module_input_name", "module_output_name") if path else ():
            _require(path, HFConfig(folder.read_json(f"{path}/config.json")), name, _POOLED)
    own = HFConfig(folder.read_json(f"{modules[1][1]}/config.json".lstrip("/"), required=True))
    prompt = ""
    if (name := shared.get("default_prompt_name")) is not None:
        prompt = shared.section("prompts").get(str(name))
        if not isinstance(prompt, str):
            raise CheckpointError(f"{PROMPTS_FILE} has no prompt {name!r:.100}")
    dimensions = None if shared.get("truncate_dim") is None else shared.size("truncate_dim")
    pooling = Pooling(kind or _read_kind(own), types == _PIPELINE, dimensions, prompt=prompt)
    pooling = _with_encoder_settings(folder, pooling)
    leaves_prompt_out = prompt and not pooling.uses_chat_template and pooling.kind != "LAST"
    if leaves_prompt_out and not own.flag("include_prompt", True):
        raise CheckpointError("include_prompt=False with a default prompt is not supported")
    return pooling


def _read_modules(folder: ModelFolder) -> list[tuple[str, str]]:
    """Each one's class and folder. A class from outside the library keeps its whole name."""
    data = folder.read_bytes(MODULES_FILE)
    try:
        modules = [(x["type"], x["path"]) for x in json.loads(data)]
        if not all(path == "" or _FOLDER_NAME.fullmatch(path) for _, path in modules):
            raise ValueError
        return [(re.sub(r"^sentence_transformers\.(.*\.)?", "", x), path) for x, path in modules]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise CheckpointError(
            f"{MODULES_FILE} must be a JSON list of modules, each with its type and path"
        ) from None


def _read_kind(fields: HFConfig) -> str:
    old = [mode for name, mode in _OLD_MODES.items() if fields.get(name)]
    given = fields.get("pooling_mode", old or "mean")
    modes = given if isinstance(given, list) else [given]
    if len(modes) != 1 or str(modes[0]) not in _KINDS:
        raise CheckpointError(
            f"the pooling mode {' + '.join(map(str, modes)):.100} is not supported; it must be one "
            f"of {', '.join(_KINDS)}"
        )
    return _KINDS[modes[0]]


def _with_encoder_settings(folder: ModelFolder, pooling: Pooling) -> Pooling:
    fields = HFConfig(folder.read_json(ENCODER_FILE))
    _require(ENCODER_FILE, fields, "transformer_task", "feature-extraction")
    _require(ENCODER_FILE, fields, "do_lower_case", False)
    modalities, processing = fields.section("modality_config"), fields.section("processing_kwargs")
    uses_chat_template = "message" in modalities.fields
    modality = modalities.section("message" if uses_chat_template else "text")
    _require(ENCODER_FILE, modality, "method", "forward")
    _require(ENCODER_FILE, modality, "method_output_name", "last_hidden_state")
    template = processing.section("chat_template")
    keywords = {name for field in _KEYWORD_FIELDS for name in fields.section(field).fields}
    keywords |= {x for x in processing.fields if x != "chat_template" and processing.get(x)}
    keywords |= template.fields.keys() - {"add_generation_prompt"}
    if unknown := sorted(keywords - _HARMLESS):
        raise CheckpointError(f"the keyword {unknown[0]!r:.100} in {ENCODER_FILE} is not supported")
    # Newer versions keep the length with the tokenizer.
    length = fields.get("max_seq_length")
    if length is None:
        length = folder.read_json(TOKENIZER_CONFIG_FILE).get("model_max_length")
    return replace(
        pooling,
        max_length=None if length is None else check.integer("max_seq_length", whole(length), 1),
        uses_chat_template=uses_chat_template,
        add_generation_prompt=template.flag("add_generation_prompt"),
    )


def _require(origin: str, fields: HFConfig, name: str, only: Any) -> None:
    if (value := fields.get(name, only)) != only:
        raise CheckpointError(f"{name}={value!r:.100} in {origin} is not supported")
