from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.grouped_matmul import group_by_expert
from tests.kernels.common import (
    HOPPER,
    TWIN,
    assert_lowers,
    assert_matmul_is_right,
    assert_rows_close,
    needs_mosaic,
)
from tests.kernels.grouped_cases import Problem

TALL_TILES = replace(HOPPER, twins=("routing",))  # as for the kernels, but counted in plain JAX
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


@pytest.mark.parametrize(("seed", "num_tokens"), list(enumerate([1, 2, 5, 17, 64, 300])))
def test_twin_matches_numpy(seed, num_tokens):
    problem = Problem(num_tokens, (1 + seed % 2, 20, 12, seed % 3), dtype="float32", seed=seed)
    assert_rows_close(problem.run(TWIN), problem.expected(), "float32")


@pytest.mark.parametrize("backend", [TWIN, TALL_TILES], ids=["twin", "kernel"])
@pytest.mark.parametrize("num_tokens", [5, 70])
@pytest.mark.parametrize("seed", range(4))
def test_groups_name_only_experts_in_use_even_when_all_tokens_agree(seed, num_tokens, backend):
    ids = np.tile(np.arange(2 + seed**3), (num_tokens, 1))
    ids = np.random.default_rng(seed).permuted(ids, axis=1)[:, :2] * 3
    groups = group_by_expert(jnp.asarray(ids), 100, backend)
    tile_experts, rows, tokens = map(np.asarray, groups)
    assert set(tile_experts) - {100} == set(ids.ravel())
    np.testing.assert_array_equal(tile_experts[rows // groups.tile_rows], ids)
    np.testing.assert_array_equal(tokens[rows].ravel(), np.arange(num_tokens).repeat(2))
    assert len(set(rows.ravel())) == ids.size


@pytest.mark.parametrize("seed", range(12))
def test_in_the_twin_a_pair_without_an_expert_adds_nothing_and_the_last_row_is_spare(seed):
    rng = np.random.default_rng(seed)
    num_tokens, num_experts = rng.choice([1, 3, 8, 9, 16, 40]), rng.integers(1, 5)
    ids = rng.random((num_tokens, num_experts + 1)).argsort()[:, :2]
    ids[0] = 0, num_experts
    groups = group_by_expert(jnp.asarray(ids), num_experts, TALL_TILES)
    owned, y = np.asarray(groups.rows)[ids < num_experts], np.full((len(groups.tokens), 1), np.nan)
    assert groups.tiles_are_alike or len(y) - 1 not in owned
    y[owned, 0], shares = 1 + ids[ids < num_experts], rng.random(ids.shape)
    expected = ((1 + ids) * shares * (ids < num_experts)).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(groups.combine(y, shares, TWIN), expected, rtol=1e-6)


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
    assert_matmul_is_right(problem, HOPPER, problem.expected())
