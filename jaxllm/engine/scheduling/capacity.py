"""The fixed sizes of an engine, and the padded sizes of its steps."""

import bisect
from dataclasses import dataclass
from functools import cached_property

from pallas_kernels.window import Window

_MAX_VERIFIED_TOKENS = 512  # in larger steps, a draft costs as much as the token that it may save


@dataclass(frozen=True)
class MediaCapacity:
    num_blocks: int  # of encoder output
    has_rope_axes: bool = False  # M-RoPE
    has_whole_spans: bool = False  # whose tokens see each other both ways


@dataclass(frozen=True)
class Capacity:
    """Counts leave out page 0 and slot 0, which take the writes of padding."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int
    num_pages: dict[Window, int]
    is_recurrent: bool = False
    num_snapshots: int = 0  # slots after the sequences' own
    page_dtype: str | None = None  # if not the model's
    num_drafts: int = 0  # the most for one sequence in one step
    max_loras: int = 0  # slots for adapters
    media: MediaCapacity | None = None  # in an engine with towers

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def pages_held(self, window: Window, length: int) -> int:
        """The most that one sequence needs at once on its way to `length` tokens."""
        if not window:
            return self.pages_for(length)
        visible = self.pages_for(window.size + self.max_num_batched_tokens) + 1
        return min(self.pages_for(length), visible)

    @property
    def page_tables_shape(self) -> tuple[int, int, int]:
        """`[pool, slot, page]`."""
        return len(self.num_pages), 1 + self.max_num_seqs, self.pages_for(self.max_model_len)

    @cached_property
    def sequence_buckets(self) -> list[int]:
        return _buckets(1, 64, self.max_num_seqs)

    @cached_property
    def token_buckets(self) -> list[int]:
        return _buckets(16, 256, self.max_num_batched_tokens)

    @cached_property
    def draft_buckets(self) -> list[int]:
        """The sequence buckets whose steps may have drafts."""
        most = min(_MAX_VERIFIED_TOKENS, self.max_num_batched_tokens) // (1 + self.num_drafts)
        return [size for size in self.sequence_buckets if self.num_drafts and size <= most]

    @property
    def max_logit_rows(self) -> int:
        return max(self.max_num_seqs, max(self.draft_buckets, default=0) * (1 + self.num_drafts))


def pick_bucket(buckets: list[int], size: int) -> int:
    return buckets[bisect.bisect_left(buckets, size)]


def _buckets(first: int, halfway_from: int, last: int) -> list[int]:
    """Powers of two, and the points halfway between once padding costs real arithmetic."""
    sizes, size = [], first
    while size < last:
        sizes += [size, size * 3 // 2] if size >= halfway_from else [size]
        size *= 2
    return [size for size in sizes if size < last] + [last]
