"""Moves the arrays of any pytree to host memory and back."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import jax
import numpy as np

import jaxllm._checks as check
from jaxllm._reporting import format_bytes
from jaxllm.errors import EngineError, InvalidArgumentError
from jaxllm.runtime.memory import cuda_driver, pageable, pinned
from jaxllm.runtime.memory.device_memory import GpuMemory
from jaxllm.runtime.memory.host_memory import available_host_bytes
from jaxllm.runtime.memory.pageable import PageableArray
from jaxllm.runtime.threads import Workers

_Tree = TypeVar("_Tree")

_HOST = "pinned_host"
_HEADROOM = 1.05
_SMALL_BYTES = 4096
_MAX_THREADS = 16

# By id. A copy is always committed, but what comes back must not be if the original was not:
# optax's step count could then no longer meet parameters that are on several devices.
_copies_of_uncommitted: WeakValueDictionary[int, jax.Array] = WeakValueDictionary()


def offload(tree: _Tree, *, donate: bool = False) -> _Tree:
    """The same pytree, with its JAX arrays in pinned host memory and sharded as they were.

    The device's arrays are freed when you drop them. `donate=True` deletes them now, and also
    gives their GPU memory to other processes. If the host lacks the memory, nothing changes.
    """
    check.flag("donate", donate)
    arrays = [
        array
        for array in _distinct_arrays(tree)
        if array.sharding.memory_kind == _device_memory_kind(array)
        and (array.committed or _survives_numpy(array) or array.nbytes > _SMALL_BYTES)
    ]
    require_host_memory(local_bytes(arrays), "offload")
    copies = copy_to_host(arrays)
    for array, copy in zip(arrays, copies, strict=True):
        if not array.committed and _survives_numpy(array) and isinstance(copy, jax.Array):
            _copies_of_uncommitted[id(copy)] = copy
    moved = _replace(tree, arrays, copies)
    if donate:
        devices = {device for array in arrays for device in array.sharding.addressable_devices}
        delete_arrays(arrays)
        if gpus := list(filter(cuda_driver.is_cuda, devices)):
            GpuMemory(*gpus).release()
    return moved


def restore(tree: _Tree) -> _Tree:
    """Undoes `offload`. The host's copy is freed when you drop it."""
    arrays: list[Any] = [x for x in _distinct_arrays(tree) if x.sharding.memory_kind == _HOST]
    arrays += {id(x): x for x in jax.tree.leaves(tree) if isinstance(x, PageableArray)}.values()
    copies = start_copy_to_device(arrays)
    try:
        return _replace(tree, arrays, jax.block_until_ready(copies))
    except BaseException:
        delete_arrays(copies)
        raise


def require_host_memory(num_bytes: int, action: str, advice: str = "") -> None:
    if num_bytes and (needed := num_bytes * _HEADROOM) > (available := available_host_bytes()):
        raise EngineError(
            f"{action} needs {format_bytes(needed)} of host memory, but only "
            f"{format_bytes(available)} is available{advice}"
        )


def copy_to_host(
    arrays: Sequence[jax.Array],
    earlier_copies: Sequence[Any] | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> list[Any]:
    """JAX arrays, or `PageableArray`s. May write over `earlier_copies`, to spare new memory."""
    pairs = list(zip(arrays, earlier_copies or [None] * len(arrays), strict=True))
    try:
        return _copy_to_host(pairs, meanwhile)
    except pinned.PinningError as error:
        pageable.stop_pinning(str(error))
    return _copy_to_host(pairs, meanwhile)


def _copy_to_host(pairs: list[tuple[jax.Array, Any]], meanwhile: Callable[[], None]) -> list[Any]:
    jobs: dict[int, Callable[[], Any]] = {}
    devices: set[jax.Device] = set()
    try:
        with Workers(_MAX_THREADS) as workers:
            for index, (array, earlier) in enumerate(pairs):
                if pageable.takes(array):
                    jobs[index] = workers.start(partial(pageable.copy_to_host, array, earlier))
                elif pinned.can_pin(array):
                    devices |= array.sharding.addressable_devices
                    copy = partial(pinned.start_copy, array, earlier)
                    jobs[index] = workers.start(copy) if earlier is None else copy
            own = {index: job() for index, job in jobs.items()}
        # XLA's pool comes last, once it is known whether the host can pin.
        copies = [own[i] if i in own else _copy_to(_HOST, x) for i, (x, _) in enumerate(pairs)]
        meanwhile()
    finally:
        pinned.wait_for_copies(devices)
    return jax.block_until_ready(copies)


def start_copy_to_device(arrays: Iterable[jax.Array | PageableArray]) -> list[jax.Array]:
    """Returns while the copies are under way."""
    copies: list[jax.Array] = []
    try:
        for array in arrays:
            if isinstance(array, PageableArray):
                copies.append(pageable.copy_to_device(array))
            elif id(array) in _copies_of_uncommitted:
                with jax.set_mesh(None), jax.default_device(*array.devices()):
                    copies.append(jax.device_put(jax.device_get(array), may_alias=False))
            else:
                copies.append(_copy_to(_device_memory_kind(array), array))
    except BaseException:
        delete_arrays(copies)
        raise
    return copies


def delete_arrays(tree: Any) -> None:
    """Frees memory now, even if a traceback or a debugger still refers to the arrays."""
    for array in jax.tree.leaves(tree):
        if not array.is_deleted():
            array.delete()


def local_bytes(arrays: Iterable[jax.Array]) -> int:
    """The size of this process's shards."""
    return sum(pinned.shard_bytes(x) * len(x.sharding.addressable_devices) for x in arrays)


def _copy_to(memory_kind: str, array: jax.Array) -> jax.Array:
    sharding = array.sharding.with_memory_kind(memory_kind)
    if array.is_fully_addressable or not _survives_numpy(array):
        return jax.device_put(array, sharding, may_alias=False)
    # Across processes, `device_put` would compile a program for each shape.
    parts = [_copy_to(memory_kind, shard.data) for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, parts)


def _distinct_arrays(tree: Any) -> list[jax.Array]:
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, jax.core.Tracer):
            raise InvalidArgumentError("arrays cannot be moved from inside a traced function")
        if isinstance(leaf, jax.Array):
            if leaf.is_deleted():
                raise InvalidArgumentError(f"tree{jax.tree_util.keystr(path)} has been deleted")
            arrays[id(leaf)] = leaf
    return list(arrays.values())


def _replace(tree: _Tree, old: list[jax.Array], new: list[jax.Array]) -> _Tree:
    by_id = dict(zip(map(id, old), new, strict=True))
    return jax.tree.map(lambda leaf: by_id.get(id(leaf), leaf), tree)


def _survives_numpy(array: jax.Array) -> bool:
    """The way back for an uncommitted array. Keys and weak types do not; small ones stay put."""
    return isinstance(array.dtype, np.dtype) and not array.weak_type


def _device_memory_kind(array: jax.Array) -> str:
    device: Any = next(iter(array.sharding.addressable_devices))
    return device.default_memory().kind
