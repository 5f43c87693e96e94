"""What batch invariance costs each operation on a GPU. `dense_matmul.py` has unquantized matmuls.

python benchmarks/invariance.py [--only norm-and-sampler mixers fp8]
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from kernel_work import CALLS, KEY_DIM, Work, experts, make_packed, token_inputs
from timing import normal, start

from jaxllm.engine.sampling import logprobs, selection
from pallas_kernels import fp8_matmul as fp8
from pallas_kernels.backend import MOSAIC_PAGE_SIZE as PAGE
from pallas_kernels.backend import Backend
from pallas_kernels.dense_matmul import Norm
from pallas_kernels.packed_matmul import Packed, PackedInputs, packed_matmul
from pallas_kernels.paged_attention import AttentionInputs, paged_attention
from pallas_kernels.ragged import Ragged
from pallas_kernels.recurrence import RecurrenceInputs, TokenInputs, recur
from pallas_kernels.row_sums import NormInputs, rms_norm

HYBRID, VOCAB_SIZE, NUM_PAGES, TABLE_PAGES = "Qwen3.6-35B-A3B", 151_936, 4096, 512
# The hybrid's outputs and inputs: DeltaNet's two matrices, and the shared expert's.
MATRICES = (12_288, 2048), (2048, 4096), (1024, 2048), (2048, 512)

_lengths = np.random.default_rng(0).lognormal(5, 1, (2, 250)).clip(4, 1024).astype(int)
DECODES, PROMPTS = [(1, n) for n in _lengths.sum(0)], [(n, n) for n in _lengths[0]]
# A bucket's tokens and sequences, and each sequence's new tokens and length.
ONE = {f"1 x {n}": (1, 1, [(1, n)]) for n in (128, 4096, 30_000)}
DECODE = {"250 decodes": (256, 256, DECODES)}
MIXED = {f"250 decodes and {n}": (1024, 256, [*DECODES, (n, n)]) for n in (200, 750)}
PREFILL = {"16 prompts": (4096, 256, PROMPTS[:16]), "a prompt of 4096": (4096, 256, [(4096, 4096)])}

Cases = Iterator[tuple[str, Work]]


def norm(*shape: int) -> Work:
    def step(backend: Backend, x: jax.Array, weight: jax.Array) -> jax.Array:
        for _ in range(CALLS):
            if backend.invariant:
                x = rms_norm(NormInputs(x, weight, 1e-6), backend)
            else:
                x = Norm(weight, 1e-6)(x)
            x = jax.lax.optimization_barrier(x)
        return x

    return Work(step, (normal(*shape), normal(shape[-1])))


def draws(count: int) -> Work:
    def step(backend: Backend, _: jax.Array, logits: jax.Array, keys: jax.Array) -> jax.Array:
        tokens = selection.draw(logits, keys, jnp.ones((count, 1), bool), backend.invariant)
        return logprobs.own(logits, tokens[:, None], backend.invariant)

    logits = -jnp.abs(normal(count, VOCAB_SIZE).astype(jnp.float32))
    return Work(
        step, (jnp.zeros((count, 3)), logits, jax.random.split(jax.random.key(0), count)), 1
    )


def attention(heads: int, kv_heads: int, dim: int, num_tokens: int, ragged: Ragged) -> Work:
    def step(backend: Backend, q: jax.Array, ragged: Ragged, pages: jax.Array) -> jax.Array:
        counts = -(-ragged.kv_lens // PAGE)
        table = (counts.cumsum() - counts)[:, None] + jnp.arange(TABLE_PAGES)
        for _ in range(CALLS):
            q = paged_attention(AttentionInputs(q, pages, table, ragged, dim**-0.5), backend)
        return q

    pages = normal(NUM_PAGES, kv_heads, 2, PAGE, dim)
    return Work(step, (normal(num_tokens, heads, dim), ragged, pages))


def deltanet(num_tokens: int, ragged: Ragged) -> Work:
    def step(backend: Backend, carry: Any, ragged: Ragged, by_token: TokenInputs) -> Any:
        for _ in range(CALLS):
            own, slots = by_token._replace(v=carry[0]), jnp.arange(len(ragged.kv_lens))
            carry = recur(RecurrenceInputs(own, carry[1], slots, ragged, True), backend)
        return carry

    by_token = token_inputs(HYBRID, num_tokens)
    states = jnp.zeros((len(ragged.kv_lens), *by_token.v.shape[1:], KEY_DIM))
    return Work(step, ((by_token.v, states), ragged, by_token))


def fp8_matrices(num_tokens: int, num_layers: int = 4) -> Work:
    def step(backend: Backend, x: jax.Array, matrices: list[Packed]) -> jax.Array:
        y = x
        for weights in matrices:
            y = y[:, : weights.shape[1]]
            if fp8.is_faster(weights, len(y), backend):
                inputs = fp8.Fp8Inputs(fp8.quantize(y, backend), weights, None, None, None, x.dtype)
                y = fp8.fp8_matmul(inputs, backend)
            else:
                y = packed_matmul(PackedInputs(y, weights), backend)
        return x + 1e-6 * y  # the values stay ordinary, and zeros would draw less power

    packed = (make_packed("FP8, blocks", *shape) for shape in MATRICES * num_layers)
    matrices = [replace(weights, takes_fp8=True) for weights in packed]
    return Work(step, (normal(num_tokens, MATRICES[0][1]), matrices), num_layers)


def row_cases() -> Cases:
    for shape in ((256, 4096), (8192, 4096), (8192, 32, 128)):
        yield f"norm of {shape}", norm(*shape)
    yield "256 draws and their log-probabilities", draws(256)


def mixer_cases() -> Cases:
    for name, make, steps in (
        (f"{HYBRID}'s DeltaNet", deltanet, DECODE | MIXED | PREFILL),
        ("Qwen3-8B's attention", partial(attention, 32, 8, 128), DECODE | ONE | PREFILL),
        (f"{HYBRID}'s attention", partial(attention, 16, 2, 256), DECODE),
    ):
        for label, (num_tokens, num_seqs, lengths) in steps.items():
            new, total = np.pad(lengths, ((0, num_seqs - len(lengths)), (0, 0))).T
            most = 1 if num_tokens == num_seqs else None
            ragged = Ragged(jnp.asarray(np.append(0, new.cumsum())), jnp.asarray(total), most)
            yield f"{name}, {label}", make(num_tokens, ragged)


def fp8_cases() -> Cases:
    for tokens in (1, 256, 1024, 4096):
        yield f"{HYBRID}'s dense matrices, {tokens} tokens", fp8_matrices(tokens)
        yield f"{HYBRID}'s experts, {tokens} tokens", experts(HYBRID, tokens, "FP8, blocks", True)


if __name__ == "__main__":
    groups = {"norm-and-sampler": row_cases, "mixers": mixer_cases, "fp8": fp8_cases}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    arguments, (default, _) = parser.parse_args(), start()
    backends = default, replace(default, invariant=True, fp8_activations=False)
    for group in arguments.only:
        for name, work in groups[group]():
            usual, invariant = (1e6 * work.seconds(backend) for backend in backends)
            print(f"{name}: {usual:.1f} us, invariant {invariant:.1f} us", flush=True)
