"""What a checkpoint says about generating: its tokenizer, template, stop ids and sampling."""

from typing import Any

from jaxllm.errors import CheckpointError, InvalidArgumentError
from jaxllm.sampling_params import SamplingParams
from jaxllm.text.chat_template import read_template
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.weights.checkpoint import Checkpoint
from jaxllm.weights.folder import ModelFolder

_SAMPLING_FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}


def read_tokenizer(folder: ModelFolder) -> Tokenizer:
    if not (definition := folder.read_json("tokenizer.json")):
        raise CheckpointError(
            f"{folder.name!r} has no tokenizer.json. Name a model that has one with tokenizer=, "
            "or work with token ids and skip_tokenizer_init=True"
        )
    config = folder.read_json("tokenizer_config.json")
    named = {name: value for name, value in config.items() if value is not None}
    return Tokenizer(definition, folder.read_json("special_tokens_map.json") | named)


def read_chat_templates(folder: ModelFolder) -> dict[str, str]:
    """By name. Most checkpoints have only "default"; some add "tool_use"."""
    if (file := folder.path / "chat_template.jinja").exists():
        return {"default": read_template(file)}
    for file_name in ("tokenizer_config.json", "chat_template.json"):
        match folder.read_json(file_name).get("chat_template"):
            case None | "":
                continue
            case str(template):
                return {"default": template}
            case list(entries) if all(map(_is_named_template, entries)):
                return {entry["name"]: entry["template"] for entry in entries}
            case _:
                raise CheckpointError(f"{file_name}: chat_template is not a template")
    return {}


def read_eos_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> frozenset[int]:
    """The files often disagree, and any of their ids ends a turn."""
    generation = checkpoint.folder.read_json("generation_config.json")
    declared = {
        "config.json": checkpoint.config.get("eos_token_id"),
        "config.json's language model": checkpoint.config.language_model().get("eos_token_id"),
        "generation_config.json": generation.get("eos_token_id"),
        "the tokenizer": tokenizer and tokenizer.eos_token_id,
    }
    eos_ids: set[int] = set()
    for origin, value in declared.items():
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if any(type(id_) is not int for id_ in ids):
            raise CheckpointError(f"eos_token_id in {origin} must be token ids, got {value!r}")
        eos_ids.update(ids)
    return frozenset(id_ for id_ in eos_ids if 0 <= id_ < checkpoint.model.vocab_size)


def read_default_sampling(folder: ModelFolder) -> SamplingParams:
    generation = folder.read_json("generation_config.json")
    fields = {ours: generation.get(theirs) for theirs, ours in _SAMPLING_FIELDS.items()}
    try:
        return SamplingParams(
            **{name: value for name, value in fields.items() if value is not None}
        )
    except InvalidArgumentError as error:
        raise CheckpointError(f"generation_config.json: {error}") from None


def _is_named_template(entry: Any) -> bool:
    return isinstance(entry, dict) and all(
        isinstance(entry.get(key), str) for key in ("name", "template")
    )
