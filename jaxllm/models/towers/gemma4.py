"""Gemma 4's tower for images: layers like those of its text, and an average of each square."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jaxllm._checks as check
from jaxllm.layers.linear import Linear, declare, split_heads
from jaxllm.layers.norm import NormConfig, RMSNorm
from jaxllm.media.pixels import BICUBIC, NUM_CHANNELS
from jaxllm.media.processors.gemma4 import TOKEN_BUDGETS, Gemma4Processor
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.towers import encoder
from jaxllm.models.towers.gemma4_layers import ClippedLinear, Embedder
from jaxllm.models.towers.layers import Group
from jaxllm.models.towers.patches import PatchTower, pixel_values
from jaxllm.models.towers.settings import MAX_LAYERS, read_activation, read_pixels, read_theta
from jaxllm.models.towers.tower import TowerSpec
from pallas_kernels.backend import Backend

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
}


def _clip_projections(layer: nnx.Module, vision: HFConfig) -> None:
    for name, child in list(nnx.iter_children(layer)):
        setattr(layer, str(name), ClippedLinear(child, vision.flag("use_clipped_linears")))


class Attention(encoder.SelfAttention):
    def __init__(self, vision: HFConfig, norm: NormConfig, dtype: DTypeLike) -> None:
        num_heads, head_dim = vision.size("num_attention_heads"), vision.size("head_dim")
        if (count := vision.size("num_key_value_heads", num_heads)) != num_heads:
            check.refuse("num_key_value_heads", f"num_attention_heads, {num_heads}", count)
        super().__init__(vision.size("hidden_size"), num_heads, head_dim, dtype, bias=False)
        _clip_projections(self, vision)
        self.q_norm, self.k_norm = RMSNorm(head_dim, norm, dtype), RMSNorm(head_dim, norm, dtype)
        self.v_norm = RMSNorm(head_dim, NormConfig(norm.eps, has_weight=False), dtype)

    def fuse(self) -> None:
        """Each projection has limits of its own."""

    def __call__(self, x: jax.Array, patches: encoder.Patches) -> jax.Array:
        q, k, v = (split_heads(part, self.head_dim) for part in self.project(x))
        attended = patches.attend(self.q_norm(q), self.k_norm(k), self.v_norm(v), scale=1.0)
        return getattr(self, self.output_name)(attended)


class MLP(encoder.GatedMLP):
    def __init__(self, vision: HFConfig, dtype: DTypeLike) -> None:
        sizes = vision.size("hidden_size"), vision.size("intermediate_size")
        activation = read_activation(vision, "hidden_activation", "gelu_pytorch_tanh")
        super().__init__(*sizes, dtype, activation)
        _clip_projections(self, vision)

    def fuse(self) -> None:
        """Each projection has limits of its own."""


class Layer(nnx.Module):
    def __init__(self, vision: HFConfig, dtype: DTypeLike) -> None:
        size, norm = vision.size("hidden_size"), readers.read_norm(vision)
        self.self_attn, self.mlp = Attention(vision, norm, dtype), MLP(vision, dtype)
        self.input_layernorm = RMSNorm(size, norm, dtype)
        self.post_attention_layernorm = RMSNorm(size, norm, dtype)
        self.pre_feedforward_layernorm = RMSNorm(size, norm, dtype)
        self.post_feedforward_layernorm = RMSNorm(size, norm, dtype)

    def __call__(self, x: jax.Array, patches: encoder.Patches) -> jax.Array:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), patches))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class BudgetedTower(PatchTower):
    """What both of Gemma 4's ways of seeing take: a picture of one of five sizes at most."""

    def __init__(self, config: HFConfig, patch_size: int, merge: int, bidirectional: str) -> None:
        """`bidirectional` is the default of `use_bidirectional_attention`."""
        self.patch_size, self.merge = patch_size, merge
        self.buckets = tuple(budget * merge**2 for budget in TOKEN_BUDGETS)
        # A null is a choice here.
        chosen = config.language_model().fields.get("use_bidirectional_attention", bidirectional)
        self.is_bidirectional = chosen == "vision"

    def read_table_size(self, vision: HFConfig, name: str, default: int) -> int:
        """A table of positions must reach along the longest strip of a picture."""
        return check.integer(name, vision.size(name, default), TOKEN_BUDGETS[-1] * self.merge)


