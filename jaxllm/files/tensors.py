"""A named tensor whose values are read on request, whole or a block of rows at a time."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.files.naming import Naming
from jaxllm.files.quantization.unquantized import Unquantized

ALL_ROWS = slice(None)
SCALE_TYPES = tuple(map(np.dtype, (jnp.bfloat16, np.float16, np.float32)))
FLOAT_TYPES = (*SCALE_TYPES, np.dtype(np.float64))

_BLOCK_BYTES = 2**25


@dataclass(frozen=True)
class StoredTensor:
    name: str  # as its origin spells it
    shape: tuple[int, ...]
    dtype: Any  # the origin's name for it, if it is none of NumPy's
    read: Callable[[slice], Any]  # takes a range of the first axis, if any; any thread may call it
    origin: str  # for messages
    reads_in_parts: bool = True  # false if a few rows would cost as much as all
    on_device: bool = False
    unquantized: Unquantized | None = None  # in `TensorSource.writes`, if it is to be quantized
    unmerged: "StoredTensor | None" = None  # the base's, if an adapter has changed it

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def is_float(tensor: StoredTensor) -> bool:
    return isinstance(tensor.dtype, np.dtype) and tensor.dtype in FLOAT_TYPES


def with_prefix(prefix: str, tensors: Iterable[StoredTensor]) -> list[StoredTensor]:
    return [replace(tensor, name=prefix + tensor.name) for tensor in tensors]


def array_tensor(name: str, array: np.ndarray | jax.Array, origin: str) -> StoredTensor:
    if isinstance(array, np.ndarray):
        read = array.__getitem__ if array.ndim else lambda _: array
        return StoredTensor(name, array.shape, array.dtype, read, origin)
    on_device = is_on_device(array.sharding)
    return StoredTensor(name, array.shape, array.dtype, lambda _: array, origin, False, on_device)


def is_on_device(sharding: jax.sharding.Sharding) -> bool:
    device: Any = next(iter(sharding.device_set))
    is_default = device.platform == jax.default_backend()
    return is_default and sharding.memory_kind == device.default_memory().kind


def stack_experts(name: str, tensors: Mapping[str, StoredTensor], naming: Naming) -> StoredTensor:
    """The parameter `name`, from `tensors` that hold each of its experts apart."""
    shape, pieces = naming.shapes[name].shape, naming.pieces_of[name]
    first = tensors[pieces[0]]

    def read(experts: slice) -> np.ndarray:
        wanted = range(shape[0])[experts]
        stacked: Any = np.empty((len(wanted), *shape[1:]), first.dtype)
        parts: Any = naming.pieces[pieces[0]].arrangement(stacked)  # a view
        for piece_name in pieces:
            if (piece := naming.pieces[piece_name]).expert in wanted:
                parts[piece.expert - wanted.start, piece.part] = tensors[piece_name].read(ALL_ROWS)
        return stacked

    return StoredTensor(name, shape, first.dtype, read, first.origin)


def some_of(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - 3} more" if len(ordered) > 3 else ""
    return ", ".join(map(repr, ordered[:3])) + more


def equal_on_host(first: StoredTensor, second: StoredTensor) -> bool:
    in_parts = first.reads_in_parts and second.reads_in_parts
    spans = row_spans(first.shape, first.dtype) if in_parts else [ALL_ROWS]
    pairs = ((np.asarray(first.read(rows)), np.asarray(second.read(rows))) for rows in spans)
    return all(np.array_equal(*pair, equal_nan=True) for pair in pairs)


def row_spans(shape: tuple[int, ...], dtype: np.dtype) -> list[slice]:
    """Blocks of rows. The last overlaps the one before, so all have one shape and one program."""
    if math.prod(shape) * dtype.itemsize <= _BLOCK_BYTES:
        return [ALL_ROWS]
    step = rows_in_block(shape, dtype)
    starts = [min(start, shape[0] - step) for start in range(0, shape[0], step)]
    return [slice(start, start + step) for start in starts]


def rows_in_block(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return math.ceil(shape[0] / math.ceil(math.prod(shape) * dtype.itemsize / _BLOCK_BYTES))
