import itertools
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx

from jaxllm.layers.deferred import Normed
from jaxllm.layers.linear import Linear
from pallas_kernels.dense_matmul import DenseInputs, Norm, dense_matmul
from tests.kernels.common import (
    HOPPER,
    TWIN,
    assert_lowers,
    assert_rows_close,
    needs_mosaic,
    normal,
)

EXTRAS = ["", "norm", "norm gating", "bias residual", "norm bias gating residual"]


class Problem:
    def __init__(self, num_tokens, out_size, in_size, extras, dtype="bfloat16"):
        draw = partial(normal, np.random.default_rng(in_size), dtype)
        x, weights = (
            draw(num_tokens, in_size, scale=3),
            draw(out_size, in_size, scale=in_size**-0.5),
        )
        self.arrays, self.gating, y = {"x": x, "weights": weights}, None, x.astype(np.float32)
        if "norm" in extras:
            self.arrays["norm"] = norm = Norm(draw(in_size, scale=0.3), eps=0.5, offset=1.0)
            y *= (1 + norm.weight.astype(np.float32)) / np.sqrt(
                (y * y).mean(1, keepdims=True) + 0.5
            )
        y = y @ weights.astype(np.float32).T
        if "bias" in extras:
            self.arrays["bias"] = draw(out_size)
            y += self.arrays["bias"].astype(np.float32)
        if "gating" in extras:
            self.gating, y = mix_halves, mix_halves(*np.split(y, 2, axis=1))
        if "residual" in extras:
            self.arrays["residual"] = draw(*y.shape)
            y += self.arrays["residual"].astype(np.float32)
        self.expected, self.dtype = y, dtype

    def apply(self, backend, arrays, out_dtype=None):
        return dense_matmul(DenseInputs(**arrays, gating=self.gating, out_dtype=out_dtype), backend)

    def check(self, backend, **options):
        actual = jax.jit(partial(self.apply, backend, **options))(self.arrays)
        assert_rows_close(actual, self.expected, self.dtype)


def mix_halves(first, second):
    return first - 2 * second


@pytest.mark.parametrize("extras", EXTRAS)
def test_twin_matches_numpy(extras):
    Problem(3, 22, 50, extras, "float32").check(TWIN)


def test_one_token_scaled_after_the_twin_matches_numpy():
    problem, layer = Problem(1, 96, 128, "norm bias gating"), Linear(128, 96, "bfloat16", True)
    x, weights, norm, bias = jax.device_put(list(problem.arrays.values()))
    layer.weight, layer.bias, layer.backend = nnx.Param(weights), nnx.Param(bias), HOPPER
    step = jax.jit(lambda x: layer.gated(Normed(x, norm), problem.gating, layer))
    assert "optimization_barrier" in step.lower(x).as_text()
    assert_rows_close(step(x), problem.expected, "bfloat16")


@needs_mosaic
@pytest.mark.parametrize(("num_tokens", "extras"), [(1, EXTRAS[-1]), (24, "")])
def test_kernel_lowers(num_tokens, extras):
    problem = Problem(num_tokens, 5760, 2880, extras)
    assert_lowers(partial(problem.apply, HOPPER), problem.arrays)


@needs_mosaic
def test_interpreted_kernel_overlaps_bands_and_refills_its_stages(register_operands):
    Problem(3, 528, 448, EXTRAS[-1]).check(replace(HOPPER, num_sms=3))


@pytest.mark.gpu
@pytest.mark.parametrize(("num_tokens", "extras"), list(itertools.product([1, 3, 8, 32], EXTRAS)))
def test_kernel_matches_numpy_on_the_gpu(num_tokens, extras):
    # Bands that overlap; a last stage that is half empty; fewer stages than fit; several waves.
    sizes = [(5776, 2880), (528, 64), (60_000, 320), (4096, 4096)]
    out_size, in_size = sizes[(num_tokens + EXTRAS.index(extras)) % len(sizes)]
    Problem(num_tokens, out_size, in_size, extras).check(HOPPER)


@pytest.mark.gpu
def test_float16_and_float32_results_on_the_gpu():
    Problem(2, 1024, 576, EXTRAS[-1], "float16").check(HOPPER)
    Problem(16, 49_152, 576, "norm").check(HOPPER, out_dtype="float32")
