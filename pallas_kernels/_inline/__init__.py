"""Inline code: all that reaches below Pallas, to Mosaic's private names, MLIR and PTX."""

from pallas_kernels._inline.arithmetic import add_product, as_bfloat16, as_e4m3, fma
from pallas_kernels._inline.copies import commit, copy_out, start_copy, wait
from pallas_kernels._inline.fp8 import await_turn, fp8_product, pass_turn
from pallas_kernels._inline.threads import (
    barrier,
    block_barrier,
    fetch_add,
    thread_index,
    warp_max,
    warp_sum,
)

__all__ = [
    "add_product",
    "as_bfloat16",
    "as_e4m3",
    "await_turn",
    "barrier",
    "block_barrier",
    "commit",
    "copy_out",
    "fetch_add",
    "fma",
    "fp8_product",
    "pass_turn",
    "start_copy",
    "thread_index",
    "wait",
    "warp_max",
    "warp_sum",
]
