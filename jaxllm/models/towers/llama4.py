"""Llama 4's tower, which encodes one square tile at a time."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

import jaxllm._checks as check
from jaxllm.layers.linear import Linear, declare
from jaxllm.media.pixels import BILINEAR, NUM_CHANNELS, patch_places
from jaxllm.media.processors.llama4 import Llama4Processor
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.towers import encoder
from jaxllm.models.towers.layers import Group, LayerNorm
from jaxllm.models.towers.patches import PatchTower, group_squares
from jaxllm.models.towers.settings import MAX_LAYERS, divide, exact_gelu, read_pixels, read_theta
from jaxllm.models.towers.tower import TowerSpec
from pallas_kernels.backend import Backend

_EPS = 1e-5  # whatever the config says


def _read_sizes(config: HFConfig) -> tuple[int, int, int]:
    """The pixels along a patch, the patches along a tile, and those along a token."""
    vision = config.section("vision_config")
    patch_size, ratio = vision.size("patch_size", 14), vision.positive("pixel_shuffle_ratio", 0.5)
    side = divide(vision.size("image_size", 448, 4096), patch_size, "image_size by patch_size")
    if not (1 / ratio).is_integer() or side % (merge := int(1 / ratio)):
        check.refuse("pixel_shuffle_ratio", f"1 over a divisor of {side}", ratio)
    return patch_size, side, merge


class Llama4Tower(PatchTower):
    takes_places = False

    def __init__(self, config: HFConfig, dtype: DTypeLike) -> None:
        vision = config.section("vision_config")
        size, width = vision.size("hidden_size", 768), vision.size("intermediate_size", 5632)
        num_heads = vision.size("num_attention_heads", 16)
        head_dim = divide(size, num_heads, "hidden_size by num_attention_heads")
        self.head_dim, self.theta = head_dim, read_theta(vision, head_dim, 1e4)
        self.patch_size, self.side, self.merge = _read_sizes(config)
        self.buckets, num_tokens = (self.side**2,), self.side**2 + 1
        self.block_sizes = encoder.BlockSizes(size, width, num_heads, dtype)

        self.patch_embedding = Group(linear=Linear(NUM_CHANNELS * self.patch_size**2, size, dtype))
        self.class_embedding = declare((size,), dtype)
        self.positional_embedding_vlm = declare((num_tokens, size), dtype)
        self.layernorm_pre = LayerNorm(size, _EPS, dtype)
        layers = [
            encoder.Block(
                input_layernorm=LayerNorm(size, _EPS, dtype),
                self_attn=encoder.SelfAttention(size, num_heads, head_dim, dtype, bias=True),
                post_attention_layernorm=LayerNorm(size, _EPS, dtype),
                mlp=encoder.MLP((size, width, size), dtype, exact_gelu),
            )
            for _ in range(vision.size("num_hidden_layers", 34, MAX_LAYERS))
        ]
        self.model = Group(layers=nnx.List(layers))
        self.layernorm_post = LayerNorm(size, _EPS, dtype)

        middle, last = (vision.size(f"projector_{end}_dim", 4096) for end in ("input", "output"))
        adapter = encoder.MLP((size * self.merge**2, middle, last), dtype, exact_gelu, bias=False)
        self.vision_adapter = Group(mlp=adapter)
        out_size = config.language_model().size("hidden_size")
        self.projector = Group(linear_1=Linear(last, out_size, dtype))

    def input_shapes(self, bucket: int) -> dict[str, jax.ShapeDtypeStruct]:
        levels = jax.ShapeDtypeStruct((3, NUM_CHANNELS), jnp.float32)
        return super().input_shapes(bucket) | {"levels": levels}

    def working_bytes(self, bucket: int) -> int:
        return super().working_bytes(bucket + 1)  # with the class's token

    def __call__(
        self, arrays: Mapping[str, jax.Array], size: jax.Array, backend: Backend
    ) -> jax.Array:
        last = self.class_embedding[...][None]
        x = self.patch_embedding.linear(pixel_values(arrays).astype(last.dtype))
        x = self.layernorm_pre(jnp.concatenate([x, last]) + self.positional_embedding_vlm[...])
        # x comes first, and both count from 1, since 0 is the place of the class's token.
        places = np.pad(patch_places(self.side, self.side)[:, ::-1] + 1, ((0, 1), (0, 0)))
        angles = encoder.axial_angles(jnp.asarray(places), self.head_dim, self.theta)
        patches = encoder.Patches(backend, rotation=encoder.Rotation.by(angles, span=1))
        x = self.layernorm_post(encoder.run_blocks(self.model.layers, x, patches)[:-1])
        squares = group_squares(x, self.merge)
        adapted = self.vision_adapter.mlp(squares.reshape(len(squares), -1))
        return self.projector.linear_1(exact_gelu(adapted.astype(jnp.float32)).astype(x.dtype))


def pixel_values(arrays: Mapping[str, jax.Array]) -> jax.Array:
    """`[patch, (channel, y, x)]`. Llama 4 was trained on values that are computed in bfloat16."""

    def rounded(x: jax.Array) -> jax.Array:
        return lax.reduce_precision(x, 8, 7)  # XLA may drop a cast there and back

    patches, (factor, mean, std) = arrays["patches"], arrays["levels"]
    rescaled = rounded(patches.reshape(len(patches), -1, NUM_CHANNELS) * factor)
    values = rounded(rounded(rescaled - rounded(mean)) / rounded(std))
    return values.swapaxes(1, 2).reshape(patches.shape)


def _build_processor(config: HFConfig, settings: HFConfig) -> Llama4Processor:
    patch_size, side, merge = _read_sizes(config)
    size, tile_size = settings.section("size"), side * patch_size
    if {size.size("height", 336), size.size("width", 336)} != {tile_size}:
        check.refuse("the processor's size", f"the tower's image_size, {tile_size}", size.fields)
    unnormalized = read_pixels(settings.with_fields(do_normalize=False), patch_size, BILINEAR)
    processor = Llama4Processor(
        pixels=read_pixels(settings, patch_size, BILINEAR),
        rescale_factor=unnormalized.scale[0],
        tile_size=tile_size,
        rows_per_tile=(side // merge) ** 2,
    )
    return processor.with_options(settings.fields)


TOWER = TowerSpec(
    "image",
    "vision_config",
    Llama4Tower,
    _build_processor,
    {"vision_model.": "", "multi_modal_projector.": "projector."},
)
