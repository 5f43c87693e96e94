"""Reads vocabularies made for tiktoken: Mistral's `tekken.json`, and Llama's `tokenizer.model`."""

import base64
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.text.vocabulary.definition import (
    Definition,
    TokenType,
    add_tokens,
    byte_level_definition,
)
from jaxllm.text.vocabulary.pre_tokenizers import (
    LETTER_OF_BYTE,
    LLAMA3,
    LLAMA4,
    PreTokenizer,
    split_by,
)

_MAX_SPECIAL_TOKENS = 2**16
# Files up to version 7 may leave these out.
_TEKKEN_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
_TEKKEN_NAMES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
# The file does not say how text is split, so a special token has to tell the models apart.
_LLAMAS = {"<|start_header_id|>": LLAMA3, "<|header_start|>": LLAMA4}
_LLAMA_NAMES = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}


def is_tiktoken(data: bytes) -> bool:
    return bool(re.match(rb"[A-Za-z0-9+/]+=* 0\r?\n", data))


def read_tiktoken(data: bytes, added: Mapping[int, str]) -> tuple[Definition, Mapping[str, str]]:
    """`added` has the tokenizer config's tokens by id. Also returns the usual special tokens."""
    lines = [line.partition(b" ") for line in data.splitlines() if line]
    tokens = _spell(
        [(text, int(x) if x.isdigit() and len(x) < 10 else None) for text, _, x in lines]
    )
    known = [pre_tokenizer for token, pre_tokenizer in _LLAMAS.items() if token in added.values()]
    if not known:
        raise InvalidArgumentError(
            "is a tiktoken file, which needs the special tokens of Llama 3 or 4 under "
            "added_tokens_decoder in tokenizer_config.json"
        )
    types: list[int] = [TokenType.NORMAL] * len(tokens)
    add_tokens(tokens, types, added, TokenType.CONTROL)
    named = {name: token for name, token in _LLAMA_NAMES.items() if token in added.values()}
    return byte_level_definition(tokens, types, known[0]), named


def read_tekken(fields: Mapping[str, Any]) -> tuple[Definition, Mapping[str, str]]:
    """Also returns the usual special tokens. All special tokens come before the others."""
    try:
        file = HFConfig(fields)
        config, ranked = file.section("config"), _objects(file, "vocab")
        special = [x.get("token_str") for x in _objects(file, "special_tokens")]
        if not special and config.get("version") in ("v3", "v7"):
            special = list(_TEKKEN_SPECIAL_TOKENS)
        if not special or not all(x and isinstance(x, str) for x in special):
            check.refuse("special_tokens", "a list in which each has a token_str", special)
        if not isinstance(pattern := config.get("pattern"), str):
            check.refuse("pattern", "a regular expression", pattern)
        name = "default_num_special_tokens"
        num_special = check.integer(name, config.get(name), len(special), _MAX_SPECIAL_TOKENS)
        name = "default_vocab_size"
        size = check.integer(name, config.get(name), num_special, num_special + len(ranked))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"is not a Tekken vocabulary: {error}") from None
    special += [f"<SPECIAL_{id_}>" for id_ in range(len(special), num_special)]
    tokens = _spell([(x.get("token_bytes"), x.get("rank")) for x in ranked[: size - num_special]])
    types = [TokenType.CONTROL] * num_special + [TokenType.NORMAL] * len(tokens)
    pre_tokenizer = PreTokenizer(split_by(pattern), prefers_whole_words=True)
    named = {name: token for name, token in _TEKKEN_NAMES.items() if token in special}
    return byte_level_definition([*special, *tokens], types, pre_tokenizer), named


def _objects(file: HFConfig, name: str) -> list[Any]:
    entries = file.get(name, [])
    if not isinstance(entries, list) or not all(isinstance(x, dict) for x in entries):
        check.refuse(name, "a list of objects", entries)
    return entries


def _spell(ranked: Sequence[tuple[Any, Any]]) -> list[str]:
    """Byte-level spellings, from pairs of a token's bytes in base64 and its rank."""
    tokens = []
    for index, (text, rank) in enumerate(ranked):
        try:
            data = base64.b64decode(text, validate=True)
        except (TypeError, ValueError):
            data = b""
        if not data or rank != index:
            raise InvalidArgumentError(f"is damaged: entry {index} is not a token of that rank")
        tokens.append(data.decode("latin-1").translate(LETTER_OF_BYTE))
    if not set(tokens).issuperset(LETTER_OF_BYTE.values()):  # or some text would be dropped
        raise InvalidArgumentError("is incomplete: it lacks a token for some of the 256 bytes")
    return tokens
