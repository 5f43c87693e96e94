import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.backend import Backend, choose_backend
from pallas_kernels.paged_attention import (
    FP8,
    AttentionInputs,
    KVScales,
    paged_attention,
    pages_shape,
    write_pages,
)
from pallas_kernels.paged_attention.spans import plan_reach
from pallas_kernels.ragged import Ragged, plan_tiles
from tests.kernels.attention_cases import (
    DECODE,
    MIXED,
    REAL_SHAPES,
    SCALED,
    SPANS,
    Case,
    Problem,
    check_fp8_infinities,
    check_on_gpu,
    random_case,
    with_random_spans,
)
from tests.kernels.common import HOPPER, TWIN, assert_lowers, assert_rows_close, needs_mosaic
from tests.support.exhaustive import in_ci

SPLIT = Backend(mosaic=True, num_sms=1000)
UNSPLIT = Backend(mosaic=True, num_sms=1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", in_ci(range(6), range(6, 12)))
def test_twin_matches_numpy(seed):
    problem = Problem(random_case(seed, max_keys=300, dim=8, dtype="float32"), TWIN, seed)
    assert_rows_close(problem.run(), problem.expected(), "float32")


@pytest.mark.parametrize("seed", in_ci([1, 3], range(5, 60, 2)))
def test_twin_matches_numpy_with_spans(seed):
    case = with_random_spans(random_case(seed, max_keys=300, dim=8, dtype="float32"), seed)
    problem = Problem(case, TWIN, seed)
    assert_rows_close(problem.run(), problem.expected(), "float32")


def test_twin_takes_three_tokens_per_sequence():
    problem = Problem(Case(((3, 3), (3, 70), (3, 200)), dim=8, dtype="float32"), TWIN)
    assert problem.ragged.tokens_per_sequence == 3
    assert_rows_close(problem.run(), problem.expected(), "float32")


def test_twin_decodes_more_sequences_than_one_pass_holds():
    problem = Problem(Case(tuple((1, n) for n in range(1, 41)), dim=8, dtype="float32"), TWIN)
    assert_rows_close(problem.run(), problem.expected(), "float32")


@needs_mosaic
@pytest.mark.parametrize(
    "case",  # each shape as a decode step or as a mixed one
    in_ci(REAL_SHAPES[::4] + REAL_SHAPES[3::4], REAL_SHAPES[1::4] + REAL_SHAPES[2::4]),
    ids=str,
)
def test_kernel_lowers_for_cuda(case):
    problem = Problem(case, HOPPER)
    assert_lowers(problem.attend, problem.inputs)


SMALL_CASES = [
    Case(((1, 1), (1, 64), (1, 330)), heads=6, kv_heads=2),
    Case(((1, 130), (30, 30), (25, 200)), heads=3, kv_heads=1, dim=80),
    Case(((1, 300), (20, 270)), heads=5, kv_heads=1, window=70),
    Case(((1, 300), (25, 210)), heads=3, kv_heads=1, window=100, chunked=True, sinks=True),
    Case(((1, 70), (3, 130)), heads=2, kv_heads=1, dim=320),
    Case(((2, 66),), heads=66, kv_heads=1),
]
# The kernel splits a tile's pages if it has 32 SMs, and not with one.
_UNSPLIT, _SPLIT = ([(case, num_sms) for case in SMALL_CASES] for num_sms in (1, 32))


@needs_mosaic
@pytest.mark.parametrize(
    ("case", "num_sms"),
    in_ci(_SPLIT[:1] + _UNSPLIT[::2] + _SPLIT[1::2], _UNSPLIT[1::2] + _SPLIT[2::2]),
    ids=str,
)
def test_interpreted_kernel_matches_numpy(case, num_sms, interpreter):
    problem = Problem(case, Backend(mosaic=True, num_sms=num_sms))
    assert_rows_close(problem.run(), problem.expected(), case.dtype)


def test_spans_never_reach_past_their_sequence():
    """A kernel's loops and its reads of the page table end where the plan says."""
    problem = Problem(Case(MIXED, dim=8, spans=()), TWIN)
    problem.visible_end = np.random.default_rng(0).integers(-400, 900, len(problem.q), np.int32)
    tiles = plan_tiles(problem.ragged, len(problem.q), 16)
    reach = jax.device_get(jax.jit(plan_reach)(problem.inputs, tiles, np.arange(16)))
    kv_lens = np.where(tiles.num_tokens, problem.ragged.kv_lens[tiles.sequence], 0)
    assert ((tiles.kv_end <= reach.of_tile) & (reach.of_tile <= kv_lens)).all()
    assert (reach.of_rows <= reach.of_tile[:, None]).all()


@needs_mosaic
def test_kernel_lowers_with_spans():
    problem = Problem(Case(MIXED, dim=256, window=100, spans=SPANS, **SCALED), HOPPER)
    assert_lowers(problem.attend, problem.inputs)


@needs_mosaic
@pytest.mark.parametrize(
    ("fields", "num_sms"),
    in_ci([({"window": 40}, 8)], [({"fp8": True}, 1), ({}, 8), ({"window": 40}, 1)]),
)
def test_interpreted_kernel_matches_numpy_with_spans(fields, num_sms, interpreter):
    spans = ((1, 55, 58), (1, 59, 70))
    case = Case(((1, 9), (17, 72)), 10, 1, padding=0, spans=spans, **fields)
    problem = Problem(case, Backend(mosaic=True, num_sms=num_sms))
    assert_rows_close(problem.run(), problem.expected(), case.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "backend"),
    [
        (Case(MIXED, 4, 2, 256, window=100, spans=SPANS), SPLIT),
        (Case(MIXED, 6, 2, 128, spans=SPANS, **SCALED), UNSPLIT),
    ],
    ids=["split", "whole"],
)
def test_kernel_matches_twin_with_spans(case, backend):
    check_on_gpu(Problem(case, backend))


