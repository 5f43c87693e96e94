"""Random packed matrices of every form, with their values worked out in NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.grouped_matmul import GroupedInputs, group_by_expert, grouped_matmul, spread
from pallas_kernels.packed_matmul import Encoding, Packed, PackedInputs, packed_matmul, words
from tests.kernels.common import normal

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8 = jnp.float8_e4m3fn

# Kind, group size, bits, and the dtype of each array besides the words.
FORMS = {
    "fp8-blocks": ("e4m3", 128, 8, {"scales": "float32"}),
    "fp8-rows": ("e4m3", 0, 8, {"row_scales": "bfloat16"}),
    "nvfp4": ("e2m1", 16, 4, {"scales": FP8, "row_divisors": "float32"}),
    "mxfp4": ("e2m1", 32, 4, {"scales": "uint8"}),
    "int4": ("uint4", 128, 4, {"scales": "bfloat16"}),
    "int4-zeros": ("uint4", 64, 4, {"scales": "float16", "zeros": "int16"}),
    "int8-zeros": ("uint8", 0, 8, {"scales": "float16", "zeros": "int16"}),
    "q8_0": ("uint8", 32, 8, {"scales": "float16"}),
    "q4_k": ("uint4", 32, 4, {"scales": "uint16", "super_scales": "f2", "super_mins": "f2"}),
    "q6_k": ("uint4", 16, 6, {"scales": "int8", "super_scales": "f2"}),
}


def random_packed(form, shape, seed=0):
    """The packed matrix, and its values in float32."""
    (kind, group_size, bits, dtypes), rng = FORMS[form], np.random.default_rng(seed)
    encoding, (*lead, num_rows, in_size) = (
        Encoding(kind, shape[-1], group_size, 2**bits // 2),
        shape,
    )
    codes = rng.integers(2**bits, size=(*shape[:-1], encoding.width), dtype=np.uint8)
    if kind == "e4m3":
        codes[codes & 0x7F == 0x7F] = 1  # NaN
    codes[..., in_size:] = 0
    arrays, full = {}, {}
    for name, dtype in dtypes.items():
        columns = encoding.columns_in_group(name)
        size = (*lead, -(-encoding.width // columns), num_rows)
        arrays[name] = _random_array(rng, name, jnp.dtype(dtype), bits, size)
        full[name] = arrays[name].astype(np.float32).mT.repeat(columns, -1)[..., :in_size]
    values = _decode(kind, codes[..., :in_size], encoding.zero, full, dtypes.get("scales"))
    pack = jax.jit(words.pack, static_argnums=1)
    high = pack(codes >> 4, "uint2") if bits == 6 else None
    return Packed(encoding, pack(codes & 15 if bits == 6 else codes, kind), high, **arrays), values


def _random_array(rng, name, dtype, bits, size):
    if dtype == FP8:
        return rng.integers(0x7F, size=size, dtype=np.uint8).view(FP8)
    if name == "zeros":
        return rng.integers(2**bits + 1, size=size, dtype=dtype)
    if dtype == np.uint16:
        return rng.integers(2**16, size=size, dtype=dtype) & 0x3F3F
    if dtype in (np.uint8, np.int8):
        return rng.integers(*((118, 131) if dtype == np.uint8 else (-128, 128)), size, dtype)
    return (rng.uniform(0.5, 2, size) * (500 if name == "row_divisors" else 0.002)).astype(dtype)


def _decode(kind, codes, zero, full, scale_dtype):
    if kind == "e4m3":
        values = np.arange(256, dtype=np.uint8).view(FP8).astype(np.float32)[codes]
    elif kind == "e2m1":
        values = np.concatenate([E2M1, -E2M1], dtype=np.float32)[codes]
    else:
        values = codes - full.get("zeros", np.float32(zero))
    scales, mins = full.get("scales", 1), 0
    if scale_dtype == "uint8":
        scales = 2 ** (scales - 127)
    elif scale_dtype == "uint16":
        mins, scales = np.divmod(scales, 256)
    values = values * (scales * full.get("super_scales", 1)) - mins * full.get("super_mins", 0)
    return values * full.get("row_scales", 1) / full.get("row_divisors", 1)


class Dense:
    def __init__(self, form, num_tokens, out_size, in_size, dtype="bfloat16"):
        weights, values = random_packed(form, (out_size, in_size))
        x = normal(np.random.default_rng(1), dtype, num_tokens, in_size)
        self.arrays, self.expected = (x, weights), x.astype(np.float32) @ values.T

    def apply(self, backend, x, weights):
        return packed_matmul(PackedInputs(x, weights), backend)

    def run(self, backend):
        return np.asarray(jax.jit(partial(self.apply, backend))(*self.arrays))


class Grouped(Dense):
    def __init__(self, form, num_tokens, out_size, in_size, num_parts, dtype="bfloat16"):
        rng, shape = np.random.default_rng(1), (3, num_parts, out_size)
        weights, values = random_packed(form, (*shape, in_size))
        x = normal(rng, dtype, num_tokens, in_size)
        bias = normal(rng, dtype, *shape, scale=np.abs(values).mean() * in_size**0.5)
        ids = rng.random((num_tokens, 3)).argsort()[:, :2].astype(np.int32)
        parts = x.astype(np.float32) @ values.mT + bias.astype(np.float32)[:, :, None]
        by_expert = parts[:, 0] - 2 * parts[:, 1] if num_parts == 2 else parts[:, 0]
        self.arrays = x, weights, bias, ids
        self.expected = by_expert[ids, np.arange(num_tokens)[:, None]]

    def apply(self, backend, x, weights, bias, ids):
        groups, mix = group_by_expert(ids, 3, backend), (None, mix_parts)[weights.shape[1] - 1]
        inputs = GroupedInputs(spread(x, groups, backend), weights, bias, groups.tile_experts, mix)
        return grouped_matmul(inputs, backend)[groups.rows]


def mix_parts(first, second):
    return first - 2 * second
