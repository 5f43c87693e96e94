import itertools
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.adapters import Adapters
from pallas_kernels.dense_matmul import DenseInputs, Norm, dense_matmul, takes_adapters
from pallas_kernels.low_rank import LowRankInputs, adapt
from tests.kernels.common import (
    HOPPER,
    TWIN,
    assert_lowers,
    assert_rows_close,
    needs_mosaic,
    normal,
)

QKV, GATED = (4096, 1024, 1024), (12_288, 12_288)
FEW_SMS = replace(HOPPER, num_sms=8)


def mix_halves(first, second):
    return first - 2 * second


class Problem:
    """The second of two layers. A slot that no token uses holds NaN, if there is one."""

    def __init__(self, num_tokens, num_slots, parts, in_size, extras="", rank=16, dtype="bfloat16"):
        rng, out_size, width = np.random.default_rng(in_size), sum(parts), num_slots * rank
        draw, self.dtype = partial(normal, rng, dtype), dtype
        x, weights = draw(num_tokens, in_size), draw(out_size, in_size, scale=in_size**-0.5)
        a = draw(2, 1, len(parts), width, in_size, scale=in_size**-0.5)
        b = draw(2, 1, out_size, width, scale=rank**-0.5)
        factors = rng.uniform(0.5, 1.5, (2, 1, 1 + num_slots, out_size)).astype(np.float32)
        ids = np.resize([num_slots, 0, *range(2, num_slots)], num_tokens).astype(np.int32)
        factors[:, :, 0] = 1
        if num_slots > 1:
            a[..., :rank, :] = factors[:, :, 1] = np.nan
        adapters = Adapters(a, b, factors, np.ones(1, np.int32), ids, parts, rank)
        self.inputs, wide = DenseInputs(x, weights, adapters=adapters), x.astype(np.float32)
        if "norm" in extras:
            self.inputs = replace(self.inputs, norm=Norm(gains := draw(in_size), eps=0.5))
            wide *= gains / np.sqrt((wide * wide).mean(1, keepdims=True) + 0.5)
        y = wide @ weights.astype(np.float32).T
        for token in np.flatnonzero(ids):
            own = slice((ids[token] - 1) * rank, ids[token] * rank)
            pairs = zip(a[1, 0, :, own], np.split(b[1, 0, :, own], np.cumsum(parts)), strict=False)
            added = [up.astype("f4") @ (down.astype("f4") @ wide[token]) for down, up in pairs]
            y[token] = factors[1, 0, ids[token]] * (y[token] + np.concatenate(added))
        if "bias" in extras:
            self.inputs = replace(self.inputs, bias=draw(out_size))
            y += self.inputs.bias
        if "gating" in extras:
            self.inputs, y = replace(self.inputs, gating=mix_halves), mix_halves(*np.hsplit(y, 2))
        if "residual" in extras:
            self.inputs = replace(self.inputs, residual=draw(*y.shape))
            y += self.inputs.residual
        if "float32" in extras:
            self.inputs = replace(self.inputs, out_dtype=jnp.float32)
        self.expected = y

    def check(self, multiply, backend):
        actual = jax.jit(partial(multiply, backend))(self.inputs)
        assert_rows_close(actual, self.expected, self.dtype)


def apart(backend, inputs):
    x = inputs.norm(inputs.x) if inputs.norm else inputs.x
    y = dense_matmul(DenseInputs(x, inputs.weights, out_dtype=inputs.out_dtype), TWIN)
    rest = inputs.adapters, inputs.bias, inputs.residual, inputs.gating
    return adapt(LowRankInputs(x, y, *rest), backend)


def fused(backend, inputs):
    assert takes_adapters(inputs, backend)
    return dense_matmul(inputs, backend)


@pytest.mark.parametrize(("parts", "extras"), [((9, 2, 5), "bias residual"), ((7, 7), "gating")])
def test_twin_matches_numpy(parts, extras):
    Problem(11, 4, parts, 20, extras, 3, "float32").check(apart, TWIN)


@needs_mosaic
@pytest.mark.parametrize(
    ("multiply", "case"),
    [
        (apart, (64, 8, QKV, 512, "bias")),
        (apart, (520, 4, GATED, 256, "gating", 64)),
        (fused, (1, 2, GATED, 512, "norm gating")),
        (fused, (32, 1, (25_344,), 512, "norm float32", 32)),
    ],
)
def test_kernels_lower(multiply, case):
    assert_lowers(partial(multiply, HOPPER), Problem(*case).inputs)


@needs_mosaic
@pytest.mark.parametrize(
    "case", [(8, 2, QKV, 64), (1, 1, QKV, 64, "", 64), (1, 1, (8192, 32), 64), (64, 1, QKV, 64)]
)
def test_the_dense_kernel_declines_several_slots_high_ranks_and_narrow_parts(case):
    assert not takes_adapters(Problem(*case).inputs, HOPPER)


@needs_mosaic
@pytest.mark.slow
@pytest.mark.parametrize(
    ("multiply", "case"),
    [
        (apart, (72, 3, (100, 20, 8), 320, "bias residual")),
        (apart, (3, 4, (64, 64), 128, "gating")),
        (fused, (1, 3, (256, 128, 144), 384, "bias residual")),
        (fused, (8, 1, (264, 264), 384, "norm gating")),
    ],
)
def test_interpreted_kernels_match_numpy(multiply, case, register_operands):
    Problem(*case).check(multiply, FEW_SMS)


# Bands that cross parts; stages that are filled again; a last stage that is half empty.
SHAPES = [
    (QKV, 4096, "norm bias"),
    ((2880, 2880), 2880, "norm gating"),
    ((4096,), 12_288, "residual"),
    ((25_344,), 320, "norm float32"),
]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "shape"),
    [
        *zip([(64, 8, 16), (3, 3, 16), (520, 4, 64), (16, 1, 32)], SHAPES, strict=True),
        ((24, 2, 16), ((2048, 1024, 32, 32), 512, "")),
    ],
)
def test_kernels_match_numpy_on_the_gpu(sizes, shape):
    Problem(*sizes[:2], *shape, sizes[2]).check(apart, HOPPER)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "shape"), list(zip(itertools.cycle([(1, 8, 16), (32, 1, 32), (3, 1, 16)]), SHAPES))
)
def test_the_dense_kernel_adds_an_adapter_on_the_gpu(sizes, shape):
    Problem(*sizes[:2], *shape, sizes[2]).check(fused, HOPPER)
