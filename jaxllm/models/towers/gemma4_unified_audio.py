"""Gemma 4 12B has no audio encoder: one matrix embeds each token's run of samples."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.media.processors.gemma4_audio import MAX_SAMPLES, WaveProcessor
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.towers.gemma4_layers import Embedder
from jaxllm.models.towers.tower import Tower, TowerSpec
from pallas_kernels.backend import Backend


def _read_samples_per_row(config: HFConfig) -> int:
    return config.section("audio_config").size("audio_embed_dim", 640, MAX_SAMPLES)


class WaveTower(Tower):
    def __init__(self, config: HFConfig, dtype: DTypeLike) -> None:
        self.sizes = _read_samples_per_row(config), config.language_model().size("hidden_size")
        eps = readers.read_norm(config.section("audio_config")).eps
        self.embedder = Embedder(*self.sizes, eps, dtype)
        self.buckets = (-(-MAX_SAMPLES // self.sizes[0]),)

    def input_shapes(self, bucket: int) -> dict[str, jax.ShapeDtypeStruct]:
        return {"frames": jax.ShapeDtypeStruct((bucket, self.sizes[0]), jnp.float32)}

    def num_rows(self, bucket: int) -> int:
        return bucket

    def working_bytes(self, bucket: int) -> int:
        return 2 * 4 * bucket * sum(self.sizes)

    def __call__(
        self, arrays: Mapping[str, jax.Array], size: jax.Array, backend: Backend
    ) -> jax.Array:
        return self.embedder(arrays["frames"])


def _build_processor(config: HFConfig, settings: HFConfig) -> WaveProcessor:
    rate = settings.size("sampling_rate", 16_000)
    return WaveProcessor(sampling_rate=rate, samples_per_row=_read_samples_per_row(config))


TOWER = TowerSpec(
    "audio", "audio_config", WaveTower, _build_processor, {"model.embed_audio.": "embedder."}
)
