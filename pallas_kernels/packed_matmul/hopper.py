"""The dense packed matmul for few tokens, in Mosaic GPU for Hopper.

A block streams bands of 64 rows of weights past a tile of tokens. The weights are the wgmma's left
operand, which can come from registers. A matrix has too few bands to keep every SM unpacking, so
its columns are split among blocks too, and XLA adds the results. For batch invariance, the tokens
are split in their place.
"""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _mosaic as mosaic
from pallas_kernels._mosaic import Ref, Refs
from pallas_kernels.grouped_matmul.inputs import GroupedInputs
from pallas_kernels.packed_matmul import _shared as shared
from pallas_kernels.packed_matmul.inputs import PackedInputs
from pallas_kernels.packed_matmul.packed import ROW_MULTIPLE as BAND
from pallas_kernels.packed_matmul.packed import Packed

_TALL_TILE = 64  # from here, the limit is how often the tokens are read again
_MAX_SPLITS, _MAX_STAGES = 16, 8
_STAGE_BYTES = 222_000  # of an SM


@dataclass(frozen=True)
class _Plan:
    tile_rows: int
    depth: int  # columns in a stage
    num_bands: int  # in a block
    num_stages: int
    num_splits: int
    num_tiles: int = 1


@partial(jax.jit, static_argnames=("num_sms", "may_split"))
def multiply(inputs: PackedInputs, num_sms: int, may_split: bool) -> jax.Array:
    x, weights = shared.padded_for_copies(inputs.x), inputs.weights[None, None]
    plan = (_plan_split if may_split else _plan_unsplit)(weights, len(x), num_sms)
    tile_rows, out_size = plan.tile_rows, weights.shape[2]
    grid = {"split": plan.num_splits, "band": pl.cdiv(out_size, plan.num_bands * BAND)}
    grid |= {"tile": plan.num_tiles} if plan.num_tiles > 1 else {}
    sum_dtype = jnp.dtype(inputs.out_dtype if plan.num_splits == 1 else jnp.float32)
    buffers = shared.weight_buffers(weights, plan.num_stages, plan.num_bands, plan.depth)
    stages = mosaic.swizzled(x.dtype, plan.num_stages, tile_rows, plan.depth)
    results = mosaic.swizzled(sum_dtype, plan.num_bands, tile_rows, BAND)
    num_copies = 1 + len(buffers) * plan.num_bands
    sums = plgpu.kernel(
        partial(_kernel, plan),
        out_type=jax.ShapeDtypeStruct((plan.num_splits, len(x), out_size), sum_dtype),
        scratch_types=(
            plgpu.RefUnion(stages, results),
            buffers,
            plgpu.Barrier(num_arrivals=num_copies, num_barriers=plan.num_stages),
        ),
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=mosaic.OWN_BARRIERS,
        kernel_name="packed_matmul",
    )(GroupedInputs(x, weights, None, None))
    return mosaic.add_splits(sums[:, : len(inputs.x)]).astype(inputs.out_dtype)


def _plan_split(weights: Packed, num_tokens: int, num_sms: int) -> _Plan:
    tile_rows = shared.count_tile_rows(num_tokens)
    return (_plan_tall if tile_rows >= _TALL_TILE else _plan_short)(weights, tile_rows, num_sms)


