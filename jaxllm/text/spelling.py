"""The tokens with which a model would write some text in the middle of its output."""

from jaxllm.text.tokenizer import Tokenizer

_MAX_LEADING_TOKENS = 3  # a space that the tokenizer adds, and a line break of ours


def spell(tokenizer: Tokenizer, text: str) -> list[int]:
    """Unlike `encode`, it gives no leading space that the text lacks, as SentencePiece would."""
    plain = tokenizer.encode(text, add_special_tokens=False)
    if _reads_as(tokenizer, plain, text):
        return plain
    on_new_line = tokenizer.encode("\n" + text, add_special_tokens=False)
    for token_ids in (plain, on_new_line):
        for start in range(1, _MAX_LEADING_TOKENS + 1):
            if _reads_as(tokenizer, token_ids[start:], text):
                return token_ids[start:]
    return plain  # the tokenizer normalizes it


def _reads_as(tokenizer: Tokenizer, token_ids: list[int], text: str) -> bool:
    return tokenizer.decode_after(*tokenizer.plain_context, token_ids) == text
