"""Turns tokens into text as they arrive, at a cost that does not grow with the output."""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import takewhile
from operator import eq

from jaxllm.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_MAX_CHARACTER_TOKENS = 4  # a UTF-8 character, at one byte a token
_MAX_PENDING_TOKENS = 16
_BLOCK_TOKENS = 4096  # decoding holds the GIL, for about a millisecond at this size


class Detokenizer:
    """Decodes new tokens behind a few earlier ones, which decide leading spaces.

    A trailing U+FFFD is held back, since it may be a character whose other bytes are to come.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self.tokenizer, self._skip_special = tokenizer, skip_special
        self._pending: list[int] = []
        self._num_released = 0  # characters of the pending tokens' text
        self._set_context([id_ for id_ in prompt[-_MAX_CHARACTER_TOKENS:] if self._shows(id_)])
        if _REPLACEMENT in self._context_text:  # it was cut inside a character
            self._set_context(tokenizer.plain_context[0])

    def fork(self) -> "Detokenizer":
        """An independent copy, for another sample of the same prompt."""
        other = copy(self)
        other._pending = self._pending.copy()
        return other

    def push(self, token_id: int) -> str:
        if not self._shows(token_id):
            return ""
        self._pending.append(token_id)
        text = self._decode(self._pending)
        if not text.endswith(_REPLACEMENT):
            return self._release(len(self._pending), text)
        if len(self._pending) > _MAX_PENDING_TOKENS:
            return self._forget_early_tokens(text)
        released = self._release_invalid_bytes(text)
        complete = self._decode(self._pending).rstrip(_REPLACEMENT)
        released += complete[self._num_released :]
        self._num_released = max(self._num_released, len(complete))
        return released

    def push_many(self, token_ids: Sequence[int]) -> str:
        pending = self._pending
        pending += filter(self._shows, token_ids)
        for count in range(len(pending), max(0, len(pending) - _MAX_CHARACTER_TOKENS), -1):
            if not (text := self._decode(pending[:count])).endswith(_REPLACEMENT):
                return self._release(count, text)
        is_long = len(pending) > _MAX_PENDING_TOKENS
        return self._forget_early_tokens(self._decode(pending)) if is_long else ""

    def flush(self) -> str:
        pending = self._pending
        return self._release(len(pending), self._decode(pending)) if pending else ""

    def _release_invalid_bytes(self, text: str) -> str:
        """Lets go of tokens so far back that no later byte can complete them."""
        for count in range(len(self._pending) - _MAX_CHARACTER_TOKENS, 0, -1):
            head = self._decode(self._pending[:count])
            if head + self.tokenizer.decode(self._pending[count:]) == text:
                return self._release(count, head)
        return ""

    def _forget_early_tokens(self, text: str) -> str:
        """For a run of tokens that all end inside a character, and so can be cut nowhere."""
        del self._pending[:-_MAX_CHARACTER_TOKENS]
        self._set_context([])
        rest = self._decode(self._pending)
        num_common = sum(takewhile(bool, map(eq, reversed(text), reversed(rest))))
        end = max(self._num_released, len(text) - num_common)
        released = text[self._num_released : end]
        self._num_released = len(rest) - max(0, len(text) - end)
        return released

    def _release(self, count: int, text: str) -> str:
        released = text[self._num_released :]
        self._num_released = max(0, self._num_released - len(text))
        if count:
            self._set_context(self._pending[:count])
            del self._pending[:count]
        return released

    def _decode(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode_after(self._context, self._context_text, token_ids)

    def _set_context(self, token_ids: list[int]) -> None:
        self._context, self._context_text = token_ids, self.tokenizer.decode(token_ids)

    def _shows(self, token_id: int) -> bool:
        if self._skip_special and token_id in self.tokenizer.special_ids:
            return False
        return self.tokenizer.has_token(token_id)


def decode_in_parts(tokenizer: Tokenizer, token_ids: Sequence[int]) -> Iterator[str]:
    """`Tokenizer.decode` for any number of tokens, without holding up other threads."""
    if len(token_ids) <= _BLOCK_TOKENS:
        yield tokenizer.decode(token_ids)
        return
    detokenizer = Detokenizer(tokenizer, [], skip_special=False)
    for start in range(0, len(token_ids), _BLOCK_TOKENS):
        yield detokenizer.push_many(token_ids[start : start + _BLOCK_TOKENS])
    yield detokenizer.flush()
