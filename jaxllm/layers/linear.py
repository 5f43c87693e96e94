"""Linear layers. Weights have the names and shapes of Hugging Face checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxllm.layers import splitting
from jaxllm.layers.deferred import Input, Normed, Output, Product, value_of
from jaxllm.layers.quantized.formats import Format
from jaxllm.layers.quantized.offsets import multiply_packed
from jaxllm.layers.quantized.packed import PackedArrays, declare_fields, delete_fields, pack_fields
from jaxllm.layers.quantized.splitting import (
    Cut,
    by_columns,
    by_rows,
    divides_by_columns,
    split_format,
)
from jaxllm.layers.splitting import COLUMNS, ROWS, Indices, Split, Splitter
from jaxllm.layers.training import is_trained, read
from pallas_kernels import fp8_matmul as fp8
from pallas_kernels.backend import Backend
from pallas_kernels.dense_matmul import (
    MAX_ROUTER_ROWS,
    Activation,
    DenseInputs,
    dense_matmul,
    finish,
)
from pallas_kernels.derivatives import with_derivative_of
from pallas_kernels.low_rank import Adapters, adapt
from pallas_kernels.packed_matmul import ROW_MULTIPLE, Packed, PackedInputs
from pallas_kernels.rounding import rounded

PRODUCT = "product"  # among a matrix's `adapters`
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
    adapters: Mapping[str, Adapters] = {}  # by use; only while an engine's step is traced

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
        splitter.note(self, ROWS, rows)
        self._keep(splitter, Split(0, rows), by_rows(rows))

    def keep_vocabulary(self, splitter: Splitter) -> None:
        """Any size divides, since the last row is repeated as padding."""
        padded = self.out_size + -self.out_size % (splitter.num_shards * _VOCAB_MULTIPLE)
        rows = splitting.even_indices(padded, splitter.num_shards)
        self.keep_rows(splitter, np.minimum(rows, self.out_size - 1))

    def _keep(self, splitter: Splitter, plain: Split, quantized: Cut) -> None:
        if self.format:
            self.format = split_format(splitter, self, self.format, quantized)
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

    def matrix(self) -> jax.Array | Packed:
        if hasattr(self, "packed"):
            return self.packed.matrix()
        return pack_fields(self, self.format) if self.format else read(self, "weight")

    def takes_fp8(self, num_tokens: int) -> bool:
        return hasattr(self, "packed") and fp8.is_faster(self.matrix(), num_tokens, self.backend)

    def _multiply_fp8(
        self,
        x: Input | fp8.Fp8Rows,
        out_dtype: DTypeLike | None,
        bias: jax.Array | None,
        gating: Activation | None,
        residual: jax.Array | None = None,
    ) -> Any:
        """Without a dtype, the result is quantized too."""
        raw, norm = x if isinstance(x, Normed) else (x, None)
        rows = raw if isinstance(raw, fp8.Fp8Rows) else fp8.quantize(raw, self.backend, norm)
        inputs = fp8.Fp8Inputs(rows, self.packed.matrix(), bias, None, gating, out_dtype, residual)
        return fp8.fp8_matmul(inputs, self.backend)

    def _multiply(
        self,
        x: Any,
        out_dtype: DTypeLike | None = None,
        bias: jax.Array | None = None,
        gating: Activation | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        if PRODUCT not in self.adapters:
            return self._multiply_base(x, out_dtype, bias, gating, residual)
        y = self._multiply_base(x, out_dtype)
        adapted = adapt(y, value_of(x), self.adapters[PRODUCT], self.backend)
        if self.backend.invariant:  # so that a token without an adapter gets the base's bits
            adapted = rounded(adapted, y.dtype)
        return finish(adapted, bias, gating, residual, self.backend).astype(y.dtype)

    def _multiply_base(
        self,
        x: Input | fp8.Fp8Rows,
        out_dtype: DTypeLike | None = None,
        bias: jax.Array | None = None,
        gating: Activation | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        if isinstance(x, fp8.Fp8Rows) or (len(x.shape) == 2 and self.takes_fp8(x.shape[0])):
            return self._multiply_fp8(x, out_dtype or self.dtype, bias, gating, residual)
        weights, backend = self.matrix(), self.backend
        if isinstance(x, Normed) and x.norm and self._scales_last(x, weights):
            # The barrier keeps the sum of squares in a kernel of its own, beside the matmul.
            factors = x.norm.factors(lax.optimization_barrier(x.x))
            y = self._multiply_base(x.norm.gained(x.x).astype(x.dtype), jnp.float32) * factors
            return finish(y.astype(out_dtype or x.dtype), bias, gating, residual)
        if isinstance(weights, Packed):
            rows = value_of(x).reshape(-1, self.in_size)
            y = multiply_packed(PackedInputs(rows, weights, out_dtype), backend)
            y = y[:, : self.out_size].reshape(*x.shape[:-1], -1)
            return finish(y, bias, gating, residual, backend)
        raw, norm = x if isinstance(x, Normed) else (x, None)
        inputs = DenseInputs(raw, weights, norm, bias, residual, gating, out_dtype)
        y = dense_matmul(inputs, backend)
        if is_trained(self) and y.dtype != x.dtype == jnp.bfloat16 and not backend.invariant:
            # Or the backward pass would multiply in float32, on a float32 copy of the weights.
            return with_derivative_of(y, dense_matmul(replace(inputs, out_dtype=None), backend))
        return y

    def _scales_last(self, x: Normed, weights: jax.Array | Packed) -> bool:
        """For one token XLA makes two kernels of a norm, for which the matmul need not wait."""
        has_own_norm = not isinstance(weights, Packed) and self.out_size > MAX_ROUTER_ROWS
        is_one_token = x.x.size == self.in_size
        # float16 could overflow before it is scaled.
        return self.backend.mosaic and is_one_token and x.dtype == jnp.bfloat16 and not has_own_norm


class Linear(Matrix):
    def __init__(
        self,
        in_size: int,
        out_size: int,
        dtype: DTypeLike,
        bias: bool = False,
        out_dtype: DTypeLike | None = None,  # if not that of the input
    ) -> None:
        super().__init__(in_size, out_size, dtype)
        self.out_dtype = out_dtype
        self.bias = declare((out_size,), dtype) if bias else None

    def keep_rows(self, splitter: Splitter, rows: Indices) -> None:
        super().keep_rows(splitter, rows)
        splitter.keep(self, "bias", Split(0, rows))

    def __call__(self, x: Input, out_dtype: DTypeLike | None = None) -> jax.Array:
        return self._multiply(x, out_dtype or self.out_dtype, self._bias())

    def gated(self, x: Input, gating: Activation, reader: Matrix) -> jax.Array | fp8.Fp8Rows:
        """`gating` takes the two halves of the output, in float32. `reader` takes the result."""
        both = self, reader
        if len(x.shape) == 2 and all(m.takes_fp8(x.shape[0]) and not m.adapters for m in both):
            return self._multiply_fp8(x, None, self._bias(), gating)
        return self._multiply(x, bias=self._bias(), gating=gating)

    def _bias(self) -> jax.Array | None:
        return read(self, "bias")


class OutputProjection(Linear):
    """Split, it takes a device's part of the input and gives that device's share."""

    num_shards, is_split_by_rows = 1, False

    def keep_columns(self, splitter: Splitter) -> None:
        self.num_shards = count = splitter.num_shards
        if self.format and not divides_by_columns(self.format, count):
            self.is_split_by_rows = True
            self.keep_rows(splitter, splitter.evenly(self.out_size, "hidden channels"))
        else:
            columns = splitting.even_indices(self.in_size, count)
            self.in_size //= count
            splitter.note(self, COLUMNS, columns)
            self._keep(splitter, Split(1, columns), by_columns(count))

    def takes_fp8(self, num_tokens: int) -> bool:
        """One that gathers its input does so unquantized."""
        return not self.is_split_by_rows and super().takes_fp8(num_tokens)

    def __call__(self, x: Any) -> jax.Array:  # type: ignore[override]
        return self.share(x, None)

    def share(self, x: Any, residual: jax.Array | None) -> jax.Array:
        bias = self._bias()
        if self.is_split_by_rows:  # at the cost of gathering the input
            y = jnp.tile(super().__call__(splitting.gather_columns(x)), self.num_shards)
            _, is_own = splitting.own_ids(jnp.arange(y.shape[-1]), self.out_size)
            return finish(jnp.where(is_own, y, 0), None, None, residual, self.backend)
        if bias is not None and self.num_shards > 1:
            bias = splitting.counted_once(bias)
        return self._multiply(x, bias=bias, residual=residual)


def end_block(
    projection: OutputProjection, x: jax.Array | fp8.Fp8Rows, block_input: Input
) -> Output:
    """A block's last matmul. A trainer's is simply called, since an adapter may have wrapped it."""
    if isinstance(block_input, Normed):
        return Product(partial(projection.share, x))
    return projection(x).astype(block_input.dtype)
