"""Turns tokens into text as they arrive, at a cost that does not grow with the output."""

from collections.abc import Sequence
from functools import cached_property

from jaxllm.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_MAX_CHARACTER_TOKENS = 4  # a UTF-8 character, at one byte a token


class Detokenizer:
    """Decodes new tokens behind a few earlier ones, which decide leading spaces.

    A trailing U+FFFD is held back, since it may be a character whose other bytes are to come.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._tokenizer, self._skip_special = tokenizer, skip_special
        self._pending: list[int] = []
        self._num_released = 0  # characters of the pending tokens' text
        self._set_context([id_ for id_ in prompt[-_MAX_CHARACTER_TOKENS:] if self._shows(id_)])
        if _REPLACEMENT in self._context_text:  # it was cut inside a character
            self._set_context(self._letter[0])

    def push(self, token_id: int) -> str:
        if not self._shows(token_id):
            return ""
        self._pending.append(token_id)
        text = self._decode(self._pending)
        if not text.endswith(_REPLACEMENT):
            return self._settle(len(self._pending), text)
        released = self._settle_invalid_bytes(text)
        complete = self._decode(self._pending).rstrip(_REPLACEMENT)
        released += complete[self._num_released :]
        self._num_released = max(self._num_released, len(complete))
        return released

    def flush(self) -> str:
        return self._settle(len(self._pending), self._decode(self._pending))

    def text_of(self, token_id: int) -> str:
        """As it reads within a text: alone, a SentencePiece token would lose its leading space."""
        letter, letter_text = self._letter
        text = self._tokenizer.decode([*letter, token_id])
        if text.startswith(letter_text):
            return text[len(letter_text) :]
        return self._tokenizer.decode([token_id])

    @cached_property
    def _letter(self) -> tuple[list[int], str]:
        """A context that is whole characters."""
        token_ids = self._tokenizer.encode("a", add_special_tokens=False)
        return token_ids, self._tokenizer.decode(token_ids)

    def _settle_invalid_bytes(self, text: str) -> str:
        """Lets go of tokens so far back that no later byte can complete them."""
        for count in range(len(self._pending) - _MAX_CHARACTER_TOKENS, 0, -1):
            head = self._decode(self._pending[:count])
            if head + self._tokenizer.decode(self._pending[count:]) == text:
                return self._settle(count, head)
        return ""

    def _settle(self, count: int, text: str) -> str:
        released = text[self._num_released :]
        self._num_released = max(0, self._num_released - len(text))
        if count:
            self._set_context(self._pending[:count])
            del self._pending[:count]
        return released

    def _decode(self, token_ids: list[int]) -> str:
        text = self._tokenizer.decode(self._context + token_ids)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # SentencePiece voids a whole run of byte tokens for one bad byte, context included.
        return self._tokenizer.decode(token_ids)

    def _set_context(self, token_ids: list[int]) -> None:
        self._context, self._context_text = token_ids, self._tokenizer.decode(token_ids)

    def _shows(self, token_id: int) -> bool:
        if self._skip_special and token_id in self._tokenizer.special_ids:
            return False
        return self._tokenizer.has_token(token_id)
