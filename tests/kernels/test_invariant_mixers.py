"""On an invariant backend, a token's attention, convolution and recurrence have the same bits
whether it is decoded, drafted or part of any chunk. Each check also compares values with NumPy's.
"""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from pallas_kernels.backend import Backend
from pallas_kernels.causal_conv import causal_conv
from pallas_kernels.paged_attention import paged_attention
from pallas_kernels.ragged import Ragged
from pallas_kernels.recurrence import recur, recur_tentatively
from tests.kernels import attention_cases, conv_cases, recurrence_cases
from tests.kernels.attention_cases import SCALED, Case
from tests.kernels.common import (
    INVARIANT_BACKENDS,
    TWIN,
    assert_lowers,
    assert_rows_close,
    needs_mosaic,
)
from tests.kernels.tentative_cases import (
    KINDS,
    LENGTH,
    NUM_SEQS,
    WHOLE,
    history,
    pad,
    recurrence_steps,
)
from tests.support.exhaustive import IS_EXHAUSTIVE, in_ci

ON_TWIN, ON_HOPPER, ON_PORTABLE = INVARIANT_BACKENDS
# Sequences, and the most tokens of each. On Hopper, the first two have a block for each split.
ALONE, DRAFTED, CROWDED, MIXED = (1, 1), (2, 4), (40, 1), (5, None)


def name_of(value):
    return (
        {ON_HOPPER: "hopper", ON_PORTABLE: "portable"}[value]
        if isinstance(value, Backend)
        else str(value)
    )


def differences(name, actual, expected):
    """A description of the rows whose bits differ, if any do."""
    actual, expected = (np.ascontiguousarray(x).view(np.uint8) for x in (actual, expected))
    differs = (actual != expected).any(axis=tuple(range(1, actual.ndim)))
    return [f"{name}: rows {np.flatnonzero(differs)} of {len(differs)}"] * bool(differs.any())


def random_chunks(case, kind, rng):
    """Parts of the case's own, as `(sequence, start, stop)`. They cut no span."""
    (num_seqs, most), chunks = kind, []
    while len(chunks) < max(1, num_seqs - 1):
        sequence = rng.integers(len(case.lengths))
        count, length = case.lengths[sequence]
        start = length - rng.integers(count) - 1
        stop = min(length, start + 1 + rng.integers(most or count))
        spans = [span[1:] for span in case.spans or () if span[0] == sequence]
        if not any(low < end < high for low, high in spans for end in (start, stop)):
            chunks.append((sequence, start, stop))
    return chunks


def attention_step(problem, kind, chunks):
    """Each token's row in the problem, and the step's inputs."""
    (num_seqs, most), inputs, case = kind, problem.inputs, problem.case
    sequences, firsts, stops = np.transpose(chunks)
    starts = np.append(0, pad(num_seqs, stops - firsts).cumsum()).astype(np.int32)
    shifts = problem.query_starts[1:] - inputs.ragged.kv_lens
    rows = np.concatenate([np.arange(*bounds) + shifts[sequence] for sequence, *bounds in chunks])
    tokens = pad(num_seqs * (most or max(case.lengths)[0]), rows)
    return rows, replace(
        inputs,
        q=inputs.q[tokens],
        page_table=np.pad(inputs.page_table[pad(num_seqs, sequences)], ((0, 0), (0, num_seqs))),
        ragged=Ragged(starts, pad(num_seqs, stops), most),
        visible_end=case.spans and inputs.visible_end[tokens],
    )


def attention_differences(case, backend, kinds, num_steps):
    problem, rng, found = attention_cases.Problem(case, backend), np.random.default_rng(0), []
    attend = jax.jit(partial(paged_attention, backend=backend))
    chunks = [(index, keys - count, keys) for index, (count, keys) in enumerate(case.lengths)]
    whole = np.asarray(attend(attention_step(problem, MIXED, chunks)[1]))[: problem.num_tokens]
    assert_rows_close(whole, problem.expected(), case.dtype)
    for kind in [*kinds, MIXED] * num_steps:
        rows, inputs = attention_step(problem, kind, random_chunks(case, kind, rng))
        name = f"{kind}, lengths {inputs.ragged.kv_lens[:5]}"
        found += differences(name, np.asarray(attend(inputs))[: len(rows)], whole[rows])
    return found


