"""Times the norm and the sampler on a GPU, with batch invariance and without."""

from functools import partial

import jax
import jax.numpy as jnp
from timing import median_seconds, normal, start

from jaxllm.engine.sampling import logprobs, selection
from pallas_kernels.dense_matmul import Norm
from pallas_kernels.row_sums import NormInputs, rms_norm

_REPEATS, _VOCAB_SIZE = 16, 151_936


def main() -> None:
    backend, _ = start()

    def norms(invariant: bool, x: jax.Array, weight: jax.Array) -> jax.Array:
        for _ in range(_REPEATS):
            x = (
                rms_norm(NormInputs(x, weight, 1e-6), backend)
                if invariant
                else Norm(weight, 1e-6)(x)
            )
            x = jax.lax.optimization_barrier(x)
        return x

    def sample(invariant: bool, _: jax.Array, logits: jax.Array, keys: jax.Array) -> jax.Array:
        tokens = selection.draw(logits, keys, jnp.ones((len(keys), 1), bool), invariant)
        return logprobs.own(logits, tokens[:, None], invariant)

    print("usual and invariant, in microseconds")
    for shape in ((256, 4096), (8192, 4096), (8192, 32, 128)):
        times = [
            median_seconds(partial(norms, x), normal(*shape), normal(shape[-1]))
            for x in (False, True)
        ]
        print(f"norm of {shape}:", *(f"{x / _REPEATS * 1e6:.1f}" for x in times))
    logits, keys = (
        -jnp.abs(normal(256, _VOCAB_SIZE).astype(jnp.float32)),
        jax.random.split(jax.random.key(0), 256),
    )
    times = [
        median_seconds(partial(sample, x), jnp.zeros((256, 3)), logits, keys) for x in (False, True)
    ]
    print("256 draws and their log-probabilities:", *(f"{x * 1e6:.0f}" for x in times))


if __name__ == "__main__":
    main()
