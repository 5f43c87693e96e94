"""The model's forward pass and its head, as pure functions that run on the device."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxllm.engine.sampling import logprobs
from jaxllm.engine.step.arrays import StepOutputs, Weights
from jaxllm.engine.step.inputs import BatchLayout
from jaxllm.engine.step.media_batch import with_media
from jaxllm.layers.experts import EXPERTS_TAP
from jaxllm.layers.state import StateTree
from jaxllm.models.decoder import CausalLM
from jaxllm.weights.adapter_slots.layout import AdapterLayout
from jaxllm.weights.layout import WeightLayout


def forward(
    weight_layout: WeightLayout,
    layout: BatchLayout,
    max_num_seqs: int,
    weights: Weights,
    layers: StateTree,
    page_tables: Array,
    last_tokens: Array,
    packed: Array,
    taps: Collection[str] = (),
    route_dtype: str = "",
    adapters: AdapterLayout | None = None,
    stacks: Any = None,
    media: Any = None,
    **_donated: Any,
) -> StepOutputs:
    ids, asked = adapters and layout.read(packed, "adapter_ids"), empty_taps(taps, route_dtype)
    model = bind(weight_layout, weights, adapters, stacks, ids)
    batch, page_tables, settings = layout.unpack(
        packed, page_tables, last_tokens, num_shards=model.num_shards, taps=asked
    )
    batch, rows = with_media(batch, layout, packed, media)
    hidden, layers = model.model.run_layers(model.model.embed(batch.token_ids, rows), layers, batch)
    routes = stacked_routes(asked, route_dtype)
    if settings is not None:  # it goes on to the logits, to spare the host a call
        reported = {name: jnp.stack(asked[name]) for name in taps}
        values = model.logits(hidden)
        return StepOutputs(layers, page_tables, values, settings, reported, routes=routes)
    last = padded(hidden[batch.query_starts[1:] - 1], max_num_seqs)
    return StepOutputs(layers, page_tables, last_hidden=last, hidden=hidden, routes=routes)


def logits(
    layout: WeightLayout, size: int, weights: Weights, last_hidden: Array, **adapted: Any
) -> Array:
    return bind(layout, weights, **adapted).logits(last_hidden[:size])


def prompt_logits(
    layout: WeightLayout, weights: Weights, hidden: Array, first_row: Array, **adapted: Any
) -> Array:
    rows = first_row + jnp.arange(min(len(hidden), logprobs.PROMPT_ROWS))
    if adapted:
        adapted["adapter_ids"] = jnp.take(adapted["adapter_ids"], rows, mode="clip")
    return bind(layout, weights, **adapted).logits(jnp.take(hidden, rows, axis=0, mode="clip"))


def bind(
    layout: WeightLayout,
    weights: Weights,
    adapters: AdapterLayout | None = None,
    stacks: Any = None,
    adapter_ids: Any = None,
) -> CausalLM:
    """With adapters, each call of the model must have one row for each id."""
    return adapters.bind(weights, stacks, adapter_ids) if adapters else layout.bind(weights)


def empty_taps(names: Collection[str], route_dtype: str) -> dict[str, list[Array]]:
    return {name: [] for name in (*names, *[EXPERTS_TAP] * bool(route_dtype))}


def stacked_routes(taps: dict[str, list[Array]], dtype: str, count: int | None = None) -> Any:
    """The experts of the first `count` tokens, or None without a `dtype`."""
    return jnp.stack(taps[EXPERTS_TAP], axis=1)[:count].astype(dtype) if dtype else None


def padded(rows: Array, count: int) -> Array:
    return jnp.pad(rows, [(0, count - len(rows))] + [(0, 0)] * (rows.ndim - 1))
