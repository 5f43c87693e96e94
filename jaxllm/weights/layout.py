"""How logical tensors are laid out in a model's arrays.

A logical tensor is whole and unfused, and has the name and shape that `named_shapes` gives it.
"""

import copy
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxllm.layers.experts import Experts
from jaxllm.layers.linear import Matrix
from jaxllm.layers.projections import ParallelProjections
from jaxllm.layers.quantized.formats import QuantTensor
from jaxllm.layers.quantized.packed import PackedArrays
from jaxllm.layers.rearranged import Arrangement, Rearranged
from jaxllm.models.inspect import name_of, named_shapes
from jaxllm.runtime.devices import Input
from pallas_kernels.backend import Backend


class Place(NamedTuple):
    array_index: int
    first_row: int
    arrangement: Arrangement | None = None
    field: QuantTensor | None = None  # if it is packed
    order_name: str | None = None  # the tensor that says how its columns are shuffled


class WeightLayout:
    """A model as a flat list of arrays, each made of logical tensors, stacked or rearranged."""

    def __init__(self, model: nnx.Module, backend: Backend | None, first_index: int = 0) -> None:
        """With a backend it is the engine's layout. Without, each tensor is an array.

        Arrays of other layouts may share the list: `first_index` before its own, and any after.
        """
        self._first_index, self.is_invariant = first_index, bool(backend and backend.invariant)
        self.logical, model = named_shapes(model), nnx.clone(model)
        parts_of = _fuse_projections(model) if backend else {}
        packed = _pack(model, backend) if backend else {}
        arrangements = _rearrange(model) if backend else {}
        shapes = named_shapes(model)
        self.names, self.shapes = list(shapes), list(shapes.values())
        self.places: dict[str, Place] = {}
        for index, name in enumerate(shapes, first_index):
            first_row = 0
            for part, field, order_name in packed.get(name, ()):
                self.places[part] = Place(index, first_row, None, field, order_name)
                first_row += field.num_rows
            for part in () if name in packed else parts_of.get(name, [name]):
                self.places[part] = Place(index, first_row, arrangements.get(name))
                first_row += sum(self.logical[part].shape[:1])
        self._graph, state = nnx.split(model)
        self._tree = jax.tree.structure(state)

    def followed_by(self, other: "WeightLayout", rename: Callable[[str], str]) -> "WeightLayout":
        """For loading both, but not for `bind`. `rename` names the logical tensors of `other`."""
        both = copy.copy(self)
        both.names, both.shapes = self.names + other.names, self.shapes + other.shapes
        both.logical = self.logical | {rename(k): x for k, x in other.logical.items()}
        both.places = self.places | {rename(k): x for k, x in other.places.items()}
        return both

    def as_input(self) -> Input:
        """With it, a program is given the whole list and takes only this layout's arrays."""
        is_taken = (False,) * self._first_index + (True,) * len(self.shapes)
        return Input(self.shapes, is_sharded=True, is_taken=is_taken)

    def bind(self, weights: list[jax.Array]) -> Any:
        """Steps take the flat list and call this while tracing, which keeps dispatch cheap.

        An entry may be None if the step does not use it.
        """
        own = weights[self._first_index :][: len(self.shapes)]
        leaves = [shape if x is None else x for x, shape in zip(own, self.shapes, strict=True)]
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, leaves))


def _fuse_projections(model: nnx.Module) -> dict[str, list[str]]:
    parts_of = {}
    for path, layer in list(nnx.iter_modules(model)):
        if isinstance(layer, ParallelProjections):
            layer.fuse()
            for (index, names), kind in product(enumerate(layer.fused_names), ("weight", "bias")):
                parts = [name_of((*path, projection, kind)) for projection in names]
                parts_of[name_of((*path, f"fused_{index}", kind))] = parts
    return parts_of


def _pack(
    model: nnx.Module, backend: Backend
) -> dict[str, list[tuple[str, QuantTensor, str | None]]]:
    for _, layer in list(nnx.iter_modules(model)):
        if hasattr(layer, "backend"):
            layer.backend = backend
        if isinstance(layer, Experts) or (isinstance(layer, Matrix) and layer.format):
            layer.pack()
    parts_of: dict[str, list[tuple[str, QuantTensor, str | None]]] = {}
    for path, arrays in nnx.iter_modules(model):
        for projection, format_ in arrays.parts if isinstance(arrays, PackedArrays) else ():
            owner = (*path[:-2], projection) if projection else path[:-1]
            order_name = format_.order_field and name_of((*owner, format_.order_field.name))
            for field in format_.fields:
                part = name_of((*owner, field.name)), field, order_name or None
                parts_of.setdefault(name_of((*path, field.role)), []).append(part)
    return parts_of


def _rearrange(model: nnx.Module) -> dict[str, Arrangement]:
    by_name: dict[str, Arrangement] = {}
    for path, layer in list(nnx.iter_modules(model)):
        if isinstance(layer, Rearranged):
            by_name |= {name_of((*path, name)): own for name, own in layer.arrangements().items()}
            layer.rearrange()
    return by_name
