"""Small models of Idefics 3, Qwen3.5 and Gemma 3, for `save_media_model`."""

from dataclasses import replace

import transformers

from tests.support.towers import MediaFamily

_SIGLIP = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "patch_size": 4,
}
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
_GEMMA_TOKENS = {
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
    tokens=_GEMMA_TOKENS,
    ids={f"{name}_index": token for name, token in _GEMMA_TOKENS.items()},
)
SEEING = {
    "idefics3": IDEFICS3,
    "smolvlm": replace(IDEFICS3, model_type="smolvlm"),
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": replace(QWEN3_5, variant="qwen3_5_moe", model_type="qwen3_5_moe"),
    "gemma3": GEMMA3,
}
