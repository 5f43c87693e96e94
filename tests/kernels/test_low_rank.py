from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from pallas_kernels.low_rank import Adapters, adapt
from tests.kernels.common import (
    HOPPER,
    TWIN,
    assert_lowers,
    assert_rows_close,
    needs_mosaic,
    normal,
)

# Tokens, slots, parts, input channels and rank. Bands cross parts, stages are filled again, and a
# last stage is half empty.
REAL_SIZES = [
    (64, 8, (4096, 1024, 1024), 4096, 16),
    (3, 3, (2880, 2880), 2880, 16),
    (520, 4, (4096,), 12_288, 64),
    (16, 1, (25_344,), 320, 32),
    (24, 2, (2048, 1024, 32, 32), 512, 16),
]


class Problem:
    """The second of two layers. If there are several slots, the first is unused and holds NaN."""

    def __init__(self, num_tokens, num_slots, parts, in_size, rank=16, dtype="bfloat16", skip=0):
        rng, out_size, width = np.random.default_rng(in_size), sum(parts), num_slots * rank
        draw, self.dtype = partial(normal, rng, dtype), dtype
        x, y = draw(num_tokens, in_size), draw(num_tokens, out_size)
        a = draw(2, 1, len(parts), width, in_size, scale=in_size**-0.5)
        b = draw(2, 1, out_size, width, scale=rank**-0.5)
        factors = rng.uniform(0.5, 1.5, (2, 1, 1 + num_slots, out_size)).astype(np.float32)
        ids = np.resize([num_slots, 0, *range(2, num_slots)][skip:], num_tokens).astype(np.int32)
        factors[:, :, 0] = 1
        if num_slots > 1:
            a[..., :rank, :] = factors[:, :, 1] = np.nan
        self.inputs = y, x, Adapters(a, b, factors, np.ones(1, np.int32), ids, parts, rank)
        x, self.expected, a, b = (own.astype(np.float32) for own in (x, y, a[1, 0], b[1, 0]))
        for token in np.flatnonzero(ids):
            own = slice((ids[token] - 1) * rank, ids[token] * rank)
            pairs = zip(
                a[:, own], np.split(b[:, own], np.cumsum(parts[:-1], dtype=int)), strict=True
            )
            self.expected[token] += np.concatenate([up @ (down @ x[token]) for down, up in pairs])
            self.expected[token] *= factors[1, 0, ids[token]]

    def check(self, backend):
        actual = jax.jit(partial(adapt, backend=backend))(*self.inputs)
        assert_rows_close(actual, self.expected, self.dtype)


@pytest.mark.parametrize(("num_tokens", "skip"), [(11, 0), (1, 0), (1, 1), (1, 2)])
def test_twin_matches_numpy(num_tokens, skip):
    Problem(num_tokens, 4, (9, 2, 5), 20, 3, "float32", skip).check(TWIN)


@needs_mosaic
@pytest.mark.parametrize("sizes", REAL_SIZES, ids=str)
def test_kernels_lower(sizes):
    assert_lowers(partial(adapt, backend=HOPPER), *Problem(*sizes).inputs)


@needs_mosaic
@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(72, 3, (100, 20, 8), 320), (3, 8, (64, 64), 2048, 32)], ids=str)
def test_interpreted_kernels_match_numpy(sizes, register_operands):
    Problem(*sizes).check(replace(HOPPER, num_sms=8))


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [*REAL_SIZES, (1, 8, (4096, 1024, 1024), 4096)], ids=str)
def test_kernels_match_numpy_on_the_gpu(sizes):
    Problem(*sizes).check(HOPPER)
