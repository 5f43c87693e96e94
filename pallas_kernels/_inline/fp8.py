"""The FP8 `wgmma`, at which two warpgroups take turns."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels._inline.scalars import address_of, constant_int32, ptx, unsigned, value_of
from pallas_kernels._mosaic import MATRIX, Ref
from pallas_kernels._portable import PANEL, swizzled

_FIRST_TURN_BARRIER = 14  # of 16; Mosaic takes one for each warpgroup, from 1
# Of a wgmma's operand: a 128-byte swizzle, and 1,024 bytes to the next 8 rows. Below is its place.
_DESCRIPTOR_HIGH = 1 << 30 | 1024 // 16


def await_turn() -> None:
    """Of warpgroups 0 and 1, each has a hardware barrier, at which the other lets it go on."""
    plgpu.inline_mgpu()(lambda _: ptx("bar.sync $0, 256;", "r", _turn_barrier(0)))()


def pass_turn() -> None:
    plgpu.inline_mgpu()(lambda _: ptx("bar.arrive $0, 256;", "r", _turn_barrier(1)))()


def fp8_product(left: Ref, right: Ref) -> jax.Array:
    """`left @ right.T` in float32, started in this warpgroup's turn, which it then passes on.

    Both are swizzled words in shared memory, with 128 E4M3 codes in a row, and `left` has 64 rows.
    Pallas would clear the accumulator first, which the first instruction here does for nothing.
    """
    shape, count = (left.shape[0], right.shape[0]), right.shape[0] // 2
    sums = "{" + ", ".join(f"${n}" for n in range(count)) + "}"
    multiply = f"wgmma.mma_async.sync.aligned.m64n{shape[1]}k32.f32.e4m3.e4m3 {sums}"
    # The descriptors are made in here, or they would take sixteen registers throughout.
    steps = (
        f"add.u32 a, ${count}, {2 * n}; add.u32 b, ${count + 1}, {2 * n}; "
        f"mov.b64 left, {{a, {_DESCRIPTOR_HIGH}}}; mov.b64 right, {{b, {_DESCRIPTOR_HIGH}}}; "
        f"{multiply}, left, right, {min(n, 1)}, 1, 1;"
        for n in range(4)
    )
    code = (
        f"{{ .reg .b32 a, b; .reg .b64 left, right; bar.sync ${count + 2}, 256; "
        f"wgmma.fence.sync.aligned; {' '.join(steps)} wgmma.commit_group.sync.aligned; "
        f"bar.arrive ${count + 3}, 256; wgmma.wait_group.sync.aligned 0; }}"
    )
    tiled = plgpu.RefType(tuple(swizzled(jnp.uint16, 8, PANEL).transforms))
    result = plgpu.ShapeDtypeStruct(shape, jnp.float32, layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=[tiled] * 2, return_type=result)
    def emit(_: Any, *refs: ir.Value) -> mgpu.FragmentedArray:
        operands = [value_of(address_of(ref, 32) % 2**18 // 16 + 2**16) for ref in refs]
        operands += [_turn_barrier(0), _turn_barrier(1)]
        float32, kinds = ir.F32Type.get(), ["=f"] * count + ["r"] * 4 + ["~{memory}"]
        struct = llvm.StructType.get_literal([float32] * count)
        values: Any = llvm.inline_asm(
            struct, operands, code, ",".join(kinds), has_side_effects=True
        )
        array = mgpu.FragmentedArray.splat(mgpu.c(0, float32), shape, MATRIX.to_mgpu())
        for n in range(count):
            value, pairs = llvm.extractvalue(float32, values, [n]), array.registers.flat
            pairs[n // 2] = llvm.insertelement(pairs[n // 2], value, constant_int32(n % 2))
        return array

    return emit(left, right)


def _turn_barrier(offset: int) -> ir.Value:
    """This warpgroup's, or with an offset of 1 the other's."""
    warpgroup = unsigned(mgpu.utils.warpgroup_idx(sync=False))
    return value_of((warpgroup + offset) % 2 + _FIRST_TURN_BARRIER)
