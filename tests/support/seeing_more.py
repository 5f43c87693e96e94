"""Small models of Gemma 4, Mistral 3 and Llama 4, for `save_media_model`."""

from dataclasses import replace
from functools import partial

import transformers
from transformers.masking_utils import create_masks_for_generate
from transformers.models.gemma4_unified import modeling_gemma4_unified

from tests.support.towers import MediaFamily
from tests.support.without_torchvision import image_processor, whole_processor

_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_GEMMA_PATCHES = {"patch_size": 2}


def _unified_masks(**keywords):
    """Those that it has with a static cache, and that the other Gemma 4s and vLLM have.

    Its `forward` lets a picture see itself both ways in global layers too, and past the window.
    """
    if "block_sequence_ids" in keywords:
        return modeling_gemma4_unified.create_masks_for_vision_model(**keywords)
    return create_masks_for_generate(**keywords)


def _gemma4_processor(tokenizer, patch_size=2, max_soft_tokens=70):
    sizes = {"patch_size": patch_size, "max_soft_tokens": max_soft_tokens}
    images = transformers.Gemma4ImageProcessorPil(**sizes)
    sounds = transformers.Gemma4AudioFeatureExtractor()
    return whole_processor("gemma4", "Gemma4Processor")(sounds, images, tokenizer, None)


def _unified_processor(tokenizer, patch_size=2):
    modeling_gemma4_unified.create_masks_for_generate = _unified_masks
    make = image_processor("gemma4_unified", "Gemma4UnifiedImageProcessor")
    images = make(patch_size=patch_size, max_soft_tokens=70)
    sounds = transformers.Gemma4UnifiedAudioFeatureExtractor()
    make = whole_processor("gemma4_unified", "Gemma4UnifiedProcessor")
    return make(sounds, images, tokenizer, None)


def _pixtral_processor(tokenizer, patch_size=4, edge=44):
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": edge})
    make = whole_processor("pixtral", "PixtralProcessor")
    return make(images, tokenizer, patch_size, spatial_merge_size=2)


def _llama4_processor(tokenizer, patch_size=4, side=16):
    make = image_processor("llama4", "Llama4ImageProcessor")
    images = make(size={"height": side, "width": side}, max_patches=6)
    return whole_processor("llama4", "Llama4Processor")(images, tokenizer, patch_size)


_GEMMA_TOKENS = {
    **{"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"},
    **{"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
}
_GEMMA_TOWER = _TOWER | _GEMMA_PATCHES | {"num_key_value_heads": 4, "head_dim": 12}
# A picture has about 60 tokens, which is three times the window.
GEMMA4 = MediaFamily(
    "gemma4",
    "gemma4",
    {"vision_config": _GEMMA_TOWER | {"standardize": True}},
    _gemma4_processor,
    written={"image": "<|image|>"},
    tokens=_GEMMA_TOKENS,
    ids={"image_token_id": "<|image|>", "audio_token_id": "<|audio|>"},
    more_tokens=("<|video|>",),
    text_fields={"use_bidirectional_attention": "vision"},
)
GEMMA4_SMALL = replace(
    GEMMA4,
    variant="gemma4-small",
    fields={"vision_config": _GEMMA_TOWER | {"use_clipped_linears": True}},
    text_fields={},
)
GEMMA4_UNIFIED = replace(
    GEMMA4,
    variant="gemma4_unified",
    model_type="gemma4_unified",
    fields={"vision_config": _GEMMA_PATCHES | {"mm_embed_dim": 20, "output_proj_dims": 20}},
    make_processor=_unified_processor,
    text_fields={},
)
# A token is 8 x 8 pixels, and a picture has up to 6 x 6 of them.
MISTRAL3 = MediaFamily(
    "mistral",
    "mistral3",
    {
        "vision_config": _TOWER | {"patch_size": 4, "image_size": 100, "hidden_act": "silu"},
        "tie_word_embeddings": False,
    },
    _pixtral_processor,
    written={"image": "[IMG]"},
    tokens={"image_token": "[IMG]"},
    ids={"image_token_index": "[IMG]"},
    more_tokens=("[IMG_BREAK]", "[IMG_END]"),
)
MINISTRAL3 = replace(
    MISTRAL3,
    variant="ministral3",
    fields={
        "vision_config": _TOWER | {"patch_size": 4, "image_size": 44, "rope_theta": 50.0},
        "multimodal_projector_bias": True,
    },
)
_LLAMA4_TOWER = {
    **{"patch_size": 4, "image_size": 16, "rope_theta": 50.0},
    "intermediate_size": 128,  # transformers' adapter takes it for four times the hidden size
    **dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 24),
}
# A picture has up to 7 tiles of 4 tokens.
LLAMA4 = MediaFamily(
    "llama4",
    "llama4",
    {"vision_config": _TOWER | _LLAMA4_TOWER},
    _llama4_processor,
    written={"image": "<|image|>"},
    tokens={"image_token": "<|image|>"},
    ids={"image_token_index": "<|patch|>"},
    more_tokens=(
        *("<|patch|>", "<|image_start|>", "<|image_end|>"),
        *("<|tile_x_separator|>", "<|tile_y_separator|>"),
    ),
)
SEEING = {
    "gemma4": GEMMA4,
    "gemma4-small": GEMMA4_SMALL,
    "gemma4_unified": GEMMA4_UNIFIED,
    "mistral3": MISTRAL3,
    "ministral3": MINISTRAL3,
    "llama4": LLAMA4,
}


def _wide(size, width, num_heads, **fields):
    sizes = {"hidden_size": size, "intermediate_size": width, "num_attention_heads": num_heads}
    return {"vision_config": sizes | {"num_hidden_layers": 2} | fields}


_REAL_GEMMA = partial(_gemma4_processor, patch_size=16, max_soft_tokens=280)
# The wrapper's fields and the processor of the published towers, cut to two layers.
REAL_WIDTHS = {
    "gemma4": (
        _wide(1152, 4304, 16, num_key_value_heads=16, head_dim=72, standardize=True),
        _REAL_GEMMA,
    ),
    "gemma4-small": (_wide(768, 3072, 12, use_clipped_linears=True), _REAL_GEMMA),
    "gemma4_unified": (
        {"vision_config": {"mm_embed_dim": 3840}},
        partial(_unified_processor, patch_size=16),
    ),
    "mistral3": (
        _wide(1024, 4096, 16, patch_size=14, image_size=1540, hidden_act="silu"),
        partial(_pixtral_processor, patch_size=14, edge=1540),
    ),
    "llama4": (
        _wide(1408, 5632, 16, image_size=336, vision_output_dim=4096, rope_theta=10_000),
        partial(_llama4_processor, patch_size=14, side=336),
    ),
}
