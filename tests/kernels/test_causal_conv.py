from functools import partial

import pytest

from pallas_kernels.causal_conv import causal_conv, convolve_from_zero
from tests.kernels.common import (
    HOPPER,
    TWIN,
    assert_lowers,
    assert_rows_close,
    needs_mosaic,
    random_lengths,
)
from tests.kernels.conv_cases import Problem, both_kinds


@pytest.mark.parametrize("seed", range(6))
def test_twin_matches_numpy(seed):
    Problem(
        random_lengths(seed, 8), 10, seed % 2, 2 + seed % 4, "float32", seed, 5 * (seed > 2)
    ).check(TWIN)


def test_twin_takes_two_tokens_per_sequence():
    problem = Problem(((2, 0), (2, 1), (2, 9)), 10, dtype="float32")
    assert problem.inputs.ragged.tokens_per_sequence == 2
    problem.check(TWIN)


def test_whole_sequences_match_numpy():
    problem = Problem(((9, 0), (9, 0)), 10, dtype="float32")
    out = convolve_from_zero(problem.x[:18].reshape(2, 9, 10), problem.taps, problem.bias)
    assert_rows_close(out, [expected for _, expected, _, _ in problem.expected()], "float32")


@needs_mosaic
@both_kinds
@pytest.mark.parametrize(("channels", "bias", "head_dim"), [(10240, False, 128), (384, True, 0)])
def test_kernel_lowers_for_cuda(lengths, channels, bias, head_dim):
    problem = Problem(lengths, channels, bias, head_dim=head_dim)
    assert_lowers(partial(causal_conv, backend=HOPPER), problem.inputs)


@needs_mosaic
@both_kinds
@pytest.mark.parametrize("head_dim", [32, 64], ids=["a warp's", "another size"])
def test_interpreted_kernel_matches_numpy(lengths, head_dim, interpreter, monkeypatch):
    def warp_sum(x, layout):
        return x.reshape(4, -1).sum(axis=1).repeat(len(x) // 4)

    monkeypatch.setattr("pallas_kernels._inline.warp_sum", warp_sum)
    Problem(lengths, 256, head_dim=head_dim).check(HOPPER)


@pytest.mark.gpu
@both_kinds
@pytest.mark.parametrize(
    ("channels", "bias", "head_dim"),
    [(10240, False, 128), (8192, False, 64), (512, False, 64), (6144, True, 0), (384, True, 0)],
)
def test_kernel_matches_twin(lengths, channels, bias, head_dim):
    problem = Problem(lengths, channels, bias, head_dim=head_dim)
    assert_rows_close(problem.check(HOPPER), problem.check(TWIN), problem.dtype)
