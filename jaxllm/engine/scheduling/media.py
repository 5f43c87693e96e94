"""Where a prompt's images and audio lie, and which encoder outputs the device holds."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from jaxllm.engine.scheduling.pool import Pool
from jaxllm.media.processor import Crop, Modality

BLOCK_ROWS = 16


class PlacedCrop(NamedTuple):
    start: int  # the position of the token that takes its first row
    end: int  # and one past that of its last
    positions: np.ndarray  # of each of its rows
    key: bytes  # a digest of its content
    cost: float  # of encoding it, in the language model's tokens
    modality: Modality
    crop: Crop


@dataclass(frozen=True, eq=False)
class PromptMedia:
    crops: tuple[PlacedCrop, ...]  # in the prompt's order
    # Tokens that see each other both ways, and so must be computed in one step.
    whole_spans: tuple[tuple[int, int], ...] = ()
    # For M-RoPE, what is added to a token's position: `[3, token]`, and one number for all later.
    rope_shifts: np.ndarray | None = None
    last_rope_shift: int = 0

    @property
    def end(self) -> int:
        return self.crops[-1].end

    @property
    def modalities(self) -> set[Modality]:
        return {crop.modality for crop in self.crops}

    def crops_in(self, start: int, end: int) -> tuple[PlacedCrop, ...]:
        first = bisect_right(self.crops, start, key=attrgetter("end"))
        return self.crops[first : bisect_left(self.crops, end, key=attrgetter("start"))]

    def spans_in(self, start: int, end: int) -> tuple[tuple[int, int], ...]:
        first = bisect_right(self.whole_spans, start, key=itemgetter(1))
        return self.whole_spans[first : bisect_left(self.whole_spans, end, key=itemgetter(0))]

    def last_cut(self, length: int, multiple: int = 1) -> int:
        """The longest prefix up to `length` that ends at such a multiple, and inside no span."""
        while cut := self.spans_in(length, length):
            length = cut[0][0] // multiple * multiple
        return length

    def text_shift(self, position: int) -> int:
        if self.rope_shifts is None or position >= self.rope_shifts.shape[1]:
            return self.last_rope_shift
        return self.rope_shifts[0, position]

    def least_end(self, start: int) -> int:
        """The earliest end of a chunk that begins at `start`."""
        return spans[0][1] if (spans := self.spans_in(start, start + 1)) else start + 1


class MediaPool:
    """Blocks of encoder output, by content.

    The device runs steps in order, so no block is held from one step to the next. No sequence can
    then keep another waiting, and a preemption or a sleep has nothing to give back. A crop that is
    evicted before its last row was read is encoded again.
    """

    def __init__(self, size: int) -> None:
        self.blocks = Pool(range(1, 1 + size))

    def has(self, crop: PlacedCrop) -> bool:
        return all(map(self.blocks.has, _block_keys(crop)))

    def assign(self, crops: Collection[PlacedCrop]) -> dict[bytes, list[int]]:
        """The blocks of one step's crops. It must encode those that the pool did not have."""
        pool, keys = self.blocks, [key for crop in crops for key in _block_keys(crop)]
        ids = {key: pool.hold(key) for key in keys if pool.has(key)}
        for key in keys:
            if key not in ids:
                ids[key] = pool.take()
                pool.publish(ids[key], key)
        for key in keys:
            pool.release(ids[key])
        return {crop.key: [ids[key] for key in _block_keys(crop)] for crop in crops}


def num_blocks(num_rows: int) -> int:
    return -(-num_rows // BLOCK_ROWS)


def _block_keys(crop: PlacedCrop) -> list[bytes]:
    return [crop.key + index.to_bytes(4) for index in range(num_blocks(crop.crop.num_rows))]
