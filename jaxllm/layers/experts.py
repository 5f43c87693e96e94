"""A set of small MLPs, of which each token uses a few."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.layers import splitting
from jaxllm.layers.activations import swiglu
from jaxllm.layers.batch import AnyBatch, Batch
from jaxllm.layers.linear import declare
from jaxllm.layers.quantized.formats import Format, QuantTensor
from jaxllm.layers.quantized.packed import PackedArrays, declare_fields, delete_fields, pack_fields
from jaxllm.layers.quantized.splitting import (
    Cut,
    by_columns,
    by_experts,
    by_rows,
    divides_by_columns,
    split_format,
)
from jaxllm.layers.rearranged import Arrangement, Rearranged
from jaxllm.layers.routing import Route
from jaxllm.layers.sequences import Sequences
from jaxllm.layers.splitting import COLUMNS, EXPERTS, ROWS, CannotSplitError, Split, Splitter
from pallas_kernels import grouped_matmul as kernel
from pallas_kernels.dense_matmul import Activation
from pallas_kernels.experts import Stage, run_experts
from pallas_kernels.low_rank import Adapters
from pallas_kernels.packed_matmul import Packed
from pallas_kernels.packed_matmul.packed import padded_width
from pallas_kernels.rounding import fence
from pallas_kernels.trained_experts import run_trained_experts

EXPERTS_TAP = "experts"  # those that each token was routed to

_Matrices = jax.Array | Packed


@dataclass(frozen=True)
class ExpertsConfig:
    hidden_size: int
    width: int
    num_experts: int
    num_choices: int
    activation: Activation = swiglu
    gated: bool = True
    bias: bool = False
    weighs_input: bool = False  # the route's weight scales an expert's input, not its output
    # How the checkpoint stores them:
    input_first: bool = False  # [expert, in, out]
    interleaved: bool = False  # gate and up alternate


class Projection(NamedTuple):
    """A stacked parameter. In each expert, its parts have the same input and sizes."""

    name: str
    parts: tuple[str, ...]
    out_size: int  # of one part
    in_size: int


class Piece(NamedTuple):
    """Where a tensor of one expert's matrix lies in a stacked parameter."""

    parameter: str
    arrangement: Arrangement  # takes the parameter to `[expert, part, ...]`
    expert: int
    part: int
    shape: tuple[int, ...]


