"""Where a tensor goes: into which array and rows, and which part of it to which device."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import numpy as np

from jaxllm.files.naming import Naming
from jaxllm.files.quantization.unquantized import Unquantized
from jaxllm.layers.quantized.formats import QuantTensor
from jaxllm.layers.splitting import Split
from jaxllm.weights.layout import Place, WeightLayout
from jaxllm.weights.quantizing import QuantizingPlan

_Spec = jax.ShapeDtypeStruct


class Placement:
    """A name is that of a parameter, or of one expert's piece of it. A *part* is one device's."""

    def __init__(self, layout: WeightLayout, naming: Naming, splits: Mapping[str, Split]) -> None:
        self._layout, self._naming, self._splits = layout, naming, splits

    def place(self, name: str) -> Place:
        return self._layout.places[self._naming.parameter_of(name)]

    def split(self, name: str) -> Split | None:
        split = self._splits.get(self._naming.parameter_of(name))
        return split.of_piece if split and name in self._naming.pieces else split

    def part_shape(self, name: str) -> tuple[int, ...]:
        shape, split = self._naming.shape_of(name) or (), self.split(name)
        return split.shard_shape(shape) if split else shape

    def owner(self, name: str) -> int | None:
        """The shard that has the tensor, if it is of an expert that only one has."""
        piece = self._naming.pieces.get(name)
        split = self._splits.get(piece.parameter) if piece else None
        if piece and split and split.axis == 0:
            return piece.expert // split.indices.shape[1]
        return None

    def takes_blocks(self, name: str) -> bool:
        field = self.field(name)
        return field is None or field.takes_blocks

    def field(self, name: str) -> QuantTensor | None:
        field = self.place(name).field
        return replace(field, stacking=None) if field and name in self._naming.pieces else field

    def order(self, name: str) -> tuple[np.ndarray, ...]:
        """One more argument, for a matrix whose columns are shuffled."""
        if not (order_name := self.place(name).order_name):
            return ()
        return (np.argsort(self._naming.constants[order_name], stable=True).astype(np.int32),)

    def position(self, name: str, first_row: int) -> tuple[int, int]:
        if piece := self._naming.pieces.get(name):
            num_own_experts = self._layout.logical[piece.parameter].shape[0]
            return piece.expert % num_own_experts, first_row
        return self.place(name).first_row + first_row, 0

    def plan(self, whole: Unquantized) -> QuantizingPlan:
        return QuantizingPlan(whole, list(map(self.split, whole.names)))

    def stored_spec(self, name: str, plan: QuantizingPlan) -> _Spec:
        dtype = self._naming.shapes[self._naming.parameter_of(name)].dtype
        shape = self.part_shape(name)
        return _Spec(plan.of_block(shape) if self.takes_blocks(name) else shape, dtype)
