"""Routers' scores for the tests of choosing and grouping, with NumPy as the oracle."""

from functools import partial

import jax
import numpy as np

from pallas_kernels.grouped_matmul import group_by_expert
from pallas_kernels.top_k import TopKInputs, top_k


class Problem:
    """Scores tie often, and favour a few experts. About a fifth of the tokens are padding."""

    def __init__(self, num_tokens, num_experts, num_choices, seed=0):
        rng, self.num_choices = np.random.default_rng(seed), num_choices
        scores = rng.integers(-40, 9, (num_tokens, num_experts)) + 40 * (
            rng.random(num_experts) < 0.05
        )
        self.scores, self.is_token = scores.astype(np.float32) / 4, rng.random(num_tokens) < 0.8
        self.arrays = self.scores, self.is_token

    def apply(self, backend, scores, is_token):
        experts, weights = top_k(TopKInputs(scores, self.num_choices, softmax=True), backend)
        # As on a device that has all but the last expert.
        groups = group_by_expert(experts, scores.shape[1] - 1, backend, is_token=is_token)
        return experts, weights, groups

    def check(self, backend):
        experts, weights, groups = jax.device_get(
            jax.jit(partial(self.apply, backend))(*self.arrays)
        )
        order = np.argsort(-self.scores, kind="stable")[:, : self.num_choices]
        np.testing.assert_array_equal(experts, order)
        terms = np.exp(np.take_along_axis(self.scores, order, axis=1).astype(np.float64))
        np.testing.assert_allclose(weights, terms / terms.sum(axis=1, keepdims=True), rtol=1e-5)

        absent = self.scores.shape[1] - 1
        has_row = self.is_token[:, None] & (experts < absent)
        rows, tokens = groups.rows[has_row], np.nonzero(has_row)[0]
        assert (groups.rows[~has_row] >= len(groups.tokens)).all()
        assert len(set(rows)) == len(rows)
        np.testing.assert_array_equal(
            groups.tile_experts[rows // groups.tile_rows], experts[has_row]
        )
        np.testing.assert_array_equal(groups.tokens[rows], tokens)
        if groups.tiles_are_alike:
            np.testing.assert_array_equal(rows % groups.tile_rows, tokens)
        elif not has_row.all():
            assert len(groups.tokens) - 1 not in rows
        # No expert is read for nothing.
        needed = -(-np.bincount(experts[has_row], minlength=absent) // groups.tile_rows)
        np.testing.assert_array_equal(
            np.bincount(groups.tile_experts, minlength=absent)[:absent], needed
        )
