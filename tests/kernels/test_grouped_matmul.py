from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.grouped_matmul import group_by_expert, grouped_matmul
from tests.kernels.common import (
    HOPPER,
    TWIN,
    assert_lowers,
    assert_rows_close,
    needs_mosaic,
    normal,
)

# Parts, output size, input size, bias.
REAL_SHAPES = {
    "gemma4-up": (2, 704, 2816, False),
    "gemma4-down": (1, 2816, 704, False),
    "nemotron-up": (1, 1856, 2688, False),
    "nemotron-down": (1, 2688, 1856, False),
    "gpt-oss-up": (2, 2880, 2880, True),
    "gpt-oss-down": (1, 2880, 2880, True),
    "qwen3.6-up": (2, 512, 2048, False),
}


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
        out = grouped_matmul(
            *(groups.spread(x), weights, bias, groups.tile_experts),
            backend=backend,
            activation=gated if weights.shape[1] == 2 else None,
        )
        return out[groups.rows[: self.num_tokens]]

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


@pytest.mark.parametrize(("seed", "num_tokens"), list(enumerate([1, 2, 5, 17, 64, 300])))
def test_twin_matches_numpy(seed, num_tokens):
    problem = Problem(num_tokens, (1 + seed % 2, 20, 12, seed % 3), dtype="float32", seed=seed)
    assert_rows_close(problem.run(TWIN), problem.expected(), "float32")


@pytest.mark.parametrize("backend", [TWIN, HOPPER], ids=["twin", "kernel"])
@pytest.mark.parametrize("seed", range(4))
def test_groups_name_only_experts_in_use_even_when_all_tokens_agree(seed, backend):
    ids = np.random.default_rng(seed).permuted(np.tile(np.arange(2 + seed**3), (70, 1)), axis=1)
    ids = ids[:, :2] * 3
    groups = group_by_expert(jnp.asarray(ids), 100, backend)
    tile_experts, rows, pairs = map(np.asarray, groups)
    assert set(tile_experts) - {100} == set(ids.ravel())
    np.testing.assert_array_equal(tile_experts[rows // (len(pairs) // len(tile_experts))], ids)
    np.testing.assert_array_equal(pairs[rows].ravel(), np.arange(ids.size))


@needs_mosaic
@pytest.mark.parametrize("num_tokens", [1, 200])
@pytest.mark.parametrize("shape", [(2, 704, 320, True), (1, 1856, 704, False)], ids=str)
def test_kernel_lowers_for_cuda(shape, num_tokens):
    problem = Problem(num_tokens, shape)
    assert_lowers(partial(problem.apply, HOPPER), *problem.arrays)


@needs_mosaic
@pytest.mark.parametrize(
    ("num_tokens", "shape"), [(1, (2, 64, 512, True)), (45, (1, 192, 64, False))], ids=str
)
def test_interpreted_kernel_matches_numpy(num_tokens, shape, interpreter):
    problem = Problem(num_tokens, shape, num_experts=4, num_choices=2)
    assert_rows_close(problem.run(HOPPER), problem.expected(), problem.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 20, 400])
@pytest.mark.parametrize("name", REAL_SHAPES)
def test_kernel_matches_twin(name, num_tokens):
    problem = Problem(num_tokens, REAL_SHAPES[name], num_experts=5, num_choices=2)
    actual = problem.run(HOPPER)
    assert_rows_close(actual, problem.expected(), problem.dtype)
    assert_rows_close(actual, problem.run(TWIN), problem.dtype)
    assert (actual == problem.run(HOPPER)).all(), "a result that moves is a race"
