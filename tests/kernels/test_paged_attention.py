import jax
import jax.numpy as jnp
import pytest

from pallas_kernels.backend import Backend, choose_backend
from tests.kernels.attention_cases import Case, Problem, random_case
from tests.kernels.common import HOPPER, TWIN, assert_lowers, assert_rows_close, needs_mosaic

SPLIT = Backend(mosaic=True, num_sms=1000)
UNSPLIT = Backend(mosaic=True, num_sms=1)

DECODE = ((1, 1), (1, 63), (1, 64), (1, 65), (1, 700))
MIXED = ((1, 200), (37, 37), (64, 128), (1, 1), (150, 333))
SHAPES = [
    {"heads": 9, "kv_heads": 3, "dim": 64},
    {"heads": 32, "kv_heads": 8, "dim": 128},
    {"heads": 10, "kv_heads": 2, "dim": 128, "window": 100},
    {"heads": 12, "kv_heads": 2, "dim": 256},
    {"heads": 2, "kv_heads": 2, "dim": 80, "dtype": "float16"},
    {"heads": 7, "kv_heads": 1, "dim": 192},
    {"heads": 64, "kv_heads": 8, "dim": 64, "window": 128, "sinks": True},
    {"heads": 40, "kv_heads": 8, "dim": 128, "window": 200, "chunked": True},
    {"heads": 16, "kv_heads": 2, "dim": 512},
    {"heads": 96, "kv_heads": 1, "dim": 64},
]
REAL_SHAPES = [Case(lengths, **shape) for shape in SHAPES for lengths in (DECODE, MIXED)]


@pytest.mark.parametrize("seed", range(12))
def test_twin_matches_numpy(seed):
    problem = Problem(random_case(seed, max_keys=300, dim=8, dtype="float32"), TWIN, seed)
    assert_rows_close(problem.run(), problem.expected(), "float32")


def test_twin_decodes_more_sequences_than_one_pass_holds():
    problem = Problem(Case(tuple((1, n) for n in range(1, 41)), dim=8, dtype="float32"), TWIN)
    assert_rows_close(problem.run(), problem.expected(), "float32")


@needs_mosaic
@pytest.mark.parametrize("case", REAL_SHAPES, ids=str)
def test_kernel_lowers_for_cuda(case):
    problem = Problem(case, HOPPER)
    assert_lowers(problem.attend, *problem.arrays)


@needs_mosaic
@pytest.mark.parametrize("num_sms", [1, 32], ids=["whole", "split"])
@pytest.mark.parametrize(
    "case",
    [
        Case(((1, 1), (1, 64), (1, 330)), heads=6, kv_heads=2),
        Case(((1, 130), (30, 30), (25, 200)), heads=3, kv_heads=1, dim=80),
        Case(((1, 300), (20, 270)), heads=5, kv_heads=1, window=70),
        Case(((1, 300), (25, 210)), heads=3, kv_heads=1, window=100, chunked=True, sinks=True),
        Case(((1, 70), (3, 130)), heads=2, kv_heads=1, dim=320),
        Case(((2, 66),), heads=66, kv_heads=1),
    ],
    ids=str,
)
def test_interpreted_kernel_matches_numpy(case, num_sms, interpreter):
    problem = Problem(case, Backend(mosaic=True, num_sms=num_sms))
    assert_rows_close(problem.run(), problem.expected(), case.dtype)


def check_on_gpu(problem):
    actual = problem.run()
    assert_rows_close(actual, problem.expected(), problem.case.dtype)
    assert_rows_close(actual, problem.run(TWIN), problem.case.dtype)
    assert (actual == problem.run()).all(), "a result that moves is a race"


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
