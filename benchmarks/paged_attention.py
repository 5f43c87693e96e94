"""The attention kernel against its twin on a GPU, at Llama-3.1-8B's head sizes.

python benchmarks/paged_attention.py
"""

import statistics
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.backend import Backend, choose_backend
from pallas_kernels.paged_attention import paged_attention, pages_shape

HEADS, KV_HEADS, DIM = 32, 8, 128
CASES = [(128, 1, 4096), (1, 1, 100_000), (4, 4096, 4096)]  # sequences, queries, keys
CALLS = 16


def seconds_per_call(num_seqs: int, queries: int, keys: int, backend: Backend) -> float:
    pages_per_seq = -(-keys // backend.page_size)
    table = np.random.default_rng(0).permutation(num_seqs * pages_per_seq).astype(np.int32)
    normal = partial(jax.random.normal, jax.random.key(0), dtype=jnp.bfloat16)
    arrays = (
        normal((num_seqs * queries, HEADS, DIM)),
        normal(pages_shape(table.size, KV_HEADS, DIM, backend)),
        jnp.asarray(table.reshape(num_seqs, -1)),
        jnp.arange(num_seqs + 1) * queries,
        jnp.full(num_seqs, keys),
    )

    @jax.jit
    def chain(q: jax.Array, *rest: jax.Array) -> jax.Array:
        for _ in range(CALLS):  # in one program, as in a model, so that launches do not count
            q = paged_attention(q, *rest, scale=DIM**-0.5, backend=backend, decode=queries == 1)
        return q

    times = []
    for _ in range(4):
        start = time.perf_counter()
        chain(*arrays).block_until_ready()
        times.append((time.perf_counter() - start) / CALLS)
    return statistics.median(times[1:])


if __name__ == "__main__":
    device = jax.devices()[0]
    print(f"{device.device_kind}, JAX {jax.__version__}")
    for num_seqs, queries, keys in CASES:
        for backend in (choose_backend(device, jnp.bfloat16), Backend(reason="the twin")):
            seconds = seconds_per_call(num_seqs, queries, keys, backend)
            if queries == 1:
                rate = f"{num_seqs * keys * KV_HEADS * DIM * 4 / seconds / 1e12:.2f} TB/s"
            else:  # two matmuls over the causal half
                rate = f"{2 * num_seqs * queries * keys * HEADS * DIM / seconds / 1e12:.0f} TFLOP/s"
            print(f"{num_seqs} x {queries} x {keys}, {backend}: {seconds * 1e3:.3f} ms, {rate}")
