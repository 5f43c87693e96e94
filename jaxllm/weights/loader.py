"""The one path between logical tensors and a layout's arrays, which are written in place."""

import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxllm._reporting import progress_bar
from jaxllm.files.naming import Naming
from jaxllm.files.quantization.unquantized import UNQUANTIZED, Unquantized
from jaxllm.files.source import (
    ALL_ROWS,
    StoredTensor,
    equal_on_host,
    row_spans,
    rows_in_block,
    stack_experts,
)
from jaxllm.layers.quantized.formats import QuantTensor
from jaxllm.layers.quantized.rounding import can_round
from jaxllm.layers.splitting import Split
from jaxllm.runtime.devices import Devices, Input
from jaxllm.runtime.program_store import ProgramStore
from jaxllm.runtime.threads import Workers
from jaxllm.weights import device_writes
from jaxllm.weights.layout import Place, WeightLayout
from jaxllm.weights.program_keys import (
    ProgramKey,
    blank_maker,
    compile_program,
    equality_key,
    inputs_of,
    spec_of,
)
from jaxllm.weights.quantizing import QuantizingPlan, quantize
from jaxllm.weights.splitting import join_parts, put_parts

_BYTES_IN_TRANSIT = 2**29
_MAX_THREADS = 8

_Spec = jax.ShapeDtypeStruct
_INDEX = _Spec((2,), np.int32)


class _Block(NamedTuple):
    names: list[str]  # several only for a tensor that is to be quantized
    tensor: StoredTensor
    split: Split | None
    rows: slice  # of each device's part
    num_bytes: int  # for all of this process's devices


