"""What paged attention takes."""

from dataclasses import dataclass, field

import jax

from pallas_kernels.paged_attention.fp8 import KVScales
from pallas_kernels.ragged import Ragged
from pallas_kernels.window import NO_WINDOW, Window


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionInputs:
    """A sequence's queries are its last positions, whose keys and values are already in the pages.

    What no query may see can hold anything, NaN included, and its table entries are not followed.
    """

    q: jax.Array  # [token, head, dim]
    pages: jax.Array  # [page, kv_head, 2, page_size, stored_dim]: keys, then values
    page_table: jax.Array  # [sequence, max_pages]
    ragged: Ragged
    scale: float = field(metadata={"static": True})  # of the scores
    window: Window = field(default=NO_WINDOW, metadata={"static": True})
    sinks: jax.Array | None = None  # [head]: `exp(sink)`, unscaled, joins the softmax's denominator
    kv_scales: KVScales | None = None  # those that FP8 pages were written with
    # [token]: a query also sees later keys, before this position and within its sequence. It is
    # the same for a span of tokens that see each other, and 0 outside spans. A window still holds.
    visible_end: jax.Array | None = None
