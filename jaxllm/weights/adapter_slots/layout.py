"""Which matmuls of the engine's model have slots, and the few arrays that hold them all."""

import difflib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.embedding import LOOK_UP, Embedding
from jaxllm.layers.experts import Experts
from jaxllm.layers.linear import PRODUCT, Matrix
from jaxllm.layers.projections import ParallelProjections
from jaxllm.layers.splitting import COLUMNS, MATRIX, ROWS, Split
from jaxllm.models.decoder import CausalLM
from jaxllm.models.inspect import name_of
from jaxllm.runtime.devices import total_bytes
from jaxllm.weights.adapter_slots.limits import SlotLimits, names_of
from jaxllm.weights.layout import WeightLayout
from pallas_kernels.backend import MOSAIC_CHANNEL_MULTIPLE
from pallas_kernels.low_rank import RANK_MULTIPLE, Adapters

_BLOCK_VALUES = 2**25  # of an adapter, that are written at once

_Spec = jax.ShapeDtypeStruct


class Part(NamedTuple):
    """A matrix that an adapter can name, as `[expert, out, in]`. An embedding is transposed."""

    shape: tuple[int, ...]  # of one device's part
    split: Split | None

    @property
    def whole_shape(self) -> tuple[int, ...]:
        if not (split := self.split):
            return self.shape
        size = int(split.indices.max()) + 1
        return (*self.shape[: split.axis], size, *self.shape[split.axis + 1 :])


class Site(NamedTuple):
    """One matmul of the engine's model."""

    layer_name: str
    targets: tuple[str, ...]  # the path of each part
    weight_indices: tuple[int, ...]  # the layer's arrays, in the layout of the weights


@dataclass(frozen=True, eq=False)
class Form:
    """What sites must have in common to share arrays."""

    use: str  # the key in the layer's `adapters`
    parts: tuple[Part, ...]
    rank: int
    dtype: np.dtype
    is_interleaved: bool  # in an adapter, the rows of gate and up alternate
    is_invariant: bool  # as in `Backend`
    graph: Any  # of the layer, and the structure of its arrays
    tree: Any

    @property
    def key(self) -> Hashable:
        parts = [(shape, x and (x.axis, x.indices.tobytes())) for shape, x in self.parts]
        return self.use, self.rank, self.graph, *parts

    @property
    def values_per_site(self) -> int:
        """In an adapter with the highest rank, and with DoRA."""
        shapes = (part.whole_shape for part in self.parts)
        return sum(e * (self.rank * (rows + columns) + rows) for e, rows, columns in shapes)


class Stack(NamedTuple):
    """As in `Adapters`."""

    a: Any
    b: Any
    factors: Any


