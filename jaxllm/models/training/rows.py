"""Divides a trainer's rows among the devices of its mesh, and puts them together again."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec


@dataclass(frozen=True)
class Rows:
    """All leading axes as one, padded so that every device has as many rows."""

    shape: tuple[int, ...]  # of the caller's leading axes
    mesh: Mesh | AbstractMesh | None  # None on one device, and inside the caller's own `shard_map`
    spec: tuple[Any, ...]  # of the caller's tokens, on explicit axes. Results get the same.
    has_sharded_weights: bool  # as `weight_sharding` says

    @staticmethod
    def of(token_ids: jax.Array, model: Any) -> "Rows":
        meshes: list[Any] = [jax.sharding.get_abstract_mesh()]
        meshes += [_mesh_of(x) for x in (token_ids, *jax.tree.leaves(model))]
        mesh = next((x for x in meshes if not x.empty), None)
        if mesh is not None and (mesh.manual_axes or (mesh.size == 1 and not mesh.explicit_axes)):
            mesh = None
        spec = tuple(jax.typeof(token_ids).sharding.spec)[: token_ids.ndim - 1]
        return Rows(token_ids.shape[:-1], mesh, spec, model.is_sharded)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def num_spare(self) -> int:
        return -self.count % self.mesh.size if self.mesh else 0

    def flatten(self, x: jax.Array) -> jax.Array:
        """For small arrays, which every device then has whole."""
        x = self._resharded(x).reshape(self.count, *x.shape[len(self.shape) :])
        return jnp.pad(x, [(0, self.num_spare)] + [(0, 0)] * (x.ndim - 1))

    def restore(self, x: jax.Array) -> jax.Array:
        if self.num_spare or len(self.shape) != 1:
            x = self._resharded(x)[: self.count].reshape(*self.shape, *x.shape[1:])
        return self._resharded(x, *self.spec)

    def on_each_device(self, function: Any, weights: Any, by_row: Any) -> Any:
        """Each device gathers the weights, and takes its own rows.

        `function(weights, by_row)` gives results by row, and others that all devices share.
        """
        if self.mesh is None:
            return function(weights, by_row)
        if self.has_sharded_weights and not self.mesh.explicit_axes:
            weights = nnx.map_state(partial(_keep_sharded, self.mesh), weights)
        specs = PartitionSpec(self.mesh.axis_names), PartitionSpec()
        spread = jax.shard_map(
            function, mesh=self.mesh, in_specs=specs[::-1], out_specs=specs, check_vma=False
        )
        return spread(self._resharded(weights), self._resharded(by_row, self.mesh.explicit_axes))

    def _resharded(self, tree: Any, *spec: Any) -> Any:
        """The compiler sees to automatic axes."""
        if self.mesh is None or not self.mesh.explicit_axes:
            return tree
        return jax.sharding.reshard(tree, NamedSharding(self.mesh, PartitionSpec(*spec)))


def weight_sharding(shape: tuple[int, ...], mesh: Mesh | AbstractMesh) -> NamedSharding:
    """A matrix is cut along its first axis that divides. Every device has all of a vector."""
    even = [axis for axis, size in enumerate(shape) if size % mesh.size == 0]
    spec: list[Any] = [*[None] * even[0], mesh.axis_names] if even and len(shape) > 1 else []
    return NamedSharding(mesh, PartitionSpec(*spec))


def _keep_sharded(mesh: Mesh | AbstractMesh, _path: Any, weight: Any) -> Any:
    """On automatic axes, every device would otherwise end with all of its gradient."""
    if type(weight) is not nnx.Param:  # an adapter's is small
        return weight
    return jax.lax.with_sharding_constraint(weight, weight_sharding(weight.shape, mesh))


def _mesh_of(x: Any) -> Mesh | AbstractMesh:
    """With its devices if it is known to have them, so that `jax.set_mesh` is not needed."""
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    sharding = x.sharding if is_concrete else None
    return (sharding if isinstance(sharding, NamedSharding) else jax.typeof(x).sharding).mesh
