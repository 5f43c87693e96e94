"""A byte-level and a SentencePiece tokenizer: ours, and their oracles."""

import json

import tokenizers

from jaxllm.text.tokenizer import Tokenizer
from tests.support.scripted import TOKENIZER


def _sentencepiece_tokenizer():
    """Decodes as Llama 2's and Mistral's do."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "▁the", "▁cat", "s", "a"]
    model = tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True)
    tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


SENTENCEPIECE = _sentencepiece_tokenizer()
BYTE_LEVEL, BYTE_FALLBACK = (
    Tokenizer(json.loads(t.to_str()), {}) for t in (TOKENIZER, SENTENCEPIECE)
)
