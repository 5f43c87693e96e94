"""Small models that hear as well as see, for `save_media_model`."""

from dataclasses import replace

import torch
import transformers

from tests.support.seeing import GEMMA4_SMALL, GEMMA4_UNIFIED
from tests.support.sounds import make_sound, sound_file
from tests.support.towers import MediaFamily
from tests.support.without_torchvision import image_processor

_TOWER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_GEMMA_WRITTEN = {"image": "<|image|>", "audio": "<|audio|>"}
_GEMMA_TOWER = _TOWER | {"subsampling_conv_channels": [16, 4], "output_proj_dims": 24}
_PARAKEET = _TOWER | {"intermediate_size": 40, "subsampling_conv_channels": 8, "num_mel_bins": 16}
_RADIO = _TOWER | {"patch_size": 4, "max_img_size": 40, "video_temporal_patch_size": 2}


def three_sounds():
    """The last is as long as the first. None has Omni's spare row, which a batch would change."""
    return [
        sound_file(make_sound(seconds, rate, seed, noise=0.01), rate, format)
        for seed, (seconds, rate, format) in enumerate(
            [(0.9, 44_100, "FLAC"), (0.45, 16_000, "WAV"), (0.9, 22_050, "WAV")]
        )
    ]


def _gemma4_processor(tokenizer):
    processor = GEMMA4_SMALL.make_processor(tokenizer)
    processor.feature_extractor = transformers.Gemma4AudioFeatureExtractor(feature_size=16)
    return processor


def omni_image_processor(**settings):
    """transformers' own, with the call that torchvision makes to resize floats."""
    make = image_processor("nemotron_h_omni", "NemotronH_Omni_Reasoning_V3ImageProcessor")
    make.resize = lambda _, x, size, resample: torch.nn.functional.interpolate(
        x, (size.height, size.width), mode="bicubic", antialias=True
    )
    return make(**settings)


def _omni_processor(tokenizer):
    from transformers.models.nemotron_h_omni import processing_nemotron_h_omni as omni

    levels = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.4, 0.3]}
    images = omni_image_processor(patch_size=4, min_num_patches=24, max_num_patches=160, **levels)
    sounds = transformers.ParakeetFeatureExtractor(feature_size=16)
    return omni.NemotronH_Omni_Reasoning_V3Processor(images, None, tokenizer, sounds)


# A second of sound has 25 tokens. The low cap on scores makes it matter.
GEMMA4_HEARING = replace(
    GEMMA4_SMALL,
    fields=GEMMA4_SMALL.fields | {"audio_config": _GEMMA_TOWER | {"attention_logit_cap": 3.0}},
    make_processor=_gemma4_processor,
    written=_GEMMA_WRITTEN,
)
GEMMA4_UNIFIED_HEARING = replace(
    GEMMA4_UNIFIED,
    fields=GEMMA4_UNIFIED.fields | {"audio_config": {"audio_embed_dim": 640}},
    written=_GEMMA_WRITTEN,
)
# A picture has 6 to 40 tokens, and a second of sound has 12.5.
NEMOTRON_OMNI = MediaFamily(
    "nemotron_h",
    "nemotron_h_omni",
    {
        "vision_config": _RADIO,
        "audio_config": _PARAKEET | {"projection_hidden_size": 24, "projection_bias": True},
        "vision_hidden_size": 32,
        "projector_hidden_size": 24,
    },
    _omni_processor,
    written={"image": "<image>", "audio": "<so_embedding>"},
    tokens={"image_token": "<image>", "audio_token": "<so_embedding>"},
    ids={"image_token_id": "<image>", "audio_token_id": "<so_embedding>"},
    more_tokens=("<img>", "</img>", "<so_start>", "<so_end>"),
)
HEARING = {
    "gemma4": GEMMA4_HEARING,
    "gemma4_unified": GEMMA4_UNIFIED_HEARING,
    "nemotron_omni": NEMOTRON_OMNI,
}

# What the towers read of the configs of Gemma 4 E2B and Nemotron-3-Nano-Omni.
_OMNI_NAME = "NemotronH_Nano_Omni_Reasoning_V3"
PUBLISHED = {
    "gemma4": {"text_config": {"hidden_size": 1536}, "audio_config": {"num_hidden_layers": 12}},
    "nemotron_omni": {
        "model_type": _OMNI_NAME,
        "architectures": [_OMNI_NAME],
        "llm_config": {"hidden_size": 2688},
        "vision_config": {"patch_size": 16, "args": {"model": "vit_huge_patch16_224"}},
        "sound_config": {"num_mel_bins": 128, "convolution_bias": False},
        "projector_hidden_size": 20480,
    },
}
