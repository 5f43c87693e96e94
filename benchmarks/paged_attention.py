"""The attention kernel against its twin and cuDNN on a GPU, at Llama-3.1-8B's head sizes.

python benchmarks/paged_attention.py [--only-fp8 | --spans]
"""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from kernel_work import CALLS, Work, attention
from timing import normal, start

from pallas_kernels.backend import Backend
from pallas_kernels.paged_attention import AttentionInputs, paged_attention, pages_shape
from pallas_kernels.ragged import Ragged
from pallas_kernels.window import Window

CASES = [(128, 1, 4096), (1, 1, 100_000), (4, 4096, 4096)]  # sequences, queries, keys
# Heads, KV heads, channels and window, as in Gemma 3 27B and Gemma 4 26B.
SPAN_SHAPES, SPAN, SPAN_QUERIES = [(32, 16, 128, 0), (16, 8, 256, 1024)], 256, 4096

Rows = Iterator[tuple[str, Work, Backend]]


def on_cudnn(paged: Work, num_seqs: int) -> Work:
    """The same prompts without pages."""

    def step(_: Backend, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        for _ in range(CALLS):
            q = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
        return q

    q, pages, *_ = paged.arrays
    q = q.reshape(num_seqs, -1, *q.shape[1:])
    k, v = normal(2, *q.shape[:2], pages.shape[1], q.shape[3])
    return paged._replace(step=step, arrays=(q, k, v))


def causal_rows(kernel: Backend, only_fp8: bool) -> Rows:
    for num_seqs, queries, keys in CASES:
        name = f"{num_seqs} x {queries} x {keys}"
        yield f"{name}, FP8 pages", attention(num_seqs, queries, keys, fp8=True), kernel
        if not only_fp8:
            work = attention(num_seqs, queries, keys)
            yield name, work, kernel
            yield f"{name}, twin", work, Backend()
            if queries == keys:
                yield f"{name}, cuDNN", on_cudnn(work, num_seqs), kernel


def span_rows(kernel: Backend) -> Rows:
    """What text pays in an engine that takes bidirectional spans, and what the spans cost."""

    def step(window: Window, backend: Backend, q: jax.Array, ends: Any, *cache: Any) -> jax.Array:
        for _ in range(CALLS):
            inputs = AttentionInputs(q, *cache, q.shape[-1] ** -0.5, window, visible_end=ends)
            q = paged_attention(inputs, backend)
        return q

    table = jnp.arange(SPAN_QUERIES // kernel.page_size)[None]
    ragged = Ragged(jnp.array([0, SPAN_QUERIES]), jnp.array([SPAN_QUERIES]))
    spans = jnp.arange(SPAN_QUERIES) // SPAN * SPAN + SPAN
    for heads, kv_heads, dim, window in SPAN_SHAPES:
        q = normal(SPAN_QUERIES, heads, dim)
        pages = normal(*pages_shape(table.size, kv_heads, dim, kernel))
        for label, ends in {"causal": None, "text": 0 * spans, "spans": spans}.items():
            work = Work(partial(step, Window(window)), (q, ends, pages, table, ragged))
            yield f"{heads} x {dim}, window {window}, {label}", work, kernel


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only-fp8", action="store_true", help="time only FP8 pages")
    parser.add_argument("--spans", action="store_true", help="time only bidirectional spans")
    arguments, (kernel, copy_rate) = parser.parse_args(), start()
    rows = span_rows(kernel) if arguments.spans else causal_rows(kernel, arguments.only_fp8)
    for name, work, backend in rows:
        seconds = work.seconds(backend, num_queued=10 if backend.mosaic else 1)
        print(f"{name}: {work.describe(seconds, copy_rate)}", flush=True)
