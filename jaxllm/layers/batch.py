"""One step's ragged batch, as layers see it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
from jax import Array

from jaxllm.layers.sequences import Sequences
from pallas_kernels.backend import Backend
from pallas_kernels.ragged import Ragged, Rollback
from pallas_kernels.window import Window

_STATIC = {"static": True}


class PageTable(NamedTuple):
    by_sequence: Array  # [sequence, max_pages]
    by_token: Array  # [token]: the page that takes the token's key and value


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """All tokens on one axis; sequence s owns `query_starts[s]:query_starts[s + 1]`.

    Padding comes last on both axes. It names page 0 and slot 0, which no sequence owns, and
    its activations may be anything, NaN included. So may a slot when its sequence starts.
    """

    token_ids: Array  # [token]
    positions: Array  # [token]: its place in its sequence, and so in the cache
    rope_positions: Array  # what position encodings take: [token], or [token, 3] for M-RoPE
    token_slots: Array  # [token]
    query_starts: Array  # [sequence + 1]
    kv_lens: Array  # [sequence]: its length after this step
    slots: Array  # [sequence]
    page_tables: dict[Window, PageTable]
    tokens_per_sequence: int | None = field(metadata=_STATIC)  # at most; None in a mixed step
    backend: Backend = field(metadata=_STATIC)
    num_shards: int = field(default=1, metadata=_STATIC)  # devices, each with a part of the model
    taps: dict[str, list[Array]] = field(default_factory=dict)  # what layers are asked to report
    rollback: Rollback | None = None  # in an engine that speculates
    adapter_ids: Array | None = None  # [token], in an engine with adapters; 0 is none
    # [token]: one past the last position of its bidirectional span, or 0 if it is in none.
    visible_end: Array | None = None
    routed_experts: Array | None = None  # [token, choice]: what a trainer replays in this layer

    @property
    def ragged(self) -> Ragged:
        return Ragged(self.query_starts, self.kv_lens, self.tokens_per_sequence)

    def report(self, name: str, values: Array) -> None:
        """`values` is `[token, ...]`, as the layer's `tap_specs` declares. Unasked, it is free."""
        if name in self.taps:
            self.taps[name].append(values)


AnyBatch = Batch | Sequences  # the engine's, or a trainer's
