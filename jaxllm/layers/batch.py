"""One step's ragged batch, as layers see it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from pallas_kernels.backend import Backend

# NumPy while the host fills the batch in, traced JAX inside the step.
Array = Any


class PageTable(NamedTuple):
    by_sequence: Array  # [sequence, max_pages]
    by_token: Array  # [token]: the page that takes the token's key and value


@dataclass(frozen=True)
class Batch:
    """All tokens on one axis; sequence s owns `query_starts[s]:query_starts[s + 1]`.

    Padding comes last on both axes. It writes to page 0 and slot 0, which no sequence owns, and
    its activations may be anything, NaN included. So may a slot when its sequence starts.
    """

    token_ids: Array  # [token]
    positions: Array  # [token]
    token_slots: Array  # [token]
    query_starts: Array  # [sequence + 1]
    kv_lens: Array  # [sequence]: its length after this step
    slots: Array  # [sequence]
    page_tables: dict[int, PageTable]  # by window
    decode: bool  # every sequence has one token
    backend: Backend
