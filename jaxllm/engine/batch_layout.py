"""Packs a step's batch into one int32 buffer, so that it costs one transfer to the device."""

import math
from dataclasses import dataclass

import numpy as np

from jaxllm.engine.capacity import Capacity
from jaxllm.engine.scheduler import Chunk
from jaxllm.layers.batch import Array, Batch, PageTable
from pallas_kernels.backend import Backend

LAST_SAMPLED = -1  # in place of a token id that only the device knows yet
_ALIGNMENT = 64  # elements; Mosaic takes only buffers that start at a multiple of 256 bytes


@dataclass(frozen=True)
class BatchLayout:
    capacity: Capacity
    backend: Backend
    num_tokens: int
    decode: bool

    @property
    def size(self) -> int:
        return sum(map(_aligned_size, self._shapes()))

    def unpack(self, buffer: Array) -> Batch:
        """On the host the fields are views of the buffer; inside the step, slices of it."""
        arrays, start = [], 0
        for shape in self._shapes():
            arrays.append(buffer[start : start + math.prod(shape)].reshape(shape))
            start += _aligned_size(shape)
        token_ids, positions, token_slots, query_starts, kv_lens, slots, *tables = arrays
        pairs = map(PageTable, tables[::2], tables[1::2])
        page_tables = dict(zip(self.capacity.num_pages, pairs, strict=True))
        return Batch(
            *(token_ids, positions, token_slots, query_starts, kv_lens, slots, page_tables),
            decode=self.decode,
            backend=self.backend,
        )

    def pack(self, chunks: list[Chunk], page_tables: dict[int, np.ndarray]) -> np.ndarray:
        buffer = np.zeros(self.size, np.int32)  # new each time: a step in flight may read the last
        batch = self.unpack(buffer)
        token_ids: list[int] = []
        for chunk in chunks:
            token_ids += chunk.sequence.token_ids[chunk.start : chunk.end] or [LAST_SAMPLED]
        rows = [(chunk.sequence.slot, chunk.start, chunk.end) for chunk in chunks]
        slots, starts, ends = np.array(rows, np.int32).T
        lengths, num_seqs, num_tokens = ends - starts, len(chunks), len(token_ids)
        query_ends = lengths.cumsum()
        positions = np.arange(num_tokens) + np.repeat(ends - query_ends, lengths)
        token_slots = np.repeat(slots, lengths)

        batch.token_ids[:num_tokens] = token_ids
        batch.positions[:num_tokens] = positions
        batch.token_slots[:num_tokens] = token_slots
        batch.query_starts[1 : num_seqs + 1] = query_ends
        batch.query_starts[num_seqs + 1 :] = num_tokens
        batch.kv_lens[:num_seqs] = ends
        batch.slots[:num_seqs] = slots
        width = self.capacity.pages_for(ends.max())
        for window, by_slot in page_tables.items():
            table = batch.page_tables[window]
            table.by_sequence[:num_seqs, :width] = by_slot[slots, :width]
            table.by_token[:num_tokens] = by_slot[token_slots, positions // self.capacity.page_size]
        return buffer

    def _shapes(self) -> list[tuple[int, ...]]:
        tokens, seqs = self.num_tokens, min(self.num_tokens, self.capacity.max_num_seqs)
        max_pages = self.capacity.pages_for(self.capacity.max_model_len)
        table: list[tuple[int, ...]] = [(seqs, max_pages), (tokens,)]
        fields = [(tokens,), (tokens,), (tokens,), (seqs + 1,), (seqs,), (seqs,)]
        return [*fields, *table * len(self.capacity.num_pages)]


def _aligned_size(shape: tuple[int, ...]) -> int:
    return math.ceil(math.prod(shape) / _ALIGNMENT) * _ALIGNMENT
