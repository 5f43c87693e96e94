"""FP8 activations, against NumPy with the same rounding."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.dense_matmul import Norm
from pallas_kernels.experts import Stage, run_experts
from pallas_kernels.fp8_matmul import Fp8Inputs, fp8_matmul, quantize, twin
from tests.kernels.common import (
    HOPPER,
    TWIN,
    assert_lowers,
    assert_rows_close,
    needs_mosaic,
    normal,
)
from tests.kernels.packed_cases import FP8, mix_parts, random_packed

ON_TWIN, ON_HOPPER = (replace(x, fp8_activations=True) for x in (TWIN, HOPPER))
BACKENDS = [
    pytest.param(ON_TWIN, id="twin"),
    pytest.param(ON_HOPPER, id="kernel", marks=pytest.mark.gpu),
]
dequantize = jax.jit(twin.dequantize)


def rounded(x):
    groups = x.astype(np.float32).reshape(len(x), -1, 128)
    peaks = np.maximum(np.abs(groups).max(axis=-1, keepdims=True), np.float32(1e-10))
    return ((groups * (448 / peaks)).astype(FP8).astype(np.float32) * peaks / 448).reshape(x.shape)


def random_weights(form, shape, seed=0):
    """With one scale for each square of 128, or for each row."""
    weights, values = random_packed(form, shape, seed)
    if weights.scales is not None:
        squares = weights.scales[..., ::128].repeat(128, axis=-1)
        values = values * (squares / weights.scales).mT.repeat(128, -1)[..., : shape[-1]]
        weights = replace(weights, scales=squares)
    return replace(weights, takes_fp8=True), values


def uneven_rows(num_tokens, size):
    rng = np.random.default_rng(num_tokens)
    gains = 10 ** rng.uniform(-1, 1, (num_tokens, size // 128)).repeat(128, axis=1)
    return (normal(rng, "float32", num_tokens, size) * gains).astype(jnp.bfloat16)


def assert_rounded_once(actual, exact):
    """E4M3 has four significant bits, and subnormals down to 2 ** -9 of a scale."""
    peaks = np.abs(exact).reshape(len(exact), -1, 128).max(axis=-1).repeat(128, axis=1)
    # The second term also covers the error of `exact`'s own computation in bfloat16.
    assert (np.abs(actual - exact) <= np.abs(exact) / 16 + peaks / 128).all()
    assert np.linalg.norm(actual - exact) < 0.03 * np.linalg.norm(exact)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("num_tokens", [3, 200])
def test_quantizing_rounds_to_the_nearest_code_and_keeps_bad_values_in_their_row(
    backend, num_tokens
):
    x = uneven_rows(num_tokens, 384)
    x[0, :128], x[1, 5], x[2, 300] = 0, np.nan, np.inf
    actual = np.asarray(dequantize(quantize(x, backend)))
    is_finite = np.isfinite(actual).all(axis=1)
    assert np.flatnonzero(~is_finite).tolist() == [1, 2]
    exact, expected = x[is_finite].astype(np.float32), rounded(x[is_finite])
    # A tie may go either way.
    excess = np.abs(actual[is_finite] - exact) - np.abs(expected - exact)
    assert (excess <= 1e-5 * np.abs(exact)).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_quantizing_applies_a_norm_first(backend):
    x, weight = uneven_rows(203, 384), normal(np.random.default_rng(0), "bfloat16", 384, scale=0.3)
    x[-1, 5], wide = np.nan, x.astype(np.float64)
    actual = np.asarray(dequantize(quantize(x, backend, Norm(weight, 0.5, 1.0))))
    exact = wide / np.sqrt((wide**2).mean(axis=1, keepdims=True) + 0.5) * (np.float64(weight) + 1)
    assert_rounded_once(actual[:-1], exact[:-1])
    assert np.isnan(actual[-1]).all()


class Dense:
    def __init__(self, form, num_tokens, out_size, in_size, gated, has_bias):
        weights, values = random_weights(form, ((1 + gated) * out_size, in_size))
        rows = jax.jit(twin.quantize)(uneven_rows(num_tokens, in_size))
        product = np.asarray(dequantize(rows)) @ values.T
        bias = normal(np.random.default_rng(0), "float32", len(values), scale=product.std())
        product += bias * has_bias
        self.expected = mix_parts(*np.split(product, 2, axis=1)) if gated else product
        activation = mix_parts if gated else None
        self.inputs = Fp8Inputs(
            rows, weights, bias if has_bias else None, None, activation, "bfloat16"
        )

    def check(self, backend):
        run = jax.jit(partial(fp8_matmul, backend=backend))
        actual = np.asarray(run(self.inputs))
        assert_rows_close(actual, self.expected, "bfloat16")
        assert (actual == np.asarray(run(self.inputs))).all(), "a result that moves is a race"
        residual = actual[::-1].copy()
        added = run(replace(self.inputs, residual=residual))
        assert_rows_close(added, np.float32(residual) + np.float32(actual), "bfloat16")
        if self.inputs.activation:
            rows = run(replace(self.inputs, out_dtype=None))
            assert_rounded_once(np.asarray(dequantize(rows)), self.expected)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("form", ["fp8-blocks", "fp8-rows"])
def test_twin_matches_numpy(form, gated):
    Dense(form, 70, 256, 384, gated, has_bias=gated).check(ON_TWIN)


# Tokens, output size, input size, gated, bias. They split columns, and have one or two lanes.
SIZES = [
    (100, 1152, 4224, False, True),
    (72, 384, 2048, True, True),
    (2048, 2176, 1024, False, False),
    (2008, 2048, 2048, False, False),
    (1030, 3200, 2048, True, True),
]


@needs_mosaic
@pytest.mark.parametrize("sizes", SIZES[1:], ids=str)
def test_kernel_lowers_for_cuda(sizes):
    inputs = Dense("fp8-blocks", *sizes).inputs
    inputs = replace(inputs, out_dtype=None if inputs.activation else "float16")
    if not inputs.activation:
        inputs = replace(inputs, residual=np.zeros(sizes[:2], np.float16))
    assert_lowers(partial(fp8_matmul, backend=ON_HOPPER), inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("form", ["fp8-blocks", "fp8-rows"])
def test_kernel_matches_numpy(form, sizes):
    Dense(form, *sizes).check(ON_HOPPER)


@pytest.mark.gpu
def test_a_long_sum_keeps_the_bits_of_float32():
    """The tensor cores alone would stop adding terms that are small beside the total."""
    weights, values = random_weights("fp8-rows", (128, 16_384))
    weights = replace(weights, words=weights.words & 0x7F7F)
    rows = jax.jit(twin.quantize)(np.abs(uneven_rows(128, 16_384)))
    actual = fp8_matmul(Fp8Inputs(rows, weights, None, None, None, "float32"), ON_HOPPER)
    np.testing.assert_allclose(actual, np.asarray(dequantize(rows)) @ np.abs(values).T, rtol=2e-3)


class Experts:
    """The last token is padding, and holds NaN."""

    def __init__(self, form, num_tokens, size, width):
        # The inputs need no rounding, since a tie would change every one of a row's hidden values.
        rng = np.random.default_rng(0)
        codes = normal(rng, "float32", num_tokens, size, scale=100).clip(-448, 448).astype(FP8)
        codes[:, ::128] = 448
        gains = 2.0 ** rng.integers(-9, -5, (num_tokens, size // 128)).repeat(128, axis=1)
        self.x = (codes.astype(np.float32) * gains).astype(jnp.bfloat16)
        self.ids = rng.random((num_tokens, 5)).argsort()[:, :2].astype(np.int32)
        self.x[-1], self.ids[-1], self.shares = np.nan, 5, rng.random(self.ids.shape, np.float32)
        up, self.up = random_weights(form, (5, 2, width, size))
        down, self.down = random_weights(form, (5, 1, size, width), seed=1)
        self.arrays = self.x, self.ids, self.shares, up, down

    def apply(self, backend, x, ids, shares, up, down):
        stages = Stage(up, None, mix_parts), Stage(down, None, None)
        return run_experts(x, ids, shares, stages, backend)[:-1]

    def expected(self, round_):
        out = np.zeros(self.x.shape, np.float32)
        for expert, (up, [down]) in enumerate(zip(self.up, self.down, strict=True)):
            tokens, choices = np.nonzero(self.ids == expert)
            hidden = round_(mix_parts(*(round_(self.x[tokens]) @ up.mT)))
            out[tokens] += hidden @ down.T * self.shares[tokens, choices, None]
        return out[:-1]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("form", "width"), [("fp8-blocks", 256), ("fp8-rows", 1024)])
def test_experts_round_as_numpy_does(backend, form, width):
    problem = Experts(form, 400, 384, width)
    actual = np.asarray(jax.jit(partial(problem.apply, backend))(*problem.arrays))
    alike, plain = (problem.expected(x) for x in (rounded, np.float32))
    # Not much closer, since a hidden value beside a tie may round the other way.
    assert np.linalg.norm(actual - alike) < np.linalg.norm(plain - alike) / 4
    assert_rows_close(actual, alike, "bfloat16", rounds=2)


@needs_mosaic
def test_experts_lower_for_cuda():
    problem = Experts("fp8-blocks", 400, 384, 256)
    assert_lowers(partial(problem.apply, ON_HOPPER), *problem.arrays)
