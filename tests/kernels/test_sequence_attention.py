"""Attention over a trainer's rows, against a whole score matrix for each sequence."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import sequence_attention as entry
from pallas_kernels.segments import Segments
from pallas_kernels.sequence_attention import SequenceInputs, blockwise, fused
from pallas_kernels.window import NO_WINDOW, Window
from tests.kernels.common import normal
from tests.support.pretend_cudnn import pretend_cudnn
from tests.support.training import random_segment_ids, relative_error, segments_of

WINDOWS = pytest.mark.parametrize("window", [NO_WINDOW, Window(21), Window(37, True)], ids=str)


def visibility(segment_ids, window):
    visible = np.tile(np.eye(segment_ids.shape[1], dtype=bool), (len(segment_ids), 1, 1))
    for row, own in segments_of(segment_ids):
        query, key = np.ogrid[: own.stop - own.start, : own.stop - own.start]
        size = window.size or 10**6
        is_near = query // size == key // size if window.chunked else query - key < size
        visible[row, own, own] = (key <= query) & is_near
    return visible


def dense(visible, q, k, v, sinks):
    k, v = (x.astype(jnp.float32).repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("rqhd,rkhd->rhqk", q.astype(jnp.float32), k, precision="highest")
    scores = jnp.where(visible[:, None], scores * q.shape[-1] ** -0.5, -jnp.inf)
    sinks = jnp.full(q.shape[2], -jnp.inf) if sinks is None else sinks
    extra = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
    weights = jax.nn.softmax(jnp.concatenate([scores, extra], axis=-1))[..., :-1]
    return jnp.einsum("rhqk,rkhd->rqhd", weights, v, precision="highest").astype(q.dtype)


def check(attend, window, is_packed, length=150, dim=8, dtype="float32", has_sinks=False):
    def with_gradients(function, arrays, cotangent):
        out, backward = jax.vjp(function, *arrays)
        return out, backward(cotangent)

    @jax.jit
    def both(arrays, cotangent, segment_ids, visible):
        def ours(q, k, v, sinks):
            segments = Segments.of(segment_ids) if is_packed else None
            return attend(SequenceInputs(q, k, v, segments, sinks, dim**-0.5, window))

        return [with_gradients(f, arrays, cotangent) for f in (ours, partial(dense, visible))]

    for seed in range(8 if is_packed else 1):
        rng = np.random.default_rng(seed)
        segment_ids = random_segment_ids(rng, 2, length) if is_packed else np.ones((2, length), int)
        if seed == 1:  # a whole row, beside segments of one token and much padding
            segment_ids[0], segment_ids[1] = (
                1,
                np.where(np.arange(length) < 9, np.arange(length), 0),
            )
        q, k, v, cotangent = (normal(rng, dtype, 2, length, n, dim) for n in (4, 2, 2, 4))
        cotangent[segment_ids == 0] = 0
        arrays = q, k, v, normal(rng, "float32", 4) if has_sinks else None
        results = both(arrays, cotangent, segment_ids, visibility(segment_ids, window))
        assert np.isfinite(results[0][0]).all()
        leaves = (jax.tree.leaves((out[segment_ids > 0], rest)) for out, rest in results)
        for actual, expected in zip(*leaves, strict=True):
            assert relative_error(actual, expected) < (1e-5 if dtype == "float32" else 1e-2)


@pytest.mark.slow
@WINDOWS
def test_twin_in_blocks(window):
    check(partial(blockwise.attend, block=16), window, is_packed=True, has_sinks=window.size == 21)


@pytest.mark.slow
@WINDOWS
@pytest.mark.parametrize("is_packed", [False, True])
def test_twin_of_cudnn_takes_each_segment(window, is_packed):
    check(partial(fused.attend, implementation="xla", tile=2), window, is_packed)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [NO_WINDOW, Window(300), Window(700, True)], ids=str)
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(("dim", "dtype"), [(64, "float16"), (128, "bfloat16"), (256, "bfloat16")])
def test_cudnn_on_a_gpu(window, is_packed, dim, dtype):
    attend = partial(entry.sequence_attention, may_use_cudnn=True)
    check(attend, window, is_packed, length=2240, dim=dim, dtype=dtype)


def cudnn_calls(platform, capability, dim=128, dtype="bfloat16", sinks=None, window=NO_WINDOW):
    def total(q):
        inputs = SequenceInputs(q, q, q, None, sinks, 1.0, window)
        return entry.sequence_attention(inputs, True).sum()

    with pretend_cudnn(capability):
        traced = jax.jit(jax.grad(total)).trace(jax.ShapeDtypeStruct((1, 1000, 2, dim), dtype))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    return [line for line in text.splitlines() if "__cudnn$fmha" in line]


def test_a_window_reaches_cudnn_in_both_passes():
    calls = cudnn_calls("cuda", 8.0, window=Window(100))
    assert ["Backward" in call for call in calls] == [False, True]
    assert all(re.search(r"sliding_window_length\\22: 100\b", call) for call in calls)


@pytest.mark.slow
def test_what_cudnn_cannot_take_runs_in_blocks():
    assert cudnn_calls("cuda", 9.0, dim=256)
    assert not cudnn_calls("cpu", 9.0)
    for capability, dim in (7.5, 64), (8.9, 256), (10.0, 256), (9.0, 512), (9.0, 20):
        assert not cudnn_calls("cuda", capability, dim)
    assert not cudnn_calls("cuda", 9.0, dtype="float32")
    assert not cudnn_calls("cuda", 9.0, sinks=np.zeros(2, np.float32))
