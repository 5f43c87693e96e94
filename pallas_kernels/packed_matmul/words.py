"""Packs codes of 2, 4 or 8 bits into 16-bit words, in the order that a kernel unpacks fastest.

A run of 16 words holds 16 columns in its first field, the next 16 in its second, and so on. One
field of a run is then one wgmma operand, and needs no shuffle between threads.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_

import jax
import jax.numpy as jnp
import numpy as np

RUN = 16

Bits = Sequence[int]  # positions in a word, from the code's lowest bit to its highest


def _side_by_side(width: int) -> tuple[Bits, ...]:
    return tuple(range(start, start + width) for start in range(0, 16, width))


# E2M1's bits lie where few shifts take them to a bfloat16's sign, exponent and mantissa.
FIELDS: dict[str, tuple[Bits, ...]] = {
    "e4m3": _side_by_side(8),  # whole bytes, which FP8 tensor cores read as they are
    "e2m1": ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (10, 11, 13, 14)),
    "uint8": _side_by_side(8),
    "uint4": _side_by_side(4),
    "uint2": _side_by_side(2),
}
# Masks random words into finite E4M3, since an even mantissa is never NaN.
EVEN_E4M3 = 0xFFFF - sum(1 << bits[0] for bits in FIELDS["e4m3"])


def moves(source: Bits, target: Bits) -> tuple[tuple[int, int], ...]:
    """The left shifts, each with the mask that follows it, that take bits to `target`."""
    masks: dict[int, int] = {}
    for old, new in zip(source, target, strict=True):
        masks[new - old] = masks.get(new - old, 0) | 1 << new
    return tuple(masks.items())


def pack(codes: jax.Array, kind: str) -> jax.Array:
    """uint8 `[..., column]` to uint16 `[..., word]`. The columns must fill whole runs."""
    fields, rows = FIELDS[kind], codes.shape[:-1]
    runs = codes.reshape(*rows, -1, len(fields), RUN)
    placed = _move(runs, [moves(range(len(bits)), bits) for bits in fields])
    words = reduce(or_, (placed[..., index, :] for index in range(len(fields))))
    return words.astype(jnp.uint16).reshape(*rows, -1)


def unpack(words: jax.Array, kind: str) -> jax.Array:
    runs = words.reshape(*words.shape[:-1], -1, 1, RUN)
    codes = _move(runs, [moves(bits, range(len(bits))) for bits in FIELDS[kind]])
    return codes.astype(jnp.uint8).reshape(*words.shape[:-1], -1)


def _move(runs: jax.Array, by_field: list[tuple[tuple[int, int], ...]]) -> jax.Array:
    """Elementwise on `[..., field, word]`, so that XLA makes one loop of it."""
    count = max(map(len, by_field))
    table = np.array([[*own, *[(0, 0)] * (count - len(own))] for own in by_field])
    shifts, masks = (16 - table[..., 0]).astype(np.uint32), table[..., 1].astype(np.uint32)
    raised = runs.astype(jnp.uint32) << 16
    with jax.numpy_rank_promotion("allow"):
        return reduce(or_, (raised >> shifts[:, [n]] & masks[:, [n]] for n in range(count)))
