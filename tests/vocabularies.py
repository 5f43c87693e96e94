"""Small vocabularies, trained on text that tokenizers find awkward."""

import io
import random
from functools import cache

import sentencepiece

_BITS = [
    *(" ", " ", "  ", "    ", "\n", "\r\n", "\t", "\u00a0", "/", ".", "====", "#", "'s", "'LL"),
    *("the", "The", "camelCase", "HTTPServer", "aaa", "1234", "7", "٣", "²", "é", "e\u0301"),
    *("Жук", "日本語", "नमस्ते", "🦙"),
]
# As the models' own `tokenizer.json` files spell them.
PATTERNS = {
    "tekken": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "llama-bpe": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "qwen2": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}


def awkward_texts(seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(_BITS, k=rng.randint(0, 12))) for _ in range(300)]


@cache
def train_sentencepiece(**changes):
    """With Llama 2's settings. Returns the file's bytes."""
    settings = {
        "model_type": "bpe",
        "vocab_size": 500,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for text in awkward_texts(0) if "🦙" not in text),
        model_writer=(model := io.BytesIO()),
        minloglevel=2,
        **settings | changes,
    )
    return model.getvalue()