def _plan_unsplit(weights: Packed, num_tokens: int, num_sms: int) -> _Plan:
    """Tiles shrink while SMs are idle, and a block with an SM to itself copies further ahead."""
    tile_rows, num_bands = shared.count_tile_rows(num_tokens), weights.shape[2] // BAND
    while tile_rows > 16 and pl.cdiv(num_tokens, tile_rows // 2) * num_bands <= num_sms:
        tile_rows //= 2
    plan, num_tiles = _plan_split(weights, tile_rows, num_sms), pl.cdiv(num_tokens, tile_rows)
    on_one_sm = pl.cdiv(num_tiles * pl.cdiv(num_bands, plan.num_bands), num_sms)
    stage_bytes = plan.depth * (plan.num_bands * BAND * weights.bytes_per_value + 2 * tile_rows)
    affordable = int(0.8 * _STAGE_BYTES / on_one_sm / stage_bytes)  # scales take the rest
    num_stages = max(plan.num_stages, min(affordable, _MAX_STAGES))
    return replace(plan, num_stages=num_stages, num_splits=1, num_tiles=num_tiles)


def _plan_short(weights: Packed, tile_rows: int, num_sms: int) -> _Plan:
    width, num_blocks = weights.encoding.width, weights.shape[2] // BAND
    depth = 128 if width % 256 or weights.bytes_per_value == 1 else 256
    stage_bytes = depth * (BAND * weights.bytes_per_value + 2 * tile_rows)
    # So that four blocks share an SM, or two with tiles of 32.
    num_stages = max(2, min(6, int(49_152 * (1 + (tile_rows >= 32)) // stage_bytes)))
    # An SM needs this many blocks to hide their waits, and a block costs this many steps more.
    fewest, overhead, num_steps = 2, 1 + tile_rows / 16, width // depth

    def duration(count: int) -> float:
        on_one_sm = max(fewest, pl.cdiv(num_blocks * count, num_sms))
        return on_one_sm * (pl.cdiv(num_steps, count) + overhead)

    num_splits = min(range(1, 1 + min(num_steps, _MAX_SPLITS)), key=duration)
    return _Plan(tile_rows, depth, 1, num_stages, num_splits)


def _plan_tall(weights: Packed, tile_rows: int, num_sms: int) -> _Plan:
    """As many blocks as the SMs hold at once, and no more."""
    on_one_sm, out_size, depth = 3 if tile_rows == _TALL_TILE else 2, weights.shape[2], 128
    num_bands = 2 if out_size > on_one_sm * num_sms * BAND else 1
    stage_bytes = depth * (num_bands * BAND * weights.bytes_per_value + 2 * tile_rows)
    num_stages = max(2, int(_STAGE_BYTES // on_one_sm // stage_bytes))
    affordable = on_one_sm * num_sms // pl.cdiv(out_size, num_bands * BAND)
    num_splits = max(1, min(affordable, _MAX_SPLITS // 2, weights.encoding.width // depth))
    return _Plan(tile_rows, depth, num_bands, num_stages, num_splits)


def _kernel(
    plan: _Plan, refs: Refs, out: Ref, union: tuple[Ref, Ref], buffers: dict[str, Ref], ready: Ref
) -> None:
    weights, encoding, split = refs.weights, refs.weights.encoding, lax.axis_index("split")
    (x, results), depth, num_stages = union, plan.depth, plan.num_stages
    first_token = lax.axis_index("tile") * plan.tile_rows if plan.num_tiles > 1 else jnp.int32(0)
    tokens, num_bands = pl.ds(first_token, plan.tile_rows), weights.shape[2] // BAND
    first_step, end = (
        mosaic.div(n * (encoding.width // depth), plan.num_splits) for n in (split, split + 1)
    )
    # The last block may overlap its neighbour, and then writes the same values again.
    first = jnp.minimum(lax.axis_index("band") * plan.num_bands, num_bands - plan.num_bands)
    lanes = [(0, 0, pl.Slice((first + n) * BAND, BAND)) for n in range(plan.num_bands)]

    def fetch(step: jax.Array, stage: jax.Array | int) -> None:
        barrier = ready.at[stage]
        for lane, at in enumerate(lanes):
            for source, buffer, _ in shared.weight_sources(weights, buffers, at, step, depth):
                plgpu.copy_gmem_to_smem(source, buffer.at[stage, lane], barrier)
        plgpu.copy_gmem_to_smem(refs.x.at[tokens, pl.ds(step * depth, depth)], x.at[stage], barrier)

    def accumulate(*accs: Ref) -> list[jax.Array]:
        @pl.loop(first_step, end)
        def multiply_stage(step: jax.Array) -> None:
            stage = mosaic.rem(step - first_step, num_stages)
            plgpu.barrier_wait(ready.at[stage])
            for lane, acc in enumerate(accs):
                own = {name: buffer.at[stage, lane] for name, buffer in buffers.items()}
                for operands in shared.chunks(Packed(encoding, **own), x.at[stage]):
                    mosaic.start_product(acc, *operands)
                    plgpu.wgmma_wait(1)
            plgpu.wgmma_wait(0)

            @pl.when(step + num_stages < end)
            def refill() -> None:
                plgpu.commit_smem()
                fetch(step + num_stages, stage)

        return [acc[...] for acc in accs]

    @pl.loop(first_step, jnp.minimum(first_step + num_stages, end))
    def fill(step: jax.Array) -> None:
        fetch(step, step - first_step)

    finishers = [shared.finisher(refs, *lane) for lane in lanes]
    sums = mosaic.with_accumulators(accumulate, len(lanes), BAND, plan.tile_rows)
    plgpu.commit_smem()  # every warp has finished with `x`, whose place the results take
    for index, (_, _, rows) in enumerate(lanes):
        mosaic.store_transposed(results.at[index], finishers[index](sums[index]))
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(results.at[index], out.at[split, tokens, rows])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
