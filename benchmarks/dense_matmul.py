"""Qwen3-8B's matmuls on a Hopper GPU: the batch-invariant kernels, against the default path.

That is cuBLAS above 32 tokens, with XLA's gating. `--sweep` also times another band and depth.

python benchmarks/dense_matmul.py [--sweep] [tokens ...]
"""

import argparse
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from timing import normal, start

from jaxllm.layers.activations import swiglu
from pallas_kernels.backend import Backend
from pallas_kernels.dense_matmul import DenseInputs, dense_matmul, hopper_prefill

MATRICES = {
    "qkv": (6144, 4096),
    "output": (4096, 4096),
    "gate and up": (24_576, 4096),
    "down": (4096, 12_288),
    "head": (151_936, 4096),
}
OPTIONS = {"xla_gpu_enable_triton_gemm": False}  # as in the engine
MAX_SEQUENCES, NUM_COPIES = 256, 12  # the L2 cache cannot hold so many matrices

Multiply = Callable[[DenseInputs], jax.Array]


def inputs_of(name: str, x: jax.Array, weights: jax.Array, y: jax.Array | None) -> DenseInputs:
    return DenseInputs(
        x,
        weights,
        residual=y if name in ("output", "down") else None,
        gating=swiglu if name == "gate and up" else None,
        out_dtype=jnp.dtype(jnp.float32 if name == "head" else x.dtype),
    )


def variants(inputs: DenseInputs, backend: Backend, sweeps: bool) -> Iterator[tuple[str, Multiply]]:
    yield "default", partial(dense_matmul, backend=backend)
    yield "invariant", partial(dense_matmul, backend=replace(backend, invariant=True))
    if sweeps:
        best, second, *_ = hopper_prefill.plans(inputs, backend.num_sms)
        for plan in (second, replace(best, depth=192 - best.depth)):
            multiply = partial(hopper_prefill.multiply, plan=plan, num_sms=backend.num_sms)
            yield f"{plan.band} x {plan.depth}", multiply


def step(name: str, multiply: Multiply, ys: list, x: jax.Array, matrices: list) -> list:
    return [multiply(inputs_of(name, x, *pair)) for pair in zip(matrices, ys, strict=True)]


def seconds_each(compiled: Any, x: jax.Array, matrices: list, y: jax.Array) -> float:
    """The best of three runs, each queued at once so that launches do not count."""
    ys, times = [jnp.copy(y) for _ in matrices], []
    for _ in range(3):
        jax.block_until_ready(ys)
        begin = time.perf_counter()
        for _ in range(10):
            ys = compiled(ys, x, matrices)
        jax.block_until_ready(ys)
        times.append((time.perf_counter() - begin) / (10 * len(matrices)))
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", type=int, nargs="*", default=[64, 256, 1024, 8192])
    parser.add_argument("--sweep", action="store_true")
    args, (backend, _), cases = parser.parse_args(), start(), []
    with ThreadPoolExecutor() as pool:
        for name, (out_size, in_size) in MATRICES.items():
            weights = normal(out_size, in_size, scale=0.02)
            copies = [jnp.copy(weights) for _ in range(2 if name == "head" else NUM_COPIES)]
            for count in (n for n in args.tokens if name != "head" or n <= MAX_SEQUENCES):
                x, matrices = normal(count, in_size), copies[: 2 if count > 2048 else None]
                inputs = inputs_of(name, x, weights, None)
                y = jnp.zeros((count, out_size // (2 if inputs.gating else 1)), inputs.out_dtype)
                programs = {}
                for label, multiply in variants(inputs, backend, args.sweep):
                    run = jax.jit(partial(step, name, multiply), donate_argnums=0, keep_unused=True)
                    lowered = run.lower([y] * len(matrices), x, matrices)
                    programs[label] = pool.submit(lowered.compile, OPTIONS)
                cases.append((f"{name}, {count} tokens", programs, (x, matrices, y)))
    for title, programs, arrays in cases:
        times = {label: seconds_each(own.result(), *arrays) for label, own in programs.items()}
        print(f"{title}:", ", ".join(f"{k} {v * 1e6:.1f} us" for k, v in times.items()), flush=True)


if __name__ == "__main__":
    main()
