"""A layer of experts, from the chosen ones to their weighted sum, over the grouped matmuls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import fp8_matmul as fp8
from pallas_kernels.backend import Backend
from pallas_kernels.dense_matmul import Activation
from pallas_kernels.grouped_matmul import (
    GroupedInputs,
    Groups,
    group_by_expert,
    grouped_matmul,
    spread,
)
from pallas_kernels.low_rank import Adapters, adapt_experts
from pallas_kernels.rounding import fence


class Stage(NamedTuple):
    """One matmul of every expert, as `GroupedInputs` describes it."""

    weights: Any  # an array, or `Packed`
    bias: jax.Array | None
    activation: Activation | None


def run_experts(
    x: jax.Array,
    expert_ids: jax.Array,
    shares: jax.Array,
    stages: Sequence[Stage],
    backend: Backend,
    is_token: jax.Array | None = None,
    out_of: int = 0,
    adapters: Sequence[Adapters | None] = (),
) -> jax.Array:
    """The sum of each token's experts times their `shares [token, choice]`, in float32.

    `expert_ids`, `is_token` and `out_of` are as for `group_by_expert`. `adapters` are by stage.
    """
    num_experts = stages[0].weights.shape[0]
    groups = group_by_expert(expert_ids, num_experts, backend, is_token=is_token, out_of=out_of)
    rows: Any
    if any(adapters):
        rows = spread(x, groups, backend)
        for stage, of_stage in zip(stages, adapters, strict=True):
            rows = _run_adapted(rows, stage, of_stage, groups, backend)
    elif all(fp8.is_faster(stage.weights, groups.tile_rows, backend) for stage in stages):
        own = fp8.quantize(x, backend)
        scales = jnp.take(own.scales, groups.tokens, axis=1, mode="clip")
        rows = fp8.Fp8Rows(spread(own.words, groups, backend), scales, len(groups.tokens))
        for index, (weights, bias, activation) in enumerate(stages, 1):
            dtype = x.dtype if index == len(stages) else None
            inputs = fp8.Fp8Inputs(rows, weights, bias, groups.tile_experts, activation, dtype)
            rows = fp8.fp8_matmul(inputs, backend)
    else:
        rows = spread(x, groups, backend)
        for stage in stages:
            rows = _run_plain(rows, stage, groups, backend)
    return groups.combine(rows, shares, backend)


def _run_plain(x: jax.Array, stage: Stage, groups: Groups, backend: Backend) -> jax.Array:
    inputs = GroupedInputs(x, stage.weights, stage.bias, groups.tile_experts, stage.activation)
    return grouped_matmul(inputs, backend)


def _run_adapted(
    x: jax.Array, stage: Stage, adapters: Adapters | None, groups: Groups, backend: Backend
) -> jax.Array:
    """The activation must wait for the adapters, so each part is multiplied as an expert is."""
    num_parts, experts = stage.weights.shape[1], groups.tile_experts
    weights = jax.tree.map(lambda own: own.reshape(-1, 1, *own.shape[2:]), stage.weights)
    rows = fp8.quantize(x, backend) if fp8.is_faster(weights, groups.tile_rows, backend) else None

    def multiply(part: int) -> jax.Array:
        own = jnp.minimum(num_parts * experts + part, weights.shape[0])
        if rows is None:
            return grouped_matmul(GroupedInputs(x, weights, None, own), backend)
        return fp8.fp8_matmul(fp8.Fp8Inputs(rows, weights, None, own, None, x.dtype), backend)

    base = jnp.concatenate(list(map(multiply, range(num_parts))), axis=1)
    y = adapt_experts(base, x, groups, adapters, backend) if adapters else base.astype(jnp.float32)
    y = adapted = fence(y, backend)
    if stage.bias is not None:
        shifts = jnp.take(stage.bias, experts.repeat(groups.tile_rows), axis=0, mode="clip")
        y += shifts.reshape(y.shape)
    y = stage.activation(*jnp.split(y, num_parts, axis=1)) if stage.activation else y
    y = fence(y, backend, x.dtype)
    if backend.invariant and (stage.activation or stage.bias is not None):
        # A row that no adapter changed must round as it does in an engine without adapters.
        is_changed = (adapted != base).any(axis=1, keepdims=True)
        return jnp.where(is_changed, y, _run_plain(x, stage, groups, backend))
    return y
