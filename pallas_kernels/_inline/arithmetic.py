"""Arithmetic on registers that Pallas lacks, or would do with other instructions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels._inline.scalars import constant_int32
from pallas_kernels._mosaic import MATRIX

_plgpu: Any = plgpu  # types are checked against the oldest JAX, which lacks `mma`
_MASK_AND_OR = "lop3.b32 $0, $1, $2, $3, 0xEA;"  # ptxas would make two of it


def fma(a: jax.Array, b: jax.Array | float, c: jax.Array | float, layout: Any) -> jax.Array:
    """`a * b + c` in float32, rounded once. `b` and `c` may be scalars.

    Which products the compilers join to a sum can differ between two copies of one formula.
    """
    result = plgpu.ShapeDtypeStruct(a.shape, jnp.float32, layout=layout)

    @plgpu.inline_mgpu(arg_types=[layout] * 3, return_type=result)
    def emit(_: Any, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return arrays[0]._pointwise(llvm.intr_fma, *arrays[1:])

    operands = (jnp.broadcast_to(jnp.asarray(x, jnp.float32), a.shape) for x in (a, b, c))
    return emit(*(plgpu.layout_cast(x, layout) for x in operands))


def add_product(acc: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    """`acc + left @ right`. `acc` and `left` have 64 rows, in the layout `MATRIX`."""
    layout = _plgpu.Layout.MMA_LHS(left.dtype)
    result = plgpu.ShapeDtypeStruct(left.shape, left.dtype, layout=layout)

    # Both layouts put the same values in the same registers, which Mosaic does not know.
    @plgpu.inline_mgpu(arg_types=[MATRIX], return_type=result)
    def rename(_: Any, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        new = layout.to_mgpu()
        registers = array.registers.reshape(new.registers_shape(array.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=new, _is_signed=None)

    return _plgpu.mma(acc, rename(left), right)


def as_bfloat16(
    sources: list[tuple[jax.Array, tuple[tuple[int, int], ...]]], set_bits: int
) -> jax.Array:
    """ORs `set_bits` with each array of 16-bit words, shifted left and masked by each of its moves.

    Pallas would shift the two halves of a register one by one.
    """
    result = plgpu.ShapeDtypeStruct(sources[0][0].shape, jnp.bfloat16, layout=MATRIX)

    def combine(*registers: ir.Value) -> ir.Value:
        int32 = ir.IntegerType.get_signless(32)

        def constant(value: int) -> ir.Value:
            return mgpu.c(value - (value >> 31 << 32), int32)

        pair: Any = constant(set_bits * 0x10001)
        for register, (_, own_moves) in zip(registers, sources, strict=True):
            for shift, mask in own_moves:
                move: Callable[..., ir.Value] = arith.shli if shift > 0 else arith.shrui
                moved = move(mgpu.utils.bitcast(register, int32), constant(abs(shift)))
                inputs = [moved, constant(mask * 0x10001), pair]
                pair = llvm.inline_asm(int32, inputs, _MASK_AND_OR, "=r,r,r,r")
        return mgpu.utils.bitcast(pair, ir.VectorType.get((2,), ir.BF16Type.get()))

    @plgpu.inline_mgpu(arg_types=[MATRIX] * len(sources), return_type=result)
    def on_registers(_: Any, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return arrays[0]._pointwise(combine, *arrays[1:])

    return on_registers(*(run for run, _ in sources))


def as_e4m3(low: jax.Array, high: jax.Array) -> jax.Array:
    """Rounds two float32 arrays into the bytes of 16-bit words. It saturates, and keeps NaN."""
    result = plgpu.ShapeDtypeStruct(low.shape, jnp.uint16, layout=MATRIX)
    convert = "cvt.rn.satfinite.e4m3x2.f32"
    code = f"{{ .reg .b16 a, b; {convert} a, $3, $1; {convert} b, $4, $2; mov.b32 $0, {{a, b}}; }}"

    def combine(*pairs: ir.Value) -> ir.Value:
        values = [llvm.extractelement(pair, constant_int32(n)) for pair in pairs for n in range(2)]
        words: Any = llvm.inline_asm(ir.IntegerType.get_signless(32), values, code, "=r,f,f,f,f")
        return mgpu.utils.bitcast(words, ir.VectorType.get((2,), ir.IntegerType.get_signless(16)))

    @plgpu.inline_mgpu(arg_types=[MATRIX] * 2, return_type=result)
    def on_registers(_: Any, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return arrays[0]._pointwise(combine, arrays[1], output_is_signed=False)

    return on_registers(low, high)
