"""Backends, checks and batches that the tests of several kernels share."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.files.checkpoint import Checkpoint
from pallas_kernels.backend import MIN_MOSAIC_JAX, Backend
from pallas_kernels.ragged import Ragged

TWIN = Backend()
HOPPER = Backend(mosaic=True, num_sms=132)
PORTABLE = replace(HOPPER, portable=True)
INVARIANT_BACKENDS = tuple(replace(x, invariant=True) for x in (TWIN, HOPPER, PORTABLE))

needs_mosaic = pytest.mark.skipif(
    jax.__version_info__ < MIN_MOSAIC_JAX, reason="the kernels need a newer JAX"
)


def assert_rows_close(actual, expected, dtype, rounds=1):
    """Bounds the relative error of every row, so that one bad row shows."""
    # A round is a matmul's two operands and its result. bfloat16 moves each by up to 2 ** -8.
    tolerance = rounds * {"float32": 1e-5, "bfloat16": 1e-2, "float16": 2e-3}[dtype]
    actual, expected = (np.asarray(x).astype(np.float64) for x in (actual, expected))
    error = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert np.isfinite(actual).all()
    assert error.max() < tolerance, f"{error.max()=:.2g}, {error.mean()=:.2g}"


def assert_matmul_is_right(problem, backend, expected):
    """Against NumPy's result, the twin's, and its own."""
    actual = problem.run(backend)
    assert_rows_close(actual, expected, "bfloat16")
    assert_rows_close(actual, problem.run(TWIN), "bfloat16")
    assert (actual == problem.run(backend)).all(), "a result that moves is a race"


def count_changed(actual, expected):
    """The values whose bits differ."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    return int((actual.view(f"u{actual.itemsize}") != expected.view(f"u{actual.itemsize}")).sum())


def assert_lowers(function, *arguments):
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


def abstract_model(config, folder, dtype="bfloat16"):
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint(
        folder, dtype=dtype, revision=None, hf_overrides=None, load_format="dummy"
    ).model


def tokens_per_sequence(lengths):
    counts = {new for new, _ in lengths}
    return counts.pop() if len(counts) == 1 else None


def normal(rng, dtype, *shape, scale=1.0):
    return (rng.standard_normal(shape, np.float32) * np.float32(scale)).astype(jnp.dtype(dtype))


class SlottedBatch:
    """Sequences of `(new tokens, earlier tokens)` in scattered slots, then padding."""

    def __init__(self, lengths, rng, padding=2):
        self.lengths = lengths
        new, earlier = np.array([*lengths, *[(0, 0)] * padding], np.int32).T
        self.num_owned, self.num_slots = new.sum(), len(lengths) + 3
        self.num_tokens = self.num_owned + padding
        self.slots = np.zeros(len(new), np.int32)
        self.slots[: len(lengths)] = 1 + rng.permutation(self.num_slots - 1)[: len(lengths)]
        self.query_starts = np.concatenate([[0], new.cumsum()]).astype(np.int32)
        self.ragged = Ragged(self.query_starts, new + earlier, tokens_per_sequence(lengths))
        self.used_slots = self.slots[: len(lengths)]

    def sequences(self):
        """Each one's tokens, its slot, and whether it continues."""
        for start, slot, (new, earlier) in zip(
            self.query_starts, self.slots, self.lengths, strict=False
        ):
            yield slice(start, start + new), slot, earlier > 0

    def poison(self, by_token, by_slot):
        """Puts NaN wherever it must not matter."""
        for array in by_token:
            array[self.num_owned :] = np.nan
        by_slot[0] = np.nan
        for _, slot, continues in self.sequences():
            if not continues:
                by_slot[slot] = np.nan

    def assert_others_untouched(self, before, after):
        others = np.setdiff1d(np.arange(1, self.num_slots), self.used_slots)
        np.testing.assert_array_equal(np.asarray(after)[others], before[others])


def random_lengths(seed, max_tokens):
    rng = np.random.default_rng(seed)
    count, longest = rng.integers(1, 7), 1 if seed % 3 == 0 else max_tokens
    new = [1 if rng.random() < 0.3 else int(rng.integers(1, longest + 1)) for _ in range(count)]
    return tuple((n, int(rng.integers(3))) for n in new)
