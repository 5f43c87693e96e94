"""The packed matmul in Mosaic GPU, for Hopper: dense, or with an expert for each tile of tokens.

A block streams bands of 64 rows of weights past one tile of tokens. The weights are the wgmma's
left operand, which can come from registers. A dense matrix has too few bands to keep every SM
unpacking, so its columns are split among blocks too, and XLA adds the results.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import _mosaic as mosaic
from pallas_kernels._mosaic import Ref, Refs
from pallas_kernels.grouped_matmul.inputs import GroupedInputs
from pallas_kernels.packed_matmul import _shared as shared
from pallas_kernels.packed_matmul import registers
from pallas_kernels.packed_matmul.inputs import PackedInputs
from pallas_kernels.packed_matmul.packed import ROW_MULTIPLE as BAND
from pallas_kernels.packed_matmul.packed import Packed
from pallas_kernels.packed_matmul.words import RUN

_TALL_TILE = 64  # from here, the limit is how often the tokens are read again
_MAX_SPLITS = 16
_STAGE_BYTES = 222_000  # of an SM
_CHUNK = 64  # columns that are unpacked while the tensor cores take those before


@dataclass(frozen=True)
class _Plan:
    tile_rows: int
    depth: int  # columns in a stage
    num_bands: int  # in a block, for each part
    num_stages: int
    num_splits: int = 1


@partial(jax.jit, static_argnames="num_sms")
def multiply(inputs: PackedInputs, num_sms: int) -> jax.Array:
    x, weights, out_dtype = inputs.x, inputs.weights[None, None], jnp.dtype(inputs.out_dtype)
    tile_rows = shared.count_tile_rows(len(x))
    plan, num_tiles = _plan(weights, tile_rows), pl.cdiv(len(x), tile_rows)
    if tile_rows >= _TALL_TILE and num_tiles == 1:
        plan = _in_one_wave(plan, weights, num_sms)
    else:
        plan = _split(plan, weights, num_tiles, num_sms)
    sum_dtype = out_dtype if plan.num_splits == 1 else jnp.float32
    first, *others = _launch(plan, GroupedInputs(x, weights, None, None), sum_dtype)[:, : len(x)]
    # Unlike a reduction, this fuses with whatever reads it.
    return sum(others, first).astype(out_dtype)


@jax.jit
def multiply_grouped(inputs: GroupedInputs[Packed]) -> jax.Array:
    return _launch(_plan(inputs.weights, inputs.tile_rows), inputs, inputs.x.dtype)[0]


def _plan(weights: Packed, tile_rows: int) -> _Plan:
    (_, num_parts, out_size, _), width = weights.shape, weights.encoding.width
    is_tall = tile_rows >= _TALL_TILE
    depth = 128 if is_tall or width % 256 or _bytes_per_weight(weights) == 1 else 256
    num_bands = 2 if is_tall and num_parts == 1 and out_size > BAND else 1
    stage_bytes = depth * (
        num_parts * num_bands * BAND * _bytes_per_weight(weights) + 2 * tile_rows
    )
    # So that four blocks share an SM, or two with tall tiles.
    num_stages = max(2, min(6, int(49_152 * (1 + (tile_rows >= 32)) // stage_bytes)))
    return _Plan(tile_rows, depth, num_bands, num_stages)


def _bytes_per_weight(weights: Packed) -> float:
    return 2 * weights.words.shape[-1] / weights.encoding.width


def _in_one_wave(plan: _Plan, weights: Packed, num_sms: int) -> _Plan:
    """For one tall tile: as many blocks as the SMs hold at once, and no more."""
    on_one_sm, out_size = 3 if plan.tile_rows == _TALL_TILE else 2, weights.shape[2]
    num_bands = 2 if out_size > on_one_sm * num_sms * BAND else 1
    stage_bytes = plan.depth * (num_bands * BAND * _bytes_per_weight(weights) + 2 * plan.tile_rows)
    num_stages = max(2, int(_STAGE_BYTES // on_one_sm // stage_bytes))
    affordable = on_one_sm * num_sms // pl.cdiv(out_size, num_bands * BAND)
    num_splits = max(1, min(affordable, _MAX_SPLITS // 2, weights.encoding.width // plan.depth))
    return _Plan(plan.tile_rows, plan.depth, num_bands, num_stages, num_splits)


def _split(plan: _Plan, weights: Packed, num_tiles: int, num_sms: int) -> _Plan:
    num_blocks = num_tiles * pl.cdiv(weights.shape[2], plan.num_bands * BAND)
    num_steps = weights.encoding.width // plan.depth
    # An SM needs this many blocks to hide their waits, and a block costs this many steps more.
    fewest, overhead = 2, 1 + plan.tile_rows / 16

    def duration(count: int) -> float:
        on_one_sm = max(fewest, pl.cdiv(num_blocks * count, num_sms))
        return on_one_sm * (pl.cdiv(num_steps, count) + overhead)

    return replace(plan, num_splits=min(range(1, 1 + min(num_steps, _MAX_SPLITS)), key=duration))


def _launch(plan: _Plan, inputs: GroupedInputs[Packed], out_dtype: DTypeLike) -> jax.Array:
    """Gives `[split, row, out]`."""
    x, weights = inputs.x, inputs.weights
    _, num_parts, out_size, in_size = weights.shape
    # A copy reads zeros beyond its array, but only in whole tiles of 8 x 64, or in the first.
    padding = (0, -len(x) % 8 if len(x) > 8 else 0), (0, -in_size % _CHUNK)
    x = jnp.pad(x.astype(jnp.bfloat16), padding)
    num_lanes = num_parts * plan.num_bands
    buffers = shared.weight_buffers(weights, plan.num_stages, num_lanes, plan.depth)
    stages = mosaic.swizzled(x.dtype, plan.num_stages, plan.tile_rows, plan.depth)
    results = mosaic.swizzled(out_dtype, plan.num_bands, plan.tile_rows, BAND)
    return plgpu.kernel(
        partial(_kernel, plan),
        out_type=jax.ShapeDtypeStruct((plan.num_splits, len(x), out_size), out_dtype),
        scratch_types=(
            plgpu.RefUnion(stages, results),
            buffers,
            plgpu.Barrier(num_arrivals=1 + len(buffers) * num_lanes, num_barriers=plan.num_stages),
        ),
        grid=(
            plan.num_splits,
            pl.cdiv(out_size, plan.num_bands * BAND),
            pl.cdiv(len(x), plan.tile_rows),
        ),
        grid_names=("split", "band", "tile"),
        compiler_params=mosaic.OWN_BARRIERS,
        kernel_name="packed_matmul",
    )(replace(inputs, x=x))


def _kernel(
    plan: _Plan, refs: Refs, out: Ref, union: tuple[Ref, Ref], buffers: dict[str, Ref], ready: Ref
) -> None:
    x_ref, weights, bias, tile_experts = refs.x, refs.weights, refs.bias, refs.tile_experts
    (num_experts, num_parts, out_size, _), encoding = weights.shape, weights.encoding
    (x, results), depth, num_stages = union, plan.depth, plan.num_stages
    tile, split = lax.axis_index("tile"), lax.axis_index("split")
    expert = 0 if tile_experts is None else tile_experts[tile]
    tokens = pl.ds(tile * plan.tile_rows, plan.tile_rows)
    first_step, end = (
        mosaic.div(n * (encoding.width // depth), plan.num_splits) for n in (split, split + 1)
    )
    # The last block may overlap its neighbour, and then writes the same values again.
    first = jnp.minimum(lax.axis_index("band") * plan.num_bands, out_size // BAND - plan.num_bands)
    bands = [pl.ds((first + index) * BAND, BAND) for index in range(plan.num_bands)]
    lanes = [(expert, part, rows) for rows in bands for part in range(num_parts)]

    def fetch(step: jax.Array, stage: jax.Array | int) -> None:
        barrier = ready.at[stage]
        for lane, at in enumerate(lanes):
            for source, buffer, _ in shared.weight_sources(weights, buffers, at, step, depth):
                plgpu.copy_gmem_to_smem(source, buffer.at[stage, lane], barrier)
        plgpu.copy_gmem_to_smem(x_ref.at[tokens, pl.ds(step * depth, depth)], x.at[stage], barrier)

    def accumulate(*accs: Ref) -> list[jax.Array]:
        @pl.loop(first_step, end)
        def multiply_stage(step: jax.Array) -> None:
            stage = mosaic.rem(step - first_step, num_stages)
            plgpu.barrier_wait(ready.at[stage])
            for lane, acc in enumerate(accs):
                own = {name: buffer.at[stage, lane] for name, buffer in buffers.items()}
                operands = registers.operands(Packed(encoding, **own), depth)
                for start in range(0, depth, _CHUNK):
                    left = jnp.concatenate(list(islice(operands, _CHUNK // RUN)), axis=1)
                    right = x.at[stage, :, pl.ds(start, _CHUNK)].transpose((1, 0))
                    mosaic.start_product(acc, left, right)
                    plgpu.wgmma_wait(1)
            plgpu.wgmma_wait(0)

            @pl.when(step + num_stages < end)
            def refill() -> None:
                plgpu.commit_smem()
                fetch(step + num_stages, stage)

        return [acc[...] for acc in accs]

    def load_by_row(ref: Any, *index: Any) -> Any:
        if ref is None:
            return None
        return mosaic.load_untiled(ref.at[(expert, *index)], mosaic.BY_ROW).astype(jnp.float32)

    def compute() -> None:
        @pl.loop(first_step, jnp.minimum(first_step + num_stages, end))
        def fill(step: jax.Array) -> None:
            fetch(step, step - first_step)

        by_row = weights.row_scales, weights.row_divisors
        terms = [
            (*(load_by_row(ref, part, 0, rows) for ref in by_row), load_by_row(bias, part, rows))
            for _, part, rows in lanes
        ]
        accs = [plgpu.ACC((BAND, plan.tile_rows), jnp.float32)] * len(lanes)
        sums = pl.run_scoped(accumulate, *accs)
        sums = [_finish(acc, encoding.kind, *own) for acc, own in zip(sums, terms, strict=True)]
        plgpu.commit_smem()  # every warp has finished with `x`, whose place the results take
        for index, rows in enumerate(bands):
            parts = sums[index * num_parts : (index + 1) * num_parts]
            mosaic.store_transposed(
                results.at[index], refs.activation(*parts) if refs.activation else parts[0]
            )
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(results.at[index], out.at[split, tokens, rows])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    pl.when(expert < num_experts)(compute)


def _finish(acc: jax.Array, kind: str, scale: Any, divisor: Any, bias: Any) -> jax.Array:
    acc *= registers.result_factor(kind)
    if scale is not None:
        acc *= mosaic.per_row(scale, acc)
    if divisor is not None:
        acc *= mosaic.per_row(1 / divisor, acc)
    return acc if bias is None else acc + mosaic.per_row(bias, acc)
