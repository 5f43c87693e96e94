"""Divides a trainer's rows among the devices of its mesh, and puts them together again."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec


@dataclass(frozen=True)
class Rows:
    """All leading axes as one, padded so that every device has as many rows."""

    shape: tuple[int, ...]  # of the caller's leading axes
    mesh: Mesh | AbstractMesh | None  # None on one device, and inside the caller's own `shard_map`
    spec: tuple[Any, ...]  # of the caller's tokens, on explicit axes. Results get the same.

    @staticmethod
    def of(token_ids: jax.Array, weights: list[Any]) -> "Rows":
        meshes = [jax.sharding.get_abstract_mesh()]
        meshes += [_mesh_of(x) for x in (token_ids, *weights)]
        mesh = next((x for x in meshes if not x.empty), None)
        if mesh is not None and (mesh.manual_axes or (mesh.size == 1 and not mesh.explicit_axes)):
            mesh = None
        return Rows(token_ids.shape[:-1], mesh, tuple(jax.typeof(token_ids).sharding.spec)[:-1])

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


def _mesh_of(x: Any) -> Mesh | AbstractMesh:
    """With its devices if it is known to have them, so that `jax.set_mesh` is not needed."""
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    sharding = x.sharding if is_concrete else None
    return (sharding if isinstance(sharding, NamedSharding) else jax.typeof(x).sharding).mesh
