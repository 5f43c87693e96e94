"""Drafts what followed the sequence's last few tokens where they stood before. It has no weights.

The search runs on the device, since the host lacks the tokens of the step in flight.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxllm.layers.proposer import NO_DRAFT, Cursor, Proposer, Step
from jaxllm.layers.state import SlotSpec

MAX_HISTORY = 2**15  # tokens
MAX_LOOKUP = 32


class NGram(Proposer):
    """Its state is a ring of token ids, in which position p is at `p % history`."""

    def __init__(self, num_drafts: int, min_lookup: int, max_lookup: int, max_length: int) -> None:
        super().__init__(num_drafts)
        self.min_lookup, self.max_lookup = min_lookup, max_lookup
        self.history = min(max_length + num_drafts, MAX_HISTORY)

    def state_spec(self) -> SlotSpec:
        return SlotSpec((self.history,), jnp.int32, is_scratch=True)

    def state_after(self, token_ids: list[int]) -> np.ndarray:
        ring, first = np.zeros(self.history, np.int32), max(0, len(token_ids) - self.history)
        ring[np.arange(first, len(token_ids)) % self.history] = token_ids[first:]
        return ring

    def follow(self, target: Any, state: Array, step: Step) -> Array:
        batch = step.batch
        return state.at[batch.token_slots, batch.positions % self.history].set(batch.token_ids)

    def propose(self, target: Any, state: Array, cursor: Cursor) -> tuple[Array, Array]:
        """The longest match wins, and then the latest."""
        last, size = cursor.last_tokens.positions[:, None], self.history
        index = jnp.arange(size)
        ring = state[cursor.last_tokens.slots]
        ring = jnp.where(index == last % size, cursor.token_ids[:, None], ring)
        distance = (last - index) % size
        # Rejected drafts have written over the ring's oldest entries.
        reach = jnp.minimum(last, size - 1 - self.num_drafts)
        matches, length = distance > 0, jnp.zeros_like(ring)
        for lag in range(self.max_lookup):
            wanted = jnp.take_along_axis(ring, (last - lag) % size, axis=1)
            matches &= (jnp.roll(ring, lag, axis=1) == wanted) & (distance + lag <= reach)
            length += matches
        best = (length * size + size - 1 - distance).max(axis=1, keepdims=True)
        period = jnp.maximum(size - 1 - best % size, 1)
        # A match that runs into the end repeats.
        sources = last - period + 1 + jnp.arange(self.num_drafts) % period
        drafts = jnp.take_along_axis(ring, sources % size, axis=1)
        return jnp.where(best // size >= self.min_lookup, drafts, NO_DRAFT), state
