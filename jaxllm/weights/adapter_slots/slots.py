"""Owns the slots' arrays, and writes adapters into them with programs compiled in advance."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllm.errors import InvalidArgumentError
from jaxllm.files.adapters.adapter import Adapter
from jaxllm.runtime.devices import Devices, Input
from jaxllm.runtime.jax_settings import default_jax_settings
from jaxllm.runtime.memory.joining import copy_end_to_end
from jaxllm.runtime.memory.moves import delete_arrays
from jaxllm.runtime.program_store import ProgramStore
from jaxllm.weights.adapter_slots import blocks, writes
from jaxllm.weights.adapter_slots.blocks import Block, Matrices
from jaxllm.weights.adapter_slots.layout import AdapterLayout, Form, Group, Stack
from jaxllm.weights.writing import device_writes
from jaxllm.weights.writing.program_keys import KeyedPrograms, ProgramKey, spec_of
from jaxllm.weights.writing.splitting import whole_on


class PackedBlock(NamedTuple):
    block: Block
    is_dora: np.ndarray  # [site, part]


PackedAdapter = list[PackedBlock | None]  # by group and block. It is a pytree of arrays


class _GroupKeys(NamedTuple):
    pad: ProgramKey
    write: ProgramKey
    factors: ProgramKey


class AdapterSlots:
    """Slots count from 0. A token of slot `n` has the id `n + 1`."""

    def __init__(
        self, layout: AdapterLayout, devices: Devices, store: ProgramStore | None = None
    ) -> None:
        self.layout, self._devices, self._programs = layout, devices, KeyedPrograms(devices, store)
        self.stacks: list[Stack] = []  # what `layout.bind` takes; its entries are replaced
        self._blocks = [(n, x) for n, group in enumerate(layout.groups) for x in group.block_starts]
        self._targets = {x for _, sites in layout.groups for site in sites for x in site.targets}
        shapes, ranks = tuple(layout.shapes), tuple(group.form.rank for group in layout.groups)
        self._blank = ProgramKey(writes.blank_stacks, (shapes,), ())
        inputs = ("stacks", Input(shapes, True, True)), ("slot", _ints())
        self._clear = ProgramKey(writes.clear_slot, (ranks,), inputs)
        self._words = ProgramKey(device_writes.zeros, (layout.words_shape,), (), False)
        self._keys = list(map(self._group_keys, layout.groups, shapes))

    def allocate(self) -> None:
        """Every slot is then empty, and changes nothing."""
        self.free()
        self.stacks[:] = jax.block_until_ready(self._programs[self._blank]())

    def free(self) -> None:
        delete_arrays(self.stacks)
        self.stacks.clear()

    def warm_up(self) -> None:
        self._programs.compile_all({self._blank, self._clear, self._words}.union(*self._keys))

    def pack(self, adapter: Adapter) -> PackedAdapter:
        """A copy that suits any slot and any weights. It is for any thread, and needs no slots.

        The host's arrays stay on the host. A device's stay on the devices, and are read by the
        time that this returns.
        """
        self.layout.limits.check(adapter)
        if unknown := adapter.matrices.keys() - self._targets:
            raise InvalidArgumentError(f"the adapter changes {min(unknown)}, which has no slots")
        wanted = {n: own for n, own in enumerate(self._by_block(adapter)) if any(map(any, own))}
        if adapter.is_borrowed:
            with default_jax_settings():
                padded = self._pad_on_device(wanted)
        else:
            padded = {n: blocks.pad_on_host(self._form(n), own) for n, own in wanted.items()}
        packed: PackedAdapter = [None] * len(self._blocks)
        for index, matrices in wanted.items():
            is_dora = [[bool(x and x.magnitude is not None) for x in own] for own in matrices]
            packed[index] = PackedBlock(padded[index], np.array(is_dora))
        return packed

    def write(self, slot: int, packed: PackedAdapter, weights: list[jax.Array]) -> None:
        """Steps that were launched before still see what was there. If it fails, `allocate` again.

        DoRA's factors depend on `weights`, so write again when those change.
        """
        stacks, on_the_way = self.stacks, 0
        if None in packed:
            stacks[:] = self._programs[self._clear](tuple(stacks), np.int32(slot))
        for (number, first), own in zip(self._blocks, packed, strict=True):
            if own is None:
                continue
            keys, sites = self._keys[number], self.layout.groups[number].sites
            on_the_way += sum(x.nbytes for x in jax.tree.leaves(own) if isinstance(x, np.ndarray))
            if 2 * on_the_way > self.layout.working_bytes:  # a launch takes its memory at once
                jax.block_until_ready(stacks)
                on_the_way = 0
            position = np.array([first, slot], np.int32)
            stacks[number] = self._programs[keys.write](stacks[number], own.block, position)
            for offset in np.flatnonzero(own.is_dora.any(axis=1)):
                stacks[number] = self._programs[keys.factors](
                    stacks[number],
                    tuple(weights[index] for index in sites[first + offset].weight_indices),
                    own.block.magnitudes,
                    own.is_dora[offset],
                    np.array([first, slot, offset], np.int32),
                )

    def _form(self, block_index: int) -> Form:
        return self.layout.groups[self._blocks[block_index][0]].form

    def _by_block(self, adapter: Adapter) -> Iterator[Matrices]:
        for number, first in self._blocks:
            group = self.layout.groups[number]
            sites = group.sites[first : first + group.block_size]
            yield [list(map(adapter.matrices.get, site.targets)) for site in sites]

    def _pad_on_device(self, wanted: dict[int, Matrices]) -> dict[int, Block]:
        """As many blocks as fit share one buffer, since each buffer costs a launch and a wait."""
        padded, waiting = dict[int, Block](), deque(wanted)
        while waiting:
            words, start = self._programs[self._words](), 0
            arrays, tables = list[Any](), dict[int, np.ndarray]()
            while waiting:
                index = waiting[0]
                own, table, start = blocks.list_arrays(self._form(index), wanted[index], start)
                if tables and start > len(words):
                    break
                arrays += own
                tables[waiting.popleft()] = table
            # Not `unstack`, which gives only the first copy of a replicated array.
            for copy in (shard.data for shard in words.addressable_shards):
                target = copy.sharding
                copy_end_to_end([whole_on(x, target, self._devices) for x in arrays], copy)
            for index, table in tables.items():
                padded[index] = self._programs[self._keys[self._blocks[index][0]].pad](words, table)
        return padded

    def _group_keys(self, group: Group, shapes: Stack) -> _GroupKeys:
        form, size, weights = group.form, group.block_size, self.layout.weights.shapes
        block, table = blocks.block_shapes(form, size), blocks.table_shape(form, size)
        stack = "stack", Input(shapes, is_sharded=True, is_donated=True)
        base = tuple(weights[index] for index in group.sites[0].weight_indices)
        to_pad = ("words", Input(self.layout.words_shape)), ("table", Input(table))
        to_write = stack, ("block", Input(block)), ("position", _ints(2))
        for_dora = (
            *(stack, ("weights", Input(base, True)), ("magnitudes", Input(block.magnitudes))),
            *(("is_dora", Input(spec_of(np.zeros(len(form.parts), bool)))), ("position", _ints(3))),
        )
        return _GroupKeys(
            ProgramKey(blocks.pad_on_device, (form,), to_pad, False),
            ProgramKey(writes.write_block, (form,), to_write),
            ProgramKey(writes.write_factors, (form,), for_dora),
        )


def _ints(*shape: int) -> Input:
    return Input(jax.ShapeDtypeStruct(shape, np.int32))
