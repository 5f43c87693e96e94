from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.packed_matmul import PackedInputs, packed_matmul, twin, words
from tests.kernels.common import (
    HOPPER,
    TWIN,
    assert_lowers,
    assert_matmul_is_right,
    assert_rows_close,
    needs_mosaic,
)
from tests.kernels.packed_cases import FORMS, Dense, Grouped, random_packed


@pytest.fixture
def packed_interpreter(register_operands, monkeypatch):
    """Stands in for what the interpreter lacks: inline code and subnormals."""
    from pallas_kernels import _inline
    from pallas_kernels.packed_matmul import registers

    def as_bfloat16(sources, bits):
        for run, moves in sources:
            for shift, mask in moves:
                bits |= (run << shift if shift > 0 else run >> -shift) & np.uint16(mask)
        return jax.lax.bitcast_convert_type(bits, jnp.bfloat16)

    def times(values, scale):
        bits = jax.lax.bitcast_convert_type(values, jnp.uint16)
        mantissa = jnp.where(bits >> 15, -1.0, 1.0) * (bits & 0x7F) / 128
        factors = jax.lax.optimization_barrier((mantissa, jnp.float32(scale) * 2.0**-126))
        tiny = jnp.multiply(*factors).astype(values.dtype)
        return jnp.where(bits & 0x7F80, values * scale, tiny)

    monkeypatch.setattr("pallas_kernels.packed_matmul.MAX_PORTABLE_TILE", 0)
    monkeypatch.setattr(_inline, "as_bfloat16", as_bfloat16)
    monkeypatch.setattr(registers, "_times", times)


@pytest.mark.parametrize("kind", words.FIELDS)
def test_twin_words_hold_every_code_and_use_every_bit(kind):
    fields = words.FIELDS[kind]
    assert sorted(bit for bits in fields for bit in bits) == list(range(16))
    every_word = np.arange(2**16, dtype=np.uint16).reshape(-1, 64)
    codes = jax.jit(words.unpack, static_argnums=1)(every_word, kind)
    assert np.asarray(codes).max() == 2 ** len(fields[0]) - 1
    np.testing.assert_array_equal(jax.jit(words.pack, static_argnums=1)(codes, kind), every_word)


def test_twin_finds_no_nan_in_even_codes():
    every_word = np.arange(2**16, dtype=np.uint16).reshape(-1, 64) & words.EVEN_E4M3
    assert np.isfinite(np.asarray(words.unpack(every_word, "e4m3")).view(jnp.float8_e4m3fn)).all()


@pytest.mark.parametrize("form", FORMS)
def test_twin_matches_numpy(form):
    problem = Dense(form, 3, 21, 512 if "_k" in form else 320, "float32")
    assert_rows_close(problem.run(TWIN), problem.expected, "float32")


def test_twin_takes_shuffled_columns_and_large_matrices_in_bands(monkeypatch):
    monkeypatch.setattr(twin, "MAX_DEQUANTIZED", 8 * 256)
    problem, order = Dense("int4-zeros", 3, 21, 256, "float32"), np.arange(256) * 3 % 256
    x, weights = problem.arrays
    problem.arrays = x[:, order.argsort()], replace(weights, order=order)
    assert_rows_close(problem.run(TWIN), problem.expected, "float32")


def test_twin_takes_experts():
    problem = Grouped("nvfp4", 9, 20, 48, 2, "float32")
    assert_rows_close(problem.run(TWIN), problem.expected, "float32")


@needs_mosaic
@pytest.mark.parametrize("form", FORMS)
def test_kernel_lowers_for_cuda(form):
    problem = Dense(form, 200 if list(FORMS).index(form) % 2 else 1, 192, 512)
    assert_lowers(partial(problem.apply, HOPPER), *problem.arrays)


