"""The one path between logical tensors and a layout's arrays, which are written in place."""

import math
from collections import deque
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxllm._jax_settings import default_jax_settings
from jaxllm._reporting import progress_bar
from jaxllm._threads import Workers
from jaxllm.layers.packing import Field
from jaxllm.weights import placement
from jaxllm.weights.layout import WeightLayout, total_bytes
from jaxllm.weights.naming import Naming
from jaxllm.weights.source import ALL_ROWS, StoredTensor, stack_experts

_BLOCK_BYTES = 2**25
_BYTES_IN_TRANSIT = 2**29
_MAX_THREADS = 8

_Spec = jax.ShapeDtypeStruct
_INDEX = _Spec((2,), np.int32)


class _Block(NamedTuple):
    name: str
    tensor: StoredTensor
    rows: slice

    @property
    def num_bytes(self) -> int:
        rows = range(math.prod(self.tensor.shape[:1]))
        return self.tensor.num_bytes * len(rows[self.rows]) // len(rows)


class WeightLoader:
    """Without a sharding, the arrays are left uncommitted on the default device."""

    def __init__(self, layout: WeightLayout, naming: Naming, sharding: Sharding | None) -> None:
        self.layout, self.naming, self._sharding = layout, naming, sharding

    def array_index(self, name: str) -> int:
        return self.layout.places[self.naming.parameter_of(name)].array_index

    def write(
        self, arrays: list[Any], tensors: Mapping[str, StoredTensor], show_progress: bool = False
    ) -> int:
        """Replaces the entries of `arrays`, making those that are None. Returns the bytes read."""
        blocks = [
            _Block(name, tensor, rows)
            for name, tensor in self._with_experts_stacked(tensors).items()
            for rows in (_split(tensor) if self._takes_blocks(name) else [ALL_ROWS])
        ]
        total, written, unwaited_bytes = sum(block.num_bytes for block in blocks), set(), 0
        # Few are different, and each transfer costs as much as a write.
        put_position = cache(lambda pair: jax.device_put(np.array(pair, np.int32), self._sharding))
        bar = progress_bar("Loading weights", total, "B", show=show_progress and bool(total))
        with bar, closing(self._fetch(blocks)) as fetched:
            for block, values in zip(blocks, fetched, strict=True):
                index = self.array_index(block.name)
                if arrays[index] is None:
                    target = self.layout.shapes[index]
                    arrays[index] = _compile(placement.zeros, (target,), (), self._sharding)()
                writer = _compile(*self._writer_key(block.name, _spec(values)))
                position = put_position(self._position(block))
                arrays[index] = writer(arrays[index], values, position, *self._order(block.name))
                written.add(index)
                bar.update(block.num_bytes)
                unwaited_bytes += block.num_bytes
                if unwaited_bytes > _BYTES_IN_TRANSIT:
                    arrays[index].block_until_ready()
                    unwaited_bytes = 0
        jax.block_until_ready([arrays[index] for index in written])
        return total

    def read(self, array: jax.Array, name: str) -> jax.Array:
        """A new array for the logical tensor `name`, which `array` holds."""
        place, spec = self.layout.places[name], self.naming.shapes[name]
        arguments: list[Any] = [array, *self._order(name)]
        reader = placement.read_packed if place.field else placement.read_rows
        options = (place.first_row, spec, place.field or place.arrangement)
        return _compile(reader, options, tuple(map(_spec, arguments)), self._sharding)(*arguments)

    def are_equal(self, first: StoredTensor, second: StoredTensor) -> bool:
        if not (first.on_device or second.on_device):
            return equal_on_host(first, second)
        pair = self._put(first, ALL_ROWS), self._put(second, ALL_ROWS)
        return bool(_compile(placement.equal, (), tuple(map(_spec, pair)), self._sharding)(*pair))

    def warm_up(self) -> None:
        """Compiles what an update needs, for tensors in float32, bfloat16 or the model's dtype."""
        naming, jobs = self.naming, set[tuple[Any, ...]]()
        pieces = [name for name, piece in naming.pieces.items() if not piece.expert]
        for name in [*naming.shapes, *pieces]:
            shape, parameter = naming.shape_of(name) or (), naming.shapes[naming.parameter_of(name)]
            target = self.layout.shapes[self.array_index(name)]
            floats = () if naming.field_of(name) else map(np.dtype, (np.float32, jnp.bfloat16))
            for dtype in {parameter.dtype, *floats}:
                is_split = shape and self._takes_blocks(name)
                part = (_rows_in_block(shape, dtype), *shape[1:]) if is_split else shape
                for spec in (_Spec(shape, dtype), _Spec(part, dtype)):
                    jobs.add(self._writer_key(name, spec))
                if name in naming.tied.values():
                    jobs.add((placement.equal, (), (_Spec(shape, dtype),) * 2, self._sharding))
            jobs.add((placement.zeros, (target,), (), self._sharding))
        with Workers(_MAX_THREADS) as workers:
            for finish in [workers.start(partial(_compile, *key)) for key in jobs]:
                finish()

    def _fetch(self, blocks: list[_Block]) -> Generator[jax.Array, None, None]:
        """Yields each block's values on the device, while threads read those to come."""
        ahead: deque[tuple[int, Callable[[], jax.Array]]] = deque()
        ahead_bytes = 0
        with Workers(_MAX_THREADS) as workers:
            for block in blocks:
                ahead_bytes += block.num_bytes
                while ahead and ahead_bytes > _BYTES_IN_TRANSIT:
                    ahead_bytes -= ahead[0][0]
                    yield ahead.popleft()[1]()
                put = partial(self._put, block.tensor, block.rows)
                job = put if block.tensor.on_device else workers.start(put)
                ahead.append((block.num_bytes, job))
            while ahead:
                yield ahead.popleft()[1]()

    def _put(self, tensor: StoredTensor, rows: slice) -> jax.Array:
        values = tensor.read(rows)
        if tensor.on_device:
            # `device_put` would take longer than the write, even to do nothing.
            is_there = self._sharding and values.sharding.is_equivalent_to(
                self._sharding, values.ndim
            )
            return values if is_there else jax.device_put(values, self._sharding)
        if values.dtype == np.float64:  # JAX would keep it only if a trainer had enabled x64
            values = values.astype(np.float32)
        return jax.device_put(values, self._sharding).block_until_ready()

    def _with_experts_stacked(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Quantized experts can be 300,000 tensors, most of a few bytes."""
        naming, merged = self.naming, dict(tensors)
        for parameter in dict.fromkeys(map(naming.parameter_of, tensors)):
            pieces = naming.pieces_of.get(parameter) if parameter in naming.fields else None
            if pieces and all(x in tensors and not tensors[x].on_device for x in pieces):
                merged[parameter] = stack_experts(parameter, tensors, naming)
                for piece in pieces:
                    del merged[piece]
        return merged

    def _takes_blocks(self, name: str) -> bool:
        field = self._field(name)
        return field is None or field.takes_blocks

    def _field(self, name: str) -> Field | None:
        field = self.layout.places[self.naming.parameter_of(name)].field
        return replace(field, stacking=None) if field and name in self.naming.pieces else field

    def _order(self, name: str) -> tuple[np.ndarray, ...]:
        """One more argument, for a matrix whose columns are shuffled."""
        if not (order_name := self.layout.places[self.naming.parameter_of(name)].order_name):
            return ()
        return (np.argsort(self.naming.constants[order_name], stable=True).astype(np.int32),)

    def _position(self, block: _Block) -> tuple[int, int]:
        if piece := self.naming.pieces.get(block.name):
            return piece.expert, block.rows.start or 0
        first_row = self.layout.places[block.name].first_row
        return first_row + (block.rows.start or 0), 0

    def _writer_key(self, name: str, values: _Spec) -> tuple[Any, ...]:
        place = self.layout.places[self.naming.parameter_of(name)]
        arguments = (self.layout.shapes[place.array_index], values, _INDEX)
        if field := self._field(name):
            part = self.naming.pieces[name].part if name in self.naming.pieces else None
            order = tuple(map(_spec, self._order(name)))
            return placement.write_packed, (field, part), (*arguments, *order), self._sharding
        if piece := self.naming.pieces.get(name):
            still_to_apply = None if place.arrangement else piece.arrangement
            return placement.write_piece, (piece.part, still_to_apply), arguments, self._sharding
        return placement.write_rows, (place.arrangement,), arguments, self._sharding


def equal_on_host(first: StoredTensor, second: StoredTensor) -> bool:
    spans = _split(first) if second.reads_in_parts else [ALL_ROWS]
    pairs = ((np.asarray(first.read(rows)), np.asarray(second.read(rows))) for rows in spans)
    return all(np.array_equal(*pair, equal_nan=True) for pair in pairs)


def _split(tensor: StoredTensor) -> list[slice]:
    """The last block overlaps the one before, so that all have one shape and one program."""
    if tensor.num_bytes <= _BLOCK_BYTES or not tensor.reads_in_parts:
        return [ALL_ROWS]
    num_rows, step = tensor.shape[0], _rows_in_block(tensor.shape, tensor.dtype)
    starts = [min(start, num_rows - step) for start in range(0, num_rows, step)]
    return [slice(start, start + step) for start in starts]


def _rows_in_block(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return math.ceil(shape[0] / math.ceil(total_bytes(_Spec(shape, dtype)) / _BLOCK_BYTES))


def _spec(array: jax.Array | np.ndarray) -> _Spec:
    return _Spec(array.shape, array.dtype)


@cache
def _compile(
    function: Callable[..., Any],
    options: tuple[Any, ...],
    arguments: tuple[_Spec, ...],
    sharding: Sharding | None,
) -> Callable[..., Any]:
    """Ahead of time, since warm-up has no memory to spare for running them."""
    donated = (
        (0,)
        if function in (placement.write_rows, placement.write_piece, placement.write_packed)
        else ()
    )
    jitted = jax.jit(partial(function, *options), donate_argnums=donated, out_shardings=sharding)
    with default_jax_settings():
        placed = [_Spec(x.shape, x.dtype, sharding=sharding) for x in arguments]
        return jitted.lower(*placed).compile()
