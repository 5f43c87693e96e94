"""Barriers, and what threads do together or each by itself."""

import math
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, vector

from pallas_kernels._inline.scalars import (
    SCALAR,
    address_of,
    constant_int32,
    ptx_int32,
    signed,
    value_of,
)
from pallas_kernels._mosaic import Ref


def barrier() -> None:
    plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def block_barrier() -> None:
    """For all of a block's warpgroups.

    Not as PTX, which LLVM may copy into both arms of a branch. A warp that the branch divides
    would then arrive twice, and the kernel would never end.
    """

    @plgpu.inline_mgpu()
    def emit(_: Any) -> None:
        gpu.barrier()

    emit()


def thread_index() -> jax.Array:
    """In the block. Pallas takes it for a scalar, so what is made from it varies by thread."""
    result = plgpu.ShapeDtypeStruct((), jnp.int32, layout=SCALAR)
    return plgpu.inline_mgpu(return_type=result)(lambda _: signed(mgpu.utils.thread_idx()))()


def warp_max(x: jax.Array) -> jax.Array:
    """Of an int32 scalar."""
    result = plgpu.ShapeDtypeStruct((), jnp.int32, layout=SCALAR)

    @plgpu.inline_mgpu(arg_types=[SCALAR], return_type=result)
    def emit(_: Any, own: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return signed(ptx_int32("redux.sync.max.s32 $0, $1, -1;", value_of(own)))

    return emit(x)


def warp_sum(x: jax.Array, layout: Any = SCALAR) -> jax.Array:
    """Gives each float32 value the sum of all that its warp holds in the same register."""

    def add_up(register: ir.Value) -> ir.Value:
        count = math.prod(getattr(register.type, "shape", ()))
        values = (llvm.extractelement(register, constant_int32(n)) for n in range(count))
        total: Any = reduce(arith.addf, values) if x.ndim else register
        for distance in (1, 2, 4, 8, 16):
            total = arith.addf(total, mgpu.utils.shfl_bfly(total, distance))
        return vector.broadcast(register.type, total) if x.ndim else total

    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=[layout], return_type=result)(
        lambda _, array: array._pointwise(add_up)
    )(x)


def fetch_add(counter: Ref, amount: jax.Array | int) -> jax.Array:
    """Each thread adds to an int32 in shared memory, and gets the value before."""
    result = plgpu.ShapeDtypeStruct((), jnp.int32, layout=SCALAR)

    @plgpu.inline_mgpu(arg_types=[plgpu.RefType(), SCALAR], return_type=result)
    def emit(_: Any, ref: ir.Value, own: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        address = value_of(address_of(ref, 32))
        return signed(ptx_int32("atom.shared.add.s32 $0, [$1], $2;", address, value_of(own)))

    return emit(counter, jnp.int32(amount))
