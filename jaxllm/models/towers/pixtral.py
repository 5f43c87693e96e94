"""Mistral 3's tower: Pixtral, which takes a picture of any shape, and its projector."""

import math
from collections.abc import Mapping

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

import jaxllm._checks as check
from jaxllm.layers.linear import Linear
from jaxllm.layers.norm import NormConfig, RMSNorm
from jaxllm.media.pixels import BICUBIC, CLIP_MEAN, CLIP_STD, NUM_CHANNELS
from jaxllm.media.processors.pixtral import PixtralProcessor
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.towers import encoder
from jaxllm.models.towers.layers import Group
from jaxllm.models.towers.patches import PatchProjection, PatchTower, patch_buckets
from jaxllm.models.towers.settings import (
    MAX_LAYERS,
    divide,
    read_activation,
    read_pixels,
    read_theta,
)
from jaxllm.models.towers.tower import TowerSpec
from pallas_kernels.backend import Backend

_NORM = NormConfig(1e-5)
_MIN_ROWS = 128


def _read_sizes(config: HFConfig) -> tuple[int, int, int]:
    """The pixels along a patch, the patches along a token, and the pixels along a picture."""
    vision, merge = config.section("vision_config"), config.size("spatial_merge_size", 2, limit=8)
    return vision.size("patch_size", 16, limit=64), merge, vision.size("image_size", 1024, 4096)


class Projector(encoder.MLP):
    def __init__(self, config: HFConfig, size: int, merge: int, dtype: DTypeLike) -> None:
        text, bias = config.language_model(), config.flag("multimodal_projector_bias")
        sizes = size, text.size("hidden_size"), text.size("hidden_size")
        activation = read_activation(config, "projector_hidden_act", "gelu")
        super().__init__(sizes, dtype, activation, bias, names=("linear_1", "linear_2"))
        # The norm has the language model's epsilon, whose default depends on its type.
        default = 1e-5 if text.get("model_type") == "ministral3" else 1e-6
        self.norm = RMSNorm(size, NormConfig(text.positive("rms_norm_eps", default)), dtype)
        self.merge = merge
        self.patch_merger = Group(merging_layer=Linear(size * merge**2, size, dtype))

    def __call__(self, x: jax.Array) -> jax.Array:
        squares = self.norm(x).reshape(-1, self.merge**2, x.shape[-1])
        by_channel = squares.swapaxes(1, 2).reshape(len(squares), -1)
        return super().__call__(self.patch_merger.merging_layer(by_channel))


class PixtralTower(PatchTower):
    def __init__(self, config: HFConfig, dtype: DTypeLike) -> None:
        vision = config.section("vision_config")
        if (chosen := config.get("vision_feature_layer", -1)) not in (-1, [-1]):
            check.refuse("vision_feature_layer", "-1", chosen)
        size, width = vision.size("hidden_size", 1024), vision.size("intermediate_size", 4096)
        num_heads = vision.size("num_attention_heads", 16)
        head_dim = divide(size, num_heads, "hidden_size by num_attention_heads")
        self.head_dim, self.theta = head_dim, read_theta(vision, head_dim, 1e4)
        self.block_sizes = encoder.BlockSizes(size, 2 * width, num_heads, dtype)
        self.patch_size, self.merge, max_edge = _read_sizes(config)
        max_rows = math.ceil(max_edge / (self.patch_size * self.merge)) ** 2
        self.buckets = patch_buckets(_MIN_ROWS, max_rows, self.merge)

        kernel = size, NUM_CHANNELS, self.patch_size, self.patch_size
        self.patch_conv = PatchProjection(kernel, dtype, bias=False)
        self.ln_pre = RMSNorm(size, _NORM, dtype)
        activation = read_activation(vision, "hidden_act", "gelu")
        layers = [
            encoder.Block(
                attention_norm=RMSNorm(size, _NORM, dtype),
                attention=encoder.SelfAttention(size, num_heads, head_dim, dtype, bias=False),
                ffn_norm=RMSNorm(size, _NORM, dtype),
                feed_forward=encoder.GatedMLP(size, width, dtype, activation),
            )
            for _ in range(vision.size("num_hidden_layers", 24, MAX_LAYERS))
        ]
        self.transformer = Group(layers=nnx.List(layers))
        self.projector = Projector(config, size, self.merge, dtype)

    def __call__(
        self, arrays: Mapping[str, jax.Array], size: jax.Array, backend: Backend
    ) -> jax.Array:
        # Rows have the even frequencies of the whole head, and columns the odd ones.
        places = arrays["places"] * np.array([1, self.theta ** (-2 / self.head_dim)], np.float32)
        rotation = encoder.Rotation.by(encoder.axial_angles(places, self.head_dim, self.theta))
        x = self.ln_pre(self.patch_conv(arrays))
        x = encoder.run_blocks(self.transformer.layers, x, encoder.Patches(backend, size, rotation))
        return self.projector(x)


def _build_processor(config: HFConfig, settings: HFConfig) -> PixtralProcessor:
    patch_size, merge, max_edge = _read_sizes(config)
    pixels = read_pixels(settings, patch_size, BICUBIC, CLIP_MEAN, CLIP_STD)
    processor = PixtralProcessor(pixels=pixels, merge=merge, max_edge=max_edge)
    return processor.with_options(settings.fields)


TOWER = TowerSpec(
    "image",
    "vision_config",
    PixtralTower,
    _build_processor,
    {
        f"{layout}{stored}": own
        for layout in ("", "model.")  # as it is published, and as transformers 5 holds it
        for stored, own in (("vision_tower.", ""), ("multi_modal_projector.", "projector."))
    },
)
