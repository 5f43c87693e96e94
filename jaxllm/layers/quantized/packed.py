"""A quantized matrix as parameters: a checkpoint's tensors for users, packed in the engine."""

from collections.abc import Sequence
from dataclasses import replace

import jax
from flax import nnx

from jaxllm.layers.quantized.formats import Format
from pallas_kernels.packed_matmul import Packed


class PackedArrays(nnx.Module):
    """The engine's form. Its parameters are named by role, and hold the rows of `parts` in turn."""

    def __init__(self, parts: Sequence[tuple[str, Format]], num_rows: int | None = None) -> None:
        """Parts are by name if they are projections that were fused, and otherwise nameless."""
        self.parts = tuple(parts)
        first = parts[0][1]
        for field, spec in zip(first.fields, first.device_shapes().values(), strict=True):
            shape = list(spec.shape)
            if num_rows and field.role != "order":
                shape[field.row_axis] = num_rows
            setattr(self, field.role, nnx.Param(jax.ShapeDtypeStruct(tuple(shape), spec.dtype)))

    def matrix(self) -> Packed:
        first = self.parts[0][1]
        packed = first.assemble({x.role: getattr(self, x.role)[...] for x in first.fields})
        return replace(packed, takes_fp8=all(format_.takes_fp8 for _, format_ in self.parts))


def declare_fields(layer: nnx.Module, format_: Format) -> None:
    for field in format_.fields:
        setattr(layer, field.name, nnx.Param(field.spec))


def pack_fields(layer: nnx.Module, format_: Format) -> Packed:
    """What a user's model does in every call."""
    return format_.pack({field.name: getattr(layer, field.name)[...] for field in format_.fields})


def delete_fields(layer: nnx.Module, format_: Format) -> None:
    for field in format_.fields:
        delattr(layer, field.name)
