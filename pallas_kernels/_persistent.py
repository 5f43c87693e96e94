"""The frame of Hopper's matmuls for many tokens, in which a block has an SM to itself.

A block takes one unit of work after another: a tile of tokens by some rows of the weights. One
warpgroup only copies, into a ring of stages, and so fetches the next unit while two workers finish
the last.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._mosaic import Ref, Refs, div, rem

T = TypeVar("T")

WORKERS = 2
_WORKER_REGISTERS, _COPIER_REGISTERS = 224, 56  # a copier with the usual 40 may spill
SHARED_BYTES = 226 * 1024  # of a block, less its barriers
_MAX_RUN, _MAX_SPLITS = 16, 8
_PARAMS = plgpu.CompilerParams(
    approx_math=True,
    unsafe_no_auto_barriers=True,
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    reduction_scratch_bytes=0,
)


@dataclass(frozen=True)
class Work:
    num_tiles: int
    num_columns: int  # units in a tile's output
    num_steps: int  # stages in a row of the weights
    num_splits: int = 1  # of those steps, among units

    def duration(self, size: int, step_us: float, unit_us: float, num_sms: int) -> float:
        """An estimate in microseconds, for a result of `size` values."""
        num_waves = pl.cdiv(self.num_tiles * self.num_columns * self.num_splits, num_sms)
        adding = 0 if self.num_splits == 1 else pass_us(8 * self.num_splits * size)
        return num_waves * (pl.cdiv(self.num_steps, self.num_splits) * step_us + unit_us) + adding

    def split(self, size: int, step_us: float, unit_us: float, num_sms: int) -> "Work":
        """In the way that should finish soonest."""
        counts = range(1, 1 + min(self.num_steps, _MAX_SPLITS))
        options = (replace(self, num_splits=count) for count in counts)
        return min(options, key=lambda work: work.duration(size, step_us, unit_us, num_sms))


def pass_us(num_bytes: int) -> float:
    """About how long an elementwise kernel takes to move so many."""
    return 1.5 + num_bytes / 3e6


class Unit(NamedTuple):
    expert: Any
    tile: jax.Array
    column: jax.Array
    split: jax.Array
    first_step: jax.Array
    end: jax.Array
    num_before: jax.Array  # the block's earlier steps, which have taken the stages in turn


class Ring(NamedTuple):
    ready: Ref
    free: Ref

    def each_step(self, unit: Unit, visit: Callable[[jax.Array, T], T], carry: T) -> T:
        """For a worker. `visit` gets a full stage, and must arrive at its `free`."""

        def body(count: jax.Array, carry: T) -> T:
            stage = rem(count, self.ready.shape[0])
            plgpu.barrier_wait(self.ready.at[stage])
            return visit(stage, carry)

        return lax.fori_loop(
            unit.num_before, unit.num_before + unit.end - unit.first_step, body, carry
        )


def kernel(
    body: Callable[..., None],
    name: str,
    out_type: Any,
    scratch: Any,
    num_stages: int,
    num_copies: int,
    num_sms: int,
) -> Callable[..., Any]:
    """`body` gets the inputs, the outputs, `scratch` and a `Ring`. A stage has `num_copies`."""
    ring = Ring(
        plgpu.Barrier(num_arrivals=num_copies, num_barriers=num_stages),
        plgpu.Barrier(num_arrivals=WORKERS, num_barriers=num_stages),
    )
    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=(scratch, ring),
        grid=(num_sms,),
        grid_names=("block",),
        num_threads=WORKERS + 1,
        thread_name="warpgroup",
        compiler_params=_PARAMS,
        kernel_name=name,
    )


def run(
    work: Work,
    refs: Refs,
    ring: Ring,
    fetch: Callable[[Unit, jax.Array, jax.Array], None],
    multiply: Callable[[Unit], None],
) -> None:
    """`fetch` starts the copies of a unit's step into a stage. `multiply` is a worker's part."""
    num_stages = ring.ready.shape[0]

    def copy_unit(unit: Unit) -> None:
        @pl.loop(unit.first_step, unit.end)
        def _(step: jax.Array) -> None:
            stage = rem(unit.num_before + step - unit.first_step, num_stages)
            plgpu.barrier_wait(ring.free.at[stage])
            fetch(unit, step, stage)

    def copier() -> None:
        plgpu.set_max_registers(_COPIER_REGISTERS, action="decrease")
        _each_unit(work, refs, copy_unit)
        for stage in range(num_stages):  # Mosaic wants every arrival awaited
            plgpu.barrier_wait(ring.free.at[stage])

    def worker() -> None:
        plgpu.set_max_registers(_WORKER_REGISTERS, action="increase")
        for stage in range(num_stages):
            plgpu.barrier_arrive(ring.free.at[stage])
        _each_unit(work, refs, multiply)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    lax.cond(lax.axis_index("warpgroup") < WORKERS, worker, copier)


def _each_unit(work: Work, refs: Refs, visit: Callable[[Unit], None]) -> None:
    block, num_blocks, experts = lax.axis_index("block"), lax.axis_size("block"), refs.tile_experts
    # Units that run together take a few tiles by a few columns, so that L2 serves both operands.
    longest = _MAX_RUN if experts is None else 1
    run = max(n for n in range(1, longest + 1) if work.num_tiles % n == 0)
    in_split = work.num_tiles * work.num_columns

    def tile_of(index: jax.Array) -> jax.Array:
        return div(rem(index, in_split), run * work.num_columns) * run + rem(index, run)

    def expert_of(index: jax.Array) -> jax.Array:
        return jnp.int32(0) if experts is None else experts[tile_of(index)]

    def body(turn: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (count, expert), index = carry, block + turn * num_blocks
        next_expert, split = expert_of(index + num_blocks), div(index, in_split)
        first, end = (div(n * work.num_steps, work.num_splits) for n in (split, split + 1))
        column = rem(div(index, run), work.num_columns)
        is_used = expert < refs.weights.shape[0]
        pl.when(is_used)(
            lambda: visit(Unit(expert, tile_of(index), column, split, first, end, count))
        )
        return count + jnp.where(is_used, end - first, 0), next_expert

    num_turns = div(in_split * work.num_splits - block + num_blocks - 1, num_blocks)
    lax.fori_loop(0, num_turns, body, (jnp.int32(0), expert_of(block)))
