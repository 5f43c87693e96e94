"""Takes the state of running sequences off the device, and puts it back in the same places.

Pages move in batches of a fixed size and slots one at a time, so the programs do not depend on how
many are live, and the device never holds more than one batch twice.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.engine.scheduling.cache_manager import CacheManager
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.step.compiler import Compiler, Key
from jaxllm.engine.step.programs import Programs
from jaxllm.layers.state import PageSpec, StateTree
from jaxllm.runtime.devices import Input, Program, total_bytes
from jaxllm.runtime.memory import moves

_BATCH_BYTES = 2**27

Batches = list[tuple[int, np.ndarray]]  # a group, and ids in it


class ParkedBatch(NamedTuple):
    group: int
    ids: np.ndarray
    values: list[jax.Array]  # on the host


ParkedState = list[ParkedBatch]


@dataclass(frozen=True)
class _Group:
    """The leaves of the state that one pool of pages indexes, or else those that slots do."""

    leaves: tuple[int, ...]
    batch: list[jax.ShapeDtypeStruct]

    @property
    def batch_size(self) -> int:
        return self.batch[0].shape[0]


class Parking:
    def __init__(self, programs: Programs, compiler: Compiler, capacity: Capacity) -> None:
        specs, shapes = programs.state_specs, programs.state_shapes.layers
        self._compiler, self._windows = compiler, list(capacity.num_pages)
        leaves_of: dict[int, list[int]] = {}
        for leaf, spec in enumerate(jax.tree.leaves(specs)):
            is_paged = isinstance(spec, PageSpec)
            group = self._windows.index(spec.window) if is_paged else len(self._windows)
            leaves_of.setdefault(group, []).append(leaf)
        self._groups = {}
        for group, leaves in leaves_of.items():
            arrays, size = [jax.tree.leaves(shapes)[leaf] for leaf in leaves], 1
            if group < len(self._windows):
                num_pages = arrays[0].shape[0]
                fitting = _BATCH_BYTES * num_pages // total_bytes(arrays)
                size = max(1, min(fitting, num_pages // 8))
            batch = [jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype) for x in arrays]
            self._groups[group] = _Group(tuple(leaves), batch)
        compiler.add(self._programs(shapes))

    def _programs(self, shapes: StateTree) -> Iterator[tuple[Key, Program]]:
        layers = Input(shapes, is_sharded=True)
        for number, group in self._groups.items():
            ids = Input(jax.ShapeDtypeStruct((group.batch_size,), np.int32))
            gather, scatter = partial(_gather, group.leaves), partial(_scatter, group.leaves)
            inputs = {"layers": layers, "ids": ids}
            yield ("gather_state", number), Program(gather, inputs, sharded_outputs=True)
            values = Input(group.batch, is_sharded=True)
            inputs = {"layers": layers._replace(is_donated=True), "ids": ids, "values": values}
            yield ("scatter_state", number), Program(scatter, inputs, sharded_outputs=True)

    def live_batches(self, cache: CacheManager) -> Batches:
        live = [*(cache.pools[window].held_ids() for window in self._windows), cache.used_slots()]
        batches: Batches = []
        for number, group in self._groups.items():
            ids, size = np.array(live[number], np.int32), group.batch_size
            padded = np.pad(ids, (0, -len(ids) % size))  # page 0 is spare
            batches += [(number, batch) for batch in padded.reshape(-1, size)]
        return batches

    def num_bytes(self, batches: Batches) -> int:
        """Of all of this process's devices."""
        each = sum(total_bytes(self._groups[number].batch) for number, _ in batches)
        return each * len(self._compiler.devices.local)

    def park(self, state: StateTree, batches: Batches) -> ParkedState:
        gather = partial(self._compiler.run, "gather_state", layers=state)
        return [
            ParkedBatch(group, ids, moves.copy_to_host(gather(group, ids=ids)))
            for group, ids in batches
        ]

    def unpark(self, state: StateTree, parked: ParkedState) -> StateTree:
        scatter = partial(self._compiler.run, "scatter_state")
        try:
            for number, ids, on_host in parked:
                values = moves.start_copy_to_device(on_host)
                state = scatter(number, layers=state, ids=ids, values=values)
                jax.block_until_ready(state)
                moves.delete_arrays(values)
        except BaseException:
            moves.delete_arrays(state)
            raise
        return state


def _gather(leaves: tuple[int, ...], layers: StateTree, ids: jax.Array) -> list[jax.Array]:
    arrays = jax.tree.leaves(layers)
    return [arrays[leaf][ids] for leaf in leaves]


def _scatter(
    leaves: tuple[int, ...], layers: StateTree, ids: jax.Array, values: list[jax.Array]
) -> Any:
    arrays, tree = jax.tree.flatten(layers)
    for leaf, rows in zip(leaves, values, strict=True):
        # Padding is dropped, since a GPU's stores are slow unless their places are unique.
        places = jnp.where(ids > 0, ids, len(arrays[leaf]) + jnp.arange(len(ids)))
        arrays[leaf] = arrays[leaf].at[places].set(rows, mode="drop", unique_indices=True)
    return jax.tree.unflatten(tree, arrays)
