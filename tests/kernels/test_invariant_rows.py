"""Roundings, sums over rows and the softmax, whose bits must not follow the shapes."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import softmax
from pallas_kernels.rounding import rounded
from pallas_kernels.row_sums import NormInputs, log_sum_exp, rms_norm
from tests.kernels.common import (
    HOPPER,
    TWIN,
    assert_lowers,
    assert_rows_close,
    needs_mosaic,
    normal,
)

# The tests' own flags turn off the optimizations that these must withstand.
optimized = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 3})


def norm_inputs(num_rows, size, dtype="bfloat16", has_weight=True, out_dtype=None):
    rng = np.random.default_rng(size)
    weight = normal(rng, dtype, size, scale=0.2) if has_weight else None
    return NormInputs(normal(rng, dtype, num_rows, size, scale=3), weight, 0.5, 1.0, out_dtype)


def exact_norm(inputs):
    x = inputs.x.astype(np.float64)
    gain = 1 if inputs.weight is None else inputs.weight.astype(np.float64) + inputs.offset
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + inputs.eps) * gain


def counts_that_differ(function, x, counts):
    whole = np.asarray(function(x))
    return [n for n in counts if np.asarray(function(x[-n:])).tobytes() != whole[-n:].tobytes()]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_rounded_product_joins_no_sum(dtype):
    a, b, c = normal(np.random.default_rng(0), dtype, 3, 1024)
    a[:2], c = (np.nan, np.inf), c.astype(np.float32)
    actual = optimized(lambda a, b, c: rounded(a * b).astype(jnp.float32) + c)(a, b, c)
    np.testing.assert_array_equal(actual, (a * b).astype(np.float32) + c)


def test_the_twin_is_right_for_any_count_of_rows():
    inputs = norm_inputs(20, 90, "float32")
    function = optimized(lambda x: rms_norm(replace(inputs, x=x), TWIN))
    assert_rows_close(function(inputs.x), exact_norm(inputs), "float32")
    assert not counts_that_differ(function, inputs.x, (1, 3))


def test_log_sum_exp_is_right():
    x = normal(np.random.default_rng(0), "float32", 5, 37, scale=30)
    expected = np.log(np.exp(x.astype(np.float64)).sum(-1, keepdims=True))
    np.testing.assert_allclose(jax.jit(log_sum_exp)(x), expected, rtol=2e-7)


def test_the_log_is_right():
    x = np.exp(np.random.default_rng(0).uniform(-60, 60, 4096) * np.linspace(0, 1, 4096) ** 4)
    x = np.append(x, np.nan).astype(np.float32)
    np.testing.assert_allclose(jax.jit(softmax.log)(x), np.log(x.astype(np.float64)), rtol=5e-7)
    assert jax.jit(softmax.log)(0.0) == -np.inf


@pytest.mark.parametrize(
    ("size", "counts"), [(1003, (3,)), pytest.param(151_936, (1, 3, 128), marks=pytest.mark.gpu)]
)
def test_log_probabilities_are_right_for_any_count_of_rows(size, counts):
    logits = normal(np.random.default_rng(0), "float32", 256, size, scale=3)

    @optimized
    def function(logits, temperature=0.7):
        return softmax.log_probabilities(logits, jnp.full(len(logits), 7), temperature)

    scaled = logits.astype(np.float64) / np.float32(0.7)
    expected = scaled[:, 7] - np.log(np.exp(scaled).sum(-1))
    np.testing.assert_allclose(function(logits), expected, rtol=1e-6, atol=1e-6)
    assert not counts_that_differ(function, logits, counts)
    as_argument = function(logits, np.full((256, 1), 0.7, np.float32))
    np.testing.assert_array_equal(as_argument, function(logits))


FORMS = [
    (576, "bfloat16", True, None),
    (2880, "bfloat16", True, None),
    (2816, "bfloat16", False, "float32"),
    (4096, "float16", True, None),
    (5376, "float32", True, None),
    (16384, "bfloat16", True, None),
]


@needs_mosaic
@pytest.mark.parametrize("form", FORMS[1:3], ids=str)
def test_the_norm_lowers(form):
    assert_lowers(partial(rms_norm, backend=HOPPER), norm_inputs(3, *form))


@needs_mosaic
def test_the_interpreted_norm_is_right(interpreter):
    inputs = norm_inputs(2, 576)
    assert_rows_close(rms_norm(inputs, HOPPER), exact_norm(inputs), "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("form", [*FORMS, (128, "bfloat16", True, "float32")], ids=str)
def test_the_norm_is_right_for_any_count_of_rows(form):
    inputs = norm_inputs(2048, *form)
    function = jax.jit(lambda x: rms_norm(replace(inputs, x=x), HOPPER))
    assert_rows_close(function(inputs.x), exact_norm(inputs), inputs.out_dtype or form[1])
    assert not counts_that_differ(function, inputs.x, (1, 24))
