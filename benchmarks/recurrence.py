"""The recurrent kernels on a GPU: decode against the floor, scans against flash-linear-attention.

pip install fla-core; python benchmarks/recurrence.py
"""

import statistics
import time
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.simple_gla import chunk_simple_gla
from timing import median_seconds, normal, start

from pallas_kernels.backend import Backend
from pallas_kernels.ragged import Ragged
from pallas_kernels.recurrence import RecurrenceInputs, TokenInputs, recur


class Shape(NamedTuple):
    groups: int
    heads: int
    key_dim: int
    value_dim: int
    delta_rule: bool


SHAPES = {
    "Qwen3.6-27B": Shape(16, 48, 128, 128, True),
    "Qwen3.6-35B-A3B": Shape(16, 32, 128, 128, True),
    "Nemotron-3-Nano": Shape(8, 64, 128, 64, False),
}
DECODE_SEQS, SCAN_TOKENS, LAYERS = 64, 8192, 8


def make_inputs(shape: Shape, num_tokens: int) -> TokenInputs:
    k = normal(num_tokens, shape.groups, shape.key_dim, scale=0.8 * shape.key_dim**-0.5)
    gates = np.random.default_rng(0).random((2, num_tokens, shape.heads), np.float32)
    v = normal(num_tokens, shape.heads, shape.value_dim)
    return TokenInputs(k[::-1], k, v, jnp.asarray(-0.1 * gates[0]), jnp.asarray(gates[1]))


def our_seconds(shape: Shape, num_seqs: int, length: int, backend: Backend) -> float:
    """Each layer has its own state and gates, so that nothing is cached or computed only once."""
    inputs = make_inputs(shape, num_seqs * length)
    layers = [jax.tree.map(jnp.copy, inputs) for _ in range(LAYERS)]
    state_shape = num_seqs, shape.heads, shape.value_dim, shape.key_dim
    ragged = Ragged(jnp.arange(num_seqs + 1) * length, jnp.full(num_seqs, length + 1), length)

    def step(carry: list, layers: list[TokenInputs], batch: tuple) -> list:
        return [
            recur(RecurrenceInputs(own, state, *batch, shape.delta_rule), backend)
            for own, (_, state) in zip(layers, carry, strict=True)
        ]

    carry = [(jnp.copy(inputs.v), jnp.zeros(state_shape)) for _ in range(LAYERS)]
    return median_seconds(step, carry, layers, (jnp.arange(num_seqs), ragged)) / LAYERS


def peer_seconds(shape: Shape) -> float:
    arrays = (np.array(x, np.float32)[None] for x in make_inputs(shape, SCAN_TOKENS))
    q, k, v, log_decay, strength = (torch.from_numpy(x).cuda() for x in arrays)
    q, k, v, strength = (x.bfloat16() for x in (q, k, v, strength))
    if shape.delta_rule:
        scan = partial(chunk_gated_delta_rule, q, k, v, g=log_decay, beta=strength)
    else:  # it has neither groups nor a strength, and is given both for free
        q, k = (x.repeat_interleave(shape.heads // shape.groups, dim=2) for x in (q, k))
        scan = partial(chunk_simple_gla, q, k, v * strength[..., None], g=log_decay)
    state = torch.zeros(1, shape.heads, shape.key_dim, shape.value_dim, device="cuda")
    run = partial(scan, scale=1.0, initial_state=state, output_final_state=True)
    run()  # compiles and tunes
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        run()
    for _ in range(6):
        begin = time.perf_counter()
        for _ in range(10 * LAYERS):
            graph.replay()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - begin) / (10 * LAYERS))
    return statistics.median(times[1:])


if __name__ == "__main__":
    backend, copy_rate = start()
    for name, shape in SHAPES.items():
        seconds = our_seconds(shape, DECODE_SEQS, 1, backend)
        floor = 2 * 4 * DECODE_SEQS * shape.heads * shape.key_dim * shape.value_dim / copy_rate
        print(
            f"{name}, {DECODE_SEQS} decodes: {seconds * 1e6:.0f} us, {floor / seconds:.0%} of floor"
        )
        ours, peer = our_seconds(shape, 1, SCAN_TOKENS, backend), peer_seconds(shape)
        print(
            f"{name}, scan of {SCAN_TOKENS}: {ours * 1e6:.0f} us, peer {peer * 1e6:.0f} us, "
            f"{peer / ours:.2f} x its speed",
            flush=True,
        )
