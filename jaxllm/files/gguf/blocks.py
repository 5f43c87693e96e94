"""GGUF's tensor types: how many values a block holds, and which fields."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class BlockType(NamedTuple):
    name: str
    num_values: int
    dtype: np.dtype  # of one block; structured if the type is quantized


def _quantized(name: str, num_values: int, **fields: Any) -> BlockType:
    return BlockType(name, num_values, np.dtype(list(fields.items())))


_HALF = "<f2"

# Fields that make one array on the device are one here: Q3_K's `qs` begins with ggml's `hmask`, and
# IQ4_XS's `scales` are `scales_h` and `scales_l`.
BLOCK_TYPES = {
    0: BlockType("F32", 1, np.dtype("<f4")),
    1: BlockType("F16", 1, np.dtype(_HALF)),
    30: BlockType("BF16", 1, np.dtype(jnp.bfloat16)),
    2: _quantized("Q4_0", 32, d=_HALF, qs="16u1"),
    3: _quantized("Q4_1", 32, d=_HALF, m=_HALF, qs="16u1"),
    6: _quantized("Q5_0", 32, d=_HALF, qh="4u1", qs="16u1"),
    7: _quantized("Q5_1", 32, d=_HALF, m=_HALF, qh="4u1", qs="16u1"),
    8: _quantized("Q8_0", 32, d=_HALF, qs="32i1"),
    10: _quantized("Q2_K", 256, scales="16u1", qs="64u1", d=_HALF, dmin=_HALF),
    11: _quantized("Q3_K", 256, qs="96u1", scales="12u1", d=_HALF),
    12: _quantized("Q4_K", 256, d=_HALF, dmin=_HALF, scales="12u1", qs="128u1"),
    13: _quantized("Q5_K", 256, d=_HALF, dmin=_HALF, scales="12u1", qh="32u1", qs="128u1"),
    14: _quantized("Q6_K", 256, ql="128u1", qh="64u1", scales="16i1", d=_HALF),
    20: _quantized("IQ4_NL", 32, d=_HALF, qs="16u1"),
    23: _quantized("IQ4_XS", 256, d=_HALF, scales="6u1", qs="128u1"),
}
# Known only so that a refusal can name them.
OTHER_TYPE_NAMES = {
    9: "Q8_1",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    21: "IQ3_S",
    22: "IQ2_S",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
    40: "NVFP4",
    41: "Q1_0",
}
