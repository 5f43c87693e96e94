"""Turns FP8 pages in shared memory into operands for a 16-bit wgmma.

They become float16 whatever the model's dtype: it holds every FP8 number exactly, and Hopper
converts two in one instruction, where bfloat16 would have to go through float32.
"""

from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._mosaic import Ref, load_tiled
from pallas_kernels.paged_attention.fp8 import FP8

OPERAND_DTYPE = jnp.float16

# A thread moves 8 channels at a time, and neighbouring threads take neighbouring rows. The
# swizzles then keep both the 8-byte loads and the 16-byte stores free of bank conflicts.
_EIGHT_CHANNELS = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 32), (16, 32), (8, 32), (8,))),
    warp_dims=(-7,),
    lane_dims=(-2, -3),
    vector_dim=-1,
)


def staging(part_dim: int, *shape: int) -> Any:
    """Shared memory that pages arrive in, to be read `part_dim` channels at a time."""
    swizzle = 64 if part_dim % 128 else 128
    transforms = (plgpu.TilingTransform((8, swizzle)), plgpu.SwizzleTransform(swizzle))
    return plgpu.SMEM(shape, FP8, transforms=transforms)


def convert(staged: Ref, operand: Ref) -> None:
    """No wgmma may still be reading `operand`. Afterwards one may, and `staged` may be refilled."""
    operand[...] = load_tiled(staged, _EIGHT_CHANNELS).astype(OPERAND_DTYPE)
    plgpu.commit_smem()
