"""The tower of Idefics 3 and SmolVLM: SigLIP, a pixel shuffle and one matrix."""

from collections.abc import Mapping

import jax
from jax.typing import DTypeLike

from jaxllm.layers.linear import Linear
from jaxllm.media.pixels import LANCZOS
from jaxllm.media.processors.idefics3 import Idefics3Processor
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.towers.layers import Group
from jaxllm.models.towers.patches import group_squares
from jaxllm.models.towers.settings import read_pixels
from jaxllm.models.towers.siglip import SiglipTower, patches_per_side, require_fit
from jaxllm.models.towers.tower import TowerSpec
from pallas_kernels.backend import Backend


def _read_vision(config: HFConfig) -> HFConfig:
    vision = config.section("vision_config")
    return vision.with_defaults(hidden_size=1152, num_attention_heads=16, patch_size=32)


class Idefics3Tower(SiglipTower):
    def __init__(self, config: HFConfig, dtype: DTypeLike) -> None:
        super().__init__(vision := _read_vision(config), config.size("scale_factor", 2), dtype)
        joined = vision.size("hidden_size") * self.merge**2
        proj = Linear(joined, config.language_model().size("hidden_size"), dtype)
        self.connector = Group(modality_projection=Group(proj=proj))

    def __call__(
        self, arrays: Mapping[str, jax.Array], size: jax.Array, backend: Backend
    ) -> jax.Array:
        squares = group_squares(self.encode(arrays, backend), self.merge)
        return self.connector.modality_projection.proj(squares.reshape(len(squares), -1))


def _build_processor(config: HFConfig, settings: HFConfig) -> Idefics3Processor:
    vision, merge = _read_vision(config), config.size("scale_factor", 2)
    tile_size = settings.section("max_image_size").size("longest_edge", 364)
    require_fit(vision, "max_image_size", tile_size)
    processor = Idefics3Processor(
        pixels=read_pixels(settings, vision.size("patch_size"), LANCZOS),
        tile_size=tile_size,
        rows_per_tile=(patches_per_side(vision) // merge) ** 2,
    )
    return processor.with_options(settings.fields)


TOWER = TowerSpec(
    "image",
    "vision_config",
    Idefics3Tower,
    _build_processor,
    {"model.vision_model.": "", "model.connector.": "connector."},
)
