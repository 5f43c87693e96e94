"""What the engine asks of anything that drafts tokens for speculative decoding.

A proposer *follows* each step of the target, to keep what it will need of those tokens. Before a
step that verifies, it *proposes* the tokens that may come next. Nothing that it does can change
the text, so its state may be wrong, and its drafts may be anything.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxllm.layers.batch import Batch, PageTable
from jaxllm.layers.state import StateTree

NO_DRAFT = -3  # in place of a token id
RESIDUALS_TAP = "residuals"  # `[token, hidden]` before each layer, and after the last


class Step(NamedTuple):
    """The tokens that the target has just computed. The next step may take back the last ones."""

    batch: Batch
    features: Any  # [token, feature_size], or None
    # Each token's batch entry as if it stood one position earlier, and the features of the token
    # before it. The first token that a sequence computes has none, and its page is 0.
    shifted: Batch
    previous_features: Any


class Chooser(Protocol):
    def __call__(self, logits: Array, index: int, ids: Array | None = None, /) -> Array:
        """The token ids of draft number `index`, from float32 `logits [sequence, column]`.

        The columns are the target's vocabulary, unless `ids` has the token id of each, as
        `[column]` or `[sequence, column]`.
        """


@dataclass(frozen=True)
class Cursor:
    """The ends of the sequences to draft for. The target has not computed their last tokens."""

    last_tokens: Batch  # a decode batch of those
    features: Any  # [sequence, feature_size], of the token before the last; or None
    limits: Array  # [sequence]: positions from here on have no pages
    target_state: list[StateTree]  # by layer, for reading; None but for the `donors`
    choose: Chooser

    @property
    def token_ids(self) -> Array:
        return self.last_tokens.token_ids

    def batch(self, token_ids: Array, offset: int) -> Batch:
        """`token_ids` is `[sequence]` or `[sequence, count]`. Each sequence's first stands `offset`
        after its last token, which may be -1."""
        last, size = self.last_tokens, self.last_tokens.backend.page_size
        count, is_live = token_ids.size // len(last.slots), last.kv_lens > 0
        positions = last.positions[:, None] + offset + jnp.arange(count)
        has_page = (positions < self.limits[:, None]) & is_live[:, None]
        positions = jnp.maximum(positions, 0)

        def table(own: PageTable) -> PageTable:
            pages = jnp.take_along_axis(own.by_sequence, positions // size, axis=1, mode="clip")
            return own._replace(by_token=jnp.where(has_page, pages, 0).ravel())

        ends = jnp.maximum(jnp.minimum(positions[:, -1] + 1, self.limits), count)
        return replace(
            last,
            token_ids=token_ids.ravel(),
            positions=positions.ravel(),
            rope_positions=positions.ravel(),
            token_slots=last.token_slots.repeat(count),
            query_starts=last.query_starts * count,
            kv_lens=jnp.where(is_live, ends, 0),
            page_tables={window: table(own) for window, own in last.page_tables.items()},
            tokens_per_sequence=count,
        )


class Proposer(nnx.Module):
    """Its parameters join the target's. `target` is always the `CausalLM` that holds it."""

    prefix = "draft"  # the target's attribute for it, and so the start of its tensors' names
    feature_size = 0  # of what it keeps of the target's activations for a token
    # False if following costs as much as a draft. It then sits out the steps that only decode
    # without drafts, and never drafts again for the sequences that were in one.
    always_follows = True
    is_parallel = False  # one pass gives all drafts
    uses_target_head = False
    donors: tuple[int, ...] = ()  # the target's layers that a draft may read, weights and state

    def __init__(self, num_drafts: int) -> None:
        self.num_drafts = num_drafts

    def state_spec(self) -> StateTree:
        return None

    def features(self, target: Any, residuals: list[Array]) -> Array | None:
        """`residuals` are those of `RESIDUALS_TAP`. The last has not passed the final norm."""
        return None

    def follow(self, target: Any, state: StateTree, step: Step) -> StateTree:
        return state

    def propose(self, target: Any, state: StateTree, cursor: Cursor) -> tuple[Array, StateTree]:
        """`[sequence, num_drafts]` token ids, of which the last may be `NO_DRAFT`.

        Pages from the last token's position on are scratch, since `follow` writes over them.
        """
        raise NotImplementedError
