"""Splits a whole tensor into each device's part, and joins those parts again."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxllm.files.tensors import ALL_ROWS, StoredTensor
from jaxllm.layers.splitting import Split
from jaxllm.runtime.devices import Devices


def put_parts(
    tensor: StoredTensor,
    rows: slice,
    split: Split | None,
    targets: Mapping[int, Sharding | None],
    devices: Devices,
) -> list[jax.Array]:
    """Gives each target its shard's part. `rows` are counted within a part."""
    if tensor.on_device:
        array = tensor.read(ALL_ROWS)
        return [_reshard(array, split, shard, target, devices) for shard, target in targets.items()]
    if split is None:
        parts = [tensor.read(rows)] * len(targets)
    elif split.axis == 0 and tensor.reads_in_parts:
        parts = [_read_rows(tensor, split.indices[shard, rows]) for shard in targets]
    else:
        values = np.asarray(tensor.read(rows))
        parts = [_take(values, split.indices[shard], split.axis) for shard in targets]
    return jax.block_until_ready(list(map(_put, parts, targets.values())))


def whole_on(array: Any, target: Sharding | None, devices: Devices) -> jax.Array:
    """On one device, and row by row. Only a sharded or transposed array needs a program."""
    if not isinstance(array, jax.Array):
        return _put(array, target)
    # First, since a copy to another device would keep the order and forget it.
    layout = array.format.layout  # type: ignore[attr-defined]
    if layout.major_to_minor != tuple(range(array.ndim)):
        array = array.ravel()
    is_there = target and _is_on(array.sharding, target)
    return array if is_there else _reshard(array, None, 0, target, devices)


@lru_cache(maxsize=64)  # a trainer gives hundreds of arrays in each step
def _is_on(own: Sharding, target: Sharding) -> bool:
    return own.device_set == target.device_set and own.memory_kind == "device"


def join_parts(parts: Sequence[np.ndarray], split: Split, shape: tuple[int, ...]) -> np.ndarray:
    whole = np.empty(shape, parts[0].dtype)
    for indices, part in zip(split.indices, parts, strict=True):
        # Where an entry repeats, the first is the one that steps use.
        entries, places = np.unique(indices, return_index=True)
        whole[(slice(None),) * split.axis + (entries,)] = _take(part, places, split.axis)
    return whole


def _put(values: Any, target: Sharding | None) -> jax.Array:
    if values.dtype == np.float64:  # JAX would keep it only if a trainer had enabled x64
        values = values.astype(np.float32)
    return jax.device_put(values, target)


def _read_rows(tensor: StoredTensor, rows: np.ndarray) -> np.ndarray:
    runs = np.split(rows, 1 + np.flatnonzero(~np.isin(np.diff(rows), (0, 1))))
    spans = [_take(tensor.read(slice(int(x[0]), int(x[-1]) + 1)), x - x[0], 0) for x in runs]
    return np.concatenate(spans) if spans[1:] else spans[0]


def _take(values: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
    span = _as_slice(indices)
    return values[(slice(None),) * axis + (span,)] if span else values.take(indices, axis)


def _as_slice(indices: np.ndarray) -> slice | None:
    return slice(int(indices[0]), int(indices[-1]) + 1) if (np.diff(indices) == 1).all() else None


def _reshard(
    array: jax.Array, split: Split | None, shard: int, target: Sharding | None, devices: Devices
) -> Any:
    """Moves a part between devices. Where shards differ, `device_put` would use the host."""
    indices, axis = (split.indices[shard], split.axis) if split else (None, 0)
    taker = partial(devices.program, _take_on_device)
    part: Any
    if array.is_fully_replicated:
        part = _nearest_copy(array, target)
        if indices is not None:  # moved to one device, an array keeps its explicit axes in its type
            part = taker(None, axis)(part.addressable_data(0), indices)
    elif (part := _part_in_place(array, split, shard, target)) is None:
        array = _with_automatic_axes(array)
        everywhere = NamedSharding(array.sharding.mesh, PartitionSpec())  # type: ignore[attr-defined]
        # One at a time: CPUs start independent collectives in any order, and then deadlock.
        gathered = taker(everywhere, axis)(array, indices).block_until_ready()
        part = _nearest_copy(gathered, target)
    # `device_put` would take longer than the write, even to do nothing.
    is_there = target and part.sharding.is_equivalent_to(target, part.ndim)
    return part if is_there else jax.device_put(part, target)


def _nearest_copy(array: jax.Array, target: Sharding | None) -> jax.Array:
    if array.sharding.num_devices == 1:
        return array
    copies = (x.data for x in array.addressable_shards if target and x.device in target.device_set)
    return next(copies, array.addressable_data(0))


def _part_in_place(
    array: jax.Array, split: Split | None, shard: int, target: Sharding | None
) -> jax.Array | None:
    """The trainer's own shard, if it is our part. Processes that share an array all decline."""
    if not (split and target and array.is_fully_addressable):
        return None
    wanted = [slice(None)] * array.ndim
    wanted[split.axis] = _as_slice(split.indices[shard]) or slice(0)
    own = (x for x in array.addressable_shards if x.device in target.device_set)
    return next((x.data for x in own if list(x.index) == wanted), None)


def _with_automatic_axes(array: jax.Array) -> jax.Array:
    """The same buffers. With a trainer's explicit axes, JAX would not index a sharded one."""
    sharding: Any = array.sharding
    names = sharding.mesh.axis_names
    mesh = Mesh(sharding.mesh.devices, names, axis_types=(AxisType.Auto,) * len(names))
    parts = [shard.data for shard in array.addressable_shards]
    automatic = NamedSharding(mesh, sharding.spec)
    return jax.make_array_from_single_device_arrays(array.shape, automatic, parts)


def _take_on_device(result: Sharding | None, axis: int) -> Any:
    return jax.jit(partial(_take_entries, axis), out_shardings=result)


def _take_entries(axis: int, array: jax.Array, indices: jax.Array | None) -> jax.Array:
    if indices is None:
        return array
    # As integers: XLA adds up what each device finds, which would turn -0 into 0.
    bits = lax.bitcast_convert_type(array, np.dtype(f"u{array.dtype.itemsize}"))
    return lax.bitcast_convert_type(jnp.take(bits, indices, axis, mode="clip"), array.dtype)
