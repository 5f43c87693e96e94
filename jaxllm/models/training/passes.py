"""A model's pass over whole sequences, and the results that can be read from it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

import jaxllm._checks as check
from jaxllm.layers.sequences import Sequences
from jaxllm.models.training.inputs import Inputs, broadcast, read_temperature
from jaxllm.models.training.stages import run_stage

ReadOut = Callable[[Any, Inputs, jax.Array], Any]  # takes the model, its inputs and hidden states

_MAX_LOGITS = 2**28  # at once, on each device


def run_decoder(model: Any, inputs: Inputs) -> jax.Array:
    """The hidden states, `[row, position, hidden]`. Those of padding are zeros."""
    decoder, rows, states = model.model, inputs.rows, list[Any]()
    embedded = run_stage(_embed, model, decoder, rows, inputs.token_ids)
    x, run_layer = embedded.rows, _layer_then(decoder.after_layer)
    for index, layer in enumerate(decoder.layers):
        own = replace(inputs.sequences, routed_experts=inputs.routed_experts[index])
        lent, own_input = decoder.borrowed_state(index, states), embedded.input_of(index)
        x, state = run_stage(run_layer, model, layer, rows, x, lent, own_input, own, is_layer=True)
        states.append(state)
    return run_stage(_last_norm, model, getattr(decoder, decoder.norm_name), rows, x, own)


def hidden_states(model: Any, inputs: Inputs, hidden: jax.Array) -> jax.Array:
    return inputs.rows.restore(hidden)


def logits(model: Any, inputs: Inputs, hidden: jax.Array) -> jax.Array:
    return inputs.rows.restore(run_stage(_head, model, model, inputs.rows, hidden))


def logprobs_at(temperature: Any, return_hidden_states: bool) -> ReadOut:
    temperature = read_temperature(temperature)
    check.flag("return_hidden_states", return_hidden_states)

    def logprobs(model: Any, inputs: Inputs, hidden: jax.Array) -> Any:
        rows = inputs.rows
        scales = rows.flatten(broadcast("temperature", 1 / temperature, rows.shape))
        by_row = hidden, inputs.token_ids, scales, inputs.sequences
        result = rows.restore(run_stage(_logprobs, model, model, rows, *by_row))
        return (result, rows.restore(hidden)) if return_hidden_states else result

    return logprobs


def _embed(decoder: Any, token_ids: jax.Array) -> Any:
    return decoder.embed(token_ids)


@cache
def _layer_then(after_layer: Callable[..., jax.Array]) -> Callable[..., Any]:
    def run_layer(layer: Any, x: jax.Array, lent: Any, own_input: Any, own: Sequences) -> Any:
        x, state = layer(x, lent, own)
        return after_layer(layer, x, own_input), state

    return run_layer


def _last_norm(norm: Any, x: jax.Array, sequences: Sequences) -> jax.Array:
    segments = sequences.segments
    return jnp.where(segments.is_token[..., None], norm(x), 0) if segments else norm(x)


def _head(model: Any, hidden: jax.Array) -> jax.Array:
    return model.head(hidden)


def _logprobs(
    model: Any, hidden: jax.Array, token_ids: jax.Array, scales: jax.Array, sequences: Sequences
) -> jax.Array:
    """A chunk of tokens at a time. The backward pass recomputes each chunk's logits."""
    count = token_ids.size
    num_chunks = min(count, -(-count * model.vocab_size // _MAX_LOGITS))
    size = -(-count // num_chunks)
    size += -size % 8  # for tensor cores

    def in_chunks(x: jax.Array) -> jax.Array:
        x = x.reshape(count, -1)
        return jnp.pad(x, [(0, num_chunks * size - count), (0, 0)]).reshape(num_chunks, 1, size, -1)

    @partial(jax.checkpoint, prevent_cse=False)
    def of_chunk(chunk: tuple[jax.Array, ...]) -> jax.Array:
        x, targets, scale = chunk
        scaled = nnx.clone(model).head(x) * scale  # an adapter may set attributes
        # Unlike a gather, this fuses with its neighbours in both passes.
        own = jnp.where(targets == jnp.arange(model.vocab_size), scaled, 0).sum(axis=-1)
        return own - jax.nn.logsumexp(scaled, axis=-1)

    targets = jnp.roll(token_ids, -1, axis=1)
    by_token = hidden, targets, jnp.broadcast_to(scales[:, None], targets.shape)
    result = lax.map(of_chunk, tuple(map(in_chunks, by_token))).ravel()[:count]
    is_known = (targets >= 0) & (targets < model.vocab_size)
    result = jnp.where(is_known, result.reshape(targets.shape), jnp.nan)[:, :-1]
    if segments := sequences.segments:
        return jnp.where((segments.is_token & (segments.offsets > 0))[:, 1:], result, 0)
    return result