class WeightLoader:
    """The layout is one device's, and `splits` say what that takes of each logical tensor.

    Each device is sent only its own part, and needs no collective to write it.
    """

    def __init__(
        self,
        layout: WeightLayout,
        naming: Naming,
        devices: Devices,
        splits: Mapping[str, Split],
        is_tight: bool = False,
        store: ProgramStore | None = None,
    ) -> None:
        self._store, self._has_written = store, False
        self._bytes_in_transit = _BYTES_IN_TRANSIT // (4 if is_tight else 1)
        self.layout, self.naming, self.devices, self._splits = layout, naming, devices, splits

    def array_index(self, name: str) -> int:
        return self._place(name).array_index

    def write(
        self, arrays: list[Any], tensors: Mapping[str, StoredTensor], show_progress: bool = False
    ) -> int:
        """Replaces the entries of `arrays`, making those that are None. Returns the bytes sent."""
        stacked, places = self._with_experts_stacked(tensors), dict[str, list[str]]()
        for name, tensor in stacked.items():  # codes and scales share one transfer
            first = tensor.unquantized.names[0] if tensor.unquantized else name
            places.setdefault(first, []).append(name)
        blocks = [x for names in places.values() for x in self._blocks(names, stacked[names[0]])]
        total, written, unwaited_bytes = sum(block.num_bytes for block in blocks), set[int](), 0
        if not self._has_written:
            self._has_written = True
            self._compile_all(self._likely_keys(blocks))
        # Few are different, and each transfer costs as much as a write.
        put_positions = cache(self._put_positions)
        make_blank = cache(lambda *key: self.devices.program(blank_maker, *key)())
        bar = progress_bar("Loading weights", total, "B", show=show_progress and bool(total))
        with bar, closing(self._fetch(blocks)) as fetched:
            for block, parts in zip(blocks, fetched, strict=True):
                indices = {name: self.array_index(name) for name in block.names}
                for index in indices.values():
                    if arrays[index] is None:
                        arrays[index] = self.zeros(index)
                if parts:
                    spec, targets = spec_of(next(iter(parts.values()))), self.devices.targets
                    values = [
                        parts[x] if x in parts else make_blank(spec, to)
                        for x, to in targets.items()
                    ]
                    stored = self._stored(block, self.devices.stack(values), spec, put_positions)
                    for name, first_row, own, own_spec in stored:
                        index = indices[name]
                        arrays[index] = self._program(self._writer_key(name, own_spec))(
                            arrays[index],
                            own,
                            put_positions(*self._position(name, first_row), self._owner(name)),
                            *self._order(name),
                        )
                written.update(indices.values())
                bar.update(block.num_bytes)
                unwaited_bytes += block.num_bytes
                if unwaited_bytes > self._bytes_in_transit:
                    arrays[index].block_until_ready()
                    unwaited_bytes = 0
        jax.block_until_ready([arrays[index] for index in written])
        return total

    def zeros(self, index: int) -> jax.Array:
        return self._program(self._zeros_key(index))()

    def read(self, array: jax.Array, name: str) -> list[jax.Array]:
        """This process's parts of the logical tensor `name`, which may share `array`'s memory."""
        place, order = self._place(name), self._order(name)
        logical, shape = self.layout.logical[name], self.layout.shapes[place.array_index]
        # A plain array is not copied: a full card has no room for a second embedding.
        if place.field or place.arrangement or logical.shape != shape.shape:
            reader = device_writes.read_packed if place.field else device_writes.read_rows
            how = (place.field,) if place.field else (logical, place.arrangement)
            inputs = inputs_of(order, array=shape)
            key = ProgramKey(reader, (place.first_row, *how), inputs, bool(logical.shape))
            array = self._program(key)(array, *order)
        parts = self.devices.unstack(array)
        return parts if name in self._splits else parts[:1]

    def join(self, name: str, parts: list[np.ndarray]) -> np.ndarray:
        """`parts` are what `read` gave in every process."""
        split = self._splits.get(name)
        return join_parts(parts, split, self.naming.shapes[name].shape) if split else parts[0]

    def are_equal(self, first: StoredTensor, second: StoredTensor) -> bool:
        if not (first.on_device or second.on_device):
            return equal_on_host(first, second)
        split = self._splits.get(self.naming.plain_name(second.name) or "")
        pair = [
            put_parts(x, ALL_ROWS, split, self.devices.targets, self.devices)
            for x in (first, second)
        ]
        key = equality_key(*(spec_of(parts[0]) for parts in pair))
        return all(self.devices.unstack(self._program(key)(*map(self.devices.stack, pair))))

    def warm_up(self, stop: threading.Event | None = None) -> None:
        """Compiles what an update needs, for tensors in float32, bfloat16 or the model's dtype."""
        naming, keys = self.naming, set[ProgramKey]()
        pieces = [name for name, piece in naming.pieces.items() if not piece.expert]
        for name in [*naming.shapes, *pieces]:
            shape, parameter = self._part_shape(name), naming.shapes[naming.parameter_of(name)]
            is_float = not naming.field_of(name) and parameter.dtype != np.int32
            floats = map(np.dtype, (np.float32, jnp.bfloat16)) if is_float else ()
            for dtype in {parameter.dtype, *floats}:
                is_in_blocks = shape and self._takes_blocks(name)
                block = (rows_in_block(shape, dtype), *shape[1:]) if is_in_blocks else shape
                keys |= {self._writer_key(name, _Spec(x, dtype)) for x in (shape, block)}
                if name in naming.tied.values():
                    keys.add(equality_key(_Spec(shape, dtype), _Spec(shape, dtype)))
            keys.add(self._zeros_key(self.array_index(name)))
        self._compile_all(keys.union(self._keys_for_unquantized()), stop)

    def _keys_for_unquantized(self) -> Iterator[ProgramKey]:
        naming = self.naming
        for name, whole in naming.unquantized.items():
            piece = naming.pieces.get(whole.names[0])
            if (piece and piece.expert) or not can_round(whole.format):
                continue
            plan = self._plan(whole)
            for dtype in {naming.dtype, np.dtype(np.float32), np.dtype(jnp.bfloat16)}:
                for shape in {
                    plan.shape,
                    plan.of_block(plan.shape) if plan.takes_blocks else plan.shape,
                }:
                    yield from self._quantizing_keys(whole, _Spec(shape, dtype))
                if name in naming.tied.values():
                    split = self._splits.get(name.removesuffix(UNQUANTIZED))
                    spec = _Spec(split.shard_shape(whole.shape) if split else whole.shape, dtype)
                    yield equality_key(spec, spec)

    def _likely_keys(self, blocks: list[_Block]) -> set[ProgramKey]:
        """Or the first load would compile them one at a time."""
        keys, pieces = set(), self.naming.pieces
        for names, tensor, split, rows, _ in blocks:
            if names[0] in pieces and pieces[names[0]].expert:
                continue
            shape = split.shard_shape(tensor.shape) if split else tensor.shape
            spec = _Spec((len(range(shape[0])[rows]), *shape[1:]) if shape else (), tensor.dtype)
            if tensor.unquantized:
                keys.update(self._quantizing_keys(tensor.unquantized, spec))
            else:
                keys.add(self._writer_key(names[0], spec))
            keys.update(self._zeros_key(self.array_index(name)) for name in names)
        return keys

    def _compile_all(self, keys: Iterable[ProgramKey], stop: threading.Event | None = None) -> None:
        def compile_one(key: ProgramKey) -> None:
            if not (stop and stop.is_set()):
                self._program(key)

        with Workers(_MAX_THREADS) as workers:
            for finish in [workers.start(partial(compile_one, key)) for key in keys]:
                finish()
        if self._store:
            self._store.trim()

    def _program(self, key: ProgramKey) -> Callable[..., Any]:
        return self.devices.program(compile_program, key, self.devices, self._store)

    def _blocks(self, names: list[str], tensor: StoredTensor) -> list[_Block]:
        name, spans = names[0], [ALL_ROWS]
        if tensor.unquantized:
            plan = self._plan(tensor.unquantized)
            shape, split = plan.shape, plan.split
            spans = plan.spans if tensor.reads_in_parts and plan.takes_blocks else spans
        else:
            shape, split = self._part_shape(name), self._split(name)
            if tensor.reads_in_parts and self._takes_blocks(name):
                spans = row_spans(shape, tensor.dtype)
        num_rows = len(range(math.prod(shape[:1]))[spans[0]])
        size = num_rows * math.prod(shape[1:]) * tensor.dtype.itemsize * len(self._targets(name))
        return [_Block(names, tensor, split, rows, size) for rows in spans]

    def _stored(
        self, block: _Block, values: jax.Array, spec: _Spec, put_positions: Callable[..., jax.Array]
    ) -> Iterator[tuple[str, int, jax.Array, _Spec]]:
        """What to write for a block: a name, the first row, the values, and the spec of a part."""
        first_row = block.rows.start or 0
        if not (whole := block.tensor.unquantized):
            yield block.names[0], first_row, values, spec
            return
        plan, order = self._plan(whole), self._order(whole.names[0])
        program = self._program(self._quantizer_key(whole, plan, spec))
        for span in plan.spans if block.rows == ALL_ROWS else [ALL_ROWS]:
            start = span.start or 0
            stored = program(values, put_positions(start, 0, None), plan.indices, *order)
            for name, own in zip(whole.names, stored, strict=True):
                if name in block.names:
                    yield name, first_row + start, own, self._stored_spec(name, plan)

    def _plan(self, whole: Unquantized) -> QuantizingPlan:
        return QuantizingPlan(whole, list(map(self._split, whole.names)))

    def _stored_spec(self, name: str, plan: QuantizingPlan) -> _Spec:
        dtype = self.naming.shapes[self.naming.parameter_of(name)].dtype
        shape = self._part_shape(name)
        return _Spec(plan.of_block(shape) if self._takes_blocks(name) else shape, dtype)

    def _fetch(self, blocks: list[_Block]) -> Generator[dict[int, jax.Array], None, None]:
        """Yields each block's parts on their devices, while threads read those to come."""
        ahead: deque[tuple[int, Callable[[], dict[int, jax.Array]]]] = deque()
        ahead_bytes = 0
        with Workers(_MAX_THREADS) as workers:
            for block in blocks:
                ahead_bytes += block.num_bytes
                while ahead and ahead_bytes > self._bytes_in_transit:
                    ahead_bytes -= ahead[0][0]
                    yield ahead.popleft()[1]()
                put = partial(self._put, block)
                job = put if block.tensor.on_device else workers.start(put)
                ahead.append((block.num_bytes, job))
            while ahead:
                yield ahead.popleft()[1]()

    def _put(self, block: _Block) -> dict[int, jax.Array]:
        if not (targets := self._targets(block.names[0])):
            return {}
        parts = put_parts(block.tensor, block.rows, block.split, targets, self.devices)
        return dict(zip(targets, parts, strict=True))

    def _put_positions(self, first: int, second: int, owner: int | None) -> jax.Array:
        parts = []
        for shard, target in self.devices.targets.items():
            position = [first if owner in (None, shard) else -1, second]
            parts.append(jax.device_put(np.array(position, np.int32), target))
        return self.devices.stack(parts)

    def _place(self, name: str) -> Place:
        return self.layout.places[self.naming.parameter_of(name)]

    def _split(self, name: str) -> Split | None:
        split = self._splits.get(self.naming.parameter_of(name))
        return split.of_piece if split and name in self.naming.pieces else split

    def _part_shape(self, name: str) -> tuple[int, ...]:
        shape, split = self.naming.shape_of(name) or (), self._split(name)
        return split.shard_shape(shape) if split else shape

    def _owner(self, name: str) -> int | None:
        """The shard that has the tensor, if it is of an expert that only one has."""
        piece = self.naming.pieces.get(name)
        split = self._splits.get(piece.parameter) if piece else None
        if piece and split and split.axis == 0:
            return piece.expert // split.indices.shape[1]
        return None

    def _targets(self, name: str) -> dict[int, Sharding | None]:
        owner = self._owner(name)
        return {shard: x for shard, x in self.devices.targets.items() if owner in (None, shard)}

    def _with_experts_stacked(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Quantized experts can be 300,000 tensors, most of a few bytes."""
        naming, merged = self.naming, dict(tensors)
        for parameter in dict.fromkeys(map(naming.parameter_of, tensors)):
            pieces = naming.pieces_of.get(parameter) if parameter in naming.fields else None
            if pieces and all(x in tensors and _is_stackable(tensors[x]) for x in pieces):
                merged[parameter] = stack_experts(parameter, tensors, naming)
                for piece in pieces:
                    del merged[piece]
        return merged

    def _takes_blocks(self, name: str) -> bool:
        field = self._field(name)
        return field is None or field.takes_blocks

    def _field(self, name: str) -> QuantTensor | None:
        field = self._place(name).field
        return replace(field, stacking=None) if field and name in self.naming.pieces else field

    def _order(self, name: str) -> tuple[np.ndarray, ...]:
        """One more argument, for a matrix whose columns are shuffled."""
        if not (order_name := self._place(name).order_name):
            return ()
        return (np.argsort(self.naming.constants[order_name], stable=True).astype(np.int32),)

    def _position(self, name: str, first_row: int) -> tuple[int, int]:
        if piece := self.naming.pieces.get(name):
            num_own_experts = self.layout.logical[piece.parameter].shape[0]
            return piece.expert % num_own_experts, first_row
        return self._place(name).first_row + first_row, 0

    def _zeros_key(self, index: int) -> ProgramKey:
        shape = self.layout.shapes[index]
        return ProgramKey(device_writes.zeros, (shape,), (), bool(shape.shape))

    def _writer_key(self, name: str, values: _Spec) -> ProgramKey:
        place, piece = self._place(name), self.naming.pieces.get(name)
        writer: Callable[..., Any]
        options: tuple[Any, ...]
        if field := self._field(name):
            writer, options = device_writes.write_packed, (field, piece and piece.part)
        elif piece:
            still_to_apply = None if place.arrangement else piece.arrangement
            writer, options = device_writes.write_piece, (piece.part, still_to_apply)
        else:
            writer, options = device_writes.write_rows, (place.arrangement,)
        target = self.layout.shapes[place.array_index]
        donated = "target", Input(target, is_sharded=True, is_donated=True)
        inputs = donated, *inputs_of(self._order(name), values=values, position=_INDEX)
        is_for_one_device = self._owner(name) is not None
        return ProgramKey(writer, options, inputs, bool(target.shape), is_for_one_device)

    def _quantizer_key(self, whole: Unquantized, plan: QuantizingPlan, values: _Spec) -> ProgramKey:
        given = inputs_of(self._order(whole.names[0]), values=values, position=_INDEX)
        inputs = *given[:2], ("indices", Input(jax.tree.map(spec_of, plan.indices))), *given[2:]
        has_parts = tuple(bool(self.naming.shape_of(name)) for name in whole.names)
        return ProgramKey(quantize, plan.options, inputs, has_parts)

    def _quantizing_keys(self, whole: Unquantized, values: _Spec) -> list[ProgramKey]:
        plan = self._plan(whole)
        writers = (self._writer_key(name, self._stored_spec(name, plan)) for name in whole.names)
        return [self._quantizer_key(whole, plan, values), *writers]


def _is_stackable(tensor: StoredTensor) -> bool:
    return not (tensor.on_device or tensor.unquantized)
