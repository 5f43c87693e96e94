"""Configs of heads at real widths."""

import json

from tests.support.real_widths import SHAPES, cut_down_config, full_config

EAGLE3 = json.loads((SHAPES / "qwen3-8b-eagle3-shape/eagle3/config.json").read_text())
SPECULATOR = {
    "speculators_model_type": "eagle3",
    "speculators_config": {"proposal_methods": [{"speculative_tokens": 3}]},
    "transformer_layer_config": EAGLE3,
}
DFLASH = full_config("qwen3-8b") | {
    "architectures": ["DFlashDraftModel"],
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 2048,
    "num_target_layers": 36,
    "block_size": 16,
    "dflash_config": {"mask_token_id": 151_669, "target_layer_ids": [0, 1, 2]},
}
_NARROW = {"hidden_size": 1024, "intermediate_size": 8192, "enable_moe_block": False}
_NARROW |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = full_config("gemma-4-26b-a4b")
ASSISTANT = {
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": _GEMMA4["hidden_size"],
    "text_config": _GEMMA4 | _NARROW,
}

_SHORT_QWEN3 = full_config("qwen3-8b") | {"num_hidden_layers": 3}
_SHORT_GEMMA4 = _GEMMA4 | {name: _NARROW[name] for name in ("num_hidden_layers", "layer_types")}
# The method, a target with few layers, and the draft.
REAL_HEADS = {
    "mtp-qwen3_5": ("mtp", cut_down_config("qwen3_5-quantized"), None),
    "mtp-qwen3_next": ("mtp", cut_down_config("qwen3_next"), None),
    "mtp-nemotron_h": (
        "mtp",
        cut_down_config("nemotron_h") | {"num_nextn_predict_layers": 1},
        None,
    ),
    "assistant": ("mtp", _SHORT_GEMMA4, ASSISTANT),
    "eagle3": ("eagle3", _SHORT_QWEN3, EAGLE3),
    "dflash": ("dflash", _SHORT_QWEN3, DFLASH | {"num_target_layers": 3}),
}
