"""The passes of the target and of the proposer, as pure functions that run on the device."""

from collections.abc import Collection
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxllm.engine.sampling import stages
from jaxllm.engine.speculation.batches import SettledBatch, moved_back
from jaxllm.engine.step.arrays import StepOutputs, Weights
from jaxllm.engine.step.inputs import BatchLayout
from jaxllm.engine.step.media_batch import with_media
from jaxllm.engine.step.passes import bind, empty_taps, padded, stacked_routes
from jaxllm.layers.proposer import NO_DRAFT, RESIDUALS_TAP, Cursor
from jaxllm.layers.state import StateTree
from jaxllm.weights.adapter_slots.layout import AdapterLayout
from jaxllm.weights.layout import WeightLayout


def draft(
    weight_layout: WeightLayout,
    layout: BatchLayout,
    draws: bool,
    weights: Weights,
    layers: StateTree,
    page_tables: Array,
    last_tokens: Array,
    packed: Array,
    **_donated: Any,
) -> tuple[StateTree, Array, Array, Array]:
    """Writes the drafts into the ledger. It gives them for masks, and `packed` for the target."""
    model, (*of_target, own, ledger) = weight_layout.bind(weights), layers
    assert model.proposer is not None
    planned, page_tables, settings = layout.unpack(
        packed, page_tables, last_tokens, num_shards=model.num_shards
    )
    assert settings is not None
    settled, choose = SettledBatch(planned, layout.read(packed, "flags"), ledger), _likeliest
    if draws:
        settings = moved_back(settings, settled.shifts).reshape(
            len(planned.slots), -1, settings.shape[1]
        )
        choose = partial(_drawn, settings, model.vocab_size)
    last, limits = settled.last_tokens(), settled.batch.kv_lens
    cursor = Cursor(last, settled.features_before(), limits, of_target, choose)
    drafts, own = model.proposer.propose(model, own, cursor)
    drafts = jnp.where((drafts >= 0) & (drafts < model.vocab_size), drafts, NO_DRAFT)
    tokens = jnp.concatenate([last.token_ids[:, None], drafts], axis=1)
    ledger = ledger._replace(tokens=ledger.tokens.at[last.slots].set(tokens))
    return [*of_target, own, ledger], page_tables, drafts, packed


def _likeliest(logits: Array, index: int, ids: Array | None = None) -> Array:
    columns = jnp.argmax(logits, axis=-1)
    if ids is None:
        return columns
    return jnp.broadcast_to(ids, logits.shape)[jnp.arange(len(logits)), columns]


def _drawn(
    settings: Array, vocab_size: int, logits: Array, index: int, ids: Array | None = None
) -> Array:
    """Draws with the noise that the target will use, so that equal logits give the same token."""
    if ids is not None:
        whole = jnp.full((len(logits), vocab_size), -jnp.inf)
        logits = whole.at[jnp.arange(len(logits))[:, None], ids].set(logits)
    own = stages.unpack_settings(settings[:, index])
    return stages.draw_tokens(stages.scale(logits, own), own, "random")


def forward(
    weight_layout: WeightLayout,
    layout: BatchLayout,
    max_num_seqs: int,
    max_draft_seqs: int,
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
    model, (*of_target, own, ledger) = weight_layout.bind(weights), layers
    proposer, asked = model.proposer, empty_taps([*taps, RESIDUALS_TAP], route_dtype)
    assert proposer is not None
    planned, page_tables, settings = layout.unpack(
        packed, page_tables, last_tokens, num_shards=model.num_shards, taps=asked
    )
    settled = SettledBatch(planned, layout.read(packed, "flags"), ledger)
    (batch, media_rows), shifts = with_media(settled.batch, layout, packed, media), settled.shifts
    ids: Any = batch.adapter_ids
    # Only the target has adapters, so a proposer borrows the base's embedding and head.
    target = adapters.bind(weights, stacks, ids) if adapters else model
    embedded = target.model.embed(batch.token_ids, media_rows)
    hidden, of_target = target.model.run_layers(embedded, of_target, batch)
    features = proposer.features(model, asked.pop(RESIDUALS_TAP))
    if proposer.always_follows or batch.tokens_per_sequence != 1:
        own = proposer.follow(model, own, settled.step(features))
    layers = [*of_target, own, settled.ledger_after(features)]

    if settings is not None:
        if (width := len(settings) // len(shifts)) > 1:
            hidden = hidden[sampled := settled.sampled_tokens(width)]
            target = adapters.bind(weights, stacks, ids[sampled]) if adapters else model
        reported = {name: jnp.stack(asked[name]) for name in taps}
        routes = stacked_routes(asked, route_dtype, len(settings))
        settings = moved_back(settings, shifts)
        values = target.logits(hidden)
        return StepOutputs(layers, page_tables, values, settings, reported, routes=routes)
    width = 1 + proposer.num_drafts
    rows = padded(settled.sampled_tokens(width), max_num_seqs * width)[: max_draft_seqs * width]
    return StepOutputs(
        layers,
        page_tables,
        last_hidden=padded(hidden[batch.query_starts[1:] - 1], max_num_seqs),
        hidden=hidden,
        for_drafts=(hidden[rows], padded(shifts, max_num_seqs)),
        routes=stacked_routes(asked, route_dtype),
    )


def logits(
    layout: WeightLayout,
    num_seqs: int,
    weights: Weights,
    rows: Array,
    shifts: Array,
    settings: Array,
    **adapted: Any,
) -> tuple[Array, Array]:
    """A mixed step's logits, and its settings with their positions corrected."""
    values = bind(layout, weights, **adapted).logits(rows[: len(settings)])
    return values, moved_back(settings, shifts[:num_seqs])
