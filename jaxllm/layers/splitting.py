"""How layers divide their parameters among devices, and put their results together again.

A layer's `shard` turns the engine's private copy of it into one device's part. Every device then
runs that smaller layer under `shard_map`, and gets its *share* of the result: `add_up` sums them.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxllm.layers.batch import AnyBatch
from jaxllm.layers.deferred import Output, Product, value_of
from jaxllm.runtime.devices import AXIS
from pallas_kernels.rounding import fence, rounded

Indices = np.ndarray  # [shard, entry]: what each device takes of one axis

# Under this name, a matrix's own split is kept beside those of its tensors, for adapters.
MATRIX = "matrix"
EXPERTS, ROWS, COLUMNS = range(3)  # its axes, however it is stored


class CannotSplitError(Exception):
    """Its message says what does not divide."""


@dataclass(frozen=True, eq=False)
class Split:
    """Of a tensor as checkpoints have it. Every entry goes to at least one device."""

    axis: int
    indices: Indices
    of_piece: "Split | None" = None  # of one expert's matrix, where every device has all experts

    def shard_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: self.axis], self.indices.shape[1], *shape[self.axis + 1 :])


class Splitter:
    """Hands out indices, and records how each parameter was split."""

    def __init__(self, num_shards: int) -> None:
        self.num_shards = num_shards
        self.splits: dict[tuple[int, str], Split] = {}  # by the layer's id and the name
        self.common_divisor = 0  # of every count that had to divide

    def evenly(self, count: int, what: str) -> Indices:
        self.common_divisor = math.gcd(self.common_divisor, count)
        if count % self.num_shards:
            raise CannotSplitError(f"{self.num_shards} does not divide the {count} {what}")
        return even_indices(count, self.num_shards)

    def evenly_or_repeated(self, count: int, what: str) -> Indices:
        """With fewer than there are devices, neighbouring devices take the same one."""
        if count % self.num_shards == 0:
            return even_indices(count, self.num_shards)
        if self.num_shards % count:
            raise CannotSplitError(
                f"{self.num_shards} is neither a divisor nor a multiple of the {count} {what}"
            )
        return np.arange(count).repeat(self.num_shards // count)[:, None]

    def keep(self, layer: nnx.Module, name: str, split: Split | None) -> None:
        """Shrinks a parameter, if the layer has it."""
        if split and (parameter := getattr(layer, name)) is not None:
            whole = parameter.get_value()
            own = jax.ShapeDtypeStruct(split.shard_shape(whole.shape), whole.dtype)
            setattr(layer, name, nnx.Param(own))
            self.splits[id(layer), name] = split

    def note(self, layer: nnx.Module, axis: int, indices: Indices, prefix: str = "") -> None:
        """How the layer's matrix is split. Where it has several, `prefix` tells them apart."""
        self.splits[id(layer), prefix + MATRIX] = Split(axis, indices)


def even_indices(count: int, num_shards: int) -> Indices:
    return np.arange(count).reshape(num_shards, -1)


def widen(units: Indices, size: int) -> Indices:
    """From heads, say, to their channels."""
    return (units[:, :, None] * size + np.arange(size)).reshape(len(units), -1)


def in_turn(*parts: Indices) -> Indices:
    """For an axis that holds one part after the other."""
    starts = np.cumsum([0, *(part.max() + 1 for part in parts)])
    return np.concatenate([part + start for part, start in zip(parts, starts, strict=False)], 1)


def add_up(batch: AnyBatch, dtype: DTypeLike, *shares: Output) -> list[jax.Array]:
    """Sums each over the devices, in one all-reduce of `dtype`."""
    values = list(map(value_of, shares))
    if batch.num_shards == 1:
        return values
    if batch.backend.invariant:
        return list(_add_in_order(jnp.stack([rounded(x, dtype) for x in values]), batch.num_shards))
    return list(lax.psum(jnp.stack([value.astype(dtype) for value in values]), AXIS))


def _add_in_order(share: jax.Array, count: int) -> jax.Array:
    """An all-reduce starts each part of its array at another device, and the parts follow its size.

    Here each device adds up one part, from the first device to the last.
    """
    if count == 2:  # which have only one order
        return rounded(lax.psum(share, AXIS))
    parts = jnp.pad(share.ravel(), (0, -share.size % count)).reshape(count, -1)
    first, *others = lax.all_to_all(parts, AXIS, 0, 0, tiled=True).astype(jnp.float32)
    total = gather_columns(rounded(sum(others, first), share.dtype))
    return total[: share.size].reshape(share.shape)


def add_onto(x: jax.Array, share: Output, batch: AnyBatch) -> jax.Array:
    """The residual stream, after a block."""
    if isinstance(share, Product) and batch.num_shards == 1:
        return share.onto(x)
    [total] = add_up(batch, x.dtype, share)
    return fence(x + fence(total, batch.backend), batch.backend, x.dtype)


def counted_once(x: jax.Array) -> jax.Array:
    """As a share, what every device has whole."""
    return jnp.where(lax.axis_index(AXIS) == 0, x, 0)


def own_ids(ids: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Renumbers ids for a device that has `count` in a row, and says which of them it has."""
    ids = ids - lax.axis_index(AXIS) * count
    return ids, (ids >= 0) & (ids < count)


def gather_columns(x: jax.Array) -> jax.Array:
    return lax.all_gather(x, AXIS, axis=x.ndim - 1, tiled=True)
