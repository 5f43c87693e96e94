"""The one path between logical tensors and a layout's arrays, which are written in place."""

import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from jaxllm._reporting import progress_bar
from jaxllm.files.naming import Naming
from jaxllm.files.tensors import ALL_ROWS, StoredTensor, equal_on_host, row_spans, stack_experts
from jaxllm.layers.splitting import Split
from jaxllm.runtime.devices import Devices
from jaxllm.runtime.program_store import ProgramStore
from jaxllm.runtime.threads import Workers
from jaxllm.weights.layout import WeightLayout
from jaxllm.weights.writing.loader_keys import LoaderKeys
from jaxllm.weights.writing.placement import Placement
from jaxllm.weights.writing.program_keys import (
    KeyedPrograms,
    ProgramKey,
    blank_maker,
    equality_key,
    spec_of,
)
from jaxllm.weights.writing.splitting import join_parts, put_parts

_BYTES_IN_TRANSIT = 2**29
_MAX_THREADS = 8

_Spec = jax.ShapeDtypeStruct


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
        self._placement = Placement(layout, naming, splits)
        self._keys = LoaderKeys(layout, naming, self._placement)
        self._programs = KeyedPrograms(devices, store)

    def array_index(self, name: str) -> int:
        return self._placement.place(name).array_index

    def by_array(self, tensors: Mapping[str, StoredTensor]) -> dict[int, dict[str, StoredTensor]]:
        by_array: dict[int, dict[str, StoredTensor]] = {}
        for name, tensor in tensors.items():
            by_array.setdefault(self.array_index(name), {})[name] = tensor
        return by_array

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
                indices = list(map(self.array_index, block.names))
                for index in indices:
                    if arrays[index] is None:
                        arrays[index] = self.zeros(index)
                if parts:
                    spec, targets = spec_of(next(iter(parts.values()))), self.devices.targets
                    values = [
                        parts[x] if x in parts else make_blank(spec, to)
                        for x, to in targets.items()
                    ]
                    sharded = self.devices.stack(values)
                    self._write_block(arrays, block, sharded, spec, put_positions)
                written.update(indices)
                bar.update(block.num_bytes)
                unwaited_bytes += block.num_bytes
                if unwaited_bytes > self._bytes_in_transit:
                    arrays[indices[-1]].block_until_ready()
                    unwaited_bytes = 0
        jax.block_until_ready([arrays[index] for index in written])
        return total

    def zeros(self, index: int) -> jax.Array:
        return self._programs[self._keys.zeros(index)]()

    def read(self, array: jax.Array, name: str) -> list[jax.Array]:
        """This process's parts of the logical tensor `name`, which may share `array`'s memory."""
        # A plain array is not copied: a full card has no room for a second embedding.
        if key := self._keys.reader(name):
            array = self._programs[key](array, *self._placement.order(name))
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
        return all(self.devices.unstack(self._programs[key](*map(self.devices.stack, pair))))

    def warm_up(self, stop: threading.Event | None = None) -> None:
        self._compile_all(self._keys.for_updates(), stop)

    def _likely_keys(self, blocks: list[_Block]) -> set[ProgramKey]:
        """Or the first load would compile them one at a time."""
        keys, pieces = set(), self.naming.pieces
        for names, tensor, split, rows, _ in blocks:
            if names[0] in pieces and pieces[names[0]].expert:
                continue
            shape = split.shard_shape(tensor.shape) if split else tensor.shape
            spec = _Spec((len(range(shape[0])[rows]), *shape[1:]) if shape else (), tensor.dtype)
            if tensor.unquantized:
                keys.update(self._keys.quantizer_and_writers(tensor.unquantized, spec))
            else:
                keys.add(self._keys.writer(names[0], spec))
            keys.update(self._keys.zeros(self.array_index(name)) for name in names)
        return keys

    def _compile_all(self, keys: Iterable[ProgramKey], stop: threading.Event | None = None) -> None:
        self._programs.compile_all(keys, stop)
        if self._store:
            self._store.trim()

    def _blocks(self, names: list[str], tensor: StoredTensor) -> list[_Block]:
        name, spans = names[0], [ALL_ROWS]
        if tensor.unquantized:
            plan = self._placement.plan(tensor.unquantized)
            shape, split = plan.shape, plan.split
            spans = plan.spans if tensor.reads_in_parts and plan.takes_blocks else spans
        else:
            shape, split = self._placement.part_shape(name), self._placement.split(name)
            if tensor.reads_in_parts and self._placement.takes_blocks(name):
                spans = row_spans(shape, tensor.dtype)
        num_rows = len(range(math.prod(shape[:1]))[spans[0]])
        size = num_rows * math.prod(shape[1:]) * tensor.dtype.itemsize * len(self._targets(name))
        return [_Block(names, tensor, split, rows, size) for rows in spans]

    def _write_block(
        self,
        arrays: list[Any],
        block: _Block,
        values: jax.Array,
        spec: _Spec,
        put_positions: Callable[..., jax.Array],
    ) -> None:
        placement = self._placement
        for name, first_row, own, own_spec in self._stored(block, values, spec, put_positions):
            index, write = self.array_index(name), self._programs[self._keys.writer(name, own_spec)]
            position = put_positions(*placement.position(name, first_row), placement.owner(name))
            arrays[index] = write(arrays[index], own, position, *placement.order(name))

    def _stored(
        self, block: _Block, values: jax.Array, spec: _Spec, put_positions: Callable[..., jax.Array]
    ) -> Iterator[tuple[str, int, jax.Array, _Spec]]:
        """What to write for a block: a name, the first row, the values, and the spec of a part."""
        first_row = block.rows.start or 0
        if not (whole := block.tensor.unquantized):
            yield block.names[0], first_row, values, spec
            return
        plan, order = self._placement.plan(whole), self._placement.order(whole.names[0])
        program = self._programs[self._keys.quantizer(whole, plan, spec)]
        for span in plan.spans if block.rows == ALL_ROWS else [ALL_ROWS]:
            start = span.start or 0
            stored = program(values, put_positions(start, 0, None), plan.indices, *order)
            for name, own in zip(whole.names, stored, strict=True):
                if name in block.names:
                    yield name, first_row + start, own, self._placement.stored_spec(name, plan)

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

    def _targets(self, name: str) -> dict[int, Sharding | None]:
        owner = self._placement.owner(name)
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


def _is_stackable(tensor: StoredTensor) -> bool:
    return not (tensor.on_device or tensor.unquantized)
