"""A vocabulary, whatever file it came from, as the fields of `tokenizer.json`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

from jaxllm.errors import InvalidArgumentError
from jaxllm.text.vocabulary.pre_tokenizers import BYTE_LEVEL, PreTokenizer

Definition = dict[str, Any]

_SPACE = "\u2581"  # SentencePiece's spelling of a space


class TokenType(IntEnum):
    """As SentencePiece numbers them, and GGUF after it."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


def add_tokens(tokens: list[str], types: list[int], added: Mapping[int, str], type_: int) -> None:
    """Adds those of `tokenizer_config.json`. Each follows the last or renames a spare one."""
    for id_, token in sorted(added.items()):
        if id_ > len(tokens):
            raise InvalidArgumentError(
                f"and the added tokens give {len(tokens)} ids, but the next, {token!r}, has the id "
                f"{id_}; one of the files is incomplete"
            )
        if tokens[id_ : id_ + 1] != [token]:
            tokens[id_ : id_ + 1], types[id_ : id_ + 1] = [token], [type_]


def byte_level_definition(
    tokens: Sequence[str],
    types: Sequence[int],
    pre_tokenizer: PreTokenizer,
    merges: Sequence[Sequence[str]] | None = None,
) -> Definition:
    """Without `merges`, the neighbours that make the lowest id are joined first, as by tiktoken."""
    vocab = _ids_of(tokens)
    if merges is None:
        merges = _merges(vocab, types, scores=range(0, -len(tokens), -1))
    model = {"ignore_merges": pre_tokenizer.prefers_whole_words, "vocab": vocab, "merges": merges}
    return {
        "version": "1.0",
        "added_tokens": _added_tokens(tokens, types),
        "normalizer": {"type": "NFC"} if pre_tokenizer.composes_unicode else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizer.steps},
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", **model},
    }


def sentencepiece_definition(
    tokens: Sequence[str], types: Sequence[int], scores: Sequence[float], space_before: str
) -> Definition:
    """`space_before` is "always" for each text between added tokens, "first" or "never"."""
    vocab, added = _ids_of(tokens), _added_tokens(tokens, types)
    normalizers: list[Any] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Any] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    metaspace = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first"}
    if space_before == "always":
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
    else:
        for token in added:  # Gemma's runs of spaces are such tokens
            token["normalized"] = _SPACE in token["content"]
    if space_before != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    model = {"byte_fallback": True, "unk_token": unknown, "fuse_unk": True, "vocab": vocab}
    return {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": metaspace | {"split": False} if space_before == "first" else None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", **model, "merges": _merges(vocab, types, scores)},
    }


def with_bos_and_eos(definition: Definition, bos: str | None, eos: str | None) -> Definition:
    """Puts those tokens around every text, when special tokens are asked for."""
    vocab = definition["model"]["vocab"]
    if missing := {bos, eos} - {None} - vocab.keys():
        raise InvalidArgumentError(f"has no token {missing.pop()!r} to put around a text")

    def around(text: str) -> list[dict[str, Any]]:
        before, after = ([{"SpecialToken": {"id": x, "type_id": 0}}] * bool(x) for x in (bos, eos))
        return [*before, {"Sequence": {"id": text, "type_id": 0}}, *after]

    template = {
        "type": "TemplateProcessing",
        "single": around("A"),
        "pair": around("A") + around("B"),
        "special_tokens": {x: {"id": x, "ids": [vocab[x]], "tokens": [x]} for x in (bos, eos) if x},
    }
    return definition | {"post_processor": template if bos or eos else None}


def _ids_of(tokens: Sequence[str]) -> dict[str, int]:
    vocab = {token: id_ for id_, token in enumerate(tokens)}
    if len(vocab) < len(tokens):
        [(repeated, _)] = Counter(tokens).most_common(1)
        raise InvalidArgumentError(f"has the token {repeated!r} twice")
    return vocab


def _added_tokens(tokens: Sequence[str], types: Sequence[int]) -> list[dict[str, Any]]:
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return [
        {"id": id_, "content": tokens[id_], "special": type_ != TokenType.USER_DEFINED, **flags}
        for id_, type_ in enumerate(types)
        if type_ in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    ]


def _merges(
    vocab: Mapping[str, int], types: Sequence[int], scores: Sequence[float]
) -> list[tuple[str, str]]:
    """For tokenizers that have no list of merges, and join the neighbours with the best score."""
    pieces = {token: id_ for token, id_ in vocab.items() if types[id_] == TokenType.NORMAL}
    lengths = set(map(len, pieces))
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if cut in lengths and piece[:cut] in pieces and piece[cut:] in pieces
    ]
    # Runs of spaces share one score, and then the leftmost pair wins: the run grows from there.
    merges.sort(key=lambda pair: (-scores[pieces[pair[0] + pair[1]]], -len(pair[0])))
    return merges
