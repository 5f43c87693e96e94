"""Copies between global and shared memory, without TMA.

Pallas copies with TMA wherever a GPU has it, and with `cp.async` only on older ones. The portable
kernels' copies are `cp.async` everywhere, so that the code tested on one card is that of all.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels._inline.scalars import (
    SCALAR,
    address_of,
    constant_int32,
    ptx,
    unsigned,
    value_of,
    wide,
)
from pallas_kernels._mosaic import Ref
from pallas_kernels._portable import PANEL, swizzled

_plgpu: Any = plgpu  # types are checked against the oldest JAX, which lacks `write`
_THREADS, _PIECE_BYTES = 128, 16
# JAX 0.12 refuses inline code that might write to an input. Before it, there is no way to say so.
_READ_ONLY = _plgpu.RefType(**{"write": False} if hasattr(plgpu.RefType, "write") else {})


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
        size = arith.select(is_wanted, constant_int32(_PIECE_BYTES), constant_int32(0))
        ptx("cp.async.cg.shared.global.L2::256B [$0], [$1], 16, $2;", "rlr", near, far, size)

    count = target.shape[0] if count is None else count
    _for_each_piece(copy, source, _READ_ONLY, target, first, count, panel, column)


def copy_out(source: Ref, target: Ref, first: Any, count: Any) -> None:
    """The reverse of `start_copy`, and not in the background."""

    def copy(far: ir.Value, near: ir.Value, is_wanted: ir.Value) -> None:
        piece = "{a, b, c, d}"
        moves = f"ld.shared.v4.b32 {piece}, [$0]; @$2 st.global.v4.b32 [$1], {piece};"
        ptx(f"{{ .reg .b32 a, b, c, d; {moves} }}", "rlb", near, far, is_wanted)

    _for_each_piece(copy, target, plgpu.RefType(), source, first, count, PANEL, None)


def commit() -> None:
    """Makes a group of the copies that were started since the last one."""
    plgpu.inline_mgpu()(lambda _: ptx("cp.async.commit_group;"))()


def wait(num_pending: int) -> None:
    """Until all but the newest groups have arrived, and every warp has got this far."""
    plgpu.inline_mgpu()(lambda context: context.await_cp_async_copy(num_pending))()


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

    @plgpu.inline_mgpu(arg_types=[far_type, plgpu.RefType(tuple(layout)), *[SCALAR] * 3])
    def emit(_: Any, far: ir.Value, near: ir.Value, first: Any, count: Any, skip: Any) -> None:
        strides, near_strides = (
            [n * itemsize for n in ir.MemRefType(ref.type).get_strides_and_offset()[0]]
            for ref in (far, near)
        )
        eight_rows = near_strides[0] * (1 if swizzle else 8)
        thread = unsigned(mgpu.utils.thread_idx()) % _THREADS * _PIECE_BYTES
        own_row, own_byte = thread // panel_bytes, thread % panel_bytes
        own = own_row // 8 * eight_rows + own_row % 8 * panel_bytes + own_byte
        if swizzle:
            own ^= own // 128 % (swizzle // _PIECE_BYTES) * _PIECE_BYTES
        near_start = address_of(near, 32) + own
        far_byte = own_byte + unsigned(value_of(skip)) * itemsize
        far_start = address_of(far, 64) + wide(first) * strides[0] + wide(far_byte)

        for start in range(0, num_rows, pass_rows):
            row = own_row + start
            source = far_start + wide(row // inner) * strides[0] + wide(row % inner) * strides[-2]
            in_rows = row.astype(count.mlir_dtype, is_signed=True) < count * inner
            exists = row < num_rows if start + pass_rows > num_rows else None
            with nullcontext() if exists is None else mgpu.when(value_of(exists)):
                for byte in range(0, row_bytes, panel_bytes):
                    target = near_start + (start // 8 * eight_rows + 8 * byte)
                    is_wanted = in_rows & (far_byte + byte < far_bytes) if is_ragged else in_rows
                    copy(value_of(source + byte), value_of(target), value_of(is_wanted))

    emit(far, near, jnp.int32(first), jnp.int32(count), jnp.int32(0 if column is None else column))
