"""Checks the arrays that a trainer gives a model, and turns them into rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.experts import Experts
from jaxllm.layers.sequences import Sequences
from jaxllm.models.training.engine_pass import EnginePass
from jaxllm.models.training.rows import Rows
from pallas_kernels.segments import Segments


class Inputs(NamedTuple):
    rows: Rows
    token_ids: jax.Array  # [row, position]; 0 for padding
    sequences: Sequences
    routed_experts: list[jax.Array | None]  # by decoder layer
    engine: EnginePass | None  # gives the values, if the module is batch invariant


def read_inputs(
    model: Any,
    token_ids: Any,
    positions: Any,
    segment_ids: Any,
    routed_experts: Any,
    may_use_cudnn: bool,
) -> Inputs:
    token_ids = _integers("token_ids", token_ids)
    if not (token_ids.ndim and token_ids.size):
        check.refuse("the shape of token_ids", "[..., position], and not empty", token_ids.shape)
    rows, shape = Rows.of(token_ids, model), token_ids.shape
    token_ids, segments = rows.flatten(token_ids), None
    if segment_ids is not None:
        segments = Segments.of(rows.flatten(_by_token("segment_ids", segment_ids, shape)))
        token_ids *= segments.is_token  # padding may have any id
    if positions is None:
        positions = (segments or Segments.whole(*token_ids.shape)).offsets
    else:
        positions = rows.flatten(_by_token("positions", positions, shape))
    sequences = Sequences(positions, segments, None, may_use_cudnn)
    routes = _by_layer(model, routed_experts, rows, shape[-1])
    # Qwix sets this for the call that makes its adapters, and drops that call's result.
    is_exact = model.engine_form and not getattr(model, "disable_quant_stats_update", False)
    engine = EnginePass(model, rows, sequences) if is_exact else None
    return Inputs(rows, token_ids, sequences, routes, engine)


def read_temperature(temperature: Any) -> jax.Array:
    if not isinstance(temperature, jax.core.Tracer):
        for value in np.ravel(temperature).tolist():
            check.positive("temperature", value)
    return jnp.asarray(temperature, jnp.float32)


def broadcast(name: str, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if x.shape not in (shape[start:] for start in range(len(shape) + 1)):
        check.refuse(f"the shape of {name}", str(shape), x.shape)
    return x if x.shape == shape else jnp.broadcast_to(x, shape)


def _integers(name: str, values: Any) -> jax.Array:
    try:
        array = jnp.asarray(values)
    except (TypeError, ValueError):
        check.refuse(name, "an array of integers", values)
    if array.size and not jnp.isdtype(array.dtype, ("integral", "bool")):
        check.refuse(f"the dtype of {name}", "an integer type", array.dtype.name)
    return array.astype(jnp.int32)


def _by_token(name: str, values: Any, shape: tuple[int, ...]) -> jax.Array:
    array = _integers(name, values)
    if not array.ndim:
        check.refuse(f"the shape of {name}", str(shape), ())
    return broadcast(name, array, shape)


def _by_layer(model: Any, routed_experts: Any, rows: Rows, length: int) -> list[jax.Array | None]:
    layers = model.model.layers
    if routed_experts is None:
        return [None] * len(layers)
    configs = {
        index: block.config
        for index, layer in enumerate(layers)
        for _, block in nnx.iter_modules(layer)
        if isinstance(block, Experts)
    }
    if not configs:
        raise InvalidArgumentError("routed_experts was given, but this model has no experts")
    routed, config = _integers("routed_experts", routed_experts), configs[min(configs)]
    shapes = [(*rows.shape, x, len(configs), config.num_choices) for x in (length, length - 1)]
    if routed.shape not in shapes:
        expected = f"{shapes[0]}, as [..., position, layer, choice], or one position less"
        check.refuse("the shape of routed_experts", expected, routed.shape)
    if isinstance(routed_experts, np.ndarray | list) and routed.size:  # a device's would wait
        highest = int(np.max(routed_experts))
        if highest >= config.num_experts:
            check.refuse("each of routed_experts", f"below {config.num_experts}", highest)
    routed = rows.flatten(routed)
    routed = jnp.pad(
        routed, [(0, 0), (0, length - routed.shape[1]), (0, 0), (0, 0)], constant_values=-1
    )
    by_index = dict(zip(configs, jnp.unstack(routed, axis=2), strict=True))
    return [by_index.get(index) for index in range(len(layers))]