class Group(NamedTuple):
    form: Form
    sites: list[Site]

    @property
    def block_size(self) -> int:
        """The sites that are written at once, which bounds the memory on the way."""
        most = max(1, _BLOCK_VALUES // self.form.values_per_site)
        return -(-len(self.sites) // -(-len(self.sites) // most))

    @property
    def block_starts(self) -> list[int]:
        """The last block may overlap the one before."""
        count, size = len(self.sites), self.block_size
        return [min(start, count - size) for start in range(0, count, size)]

    def stack_shapes(self, num_slots: int) -> Stack:
        form, (num_experts, _, in_size) = self.form, self.form.parts[0].shape
        first, width = (len(self.sites), num_experts), num_slots * form.rank
        if num_experts > 1 and width > MOSAIC_CHANNEL_MULTIPLE:  # for the grouped matmul's kernels
            width += -width % MOSAIC_CHANNEL_MULTIPLE
        out_size = sum(part.shape[ROWS] for part in form.parts)
        return Stack(
            _Spec((*first, len(form.parts), width, in_size), form.dtype),
            _Spec((*first, out_size, width), form.dtype),
            _Spec((*first, 1 + num_slots, out_size), np.float32),
        )


class AdapterLayout:
    """Alike matmuls share a `Stack`, since each array of a launch costs the host some time.

    All sizes are for one device. A proposer's layers get no slots.
    """

    def __init__(
        self, weights: WeightLayout, splits: Mapping[str, Split], limits: SlotLimits
    ) -> None:
        self.weights, self.limits = weights, limits
        model, groups = weights.bind(list[Any](weights.shapes)), dict[Hashable, Group]()
        layers, known = _layers_of(model), set[str]()
        indices = {name: index for index, name in enumerate(weights.names)}
        for name, use, shapes in _matmuls(model, layers):
            known.update(*map(names_of, shapes))
            if all(map(limits.obstacle, shapes)):
                continue
            layer, rank = layers[name], limits.rank_of(next(iter(shapes)))
            owners = [name] if isinstance(layer, Embedding) else shapes  # of a tied head too
            parts = map(Part, shapes.values(), (splits.get(f"{x}.{MATRIX}") for x in owners))
            form = _form_of(layer, use, tuple(parts), rank, model.dtype, weights.is_invariant)
            paths = (path for path, _ in nnx.to_flat_state(nnx.state(layer)))
            own = tuple(indices[name_of((name, *path))] for path in paths)
            key = form.key, *(weights.shapes[index] for index in own)
            groups.setdefault(key, Group(form, [])).sites.append(Site(name, tuple(shapes), own))
        _require_known(limits, known, bool(groups))
        self.groups = list(groups.values())
        self.shapes = [group.stack_shapes(limits.num_slots) for group in self.groups]

    @property
    def num_bytes(self) -> int:
        return total_bytes(self.shapes)

    @property
    def words_shape(self) -> _Spec:
        """Room for the bytes of an adapter's device arrays, in float32. It holds any one block."""
        blocks = [
            x.block_size * x.form.values_per_site for x in self.groups for _ in x.block_starts
        ]
        return _Spec((2 * max(*blocks, min(sum(blocks), 2 * _BLOCK_VALUES)),), np.uint16)

    @property
    def working_bytes(self) -> int:
        """What packing or writing an adapter may take for a moment, beside the packed adapter."""
        return 2 * total_bytes(self.words_shape)

    def bind(self, weights: list[jax.Array], stacks: list[Stack], ids: jax.Array) -> CausalLM:
        """As `WeightLayout.bind`, for a model whose every call has one row for each of `ids`."""
        model = self.weights.bind(weights)
        layers = _layers_of(model)
        for (form, sites), stack in zip(self.groups, stacks, strict=True):
            sizes = tuple(part.shape[ROWS] for part in form.parts)
            for index, site in enumerate(sites):
                own = Adapters(*stack, jnp.array([index], jnp.int32), ids, sizes, form.rank)
                layer = layers[site.layer_name]
                layer.adapters = nnx.data({**layer.adapters, form.use: own})
        return model


def part_sizes(name: str, layers: Mapping[str, Any]) -> dict[str, int]:
    """The outputs of a `Matrix` of the engine's, by the paths of those that it was made from."""
    parent, _, last = name.rpartition(".")
    if isinstance(owner := layers[parent], ParallelProjections) and "fused_" in last:
        names = owner.fused_names[int(last.removeprefix("fused_"))]
        return {f"{parent}.{x}": dict(owner.projections)[x] for x in names}
    return {name: layers[name].out_size}


def _layers_of(model: CausalLM) -> dict[str, Any]:
    return {name_of(path): layer for path, layer in nnx.iter_modules(model)}


def _matmuls(
    model: CausalLM, layers: dict[str, Any]
) -> Iterator[tuple[str, str, dict[str, tuple[int, int, int]]]]:
    """Each one's layer, its use of that layer, and the shapes of its parts by their paths."""
    for name, layer in layers.items():
        if not name.startswith(("model.", "lm_head")):
            continue
        if isinstance(layer, Experts):
            for use, parts, out_size, in_size in layer.projections():
                shape = layer.config.num_experts, len(parts) * out_size, in_size
                yield name, use, {f"{name}.{use}": shape}
        elif isinstance(layer, Matrix):
            rows = part_sizes(name, layers)
            shapes = {path: (1, size, layer.in_size) for path, size in rows.items()}
            yield name, LOOK_UP if isinstance(layer, Embedding) else PRODUCT, shapes
            if model.lm_head is None and name == f"model.{model.model.embedding_name}":
                yield name, PRODUCT, {"lm_head": shapes[name]}


def _form_of(
    layer: Any, use: str, parts: tuple[Part, ...], rank: int, dtype: np.dtype, is_invariant: bool
) -> Form:
    graph, state = nnx.split(layer)
    rank += 0 if isinstance(layer, Experts) else -rank % RANK_MULTIPLE
    parts = tuple(map(_transposed, parts)) if use == LOOK_UP else parts
    is_interleaved = use == "gate_up_proj" and layer.config.interleaved
    tree = jax.tree.structure(state)
    return Form(use, parts, rank, dtype, is_interleaved, is_invariant, graph, tree)


def _transposed(part: Part) -> Part:
    (num_experts, out_size, in_size), split = part
    return Part((num_experts, in_size, out_size), split and Split(COLUMNS, split.indices))


def _require_known(limits: SlotLimits, known: set[str], has_slots: bool) -> None:
    for name in sorted(set(limits.target_modules or ()) - known):
        close = difflib.get_close_matches(name, known, n=1)
        raise InvalidArgumentError(
            f"lora_target_modules names {name!r:.80}, which this model lacks"
            f"{f' (did you mean {close[0]!r}?)' if close else ''}; it has "
            f"{', '.join(sorted(known))}"
        )
    if not has_slots:
        raise InvalidArgumentError(
            "lora_target_modules names only the embedding or the head, which need "
            "enable_lora_embedding_modules"
        )