class Gemma4Tower(BudgetedTower):
    def __init__(self, config: HFConfig, dtype: DTypeLike) -> None:
        vision = config.section("vision_config").with_defaults(**_DEFAULTS)
        super().__init__(config, *read_patch_sizes(config), bidirectional="")
        size, self.dtype = vision.size("hidden_size"), dtype
        width, num_heads = vision.size("intermediate_size"), vision.size("num_attention_heads")
        self.block_sizes = encoder.BlockSizes(size, 2 * width, num_heads, dtype)
        self.head_dim = vision.size("head_dim")
        self.theta = read_theta(vision, self.head_dim, 100)
        table_size = self.read_table_size(vision, "position_embedding_size", 10_240)
        self.patch_embedder = Group(
            input_proj=Linear(self.patch_size**2 * NUM_CHANNELS, size, dtype),
            position_embedding_table=declare((2, table_size, size), dtype),
        )
        num_layers = vision.size("num_hidden_layers", 16, MAX_LAYERS)
        self.encoder = Group(layers=nnx.List([Layer(vision, dtype) for _ in range(num_layers)]))
        self.standardizes = vision.flag("standardize")
        if self.standardizes:
            self.std_bias, self.std_scale = declare((size,), dtype), declare((size,), dtype)
        out_size = config.language_model().size("hidden_size")
        self.embed_vision = Embedder(size, out_size, readers.read_norm(vision).eps, dtype)

    def __call__(
        self, arrays: Mapping[str, jax.Array], size: jax.Array, backend: Backend
    ) -> jax.Array:
        places = arrays["places"][:, ::-1]  # x comes first
        table = self.patch_embedder.position_embedding_table[...]
        x = self.patch_embedder.input_proj((2 * pixel_values(arrays) - 1).astype(self.dtype))
        x = x + (table[0, places[:, 0]] + table[1, places[:, 1]])
        angles = encoder.axial_angles(places, self.head_dim, self.theta)
        patches = encoder.Patches(backend, size, encoder.Rotation.by(angles, self.head_dim // 4))
        x = encoder.run_blocks(self.encoder.layers, x, patches)
        # Until they are normalised, these may be beyond float16's range.
        squares = x.astype(jnp.float32).reshape(-1, self.merge**2, x.shape[-1])
        pooled = squares.mean(1) * x.shape[-1] ** 0.5
        if self.standardizes:
            pooled = (pooled - self.std_bias[...]) * self.std_scale[...]
        return self.embed_vision(pooled)


def read_patch_sizes(config: HFConfig) -> tuple[int, int]:
    """The pixels along a patch, and the patches along a token."""
    vision = config.section("vision_config")
    return vision.size("patch_size", 16, limit=64), vision.size("pooling_kernel_size", 3, limit=8)


def read_processor(settings: HFConfig, patch_size: int, merge: int) -> Gemma4Processor:
    settings = settings.with_defaults(do_normalize=False)
    pixels = read_pixels(settings, patch_size, BICUBIC, mean=(0, 0, 0), std=(1, 1, 1))
    return Gemma4Processor(pixels=pixels, merge=merge).with_options(settings.fields)


def _build_processor(config: HFConfig, settings: HFConfig) -> Gemma4Processor:
    return read_processor(settings, *read_patch_sizes(config))


TOWER = TowerSpec(
    "image",
    "vision_config",
    Gemma4Tower,
    _build_processor,
    {"model.vision_tower.": "", "model.embed_vision.": "embed_vision."},
)
