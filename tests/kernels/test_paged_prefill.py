"""The kernel for large mixed steps, which most of these tests call on smaller ones."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from pallas_kernels.backend import Backend
from pallas_kernels.paged_attention import FP8, AttentionInputs, paged_attention, pages_shape
from pallas_kernels.paged_attention.prefill_plan import plan_work
from pallas_kernels.ragged import Ragged, plan_tiles
from pallas_kernels.window import NO_WINDOW, Window
from tests.kernels.attention_cases import SPANS, Case, Problem, check_on_gpu, random_case
from tests.kernels.common import HOPPER, assert_rows_close, needs_mosaic
from tests.support.exhaustive import IS_EXHAUSTIVE

ONE_SM = Backend(mosaic=True, num_sms=1)  # so that a block takes many tiles
MIXED = ((1, 200), (37, 37), (64, 128), (1, 1), (150, 333), (300, 1700), (1, 1025))


class Prefill(Problem):
    def attend(self, inputs, backend=None):
        if backend:
            return super().attend(inputs, backend)
        from pallas_kernels.paged_attention import hopper_prefill

        mixed = replace(inputs.ragged, tokens_per_sequence=None)
        return hopper_prefill.attend(replace(inputs, ragged=mixed), self.backend.num_sms)


def test_runs_hold_every_tile_once():
    plan = jax.jit(lambda x: plan_work(plan_tiles(x, 2048, 32), x, NO_WINDOW, 128, 4))
    for lengths in (MIXED, [(1, 1000)] * 6 + [(2042, 32_000)], [(1, 1)], []):
        query_lens, kv_lens = np.array([*lengths, *[(0, 0)] * (8 - len(lengths))], np.int32).T
        work, bounds = jax.device_get(plan(Ragged(np.r_[0, query_lens.cumsum()], kv_lens)))
        assert bounds[0] == 0
        assert (np.diff(bounds) >= 0).all()
        tiles = list(zip(work.first_token, work.num_tokens, work.num_steps, strict=True))
        tokens = [first + i for first, count, _ in tiles[: bounds[-1]] for i in range(count)]
        assert sorted(tokens) == list(range(query_lens.sum()))
        assert all(num_steps > 0 for *_, num_steps in tiles[: bounds[-1]])  # or it would hang


@needs_mosaic
def test_large_steps_lower_to_the_prefill_kernel():
    def trace(num_tokens, dtype=jnp.bfloat16, **options):
        q = jax.ShapeDtypeStruct((num_tokens, 40, 128), jnp.bfloat16)
        pages = jax.ShapeDtypeStruct(pages_shape(100, 8, 128, HOPPER), dtype)
        table, *ragged = (np.zeros(shape, np.int32) for shape in ((4, 64), 5, 4))
        inputs = AttentionInputs(q, pages, table, Ragged(*ragged), 0.1, **options)
        return jax.jit(paged_attention, static_argnums=1).trace(inputs, HOPPER)

    large = trace(1024, window=Window(8192, chunked=True), sinks=np.ones(40))
    assert "paged_prefill" in large.lower(lowering_platforms=("cuda",)).as_text()
    with_spans = trace(1024, window=Window(1024), visible_end=np.zeros(1024, np.int32))
    assert "paged_prefill" in with_spans.lower(lowering_platforms=("cuda",)).as_text()
    for other in (trace(512), trace(1024, FP8)):
        assert "paged_prefill" not in str(other.jaxpr)


@needs_mosaic
@pytest.mark.parametrize(
    "fields",
    [
        {"dim": 128},
        {"dim": 256},
        # The first tile sees a step of keys more than it would without its span.
        {"dim": 128, "lengths": ((1, 70), (17, 259)), "spans": ((1, 243, 246), (1, 247, 258))},
        {"dim": 256, "lengths": ((30, 270),), "spans": ((0, 241, 270),), "window": 20},
        {"dim": 256, "lengths": ((30, 135),), "spans": ((0, 105, 130),), "window": 0},
    ][: 5 if IS_EXHAUSTIVE else 3],
    ids=str,
)
def test_interpreted_prefill_matches_numpy(fields, interpreter, monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from pallas_kernels.paged_attention import hopper_prefill

    def copy_tokens(plan, ref, first, rows, ready):  # the interpreter cannot reshape a ref
        @pl.loop(0, jnp.minimum(plan.tile_tokens, ref.shape[0] - first))
        def _(token):
            own_rows = rows.at[pl.ds(token * plan.tile_heads, plan.tile_heads)]
            if ready is None:
                ref[first + token] = own_rows[...]
            else:
                own_rows[...] = ref[first + token]

        if ready is not None:
            plgpu.barrier_arrive(ready)

    monkeypatch.setattr(hopper_prefill, "_copy_tokens", copy_tokens)
    case = Case(((1, 70), (17, 570)), heads=10, kv_heads=1, window=400, sinks=True)
    problem = Prefill(replace(case, **fields), ONE_SM)
    assert_rows_close(problem.run(), problem.expected(), case.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case(MIXED, 32, 8, 128),
        Case(MIXED, 10, 2, 128, window=1024, sinks=True),
        Case(MIXED, 14, 2, 128, window=600, chunked=True),
        Case(MIXED, 2, 2, 128, dtype="float16", padding=0),
        Case(MIXED[:5], 96, 1, 128, window=100),
        Case(MIXED, 12, 2, 256),
        Case(MIXED, 4, 2, 256, window=1024, sinks=True, dtype="float16"),
    ],
    ids=str,
)
def test_prefill_matches_twin(case):
    check_on_gpu(Prefill(case, ONE_SM))


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "window"), [(128, 0), (256, 200)])
def test_prefill_matches_twin_with_spans(dim, window):
    spans = (*SPANS, (5, 1410, 1666))
    check_on_gpu(Prefill(Case(MIXED, 4, 2, dim, window, spans=spans), ONE_SM))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [1, 3, 5])
@pytest.mark.parametrize("dim", [128, 256])
def test_prefill_on_random_batches(seed, dim):
    check_on_gpu(Prefill(random_case(seed, max_keys=1500, dim=dim), HOPPER, seed))


@pytest.mark.gpu
def test_large_step_on_the_highest_pages_of_a_pool_beyond_32_bit_offsets():
    case = Case((*MIXED, *[(1, 300)] * 40, (500, 500)), heads=32, kv_heads=8, dim=120)
    check_on_gpu(Problem(case, HOPPER, first_page=33_000))
