"""The attention kernel against its twin and cuDNN on a GPU, at Llama-3.1-8B's head sizes.

python benchmarks/paged_attention.py [--only-fp8 | --spans]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.backend import Backend, choose_backend
from pallas_kernels.paged_attention import (
    FP8,
    AttentionInputs,
    KVScales,
    paged_attention,
    pages_shape,
)
from pallas_kernels.ragged import Ragged
from pallas_kernels.window import Window

HEADS, KV_HEADS, DIM = 32, 8, 128
CASES = [(128, 1, 4096), (1, 1, 100_000), (4, 4096, 4096)]  # sequences, queries, keys
CALLS = 16
# Heads, KV heads, channels and window, as in Gemma 3 27B and Gemma 4 26B.
SPAN_SHAPES, SPAN = [(32, 16, 128, 0), (16, 8, 256, 1024)], 256


normal = partial(jax.random.normal, jax.random.key(0), dtype=jnp.bfloat16)


def chained_seconds(attend: Callable[..., jax.Array], *arrays: Any) -> float:
    @jax.jit
    def chain(q: jax.Array, *rest: Any) -> jax.Array:
        for _ in range(CALLS):  # in one program, as in a model, so that launches do not count
            q = attend(q, *rest)
        return q

    times = []
    for _ in range(4):
        start = time.perf_counter()
        chain(*arrays).block_until_ready()
        times.append((time.perf_counter() - start) / CALLS)
    return statistics.median(times[1:])


def cudnn_seconds(num_seqs: int, length: int) -> float:
    """Without pages, and with every sequence the same length."""
    attend = partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    k, v = normal((2, num_seqs, length, KV_HEADS, DIM))
    return chained_seconds(attend, normal((num_seqs, length, HEADS, DIM)), k, v)


def seconds_per_call(num_seqs: int, queries: int, keys: int, backend: Backend, fp8: bool) -> float:
    pages_per_seq = -(-keys // backend.page_size)
    table = np.random.default_rng(0).permutation(num_seqs * pages_per_seq).astype(np.int32)
    pages = normal(pages_shape(table.size, KV_HEADS, DIM, backend))
    kv_scales = KVScales(jnp.float32(1), jnp.float32(1)) if fp8 else None
    arrays = (
        normal((num_seqs * queries, HEADS, DIM)),
        pages.astype(FP8) if fp8 else pages,
        jnp.asarray(table.reshape(num_seqs, -1)),
        Ragged(jnp.arange(num_seqs + 1) * queries, jnp.full(num_seqs, keys), queries),
    )

    def attend(*arrays: Any) -> jax.Array:
        inputs = AttentionInputs(*arrays[:-1], scale=DIM**-0.5, kv_scales=arrays[-1])
        return paged_attention(inputs, backend)

    return chained_seconds(attend, *arrays, kv_scales)


def report(num_seqs: int, queries: int, keys: int, label: str, seconds: float, fp8: bool) -> None:
    if queries == 1:
        num_bytes = num_seqs * keys * KV_HEADS * DIM * (2 if fp8 else 4)
        rate = f"{num_bytes / seconds / 1e12:.2f} TB/s"
    else:  # two matmuls over the causal half
        rate = f"{2 * num_seqs * queries * keys * HEADS * DIM / seconds / 1e12:.0f} TFLOP/s"
    print(f"{num_seqs} x {queries} x {keys}, {label}: {seconds * 1e3:.3f} ms, {rate}", flush=True)


def report_spans(backend: Backend, queries: int = 4096) -> None:
    """What text pays in an engine that takes bidirectional spans, and what the spans cost."""
    table = jnp.arange(queries // backend.page_size)[None]
    ragged = Ragged(jnp.array([0, queries]), jnp.array([queries]))
    spans = jnp.arange(queries) // SPAN * SPAN + SPAN
    for heads, kv_heads, dim, window in SPAN_SHAPES:
        q = normal((queries, heads, dim))
        pages = normal(pages_shape(table.size, kv_heads, dim, backend))

        def attend(q: jax.Array, *arrays: Any, window: int = window) -> jax.Array:
            scale = q.shape[-1] ** -0.5
            inputs = AttentionInputs(q, *arrays[:3], scale, Window(window), visible_end=arrays[3])
            return paged_attention(inputs, backend)

        for label, ends in {"causal": None, "text": 0 * spans, "spans": spans}.items():
            seconds = chained_seconds(attend, q, pages, table, ragged, ends)
            print(f"{heads} x {dim}, window {window}, {label}: {seconds * 1e3:.3f} ms", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only-fp8", action="store_true", help="time only FP8 pages")
    parser.add_argument("--spans", action="store_true", help="time only bidirectional spans")
    arguments, device = parser.parse_args(), jax.devices()[0]
    only_fp8 = arguments.only_fp8
    kernel, twin = choose_backend(device, jnp.bfloat16), Backend(reason="the twin")
    rows = [(kernel, True)] if only_fp8 else [(kernel, False), (kernel, True), (twin, False)]
    print(f"{device.device_kind}, JAX {jax.__version__}")
    if arguments.spans:
        report_spans(kernel)
    for num_seqs, queries, keys in [] if arguments.spans else CASES:
        for backend, fp8 in rows:
            seconds = seconds_per_call(num_seqs, queries, keys, backend, fp8)
            label = f"{backend}, FP8 pages" if fp8 else str(backend)
            report(num_seqs, queries, keys, label, seconds, fp8)
        if queries == keys and not only_fp8:
            report(num_seqs, queries, keys, "cuDNN", cudnn_seconds(num_seqs, keys), fp8=False)
