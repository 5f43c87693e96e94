"""Packs a step's batch into one int32 buffer, so that it costs one transfer to the device.

It names only the pages that the step writes. The device keeps the rest of the page tables, so the
buffer does not grow with `max_model_len`.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.engine.sampling.stages import NUM_SETTINGS
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.scheduling.scheduler import Chunk
from jaxllm.layers.batch import Batch, PageTable
from pallas_kernels.backend import Backend

_LAST_SAMPLED = -1  # in place of a token id that only the device knows yet
_ALIGNMENT = 64  # elements; Mosaic takes only buffers that start at a multiple of 256 bytes


class _Fields(NamedTuple):
    """On the host they are views of the buffer; inside the step, slices of it."""

    settings: Any
    token_ids: Any
    positions: Any
    token_slots: Any
    query_starts: Any
    kv_lens: Any
    slots: Any
    pages: Any  # [pool, token]


class BatchLayout:
    def __init__(self, capacity: Capacity, backend: Backend, num_tokens: int, decode: bool) -> None:
        self._capacity, self._backend, self.decode = capacity, backend, decode
        tokens, seqs = num_tokens, min(num_tokens, capacity.max_num_seqs)
        shapes: list[tuple[int, ...]] = [(seqs if decode else 0, NUM_SETTINGS)]
        shapes += [(tokens,), (tokens,), (tokens,), (seqs + 1,), (seqs,), (seqs,)]
        shapes += [(len(capacity.num_pages), tokens)]
        self.size, self._fields = 0, []
        for shape in shapes:
            self._fields.append((slice(self.size, self.size + math.prod(shape)), shape))
            self.size += math.ceil(math.prod(shape) / _ALIGNMENT) * _ALIGNMENT

    def unpack(
        self, buffer: jax.Array, page_tables: jax.Array, last_tokens: jax.Array, num_shards: int
    ) -> tuple[Batch, jax.Array, jax.Array]:
        """The batch, the page tables with its pages added, and a decode step's sampler settings."""
        fields, pools = self._split(buffer), self._capacity.num_pages
        index = fields.positions // self._capacity.page_size
        page_tables = page_tables.at[:, fields.token_slots, index].set(fields.pages)
        tables = map(PageTable, page_tables[:, fields.slots], fields.pages)
        is_unread = fields.token_ids == _LAST_SAMPLED
        batch = Batch(
            token_ids=jnp.where(is_unread, last_tokens[fields.token_slots], fields.token_ids),
            positions=fields.positions,
            token_slots=fields.token_slots,
            query_starts=fields.query_starts,
            kv_lens=fields.kv_lens,
            slots=fields.slots,
            page_tables=dict(zip(pools, tables, strict=True)),
            decode=self.decode,
            backend=self._backend,
            num_shards=num_shards,
        )
        return batch, page_tables, fields.settings

    def pack(
        self, chunks: list[Chunk], page_tables: np.ndarray, settings: np.ndarray
    ) -> np.ndarray:
        buffer = np.zeros(self.size, np.int32)  # new each time: a step in flight may read the last
        batch = self._split(buffer)
        if self.decode:
            batch.settings[:] = settings
        token_ids: list[int] = []
        for chunk in chunks:
            if chunk.start < chunk.sequence.length:
                token_ids += chunk.sequence.tokens(chunk.start, chunk.end)
            else:
                token_ids.append(_LAST_SAMPLED)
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
        index = positions // self._capacity.page_size
        batch.pages[:, :num_tokens] = page_tables[:, token_slots, index]
        return buffer

    def _split(self, buffer: Any) -> _Fields:
        return _Fields(*(buffer[span].reshape(shape) for span, shape in self._fields))
