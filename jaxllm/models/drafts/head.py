"""What trained draft heads have in common. They read the target's activations."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.batch import Batch
from jaxllm.layers.proposer import Cursor, Proposer, Step
from jaxllm.layers.state import StateTree
from jaxllm.models.decoder import CausalLM

Scores = tuple[Array, Array | None]  # logits, and their token ids, as `Cursor.choose` takes them


class Head(Proposer):
    """Attribute paths are the names that `plain_name` gives."""

    def plain_name(self, stored_name: str) -> str | None:
        """A stored tensor's path below the prefix, or None if the tensor is to be skipped."""
        name = stored_name.removeprefix(f"{self.prefix}.")
        return None if name.endswith(".rotary_emb.inv_freq") else name


class ChainedHead(Head):
    """Reads a token with the features of the one before, and guesses the next token and features.

    The keys and values of such a pair stand at the position of its features.
    """

    def store(self, target: CausalLM, features: Array, state: StateTree, batch: Batch) -> StateTree:
        """Writes the pairs' keys and values, and computes no more than those need."""
        raise NotImplementedError

    def advance(
        self, target: CausalLM, features: Array, state: StateTree, batch: Batch
    ) -> tuple[Scores, Array, StateTree]:
        """One pass. The array is the next pass's features."""
        raise NotImplementedError

    def follow(self, target: CausalLM, state: StateTree, step: Step) -> StateTree:
        batch = replace(step.shifted, token_ids=step.batch.token_ids)
        return self.store(target, step.previous_features, state, batch)

    def propose(
        self, target: CausalLM, state: StateTree, cursor: Cursor
    ) -> tuple[Array, StateTree]:
        tokens, features = [cursor.token_ids], cursor.features
        for index in range(self.num_drafts):
            batch = replace(cursor.batch(tokens[-1], index - 1), taps={})
            (logits, ids), features, state = self.advance(target, features, state, batch)
            tokens.append(cursor.choose(logits, index, ids))
        return jnp.stack(tokens[1:], axis=1), state


def require_equal(name: str, own: object, target_name: str, of_target: object) -> None:
    if own != of_target:
        raise InvalidArgumentError(
            f"{name} is {own}, but the target's {target_name} is {of_target}"
        )
