"""A quantized matrix as it lies on the device, and the values that it stands for."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.packed_matmul import words as word_layout

ROW_MULTIPLE = 64
SUPER_GROUP = 256
BY_GROUP = ("scales", "zeros", "super_scales", "super_mins")
_MAX_PADDING = 1 / 14


def padded_width(in_size: int) -> int:
    """Kernels take 256 columns at a time, or 128 where that would waste too much memory."""
    wide = -in_size % 256
    return in_size + (wide if wide <= in_size * _MAX_PADDING else -in_size % 128)


@dataclass(frozen=True)
class Encoding:
    kind: str  # "e4m3", "e2m1", "uint4" or "uint8"
    in_size: int
    group_size: int = 0  # a power of two from 16; 0 makes a row one group
    zero: int = 0  # of integers that have no `zeros`

    @property
    def width(self) -> int:
        return padded_width(self.in_size)

    def columns_in_group(self, name: str) -> int:
        if name.startswith("super_"):
            return SUPER_GROUP
        return (self.group_size if name in BY_GROUP else 0) or self.width


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """`((code - zero) * scale * super_scale - min * super_min) * row_scale / row_divisor`.

    Words are `[..., row, word]`. The others are `[..., group, row]`, and may be absent. Columns
    are padded with zeros to `encoding.width`.
    """

    encoding: Encoding = field(metadata={"static": True})
    words: Any
    high_words: Any = None  # two more bits for each "uint4"
    # Floats; int8; uint8 for powers of two (E8M0); uint16 for a scale, and above it a min.
    scales: Any = None
    zeros: Any = None  # int16
    super_scales: Any = None
    super_mins: Any = None
    row_scales: Any = None
    row_divisors: Any = None
    order: Any = None  # [column]: the input that each takes, if they are shuffled
    # Whether it is for FP8 activations, and has sizes and scales that `fp8_matmul` takes.
    takes_fp8: bool = field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.words.shape[:-1], self.encoding.in_size)

    @property
    def bytes_per_value(self) -> float:
        """In `words`."""
        return 2 * self.words.shape[-1] / self.encoding.width

    def __getitem__(self, index: Any) -> "Packed":
        """Along the leading axes."""
        return jax.tree.map(lambda array: array[index], self)

    def take_rows(self, rows: jax.Array) -> "Packed":
        """Of a single matrix."""
        taken: dict[str, Any] = {
            name: jnp.take(array, rows, axis=0 if name.endswith("words") else 1, mode="clip")
            for name, array in vars(self).items()
            if array is not None and name not in ("encoding", "order", "takes_fp8")
        }
        return replace(self, **taken)

    def dequantize(self, dtype: DTypeLike) -> jax.Array:
        """`[..., row, column]`, computed in float32. Shuffled columns stay so."""
        values, scales = self._codes(), self._by_column("scales")
        if self.encoding.kind.startswith("uint"):
            values -= self.encoding.zero if self.zeros is None else self._by_column("zeros")
        if scales is not None:
            factors = scales & 0xFF if scales.dtype == jnp.uint16 else scales
            if scales.dtype == jnp.uint8:
                factors = lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
            values *= self._scaled(factors, "super_scales")
        if self.super_mins is not None:
            values -= self._scaled(scales >> 8, "super_mins")
        values = self._scaled(values, "row_scales")
        if self.row_divisors is not None:
            values /= self._by_column("row_divisors").astype(jnp.float32)
        return values[..., : self.encoding.in_size].astype(dtype)

    def _codes(self) -> jax.Array:
        codes = word_layout.unpack(self.words, self.encoding.kind)
        if self.high_words is not None:
            codes |= word_layout.unpack(self.high_words, "uint2") << 4
        if self.encoding.kind == "e4m3":
            return lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)
        if self.encoding.kind == "e2m1":
            size = (codes & 7).astype(jnp.float32)
            size = jnp.where(size <= 4, size / 2, jnp.where(size == 7, 6, size - 2))
            return jnp.where(codes & 8, -size, size)
        return codes.astype(jnp.float32)

    def _scaled(self, values: jax.Array, name: str) -> jax.Array:
        values, factors = values.astype(jnp.float32), self._by_column(name)
        return values if factors is None else values * factors.astype(jnp.float32)

    def _by_column(self, name: str) -> Any:
        if (array := getattr(self, name)) is None:
            return None
        repeated = jnp.repeat(array.mT, self.encoding.columns_in_group(name), axis=-1)
        return repeated[..., : self.encoding.width]
