"""Linear and embedding layers. Weights have the names and shapes of Hugging Face checkpoints."""

import itertools
from collections.abc import Hashable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxllm.layers import sharding, split_fields
from jaxllm.layers.deferred import Input, Normed, Output, Product, value_of
from jaxllm.layers.packing import Format
from jaxllm.layers.quantized import PackedArrays, declare_fields, delete_fields, pack_fields
from jaxllm.layers.sharding import Indices, Split, Splitter
from pallas_kernels.backend import Backend
from pallas_kernels.dense_matmul import MIN_KERNEL_ROWS, Activation, dense_matmul, finish
from pallas_kernels.packed_matmul import ROW_MULTIPLE, Packed, packed_matmul

_VOCAB_MULTIPLE = 8  # of a device's rows: cuBLAS prefers it, and AWQ packs as many in a word


def declare(shape: tuple[int, ...], dtype: DTypeLike) -> nnx.Param:
    """A parameter without a value: models are built abstract and loaded afterwards."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, dtype))


def split_heads(x: jax.Array, head_dim: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], -1, head_dim)


def precision_for(weight: jax.Array) -> lax.Precision | None:
    """A GPU would otherwise round float32 operands to TF32."""
    return lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None


class Matrix(nnx.Module):
    """`weight [out, in]`, or the tensors of a quantized format in its place."""

    backend = Backend()  # only the engine's private copy gets kernels

    def __init__(self, in_size: int, out_size: int, dtype: DTypeLike) -> None:
        self.in_size, self.out_size, self.dtype = in_size, out_size, dtype
        self.format: Format | None = None
        self.weight = declare((out_size, in_size), dtype)

    def quantize(self, format_: Format) -> None:
        del self.weight
        self.format = format_
        declare_fields(self, format_)

    def keep_rows(self, splitter: Splitter, rows: Indices) -> None:
        self.out_size = rows.shape[1]
        self._keep(splitter, Split(0, rows), split_fields.by_rows(rows))

    def keep_vocabulary(self, splitter: Splitter) -> None:
        """Any size divides, since the last row is repeated as padding."""
        padded = self.out_size + -self.out_size % (splitter.num_shards * _VOCAB_MULTIPLE)
        rows = sharding.even_indices(padded, splitter.num_shards)
        self.keep_rows(splitter, np.minimum(rows, self.out_size - 1))

    def _keep(self, splitter: Splitter, plain: Split, quantized: split_fields.Cut) -> None:
        if self.format:
            self.format = split_fields.split_format(splitter, self, self.format, quantized)
        else:
            splitter.keep(self, "weight", plain)

    def pack(self, parts: Sequence[tuple[str, Format]] = ()) -> None:
        """For the engine's private copy. `parts` are quantized matrices that take its place."""
        if self.format:
            delete_fields(self, self.format)
            parts = [("", self.format)]
        else:
            del self.weight
        self.packed = PackedArrays(parts, self.out_size + -self.out_size % ROW_MULTIPLE)

    def _weights(self) -> jax.Array | Packed:
        if hasattr(self, "packed"):
            return self.packed.matrix()
        return pack_fields(self, self.format) if self.format else self.weight[...]

    def _multiply(
        self,
        x: Input,
        out_dtype: DTypeLike | None = None,
        bias: jax.Array | None = None,
        gating: Activation | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        weights = self._weights()
        if isinstance(x, Normed) and self._scales_last(x, weights):
            # The barrier keeps the sum of squares in a kernel of its own, beside the matmul.
            factors = x.norm.factors(lax.optimization_barrier(x.x))
            y = self._multiply(x.norm.gained(x.x).astype(x.dtype), jnp.float32) * factors
            return finish(y.astype(out_dtype or x.dtype), bias, gating, residual)
        if isinstance(weights, Packed):
            rows = value_of(x).reshape(-1, self.in_size)
            y = packed_matmul(rows, weights, backend=self.backend, out_dtype=out_dtype)
            return finish(y[:, : self.out_size].reshape(*x.shape[:-1], -1), bias, gating, residual)
        raw, norm = x if isinstance(x, Normed) else (x, None)
        return dense_matmul(
            raw,
            weights,
            backend=self.backend,
            norm=norm,
            bias=bias,
            gating=gating,
            residual=residual,
            out_dtype=out_dtype,
        )

    def _scales_last(self, x: Normed, weights: jax.Array | Packed) -> bool:
        """For one token XLA makes two kernels of a norm, for which the matmul need not wait."""
        has_own_norm = not isinstance(weights, Packed) and self.out_size >= MIN_KERNEL_ROWS
        is_one_token = x.x.size == self.in_size
        # float16 could overflow before it is scaled.
        return self.backend.mosaic and is_one_token and x.dtype == jnp.bfloat16 and not has_own_norm


class Linear(Matrix):
    def __init__(self, in_size: int, out_size: int, dtype: DTypeLike, bias: bool = False) -> None:
        super().__init__(in_size, out_size, dtype)
        self.bias = declare((out_size,), dtype) if bias else None

    def keep_rows(self, splitter: Splitter, rows: Indices) -> None:
        super().keep_rows(splitter, rows)
        splitter.keep(self, "bias", Split(0, rows))

    def __call__(self, x: Input, out_dtype: DTypeLike | None = None) -> jax.Array:
        return self._multiply(x, out_dtype, self._bias())

    def gated(self, x: Input, gating: Activation) -> jax.Array:
        """`gating` takes the two halves of the output, in float32."""
        return self._multiply(x, bias=self._bias(), gating=gating)

    def _bias(self) -> jax.Array | None:
        return None if self.bias is None else self.bias[...]


class OutputProjection(Linear):
    """Split, its `end` takes a device's part of the input and gives that device's share."""

    num_shards, is_split_by_rows = 1, False

    def keep_columns(self, splitter: Splitter) -> None:
        self.num_shards = count = splitter.num_shards
        if self.format and not split_fields.divides_by_columns(self.format, count):
            self.is_split_by_rows = True
            self.keep_rows(splitter, splitter.evenly(self.out_size, "hidden channels"))
        else:
            columns = sharding.even_indices(self.in_size, count)
            self.in_size //= count
            self._keep(splitter, Split(1, columns), split_fields.by_columns(count))

    def end(self, x: jax.Array, block_input: Input) -> Output:
        product = Product(partial(self._share, x))
        return product if isinstance(block_input, Normed) else value_of(product)

    def _share(self, x: jax.Array, residual: jax.Array | None) -> jax.Array:
        bias = self._bias()
        if self.is_split_by_rows:  # at the cost of gathering the input
            y = jnp.tile(self(sharding.gather_columns(x)), self.num_shards)
            _, is_own = sharding.own_ids(jnp.arange(y.shape[-1]), self.out_size)
            return finish(jnp.where(is_own, y, 0), None, None, residual)
        if bias is not None and self.num_shards > 1:
            bias = sharding.counted_once(bias)
        return self._multiply(x, bias=bias, residual=residual)


class Embedding(Matrix):
    def __init__(self, vocab_size: int, size: int, dtype: DTypeLike, scale: float = 1.0) -> None:
        super().__init__(size, vocab_size, dtype)
        self.vocab_size, self.scale, self.is_split = vocab_size, scale, False

    def shard(self, splitter: Splitter) -> None:
        self.keep_vocabulary(splitter)
        self.is_split = True

    def __call__(self, token_ids: jax.Array) -> jax.Array:
        """An id outside the vocabulary gives NaN, where plain indexing would pick another token."""
        if self.is_split:
            ids, is_own = sharding.own_ids(token_ids, self.out_size)
            share = jnp.where(is_own[..., None], self._look_up(ids), 0)
            embedded = _nan_outside(lax.psum(share, sharding.AXIS), token_ids, self.vocab_size)
        else:
            embedded = self._look_up(token_ids)
        # Gemma was trained with its scale rounded like this.
        return embedded if self.scale == 1 else embedded * jnp.asarray(self.scale, embedded.dtype)

    def _look_up(self, token_ids: jax.Array) -> jax.Array:
        if isinstance(weights := self._weights(), Packed):
            rows = weights.take_rows(token_ids.ravel()).dequantize(self.dtype)
            return _nan_outside(rows.reshape(*token_ids.shape, -1), token_ids, self.out_size)
        return jnp.asarray(weights).at[token_ids].get(mode="fill", wrap_negative_indices=False)

    def attend(self, x: Input, out_dtype: DTypeLike | None = None) -> jax.Array:
        return self._multiply(x, out_dtype)


def _nan_outside(embedded: jax.Array, token_ids: jax.Array, vocab_size: int) -> jax.Array:
    return jnp.where(((token_ids >= 0) & (token_ids < vocab_size))[..., None], embedded, jnp.nan)


class ParallelProjections(nnx.Module):
    """A layer in which several `Linear`s read one input, so that one matmul can serve them.

    Users always see them apart. Only the engine's private copy of a model calls `fuse`.
    """

    fused_names: tuple[tuple[str, ...], ...] = ()

    def declare_projections(
        self, in_size: int, dtype: DTypeLike, bias: bool, /, **out_sizes: int
    ) -> None:
        self.projections = tuple(out_sizes.items())
        for name, out_size in out_sizes.items():
            setattr(self, name, Linear(in_size, out_size, dtype, bias))

    def split_projections(self, splitter: Splitter, /, **rows: Indices) -> None:
        """Those that are not named are split evenly."""
        for name, size in self.projections:
            own = rows[name] if name in rows else splitter.evenly(size, f"rows of {name}")
            getattr(self, name).keep_rows(splitter, own)
        self.projections = tuple((x, getattr(self, x).out_size) for x, _ in self.projections)

    def project(self, x: Input) -> list[jax.Array]:
        sizes, results = dict(self.projections), dict[str, jax.Array]()
        for index, names in enumerate(self.fused_names):
            splits = list(itertools.accumulate(sizes[name] for name in names[:-1]))
            fused = getattr(self, f"fused_{index}")
            results.update(zip(names, jnp.split(fused(x), splits, axis=-1), strict=True))
        return [results[name] if results else getattr(self, name)(x) for name in sizes]

    def project_gated(self, x: Input, gating: Activation) -> jax.Array:
        """For two projections of one size, which `gating` takes in float32."""
        if len(self.fused_names) == 1:
            return self.fused_0.gated(x, gating)  # type: ignore[attr-defined]
        return gating(*(y.astype(jnp.float32) for y in self.project(x))).astype(x.dtype)

    def fuse(self) -> None:
        """Replaces the projections of each form by one `fused_<n>`, with their rows in order."""
        by_form: dict[Hashable, dict[str, Linear]] = {}
        for name, _ in self.projections:
            form: Hashable = None
            if format_ := (part := getattr(self, name)).format:
                dtypes = tuple((role, x.dtype) for role, x in format_.device_shapes().items())
                form = name if format_.order_field else (format_.encoding, dtypes)
            by_form.setdefault(form, {})[name] = part
            delattr(self, name)
        self.fused_names = tuple(map(tuple, by_form.values()))
        for index, parts in enumerate(by_form.values()):
            first, out_size = next(iter(parts.values())), sum(x.out_size for x in parts.values())
            fused = Linear(first.in_size, out_size, first.dtype, first.bias is not None)
            if formats := [(name, x.format) for name, x in parts.items() if x.format]:
                fused.pack(formats)
            setattr(self, f"fused_{index}", fused)
