"""A quantized 4096 x 28672 matmul on a GPU, against bfloat16.

The steps rotate through 1 GB of weights, so that the L2 cache cannot help.

python benchmarks/packed_matmul.py
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from timing import median_seconds, normal, start

from pallas_kernels.backend import Backend
from pallas_kernels.packed_matmul import Encoding, Packed, PackedInputs, packed_matmul
from pallas_kernels.packed_matmul.words import EVEN_E4M3

IN_SIZE, OUT_SIZE, TOKENS = 4096, 28672, (8, 4096)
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


def make_packed(form: str, out_size: int = OUT_SIZE, in_size: int = IN_SIZE) -> Packed:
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


def copies(weights: Packed | jax.Array) -> list:
    count = -(-(10**9) // sum(array.nbytes for array in jax.tree.leaves(weights)))
    return [jax.device_put(weights, may_alias=False) for _ in range(count)]


def step(backend: Backend, x: jax.Array, matrices: list) -> jax.Array:
    for weights in matrices:
        is_packed = isinstance(weights, Packed)
        y = packed_matmul(PackedInputs(x, weights), backend) if is_packed else x @ weights.T
        # The residual keeps the values ordinary, and zeros would draw less power.
        x += 1e-3 * sum(jnp.split(y, OUT_SIZE // IN_SIZE, axis=1))
    return x


if __name__ == "__main__":
    backend, copy_rate = start()
    baseline = {}
    for form in ("bfloat16", *FORMS):
        matrices = copies(make_packed(form) if baseline else normal(OUT_SIZE, IN_SIZE, scale=0.02))
        floor = sum(array.nbytes for array in jax.tree.leaves(matrices[0])) / copy_rate
        for tokens in TOKENS:
            used = matrices if tokens < 1000 else matrices[:4]  # these are bound by arithmetic
            seconds = median_seconds(partial(step, backend), normal(tokens, IN_SIZE), used)
            seconds /= len(used)
            print(
                f"{form}, {tokens} tokens: {seconds * 1e6:.1f} us, {floor / seconds:.0%} of floor, "
                f"{baseline.setdefault(tokens, seconds) / seconds:.2f} x bfloat16",
                flush=True,
            )