class Experts(Rearranged):
    adapters: Mapping[str, Adapters] = {}  # by projection; only while an engine's step is traced

    def __init__(self, config: ExpertsConfig, dtype: DTypeLike) -> None:
        self.config = config  # of a device's part, once it is split
        self.whole = config
        self.formats: tuple[tuple[str, Format], ...] = ()  # of the projections that are quantized
        for name, parts, out_size, in_size in self.projections():
            matrix = len(parts) * out_size, in_size
            shape = matrix[::-1] if config.input_first else matrix
            setattr(self, name, declare((config.num_experts, *shape), dtype))
            if config.bias:
                setattr(self, f"{name}_bias", declare((config.num_experts, matrix[0]), dtype))

    def shard(self, splitter: Splitter) -> None:
        """By width if the kernels suit that, since every device then has the same work."""
        config, count = self.config, splitter.num_shards
        width, down = config.width // count, dict(self.formats).get("down_proj")
        divides = config.width % count == 0
        divides &= down is None or divides_by_columns(down, count)
        suits_kernels = not kernel.kernel_obstacle(config.hidden_size, width)
        suits_kernels &= down is None or padded_width(width) == width
        if config.num_experts % count == 0 and not (divides and suits_kernels):
            self._split_by_expert(splitter)
        elif divides:
            self._split_by_width(splitter)
        else:
            raise CannotSplitError(
                f"{count} divides neither the {config.num_experts} experts nor their "
                f"{config.width} channels{' into whole groups' if down else ''}"
            )

    def __call__(self, x: jax.Array, route: Route, batch: AnyBatch) -> jax.Array:
        """Gives float32, since it is always added to something."""
        experts, weights = (field.reshape(-1, self.config.num_choices) for field in route)
        tokens = x.reshape(-1, x.shape[-1])
        if isinstance(batch, Sequences):
            stages, weighs_input = list(self._stages()), self.config.weighs_input
            out = run_trained_experts(tokens, experts, weights, stages, weighs_input)
        else:
            out = self._run_grouped(tokens, experts, weights, batch)
        return out.reshape(x.shape)

    def quantize(self, name: str, format_: Format) -> None:
        delattr(self, name)
        self.formats += ((name, format_),)
        declare_fields(self, format_)

    def pack(self) -> None:
        """For the engine's private copy."""
        for name, format_ in self.formats:
            delete_fields(self, format_)
            setattr(self, f"{name}_packed", PackedArrays([("", format_)]))

    def kernel_obstacle(self) -> str | None:
        return kernel.kernel_obstacle(self.config.hidden_size, self.config.width)

    def arrangements(self) -> dict[str, Arrangement]:
        """To `[expert, part, out, in]`, and biases to `[expert, part, out]`."""
        config, table = self.config, dict[str, Arrangement]()
        for name, parts, _, _ in self.projections():
            if name not in dict(self.formats):
                table[name] = _IntoParts(len(parts), config.interleaved, config.input_first)
            if config.bias:
                table[f"{name}_bias"] = _IntoParts(len(parts), config.interleaved, False)
        return table

    def pieces(self) -> Iterator[tuple[str, Piece]]:
        """The tensors of a checkpoint that stores each expert as a module of its own."""
        arrangements = self.arrangements()
        for name, parts, out_size, in_size in self.projections():
            tensors: dict[str, tuple[str, Arrangement, tuple[int, ...]]] = {}
            if format_ := dict(self.formats).get(name):
                for field in format_.fields:
                    if field.stacking and not field.stacking.joined:
                        suffix = field.name.removeprefix(f"{name}_")
                        tensors[suffix] = field.name, _as_it_is, field.matrix_shape
            else:
                tensors["weight"] = name, arrangements[name], (out_size, in_size)
            for suffix, (parameter, arrangement, shape) in tensors.items():
                for expert in range(self.config.num_experts):
                    for index, part in enumerate(parts):
                        piece = Piece(parameter, arrangement, expert, index, shape)
                        yield f"{expert}.{part}.{suffix}", piece

    def projections(self) -> list[Projection]:
        config = self.config
        parts = ("gate_proj", "up_proj") if config.gated else ("up_proj",)
        first = "gate_up_proj" if config.gated else "up_proj"
        return [
            Projection(first, parts, config.width, config.hidden_size),
            Projection("down_proj", ("down_proj",), config.hidden_size, config.width),
        ]

    def _split_by_expert(self, splitter: Splitter) -> None:
        experts = splitting.even_indices(self.config.num_experts, splitter.num_shards)
        for name in self.arrangements():
            splitter.keep(self, name, Split(0, experts))
        for projection in self.projections():
            splitter.note(self, EXPERTS, experts, f"{projection.name}.")
        self._split_formats(splitter, by_experts(experts), None)
        self.config = replace(self.config, num_experts=experts.shape[1])

    def _split_by_width(self, splitter: Splitter) -> None:
        config, count = self.config, splitter.num_shards
        first, parts, *_ = self.projections()[0]
        channels = splitting.even_indices(config.width, count)
        rows = splitting.in_turn(*[channels] * len(parts))
        rows = splitting.widen(channels, len(parts)) if config.interleaved else rows
        out_axis, in_axis = (2, 1) if config.input_first else (1, 2)
        splits = {
            first: Split(out_axis, rows, of_piece=Split(0, channels)),
            f"{first}_bias": Split(1, rows),
            "down_proj": Split(in_axis, channels, of_piece=Split(1, channels)),
        }
        for name in self.arrangements():
            splitter.keep(self, name, splits.get(name))
        splitter.note(self, ROWS, rows, f"{first}.")
        splitter.note(self, COLUMNS, channels, "down_proj.")

        def cut_first(field: QuantTensor) -> tuple[QuantTensor, Split | None]:
            is_joined = field.stacking and field.stacking.joined
            return by_rows(rows if is_joined else channels)(field)

        self._split_formats(splitter, cut_first, by_columns(count))
        self.config = replace(config, width=channels.shape[1])

    def _split_formats(self, splitter: Splitter, first: Cut, down: Cut | None) -> None:
        formats = []
        for name, format_ in self.formats:
            cut = down if down and name == "down_proj" else first
            formats.append((name, split_format(splitter, self, format_, cut)))
        self.formats = tuple(formats)

    def _stages(self) -> Iterator[Stage]:
        activations = (self.config.activation, None)
        for (name, *_), activation in zip(self.projections(), activations, strict=True):
            bias = self.arranged(f"{name}_bias") if self.config.bias else None
            if bias is not None and name == "down_proj" and self.config.width < self.whole.width:
                bias = splitting.counted_once(bias)
            yield Stage(self.matrices(name), bias, activation)

    def tap_specs(self) -> dict[str, jax.ShapeDtypeStruct]:
        """For one token."""
        return {EXPERTS_TAP: jax.ShapeDtypeStruct((self.config.num_choices,), jnp.int32)}

    def matrices(self, name: str) -> _Matrices:
        if not (format_ := dict(self.formats).get(name)):
            return self.arranged(name)
        packed = getattr(self, f"{name}_packed", None)
        return packed.matrix() if packed else pack_fields(self, format_)

    def _run_grouped(
        self, x: jax.Array, experts: jax.Array, weights: jax.Array, batch: Batch
    ) -> jax.Array:
        num_experts, total, backend = self.config.num_experts, self.whole.num_experts, batch.backend
        x, weights = fence(x, backend), fence(weights, backend)
        is_token = batch.token_slots if len(x) > 1 else None  # padding reads no expert
        batch.report(EXPERTS_TAP, jnp.where(batch.token_slots[:, None], experts, total))
        if num_experts < total:
            experts, is_own = splitting.own_ids(experts, num_experts)
            experts = jnp.where(is_own, experts, num_experts)
        run = partial(run_experts, stages=list(self._stages()), backend=backend, out_of=total)
        adapters = [self.adapters.get(projection.name) for projection in self.projections()]
        if not self.config.weighs_input:
            return run(x, experts, weights, is_token=is_token, adapters=adapters)
        adapters = [own and replace(own, ids=own.ids.repeat(weights.shape[1])) for own in adapters]
        pairs = fence(x[:, None] * weights[..., None], backend, x.dtype).reshape(weights.size, -1)
        is_pair = None if is_token is None else is_token.repeat(weights.shape[1])
        out = run(
            pairs,
            experts.reshape(-1, 1),
            jnp.ones((weights.size, 1)),
            is_token=is_pair,
            adapters=adapters,
        )
        out = out.reshape(*weights.shape, -1)
        return reduce(jnp.add, jnp.unstack(out, axis=1)) if backend.invariant else out.sum(axis=1)


def _as_it_is(stacked: jax.Array) -> jax.Array:
    return stacked


@dataclass(frozen=True)
class _IntoParts:
    num_parts: int
    interleaved: bool
    transposed: bool

    def __call__(self, stacked: jax.Array) -> jax.Array:
        stacked = stacked.mT if self.transposed else stacked
        num_experts, _, *rest = stacked.shape
        if self.interleaved:
            return stacked.reshape(num_experts, -1, self.num_parts, *rest).swapaxes(1, 2)
        return stacked.reshape(num_experts, self.num_parts, -1, *rest)
