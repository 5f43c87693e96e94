"""Small models of the families that see, for `save_media_model`."""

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
_SIGLIP = _TOWER | {"patch_size": 4}
_GEMMA4_PATCHES = {"patch_size": 2}
_LEVELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.4, 0.3]}


def _idefics3_processor(tokenizer):
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    images = transformers.Idefics3ImageProcessorPil(**sizes, **_LEVELS)
    return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)


def _qwen_processor(tokenizer):
    size = {"shortest_edge": 16 * 16, "longest_edge": 96 * 96}
    images = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4, **_LEVELS)
    return transformers.Qwen3VLProcessor(images, tokenizer)


def _gemma3_processor(tokenizer):
    images = transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24}, **_LEVELS)
    return transformers.Gemma3Processor(images, tokenizer, image_seq_length=9)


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


# A picture has up to 5 tiles of 4 tokens.
IDEFICS3 = MediaFamily(
    "llama",
    "idefics3",
    {"vision_config": _SIGLIP | {"image_size": 16}, "scale_factor": 2, "pad_token_id": 0},
    _idefics3_processor,
    written={"image": "<image>"},
    tokens={"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"},
    ids={"image_token_id": "<image>"},
    more_tokens=(
        *("<global-img>", "<end_of_utterance>"),
        *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
    ),
)
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_heads": 4,
    "patch_size": 4,
    "num_position_embeddings": 25,
    "out_hidden_size": 48,
}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
# A token is 8 x 8 pixels, and a picture has 4 to 144 of them.
QWEN3_5 = MediaFamily(
    "qwen3_5",
    "qwen3_5",
    {"vision_config": _QWEN_TOWER},
    _qwen_processor,
    written={"image": "<|vision_start|><|image_pad|><|vision_end|>"},
    tokens=_QWEN_TOKENS,
    ids={f"{name}_id": token for name, token in _QWEN_TOKENS.items()},
    text_fields={"rope_parameters": _MROPE | {"mrope_section": [3, 3, 2]}},
)
_GEMMA3_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
GEMMA3 = MediaFamily(
    "gemma3",
    "gemma3",
    {"vision_config": _SIGLIP | {"image_size": 24}, "mm_tokens_per_image": 9},
    _gemma3_processor,
    written={"image": "<start_of_image>"},
    tokens=_GEMMA3_TOKENS,
    ids={f"{name}_index": token for name, token in _GEMMA3_TOKENS.items()},
)
_GEMMA4_TOKENS = {
    **{"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"},
    **{"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
}
_GEMMA4_TOWER = _TOWER | _GEMMA4_PATCHES | {"num_key_value_heads": 4, "head_dim": 12}
# A picture has about 60 tokens, which is three times the window.
GEMMA4 = MediaFamily(
    "gemma4",
    "gemma4",
    {"vision_config": _GEMMA4_TOWER | {"standardize": True}},
    _gemma4_processor,
    written={"image": "<|image|>"},
    tokens=_GEMMA4_TOKENS,
    ids={"image_token_id": "<|image|>", "audio_token_id": "<|audio|>"},
    more_tokens=("<|video|>",),
    text_fields={"use_bidirectional_attention": "vision"},
)
GEMMA4_SMALL = replace(
    GEMMA4,
    variant="gemma4-small",
    fields={"vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True}},
    text_fields={},
)
GEMMA4_UNIFIED = replace(
    GEMMA4,
    variant="gemma4_unified",
    model_type="gemma4_unified",
    fields={"vision_config": _GEMMA4_PATCHES | {"mm_embed_dim": 20, "output_proj_dims": 20}},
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
    "idefics3": IDEFICS3,
    "smolvlm": replace(IDEFICS3, model_type="smolvlm"),
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": replace(QWEN3_5, variant="qwen3_5_moe", model_type="qwen3_5_moe"),
    "gemma3": GEMMA3,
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
