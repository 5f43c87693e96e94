"""A layer of experts, from the chosen ones to their weighted sum, over the grouped matmuls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import fp8_matmul as fp8
from pallas_kernels.backend import Backend
from pallas_kernels.dense_matmul import Activation
from pallas_kernels.grouped_matmul import GroupedInputs, group_by_expert, grouped_matmul, spread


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
) -> jax.Array:
    """The sum of each token's experts times their `shares [token, choice]`, in float32.

    `expert_ids`, `is_token` and `out_of` are as for `group_by_expert`.
    """
    num_experts = stages[0].weights.shape[0]
    groups = group_by_expert(expert_ids, num_experts, backend, is_token=is_token, out_of=out_of)
    rows: Any
    if all(fp8.is_faster(stage.weights, groups.tile_rows, backend) for stage in stages):
        own = fp8.quantize(x, backend)
        scales = jnp.take(own.scales, groups.tokens, axis=1, mode="clip")
        rows = fp8.Fp8Rows(spread(own.words, groups, backend), scales, len(groups.tokens))
        for index, (weights, bias, activation) in enumerate(stages, 1):
            dtype = x.dtype if index == len(stages) else None
            inputs = fp8.Fp8Inputs(rows, weights, bias, groups.tile_experts, activation, dtype)
            rows = fp8.fp8_matmul(inputs, backend)
    else:
        rows = spread(x, groups, backend)
        for weights, bias, activation in stages:
            grouped = GroupedInputs(rows, weights, bias, groups.tile_experts, activation)
            rows = grouped_matmul(grouped, backend)
    return groups.combine(rows, shares)
