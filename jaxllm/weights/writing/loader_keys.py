"""Which program writes, quantizes or reads back each tensor."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.files.naming import Naming
from jaxllm.files.quantization.unquantized import UNQUANTIZED, Unquantized
from jaxllm.files.tensors import rows_in_block
from jaxllm.layers.quantized.rounding import can_round
from jaxllm.runtime.devices import Input
from jaxllm.weights.layout import WeightLayout
from jaxllm.weights.quantizing import QuantizingPlan, quantize
from jaxllm.weights.writing import device_writes
from jaxllm.weights.writing.placement import Placement
from jaxllm.weights.writing.program_keys import (
    ProgramKey,
    equality_key,
    inputs_of,
    spec_of,
)

_Spec = jax.ShapeDtypeStruct
_INDEX = _Spec((2,), np.int32)
_TRAINERS_DTYPES = np.dtype(np.float32), np.dtype(jnp.bfloat16)


class LoaderKeys:
    def __init__(self, layout: WeightLayout, naming: Naming, placement: Placement) -> None:
        self._layout, self._naming, self._placement = layout, naming, placement

    def zeros(self, index: int) -> ProgramKey:
        shape = self._layout.shapes[index]
        return ProgramKey(device_writes.zeros, (shape,), (), bool(shape.shape))

    def writer(self, name: str, values: _Spec) -> ProgramKey:
        place, piece = self._placement.place(name), self._naming.pieces.get(name)
        writer: Callable[..., Any]
        options: tuple[Any, ...]
        if field := self._placement.field(name):
            writer, options = device_writes.write_packed, (field, piece and piece.part)
        elif piece:
            still_to_apply = None if place.arrangement else piece.arrangement
            writer, options = device_writes.write_piece, (piece.part, still_to_apply)
        else:
            writer, options = device_writes.write_rows, (place.arrangement,)
        target = self._layout.shapes[place.array_index]
        donated = "target", Input(target, is_sharded=True, is_donated=True)
        inputs = donated, *inputs_of(self._placement.order(name), values=values, position=_INDEX)
        is_for_one_device = self._placement.owner(name) is not None
        return ProgramKey(writer, options, inputs, bool(target.shape), is_for_one_device)

    def quantizer(self, whole: Unquantized, plan: QuantizingPlan, values: _Spec) -> ProgramKey:
        given = inputs_of(self._placement.order(whole.names[0]), values=values, position=_INDEX)
        inputs = *given[:2], ("indices", Input(jax.tree.map(spec_of, plan.indices))), *given[2:]
        has_parts = tuple(bool(self._naming.shape_of(name)) for name in whole.names)
        return ProgramKey(quantize, plan.options, inputs, has_parts)

    def quantizer_and_writers(self, whole: Unquantized, values: _Spec) -> list[ProgramKey]:
        plan = self._placement.plan(whole)
        writers = (
            self.writer(name, self._placement.stored_spec(name, plan)) for name in whole.names
        )
        return [self.quantizer(whole, plan, values), *writers]

    def reader(self, name: str) -> ProgramKey | None:
        """None if the tensor is all of its array, as it is."""
        place, logical = self._placement.place(name), self._layout.logical[name]
        array = self._layout.shapes[place.array_index]
        if not (place.field or place.arrangement or logical.shape != array.shape):
            return None
        reader = device_writes.read_packed if place.field else device_writes.read_rows
        how = (place.field,) if place.field else (logical, place.arrangement)
        inputs = inputs_of(self._placement.order(name), array=array)
        return ProgramKey(reader, (place.first_row, *how), inputs, bool(logical.shape))

    def for_updates(self) -> set[ProgramKey]:
        """All that an update needs, for tensors in float32, bfloat16 or the model's dtype."""
        return {*self._for_stored_forms(), *self._for_unquantized()}

    def _for_stored_forms(self) -> Iterator[ProgramKey]:
        naming, placement = self._naming, self._placement
        pieces = [name for name, piece in naming.pieces.items() if not piece.expert]
        for name in [*naming.shapes, *pieces]:
            shape, parameter = placement.part_shape(name), naming.shapes[naming.parameter_of(name)]
            is_float = not naming.field_of(name) and parameter.dtype != np.int32
            for dtype in {parameter.dtype, *(_TRAINERS_DTYPES if is_float else ())}:
                is_in_blocks = shape and placement.takes_blocks(name)
                block = (rows_in_block(shape, dtype), *shape[1:]) if is_in_blocks else shape
                yield from (self.writer(name, _Spec(x, dtype)) for x in (shape, block))
                if name in naming.tied.values():
                    yield equality_key(_Spec(shape, dtype), _Spec(shape, dtype))
            yield self.zeros(placement.place(name).array_index)

    def _for_unquantized(self) -> Iterator[ProgramKey]:
        naming = self._naming
        for name, whole in naming.unquantized.items():
            piece = naming.pieces.get(whole.names[0])
            if (piece and piece.expert) or not can_round(whole.format):
                continue
            plan = self._placement.plan(whole)
            block = plan.of_block(plan.shape) if plan.takes_blocks else plan.shape
            for dtype in {naming.dtype, *_TRAINERS_DTYPES}:
                for shape in {plan.shape, block}:
                    yield from self.quantizer_and_writers(whole, _Spec(shape, dtype))
                if name in naming.tied.values():
                    split = self._placement.split(name.removesuffix(UNQUANTIZED))
                    spec = _Spec(split.shard_shape(whole.shape) if split else whole.shape, dtype)
                    yield equality_key(spec, spec)
