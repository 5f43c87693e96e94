from functools import partial

import numpy as np
import pytest

from pallas_kernels.causal_conv import causal_conv, convolve_from_zero
from tests.kernels.common import (
    HOPPER,
    TWIN,
    SlottedBatch,
    assert_lowers,
    assert_rows_close,
    needs_mosaic,
    normal,
    random_lengths,
)

DECODE = ((1, 0), (1, 1), (1, 900))
MIXED = ((1, 7), (2, 0), (2, 3), (16, 0), (17, 5), (1, 0), (35, 2), (3, 9))
both_kinds = pytest.mark.parametrize("lengths", [DECODE, MIXED], ids=["decode", "mixed"])


class Problem:
    def __init__(self, lengths, channels, bias=True, num_taps=4, dtype="bfloat16", seed=0):
        rng, self.dtype = np.random.default_rng(seed), dtype
        self.batch = batch = SlottedBatch(lengths, rng)
        self.x = normal(rng, dtype, batch.num_tokens, channels)
        self.taps = normal(rng, dtype, num_taps, channels, scale=0.5)
        self.bias = normal(rng, dtype, channels) if bias else None
        self.tails = normal(rng, "float32", batch.num_slots, num_taps - 1, channels)
        batch.poison([self.x], self.tails)
        self.arrays = self.x, self.taps, self.bias, self.tails, *batch.arrays

    def function(self, backend):
        return partial(causal_conv, backend=backend, decode=self.batch.decode)

    def expected(self):
        for tokens, slot, continues in self.batch.sequences():
            tail = self.tails[slot] if continues else np.zeros(self.tails.shape[1:])
            inputs = np.concatenate([tail, self.x[tokens].astype(np.float64)])
            windows = np.lib.stride_tricks.sliding_window_view(inputs, len(self.taps), axis=0)
            total = (windows * self.taps.astype(np.float64).T).sum(-1)
            total += 0 if self.bias is None else self.bias.astype(np.float64)
            yield tokens, total / (1 + np.exp(-total)), slot, inputs[-len(tail) :]

    def check(self, backend):
        out, tails = map(np.asarray, self.function(backend)(*self.arrays))
        self.batch.assert_others_untouched(self.tails, tails)
        for tokens, expected, slot, tail in self.expected():
            assert_rows_close(out[tokens], expected, self.dtype)
            np.testing.assert_array_equal(tails[slot], tail)
        return out[: self.batch.num_owned]


@pytest.mark.parametrize("seed", range(6))
def test_twin_matches_numpy(seed):
    Problem(random_lengths(seed, 8), 10, seed % 2, 2 + seed % 4, "float32", seed).check(TWIN)


def test_whole_sequences_match_numpy():
    problem = Problem(((9, 0), (9, 0)), 10, dtype="float32")
    out = convolve_from_zero(problem.x[:18].reshape(2, 9, 10), problem.taps, problem.bias)
    assert_rows_close(out, [expected for _, expected, _, _ in problem.expected()], "float32")


@needs_mosaic
@both_kinds
@pytest.mark.parametrize(("channels", "bias"), [(10240, False), (384, True)])
def test_kernel_lowers_for_cuda(lengths, channels, bias):
    problem = Problem(lengths, channels, bias)
    assert_lowers(problem.function(HOPPER), *problem.arrays)


@needs_mosaic
@both_kinds
def test_interpreted_kernel_matches_numpy(lengths, interpreter):
    Problem(lengths, 128).check(HOPPER)


@pytest.mark.gpu
@both_kinds
@pytest.mark.parametrize(
    ("channels", "bias"), [(10240, False), (8192, False), (6144, True), (384, True)]
)
def test_kernel_matches_twin(lengths, channels, bias):
    problem = Problem(lengths, channels, bias)
    assert_rows_close(problem.check(HOPPER), problem.check(TWIN), problem.dtype)
