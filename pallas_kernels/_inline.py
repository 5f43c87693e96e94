"""Inline code: the only file that reaches below Pallas, to Mosaic's private names, MLIR and PTX.

Pallas copies with TMA wherever a GPU has it, and with `cp.async` only on older ones. The portable
kernels' copies are `cp.async` everywhere, so that the code tested on one card is that of all.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, vector

from pallas_kernels._mosaic import MATRIX, Ref
from pallas_kernels._portable import PANEL, swizzled

_plgpu: Any = plgpu  # types are checked against the oldest JAX, which lacks `mma`
_THREADS, _PIECE_BYTES = 128, 16
# JAX 0.12 refuses inline code that might write to an input. Before it, there is no way to say so.
_READ_ONLY = _plgpu.RefType(**{"write": False} if hasattr(plgpu.RefType, "write") else {})
_SCALAR = plgpu.Layout.WG_SPLAT(())
_FIRST_TURN_BARRIER = 14  # of 16; Mosaic takes one for each warpgroup, from 1
# Of a wgmma's operand: a 128-byte swizzle, and 1,024 bytes to the next 8 rows. Below is its place.
_DESCRIPTOR_HIGH = 1 << 30 | 1024 // 16
_MASK_AND_OR = "lop3.b32 $0, $1, $2, $3, 0xEA;"  # ptxas would make two of it


def start_copy(
    source: Ref,
    target: Ref,
    first: Any = 0,
    count: Any = None,
    panel: int = PANEL,
    column: Any = None,
) -> None:
    """Fills `target [row, column]` with `source[first : first + count]`, and then with zeros.

    `source` is in global memory. If it has three axes, the first two become the rows. `panel` is
    what `swizzled` was given for `target`, or 0 if that is plain. With a `column`, the copy starts
    there in each row of `source`, and has zeros beyond the row's end.
    """

    def copy(far: ir.Value, near: ir.Value, is_wanted: ir.Value) -> None:
        size = arith.select(is_wanted, _int32(_PIECE_BYTES), _int32(0))
        _ptx("cp.async.cg.shared.global.L2::256B [$0], [$1], 16, $2;", "rlr", near, far, size)

    count = target.shape[0] if count is None else count
    _for_each_piece(copy, source, _READ_ONLY, target, first, count, panel, column)


def copy_out(source: Ref, target: Ref, first: Any, count: Any) -> None:
    """The reverse of `start_copy`, and not in the background."""

    def copy(far: ir.Value, near: ir.Value, is_wanted: ir.Value) -> None:
        piece = "{a, b, c, d}"
        moves = f"ld.shared.v4.b32 {piece}, [$0]; @$2 st.global.v4.b32 [$1], {piece};"
        _ptx(f"{{ .reg .b32 a, b, c, d; {moves} }}", "rlb", near, far, is_wanted)

    _for_each_piece(copy, target, plgpu.RefType(), source, first, count, PANEL, None)


def commit() -> None:
    """Makes a group of the copies that were started since the last one."""
    plgpu.inline_mgpu()(lambda _: _ptx("cp.async.commit_group;"))()


def wait(num_pending: int) -> None:
    """Until all but the newest groups have arrived, and every warp has got this far."""
    plgpu.inline_mgpu()(lambda context: context.await_cp_async_copy(num_pending))()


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
    result = plgpu.ShapeDtypeStruct((), jnp.int32, layout=_SCALAR)
    return plgpu.inline_mgpu(return_type=result)(lambda _: _signed(mgpu.utils.thread_idx()))()


def warp_max(x: jax.Array) -> jax.Array:
    """Of an int32 scalar."""
    result = plgpu.ShapeDtypeStruct((), jnp.int32, layout=_SCALAR)

    @plgpu.inline_mgpu(arg_types=[_SCALAR], return_type=result)
    def emit(_: Any, own: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return _signed(_ptx_int32("redux.sync.max.s32 $0, $1, -1;", _value(own)))

    return emit(x)


def warp_sum(x: jax.Array, layout: Any = _SCALAR) -> jax.Array:
    """Gives each float32 value the sum of all that its warp holds in the same register."""

    def add_up(register: ir.Value) -> ir.Value:
        count = math.prod(getattr(register.type, "shape", ()))
        values = (llvm.extractelement(register, _int32(n)) for n in range(count))
        total: Any = reduce(arith.addf, values) if x.ndim else register
        for distance in (1, 2, 4, 8, 16):
            total = arith.addf(total, mgpu.utils.shfl_bfly(total, distance))
        return vector.broadcast(register.type, total) if x.ndim else total

    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=[layout], return_type=result)(
        lambda _, array: array._pointwise(add_up)
    )(x)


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


def fetch_add(counter: Ref, amount: jax.Array | int) -> jax.Array:
    """Each thread adds to an int32 in shared memory, and gets the value before."""
    result = plgpu.ShapeDtypeStruct((), jnp.int32, layout=_SCALAR)

    @plgpu.inline_mgpu(arg_types=[plgpu.RefType(), _SCALAR], return_type=result)
    def emit(_: Any, ref: ir.Value, own: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        address = _value(_address(ref, 32))
        return _signed(_ptx_int32("atom.shared.add.s32 $0, [$1], $2;", address, _value(own)))

    return emit(counter, jnp.int32(amount))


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
        values = [llvm.extractelement(pair, _int32(n)) for pair in pairs for n in range(2)]
        words: Any = llvm.inline_asm(ir.IntegerType.get_signless(32), values, code, "=r,f,f,f,f")
        return mgpu.utils.bitcast(words, ir.VectorType.get((2,), ir.IntegerType.get_signless(16)))

    @plgpu.inline_mgpu(arg_types=[MATRIX] * 2, return_type=result)
    def on_registers(_: Any, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return arrays[0]._pointwise(combine, arrays[1], output_is_signed=False)

    return on_registers(low, high)


def await_turn() -> None:
    """Of warpgroups 0 and 1, each has a hardware barrier, at which the other lets it go on."""
    plgpu.inline_mgpu()(lambda _: _ptx("bar.sync $0, 256;", "r", _turn_barrier(0)))()


def pass_turn() -> None:
    plgpu.inline_mgpu()(lambda _: _ptx("bar.arrive $0, 256;", "r", _turn_barrier(1)))()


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
        operands = [_value(_address(ref, 32) % 2**18 // 16 + 2**16) for ref in refs]
        operands += [_turn_barrier(0), _turn_barrier(1)]
        float32, kinds = ir.F32Type.get(), ["=f"] * count + ["r"] * 4 + ["~{memory}"]
        struct = llvm.StructType.get_literal([float32] * count)
        values: Any = llvm.inline_asm(
            struct, operands, code, ",".join(kinds), has_side_effects=True
        )
        array = mgpu.FragmentedArray.splat(mgpu.c(0, float32), shape, MATRIX.to_mgpu())
        for n in range(count):
            value, pairs = llvm.extractvalue(float32, values, [n]), array.registers.flat
            pairs[n // 2] = llvm.insertelement(pairs[n // 2], value, _int32(n % 2))
        return array

    return emit(left, right)


def _turn_barrier(offset: int) -> ir.Value:
    """This warpgroup's, or with an offset of 1 the other's."""
    warpgroup = _unsigned(mgpu.utils.warpgroup_idx(sync=False))
    return _value((warpgroup + offset) % 2 + _FIRST_TURN_BARRIER)


def _for_each_piece(
    copy: Callable[[ir.Value, ir.Value, ir.Value], None],
    far: Ref,
    far_type: Any,
    near: Ref,
    first: Any,
    count: Any,
    panel: int,
    column: Any,
) -> None:
    """Shares 16-byte pieces among the threads: a few whole rows of one panel at a time.

    `copy` gets a piece's addresses in global and shared memory, and whether its row is wanted.
    """
    itemsize, (num_rows, num_columns) = near.dtype.itemsize, near.shape
    swizzle = panel * itemsize
    panel_bytes, row_bytes = swizzle or num_columns * itemsize, num_columns * itemsize
    pass_rows, inner = _THREADS * _PIECE_BYTES // panel_bytes, math.prod(far.shape[1:-1])
    far_bytes, is_ragged = far.shape[-1] * itemsize, column is not None
    layout = swizzled(near.dtype, 8, panel, panel=panel).transforms if panel else ()

    @plgpu.inline_mgpu(arg_types=[far_type, plgpu.RefType(tuple(layout)), *[_SCALAR] * 3])
    def emit(_: Any, far: ir.Value, near: ir.Value, first: Any, count: Any, skip: Any) -> None:
        strides, near_strides = (
            [n * itemsize for n in ir.MemRefType(ref.type).get_strides_and_offset()[0]]
            for ref in (far, near)
        )
        eight_rows = near_strides[0] * (1 if swizzle else 8)
        thread = _unsigned(mgpu.utils.thread_idx()) % _THREADS * _PIECE_BYTES
        own_row, own_byte = thread // panel_bytes, thread % panel_bytes
        own = own_row // 8 * eight_rows + own_row % 8 * panel_bytes + own_byte
        if swizzle:
            own ^= own // 128 % (swizzle // _PIECE_BYTES) * _PIECE_BYTES
        near_start = _address(near, 32) + own
        far_byte = own_byte + _unsigned(_value(skip)) * itemsize
        far_start = _address(far, 64) + _wide(first) * strides[0] + _wide(far_byte)

        for start in range(0, num_rows, pass_rows):
            row = own_row + start
            source = far_start + _wide(row // inner) * strides[0] + _wide(row % inner) * strides[-2]
            in_rows = row.astype(count.mlir_dtype, is_signed=True) < count * inner
            exists = row < num_rows if start + pass_rows > num_rows else None
            with nullcontext() if exists is None else mgpu.when(_value(exists)):
                for byte in range(0, row_bytes, panel_bytes):
                    target = near_start + (start // 8 * eight_rows + 8 * byte)
                    is_wanted = in_rows & (far_byte + byte < far_bytes) if is_ragged else in_rows
                    copy(_value(source + byte), _value(target), _value(is_wanted))

    emit(far, near, jnp.int32(first), jnp.int32(count), jnp.int32(0 if column is None else column))


def _address(ref: ir.Value, bits: int) -> mgpu.FragmentedArray:
    return _unsigned(llvm.ptrtoint(ir.IntegerType.get_signless(bits), mgpu.utils.memref_ptr(ref)))


def _unsigned(value: ir.Value) -> mgpu.FragmentedArray:
    """For its operators."""
    return mgpu.FragmentedArray.splat(value, (), is_signed=False)


def _signed(value: ir.Value) -> mgpu.FragmentedArray:
    return mgpu.FragmentedArray.splat(value, (), is_signed=True)


def _wide(scalar: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
    return _unsigned(arith.extui(ir.IntegerType.get_signless(64), _value(scalar)))


def _value(scalar: mgpu.FragmentedArray) -> ir.Value:
    return scalar.registers.item()


def _int32(value: int) -> ir.Value:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def _ptx(code: str, kinds: str = "", *operands: ir.Value) -> None:
    void, clobbers = ir.Type.parse("!llvm.void"), ",".join([*kinds, "~{memory}"])
    llvm.inline_asm(void, list(operands), code, clobbers, has_side_effects=True)


def _ptx_int32(code: str, *operands: ir.Value) -> Any:
    int32, kinds = ir.IntegerType.get_signless(32), "=r," + "r," * len(operands) + "~{memory}"
    return llvm.inline_asm(int32, list(operands), code, kinds, has_side_effects=True)
