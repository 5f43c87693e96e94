"""The tower of Qwen3.5 and Qwen3.6: any grid of patches, with learnt positions and 2-D rope."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.linear import declare
from jaxllm.media.pixels import BICUBIC, CLIP_MEAN, CLIP_STD, NUM_CHANNELS
from jaxllm.media.processors.qwen3_5 import MAX_PATCHES, QwenProcessor
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.towers import encoder
from jaxllm.models.towers.layers import Group, LayerNorm
from jaxllm.models.towers.patches import PatchProjection, PatchTower, patch_buckets, sample_table
from jaxllm.models.towers.settings import (
    MAX_LAYERS,
    divide,
    exact_gelu,
    read_activation,
    read_pixels,
)
from jaxllm.models.towers.tower import TowerSpec
from pallas_kernels.backend import Backend

_EPS, _MIN_ROWS = 1e-6, 64
_ATTENTION, _MLP = ("qkv", "proj"), ("linear_fc1", "linear_fc2")


def _read_vision(config: HFConfig) -> HFConfig:
    vision = config.section("vision_config")
    return vision.with_defaults(patch_size=16, spatial_merge_size=2, temporal_patch_size=2)


class Merger(encoder.MLP):
    """Makes one row of each run of `count` patches."""

    def __init__(self, size: int, count: int, out_size: int, dtype: DTypeLike) -> None:
        super().__init__((size * count, size * count, out_size), dtype, exact_gelu, names=_MLP)
        self.norm, self.count = LayerNorm(size, _EPS, dtype), count

    def __call__(self, x: jax.Array) -> jax.Array:
        return super().__call__(self.norm(x).reshape(len(x) // self.count, -1))


class QwenTower(PatchTower):
    def __init__(self, config: HFConfig, dtype: DTypeLike) -> None:
        vision = _read_vision(config)
        if vision.get("deepstack_visual_indexes"):
            raise InvalidArgumentError("deepstack_visual_indexes is not supported")
        size, width = vision.size("hidden_size", 1152), vision.size("intermediate_size", 4304)
        num_heads, self.patch_size = vision.size("num_heads", 16), vision.size("patch_size")
        self.head_dim = dim = 4 * divide(size, 4 * num_heads, "hidden_size by 4 * num_heads")
        self.theta = vision.section("rope_parameters").positive("rope_theta", 1e4)
        self.block_sizes = encoder.BlockSizes(size, width, num_heads, dtype)
        activation = read_activation(vision, "hidden_act", "gelu_pytorch_tanh")
        kernel = size, NUM_CHANNELS, vision.size("temporal_patch_size"), *[self.patch_size] * 2
        self.patch_embed = Group(proj=PatchProjection(kernel, dtype, bias=True))
        table = declare((vision.size("num_position_embeddings", 2304), size), dtype)
        self.pos_embed = Group(weight=table)
        self.blocks = nnx.List(
            encoder.Block(
                norm1=LayerNorm(size, _EPS, dtype),
                attn=encoder.SelfAttention(size, num_heads, dim, dtype, True, _ATTENTION),
                norm2=LayerNorm(size, _EPS, dtype),
                mlp=encoder.MLP((size, width, size), dtype, activation, names=_MLP),
            )
            for _ in range(vision.size("depth", 27, MAX_LAYERS))
        )
        out_size = vision.size("out_hidden_size", 3584)
        if out_size != (hidden := config.language_model().size("hidden_size")):
            raise InvalidArgumentError(
                f"out_hidden_size is {out_size}, and not the text's {hidden}"
            )
        self.merge = vision.size("spatial_merge_size")
        self.merger = Merger(size, self.merge**2, out_size, dtype)
        self.buckets = patch_buckets(_MIN_ROWS, MAX_PATCHES // self.merge**2, self.merge)

    def __call__(
        self, arrays: Mapping[str, jax.Array], size: jax.Array, backend: Backend
    ) -> jax.Array:
        x, places = self.patch_embed.proj(arrays), arrays["places"]
        x += _interpolate(self.pos_embed.weight[...], places).astype(x.dtype)
        rotation = encoder.Rotation.by(encoder.axial_angles(places, self.head_dim, self.theta))
        patches = encoder.Patches(backend, size, rotation)
        return self.merger(encoder.run_blocks(self.blocks, x, patches))


def _interpolate(table: jax.Array, places: jax.Array) -> jax.Array:
    """Stretches a square table bilinearly, so that its corners are those of the picture."""
    last = math.isqrt(len(table)) - 1
    return sample_table(table, places * last / jnp.maximum(places.max(0), 1))


def _build_processor(config: HFConfig, settings: HFConfig) -> QwenProcessor:
    vision = _read_vision(config)
    pixels = read_pixels(settings, vision.size("patch_size"), BICUBIC, CLIP_MEAN, CLIP_STD)
    processor = QwenProcessor(pixels=pixels, merge=vision.size("spatial_merge_size"))
    return processor.with_options(settings.fields)


TOWER = TowerSpec(
    "image", "vision_config", QwenTower, _build_processor, {"model.visual.": "", "visual.": ""}
)
