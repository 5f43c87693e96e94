"""Drafts with a smaller language model of any family, which has the target's tokenizer."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxllm.layers.batch import Batch
from jaxllm.layers.proposer import Cursor, Proposer, Step
from jaxllm.layers.state import SlotSpec, StateTree
from jaxllm.models.decoder import CausalLM


class SmallModel(Proposer):
    always_follows = False

    def __init__(self, num_drafts: int, lm: CausalLM) -> None:
        super().__init__(num_drafts)
        self.lm = lm

    def state_spec(self) -> StateTree:
        return self.lm.state_specs()

    def follow(self, target: Any, state: StateTree, step: Step) -> StateTree:
        return self._run(state, step.batch)[1]

    def propose(self, target: Any, state: StateTree, cursor: Cursor) -> tuple[Array, StateTree]:
        """Recurrent state cannot be rewound, so the drafts run on a copy of their slots."""
        specs, slots = self.state_spec(), cursor.last_tokens.slots
        copied = jnp.pad(slots, (1, 0))  # slot 0 stays that of padding
        own = jax.tree.map(lambda x, y: y[copied] if isinstance(x, SlotSpec) else y, specs, state)
        slots = jnp.where(slots > 0, 1 + jnp.arange(len(slots)), 0)
        drafts, rollback = [cursor.token_ids], cursor.last_tokens.rollback
        for index in range(self.num_drafts):
            batch = cursor.batch(drafts[-1], index)
            batch = replace(batch, slots=slots, token_slots=slots, rollback=rollback)
            hidden, own = self._run(own, batch)
            drafts.append(cursor.choose(self._logits(hidden, target.vocab_size), index))
            rollback = rollback and rollback.settled()
        kept = jax.tree.map(lambda x, y, z: y if isinstance(x, SlotSpec) else z, specs, state, own)
        return jnp.stack(drafts[1:], axis=1), kept

    def _run(self, state: StateTree, batch: Batch) -> tuple[Array, StateTree]:
        # Models that share a tokenizer may pad their vocabularies differently.
        embedded = self.lm.model.embed(jnp.minimum(batch.token_ids, self.lm.vocab_size - 1))
        return self.lm.model.run_layers(embedded, state, replace(batch, taps={}))

    def _logits(self, hidden: Array, vocab_size: int) -> Array:
        logits = self.lm.logits(hidden)[:, :vocab_size]
        padding = (0, 0), (0, vocab_size - logits.shape[1])
        return jnp.pad(logits, padding, constant_values=-jnp.inf)
