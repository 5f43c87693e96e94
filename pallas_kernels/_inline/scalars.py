"""Scalars in MLIR, and PTX instructions on them."""

from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

SCALAR = plgpu.Layout.WG_SPLAT(())


def address_of(ref: ir.Value, bits: int) -> mgpu.FragmentedArray:
    return unsigned(llvm.ptrtoint(ir.IntegerType.get_signless(bits), mgpu.utils.memref_ptr(ref)))


def unsigned(value: ir.Value) -> mgpu.FragmentedArray:
    """For its operators."""
    return mgpu.FragmentedArray.splat(value, (), is_signed=False)


def signed(value: ir.Value) -> mgpu.FragmentedArray:
    return mgpu.FragmentedArray.splat(value, (), is_signed=True)


def wide(scalar: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
    return unsigned(arith.extui(ir.IntegerType.get_signless(64), value_of(scalar)))


def value_of(scalar: mgpu.FragmentedArray) -> ir.Value:
    return scalar.registers.item()


def constant_int32(value: int) -> ir.Value:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def ptx(code: str, kinds: str = "", *operands: ir.Value) -> None:
    void, clobbers = ir.Type.parse("!llvm.void"), ",".join([*kinds, "~{memory}"])
    llvm.inline_asm(void, list(operands), code, clobbers, has_side_effects=True)


def ptx_int32(code: str, *operands: ir.Value) -> Any:
    int32, kinds = ir.IntegerType.get_signless(32), "=r," + "r," * len(operands) + "~{memory}"
    return llvm.inline_asm(int32, list(operands), code, kinds, has_side_effects=True)
