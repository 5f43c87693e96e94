from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from pallas_kernels.recurrence import recur, recur_from_zero
from tests.kernels.common import (
    HOPPER,
    PORTABLE,
    TWIN,
    assert_lowers,
    assert_rows_close,
    needs_mosaic,
    random_lengths,
)
from tests.kernels.recurrence_cases import DECODE, MIXED, Problem

# Groups, heads, key size, value size, delta rule.
REAL_SHAPES = {
    "qwen3.6-27b": (16, 48, 128, 128, True),
    "qwen3.6-35b": (16, 32, 128, 128, True),
    "nemotron-3-nano": (8, 64, 128, 64, False),
}
both_rules = pytest.mark.parametrize("delta_rule", [True, False], ids=["delta", "mamba"])


@pytest.mark.slow
@both_rules
@pytest.mark.parametrize("seed", range(5))
def test_twin_matches_numpy(seed, delta_rule):
    problem = Problem(random_lengths(seed, 150), (2, 6, 12, 20, delta_rule), "float32", seed)
    problem.assert_close(problem.run(TWIN), problem.expected())


@both_rules
def test_twin_takes_three_tokens_per_sequence(delta_rule):
    problem = Problem(((3, 0), (3, 1), (3, 9)), (2, 6, 12, 20, delta_rule), "float32")
    assert problem.inputs.ragged.tokens_per_sequence == 3
    problem.assert_close(problem.run(TWIN), problem.expected())


@both_rules
def test_whole_sequences_match_numpy(delta_rule):
    problem = Problem(((200, 0), (200, 0)), (2, 6, 12, 20, delta_rule), "float32")
    inputs = jax.tree.map(lambda x: x[:400].reshape(2, 200, *x.shape[1:]), problem.by_token)
    out = recur_from_zero(inputs, delta_rule, max_span_chunks=2).reshape(400, 6, 20)
    assert_rows_close(out, problem.expected()[0], "float32")


@needs_mosaic
@pytest.mark.parametrize("lengths", [DECODE, MIXED], ids=["decode", "mixed"])
@pytest.mark.parametrize("model", ["qwen3.6-27b", "nemotron-3-nano"])
def test_kernels_lower_for_cuda(model, lengths):
    problem = Problem(lengths, REAL_SHAPES[model])
    assert_lowers(partial(recur, backend=HOPPER), problem.inputs)


@needs_mosaic
@both_rules
@pytest.mark.parametrize(
    "lengths", [DECODE, ((1, 7), (5, 0), (260, 5), (1, 0))], ids=["decode", "mixed"]
)
def test_interpreted_kernels_match_numpy(lengths, delta_rule, interpreter):
    problem = Problem(lengths, (1, 2, 64, 64, delta_rule))
    problem.assert_close(problem.run(HOPPER), problem.expected())


@needs_mosaic
def test_the_interpreted_scans_error_is_only_that_of_its_operands(interpreter, monkeypatch):
    monkeypatch.setattr("pallas_kernels.recurrence.hopper_scan._OPERAND", np.float16)
    problem = Problem(((200, 5),), (1, 2, 64, 64, True), "float16")
    problem.assert_close(problem.run(HOPPER), problem.expected())


def check_on_gpu(problem):
    actual = problem.run(HOPPER)
    problem.assert_close(actual, problem.expected())
    problem.assert_close(actual, problem.run(TWIN))
    for first, second in zip(actual, problem.run(HOPPER), strict=True):
        assert (first == second).all(), "a result that moves is a race"


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [DECODE, MIXED], ids=["decode", "mixed"])
@pytest.mark.parametrize("model", REAL_SHAPES)
def test_kernels_match_twin(model, lengths):
    check_on_gpu(Problem(lengths, REAL_SHAPES[model]))


@pytest.mark.gpu
@both_rules
@pytest.mark.parametrize(
    "lengths",
    [((2, 0),), ((4000, 0),), tuple((1 + n % 3 * 11, n % 2) for n in range(50))],
    ids=["tiny", "long", "many"],
)
def test_kernels_on_extreme_batches(lengths, delta_rule):
    check_on_gpu(Problem(lengths, (2, 4, 128, 64, delta_rule)))


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True], ids=["hopper", "portable"])
def test_highest_slots_of_a_pool_beyond_32_bit_offsets(portable):
    problem, first = Problem(MIXED, REAL_SHAPES["qwen3.6-27b"]), 2800
    states = jax.numpy.pad(problem.states, [(first, 0), (0, 0), (0, 0), (0, 0)])
    assert states[0].size * first > 2**31
    inputs = replace(problem.inputs, states=states, slots=problem.batch.slots + first)
    step = jax.jit(partial(recur, backend=PORTABLE if portable else HOPPER), donate_argnums=0)
    out, states = step(inputs)
    used = np.asarray(states[first:])[problem.batch.used_slots]
    problem.assert_close((np.asarray(out)[: problem.batch.num_owned], used), problem.expected())


@pytest.mark.gpu
def test_scan_writes_float16():
    problem = Problem(MIXED, (2, 4, 128, 64, False), "float16")
    assert_rows_close(problem.run(HOPPER)[0], problem.expected()[0], "bfloat16")  # its operands


@pytest.mark.gpu
@both_rules
def test_a_sequence_of_nan_harms_no_other(delta_rule):
    problem = Problem(((20, 3), (10, 0), (50, 3)), (2, 4, 128, 64, delta_rule))
    clean, _ = problem.run(HOPPER)
    for array in problem.by_token:
        array[20:30] = np.nan
    out, _ = problem.run(HOPPER)
    assert np.isnan(out[20:30].astype(np.float32)).all()
    assert (np.delete(out, np.s_[20:30], 0) == np.delete(clean, np.s_[20:30], 0)).all()
