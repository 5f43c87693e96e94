"""Gemma 4 12B has no encoder: one matrix embeds each token's square of pixels."""

import math
from collections.abc import Mapping

import jax
from jax.typing import DTypeLike

from jaxllm.layers.linear import Linear, declare
from jaxllm.media.pixels import NUM_CHANNELS
from jaxllm.media.processor import Processor
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.towers import gemma4
from jaxllm.models.towers.gemma4_layers import Embedder
from jaxllm.models.towers.layers import LayerNorm
from jaxllm.models.towers.patches import pixel_values
from jaxllm.models.towers.tower import TowerSpec
from pallas_kernels.backend import Backend

_EPS = 1e-5  # of the three LayerNorms, whatever the config says


def _read_patch_size(config: HFConfig) -> int:
    return math.prod(gemma4.read_patch_sizes(config))


class UnifiedTower(gemma4.BudgetedTower):
    def __init__(self, config: HFConfig, dtype: DTypeLike) -> None:
        super().__init__(config, _read_patch_size(config), merge=1, bidirectional="vision")
        vision, in_size = config.section("vision_config"), self.patch_size**2 * NUM_CHANNELS
        size = vision.size("mm_embed_dim", 3840)
        self.patch_ln1 = LayerNorm(in_size, _EPS, dtype)
        self.patch_dense = Linear(in_size, size, dtype, bias=True)
        self.patch_ln2, self.pos_norm = LayerNorm(size, _EPS, dtype), LayerNorm(size, _EPS, dtype)
        table_size = self.read_table_size(vision, "mm_posemb_size", 1120)
        self.pos_embedding = declare((table_size, 2, size), dtype)
        out_size = config.language_model().size("hidden_size")
        self.embedder = Embedder(size, out_size, readers.read_norm(vision).eps, dtype)

    def working_bytes(self, bucket: int) -> int:
        return 4 * 4 * bucket * (self.patch_dense.in_size + self.patch_dense.out_size)

    def __call__(
        self, arrays: Mapping[str, jax.Array], size: jax.Array, backend: Backend
    ) -> jax.Array:
        table, (rows, columns) = self.pos_embedding[...], arrays["places"].T
        x = self.patch_ln1(pixel_values(arrays).astype(table.dtype))
        x = self.patch_ln2(self.patch_dense(x)) + (table[columns, 0] + table[rows, 1])
        return self.embedder(self.pos_norm(x))


def _build_processor(config: HFConfig, settings: HFConfig) -> Processor:
    return gemma4.read_processor(settings, _read_patch_size(config), merge=1)


TOWER = TowerSpec(
    "image",
    "vision_config",
    UnifiedTower,
    _build_processor,
    {
        "model.vision_embedder.": "",
        "model.embed_vision.embedding_projection.": "embedder.embedding_projection.",
        # As transformers' model holds them.
        "model.embed_vision.": "",
        "model.embed_vision.multimodal_embedder.": "embedder.",
    },
)
