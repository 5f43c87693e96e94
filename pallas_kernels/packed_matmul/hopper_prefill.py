"""The packed matmul for many tokens or many experts, in Mosaic GPU for Hopper.

Two workers share a tile of tokens. Each unpacks its own two lanes of weights into registers, while
the tensor cores run what the other has unpacked.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import _mosaic as mosaic
from pallas_kernels import _persistent as persistent
from pallas_kernels._mosaic import Ref, Refs
from pallas_kernels._persistent import WORKERS, Ring, Unit, Work
from pallas_kernels.grouped_matmul.inputs import GroupedInputs
from pallas_kernels.packed_matmul import _shared as shared
from pallas_kernels.packed_matmul.inputs import PackedInputs
from pallas_kernels.packed_matmul.packed import ROW_MULTIPLE as BAND
from pallas_kernels.packed_matmul.packed import Packed

_LANES = 2  # of a worker
_TALL_TILE = 64  # above it, the limit is the tensor cores
_MAX_STAGES = 6
_STEP_US, _UNIT_US = 1.5, 3.0  # for tiles of 128 tokens


@dataclass(frozen=True)
class _Plan:
    tile_rows: int
    depth: int  # columns in a stage
    work: Work


class _Scratch(NamedTuple):
    x: Ref
    weights: dict[str, Ref]
    results: Ref


@partial(jax.jit, static_argnames=("num_sms", "may_split"))
def multiply(inputs: PackedInputs, num_sms: int, may_split: bool) -> jax.Array:
    x, weights, out_dtype = inputs.x, inputs.weights[None, None], jnp.dtype(inputs.out_dtype)
    plan = _plan(weights, shared.count_tile_rows(len(x)), len(x))
    work = plan.work
    if may_split:
        work = work.split(len(x) * weights.shape[2], _STEP_US, _UNIT_US, num_sms)
    sum_dtype = out_dtype if work.num_splits == 1 else jnp.float32
    grouped = GroupedInputs(x, weights, None, None)
    sums = _launch(replace(plan, work=work), grouped, sum_dtype, num_sms)
    return mosaic.add_splits(sums[:, : len(x)]).astype(out_dtype)


@partial(jax.jit, static_argnames="num_sms")
def multiply_grouped(inputs: GroupedInputs[Packed], num_sms: int) -> jax.Array:
    plan = _plan(inputs.weights, inputs.tile_rows, len(inputs.x))
    return _launch(plan, inputs, inputs.x.dtype, num_sms)[0]


def count_units(inputs: PackedInputs) -> int:
    """How many SMs it could keep busy without splitting the columns."""
    num_tokens = len(inputs.x)
    work = _plan(inputs.weights[None, None], shared.count_tile_rows(num_tokens), num_tokens).work
    return work.num_tiles * work.num_columns


def _plan(weights: Packed, tile_rows: int, num_rows: int) -> _Plan:
    _, num_parts, out_size, in_size = weights.shape
    # Longer runs of a row come faster from memory, where three such stages fit.
    is_deep = tile_rows <= (_TALL_TILE if weights.bytes_per_value < 1 else _TALL_TILE // 2)
    depth = 256 if is_deep and weights.encoding.width % 256 == 0 else 128
    num_columns = pl.cdiv(num_parts * out_size, WORKERS * _LANES * BAND)
    work = Work(pl.cdiv(num_rows, tile_rows), num_columns, pl.cdiv(in_size, depth))
    return _Plan(tile_rows, depth, work)


def _launch(
    plan: _Plan, inputs: GroupedInputs[Packed], out_dtype: DTypeLike, num_sms: int
) -> jax.Array:
    """Gives `[split, row, out]`."""
    x, weights, num_lanes = shared.padded_for_copies(inputs.x), inputs.weights, WORKERS * _LANES

    def stages(count: int) -> tuple[Ref, dict[str, Ref]]:
        tokens = mosaic.swizzled(x.dtype, count, plan.tile_rows, plan.depth)
        return tokens, shared.weight_buffers(weights, count, num_lanes, plan.depth)

    def size_of(*buffers: Ref) -> int:
        return sum(math.prod(own.shape) * own.dtype.itemsize for own in buffers)

    # Float32 results leave in halves, or they would take a stage's room.
    result_rows = min(plan.tile_rows, 256 // jnp.dtype(out_dtype).itemsize)
    results, (tokens, buffers) = mosaic.swizzled(out_dtype, WORKERS, result_rows, BAND), stages(1)
    room = persistent.SHARED_BYTES - size_of(results)
    num_stages = min(_MAX_STAGES, room // size_of(tokens, *buffers.values()))
    return persistent.kernel(
        partial(_kernel, plan),
        "packed_prefill",
        jax.ShapeDtypeStruct((plan.work.num_splits, len(x), weights.shape[2]), out_dtype),
        _Scratch(*stages(num_stages), results),
        num_stages,
        1 + len(buffers) * num_lanes,
        num_sms,
    )(replace(inputs, x=x))


def _kernel(plan: _Plan, refs: Refs, out: Ref, smem: _Scratch, ring: Ring) -> None:
    weights, (_, num_parts, out_size, _) = refs.weights, refs.weights.shape
    worker, depth, own_bands = lax.axis_index("warpgroup"), plan.depth, _LANES // num_parts

    def lanes_of(unit: Unit, worker: jax.Array | int) -> list[tuple[Any, int, pl.Slice]]:
        """A last unit may repeat a band, and then writes the same values again."""
        first = (unit.column * WORKERS + worker) * own_bands
        starts = [BAND * jnp.minimum(first + n, out_size // BAND - 1) for n in range(own_bands)]
        return [(unit.expert, n, pl.Slice(x, BAND)) for x in starts for n in range(num_parts)]

    def tokens_of(unit: Unit) -> pl.Slice:
        return pl.Slice(unit.tile * plan.tile_rows, plan.tile_rows)

    def fetch(unit: Unit, step: jax.Array, stage: jax.Array) -> None:
        copy = partial(plgpu.copy_gmem_to_smem, barrier=ring.ready.at[stage])
        copy(refs.x.at[tokens_of(unit), pl.ds(step * depth, depth)], smem.x.at[stage])
        for lane, at in enumerate(x for n in range(WORKERS) for x in lanes_of(unit, n)):
            for source, buffer, _ in shared.weight_sources(weights, smem.weights, at, step, depth):
                copy(source, buffer.at[stage, lane])

    def accumulate(unit: Unit, *accs: Ref) -> list[jax.Array]:
        # Tall tiles free a stage during the next, so that the tensor cores never run dry.
        frees_late = plan.tile_rows > _TALL_TILE

        def multiply_stage(stage: jax.Array, previous: jax.Array) -> jax.Array:
            for lane, acc in enumerate(accs):
                own = {
                    name: x.at[stage, worker * _LANES + lane] for name, x in smem.weights.items()
                }
                chunks = shared.chunks(Packed(weights.encoding, **own), smem.x.at[stage])
                for index, operands in enumerate(chunks):
                    mosaic.start_product(acc, *operands)
                    plgpu.wgmma_wait(1)
                    if frees_late and lane == index == 0:
                        pl.when(previous >= 0)(lambda: plgpu.barrier_arrive(ring.free.at[previous]))
            if not frees_late:
                plgpu.wgmma_wait(0)
                plgpu.barrier_arrive(ring.free.at[stage])
            return stage

        last = ring.each_step(unit, multiply_stage, jnp.int32(-1))
        sums = [acc[...] for acc in accs]
        if frees_late:
            plgpu.barrier_arrive(ring.free.at[last])
        return sums

    def multiply_unit(unit: Unit) -> None:
        lanes, staging = lanes_of(unit, worker), smem.results.at[worker]
        num_staged = staging.shape[0]
        finishers = [shared.finisher(refs, *lane) for lane in lanes]
        sums = mosaic.with_accumulators(partial(accumulate, unit), _LANES, BAND, plan.tile_rows)
        sums = [finish(acc) for finish, acc in zip(finishers, sums, strict=True)]
        for first in range(0, _LANES, num_parts):
            parts = sums[first : first + num_parts]
            result = refs.activation(*parts) if refs.activation else parts[0]
            for start in range(0, plan.tile_rows, num_staged):
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                mosaic.store_transposed(staging, result[:, start : start + num_staged])
                plgpu.commit_smem()
                tokens = pl.ds(unit.tile * plan.tile_rows + start, num_staged)
                plgpu.copy_smem_to_gmem(staging, out.at[unit.split, tokens, lanes[first][2]])

    persistent.run(plan.work, refs, ring, fetch, multiply_unit)
