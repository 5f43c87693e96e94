"""The kernels without wgmma, on the problems of the Hopper kernels' tests."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.causal_conv import causal_conv
from pallas_kernels.recurrence import recur
from tests.kernels import attention_cases as attention
from tests.kernels import conv_cases as conv
from tests.kernels import grouped_cases as grouped
from tests.kernels import recurrence_cases as recurrence
from tests.kernels import routing_cases as routing
from tests.kernels.attention_cases import Case, Problem
from tests.kernels.common import (
    PORTABLE,
    TWIN,
    assert_lowers,
    assert_matmul_is_right,
    assert_rows_close,
    needs_mosaic,
)
from tests.kernels.packed_cases import FORMS, Dense, Grouped
from tests.support.exhaustive import in_ci

pytestmark = needs_mosaic

SPLIT, UNSPLIT = replace(PORTABLE, num_sms=1000), replace(PORTABLE, num_sms=1)
CARDS = {"RTX 4090": (8, 9), "RTX PRO 6000": (12, 0), "GB10": (12, 1)}
DECODE, MIXED, SCALED = attention.DECODE, attention.MIXED, attention.SCALED


@pytest.fixture
def lower_for(monkeypatch):
    """Makes Mosaic keep to a card's instructions and shared memory, whatever runs the result."""
    from jax.experimental.mosaic.gpu import core, utils

    def choose(card):
        monkeypatch.setattr(utils, "_infer_arch", lambda: CARDS[card])
        monkeypatch.setattr(core, "_SMEM_SIZE_BOUND", 99 * 1024)
        jax.clear_caches()

    yield choose
    jax.clear_caches()


