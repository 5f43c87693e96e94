"""A model's pass over whole sequences, and the results that can be read from it.

In a batch-invariant module, each stage takes its value from the engine's pass and only its
derivative from this one. A stage is a checkpoint, so this one then runs only in a backward pass.
"""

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
from jaxllm.models.training.engine_pass import MAX_LOGITS
from jaxllm.models.training.inputs import Inputs, broadcast, read_temperature
from jaxllm.models.training.stages import run_stage
from pallas_kernels.derivatives import with_derivative_of

ReadOut = Callable[[Any, Inputs, jax.Array], Any]  # takes the model, its inputs and hidden states


def run_decoder(model: Any, inputs: Inputs) -> jax.Array:
    """The hidden states, `[row, position, hidden]`. Those of padding are zeros."""
    decoder, rows, states = model.model, inputs.rows, list[Any]()
    engine, token_ids = inputs.engine, inputs.token_ids
    embedded = _run(engine and engine.embed(token_ids), _embed, model, decoder, rows, token_ids)
    x, run_layer = embedded.rows, _layer_then(decoder.after_layer)
    for index, layer in enumerate(decoder.layers):
        exact, routes = None, inputs.routed_experts[index]
        lent, own_input = decoder.borrowed_state(index, states), embedded.input_of(index)
        if engine:
            exact, routes = engine.layer(index, x, lent, own_input, routes)
        own = replace(inputs.sequences, routed_experts=routes)
        x, state = _run(
            exact, run_layer, model, layer, rows, x, lent, own_input, own, is_layer=True
        )
        states.append(state)
    return _run(engine and engine.last_norm(x), _last_norm, model, decoder.last_norm, rows, x, own)


def hidden_states(model: Any, inputs: Inputs, hidden: jax.Array) -> jax.Array:
    return inputs.rows.restore(hidden)


def logits(model: Any, inputs: Inputs, hidden: jax.Array) -> jax.Array:
    exact = inputs.engine and inputs.engine.logits(hidden)
    return inputs.rows.restore(_run(exact, _head, model, model, inputs.rows, hidden))


def logprobs_at(temperature: Any, return_hidden_states: bool) -> ReadOut:
    temperature = read_temperature(temperature)
    check.flag("return_hidden_states", return_hidden_states)

    def logprobs(model: Any, inputs: Inputs, hidden: jax.Array) -> Any:
        rows, exact = inputs.rows, None
        scales = rows.flatten(broadcast("temperature", 1 / temperature, rows.shape))
        if inputs.engine:
            by_row = rows.flatten(broadcast("temperature", temperature, rows.shape))
            targets = jnp.roll(inputs.token_ids, -1, axis=1)
            exact = inputs.engine.logprobs(hidden, targets, by_row)
            exact = _of_next_tokens(exact, targets, model.vocab_size, inputs.sequences)
        arguments = hidden, inputs.token_ids, scales, inputs.sequences
        result = rows.restore(_run(exact, _logprobs, model, model, rows, *arguments))
        return (result, rows.restore(hidden)) if return_hidden_states else result

    return logprobs


def _run(
    exact: Any, function: Callable[..., Any], model: Any, part: Any, *others: Any, **options: Any
) -> Any:
    """As `run_stage`, but with the values of `exact` as far as that is not None."""
    if exact is None:
        return run_stage(function, model, part, *others, **options)
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((part, others))):
        return exact  # nothing differentiates it, and outside `jit` the stage would really run

    def joined(value: jax.Array | None, proxy: Any) -> Any:
        return None if value is None else with_derivative_of(value, proxy)

    proxies = run_stage(function, model, part, *others, **options)
    return jax.tree.map(joined, exact, proxies, is_leaf=lambda x: x is None)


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
    num_chunks = min(count, -(-count * model.vocab_size // MAX_LOGITS))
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
    return _of_next_tokens(result, targets, model.vocab_size, sequences)


def _of_next_tokens(
    result: jax.Array, targets: jax.Array, vocab_size: int, sequences: Sequences
) -> jax.Array:
    is_known = (targets >= 0) & (targets < vocab_size)
    result = jnp.where(is_known, result.reshape(targets.shape), jnp.nan)[:, :-1]
    if segments := sequences.segments:
        return jnp.where((segments.is_token & (segments.offsets > 0))[:, 1:], result, 0)
    return result
