"""Steps whose tokens may be taken back give what the kept tokens alone would give."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from pallas_kernels import probes
from pallas_kernels.causal_conv import ConvInputs, causal_conv
from pallas_kernels.recurrence import recur_tentatively
from tests.kernels import attention_cases, conv_cases, recurrence_cases
from tests.kernels.common import (
    HOPPER,
    PORTABLE,
    TWIN,
    assert_lowers,
    assert_rows_close,
    needs_mosaic,
)
from tests.kernels.tentative_cases import KINDS, NUM_SEQS, WHOLE, history, pad, recurrence_steps

both_rules = pytest.mark.parametrize("delta_rule", [True, False], ids=["delta", "mamba"])
both_kernels = pytest.mark.parametrize("backend", [HOPPER, PORTABLE], ids=["hopper", "portable"])


def check_recurrence(backend, shape, width, dtype, seed=0, kinds=KINDS):
    problem = recurrence_cases.Problem(WHOLE, shape, dtype, seed)
    expected, state = problem.expected()[0], None
    step = jax.jit(partial(recur_tentatively, backend=backend))
    for inputs, blank, rollback, rows, is_right in recurrence_steps(problem, width, seed, kinds):
        states, saved = state or (inputs.states, blank)
        out, *state = step(replace(inputs, states=states), saved, rollback)
        right = np.flatnonzero(is_right)
        if len(right):
            assert_rows_close(np.asarray(out)[right], expected[rows[right]], dtype, rounds=2)
    problem.batch.assert_others_untouched(problem.states, state[0])


def check_convolution(backend, channels, width, dtype, seed=0, kinds=KINDS):
    problem = conv_cases.Problem(WHOLE, channels, dtype=dtype, seed=seed)
    expected = np.concatenate([out for _, out, _, _ in problem.expected()])
    tails = np.full((problem.batch.num_slots, 3 + width, channels), np.nan, np.float32)
    for count, ragged, rollback, rows, is_right in history(seed, width, kinds):
        slots, weights = (
            pad(NUM_SEQS + 1, problem.batch.slots[:count]),
            (problem.taps, problem.bias),
        )
        inputs = ConvInputs(
            problem.x[rows], *weights, tails, slots, ragged, num_rejected=rollback.num_rejected
        )
        [out], tails = causal_conv(inputs, backend)
        if len(right := np.flatnonzero(is_right)):
            assert_rows_close(np.asarray(out)[right], expected[rows[right]], dtype)


def check_attention(backend, width, **shape):
    lengths = (width, 65), (1, 64), (width - 1, 130), (width, 700)
    problem = attention_cases.Problem(attention_cases.Case(lengths, **shape), backend)
    problem.ragged = replace(problem.ragged, tokens_per_sequence=width)
    assert_rows_close(problem.run(), problem.expected(), problem.case.dtype)


@pytest.mark.slow
@both_rules
def test_recurrence_twin_matches_numpy(delta_rule):
    check_recurrence(TWIN, (2, 6, 12, 20, delta_rule), 2 + delta_rule, "float32", delta_rule)


@pytest.mark.parametrize("seed", range(2))
def test_convolution_twin_matches_numpy(seed):
    check_convolution(TWIN, 10, 2 + 2 * seed, "float32", seed)


def test_attention_twin_matches_numpy():
    check_attention(TWIN, 3, window=100)


@needs_mosaic
@both_kernels
@pytest.mark.parametrize("kind", ["decode", "verify", "mixed"])
def test_recurrence_lowers_for_cuda(backend, kind):
    problem = recurrence_cases.Problem(WHOLE, (2, 6, 128, 128, True))
    [(*arguments, _, _)] = recurrence_steps(problem, 4, 0, [kind])
    assert_lowers(partial(recur_tentatively, backend=backend), *arguments)


@needs_mosaic
def test_interpreted_recurrence_matches_numpy(interpreter):
    check_recurrence(HOPPER, (1, 2, 64, 64, True), 5, "bfloat16", kinds=KINDS[:-2])


@needs_mosaic
def test_interpreted_convolution_matches_numpy(interpreter):
    check_convolution(HOPPER, 128, 2, "bfloat16")


@needs_mosaic
def test_interpreted_attention_matches_numpy(interpreter):
    check_attention(replace(HOPPER, num_sms=16), 3)


@pytest.mark.gpu
@both_kernels
@pytest.mark.parametrize(
    ("shape", "width"), [((16, 48, 128, 128, True), 4), ((8, 64, 128, 64, False), 6)], ids=str
)
def test_recurrence_kernel_matches_numpy(backend, shape, width):
    check_recurrence(backend, shape, width, "bfloat16")
    probe = probes.tentative_probe("bfloat16", shape[2], shape[4], width)
    assert not probes.failures([probe], backend, jax.devices()[0])


@pytest.mark.gpu
@pytest.mark.parametrize("width", [2, 4])
def test_convolution_kernel_matches_numpy(width):
    check_convolution(HOPPER, 10240, width, "bfloat16")


@pytest.mark.gpu
@both_kernels
@pytest.mark.parametrize(("shape", "width"), [(1, 4), (3, 2), (6, 16), (7, 5), (8, 4)])
def test_attention_kernel_matches_numpy(backend, shape, width):
    check_attention(backend, width, **attention_cases.SHAPES[shape])