def recurrence_differences(shape, dtype, backend, kinds=KINDS):
    problem, found = recurrence_cases.Problem(WHOLE, shape, dtype), []
    problem.inputs = replace(problem.inputs, ragged=Ragged(*jax.tree.leaves(problem.inputs.ragged)))
    whole, _ = result = problem.run(backend)
    problem.assert_close(result, problem.expected())
    plain, tentative = (jax.jit(partial(f, backend=backend)) for f in (recur, recur_tentatively))
    for has_drafts in (False, True):
        states, saved, last_states = problem.states, None, {}
        own_kinds = kinds if has_drafts else [kind.replace("verify", "mixed") for kind in kinds]
        steps = recurrence_steps(problem, 5, 0, own_kinds, has_drafts)
        for step, (inputs, blank, rollback, rows, is_right) in enumerate(steps):
            inputs, right = replace(inputs, states=states), np.flatnonzero(is_right)
            if has_drafts:
                out, states, saved = tentative(inputs, saved or blank, rollback)
            else:
                out, states = plain(inputs)
            name = f"step {step}, {own_kinds[step]}, {has_drafts=}"
            found += differences(name, np.asarray(out)[right], whole[rows[right]])
            if kinds[step] == "decode":  # which leaves nothing tentative
                last_states = {"states": np.asarray(states), "inputs": inputs}
        # Rounding the outputs to 16 bits would hide most differences in the states.
        found += state_differences(problem, backend, **last_states)
    return found


def state_differences(problem, backend, states, inputs):
    """From those of one chunk for each sequence's whole length."""
    whole, lengths = problem.inputs, pad(len(problem.batch.slots), inputs.ragged.kv_lens)
    rows = [LENGTH * index + np.arange(length) for index, length in enumerate(lengths)]
    tokens = pad(problem.batch.num_tokens, np.concatenate(rows))
    ragged = Ragged(np.append(0, lengths.cumsum()).astype(np.int32), lengths)
    by_token = jax.tree.map(lambda x: x[tokens], whole.by_token)
    used = inputs.slots[inputs.slots > 0]
    _, expected = recur(replace(whole, by_token=by_token, ragged=ragged), backend)
    return differences("states", states[used], np.asarray(expected)[used])


def convolution_differences(channels, head_dim, dtype, backend, kinds=KINDS):
    problem = conv_cases.Problem(WHOLE, channels, dtype=dtype, head_dim=head_dim)
    problem.inputs = replace(problem.inputs, ragged=Ragged(*jax.tree.leaves(problem.inputs.ragged)))
    whole, found = problem.check(backend), []
    tails = np.full((problem.batch.num_slots, 3 + 4, channels), np.nan, np.float32)
    for step, (count, ragged, rollback, rows, is_right) in enumerate(history(0, 4, kinds)):
        slots, right = pad(NUM_SEQS + 1, problem.batch.slots[:count]), np.flatnonzero(is_right)
        inputs = replace(problem.inputs, x=problem.x[rows], tails=tails, slots=slots, ragged=ragged)
        parts, tails = causal_conv(replace(inputs, num_rejected=rollback.num_rejected), backend)
        out = np.concatenate(parts, axis=1)
        found += differences(f"step {step}, {kinds[step]}", out[right], whole[rows[right]])
    return found


SHORT = (20, 20), (21, 139), (19, 270)
SPANS = (0, 2, 7), (1, 125, 134)
TWIN_CASES = [
    Case(SHORT, 6, 2, 24, window=70, sinks=True, dtype="float32", spans=SPANS),
    Case(SHORT, 3, 3, 16, window=50, chunked=True, **SCALED),
    Case(SHORT, 9, 3, 64, dtype="float16"),
]
TWIN_DTYPES = in_ci(["float32"], ["bfloat16"])


@pytest.mark.slow
@pytest.mark.parametrize("case", in_ci(TWIN_CASES[:1], TWIN_CASES[1:]), ids=str)
def test_attention_twin(case):
    kinds = [ALONE, DRAFTED, CROWDED] if IS_EXHAUSTIVE else [ALONE]
    assert not attention_differences(case, ON_TWIN, kinds, 5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TWIN_DTYPES)
@pytest.mark.parametrize("delta_rule", in_ci([True], [False]))
def test_recurrence_twin(dtype, delta_rule):
    assert not recurrence_differences((1, 3, 12, 20, delta_rule), dtype, ON_TWIN)


