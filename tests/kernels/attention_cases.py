"""Ragged batches for the attention tests, with a NumPy float64 oracle."""

from dataclasses import dataclass, replace
from itertools import pairwise

import jax.numpy as jnp
import numpy as np

from pallas_kernels.paged_attention import (
    FP8,
    AttentionInputs,
    KVScales,
    paged_attention,
    pages_shape,
    write_pages,
)
from pallas_kernels.ragged import Ragged
from pallas_kernels.window import Window
from tests.kernels.common import TWIN, assert_rows_close, tokens_per_sequence


@dataclass(frozen=True)
class Case:
    lengths: tuple  # (queries, keys) for each sequence
    heads: int = 4
    kv_heads: int = 2
    dim: int = 64
    window: int = 0
    chunked: bool = False
    sinks: bool = False
    padding: int = 1  # spare sequences; prefill also gets as many spare tokens
    dtype: str = "bfloat16"
    fp8: bool = False
    kv_scales: tuple | None = None
    spans: tuple | None = None  # (sequence, start, stop): new tokens that see each other

    def __str__(self):
        kind = "decode" if tokens_per_sequence(self.lengths) == 1 else "mixed"
        shape = f"{self.heads}over{self.kv_heads}x{self.dim}"
        reach = f"{'chunk' if self.chunked else 'window'}{self.window}{'-sinks' * self.sinks}"
        pages = "-fp8" * self.fp8 + "-scaled" * bool(self.kv_scales) + "-spans" * bool(self.spans)
        return f"{kind}{len(self.lengths)}-{shape}-{reach}-{self.dtype}{pages}"

    def visible(self, queries, keys, sequence=None):
        query, key = np.arange(keys - queries, keys)[:, None], np.arange(keys)
        is_seen = key <= query
        for own, start, stop in self.spans or ():
            if own == sequence:
                is_seen |= (start <= query) & (query < stop) & (start <= key) & (key < stop)
        if self.chunked:
            return is_seen & (key // self.window >= query // self.window)
        return is_seen & (query - key < (self.window or keys))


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
# For `MIXED`: at both ends of a chunk, side by side, and over several tiles and pages.
SPANS = ((1, 0, 5), (1, 5, 7), (1, 30, 37), (2, 64, 128), (4, 185, 190), (4, 191, 322))
SCALED = {"fp8": True, "kv_scales": (0.013, 0.3)}


class Problem:
    """Random inputs. Everything that no query may see, in pages or table, is poisoned."""

    def __init__(self, case, backend, seed=0, first_page=1):
        self.case, self.backend = case, backend
        rng = np.random.default_rng(seed)
        page_size = backend.page_size
        query_lens, kv_lens = np.array(case.lengths + ((0, 0),) * case.padding, np.int32).T
        self.num_tokens = query_lens.sum()
        self.query_starts = np.concatenate([[0], query_lens.cumsum()]).astype(np.int32)
        self.ragged = Ragged(self.query_starts, kv_lens, tokens_per_sequence(case.lengths))

        def normal(*shape):
            return rng.standard_normal(shape, np.float32).astype(jnp.dtype(case.dtype))

        self.q = normal(self.num_tokens + case.padding, case.heads, case.dim)
        self.q[self.num_tokens :] = np.nan
        self.kv = [normal(2, keys, case.kv_heads, case.dim) for _, keys in case.lengths]

        self.kv_scales = case.kv_scales and KVScales(*map(jnp.float32, case.kv_scales))
        if case.fp8:  # numbers that the pages hold exactly, so that no tolerance has to grow
            scales = np.array(case.kv_scales or (1, 1), np.float32).reshape(2, 1, 1, 1)
            self.kv = [(kv / scales).astype(FP8).astype(np.float32) * scales for kv in self.kv]

        self.visible_end = None if case.spans is None else np.zeros(len(self.q), np.int32)
        for sequence, start, stop in case.spans or ():
            shift = self.query_starts[sequence + 1] - kv_lens[sequence]
            self.visible_end[start + shift : stop + shift] = stop

        self.sinks = 2 * normal(case.heads) if case.sinks else None

        counts = -(-kv_lens // page_size)
        free = list(first_page + rng.permutation(counts.sum()))
        self.table = np.zeros((len(kv_lens), counts.max() + 2), np.int32)
        for row, count in zip(self.table, counts, strict=True):
            row[:count] = [free.pop() for _ in range(count)]
        positions = [np.arange(keys) for _, keys in case.lengths]
        page_ids = [self.table[s, position // page_size] for s, position in enumerate(positions)]
        shape = pages_shape(first_page + int(counts.sum()), case.kv_heads, case.dim, backend)
        self.pages = write_pages(
            jnp.full(shape, jnp.nan, FP8 if case.fp8 else case.dtype),
            *np.concatenate(self.kv, axis=1),
            np.concatenate(page_ids),
            np.concatenate(positions) % page_size,
            self.kv_scales,
        )
        if case.window:
            for row, (queries, keys) in zip(self.table, case.lengths, strict=False):
                row[: case.visible(queries, keys)[0].argmax() // page_size] = 0

    @property
    def inputs(self):
        case = self.case
        arrays = self.q, self.pages, self.table, self.ragged
        window = Window(case.window, case.chunked)
        options = window, self.sinks, self.kv_scales, self.visible_end
        return AttentionInputs(*arrays, case.dim**-0.5, *options)

    def attend(self, inputs, backend=None):
        return paged_attention(inputs, backend or self.backend)

    def run(self, backend=None):
        out = self.attend(self.inputs, backend)
        return np.asarray(out)[: self.num_tokens].astype(np.float64)

    def expected(self):
        case, outs = self.case, []
        for index, ((queries, keys), kv) in enumerate(zip(case.lengths, self.kv, strict=True)):
            start = self.query_starts[index]
            q = self.q[start : start + queries].astype(np.float64).transpose(1, 0, 2)
            k, v = (
                kv.astype(np.float64).transpose(0, 2, 1, 3).repeat(case.heads // case.kv_heads, 1)
            )
            visible = case.visible(queries, keys, index)
            scores = np.where(visible, q @ k.transpose(0, 2, 1) * case.dim**-0.5, -np.inf)
            total = np.exp(scores).sum(-1, keepdims=True)
            if case.sinks:
                total += np.exp(self.sinks.astype(np.float64))[:, None, None]
            outs.append((np.exp(scores) / total @ v).transpose(1, 0, 2))
        return np.concatenate(outs)


def check_on_gpu(problem):
    actual = problem.run()
    assert_rows_close(actual, problem.expected(), problem.case.dtype)
    assert_rows_close(actual, problem.run(TWIN), problem.case.dtype)
    assert (actual == problem.run()).all(), "a result that moves is a race"


def check_fp8_infinities(backend):
    """One in a key or a value spoils its own sequence, and no other."""
    problem = Problem(Case(((1, 3),) * 3, heads=1, kv_heads=1, fp8=True), backend)
    kv = np.ones((2, 2, 1, 64), np.float32)
    kv[0, 0, 0, 5] = kv[1, 1, 0, 5] = -np.inf
    problem.pages = write_pages(problem.pages, *kv, problem.table[:2, 0], np.array([1, 1]))
    assert np.isfinite(problem.run()).all(axis=(1, 2)).tolist() == [False, False, True]


def with_random_spans(case, seed):
    rng, spans = np.random.default_rng(seed), []
    for sequence, (queries, keys) in enumerate(case.lengths):
        cuts = np.unique([keys, *rng.integers(keys - queries, keys, 4)]).tolist()
        spans += [(sequence, *pair) for pair in pairwise(cuts) if rng.random() < 0.7]
    return replace(case, spans=tuple(spans))


def random_case(seed, max_keys, **fields):
    rng = np.random.default_rng(seed)
    keys = rng.integers(1, max_keys, rng.integers(1, 7))
    decode = seed % 2 == 0
    queries = [1 if decode or rng.random() < 0.3 else rng.integers(1, n + 1) for n in keys]
    kv_heads = int(rng.integers(1, 4))
    return Case(
        tuple((int(q), int(k)) for q, k in zip(queries, keys, strict=True)),
        heads=kv_heads * int(rng.integers(1, 8)),
        kv_heads=kv_heads,
        window=int(rng.integers(1, max_keys)) if seed % 3 else 0,
        chunked=seed % 3 == 2,
        sinks=seed % 4 < 2,
        padding=int(rng.integers(0, 4)),
        **fields,
    )
