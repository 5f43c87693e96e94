"""Gemma 4 12B: a dense Gemma 4, whose wrapper embeds images and sound without towers."""

from jax.typing import DTypeLike

from jaxllm.models.decoder import CausalLM, Family
from jaxllm.models.families import gemma4
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.towers.gemma4_unified import TOWER
from jaxllm.models.towers.gemma4_unified_audio import TOWER as AUDIO_TOWER


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(max_position_embeddings=262_144, sliding_window=1024)
    # This class has neither experts nor embeddings for each layer, whatever its config says.
    config = config.with_fields(enable_moe_block=False, hidden_size_per_layer_input=0)
    return gemma4.build(config, dtype)


FAMILY = Family(
    build,
    ("gemma4_unified", "gemma4_unified_text"),
    ("Gemma4UnifiedForConditionalGeneration", "Gemma4UnifiedForCausalLM"),
    skipped=("model.vision_embedder.", "model.embed_vision.", "model.embed_audio."),
    parsers=gemma4.FAMILY.parsers,
    towers=(TOWER, AUDIO_TOWER),
)
