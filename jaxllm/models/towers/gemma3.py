"""The tower of Gemma 3: SigLIP, an average over squares of patches, a norm and one matrix."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxllm._checks as check
from jaxllm.layers.linear import declare, precision_for
from jaxllm.layers.norm import NormConfig, RMSNorm
from jaxllm.media.pixels import BILINEAR
from jaxllm.media.processors.gemma3 import Gemma3Processor
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.towers.layers import Group
from jaxllm.models.towers.patches import group_squares
from jaxllm.models.towers.settings import divide, read_pixels
from jaxllm.models.towers.siglip import SiglipTower, patches_per_side, require_fit
from jaxllm.models.towers.tower import TowerSpec
from pallas_kernels.backend import Backend

_TEXT_SIZE = 2304  # where the config leaves it out


def _read_vision(config: HFConfig) -> HFConfig:
    vision = config.section("vision_config")
    return vision.with_defaults(hidden_size=768, num_attention_heads=12, patch_size=16)


def _read_num_rows(config: HFConfig) -> int:
    count = config.size("mm_tokens_per_image", 256)
    if math.isqrt(count) ** 2 != count:
        check.refuse("mm_tokens_per_image", "a square number", count)
    return count


class Gemma3Tower(SiglipTower):
    is_bidirectional = True

    def __init__(self, config: HFConfig, dtype: DTypeLike) -> None:
        vision, side = _read_vision(config), math.isqrt(_read_num_rows(config))
        merge = divide(patches_per_side(vision), side, "the patches of a side by its tokens")
        super().__init__(vision, merge, dtype)
        size, norm = vision.size("hidden_size"), NormConfig(self.post_layernorm.eps, offset=1)
        shape = size, config.language_model().size("hidden_size", _TEXT_SIZE)
        self.projector = Group(
            mm_soft_emb_norm=RMSNorm(size, norm, dtype),
            mm_input_projection_weight=declare(shape, dtype),
        )

    def __call__(
        self, arrays: Mapping[str, jax.Array], size: jax.Array, backend: Backend
    ) -> jax.Array:
        pooled = group_squares(self.encode(arrays, backend), self.merge).mean(1)
        normed = self.projector.mm_soft_emb_norm(pooled)
        weight = self.projector.mm_input_projection_weight[...]
        return jnp.matmul(normed, weight, precision=precision_for(weight))


def _build_processor(config: HFConfig, settings: HFConfig) -> Gemma3Processor:
    vision, size = _read_vision(config), settings.section("size")
    for name in ("height", "width"):
        require_fit(vision, name, size.size(name, 224))
    processor = Gemma3Processor(
        pixels=read_pixels(settings, vision.size("patch_size"), BILINEAR),
        side=size.size("height", 224),
        num_rows=_read_num_rows(config),
    )
    return processor.with_options(settings.fields)


_PATHS = {
    "vision_tower.vision_model.": "",
    "vision_tower.": "",
    "multi_modal_projector.": "projector.",
}
TOWER = TowerSpec(
    "image",
    "vision_config",
    Gemma3Tower,
    _build_processor,
    {outer + prefix: path for outer in ("", "model.") for prefix, path in _PATHS.items()},
    unused=("head.",),
)
