"""How byte-level tokenizers split text, which GGUF only names and a tiktoken file omits.

They follow each model's own `tokenizer.json`, which llama.cpp only approximates.
"""

from typing import Any, NamedTuple

BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}
# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
LETTER_OF_BYTE = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(0x100 + index) for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class PreTokenizer(NamedTuple):
    steps: list[dict[str, Any]]
    prefers_whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges
    adds_bos: bool = False
    composes_unicode: bool = False


def split_by(pattern: str) -> list[dict[str, Any]]:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return [split | {"invert": False}, BYTE_LEVEL]


def _split(*alternatives: str) -> list[dict[str, Any]]:
    return split_by("|".join([*alternatives, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]))


_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = (_CONTRACTION, _LEAD + r"\p{L}+")
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_GPT2_STEP = BYTE_LEVEL | {"use_regex": True}

LLAMA3 = PreTokenizer(
    _split(*_WORDS, r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*"), prefers_whole_words=True, adds_bos=True
)
LLAMA4 = PreTokenizer(
    _split(*(f"{x}{_CONTRACTION}?" for x in _CASED_WORDS), r"\p{N}{1,3}", _SYMBOLS + r"[\r\n/]*"),
    prefers_whole_words=True,
)
_TEKKEN = PreTokenizer(
    _split(*_CASED_WORDS, r"\p{N}", _SYMBOLS + r"[\r\n/]*"), prefers_whole_words=True, adds_bos=True
)
_QWEN2 = PreTokenizer(_split(*_WORDS, r"\p{N}", _SYMBOLS + r"[\r\n]*"), composes_unicode=True)
_SINGLE_DIGITS = PreTokenizer([{"type": "Digits", "individual_digits": True}, _GPT2_STEP])

# By `tokenizer.ggml.pre`.
PRE_TOKENIZERS = {
    "tekken": _TEKKEN,
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], LLAMA3),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _QWEN2),
    **dict.fromkeys(["smollm", "starcoder", "refact"], _SINGLE_DIGITS),
    "gpt-2": PreTokenizer([_GPT2_STEP]),
}
