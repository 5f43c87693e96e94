"""A step's inputs for images and audio. All are zero for text, so text packs nothing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jaxllm.engine.scheduling.capacity import MediaCapacity
from jaxllm.engine.scheduling.media import BLOCK_ROWS, PromptMedia
from jaxllm.engine.scheduling.scheduler import Chunk
from jaxllm.engine.step.inputs import BatchLayout, HostBatch, StepInput
from jaxllm.layers.batch import Batch
from jaxllm.layers.embedding import MediaRows


def media_inputs(capacity: MediaCapacity, num_tokens: int, is_mixed: bool) -> dict[str, StepInput]:
    inputs = {}
    if is_mixed:
        inputs["media_rows"] = StepInput((num_tokens,), _media_rows)
    if is_mixed and capacity.has_whole_spans:
        inputs["span_ends"] = StepInput((num_tokens,), _span_ends)
    if capacity.has_rope_axes:
        by_axis = StepInput((3, num_tokens), _rope_shifts)
        inputs["rope_shifts"] = by_axis if is_mixed else StepInput((num_tokens,), _text_shifts)
    return inputs


def with_media(
    batch: Batch, layout: BatchLayout, packed: Any, cache: Any
) -> tuple[Batch, MediaRows | None]:
    """On the device. Only the target sees these: a proposer has rope and masks of its own."""
    if layout.has("rope_shifts"):
        shifted = batch.positions + layout.read(packed, "rope_shifts")
        batch = replace(batch, rope_positions=shifted.T)
    if layout.has("span_ends"):
        batch = replace(batch, visible_end=layout.read(packed, "span_ends"))
    if not layout.has("media_rows"):
        return batch, None
    rows = layout.read(packed, "media_rows")
    return batch, MediaRows(cache.reshape(-1, cache.shape[-1])[rows], rows > 0)


def _zeros(batch: HostBatch, *axes: int) -> np.ndarray:
    return np.zeros((*axes, len(batch.positions) if batch.with_media else 0), np.int32)


def _chunks(batch: HostBatch, values: np.ndarray) -> Iterator[tuple[Chunk, PromptMedia, Any]]:
    """The chunks of prompts with media, each with its part of `values`."""
    for index, media in batch.with_media:
        chunk, end = batch.chunks[index], batch.query_ends[index]
        yield chunk, media, values[..., end - (chunk.end - chunk.start) : end]


def _media_rows(batch: HostBatch) -> np.ndarray:
    for chunk, media, own in _chunks(batch, rows := _zeros(batch)):
        for crop in media.crops_in(chunk.start, chunk.end):
            taken = np.arange(*crop.positions.searchsorted([chunk.start, chunk.end]))
            blocks = np.array(batch.media_blocks[crop.key])[taken // BLOCK_ROWS]
            own[crop.positions[taken] - chunk.start] = blocks * BLOCK_ROWS + taken % BLOCK_ROWS
    return rows


def _span_ends(batch: HostBatch) -> np.ndarray:
    for chunk, media, own in _chunks(batch, ends := _zeros(batch)):
        for start, end in media.spans_in(chunk.start, chunk.end):
            own[start - chunk.start : end - chunk.start] = end
    return ends


def _rope_shifts(batch: HostBatch) -> np.ndarray:
    for chunk, media, own in _chunks(batch, shifts := _zeros(batch, 3)):
        if media.rope_shifts is not None:
            known = media.rope_shifts[:, chunk.start : chunk.end]
            own[:, : known.shape[1]], own[:, known.shape[1] :] = known, media.last_rope_shift
    return shifts


def _text_shifts(batch: HostBatch) -> Any:
    """A step that is not mixed has no item's token, so its axes agree."""
    if not batch.with_media:
        return ()
    shifts = np.zeros(len(batch.chunks), np.int32)
    for index, media in batch.with_media:
        shifts[index] = media.text_shift(batch.chunks[index].start)
    return shifts.repeat(batch.lengths)
