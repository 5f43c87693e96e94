from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from pallas_kernels.recurrence import Inputs, recur, recur_from_zero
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

# Groups, heads, key size, value size, delta rule.
REAL_SHAPES = {
    "qwen3.6-27b": (16, 48, 128, 128, True),
    "qwen3.6-35b": (16, 32, 128, 128, True),
    "nemotron-3-nano": (8, 64, 128, 64, False),
}
DECODE = ((1, 0), (1, 1), (1, 900))
MIXED = ((1, 7), (62, 0), (2, 3), (1, 0), (300, 5), (18, 0), (64, 64), (3, 0))
both_rules = pytest.mark.parametrize("delta_rule", [True, False], ids=["delta", "mamba"])


class Problem:
    def __init__(self, lengths, shape, dtype="bfloat16", seed=0):
        groups, heads, key_dim, value_dim, self.delta_rule = shape
        rng, self.dtype = np.random.default_rng(seed), dtype
        self.batch = batch = SlottedBatch(lengths, rng)
        # Like real keys, these point much the same way, which is hard on the delta rule.
        q, k = 1 + normal(rng, "float32", 2, batch.num_tokens, groups, key_dim)
        q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
        v = normal(rng, dtype, batch.num_tokens, heads, value_dim)
        # From heads that forget nothing to heads that forget all within a token.
        rates = np.geomspace(1e-3, 10, heads, dtype=np.float32)
        log_decay, strength = rng.random((2, batch.num_tokens, heads), np.float32)
        q, k = q.astype(v.dtype), k.astype(v.dtype)
        self.inputs = Inputs(q, k, v, -log_decay * rates, 0.05 + 0.95 * strength)
        self.states = normal(rng, "float32", batch.num_slots, heads, value_dim, key_dim, scale=0.1)
        batch.poison(self.inputs, self.states)

    @property
    def arrays(self):
        return self.inputs, self.states, *self.batch.arrays

    def function(self, backend):
        return partial(recur, delta_rule=self.delta_rule, backend=backend, decode=self.batch.decode)

    def run(self, backend):
        out, states = self.function(backend)(*self.arrays)
        self.batch.assert_others_untouched(self.states, states)
        return np.asarray(out)[: self.batch.num_owned], np.asarray(states)[self.batch.used_slots]

    def expected(self):
        """Token by token, in float64."""
        q, k, v, log_decay, strength = (x.astype(np.float64) for x in self.inputs)
        q, k = (x.repeat(v.shape[1] // x.shape[1], axis=1)[..., None] for x in (q, k))
        outs, states = [], []
        for tokens, slot, continues in self.batch.sequences():
            state = self.states[slot] if continues else np.zeros(self.states.shape[1:])
            for t in range(tokens.start, tokens.stop):
                state = state * np.exp(log_decay[t])[:, None, None]
                written = v[t, ..., None] - (state @ k[t] if self.delta_rule else 0)
                state = state + strength[t, :, None, None] * written * k[t].mT
                outs.append((state @ q[t])[..., 0])
            states.append(state)
        return np.stack(outs), np.stack(states)

    def assert_close(self, actual, expected):
        # The delta rule's scan takes each write through one more matmul, to correct it.
        rounds = 2 if self.delta_rule and not self.batch.decode and self.dtype != "float32" else 1
        assert_rows_close(actual[0], expected[0], self.dtype, rounds)
        by_head = (states.reshape(*states.shape[:2], -1) for states in (actual[1], expected[1]))
        assert_rows_close(*by_head, self.dtype, rounds)


@both_rules
@pytest.mark.parametrize("seed", range(5))
def test_twin_matches_numpy(seed, delta_rule):
    problem = Problem(random_lengths(seed, 150), (2, 6, 12, 20, delta_rule), "float32", seed)
    problem.assert_close(problem.run(TWIN), problem.expected())


@both_rules
def test_whole_sequences_match_numpy(delta_rule):
    problem = Problem(((70, 0), (70, 0)), (2, 6, 12, 20, delta_rule), "float32")
    inputs = jax.tree.map(lambda x: x[:140].reshape(2, 70, *x.shape[1:]), problem.inputs)
    out = recur_from_zero(inputs, delta_rule).reshape(140, 6, 20)
    assert_rows_close(out, problem.expected()[0], "float32")


@needs_mosaic
@pytest.mark.parametrize("lengths", [DECODE, MIXED], ids=["decode", "mixed"])
@pytest.mark.parametrize("model", ["qwen3.6-27b", "nemotron-3-nano"])
def test_kernels_lower_for_cuda(model, lengths):
    problem = Problem(lengths, REAL_SHAPES[model])
    assert_lowers(problem.function(HOPPER), *problem.arrays)


@needs_mosaic
@both_rules
@pytest.mark.parametrize(
    "lengths", [DECODE, ((1, 7), (5, 0), (260, 5), (1, 0))], ids=["decode", "mixed"]
)
def test_interpreted_kernels_match_numpy(lengths, delta_rule, interpreter):
    problem = Problem(lengths, (1, 2, 64, 64, delta_rule))
    problem.assert_close(problem.run(HOPPER), problem.expected())


@needs_mosaic
def test_the_scans_error_is_only_that_of_its_operands(interpreter, monkeypatch):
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
    inputs, states, slots, *ragged = problem.arrays
    states = jax.numpy.pad(states, [(first, 0), (0, 0), (0, 0), (0, 0)])
    assert states[0].size * first > 2**31
    step = jax.jit(problem.function(replace(HOPPER, portable=portable)), donate_argnums=1)
    out, states = step(inputs, states, slots + first, *ragged)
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
    for array in problem.inputs:
        array[20:30] = np.nan
    out, _ = problem.run(HOPPER)
    assert np.isnan(out[20:30].astype(np.float32)).all()
    assert (np.delete(out, np.s_[20:30], 0) == np.delete(clean, np.s_[20:30], 0)).all()
