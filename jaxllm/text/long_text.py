"""Tokenizes a long text a window at a time, since the library takes 200 bytes a character."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from jaxllm.text.tokenizer import Tokenizer

_WINDOW = 2**16  # characters
_MARGIN = 2**12  # so far from a window's edge, a token does not depend on the edge
_NUM_COMPARED = 4  # tokens on each side of a seam


class LazyTokens(Sequence[int]):
    """A text's token ids. The text is tokenized only as far as someone needs."""

    def __init__(self, tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> None:
        before, after = tokenizer.tokens_around(text[:256]) if add_special_tokens else ([], [])
        self._known, self._parts = array("i", before), chain(_parts(tokenizer, text), [after])

    def count_up_to(self, enough: int) -> int:
        """Tokenizes until it has at least `enough` tokens or the text ends, and counts them."""
        while len(self._known) < enough and (part := next(self._parts, None)) is not None:
            self._known.fromlist(part)
        return len(self._known)

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, index: Any) -> Any:
        return self._all[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._all)

    @cached_property
    def _all(self) -> Sequence[int]:
        for part in self._parts:
            self._known.fromlist(part)
        return self._known


def _parts(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """The text's own ids. Two windows are joined only where they agree, or else one grows."""
    window, num_given = _Window(tokenizer, text, 0, _WINDOW), 0
    while window.end < len(text):
        seam = window.end - _MARGIN
        restart = window.position(window.index_at(seam - _MARGIN))
        following = _Window(tokenizer, text, restart, _WINDOW)
        is_joined = window.around(seam) == following.around(seam) != []
        stop = max(num_given, window.index_at(seam) - _NUM_COMPARED)
        yield window.token_ids[num_given:stop]
        if is_joined:
            window, num_given = following, following.index_at(seam) - _NUM_COMPARED
        else:
            size = 2 * (window.end - window.start)
            window, num_given = _Window(tokenizer, text, window.start, size), stop
    yield window.token_ids[num_given:]


class _Window:
    def __init__(self, tokenizer: Tokenizer, text: str, start: int, size: int) -> None:
        self.start, self.end = start, start + size
        self._encoding = tokenizer.encode_with_offsets(text[start : self.end])
        self.token_ids: list[int] = self._encoding.ids

    def position(self, index: int) -> int:
        """Where that token starts in the whole text."""
        span = self._encoding.token_to_chars(index)
        return self.start + span[0] if span else self.end

    def index_at(self, position: int) -> int:
        return bisect_left(range(len(self.token_ids)), position, key=self.position)

    def around(self, position: int) -> list[tuple[int, int]]:
        """The ids and positions of the tokens there. Nothing if they are too few."""
        middle = self.index_at(position)
        if not _NUM_COMPARED <= middle <= len(self.token_ids) - _NUM_COMPARED:
            return []
        indices = range(middle - _NUM_COMPARED, middle + _NUM_COMPARED)
        return [(self.token_ids[index], self.position(index)) for index in indices]
