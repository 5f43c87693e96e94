"""How the fields of each of GGUF's blocks become the arrays that the packed kernels take.

A type that no kernel has is widened without loss: to more bits, or to the entries of its table.
"""

from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.files.quantization.codecs import Codes
from jaxllm.layers.quantized.formats import OFFSETS_ROLE, Codec
from jaxllm.layers.splitting import Indices


class _WithinRows:
    """A codec that treats every row alike."""

    keeps_rows, transposed = True, False

    def for_rows(self, rows: Indices, dtype: np.dtype) -> tuple[Self, Indices]:
        return self, rows


@dataclass(frozen=True)
class SixBitPairs(_WithinRows):
    """A K-quant's 12 bytes for eight scales and eight mins. Plain, a min lies above its scale."""

    def decode(self, stored: jax.Array) -> jax.Array:
        scales, mins, rest = jnp.split(stored.reshape(len(stored), -1, 12), 3, axis=-1)
        scales, mins = (
            jnp.concatenate([own & 63, low | (own >> 6) << 4], axis=-1).astype(jnp.uint16)
            for own, low in ((scales, rest & 15), (mins, rest >> 4))
        )
        return (scales | mins << 8).reshape(len(stored), -1)

    def encode(self, plain: jax.Array, dtype: np.dtype) -> jax.Array:
        first, last = jnp.split(plain.reshape(len(plain), -1, 8), 2, axis=-1)
        both = first | (last & 0x3030) << 2
        parts = both & 0xFF, both >> 8, last & 15 | (last >> 8 & 15) << 4
        return jnp.concatenate(parts, axis=-1).astype(dtype)


