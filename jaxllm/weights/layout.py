"""How logical tensors are laid out on the device, and the one path that puts them there."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Sharding

from jaxllm._reporting import progress_bar
from jaxllm.layers.linear import ParallelProjections
from jaxllm.layers.rearranged import Arrangement, Rearranged
from jaxllm.models.decoder import CausalLM


class TensorSource(Protocol):
    """Gives logical tensors: whole, unfused, and named as `named_shapes` names them."""

    def read(self, name: str) -> np.ndarray | jax.Array: ...

    def check_unchanged(self) -> None:
        """Raises `WeightsMissingError` unless `read` still gives what it gave at first."""


def named_shapes(model: CausalLM) -> dict[str, jax.ShapeDtypeStruct]:
    """An abstract model's parameters, in the order of its flattened state."""
    return {_name(path): param.get_value() for path, param in nnx.to_flat_state(nnx.state(model))}


def total_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class WeightLayout:
    """A model as a flat list of arrays, each made of logical tensors, stacked or rearranged."""

    def __init__(self, model: CausalLM, for_engine: bool) -> None:
        model = nnx.clone(model)
        parts_of = _fuse_projections(model) if for_engine else {}
        arrangements = _rearrange(model) if for_engine else {}
        shapes = named_shapes(model)
        self.shapes = list(shapes.values())
        self._parts = [(parts_of.get(name, [name]), arrangements.get(name)) for name in shapes]
        self._graph, state = nnx.split(model)
        self._tree = jax.tree.structure(state)

    def bind(self, weights: list[jax.Array]) -> CausalLM:
        """Steps take the flat list and call this while tracing, which keeps dispatch cheap."""
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, weights))

    def load(
        self, source: TensorSource, sharding: Sharding | None, show_progress: bool
    ) -> list[jax.Array]:
        weights: list[jax.Array] = []
        size = total_bytes(self.shapes)
        try:
            with progress_bar("Loading weights", size, "B", show=show_progress) as bar:
                for shape, (names, arrangement) in zip(self.shapes, self._parts, strict=True):
                    parts = [jax.device_put(source.read(name), sharding) for name in names]
                    # Waiting bounds the memory in transit to one parameter.
                    weights.append(_assemble(parts, shape.dtype, arrangement).block_until_ready())
                    bar.update(total_bytes(shape))
        except BaseException:
            for weight in weights:  # or the traceback would keep them on the device
                weight.delete()
            raise
        return weights


def _fuse_projections(model: CausalLM) -> dict[str, list[str]]:
    parts_of = {}
    for path, layer in list(nnx.iter_modules(model)):
        if isinstance(layer, ParallelProjections):
            layer.fuse()
            for kind in ("weight", "bias"):
                parts = [_name((*path, projection, kind)) for projection in layer.projections]
                parts_of[_name((*path, "fused", kind))] = parts
    return parts_of


def _rearrange(model: CausalLM) -> dict[str, Arrangement]:
    by_name: dict[str, Arrangement] = {}
    for path, layer in list(nnx.iter_modules(model)):
        if isinstance(layer, Rearranged):
            by_name |= {_name((*path, name)): own for name, own in layer.arrangements().items()}
            layer.rearrange()
    return by_name


@partial(jax.jit, static_argnames=("dtype", "arrangement"))
def _assemble(
    parts: list[jax.Array], dtype: np.dtype, arrangement: Arrangement | None
) -> jax.Array:
    rows = jnp.concatenate([part.astype(dtype) for part in parts])
    # The copy keeps a lone part from being returned as it came: we delete what we load.
    return jnp.copy(arrangement(rows) if arrangement else rows)


def _name(path: Iterable[object]) -> str:
    return ".".join(map(str, path))
