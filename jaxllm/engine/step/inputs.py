"""A step's inputs, packed into one int32 buffer so that they cost one transfer to the device.

To add an input, add it to `step_inputs`, and a field of its name to `Batch`. The buffer names only
the pages that the step writes. The device keeps the rest of the page tables, so the buffer does not
grow with `max_model_len`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.engine.sampling.settings import NUM_SETTINGS
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.scheduling.media import PromptMedia
from jaxllm.engine.scheduling.scheduler import Chunk, Plan
from jaxllm.layers.batch import Batch, PageTable
from pallas_kernels.backend import Backend

_LAST_SAMPLED = -1  # in place of a token id that only the device knows yet
_ALIGNMENT = 64  # elements; Mosaic takes only buffers that start at a multiple of 256 bytes


class HostBatch:
    """What the inputs are computed from, without padding."""

    with_media: Sequence[tuple[int, PromptMedia]] = ()  # by the number of its chunk
    media_blocks: Mapping[bytes, list[int]]

    def __init__(self, chunks: list[Chunk], page_tables: np.ndarray, settings: np.ndarray) -> None:
        self.chunks, self.page_tables, self.settings = chunks, page_tables, settings
        rows = [(chunk.sequence.slot, chunk.start, chunk.end) for chunk in chunks]
        self.slots, starts, self.ends = np.array(rows, np.int32).T
        self.lengths = lengths = self.ends - starts
        self.query_ends, self.positions, self.token_slots = lengths.cumsum(), starts, self.slots
        if self.query_ends[-1] > len(chunks):
            offsets = (self.ends - self.query_ends).repeat(lengths)
            self.positions = np.arange(len(offsets)) + offsets
            self.token_slots = self.slots.repeat(lengths)

    def add_media(self, plan: Plan) -> None:
        prompts = enumerate(chunk.sequence.prompt for chunk in self.chunks)
        self.with_media = [(index, x.media) for index, x in prompts if x.media]
        self.media_blocks = plan.media_blocks


class StepInput(NamedTuple):
    shape: tuple[int, ...]
    values: Callable[[HostBatch], Any]  # they fill the start of the last axis, and zeros the rest


def step_inputs(
    capacity: Capacity, num_tokens: int, num_seqs: int, num_logit_rows: int
) -> dict[str, StepInput]:
    def query_starts(batch: HostBatch) -> np.ndarray:
        starts, ends = np.zeros(num_seqs + 1, np.int32), batch.query_ends
        starts[1 : len(ends)], starts[len(ends) :] = ends[:-1], ends[-1]
        return starts

    def pages(batch: HostBatch) -> np.ndarray:
        return batch.page_tables[:, batch.token_slots, batch.positions // capacity.page_size]

    # A step that ends in logits carries the sampler's settings too, to spare the host a transfer.
    settings = StepInput((num_logit_rows, NUM_SETTINGS), lambda batch: batch.settings)
    inputs = ({"settings": settings} if num_logit_rows else {}) | {
        "token_ids": StepInput((num_tokens,), _token_ids),
        "positions": StepInput((num_tokens,), lambda batch: batch.positions),
        "token_slots": StepInput((num_tokens,), lambda batch: batch.token_slots),
        "query_starts": StepInput((num_seqs + 1,), query_starts),
        "kv_lens": StepInput((num_seqs,), lambda batch: batch.ends),
        "slots": StepInput((num_seqs,), lambda batch: batch.slots),
        "pages": StepInput((len(capacity.num_pages), num_tokens), pages),
    }
    if capacity.max_loras:
        inputs["adapter_ids"] = StepInput((num_tokens,), _adapter_ids)
    return inputs


def _adapter_ids(batch: HostBatch) -> np.ndarray:
    return np.repeat([chunk.sequence.adapter_slot for chunk in batch.chunks], batch.lengths)


def _token_ids(batch: HostBatch) -> list[int]:
    token_ids: list[int] = []
    for chunk in batch.chunks:
        if chunk.start < chunk.sequence.length:
            token_ids += chunk.sequence.tokens(chunk.start, chunk.end)
        else:
            token_ids.append(_LAST_SAMPLED)
        if chunk.num_drafts:  # the device makes them
            token_ids += [0] * chunk.num_drafts
    return token_ids


class BatchLayout:
    """Where each of one bucket's inputs lies in the buffer."""

    def __init__(
        self,
        capacity: Capacity,
        backend: Backend,
        inputs: dict[str, StepInput],
        tokens_per_sequence: int | None,
    ) -> None:
        self._capacity, self._backend, self._inputs = capacity, backend, inputs
        self.tokens_per_sequence = tokens_per_sequence  # at most; None in a mixed step
        self.size, self._spans = 0, {}
        for name, (shape, _) in self._inputs.items():
            self._spans[name] = slice(self.size, self.size + math.prod(shape))
            self.size += math.ceil(math.prod(shape) / _ALIGNMENT) * _ALIGNMENT

    def pack(self, batch: HostBatch) -> np.ndarray:
        buffer = np.zeros(self.size, np.int32)  # new each time: a step in flight may read the last
        for name, (shape, compute) in self._inputs.items():
            values, span = compute(batch), self._spans[name]
            if len(shape) == 1:  # a view would take as long as the copy
                buffer[span.start : span.start + len(values)] = values
            else:
                buffer[span].reshape(shape)[..., : values.shape[-1]] = values
        return buffer

    def has(self, name: str) -> bool:
        return name in self._inputs

    def read(self, buffer: Any, name: str) -> Any:
        return buffer[self._spans[name]].reshape(self._inputs[name].shape)

    def unpack(
        self, buffer: Any, page_tables: jax.Array, last_tokens: jax.Array, **others: Any
    ) -> tuple[Batch, jax.Array, jax.Array | None]:
        """The batch, the page tables with its pages added, and a decode step's sampler settings."""
        capacity, inputs = self._capacity, {name: self.read(buffer, name) for name in self._inputs}
        token_ids, token_slots, pages = inputs["token_ids"], inputs["token_slots"], inputs["pages"]
        index = inputs["positions"] // capacity.page_size
        page_tables = page_tables.at[:, token_slots, index].set(pages)
        tables = map(PageTable, page_tables[:, inputs["slots"]], pages)
        is_unread = token_ids == _LAST_SAMPLED
        inputs["token_ids"] = jnp.where(is_unread, last_tokens[token_slots], token_ids)
        inputs.setdefault("rope_positions", inputs["positions"])
        batch = Batch(
            **{x.name: inputs[x.name] for x in fields(Batch) if x.name in inputs},
            page_tables=dict(zip(capacity.num_pages, tables, strict=True)),
            tokens_per_sequence=self.tokens_per_sequence,
            backend=self._backend,
            **others,
        )
        return batch, page_tables, inputs.get("settings")
