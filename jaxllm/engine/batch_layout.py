"""Packs a step's batch into one int32 buffer, so that it costs one transfer to the device."""

import math

import numpy as np

from jaxllm.engine.capacity import Capacity
from jaxllm.engine.sampler import NUM_SETTINGS
from jaxllm.engine.scheduler import Chunk
from jaxllm.layers.batch import Array, Batch, PageTable
from pallas_kernels.backend import Backend

LAST_SAMPLED = -1  # in place of a token id that only the device knows yet
_ALIGNMENT = 64  # elements; Mosaic takes only buffers that start at a multiple of 256 bytes


class BatchLayout:
    def __init__(self, capacity: Capacity, backend: Backend, num_tokens: int, decode: bool) -> None:
        self._capacity, self._backend, self.decode = capacity, backend, decode
        tokens, seqs = num_tokens, min(num_tokens, capacity.max_num_seqs)
        shapes: list[tuple[int, ...]] = [(seqs if decode else 0, NUM_SETTINGS)]
        shapes += [(tokens,), (tokens,), (tokens,), (seqs + 1,), (seqs,), (seqs,)]
        for _ in capacity.num_pages:
            shapes += [(seqs, capacity.pages_for(capacity.max_model_len)), (tokens,)]
        self.size, self._fields = 0, []
        for shape in shapes:
            self._fields.append((slice(self.size, self.size + math.prod(shape)), shape))
            self.size += math.ceil(math.prod(shape) / _ALIGNMENT) * _ALIGNMENT

    def unpack(self, buffer: Array) -> tuple[Batch, Array]:
        """The batch, and in a decode step the sampler's settings.

        On the host they are views of the buffer; inside the step, slices of it.
        """
        settings, *arrays = [buffer[span].reshape(shape) for span, shape in self._fields]
        token_ids, positions, token_slots, query_starts, kv_lens, slots, *tables = arrays
        pairs = map(PageTable, tables[::2], tables[1::2])
        page_tables = dict(zip(self._capacity.num_pages, pairs, strict=True))
        batch = Batch(
            *(token_ids, positions, token_slots, query_starts, kv_lens, slots, page_tables),
            decode=self.decode,
            backend=self._backend,
        )
        return batch, settings

    def pack(
        self, chunks: list[Chunk], page_tables: dict[int, np.ndarray], settings: np.ndarray
    ) -> np.ndarray:
        buffer = np.zeros(self.size, np.int32)  # new each time: a step in flight may read the last
        batch, carried_settings = self.unpack(buffer)
        if self.decode:
            carried_settings[:] = settings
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
        width = self._capacity.pages_for(int(ends.max()))
        for window, by_slot in page_tables.items():
            table = batch.page_tables[window]
            table.by_sequence[:num_seqs, :width] = by_slot[slots, :width]
            table.by_token[:num_tokens] = by_slot[
                token_slots, positions // self._capacity.page_size
            ]
        return buffer
