"""Proposers that know the text to come, and are always right, always wrong, or random."""

import random
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

from jaxllm.layers.proposer import NO_DRAFT
from tests.support.engine import scripted_drafts, stats_of, wait_until_idle
from tests.support.families import VOCAB_SIZE

NUM_DRAFTS = 3
PROPOSERS = ("right", "wrong", "random")
# The schedule overrules the governor.
ALWAYS = {
    "method": "ngram",
    "num_speculative_tokens": NUM_DRAFTS,
    "num_speculative_tokens_per_batch_size": [[1, 64, NUM_DRAFTS]],
}


def spoil(right, proposer, rng):
    drafts = [*right, *[0] * NUM_DRAFTS][:NUM_DRAFTS]
    chance = {"right": 0, "wrong": 1, "random": 0.3}[proposer]
    drafts = [(x + 1) % VOCAB_SIZE if rng.random() < chance else x for x in drafts]
    count = rng.randrange(NUM_DRAFTS) if proposer == "random" and rng.random() < 0.2 else None
    return [*drafts[:count], *[NO_DRAFT] * NUM_DRAFTS][:NUM_DRAFTS]


@contextmanager
def counted_drafts(llm):
    """Yields an object that later has the numbers of `drafted` and `accepted` tokens."""
    stats, counts = stats_of(llm), SimpleNamespace()
    drafted, accepted = stats.num_draft_tokens, Counter(stats.accepted_by_position)
    yield counts
    wait_until_idle(llm)
    counts.drafted = stats.num_draft_tokens - drafted
    counts.accepted = (stats.accepted_by_position - accepted).total()


@contextmanager
def proposing(llm, proposer, outputs):
    """For the requests that gave `outputs`, whose prompts must differ."""
    rng = random.Random(0)
    texts = {(*x.prompt_token_ids, y.index): y.token_ids for x in outputs for y in x.outputs}

    def script(prompt, index, output_ids, num_unread):
        return spoil(texts[(*prompt, index)][len(output_ids) + num_unread :], proposer, rng)

    with scripted_drafts(llm, script), counted_drafts(llm) as counts:
        yield counts
    assert counts.drafted
    assert bool(counts.accepted) == (proposer != "wrong")
