"""An expert layer on a GPU, from chosen experts to their weighted sum, with uniform routing.

python benchmarks/experts.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from timing import median_seconds, normal, start

from jaxllm.layers.activations import squared_relu, swiglu
from pallas_kernels.backend import Backend
from pallas_kernels.experts import Stage, run_experts

# Experts, choices, hidden size, width, parts.
SHAPES = {
    "Gemma-4-26B-A4B": (128, 8, 2816, 704, 2),
    "Nemotron-3-Nano": (128, 6, 2688, 1856, 1),
    "gpt-oss-20b": (32, 4, 2880, 2880, 2),
    "Qwen3.6-35B-A3B": (256, 8, 2048, 512, 2),
}
TOKENS, LAYERS = (1, 64, 8192), 8


def layer(x: jax.Array, ids: jax.Array, weights: tuple, backend: Backend) -> jax.Array:
    up, down = weights
    stages = Stage(up, None, swiglu if up.shape[1] == 2 else squared_relu), Stage(down, None, None)
    # The residual keeps the values ordinary, and zeros would draw less power.
    return (x + run_experts(x, ids, jnp.full(ids.shape, 1e-4), stages, backend)).astype(x.dtype)


if __name__ == "__main__":
    backend, copy_rate = start()

    def step(x: jax.Array, routes: list[jax.Array], weights: tuple) -> jax.Array:
        for ids in routes:
            x = layer(x, ids, weights, backend)
        return x

    for name, (experts, choices, hidden, width, parts) in SHAPES.items():
        up = normal(experts, parts, width, hidden, scale=hidden**-0.5)
        down = normal(experts, 1, hidden, width, scale=width**-0.5)
        for tokens in TOKENS:
            routes = np.random.default_rng(0).random((LAYERS, tokens, experts)).argsort()
            routes = routes[..., :choices].astype(np.int32)
            arguments = normal(tokens, hidden), list(map(jnp.asarray, routes)), (up, down)
            seconds = median_seconds(step, *arguments) / LAYERS
            used, size = (
                np.mean([np.unique(ids).size for ids in routes]),
                (parts + 1) * hidden * width,
            )
            print(
                f"{name}, {tokens} tokens, {used:.0f} experts: {seconds * 1e6:.0f} us, "
                f"{2 * size * used / copy_rate / seconds:.0%} of floor, "
                f"{2 * size * tokens * choices / seconds / 1e12:.0f} TFLOP/s",
                flush=True,
            )
