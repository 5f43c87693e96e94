"""The attention kernel against its twin and cuDNN on a GPU, at Llama-3.1-8B's head sizes.

python benchmarks/paged_attention.py [--only-fp8]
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

HEADS, KV_HEADS, DIM = 32, 8, 128
CASES = [(128, 1, 4096), (1, 1, 100_000), (4, 4096, 4096)]  # sequences, queries, keys
CALLS = 16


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only-fp8", action="store_true", help="time only FP8 pages")
    only_fp8, device = parser.parse_args().only_fp8, jax.devices()[0]
    kernel, twin = choose_backend(device, jnp.bfloat16), Backend(reason="the twin")
    rows = [(kernel, True)] if only_fp8 else [(kernel, False), (kernel, True), (twin, False)]
    print(f"{device.device_kind}, JAX {jax.__version__}")
    for num_seqs, queries, keys in CASES:
        for backend, fp8 in rows:
            seconds = seconds_per_call(num_seqs, queries, keys, backend, fp8)
            label = f"{backend}, FP8 pages" if fp8 else str(backend)
            report(num_seqs, queries, keys, label, seconds, fp8)
        if queries == keys and not only_fp8:
            report(num_seqs, queries, keys, "cuDNN", cudnn_seconds(num_seqs, keys), fp8=False)
