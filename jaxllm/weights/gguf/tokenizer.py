"""Rebuilds `tokenizer.json` and `tokenizer_config.json` from a GGUF file's vocabulary."""

from collections import Counter
from typing import Any

from jaxllm.weights.gguf.header import Header
from jaxllm.weights.gguf.pre_tokenizers import BYTE_LEVEL, PRE_TOKENIZERS

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_TOKEN_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# Converters keep one EOS id where a model may have several, so llama.cpp goes by spelling too.
_END_TOKENS = frozenset(
    ["<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"]
)
_SPACE = "\u2581"  # SentencePiece's spelling of a space


def named_token_ids(header: Header) -> dict[str, int]:
    """By their names in `tokenizer_config.json`."""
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


def tokenizer_definition(header: Header) -> dict[str, Any]:
    kind, tokens = header.get("tokenizer.ggml.model", str, "none"), _tokens(header)
    if kind not in ("gpt2", "llama") or not tokens:
        raise header.error(f"has no supported tokenizer: its tokenizer.ggml.model is {kind!r}")
    types = _per_token(header, "token_type", int, _NORMAL)
    # Converters pad the vocabulary to the size of the embedding. Those ids have no text.
    num_used = max((id_ + 1 for id_, type_ in enumerate(types) if type_ != _UNUSED), default=0)
    vocab = {token: id_ for id_, token in enumerate(tokens[:num_used])}
    if len(vocab) < num_used:
        [(repeated, _)] = Counter(tokens[:num_used]).most_common(1)
        raise header.error(f"has the token {repeated!r} twice")
    if kind == "gpt2":
        parts, adds_bos = _byte_level(header)
    else:
        parts, adds_bos = _sentencepiece(header, vocab, types), True
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": id_, "content": tokens[id_], "special": type_ != _USER_DEFINED, **flags}
        for id_, type_ in enumerate(types)
        if type_ in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    return parts | {
        "version": "1.0",
        "added_tokens": added,
        "post_processor": _post_processor(header, adds_bos),
        "model": {"type": "BPE", **parts["model"], "vocab": vocab},
    }


def _byte_level(header: Header) -> tuple[dict[str, Any], bool]:
    """Also says whether a text starts with BOS, where the file does not."""
    name = header.get("tokenizer.ggml.pre", str, "default")
    if name not in PRE_TOKENIZERS:
        raise header.error(f"has the pre-tokenizer {name!r}, which is not supported")
    known = PRE_TOKENIZERS[name]
    merges = [merge.split(" ") for merge in header.get_list("tokenizer.ggml.merges", str)]
    parts = {
        "normalizer": {"type": "NFC"} if known.composes_unicode else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": known.steps},
        "decoder": BYTE_LEVEL,
        "model": {"ignore_merges": known.prefers_whole_words, "merges": merges},
    }
    return parts, known.adds_bos


def _sentencepiece(header: Header, vocab: dict[str, int], types: list[int]) -> dict[str, Any]:
    """SentencePiece has no list of merges: it joins the neighbours that make the best piece."""
    if header.get("tokenizer.ggml.remove_extra_whitespaces", bool, False):
        raise header.error("has tokenizer.ggml.remove_extra_whitespaces, which is not supported")
    scores = _per_token(header, "scores", float, 0.0)
    pieces = {token: id_ for token, id_ in vocab.items() if types[id_] == _NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    # Runs of spaces share one score, and then the leftmost pair wins: the run grows from there.
    merges.sort(key=lambda pair: (-scores[pieces[pair[0] + pair[1]]], -len(pair[0])))
    normalizers: list[Any] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Any] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if header.get("tokenizer.ggml.add_space_prefix", bool, True):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = tokenizer_config(header).get("unk_token")
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"byte_fallback": True, "unk_token": unknown, "fuse_unk": True, "merges": merges},
    }


def _post_processor(header: Header, adds_bos: bool) -> dict[str, Any] | None:
    ids, tokens = named_token_ids(header), _tokens(header)
    wanted = {
        "bos_token": header.get("tokenizer.ggml.add_bos_token", bool, adds_bos),
        "eos_token": header.get("tokenizer.ggml.add_eos_token", bool, False),
    }
    added = {name: ids[name] for name, is_wanted in wanted.items() if is_wanted and name in ids}

    def surround(text: str) -> list[dict[str, Any]]:
        before, after = (
            [{"SpecialToken": {"id": name, "type_id": 0}}] * (name in added) for name in wanted
        )
        return [*before, {"Sequence": {"id": text, "type_id": 0}}, *after]

    template = {
        "type": "TemplateProcessing",
        "single": surround("A"),
        "pair": surround("A") + surround("B"),
        "special_tokens": {
            name: {"id": name, "ids": [id_], "tokens": [tokens[id_]]} for name, id_ in added.items()
        },
    }
    return template if added else None


def _tokens(header: Header) -> list[str]:
    return header.get_list("tokenizer.ggml.tokens", str, [])


def _per_token(header: Header, name: str, kind: type, default: Any) -> list[Any]:
    num_tokens = len(_tokens(header))
    values: list[Any] = header.get_list(f"tokenizer.ggml.{name}", kind, [default] * num_tokens)
    if len(values) != num_tokens:
        raise header.error(f"has {num_tokens} tokens, but {len(values)} of tokenizer.ggml.{name}")
    return values
