"""A request's `allowed_token_ids` and `bad_words`, in the forms that make a mask quickly."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain

import numpy as np

from jaxllm.errors import InvalidArgumentError
from jaxllm.sampling_params import SamplingParams
from jaxllm.text.spelling import spell
from jaxllm.text.tokenizer import Tokenizer


class TokenRules:
    """Made on the caller's thread, once for all prompts and samples."""

    def __init__(
        self,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        eos_ids: Collection[int],
        suppressed_ids: frozenset[int],
    ) -> None:
        is_allowed = np.full(vocab_size, params.allowed_token_ids is None)
        is_allowed[params.allowed_token_ids or []] = True
        # A trie of the tokens before a bad word's last, from the latest backwards. 0 is its root.
        self._children: dict[tuple[int, int], int] = {}
        last_ids: dict[int, list[int]] = {}
        for *before, last in _spellings(params.bad_words or (), tokenizer, vocab_size):
            node = 0
            for token_id in reversed(before):
                node = self._children.setdefault((node, token_id), 1 + len(self._children))
            last_ids.setdefault(node, []).append(last)
        is_allowed[last_ids.pop(0, [])] = False
        self._last_ids = {node: np.array(ids, np.int32) for node, ids in last_ids.items()}

        self.names = [x for x in ("allowed_token_ids", "bad_words") if getattr(params, x)]
        names = self.names.copy()
        if suppressed := list(suppressed_ids.difference(params.logit_bias or ())):
            is_allowed[suppressed] = False
            names.append("the model's suppress_tokens")
        self.mask = self.early_mask = _pack(is_allowed, names)  # the latter is for `min_tokens`
        if params.min_tokens and not params.structured_outputs:  # a grammar overrules it
            is_allowed[[*eos_ids, *(params.stop_token_ids or ())]] = False
            self.early_mask = _pack(is_allowed, [*names, "min_tokens"])

    @property
    def depends_on_output(self) -> bool:
        return bool(self._children)

    def ban_word_endings(self, mask: np.ndarray, *outputs: Sequence[int]) -> None:
        """`outputs` are the sample's tokens so far, in parts."""
        node: int | None = 0
        for token_id in chain(*map(reversed, reversed(outputs))):
            if (node := self._children.get((node or 0, token_id))) is None:
                return
            if (last_ids := self._last_ids.get(node)) is not None:
                ban(mask, last_ids)


def ban(mask: np.ndarray, token_ids: np.ndarray) -> None:
    """A mask is int32, with one bit for each token."""
    np.bitwise_and.at(mask, token_ids >> 5, ~(np.int32(1) << (token_ids & 31)))


def allows(mask: np.ndarray, token_id: int) -> bool:
    return token_id >= 0 and bool(mask[token_id >> 5] >> (token_id & 31) & 1)


def describe_dead_end(names: Sequence[str]) -> str:
    return f"no token is left to sample under {' and '.join(names)}"


def _pack(is_allowed: np.ndarray, names: list[str]) -> np.ndarray:
    if not is_allowed.any():
        raise InvalidArgumentError(describe_dead_end(names))
    padded = np.pad(is_allowed, (0, -len(is_allowed) % 32))
    return np.packbits(padded, bitorder="little").view("<i4")


def _spellings(
    words: Iterable[str], tokenizer: Tokenizer | None, vocab_size: int
) -> set[tuple[int, ...]]:
    """The tokens of each word, both at the start of a line and after a space."""
    spellings = set()
    for word in dict.fromkeys(word.lstrip() or word for word in words):
        assert tokenizer is not None
        if not (bare := spell(tokenizer, word)):
            raise InvalidArgumentError(f"the tokenizer has no tokens for {word!r} in bad_words")
        spellings |= {tuple(bare), tuple(spell(tokenizer, " " + word))}
    return {x for x in spellings if x and max(x) < vocab_size}  # the model can write no others
