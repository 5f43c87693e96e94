"""One step's ragged batch, as layers see it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
from jax import Array

from pallas_kernels.backend import Backend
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
    positions: Array  # [token]
    token_slots: Array  # [token]
    query_starts: Array  # [sequence + 1]
    kv_lens: Array  # [sequence]: its length after this step
    slots: Array  # [sequence]
    page_tables: dict[Window, PageTable]
    decode: bool = field(metadata=_STATIC)  # every sequence has one token
    backend: Backend = field(metadata=_STATIC)
    num_shards: int = field(default=1, metadata=_STATIC)  # devices, each with a part of the model
    routes: list[Array] = field(default_factory=list)  # expert layers add their `[token, choice]`
