"""The work that the kernels' benchmarks time, at real models' sizes and on random values."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from timing import median_seconds, normal

from jaxllm.layers.activations import squared_relu, swiglu
from jaxllm.runtime.devices import total_bytes
from pallas_kernels.backend import MOSAIC_PAGE_SIZE as PAGE
from pallas_kernels.backend import Backend
from pallas_kernels.experts import Stage, run_experts
from pallas_kernels.packed_matmul import Encoding, Packed, PackedInputs, packed_matmul
from pallas_kernels.packed_matmul.words import EVEN_E4M3
from pallas_kernels.paged_attention import FP8, AttentionInputs, paged_attention
from pallas_kernels.ragged import Ragged
from pallas_kernels.recurrence import RecurrenceInputs, TokenInputs, recur

CALLS = 8  # in one program, as in a model, so that launches do not count
IN_SIZE, OUT_SIZE = 4096, 28672  # of the dense matrix
# Experts, choices, hidden size, width, parts.
EXPERTS = {
    "Gemma-4-26B-A4B": (128, 8, 2816, 704, 2),
    "Nemotron-3-Nano": (128, 6, 2688, 1856, 1),
    "gpt-oss-20b": (32, 4, 2880, 2880, 2),
    "Qwen3.6-35B-A3B": (256, 8, 2048, 512, 2),
}
# Groups, heads, size of a value, delta rule.
RECURRENCES = {
    "Qwen3.6-27B": (16, 48, 128, True),
    "Qwen3.6-35B-A3B": (16, 32, 128, True),
    "Nemotron-3-Nano": (8, 64, 64, False),
}
KEY_DIM = 128
# Kind, group size, and each array's typical value.
FORMS = {
    "FP8, blocks": ("e4m3", 128, {"scales": np.float32(2e-4)}),
    "FP8, per channel": ("e4m3", 0, {"row_scales": np.float32(2e-4)}),
    "NVFP4": ("e2m1", 16, {"scales": jnp.float8_e4m3fn(96), "row_scales": np.float32(6e-5)}),
    "MXFP4": ("e2m1", 32, {"scales": np.uint8(120)}),
    "W4A16": ("uint4", 128, {"scales": jnp.bfloat16(3e-3)}),
    "GPTQ and AWQ": ("uint4", 128, {"scales": np.float16(3e-3), "zeros": np.int16(8)}),
    "Q4_K": (
        *("uint4", 32),
        {"scales": np.uint16(0x2020), "super_scales": np.float16(1e-4)}
        | {"super_mins": np.float16(8e-4)},
    ),
}


class Work(NamedTuple):
    step: Callable[..., Any]  # from a backend, the carry and the constants to the next carry
    arrays: tuple  # the carry, then the constants
    num_calls: int = CALLS
    num_bytes: float = 0  # that one call must move
    num_flops: float = 0

    def seconds(self, backend: Backend, num_queued: int = 10) -> float:
        """Of one call."""
        step, carry = partial(self.step, backend), jax.tree.map(jnp.copy, self.arrays[0])
        return median_seconds(step, carry, *self.arrays[1:], num_queued=num_queued) / self.num_calls

    def describe(self, seconds: float, copy_rate: float) -> str:
        floor = f", {self.num_bytes / copy_rate / seconds:.0%} of floor" if self.num_bytes else ""
        arithmetic = f", {self.num_flops / seconds / 1e12:.0f} TFLOP/s" if self.num_flops else ""
        return f"{seconds * 1e6:.1f} us{floor}{arithmetic}"


def attention(num_seqs: int, queries: int, keys: int, dim: int = 128, fp8: bool = False) -> Work:
    """With heads of 128 channels, it is Llama-3.1-8B's."""
    heads, kv_heads = 4096 // dim, 1024 // dim
    table = np.random.default_rng(0).permutation(num_seqs * -(-keys // PAGE)).astype(np.int32)
    pages = normal(table.size, kv_heads, 2, PAGE, dim).astype(FP8 if fp8 else jnp.bfloat16)
    ragged = Ragged(np.arange(num_seqs + 1) * queries, np.full(num_seqs, keys), queries)

    def step(backend: Backend, q: jax.Array, *rest: Any) -> jax.Array:
        for _ in range(CALLS):
            q = paged_attention(AttentionInputs(q, *rest, scale=dim**-0.5), backend)
        return q

    q = normal(num_seqs * queries, heads, dim)
    arrays = q, pages, *jax.device_put((table.reshape(num_seqs, -1), ragged))
    return Work(step, arrays, CALLS, pages.nbytes, 2 * num_seqs * queries * keys * heads * dim)


def experts(model: str, tokens: int, form: str | None = None, takes_fp8: bool = False) -> Work:
    """From the chosen experts to their weighted sum, with uniform routing."""
    num_experts, choices, hidden, width, parts = EXPERTS[model]
    activation = swiglu if parts == 2 else squared_relu

    def make(*shape: int) -> Any:
        if form is None:
            return normal(num_experts, *shape, scale=shape[-1] ** -0.5)
        one = replace(make_packed(form, *shape[1:]), takes_fp8=takes_fp8)
        return jax.tree.map(lambda x: jnp.tile(x, (num_experts, shape[0], 1, 1)), one)

    def step(backend: Backend, x: jax.Array, routes: list, weights: tuple) -> jax.Array:
        stages = Stage(weights[0], None, activation), Stage(weights[1], None, None)
        for ids in routes:
            # The residual keeps the values ordinary, and zeros would draw less power.
            shares = jnp.full(ids.shape, 1e-4)
            x = (x + run_experts(x, ids, shares, stages, backend)).astype(x.dtype)
        return x

    weights = make(parts, width, hidden), make(1, hidden, width)
    routes = np.random.default_rng(0).random((CALLS, tokens, num_experts)).argsort()[..., :choices]
    share = np.mean([np.unique(ids).size for ids in routes]) / num_experts
    arrays = normal(tokens, hidden), list(map(jnp.int32, routes)), weights
    num_flops = 2 * (parts + 1) * hidden * width * tokens * choices
    return Work(step, arrays, CALLS, share * total_bytes(weights), num_flops)


def matmul(form: str | None, tokens: int) -> Work:
    """In bfloat16 without a `form`. It goes through 1 GB of weights, so that L2 cannot help."""
    weights = (
        make_packed(form, OUT_SIZE, IN_SIZE) if form else normal(OUT_SIZE, IN_SIZE, scale=0.02)
    )
    count = -(-(10**9) // total_bytes(weights)) if tokens < 1000 else 4  # arithmetic limits these

    def step(backend: Backend, x: jax.Array, matrices: list) -> jax.Array:
        for own in matrices:
            y = packed_matmul(PackedInputs(x, own), backend) if form else x @ own.T
            x += 1e-3 * sum(jnp.split(y, OUT_SIZE // IN_SIZE, axis=1))
        return x

    matrices = [jax.device_put(weights, may_alias=False) for _ in range(count)]
    arrays, num_flops = (normal(tokens, IN_SIZE), matrices), 2 * tokens * IN_SIZE * OUT_SIZE
    return Work(step, arrays, count, total_bytes(weights), num_flops)


def recurrence(model: str, num_seqs: int, length: int) -> Work:
    """Each layer has its own state and gates, so that nothing is cached or computed only once."""
    _, heads, value_dim, delta_rule = RECURRENCES[model]
    inputs = token_inputs(model, num_seqs * length)
    ragged = Ragged(jnp.arange(num_seqs + 1) * length, jnp.full(num_seqs, length + 1), length)

    def step(backend: Backend, carry: list, layers: list[TokenInputs], batch: tuple) -> list:
        return [
            recur(RecurrenceInputs(own, state, *batch, delta_rule), backend)
            for own, (_, state) in zip(layers, carry, strict=True)
        ]

    states = jnp.zeros((num_seqs, heads, value_dim, KEY_DIM))
    layers = [jax.tree.map(jnp.copy, inputs) for _ in range(CALLS)]
    arrays = [(inputs.v, states)] * CALLS, layers, (jnp.arange(num_seqs), ragged)
    return Work(step, arrays, CALLS, 2 * states.nbytes)


def token_inputs(model: str, num_tokens: int) -> TokenInputs:
    groups, heads, value_dim, _ = RECURRENCES[model]
    gates = np.random.default_rng(0).random((2, num_tokens, heads), np.float32)
    k, v = normal(num_tokens, groups, KEY_DIM, scale=0.07), normal(num_tokens, heads, value_dim)
    return TokenInputs(k[::-1], k, v, jnp.asarray(-0.1 * gates[0]), jnp.asarray(gates[1]))


def make_packed(form: str, out_size: int, in_size: int) -> Packed:
    kind, group_size, typical = FORMS[form]
    encoding = Encoding(kind, in_size, group_size, zero=0 if "super_mins" in typical else 8)
    run = np.random.default_rng(0).integers(2**16, size=2**20 + 7, dtype=np.uint16)
    run &= EVEN_E4M3 if kind == "e4m3" else 0xFFFF
    shape = out_size, encoding.width // (2 if kind == "e4m3" else 4)
    arrays = {
        name: np.full((-(-encoding.width // encoding.columns_in_group(name)), out_size), value)
        for name, value in typical.items()
    }
    return jax.device_put(Packed(encoding, np.resize(run, shape), **arrays))
