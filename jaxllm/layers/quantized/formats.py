"""How a quantized matrix's tensors in a checkpoint map, without loss, to its arrays on the device.

On the way each is *plain*: `[row, column]` for codes, and `[row, group]` for the rest.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.layers.quantized.offsets import PackedWithOffsets
from jaxllm.layers.splitting import Indices
from pallas_kernels.fp8_matmul.rows import GROUP
from pallas_kernels.packed_matmul import Encoding, Packed, words

OFFSETS_ROLE = "offsets"
UNUSED_ROLE = "input_scales"  # each token finds its own; these are kept only to be saved


class Codec(Protocol):
    """Hashable. The stored tensor is one matrix's."""

    @property
    def keeps_rows(self) -> bool:
        """Whether `decode` can take some of the first axis, and then gives those rows."""

    @property
    def transposed(self) -> bool:
        """Whether the first axis runs along a row, and the second from row to row."""

    def for_rows(self, rows: Indices, dtype: np.dtype) -> tuple["Codec", Indices]:
        """The codec for each device's `rows` alone, and where those are stored."""

    def decode(self, stored: jax.Array) -> jax.Array:
        """May give more rows and columns than the matrix has."""

    def encode(self, plain: jax.Array, dtype: np.dtype) -> jax.Array:
        """In any shape that has the stored order."""


@dataclass(frozen=True)
class Stacking:
    """On the device, experts are `[expert, part, ...]`."""

    num_experts: int
    num_parts: int
    joined: bool = False  # one stored matrix has the rows of all parts
    interleaved: bool = False
    shared: bool = False  # one stored scalar serves every expert


