"""Choosing each token's experts, and grouping the pairs into tiles."""

from dataclasses import replace
from functools import partial
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.top_k import TopKInputs, top_k
from tests.kernels.common import HOPPER, TWIN, assert_lowers, needs_mosaic
from tests.kernels.routing_cases import Problem

# The twin compares a few rows, and sorts many.
each_way = pytest.mark.parametrize(
    ("backend", "num_tokens"),
    [(TWIN, 3), (TWIN, 3000), pytest.param(HOPPER, 7, marks=pytest.mark.gpu)],
    ids=["compared", "sorted", "kernel"],
)
# Tokens, experts, choices.
SIZES = [
    (1, 256, 8),
    (2, 5, 2),
    (8, 32, 4),
    (9, 40, 6),
    (64, 256, 8),
    (512, 512, 8),
    (1500, 128, 10),
]
# The pairs end inside a warp, and every thread has an expert, so no branch parts two barriers.
DIVIDED_WARPS = [(tokens, experts + 1, 6) for tokens in (2, 7, 21) for experts in (128, 256, 512)]


@each_way
def test_the_highest_scores_win_and_ties_go_to_the_first(backend, num_tokens):
    rng = np.random.default_rng(0)
    scores = rng.integers(-40, 1, (num_tokens, 128)).astype(np.float32)
    scores[0], others = -np.inf, rng.random(scores.shape, np.float32)
    order = np.argsort(-scores, kind="stable")[:, :8]
    for inputs in (TopKInputs(scores, 8), TopKInputs(others, 8, scores)):
        experts, weights = top_k(inputs, backend)
        np.testing.assert_array_equal(experts, order)
        np.testing.assert_array_equal(weights, np.take_along_axis(inputs.weights, order, axis=1))


@each_way
def test_nan_is_passed_on_and_still_names_real_experts(backend, num_tokens):
    logits = np.zeros((num_tokens, 128), np.float32)
    logits[0] = logits[1, 77] = np.nan
    experts, weights = top_k(TopKInputs(jnp.asarray(logits), 4, softmax=True), backend)
    assert experts[:3].tolist() == [[0, 1, 2, 3], [77, 0, 1, 2], [0, 1, 2, 3]]
    assert np.isnan(weights[:3]).all(axis=1).tolist() == [True, True, False]


@pytest.mark.parametrize("sizes", SIZES[:5], ids=str)
def test_twins_match_numpy(sizes):
    for backend in (TWIN, replace(HOPPER, twins=("routing",))):
        Problem(*sizes).check(backend)


@needs_mosaic
@pytest.mark.parametrize("sizes", [SIZES[2], SIZES[5]], ids=str)
def test_kernels_lower_for_cuda(sizes):
    problem = Problem(*sizes)
    assert_lowers(partial(problem.apply, HOPPER), *problem.arrays)


@needs_mosaic
def test_grouping_has_no_barrier_that_llvm_could_copy(monkeypatch):
    from jaxlib.mlir.dialects import gpu, llvm

    barrier, inline_asm = (mock.Mock(wraps=x) for x in (gpu.barrier, llvm.inline_asm))
    monkeypatch.setattr(gpu, "barrier", barrier)
    monkeypatch.setattr(llvm, "inline_asm", inline_asm)
    problem = Problem(*DIVIDED_WARPS[0])
    assert_lowers(partial(problem.apply, HOPPER), *problem.arrays)
    assert barrier.call_count >= 3
    assert not [call for call in inline_asm.call_args_list if "bar.sync" in call.args[2]]


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", SIZES + DIVIDED_WARPS, ids=str)
def test_kernels_match_numpy(sizes):
    for seed in range(3):
        Problem(*sizes, seed).check(HOPPER)