@needs_mosaic
@pytest.mark.parametrize("form", ["fp8-blocks", "nvfp4", "int8-zeros", "q4_k", "q6_k"])
def test_interpreted_kernel_matches_numpy(form, packed_interpreter):
    problem = Dense(form, 3, 64, 512 if "_k" in form else 320)
    assert_rows_close(problem.run(HOPPER), problem.expected, "bfloat16")


@needs_mosaic
def test_interpreted_kernel_splits_tokens_for_batch_invariance(packed_interpreter):
    problem = Dense("fp8-blocks", 21, 64, 128)
    assert_rows_close(problem.run(replace(HOPPER, invariant=True)), problem.expected, "bfloat16")


@needs_mosaic
def test_interpreted_kernel_takes_experts_and_refills_its_stages(packed_interpreter, monkeypatch):
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from pallas_kernels import _mosaic

    # The interpreter has accumulators only for a single warpgroup.
    def with_accumulators(work, count, *shape):
        def in_shared_memory(sums):
            own = sums.at[jax.lax.axis_index("warpgroup")]
            own[...] = jnp.zeros(own.shape)
            return work(*(own.at[index] for index in range(count)))

        sums = plgpu.SMEM((2, count, *shape), jnp.float32)
        return pl.run_scoped(in_shared_memory, sums, collective_axes="warpgroup")

    def start_product(acc, left, right):
        acc[...] += _mosaic.product(left, right)

    monkeypatch.setattr(_mosaic, "with_accumulators", with_accumulators)
    monkeypatch.setattr(_mosaic, "start_product", start_product)
    problem = Grouped("mxfp4", 1, 64, 640, 2)
    assert_rows_close(problem.run(replace(HOPPER, num_sms=1)), problem.expected, "bfloat16")


@needs_mosaic
def test_interpreted_kernel_loses_no_bits_to_a_min_that_cancels_its_codes(packed_interpreter):
    """As in real K-quants, whose mins centre the codes on zero."""
    weights, _ = random_packed("q4_k", (64, 256))
    scales, mins = (weights.scales & 0xFF) * np.uint16(0x101), weights.super_scales * 7.5
    encoding = replace(weights.encoding, zero=0)
    weights = replace(weights, encoding=encoding, scales=scales, super_mins=mins)
    exact = np.asarray(weights.dequantize("float32"))
    kernel = packed_matmul(PackedInputs(jnp.eye(256, dtype="bfloat16")[:64], weights), HOPPER).T
    rounded = exact.astype(jnp.bfloat16)
    ours, least = (np.std(np.float32(x)[:, :64] - exact[:, :64]) for x in (kernel, rounded))
    assert ours < 2 * least  # three roundings: of the scale, the product and the difference


def assert_runs_as_its_twin(problem):
    assert_matmul_is_right(problem, HOPPER, problem.expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("num_tokens", "in_size"), [(1, 5376), (24, 1856), (200, 2880)])
@pytest.mark.parametrize("form", FORMS)
def test_kernel_matches_twin(form, num_tokens, in_size):
    assert_runs_as_its_twin(Dense(form, num_tokens, 2112, 5120 if "_k" in form else in_size))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("num_tokens", "shape"), [(40, (2112, 1024)), (64, (25_408, 256)), (100, (576, 2048))], ids=str
)
@pytest.mark.parametrize("form", ["fp8-blocks", "nvfp4", "q6_k"])
def test_kernel_matches_twin_for_one_tall_tile(form, num_tokens, shape):
    assert_runs_as_its_twin(Dense(form, num_tokens, *shape))


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 12, 400])
@pytest.mark.parametrize(
    ("form", "shape"),
    [
        ("mxfp4", (2880, 2880, 2)),
        ("nvfp4", (2816, 704, 1)),
        ("nvfp4", (1856, 2688, 1)),
        ("fp8-blocks", (512, 2048, 2)),
    ],
    ids=str,
)
def test_kernel_matches_twin_for_experts(form, shape, num_tokens):
    assert_runs_as_its_twin(Grouped(form, num_tokens, *shape))
