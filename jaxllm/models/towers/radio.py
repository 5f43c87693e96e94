"""Nemotron Omni's image tower, RADIO: a plain ViT whose table of positions fits any grid."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.activations import squared_relu
from jaxllm.layers.linear import Linear, declare
from jaxllm.layers.norm import NormConfig, RMSNorm
from jaxllm.media.pixels import BICUBIC, CLIP_MEAN, CLIP_STD, NUM_CHANNELS
from jaxllm.media.processors.nemotron_omni import (
    MAX_PATCHES,
    MERGE,
    STEPS_PER_LEVEL,
    ImageProcessor,
)
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.towers import encoder
from jaxllm.models.towers.layers import Group, LayerNorm
from jaxllm.models.towers.patches import PatchTower, patch_buckets, pixel_values, sample_table
from jaxllm.models.towers.settings import MAX_LAYERS, divide, read_activation, read_pixels
from jaxllm.models.towers.tower import TowerSpec
from pallas_kernels.backend import Backend

_MIN_ROWS = 192  # the next bucket then holds the smallest pictures, of 256 rows or a few more


class Projector(encoder.MLP):
    """From either of Omni's towers to its language model."""

    def __init__(self, sizes: tuple[int, int, int], dtype: DTypeLike, bias: bool = False) -> None:
        super().__init__(sizes, dtype, squared_relu, bias, names=("linear1", "linear2"))
        self.norm = RMSNorm(sizes[0], NormConfig(1e-5), dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        return super().__call__(self.norm(x))


class ScaledBlock(encoder.Block):
    """transformers adds a gain to each half of a block, and saves it. NVIDIA's files have none."""

    def __init__(self, size: int, dtype: DTypeLike, **parts: Callable[..., jax.Array]) -> None:
        super().__init__(**parts)
        self.layer_scale1 = Group(lambda1=declare((size,), dtype))
        self.layer_scale2 = Group(lambda1=declare((size,), dtype))

    def __call__(self, x: jax.Array, patches: encoder.Patches) -> jax.Array:
        first_norm, attention, second_norm, mlp = (getattr(self, name) for name in self.names)
        x += self.layer_scale1.lambda1[...] * attention(first_norm(x), patches)
        return x + self.layer_scale2.lambda1[...] * mlp(second_norm(x))


class RadioTower(PatchTower):
    merge = MERGE

    def __init__(self, config: HFConfig, dtype: DTypeLike) -> None:
        # NVIDIA's config only names its ViT, whose sizes are these defaults.
        vision, text = config.section("vision_config"), config.language_model()
        if vision.flag("use_swiglu_ffn") or vision.get("vitdet_window_size"):
            raise InvalidArgumentError("use_swiglu_ffn and vitdet_window_size are not supported")
        check.choice("ps_version", config.get("ps_version", "v2"), ("v2",))
        check.number("downsample_ratio", config.get("downsample_ratio", 0.5), 1 / MERGE, 1 / MERGE)
        size, num_heads = vision.size("hidden_size", 1280), vision.size("num_attention_heads", 16)
        width = int(size * vision.positive("mlp_ratio", 4))
        eps = vision.positive("layer_norm_eps", 1e-6)
        dim = divide(size, num_heads, "hidden_size by num_attention_heads")
        self.block_sizes = encoder.BlockSizes(size, width, num_heads, dtype)
        self.patch_size = vision.size("patch_size", 16)
        self.table_side = vision.size("max_img_size", 2048) // self.patch_size
        num_leading = vision.size("num_cls_tokens", 3) + vision.size("num_registers", 7)
        self.patch_generator = Group(
            embedder=Linear(NUM_CHANNELS * self.patch_size**2, size, dtype),
            pos_embed=declare((1, self.table_side**2, size), dtype),
            cls_token=Group(token=declare((num_leading, size), dtype)),
        )
        activation = read_activation(vision, "hidden_act", "gelu")
        num_layers = vision.size("num_hidden_layers", 32, MAX_LAYERS)
        self.blocks = nnx.List(
            ScaledBlock(
                size,
                dtype,
                norm1=LayerNorm(size, eps, dtype),
                attn=encoder.SelfAttention(size, num_heads, dim, dtype, True, ("qkv", "proj")),
                norm2=LayerNorm(size, eps, dtype),
                mlp=encoder.MLP((size, width, size), dtype, activation),
            )
            for _ in range(num_layers)
        )
        # Megatron gives the tower a last norm if the language model predicts further tokens.
        has_norm = bool(text.get("num_nextn_predict_layers"))
        self.final_norm = LayerNorm(size, eps, dtype) if has_norm else None
        middle = config.size("projector_hidden_size", 4096)
        self.projector = Projector((size * MERGE**2, middle, text.size("hidden_size")), dtype)
        self.buckets = patch_buckets(_MIN_ROWS, MAX_PATCHES // MERGE**2, MERGE)

    def input_shapes(self, bucket: int) -> dict[str, jax.ShapeDtypeStruct]:
        shapes = super().input_shapes(bucket)
        return shapes | {"patches": jax.ShapeDtypeStruct(shapes["patches"].shape, jnp.int16)}

    def __call__(
        self, arrays: Mapping[str, jax.Array], size: jax.Array, backend: Backend
    ) -> jax.Array:
        front, places = self.patch_generator, arrays["places"]
        leading, table = front.cls_token.token[...], front.pos_embed[...][0]
        pixels = pixel_values(arrays).astype(table.dtype).reshape(len(places), -1, NUM_CHANNELS)
        x = front.embedder(pixels.mT.reshape(len(places), -1))
        # The table is stretched to a square on the picture's longer side.
        exact = jnp.maximum((places + 0.5) * self.table_side / (places.max() + 1) - 0.5, 0)
        x = jnp.concatenate([leading, x + sample_table(table, exact).astype(x.dtype)])
        x = encoder.run_blocks(self.blocks, x, encoder.Patches(backend, len(leading) + size))
        x = x[len(leading) :]
        x = x if self.final_norm is None else self.final_norm(x)
        return self.projector(x.reshape(len(x) // MERGE**2, -1))


def _build_processor(config: HFConfig, settings: HFConfig) -> ImageProcessor:
    patch_size = config.section("vision_config").size("patch_size", 16)
    levels = settings.get("norm_mean", CLIP_MEAN), settings.get("norm_std", CLIP_STD)
    pixels = read_pixels(settings, patch_size, BICUBIC, *levels)
    processor = ImageProcessor(
        pixels=replace(pixels, scale=tuple(x / STEPS_PER_LEVEL for x in pixels.scale)),
        context_patches=(settings.size("max_model_len", 16_384) - 4) * MERGE**2,
    )
    return processor.with_options(settings.fields)


_ENCODER = "vision_model.radio_model.model."
_HELD_AS = {
    "patch_generator.embedder": "embeddings.patch_projection",
    "patch_generator.pos_embed": "embeddings.position_embedding",
    "patch_generator.cls_token.token": "embeddings.cls_register_token",
    "blocks.": "encoder.layer.",
    "attn.proj": "attention.o_proj",
}


def _held_as(name: str) -> tuple[str, ...]:
    if not name.startswith(_ENCODER):
        return ()
    name = "vision_model." + name.removeprefix(_ENCODER)
    for published, held in _HELD_AS.items():
        name = name.replace(published, held)
    return tuple(dict.fromkeys(name.replace("attn.qkv", f"attention.{x}_proj") for x in "qkv"))


TOWER = TowerSpec(
    "image",
    "vision_config",
    RadioTower,
    _build_processor,
    {
        _ENCODER: "",
        "vision_projector.vision_final_layernorm.": "final_norm.",
        "mlp1.0.": "projector.norm.",
        "mlp1.1.": "projector.linear1.",
        "mlp1.3.": "projector.linear2.",
        # As transformers' model holds them.
        "vision_final_layernorm.": "final_norm.",
        "multi_modal_projector.layer_norm.": "projector.norm.",
        "multi_modal_projector.linear_1.": "projector.linear1.",
        "multi_modal_projector.linear_2.": "projector.linear2.",
    },
    unused=("patch_generator.video_embedder.",),
    gains=(".lambda1",),
    held_as=_held_as,
)
