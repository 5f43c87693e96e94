"""How logical tensors are laid out in a model's arrays.

A logical tensor is whole and unfused, and has the name and shape that `named_shapes` gives it.
"""

from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxllm.layers.experts import Experts
from jaxllm.layers.linear import Matrix
from jaxllm.layers.packing import Field
from jaxllm.layers.projections import ParallelProjections
from jaxllm.layers.quantized import PackedArrays
from jaxllm.layers.rearranged import Arrangement, Rearranged
from jaxllm.models.decoder import CausalLM
from pallas_kernels.backend import Backend


class Place(NamedTuple):
    array_index: int
    first_row: int
    arrangement: Arrangement | None = None
    field: Field | None = None  # if it is packed
    order_name: str | None = None  # the tensor that says how its columns are shuffled


def named_shapes(model: CausalLM) -> dict[str, jax.ShapeDtypeStruct]:
    """An abstract model's parameters, in the order of its flattened state."""
    return {_name(path): param.get_value() for path, param in nnx.to_flat_state(nnx.state(model))}


def total_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class WeightLayout:
    """A model as a flat list of arrays, each made of logical tensors, stacked or rearranged."""

    def __init__(self, model: CausalLM, backend: Backend | None) -> None:
        """With a backend it is the engine's layout. Without, each tensor is an array."""
        self.logical, model = named_shapes(model), nnx.clone(model)
        parts_of = _fuse_projections(model) if backend else {}
        packed = _pack(model, backend) if backend else {}
        arrangements = _rearrange(model) if backend else {}
        shapes = named_shapes(model)
        self.shapes = list(shapes.values())
        self.places: dict[str, Place] = {}
        for index, name in enumerate(shapes):
            first_row = 0
            for part, field, order_name in packed.get(name, ()):
                self.places[part] = Place(index, first_row, None, field, order_name)
                first_row += field.num_rows
            for part in () if name in packed else parts_of.get(name, [name]):
                self.places[part] = Place(index, first_row, arrangements.get(name))
                first_row += sum(self.logical[part].shape[:1])
        self._graph, state = nnx.split(model)
        self._tree = jax.tree.structure(state)

    def bind(self, weights: list[jax.Array]) -> CausalLM:
        """Steps take the flat list and call this while tracing, which keeps dispatch cheap."""
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, weights))


def _fuse_projections(model: CausalLM) -> dict[str, list[str]]:
    parts_of = {}
    for path, layer in list(nnx.iter_modules(model)):
        if isinstance(layer, ParallelProjections):
            layer.fuse()
            for (index, names), kind in product(enumerate(layer.fused_names), ("weight", "bias")):
                parts = [_name((*path, projection, kind)) for projection in names]
                parts_of[_name((*path, f"fused_{index}", kind))] = parts
    return parts_of


def _pack(model: CausalLM, backend: Backend) -> dict[str, list[tuple[str, Field, str | None]]]:
    for _, layer in list(nnx.iter_modules(model)):
        if isinstance(layer, Matrix):
            layer.backend = backend
        if isinstance(layer, Experts) or (isinstance(layer, Matrix) and layer.format):
            layer.pack()
    parts_of: dict[str, list[tuple[str, Field, str | None]]] = {}
    for path, arrays in nnx.iter_modules(model):
        for projection, format_ in arrays.parts if isinstance(arrays, PackedArrays) else ():
            owner = (*path[:-2], projection) if projection else path[:-1]
            order_name = format_.order_field and _name((*owner, format_.order_field.name))
            for field in format_.fields:
                part = _name((*owner, field.name)), field, order_name or None
                parts_of.setdefault(_name((*path, field.role)), []).append(part)
    return parts_of


def _rearrange(model: CausalLM) -> dict[str, Arrangement]:
    by_name: dict[str, Arrangement] = {}
    for path, layer in list(nnx.iter_modules(model)):
        if isinstance(layer, Rearranged):
            by_name |= {_name((*path, name)): own for name, own in layer.arrangements().items()}
            layer.rearrange()
    return by_name


def _name(path: Iterable[object]) -> str:
    return ".".join(map(str, path))
