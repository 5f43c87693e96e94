"""What an engine that speculates remembers of each sequence's latest step, on the device.

The host plans a step before it knows how many drafts the one before has accepted.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.layers.proposer import Proposer
from jaxllm.layers.state import SlotSpec


class Ledger(NamedTuple):
    """Each has a row for each slot. All tokens of a chunk with drafts are *tentative*."""

    counts: Any  # of the tentative tokens that were kept, and of those that were rejected
    tokens: Any  # the last token and its drafts, of which the last may be `NO_DRAFT`
    features: Any  # of the latest tokens, as far back as one that no step can reject; or None

    @staticmethod
    def spec(proposer: Proposer, dtype: DTypeLike) -> "Ledger":
        width, size = 1 + proposer.num_drafts, proposer.feature_size
        return Ledger(
            SlotSpec((2,), jnp.int32, is_scratch=True),
            SlotSpec((width,), jnp.int32, is_scratch=True),
            SlotSpec((width + 1, size), dtype, is_scratch=True) if size else None,
        )
