from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.grouped_matmul import group_by_expert
from tests.kernels.common import (
    HOPPER,
    TWIN,
    assert_lowers,
    assert_rows_close,
    needs_mosaic,
)
from tests.kernels.grouped_cases import Problem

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
