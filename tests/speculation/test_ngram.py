"""The device's search for n-grams, against a search of a list."""

import random
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxllm.layers.proposer import NO_DRAFT, Cursor
from jaxllm.models.drafts import ngram

NUM_DRAFTS = 4


def search(tokens, shortest, longest):
    for size in range(longest, shortest - 1, -1):
        for end in reversed(range(size, len(tokens))):
            if tokens[end - size : end] == tokens[-size:]:
                return (tokens[end:] * NUM_DRAFTS)[:NUM_DRAFTS]
    return [NO_DRAFT] * NUM_DRAFTS


@pytest.mark.parametrize("lookup", [(1, 1), (2, 4), (5, 5)], ids=str)
def test_the_longest_and_then_the_latest_match_wins(lookup, monkeypatch):
    monkeypatch.setattr(ngram, "MAX_HISTORY", history := 40)
    rng, proposer = random.Random(0), ngram.NGram(NUM_DRAFTS, *lookup, max_length=1000)
    texts = [rng.choices(range(rng.choice([2, 3, 9])), k=rng.randint(1, 100)) for _ in range(300)]
    # The ring lacks the last token, and rejected drafts may lie from its place on.
    rings = [proposer.state_after(text[:-1] + rng.choices([0, 1], k=NUM_DRAFTS)) for text in texts]
    last = SimpleNamespace(
        token_ids=np.array([text[-1] for text in texts]),
        positions=np.array([len(text) - 1 for text in texts]),
        slots=np.arange(len(texts)),
    )
    cursor = Cursor(last, None, None, None, None)
    drafts, _ = jax.jit(lambda state: proposer.propose(None, state, cursor))(np.stack(rings))
    assert drafts.tolist() == [search(text[NUM_DRAFTS - history :], *lookup) for text in texts]