@dataclass(frozen=True)
class Planes(_WithinRows):
    """A block's `count` codes in two pieces: their highest bits, and the rest."""

    count: int
    low: Codes
    high: Codes
    high_first: bool

    def decode(self, stored: jax.Array) -> jax.Array:
        blocks = stored.reshape(-1, self.count * (self.low.bits + self.high.bits) // 8)
        pieces = jnp.split(blocks, [self.count * self._in_order[0][0].bits // 8], axis=1)
        planes = zip(self._in_order, pieces, strict=True)
        codes = reduce(or_, (codec.decode(piece) << shift for (codec, shift), piece in planes))
        return codes.reshape(len(stored), -1)

    def encode(self, plain: jax.Array, dtype: np.dtype) -> jax.Array:
        codes = plain.reshape(-1, self.count)
        pieces = [codec.encode(codes >> shift, dtype) for codec, shift in self._in_order]
        return jnp.concatenate(pieces, axis=1)

    @property
    def _in_order(self) -> list[tuple[Codes, int]]:
        """With the place of each one's lowest bit."""
        return [(self.low, 0), (self.high, self.low.bits)][:: -1 if self.high_first else 1]


@dataclass(frozen=True)
class Table(_WithinRows):
    """Codes that stand for the entries of an ascending table."""

    codes: Codes | Planes
    entries: tuple[int, ...]
    entry_type: str

    def decode(self, stored: jax.Array) -> jax.Array:
        table = np.array(self.entries, self.entry_type)
        return jnp.take(table, self.codes.decode(stored), mode="clip")

    def encode(self, plain: jax.Array, dtype: np.dtype) -> jax.Array:
        # A binary search would keep several integers for each weight.
        is_past = plain[..., None] > np.array([[self.entries[:-1]]], self.entry_type)
        return self.codes.encode(is_past.sum(axis=-1, dtype=jnp.uint8), dtype)


@dataclass(frozen=True)
class Quarters(_WithinRows):
    """Scales for codes that were made four times as large. In float16, small ones would round."""

    def decode(self, stored: jax.Array) -> jax.Array:
        return stored.astype(jnp.float32) / 4

    def encode(self, plain: jax.Array, dtype: np.dtype) -> jax.Array:
        return (plain * 4).astype(dtype)


class BlockField(NamedTuple):
    role: str
    codec: Codec | None = None  # None for numbers that are used as they are


class GGUFType(NamedTuple):
    """What the fields mean. `BLOCK_TYPES` has their sizes and dtypes."""

    kind: str
    group_size: int
    zero: int
    fields: dict[str, BlockField]  # the codes first


def _signed_scales(planes: Planes) -> BlockField:
    return BlockField("scales", Table(planes, tuple(range(-32, 32)), "i1"))


_SCALE, _OFFSET = BlockField("scales"), BlockField(OFFSETS_ROLE)
_SUPER_SCALE, _SUPER_MIN = BlockField("super_scales"), BlockField("super_mins")
_NIBBLES, _FIFTH_BITS = BlockField("words", Codes(4, run=16)), BlockField("high_words", Codes(1))
_K_NIBBLES = BlockField("words", Codes(4, run=32))
_K_SCALES = {"d": _SUPER_SCALE, "scales": BlockField("scales", SixBitPairs()), "dmin": _SUPER_MIN}
_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ4_CODES = BlockField("words", Table(Codes(4, run=16), tuple(128 + x for x in _IQ4_VALUES), "u1"))
_NIBBLES_AS_PAIR = Table(Codes(8), tuple(x & 15 | x >> 4 << 8 for x in range(256)), "u2")

_Q8_0 = {"qs": BlockField("words", Codes(8, offset=128)), "d": _SCALE}
_Q5_0 = {"qs": _NIBBLES, "qh": _FIFTH_BITS, "d": _SCALE}
_Q2_K = {
    # The kernels round least where codes with a min lie around 8.
    "qs": BlockField("words", Table(Codes(2, run=32), (0, 4, 8, 12), "u1")),
    "d": BlockField("super_scales", Quarters()),
    "scales": BlockField("scales", _NIBBLES_AS_PAIR),
    "dmin": _SUPER_MIN,
}
_Q3_K = {
    "qs": BlockField("words", Planes(256, Codes(2, run=32), Codes(1, run=32), high_first=True)),
    "d": _SUPER_SCALE,
    "scales": _signed_scales(Planes(16, Codes(4, run=8), Codes(2, run=4), high_first=False)),
}
_Q5_K = {"qs": _K_NIBBLES, "qh": BlockField("high_words", Codes(1, run=32)), **_K_SCALES}
_Q6_K = {
    "ql": BlockField("words", Codes(4, run=64)),
    "qh": BlockField("high_words", Codes(2, run=32)),
    "d": _SUPER_SCALE,
    "scales": _SCALE,
}
_IQ4_XS_SCALES = _signed_scales(Planes(8, Codes(4), Codes(2), high_first=True))
_IQ4_XS = {"qs": _IQ4_CODES, "d": _SUPER_SCALE, "scales": _IQ4_XS_SCALES}

GGUF_TYPES = {
    "q8_0": GGUFType("uint8", 32, 128, _Q8_0),
    "q4_0": GGUFType("uint4", 32, 8, {"qs": _NIBBLES, "d": _SCALE}),
    "q4_1": GGUFType("uint4", 32, 0, {"qs": _NIBBLES, "d": _SCALE, "m": _OFFSET}),
    "q5_0": GGUFType("uint4", 32, 16, _Q5_0),
    "q5_1": GGUFType("uint4", 32, 0, _Q5_0 | {"m": _OFFSET}),
    "q2_k": GGUFType("uint4", 16, 0, _Q2_K),
    "q3_k": GGUFType("uint4", 16, 4, _Q3_K),
    "q4_k": GGUFType("uint4", 32, 0, {"qs": _K_NIBBLES, **_K_SCALES}),
    "q5_k": GGUFType("uint4", 32, 0, _Q5_K),
    "q6_k": GGUFType("uint4", 16, 32, _Q6_K),
    "iq4_nl": GGUFType("uint8", 32, 128, {"qs": _IQ4_CODES, "d": _SCALE}),
    "iq4_xs": GGUFType("uint8", 32, 128, _IQ4_XS),
}
