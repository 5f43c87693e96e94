"""The portable kernels on a GPU, beside Hopper's if it is one.

python benchmarks/portable.py
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from experts import SHAPES
from packed_matmul import IN_SIZE, OUT_SIZE, copies, make_packed
from packed_matmul import step as packed_step
from timing import median_seconds, normal, start

from jaxllm.layers.activations import swiglu
from pallas_kernels.backend import Backend
from pallas_kernels.experts import Stage, run_experts
from pallas_kernels.paged_attention import FP8, AttentionInputs, paged_attention
from pallas_kernels.ragged import Ragged
from pallas_kernels.recurrence import RecurrenceInputs, TokenInputs, recur

CALLS = 8  # in one program, as in a model, so that launches do not count


class Work(NamedTuple):
    step: Callable[..., Any]  # from a backend, the carry and the constants to the next carry
    arrays: tuple  # the carry, then the constants
    num_calls: int
    num_bytes: float  # that one call must move
    num_flops: float


def attention(num_seqs: int, queries: int, keys: int, dim: int = 128, fp8: bool = False) -> Work:
    heads, kv_heads = 4096 // dim, 1024 // dim
    table = np.random.default_rng(0).permutation(num_seqs * -(-keys // 64)).astype(np.int32)
    pages = normal(table.size, kv_heads, 2, 64, dim).astype(FP8 if fp8 else jnp.bfloat16)
    ragged = Ragged(np.arange(num_seqs + 1) * queries, np.full(num_seqs, keys), queries)

    def step(backend: Backend, q: jax.Array, *rest: Any) -> jax.Array:
        for _ in range(CALLS):
            q = paged_attention(AttentionInputs(q, *rest, scale=dim**-0.5), backend)
        return q

    q = normal(num_seqs * queries, heads, dim)
    arrays = q, pages, *jax.device_put((table.reshape(num_seqs, -1), ragged))
    return Work(step, arrays, CALLS, pages.nbytes, 2 * num_seqs * queries * keys * heads * dim)


def experts(name: str, tokens: int, form: str | None = None) -> Work:
    num_experts, choices, hidden, width, parts = SHAPES[name]

    def make(*shape: int) -> Any:
        if form is None:
            return normal(num_experts, *shape, scale=shape[-1] ** -0.5)
        one = make_packed(form, *shape[1:])
        return jax.tree.map(lambda x: jnp.tile(x, (num_experts, shape[0], 1, 1)), one)

    def step(backend: Backend, x: jax.Array, routes: jax.Array, weights: tuple) -> jax.Array:
        stages = Stage(weights[0], None, swiglu), Stage(weights[1], None, None)
        for ids in routes:
            shares = jnp.full(ids.shape, 1e-4)  # zeros would draw less power
            x = (x + run_experts(x, ids, shares, stages, backend)).astype(x.dtype)
        return x

    weights = make(parts, width, hidden), make(1, hidden, width)
    routes = np.random.default_rng(0).random((CALLS, tokens, num_experts)).argsort()[..., :choices]
    share = np.mean([np.unique(ids).size for ids in routes]) / num_experts
    arrays = normal(tokens, hidden), list(map(jnp.int32, routes)), weights
    num_flops = 2 * (parts + 1) * hidden * width * tokens * choices
    return Work(step, arrays, CALLS, share * total_bytes(weights), num_flops)


def packed(form: str, tokens: int) -> Work:
    matrices = copies(make_packed(form))
    arrays, num_flops = (normal(tokens, IN_SIZE), matrices), 2 * tokens * IN_SIZE * OUT_SIZE
    return Work(packed_step, arrays, len(matrices), total_bytes(matrices[0]), num_flops)


def recurrence(num_seqs: int, length: int, delta_rule: bool) -> Work:
    """At the sizes of Qwen3.6-27B, or without the delta rule of Nemotron-3-Nano."""
    groups, heads, value_dim = (16, 48, 128) if delta_rule else (8, 64, 64)
    gates = np.random.default_rng(0).random((2, num_seqs * length, heads), np.float32)
    k, v = normal(len(gates[0]), groups, 128, scale=0.07), normal(*gates[0].shape, value_dim)
    inputs = TokenInputs(k[::-1], k, v, jnp.asarray(-0.1 * gates[0]), jnp.asarray(gates[1]))
    ragged = Ragged(jnp.arange(num_seqs + 1) * length, jnp.full(num_seqs, length + 1), length)

    def step(backend: Backend, carry: list, layers: list[TokenInputs], batch: tuple) -> list:
        return [
            recur(RecurrenceInputs(own, state, *batch, delta_rule), backend)
            for own, (_, state) in zip(layers, carry, strict=True)
        ]

    carry = [(v, jnp.zeros((num_seqs, heads, value_dim, 128)))] * CALLS
    layers = [jax.tree.map(jnp.copy, inputs) for _ in range(CALLS)]
    return Work(
        step, (carry, layers, (jnp.arange(num_seqs), ragged)), CALLS, 2 * carry[0][1].nbytes, 0
    )


def total_bytes(tree: Any) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(tree))


CASES = [
    partial(attention, 128, 1, 4096),
    partial(attention, 128, 1, 4096, fp8=True),
    partial(attention, 128, 1, 4096, dim=256),
    partial(attention, 1, 1, 100_000),
    *(partial(attention, 4, 4096, 4096, dim=dim) for dim in (128, 256, 512)),
    *(partial(experts, "Qwen3.6-35B-A3B", tokens) for tokens in (1, 64, 8192)),
    *(partial(experts, "gpt-oss-20b", tokens, "MXFP4") for tokens in (1, 64, 8192)),
    *(partial(packed, form, 8) for form in ("FP8, blocks", "NVFP4", "W4A16", "Q4_K")),
    partial(packed, "W4A16", 256),
    *(
        partial(recurrence, *sizes, rule)
        for sizes in ((64, 1), (1, 8192))
        for rule in (True, False)
    ),
]


def describe(case: partial, work: Work, backend: Backend, seconds: float, copy_rate: float) -> str:
    seconds /= work.num_calls
    return (
        f"{case.func.__name__}{case.args} {case.keywords or ''}, {backend}: "
        f"{seconds * 1e6:.1f} us, {work.num_bytes / copy_rate / seconds:.0%} of floor, "
        f"{work.num_flops / seconds / 1e12:.0f} TFLOP/s"
    )


if __name__ == "__main__":
    chosen, copy_rate = start()
    for case in CASES:
        work = case()
        for backend in dict.fromkeys([chosen, replace(chosen, portable=True)]):
            carry = jax.tree.map(jnp.copy, work.arrays[0])
            seconds = median_seconds(partial(work.step, backend), carry, *work.arrays[1:])
            print(describe(case, work, backend, seconds, copy_rate), flush=True)
