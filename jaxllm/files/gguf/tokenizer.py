"""Rebuilds `tokenizer.json` and `tokenizer_config.json` from a GGUF file's vocabulary."""

from typing import Any

from jaxllm.errors import CheckpointError, InvalidArgumentError
from jaxllm.files.gguf.header import Header
from jaxllm.text.vocabulary.definition import (
    Definition,
    TokenType,
    byte_level_definition,
    sentencepiece_definition,
    with_bos_and_eos,
)
from jaxllm.text.vocabulary.pre_tokenizers import PRE_TOKENIZERS

_TOKEN_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# Converters keep one EOS id where a model may have several, so llama.cpp goes by spelling too.
_END_TOKENS = frozenset(
    ["<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"]
)


def named_token_ids(header: Header) -> dict[str, int]:
    """The ids of the special tokens, by their names in `tokenizer_config.json`."""
    is_sentencepiece = header.get("tokenizer.ggml.model", str, None) == "llama"
    defaults = {"unk": 0, "bos": 1, "eos": 2} if is_sentencepiece else {}
    ids = {
        f"{name}_token": header.get(f"tokenizer.ggml.{key}_token_id", int, defaults.get(name, -1))
        for name, key in _TOKEN_KEYS.items()
    }
    return {name: id_ for name, id_ in ids.items() if 0 <= id_ < len(_tokens(header))}


def end_token_ids(header: Header) -> list[int]:
    ids = {id_ for id_, token in enumerate(_tokens(header)) if token in _END_TOKENS}
    ids |= {header.get(f"tokenizer.ggml.{key}_token_id", int, -1) for key in ("eos", "eot", "eom")}
    return sorted((ids | {named_token_ids(header).get("eos_token", -1)}) - {-1})


def tokenizer_config(header: Header) -> dict[str, Any]:
    tokens = _tokens(header)
    fields: dict[str, Any] = {name: tokens[id_] for name, id_ in named_token_ids(header).items()}
    # With a family's own class, transformers would rebuild parts of the definition.
    fields["tokenizer_class"] = "PreTrainedTokenizerFast"
    key = "tokenizer.chat_template"
    default = header.get(key, str, None)
    if others := header.get_list(f"{key}s", str, []):
        named = {name: header.get(f"{key}.{name}", str) for name in others} | {"default": default}
        fields["chat_template"] = [{"name": n, "template": t} for n, t in named.items() if t]
    elif default:
        fields["chat_template"] = default
    return fields


def tokenizer_definition(header: Header) -> Definition:
    kind, tokens = header.get("tokenizer.ggml.model", str, "none"), _tokens(header)
    if kind not in ("gpt2", "llama") or not tokens:
        raise header.error(f"has no supported tokenizer: its tokenizer.ggml.model is {kind!r}")
    types = _per_token(header, "token_type", int, TokenType.NORMAL.value)
    # Converters pad the vocabulary to the size of the embedding. Those ids have no text.
    size = max((id_ + 1 for id_, type_ in enumerate(types) if type_ != TokenType.UNUSED), default=0)
    named = {name: tokens[id_] for name, id_ in named_token_ids(header).items()}
    try:
        build = _byte_level if kind == "gpt2" else _sentencepiece
        definition, adds_bos = build(header, tokens[:size], types[:size])
        adds_bos = header.get("tokenizer.ggml.add_bos_token", bool, adds_bos)
        adds_eos = header.get("tokenizer.ggml.add_eos_token", bool, False)
        bos, eos = named.get("bos_token"), named.get("eos_token")
        return with_bos_and_eos(definition, bos if adds_bos else None, eos if adds_eos else None)
    except CheckpointError:
        raise
    except InvalidArgumentError as error:
        raise header.error(str(error)) from None


def _byte_level(header: Header, tokens: list[str], types: list[int]) -> tuple[Definition, bool]:
    """Also says whether a text starts with BOS, where the file does not."""
    name = header.get("tokenizer.ggml.pre", str, "default")
    if not (known := PRE_TOKENIZERS.get(name)):
        raise header.error(f"has the pre-tokenizer {name!r}, which is not supported")
    merges = [merge.split(" ") for merge in header.get_list("tokenizer.ggml.merges", str)]
    return byte_level_definition(tokens, types, known, merges), known.adds_bos


def _sentencepiece(header: Header, tokens: list[str], types: list[int]) -> tuple[Definition, bool]:
    if header.get("tokenizer.ggml.remove_extra_whitespaces", bool, False):
        raise header.error("has tokenizer.ggml.remove_extra_whitespaces, which is not supported")
    scores = _per_token(header, "scores", float, 0.0)
    space = "always" if header.get("tokenizer.ggml.add_space_prefix", bool, True) else "never"
    return sentencepiece_definition(tokens, types, scores, space), True


def _tokens(header: Header) -> list[str]:
    return header.get_list("tokenizer.ggml.tokens", str, [])


def _per_token(header: Header, name: str, kind: type, default: Any) -> list[Any]:
    num_tokens = len(_tokens(header))
    values: list[Any] = header.get_list(f"tokenizer.ggml.{name}", kind, [default] * num_tokens)
    if len(values) != num_tokens:
        raise header.error(f"has {num_tokens} tokens, but {len(values)} of tokenizer.ggml.{name}")
    return values
