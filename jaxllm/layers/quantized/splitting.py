"""One device's part of a quantized matrix, as a smaller matrix in the same format."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from flax import nnx

from jaxllm.layers.quantized.formats import Format, QuantTensor
from jaxllm.layers.splitting import Indices, Split, Splitter, even_indices
from pallas_kernels.packed_matmul.packed import SUPER_GROUP

# It gives a device's part of a tensor, and its split. Without one, every device has all of it.
Cut = Callable[[QuantTensor], tuple[QuantTensor, Split | None]]

_CODES_IN_WORD = 8  # at most, unless they are in groups


def split_format(splitter: Splitter, layer: nnx.Module, format_: Format, cut: Cut) -> Format:
    """Shrinks the layer's parameters, and returns their new format."""
    fields = []
    for field in format_.fields:
        own, split = cut(field)
        splitter.keep(layer, field.name, split)
        fields.append(own)
    return replace(format_, fields=tuple(fields))


def divides_by_columns(format_: Format, num_shards: int) -> bool:
    """Whether every device's columns would be whole groups."""
    has_super_groups = any(field.role.startswith("super_") for field in format_.fields)
    unit = math.lcm(
        _CODES_IN_WORD, format_.encoding.group_size or 1, SUPER_GROUP if has_super_groups else 1
    )
    return not format_.order_field and format_.encoding.in_size % (unit * num_shards) == 0


def by_rows(rows: Indices) -> Cut:
    return partial(_keep_rows, rows)


def by_columns(num_shards: int) -> Cut:
    return partial(_keep_columns, num_shards)


def by_experts(experts: Indices) -> Cut:
    return partial(_keep_experts, experts)


def _keep_rows(rows: Indices, field: QuantTensor) -> tuple[QuantTensor, Split | None]:
    field = replace(field, num_rows=rows.shape[1])
    if field.role == "order":
        return field, None
    codec, stored_rows = field.codec.for_rows(rows, field.dtype)
    field = replace(field, codec=codec)
    if math.prod(field.matrix_shape) == 1:
        return field, None
    return _cut(field, Split(int(codec.transposed), stored_rows))


def _keep_columns(num_shards: int, field: QuantTensor) -> tuple[QuantTensor, Split | None]:
    encoding = replace(field.encoding, in_size=field.encoding.in_size // num_shards)
    own, axis = replace(field, encoding=encoding), int(not field.codec.transposed)
    if field.num_columns == 1:
        return own, None
    return _cut(own, Split(axis, even_indices(field.matrix_shape[axis], num_shards)))


def _keep_experts(experts: Indices, field: QuantTensor) -> tuple[QuantTensor, Split | None]:
    assert field.stacking
    own = replace(field, stacking=replace(field.stacking, num_experts=experts.shape[1]))
    return own, None if field.stacking.shared else Split(0, experts)


def _cut(field: QuantTensor, of_matrix: Split) -> tuple[QuantTensor, Split]:
    num_leading = field.spec.ndim - len(field.matrix_shape)
    own = replace(field, matrix_shape=of_matrix.shard_shape(field.matrix_shape))
    return own, Split(num_leading + of_matrix.axis, of_matrix.indices, of_matrix)
