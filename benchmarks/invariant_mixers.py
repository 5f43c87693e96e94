"""What batch invariance costs one layer of attention or DeltaNet, on a GPU.

python benchmarks/invariant_mixers.py
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import median_seconds, normal, start

from pallas_kernels.backend import Backend
from pallas_kernels.paged_attention import AttentionInputs, paged_attention, pages_shape
from pallas_kernels.ragged import Ragged
from pallas_kernels.recurrence import RecurrenceInputs, TokenInputs, recur

LAYERS, NUM_PAGES, TABLE_PAGES = 8, 4096, 512
_lengths = np.random.default_rng(0).lognormal(5, 1, (2, 250)).clip(4, 1024).astype(int)
DECODES, PROMPTS = [(1, n) for n in _lengths.sum(0)], [(n, n) for n in _lengths[0]]
# Tokens and sequences of a bucket, and steps for it as each sequence's new tokens and length.
ONE = 1, 1, {f"1 x {n}": [(1, n)] for n in (128, 4096, 30_000)}
DECODE = 256, 256, {"250 decodes": DECODES}
MIXED = 1024, 256, {f"250 decodes and {n}": [*DECODES, (n, n)] for n in (200, 750)}
PREFILL = 4096, 256, {"16 prompts": PROMPTS[:16], "a prompt of 4096": [(4096, 4096)]}


def attention(heads: int, kv_heads: int, dim: int, num_tokens: int, backend: Backend) -> Any:
    def step(q: jax.Array, ragged: Ragged, pages: jax.Array) -> jax.Array:
        counts = -(-ragged.kv_lens // backend.page_size)
        table = (counts.cumsum() - counts)[:, None] + jnp.arange(TABLE_PAGES)
        for _ in range(LAYERS):
            q = paged_attention(AttentionInputs(q, pages, table, ragged, dim**-0.5), backend)
        return q

    pages = normal(*pages_shape(NUM_PAGES, kv_heads, dim, backend))
    return step, lambda: normal(num_tokens, heads, dim), pages


def deltanet(num_tokens: int, backend: Backend) -> Any:
    def step(carry: Any, ragged: Ragged, by_token: TokenInputs) -> Any:
        for _ in range(LAYERS):
            own, slots = by_token._replace(v=carry[0]), jnp.arange(len(ragged.kv_lens))
            carry = recur(RecurrenceInputs(own, carry[1], slots, ragged, True), backend)
        return carry

    k, gates = normal(num_tokens, 16, 128, scale=0.07), jnp.full((num_tokens, 32), 0.1)
    by_token = TokenInputs(k[::-1], k, gates, -gates, gates)
    return step, lambda: (normal(num_tokens, 32, 128), jnp.zeros((256, 32, 128, 128))), by_token


def compare(name: str, make: Callable[..., Any], bucket: Any, backend: Backend) -> None:
    num_tokens, num_seqs, steps = bucket
    made = [make(num_tokens, replace(backend, invariant=mode)) for mode in (False, True)]
    for label, lengths in steps.items():
        new, total = np.pad(lengths, ((0, num_seqs - len(lengths)), (0, 0))).T
        most = 1 if num_tokens == num_seqs else None
        ragged = Ragged(jnp.asarray(np.append(0, new.cumsum())), jnp.asarray(total), most)
        default, invariant = (
            median_seconds(step, carry(), ragged, constant) / LAYERS * 1e6
            for step, carry, constant in made
        )
        print(f"{name}, {label}: {default:.0f} us, invariant {invariant:.0f} us", flush=True)


if __name__ == "__main__":
    backend, _ = start()
    for bucket in (DECODE, MIXED, PREFILL):
        compare("Qwen3.6-35B-A3B's DeltaNet", deltanet, bucket, backend)
    for bucket in (DECODE, ONE, PREFILL):
        compare("Qwen3-8B's attention", partial(attention, 32, 8, 128), bucket, backend)
    compare("Qwen3.6-35B-A3B's attention", partial(attention, 16, 2, 256), DECODE, backend)
