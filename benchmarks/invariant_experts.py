"""Qwen3.6-35B-A3B's FP8 matmuls on a GPU, by default and with batch invariance.

python benchmarks/invariant_experts.py [tokens ...]
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from packed_matmul import make_packed
from timing import median_seconds, normal, start

from jaxllm.layers.activations import swiglu
from pallas_kernels import fp8_matmul as fp8
from pallas_kernels.backend import Backend
from pallas_kernels.experts import Stage, run_experts
from pallas_kernels.packed_matmul import Packed, PackedInputs, packed_matmul

HIDDEN, WIDTH, EXPERTS, CHOICES, LAYERS = 2048, 512, 256, 8, 4
# Outputs and inputs: DeltaNet's two matrices, and the shared expert's.
DENSE = (12_288, HIDDEN), (HIDDEN, 4096), (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)


def matrices(*shape: int) -> Packed:
    one = replace(make_packed("FP8, blocks", *shape[-2:]), takes_fp8=True)
    return jax.tree.map(lambda array: jnp.broadcast_to(array, shape[:-2] + array.shape), one)


def dense(backend: Backend, x: jax.Array, layers: list[Packed]) -> jax.Array:
    y = x
    for weights in layers:
        y = y[:, : weights.shape[1]]
        if fp8.is_faster(weights, len(y), backend):
            rows = fp8.quantize(y, backend)
            y = fp8.fp8_matmul(fp8.Fp8Inputs(rows, weights, None, None, None, x.dtype), backend)
        else:
            y = packed_matmul(PackedInputs(y, weights), backend)
    return x + 1e-6 * y  # the values stay ordinary, and zeros would draw less power


def experts(
    backend: Backend, x: jax.Array, routes: jax.Array, up: Packed, down: Packed
) -> jax.Array:
    stages = Stage(up, None, swiglu), Stage(down, None, None)
    for ids in routes:
        x = (x + run_experts(x, ids, jnp.full(ids.shape, 1e-4), stages, backend)).astype(x.dtype)
    return x


if __name__ == "__main__":
    default, _ = start()
    backends = default, replace(default, invariant=True, fp8_activations=False)
    layers = [matrices(*shape) for _ in range(LAYERS) for shape in DENSE]
    stacked = matrices(EXPERTS, 2, WIDTH, HIDDEN), matrices(EXPERTS, 1, HIDDEN, WIDTH)
    cases = {}
    for tokens in map(int, sys.argv[1:] or (1, 256, 1024, 4096)):
        routes = np.random.default_rng(0).random((LAYERS, tokens, EXPERTS)).argsort()[..., :CHOICES]
        for step, *constants in ((dense, layers), (experts, jnp.int32(routes), *stacked)):
            cases[f"{step.__name__}, {tokens} tokens"] = [
                (partial(step, backend), normal(tokens, HIDDEN), *constants) for backend in backends
            ]
    with ThreadPoolExecutor() as pool:  # only to compile
        for case in (case for pair in cases.values() for case in pair):
            pool.submit(median_seconds, case[0], case[1].copy(), *case[2:])
    for name, pair in cases.items():
        before, after = (median_seconds(*case) / LAYERS * 1e6 for case in pair)
        print(f"{name}: {before:.0f} us a layer by default, {after:.0f} us invariant", flush=True)
