"""Routed tokens for the grouped matmul's tests, with a NumPy float64 oracle."""

from functools import partial

import jax
import numpy as np

from pallas_kernels.grouped_matmul import GroupedInputs, group_by_expert, grouped_matmul, spread
from tests.kernels.common import (
    normal,
)


def gated(gate, up):
    return gate * jax.lax.logistic(gate) * up


class Problem:
    """The last expert is never chosen, and holds NaN. So do the padding tokens."""

    def __init__(self, num_tokens, shape, num_experts=7, num_choices=3, dtype="bfloat16", seed=0):
        parts, out_size, in_size, bias = shape
        rng, self.dtype, self.num_tokens = np.random.default_rng(seed), dtype, num_tokens
        popularity = np.arange(1, num_experts) / np.arange(num_experts).sum()
        choose = partial(rng.choice, num_experts - 1, num_choices, replace=False, p=popularity)
        padding = [[num_experts] * num_choices] * (2 if num_tokens > 1 else 0)
        self.ids = np.array([choose() for _ in range(num_tokens)] + padding, np.int32)
        self.x = normal(rng, dtype, len(self.ids), in_size)
        self.weights = normal(rng, dtype, num_experts, *shape[:3], scale=in_size**-0.5)
        self.bias = normal(rng, dtype, num_experts, parts, out_size) if bias else None
        self.x[num_tokens:] = self.weights[-1] = np.nan
        self.arrays = self.x, self.weights, self.bias, self.ids

    def apply(self, backend, x, weights, bias, ids):
        groups = group_by_expert(ids, len(weights), backend)
        activation = gated if weights.shape[1] == 2 else None
        inputs = GroupedInputs(
            spread(x, groups, backend), weights, bias, groups.tile_experts, activation
        )
        return grouped_matmul(inputs, backend)[groups.rows[: self.num_tokens]]

    def run(self, backend):
        return np.asarray(jax.jit(partial(self.apply, backend))(*self.arrays))

    def expected(self):
        out = np.zeros((self.num_tokens, self.ids.shape[1], self.weights.shape[2]))
        for expert, weights in enumerate(self.weights):
            tokens, choices = np.nonzero(self.ids == expert)
            parts = self.x[tokens].astype(np.float64) @ weights.astype(np.float64).mT
            parts += 0 if self.bias is None else self.bias[expert, :, None].astype(np.float64)
            gate, *up = parts
            out[tokens, choices] = gate / (1 + np.exp(-gate)) * up[0] if up else gate
        return out
