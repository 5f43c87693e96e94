"""Small vocabularies, trained on text that tokenizers find awkward."""

import base64
import io
import json
import random
from functools import cache

import sentencepiece
import tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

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


@cache
def ranks():
    """Trained on unsplit text, so that a wrong split would give other tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = to_bytes = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=to_bytes.alphabet())
    tokenizer.train_from_iterator(awkward_texts(0), trainer)
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    return {bytes(map(byte_of.get, tokenizer.id_to_token(id_))): id_ for id_ in range(900)}


def tiktoken_file():
    return b"".join(b"%s %d\n" % (base64.b64encode(text), rank) for text, rank in ranks().items())


def tekken_file(special_tokens=None, **changes):
    """As in the real ones, the vocabulary goes on beyond what the model uses."""
    config = {"pattern": PATTERNS["tekken"], "version": "v7"}
    config |= {"default_vocab_size": 830, "default_num_special_tokens": 30}
    vocab = [{"rank": n, "token_bytes": base64.b64encode(x).decode()} for x, n in ranks().items()]
    fields = {"config": config | changes, "vocab": vocab, "special_tokens": special_tokens}
    return json.dumps(fields).encode()