@pytest.mark.gpu
def test_hopper_gets_the_kernel():
    assert choose_backend(jax.devices()[0], jnp.bfloat16).mosaic


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [SPLIT, UNSPLIT], ids=["split", "whole"])
@pytest.mark.parametrize("case", REAL_SHAPES, ids=str)
def test_kernel_matches_twin(case, backend):
    check_on_gpu(Problem(case, backend))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_kernel_on_random_batches(seed):
    check_on_gpu(Problem(random_case(seed, max_keys=1500, dim=128), HOPPER, seed))


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 20])
def test_kernel_splits_one_long_context(queries):
    check_on_gpu(Problem(Case(((queries, 50_001),), heads=8, dim=128, padding=0), HOPPER))


@pytest.mark.gpu
def test_highest_pages_of_a_pool_beyond_32_bit_offsets():
    problem = Problem(Case(MIXED, heads=32, kv_heads=8, dim=128), HOPPER, first_page=33_000)
    assert problem.pages.size > 2**32
    check_on_gpu(problem)


def check_fp8_writes():
    given = [1.0, 1.06, 1.07, 17, 19, 2**-9, 2**-11, 448, 470, -1e30, np.inf, -np.inf, np.nan]
    stored = [1.0, 1.0, 1.125, 16, 20, 2**-9, 0, 448, 448, -448, np.nan, np.nan, np.nan]
    for count in (1, 3):  # one token takes another path
        x, offsets = jnp.tile(jnp.array(given), (count, 1, 1)), jnp.arange(count)
        pages = jnp.zeros(pages_shape(4, 1, len(given), HOPPER), FP8)
        scales = KVScales(jnp.float32(0.25), jnp.float32(2))
        pages = jax.jit(write_pages)(pages, x / 4, x * 2, offsets + 1, offsets, scales)
        rows = np.asarray(pages)[count, 0, :, count - 1, : len(given)]
        np.testing.assert_array_equal(rows.astype(np.float32), [stored, stored])


def test_fp8_writes_round_and_saturate():
    check_fp8_writes()


@pytest.mark.parametrize("count", [1, 40])
def test_fp8_pages_are_never_copied_or_converted_whole(count):
    def step(pages, x, ids):
        pages = write_pages(pages, x, x, ids, ids % TWIN.page_size)
        ragged = Ragged(jnp.arange(count + 1), ids + 1, 1 if count == 1 else None)
        return pages, paged_attention(AttentionInputs(x, pages, ids[:, None], ragged, 1), TWIN)

    pages = jax.ShapeDtypeStruct(pages_shape(100_000, 1, 8, TWIN), FP8)
    lowered = jax.jit(step, donate_argnums=0).lower(pages, np.ones((count, 1, 8)), np.arange(count))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < pages.size / 10


def test_fp8_twin_matches_numpy():
    case = Case(MIXED, dim=8, window=100, sinks=True, dtype="float32", **SCALED)
    problem = Problem(case, TWIN)
    assert_rows_close(problem.run(), problem.expected(), "float32")


@needs_mosaic
@pytest.mark.parametrize(
    "case", [Case(DECODE, dim=64, fp8=True), Case(MIXED, dim=512, window=100, **SCALED)], ids=str
)
def test_fp8_kernel_lowers_for_cuda(case):
    problem = Problem(case, HOPPER)
    assert_lowers(problem.attend, problem.inputs)


@needs_mosaic
def test_interpreted_fp8_kernel_matches_numpy(interpreter):
    case = Case(((3, 130),), heads=2, kv_heads=1, dim=320, sinks=True, padding=0, **SCALED)
    problem = Problem(case, UNSPLIT)
    assert_rows_close(problem.run(), problem.expected(), case.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "backend"),
    [
        (Case((*DECODE, *[(1, 1000)] * 40), 32, 8, 128, fp8=True), UNSPLIT),  # blocks share SMs
        (Case(MIXED, 32, 8, 128, window=200, chunked=True, **SCALED), SPLIT),
        (Case(DECODE, 64, 8, 64, window=128, sinks=True, **SCALED), SPLIT),
        (Case(MIXED, 7, 1, 192, dtype="float16", **SCALED), UNSPLIT),
        (Case(MIXED, 12, 2, 256, fp8=True), UNSPLIT),
        (Case(DECODE, 4, 2, 320, **SCALED), SPLIT),
        (Case(MIXED, 16, 2, 512, **SCALED), UNSPLIT),
    ],
    ids=lambda value: {SPLIT: "split", UNSPLIT: "whole"}.get(value, str(value)),
)
def test_fp8_kernel_matches_twin(case, backend):
    check_on_gpu(Problem(case, backend))


@pytest.mark.gpu
def test_fp8_extremes_on_gpu():
    check_fp8_writes()
    check_fp8_infinities(HOPPER)