@pytest.fixture
def portable_interpreter(interpreter, monkeypatch):
    """Stands in for inline code. Copies arrive at once, so only a GPU tests the waits."""
    from jax.experimental import pallas as pl

    from pallas_kernels import _inline

    def start_copy(source, target, first=0, count=None, panel=None, column=None):
        rows, width = source[...].reshape(source.shape[0], -1, source.shape[-1]), target.shape[1]
        if column is not None:
            rows = rows.at[..., column + jnp.arange(width)].get(mode="fill", fill_value=0)
        index = jnp.arange(target.shape[0] // rows.shape[1] + 1)
        wanted = index < (target.shape[0] if count is None else count)
        taken = rows.at[first + index].get(mode="fill")  # NaN, past the end
        taken = jnp.where(wanted[:, None, None], taken, jnp.zeros_like(taken))
        target[...] = taken.reshape(-1, target.shape[1])[: target.shape[0]]

    def copy_out(source, target, first, count):
        num_rows = target.shape[1]

        def copy(index, _):
            target[first + index] = source[pl.ds(index * num_rows, num_rows)]

        jax.lax.fori_loop(0, count, copy, None)

    def add_product(acc, left, right):
        return acc + jnp.dot(left, right, preferred_element_type=jnp.float32)

    for function in (start_copy, copy_out, add_product):
        monkeypatch.setattr(_inline, function.__name__, function)
    for name in ("commit", "wait", "barrier"):
        monkeypatch.setattr(_inline, name, lambda *_: None)


def with_arrays(problem):
    if isinstance(problem, Problem):
        return problem.attend, problem.inputs
    if hasattr(problem, "apply"):
        return partial(problem.apply, PORTABLE), *problem.arrays
    operation = causal_conv if isinstance(problem, conv.Problem) else recur
    return partial(operation, backend=PORTABLE), problem.inputs


# Those that need the most shared memory.
LARGEST = {
    "attention": lambda: Problem(Case(((2, 9),), 2, 1, 512, 5, sinks=True, **SCALED), PORTABLE),
    "spans": lambda: Problem(Case(((2, 9),), 2, 1, window=5, spans=((0, 7, 9),)), PORTABLE),
    "grouped": lambda: grouped.Problem(200, (2, 64, 64, True)),
    "packed": lambda: Dense("q8_0", 100, 128, 128),
    "recurrence": lambda: recurrence.Problem(((2, 1),), (1, 1, 128, 64, True)),
    "routing": lambda: routing.Problem(70, 128, 8),
    "convolution": lambda: conv.Problem(conv.DECODE, 128),
}


@pytest.mark.parametrize("card", in_ci(["RTX 4090", "RTX PRO 6000"], ["GB10"]))
def test_kernels_lower_for(card, lower_for):
    lower_for(card)
    for make in LARGEST.values():
        assert_lowers(*with_arrays(make()))


def test_interpreted_attention_matches_numpy(portable_interpreter):
    case = Case(((1, 70), (5, 140)), 3, 1, window=70, sinks=True, padding=0)
    problem = Problem(case, SPLIT)
    assert_rows_close(problem.run(), problem.expected(), case.dtype)


@pytest.mark.parametrize("window", in_ci([40], [0]))
def test_interpreted_attention_matches_numpy_with_spans(window, portable_interpreter):
    case = Case(((17, 72),), 10, 1, window=window, padding=0, spans=((0, 55, 58), (0, 59, 70)))
    problem = Problem(case, SPLIT if window else UNSPLIT)
    assert_rows_close(problem.run(), problem.expected(), case.dtype)


def test_interpreted_grouped_matmul_matches_numpy(portable_interpreter):
    problem = grouped.Problem(1, (2, 64, 320, True), num_experts=3, num_choices=1)
    assert_rows_close(problem.run(PORTABLE), problem.expected(), problem.dtype)


def test_interpreted_recurrence_matches_numpy(interpreter):
    problem = recurrence.Problem(((1, 0), (6, 3)), (1, 1, 64, 64, True))
    problem.assert_close(problem.run(PORTABLE), problem.expected())


@pytest.fixture(params=["native", "ada"])
def on_gpu(request, lower_for):
    """Newer cards can run what Mosaic emits for Ada, which has no stmatrix, for example."""
    if request.param == "ada":
        lower_for("RTX 4090")


ATTENTION_CASES = [
    *attention.REAL_SHAPES,
    Case((*DECODE, *[(1, 1000)] * 40), 32, 8, 128, fp8=True),
    Case(MIXED, 32, 8, 128, window=200, chunked=True, **SCALED),
    Case(MIXED, 7, 1, 192, dtype="float16", **SCALED),
    Case(MIXED, 12, 2, 256, fp8=True),
    Case(DECODE, 4, 2, 320, window=100),
    Case(MIXED, 16, 2, 512, sinks=True, **SCALED),
]


@pytest.mark.gpu
@pytest.mark.parametrize("case", ATTENTION_CASES, ids=str)
def test_attention_matches_twin(case, on_gpu):
    for backend in (SPLIT, UNSPLIT):
        attention.check_on_gpu(Problem(case, backend))


@pytest.mark.gpu
def test_attention_matches_twin_with_spans():
    case = Case(MIXED, 4, 2, 256, window=100, spans=attention.SPANS)
    attention.check_on_gpu(Problem(case, SPLIT))


@pytest.mark.gpu
def test_attention_at_extremes():
    attention.check_fp8_infinities(PORTABLE)
    attention.check_on_gpu(Problem(Case(((20, 50_001),), heads=8, dim=128, padding=0), PORTABLE))
    beyond_32_bits = Problem(Case(MIXED, 32, 8, 128), PORTABLE, first_page=33_000)
    attention.check_on_gpu(beyond_32_bits)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("num_tokens", "shape", "dtype"),
    [
        (1, (2, 704, 2816, False), "bfloat16"),
        (20, (1, 2816, 704, True), "float16"),
        (400, (1, 1856, 704, True), "bfloat16"),
        (400, (2, 512, 64, True), "bfloat16"),
    ],
    ids=str,
)
def test_grouped_matmul_matches_twin(num_tokens, shape, dtype, on_gpu):
    problem = grouped.Problem(num_tokens, shape, num_experts=5, num_choices=2, dtype=dtype)
    assert_matmul_is_right(problem, PORTABLE, problem.expected())


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_packed_matmul_matches_twin(form, on_gpu):
    for num_tokens, in_size in [(1, 5376), (24, 1856), (200, 576)]:
        problem = Dense(form, num_tokens, 704, in_size + -in_size % 256 * ("_k" in form))
        assert_matmul_is_right(problem, PORTABLE, problem.expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "sizes"),
    [
        ("mxfp4", (1, 320, 2880, 2)),
        ("nvfp4", (400, 704, 704, 1)),
        ("fp8-blocks", (400, 512, 512, 2)),
    ],
    ids=str,
)
def test_packed_experts_match_twin(form, sizes, on_gpu):
    problem = Grouped(form, *sizes)
    assert_matmul_is_right(problem, PORTABLE, problem.expected)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4, 12, 128, 128, True), (2, 8, 64, 64, False)], ids=str)
def test_recurrence_matches_twin(shape, on_gpu):
    many = tuple((1 + n % 3 * 11, n % 2) for n in range(50))
    for lengths in (recurrence.DECODE, recurrence.MIXED, many):
        problem = recurrence.Problem(lengths, shape)
        actual = problem.run(PORTABLE)
        problem.assert_close(actual, problem.expected())
        problem.assert_close(actual, problem.run(TWIN))
        jax.tree.map(np.testing.assert_array_equal, actual, problem.run(PORTABLE))


@pytest.mark.gpu
@conv.both_kinds
def test_convolution_matches_twin(lengths, on_gpu):
    problem = conv.Problem(lengths, 6144)
    assert_rows_close(problem.check(PORTABLE), problem.check(TWIN), problem.dtype)