@pytest.mark.slow
@pytest.mark.skipif(not IS_EXHAUSTIVE, reason="the engine's own test covers it")
@pytest.mark.parametrize("dtype", TWIN_DTYPES)
def test_convolution_twin(dtype):
    assert not convolution_differences(48, 12, dtype, ON_TWIN)


@pytest.mark.slow
def test_the_default_twins_fail_these_checks():
    assert attention_differences(TWIN_CASES[0], TWIN, [], 5)
    if IS_EXHAUSTIVE:
        assert recurrence_differences((1, 3, 12, 20, True), "float32", TWIN)


@needs_mosaic
@pytest.mark.parametrize(
    ("backend", "kind"),
    in_ci([(ON_HOPPER, DRAFTED), (ON_HOPPER, MIXED)], [(ON_PORTABLE, ALONE)]),
    ids=name_of,
)
def test_attention_lowers_for_cuda(backend, kind):
    problem = attention_cases.Problem(Case(SHORT, sinks=True, spans=SPANS), backend)
    _, inputs = attention_step(problem, kind, [(0, 0, 1)])
    assert_lowers(problem.attend, inputs)


@needs_mosaic
def test_recurrence_and_convolution_lower_for_cuda():
    problem = recurrence_cases.Problem(WHOLE, (1, 2, 64, 64, True))
    [(*arguments, _, _)] = recurrence_steps(problem, 2, 0, ["mixed"])
    assert_lowers(partial(recur_tentatively, backend=ON_HOPPER), *arguments)
    inputs = conv_cases.Problem(conv_cases.DECODE, 1024, head_dim=128).inputs
    assert_lowers(partial(causal_conv, backend=ON_HOPPER), inputs)


@needs_mosaic
@pytest.mark.slow
@pytest.mark.parametrize("window", in_ci([0], [200]))
def test_interpreted_attention(window, interpreter, monkeypatch):
    monkeypatch.setattr("pallas_kernels.paged_attention.fixed_splits._NUM_SPLITS", 2)
    monkeypatch.setattr("pallas_kernels.paged_attention.fixed_splits._RUN_PAGES", 1)
    case = Case(((3, 2 * 64 + 2 + window),), 2, 1, window=window, sinks=True, padding=0)
    problem = attention_cases.Problem(case, ON_HOPPER)
    split, in_turn = (problem.run(replace(ON_HOPPER, num_sms=count)) for count in (132, 1))
    assert_rows_close(split, problem.expected(), case.dtype)
    assert not differences("splits in turn", in_turn, split)


# The chunks cross the first page, the first run of pages, and the end of a round of splits.
LONG = (70, 70), (40, 530), (40, 1500), (24, 8200)
GPU_CASES = [
    (Case(LONG, 32, 8, 128), ON_HOPPER, [ALONE, DRAFTED, CROWDED]),
    (Case(LONG, 16, 2, 256, spans=((0, 3, 67), (1, 500, 520))), ON_HOPPER, [ALONE]),
    (Case(LONG[:3], 64, 8, 64, window=128, sinks=True), ON_HOPPER, [ALONE]),
    (Case(LONG, 10, 2, 128, window=1490, chunked=True, sinks=True, **SCALED), ON_HOPPER, [ALONE]),
    (Case(LONG[:3], 32, 8, 128), ON_PORTABLE, [ALONE]),
    (Case(LONG[:3], 16, 2, 512, window=1100), ON_HOPPER, [ALONE]),
    (Case(LONG[:3], 8, 2, 64, window=100, sinks=True, **SCALED), ON_PORTABLE, [ALONE]),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "backend", "kinds"), GPU_CASES, ids=name_of)
def test_attention_kernel(case, backend, kinds):
    found = attention_differences(case, backend, kinds, 40)
    assert not found, "\n".join(found)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 32, 128, 128, True), (8, 16, 128, 64, False)], ids=str)
def test_recurrence_kernel(shape):
    found = recurrence_differences(shape, "bfloat16", ON_HOPPER)
    assert not found, "\n".join(found)


@pytest.mark.gpu
def test_convolution_kernel():
    found = convolution_differences(8192, 128, "bfloat16", ON_HOPPER)
    assert not found, "\n".join(found)
