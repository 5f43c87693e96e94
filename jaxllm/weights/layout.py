"""How logical tensors are laid out on the device, and the one path that puts them there."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Sharding

from jaxllm._reporting import progress_bar
from jaxllm.layers.linear import ParallelProjections
from jaxllm.models.decoder import CausalLM
from jaxllm.weights.sources import TensorSource


def named_shapes(model: CausalLM) -> dict[str, jax.ShapeDtypeStruct]:
    """An abstract model's parameters, in the order of its flattened state."""
    return {_name(path): param.get_value() for path, param in nnx.to_flat_state(nnx.state(model))}


def total_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class WeightLayout:
    """A model as a flat list of arrays, each made by stacking the rows of logical tensors."""

    def __init__(self, model: CausalLM, fuse: bool) -> None:
        model = nnx.clone(model)
        parts_of = _fuse_projections(model) if fuse else {}
        shapes = named_shapes(model)
        self.shapes = list(shapes.values())
        self._parts = [parts_of.get(name, [name]) for name in shapes]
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
                for shape, names in zip(self.shapes, self._parts, strict=True):
                    parts = [jax.device_put(source.read(name), sharding) for name in names]
                    # Waiting bounds the memory in transit to one parameter.
                    weights.append(_stack_rows(parts, shape.dtype).block_until_ready())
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


@partial(jax.jit, static_argnames="dtype")
def _stack_rows(parts: list[jax.Array], dtype: np.dtype) -> jax.Array:
    # The copy keeps a lone part from being returned as it came: we delete what we load.
    return jnp.copy(jnp.concatenate([part.astype(dtype) for part in parts]))


def _name(path: Iterable[object]) -> str:
    return ".".join(map(str, path))
