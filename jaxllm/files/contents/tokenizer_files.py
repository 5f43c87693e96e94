"""Finds a folder's tokenizer and chat templates, in whichever files it has them."""

from collections.abc import Mapping
from typing import Any

from jaxllm._reporting import logger
from jaxllm.errors import CheckpointError, InvalidArgumentError
from jaxllm.files.contents.tekken_template import tekken_template
from jaxllm.files.folder import (
    MODEL_FILE,
    TEKKEN_FILE,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    TOOL_TEMPLATE_FILE,
    ModelFolder,
)
from jaxllm.text.chat_template import compile_template, decode_template
from jaxllm.text.tokenizer import Tokenizer, all_special_tokens, declared_tokens, named_tokens
from jaxllm.text.vocabulary.definition import Definition, with_bos_and_eos
from jaxllm.text.vocabulary.sentencepiece_file import read_sentencepiece
from jaxllm.text.vocabulary.tiktoken_files import is_tiktoken, read_tekken, read_tiktoken

_ADVICE = "Name a model that has a tokenizer.json with tokenizer="


def read_tokenizer(folder: ModelFolder) -> Tokenizer:
    if not (file_name := folder.vocabulary_file()):
        raise folder.lacks(
            f"{TOKENIZER_FILE}, {MODEL_FILE} or {TEKKEN_FILE}",
            f"{_ADVICE}, or work with token ids and skip_tokenizer_init=True",
        )
    config = _read_config(folder)
    if file_name == TOKENIZER_FILE:
        return Tokenizer(folder.read_json(file_name), config, folder.describe(file_name))
    try:
        return Tokenizer(*_convert(folder, file_name, config), folder.describe(file_name))
    except CheckpointError:
        raise
    except InvalidArgumentError as error:
        raise CheckpointError(f"{folder.path / file_name} {error}. {_ADVICE}") from None


def read_chat_templates(folder: ModelFolder) -> dict[str, str]:
    """The templates by name. Most checkpoints have only "default"; some add "tool_use"."""
    templates = _read_jinja(folder, "default", TEMPLATE_FILE)
    for file_name in (TOKENIZER_CONFIG_FILE, "chat_template.json"):
        templates = templates or _read_in_json(folder, file_name)
    templates = templates or _template_for_tekken(folder)
    return templates | _read_jinja(folder, "tool_use", TOOL_TEMPLATE_FILE)


def _read_jinja(folder: ModelFolder, name: str, file_name: str) -> dict[str, str]:
    try:
        text = folder.has(file_name) and decode_template(folder.read_bytes(file_name))
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{folder.describe(file_name)} is not UTF-8: {error}") from None
    return _checked({name: text} if text else {}, folder.describe(file_name))


def _read_in_json(folder: ModelFolder, file_name: str) -> dict[str, str]:
    origin = folder.describe(file_name)
    match folder.read_json(file_name).get("chat_template"):
        case None | "":
            return {}
        case str(template):
            return _checked({"default": template}, origin)
        case dict(named) if all(isinstance(template, str) for template in named.values()):
            return _checked(named, origin)
        case list(entries) if all(map(_is_named_template, entries)):
            return _checked({entry["name"]: entry["template"] for entry in entries}, origin)
    raise CheckpointError(f"{origin}: chat_template is not a template")


def _checked(templates: dict[str, str], origin: str) -> dict[str, str]:
    """Only warns of an invalid template, since `generate` needs none."""
    for template in templates.values():
        try:
            compile_template(template)
        except InvalidArgumentError as error:
            logger.warning("%s: %s", origin, error)
    return templates


def _template_for_tekken(folder: ModelFolder) -> dict[str, str]:
    match folder.vocabulary_file() == TEKKEN_FILE and folder.read_json(TEKKEN_FILE):
        case {"config": {"version": version}} if template := tekken_template(version):
            return {"default": template}
    return {}


def _is_named_template(entry: Any) -> bool:
    return isinstance(entry, dict) and all(
        isinstance(entry.get(key), str) for key in ("name", "template")
    )


def _read_config(folder: ModelFolder) -> dict[str, Any]:
    """The tokenizer's config, with what older releases of transformers kept in other files."""
    own = folder.read_json(TOKENIZER_CONFIG_FILE)
    config = folder.read_json("special_tokens_map.json")
    config |= {name: value for name, value in own.items() if value is not None}
    if not config.get("added_tokens_decoder") and folder.vocabulary_file() == MODEL_FILE:
        ids = folder.read_json("added_tokens.json")
        if not all(type(id_) is int and 0 <= id_ < 10**9 for id_ in ids.values()):
            raise CheckpointError("added_tokens.json must map tokens to their ids")
        special = all_special_tokens(config)
        config["added_tokens_decoder"] = {
            str(id_): {"content": token, "special": token in special} for token, id_ in ids.items()
        }
    return config


def _convert(
    folder: ModelFolder, file_name: str, config: Mapping[str, Any]
) -> tuple[Definition, Mapping[str, Any]]:
    """The definition, and the config with the special tokens that the file implies."""
    added = {id_: token.content for id_, token in declared_tokens(config).items()}
    if file_name == TEKKEN_FILE:
        definition, implied = read_tekken(folder.read_json(file_name))
    elif is_tiktoken(data := folder.read_bytes(file_name)):
        definition, implied = read_tiktoken(data, added)
    else:
        adds_space, is_legacy = _flag(config, "add_prefix_space"), _flag(config, "legacy")
        definition, implied = read_sentencepiece(data, added, adds_space, is_legacy is not False)
    named = {**implied, **named_tokens(config)}
    bos = None if _flag(config, "add_bos_token") is False else named.get("bos_token")
    eos = named.get("eos_token") if _flag(config, "add_eos_token") else None
    return with_bos_and_eos(definition, bos, eos), {**config, **named}


def _flag(config: Mapping[str, Any], name: str) -> bool | None:
    if not isinstance(value := config.get(name), bool | None):
        raise CheckpointError(f"{TOKENIZER_CONFIG_FILE}: {name} must be true or false")
    return value