@dataclass(frozen=True)
class QuantTensor:
    """One tensor of a quantized matrix, or of a stack of them."""

    name: str
    role: str  # the array of `Packed` that it becomes
    matrix_shape: tuple[int, ...]
    dtype: np.dtype
    codec: Codec
    encoding: Encoding
    num_rows: int
    stacking: Stacking | None = None

    @property
    def spec(self) -> jax.ShapeDtypeStruct:
        stacking, lead = self.stacking, tuple[int, ...]()
        if stacking and not stacking.shared:
            lead = (stacking.num_experts, *([] if stacking.joined else [stacking.num_parts]))
        return jax.ShapeDtypeStruct((*lead, *self.matrix_shape), self.dtype)

    @property
    def row_axis(self) -> int:
        """Of its array on the device."""
        return -2 if self.role.endswith("words") else -1

    @property
    def num_columns(self) -> int:
        """When plain."""
        group = 1 if self.role.endswith("words") else self._group_size
        return -(-self.encoding.in_size // group)

    @property
    def takes_blocks(self) -> bool:
        """Whether `to_device` can take a range of the first axis."""
        return not self.stacking.shared if self.stacking else self.codec.keeps_rows

    def to_device(self, stored: jax.Array, order: jax.Array | None = None) -> jax.Array:
        """`order` is the matrix's, if its columns are shuffled."""
        encoding = self.encoding
        if self.role == "order":
            return jnp.argsort(stored, stable=True).astype(jnp.int32)
        plain = self._decode(stored)
        if not self.role.endswith("words"):
            num_groups = -(-encoding.width // self._group_size)
            by_group = _pad(plain, num_groups).mT
            return by_group.astype(jnp.int16) if self.role == "zeros" else by_group
        plain = plain if order is None else jnp.take(plain, order, axis=-1, mode="clip")
        return words.pack(_pad(plain, encoding.width), self._kind)

    def from_device(self, array: jax.Array, order: jax.Array | None = None) -> jax.Array:
        """Takes just its own rows."""
        if self.role == "order":
            group = self.encoding.columns_in_group("scales")
            return (jnp.argsort(array) // group).astype(self.dtype)
        is_words = self.role.endswith("words")
        plain = (words.unpack(array, self._kind) if is_words else array.mT)[..., : self.num_columns]
        if is_words and order is not None:
            plain = jnp.take(plain, jnp.argsort(order), axis=-1, mode="clip")
        if not (stacking := self.stacking):
            return self.encode(plain)
        if not stacking.joined:
            return jax.vmap(jax.vmap(self.encode))(plain)
        plain = plain.swapaxes(1, 2) if stacking.interleaved else plain
        plain = plain.reshape(len(plain), self.num_rows, -1)
        return self.encode(plain[0]) if stacking.shared else jax.vmap(self.encode)(plain)

    def encode(self, plain: jax.Array) -> jax.Array:
        """One matrix."""
        return self.codec.encode(plain, self.dtype).reshape(self.matrix_shape)

    @property
    def _group_size(self) -> int:
        return self.encoding.columns_in_group("scales" if self.role == OFFSETS_ROLE else self.role)

    @property
    def _kind(self) -> str:
        return self.encoding.kind if self.role == "words" else "uint2"

    def _decode(self, stored: jax.Array) -> jax.Array:
        def decode(matrix: jax.Array) -> jax.Array:
            return self.codec.decode(matrix)[: self.num_rows, : self.num_columns]

        if not (stacking := self.stacking):
            return decode(stored)
        if not stacking.joined:
            return jax.vmap(jax.vmap(decode))(stored)
        if stacking.shared:
            stored = jnp.broadcast_to(stored, (stacking.num_experts, *stored.shape))
        plain, num_parts = jax.vmap(decode)(stored), stacking.num_parts
        if stacking.interleaved:
            return plain.reshape(len(plain), -1, num_parts, self.num_columns).swapaxes(1, 2)
        return plain.reshape(len(plain), num_parts, -1, self.num_columns)


@dataclass(frozen=True)
class Format:
    """QuantTensor names are those of the layer's parameters."""

    title: str
    fields: tuple[QuantTensor, ...]
    has_fp8_inputs: bool = False  # as its checkpoint declares
    is_symmetric: bool = True  # for integers: whether each zero point is the middle code

    @property
    def takes_fp8(self) -> bool:
        """Whether the FP8 matmul may run it: each square of 128 has one scale, or each row does."""
        first, encoding = self.fields[0], self.encoding
        stacking = first.stacking
        num_rows = first.num_rows // (stacking.num_parts if stacking and stacking.joined else 1)
        in_squares = all(
            getattr(field.codec, "block_rows", 1) % GROUP == 0
            and encoding.group_size == GROUP
            and not (stacking and stacking.interleaved)
            for field in self.fields
            if field.role == "scales"
        )
        return (
            self.has_fp8_inputs and in_squares and num_rows % GROUP == encoding.in_size % GROUP == 0
        )

    @property
    def encoding(self) -> Encoding:
        return self.fields[0].encoding

    @property
    def order_field(self) -> QuantTensor | None:
        return next((field for field in self.fields if field.role == "order"), None)

    def stacked(self, names: Mapping[str, str], stacking: Stacking) -> "Format":
        fields = (replace(x, name=names[x.name], stacking=stacking) for x in self.fields)
        return replace(self, fields=tuple(fields))

    def device_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """By role."""
        return {field.role: _device_shape(field) for field in self.fields}

    def pack(self, stored: Mapping[str, jax.Array]) -> Packed:
        shuffle = self.order_field
        order = shuffle.to_device(stored[shuffle.name]) if shuffle else None
        return self.assemble({x.role: x.to_device(stored[x.name], order) for x in self.fields})

    def assemble(self, by_role: Mapping[str, Any]) -> Packed:
        form = PackedWithOffsets if OFFSETS_ROLE in by_role else Packed
        return form(self.encoding, **{k: x for k, x in by_role.items() if k != UNUSED_ROLE})


@lru_cache(maxsize=256)
def _device_shape(field: QuantTensor) -> jax.ShapeDtypeStruct:
    return jax.eval_shape(field.to_device, field.spec)


def _pad(plain: jax.Array, num_columns: int) -> jax.Array:
    return jnp.pad(plain, [(0, 0)] * (plain.ndim - 1) + [(0, num_columns - plain.shape[-1])])
