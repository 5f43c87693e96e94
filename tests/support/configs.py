"""Configs with the traits of published ones, and copies of those if they are beside the clone.

The shapes under checkpoints/ are terse and flat. A published config wraps its language model,
spells out nulls and lists, has fields that we do not read, and names what it leaves unquantized
in its maker's own way.
"""

import json

import pytest

from tests.support.families import FULL, LINEAR, SLIDING
from tests.support.published import PUBLISHED_CONFIGS, STATIC_FP8
from tests.support.real_widths import full_config

_MODELOPT_FILE = "hf_quant_config.json"
_UNREAD = {"attention_dropout": 0.0, "initializer_range": 0.02, "use_cache": True}
_INNER = "model.language_model.layers"


def _flat(shape, *dropped, **fields):
    return {k: x for k, x in full_config(shape).items() if k not in dropped} | _UNREAD | fields


def _wrapped(model_type, architecture, text_config, **fields):
    return {
        "architectures": [f"{architecture}ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": {k: x for k, x in text_config.items() if k != "architectures"},
        "vision_config": {"hidden_size": 64},
        **fields,
    }


def _qwen3_5(shape, model_type, architecture):
    rope = {"rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.25}
    rope |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    types = [LINEAR, LINEAR, LINEAR, FULL] * (full_config(shape)["num_hidden_layers"] // 4)
    fields = {"rope_parameters": rope, "layer_types": types, "mtp_num_hidden_layers": 1}
    text = _flat(shape, "rope_theta", mlp_only_layers=[], **fields)
    return _wrapped(model_type, architecture, text, tie_word_embeddings=False)


_QWEN3 = _flat("qwen3-8b", rope_scaling=None, sliding_window=None, use_sliding_window=False)
_MISTRAL = _flat("qwen3-8b", model_type="mistral", architectures=None, sliding_window=None)
_QWEN3_5 = _qwen3_5("qwen3.6-27b", "qwen3_5", "Qwen3_5")
_QWEN3_5_MOE = _qwen3_5("qwen3.6-35b-a3b", "qwen3_5_moe", "Qwen3_5Moe")
_GEMMA4_TEXT = _flat(
    "gemma-4-26b-a4b",
    layer_types=([SLIDING] * 5 + [FULL]) * 5,
    use_bidirectional_attention="vision",
    rope_parameters={
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
)
_GEMMA4 = _wrapped("gemma4", "Gemma4", _GEMMA4_TEXT, audio_config=None, tie_word_embeddings=True)
_LLAMA4 = _wrapped("llama4", "Llama4", _flat("llama-4-scout", no_rope_layers=[], eos_token_id=[1]))
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}


def _modelopt(config, algorithm, is_in_config=False, **fields):
    """Its older releases write only a file of their own. Newer ones repeat it in other words."""
    own = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", **fields}
    if is_in_config:
        repeated = {"ignore" if k == "exclude_modules" else k: x for k, x in own.items()}
        config = config | {"quantization_config": repeated | {"quant_method": "modelopt"}}
    return {"config.json": config, _MODELOPT_FILE: {"quantization": own}}


def _mixed_precision(config, in_4_bits):
    """Every quantized module is listed."""
    by_type = {
        LINEAR: [f"linear_attn.{x}" for x in ("in_proj_qkv", "in_proj_z", "out_proj")],
        FULL: [f"self_attn.{x}_proj" for x in "qkvo"],
    }
    algorithms = {"lm_head": "W4A16_NVFP4"}
    for index, kind in enumerate(config["text_config"]["layer_types"]):
        algorithms |= {f"{_INNER}.{index}.{name}": "FP8" for name in by_type[kind]}
        algorithms |= {f"{_INNER}.{index}.mlp.{name}": "W4A16_NVFP4" for name in in_4_bits}
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    return _modelopt(
        config, "MIXED_PRECISION", True, quantized_layers=layers, exclude_modules=["mtp*"]
    )


def _alone(config, quantization=None):
    return {"config.json": config | ({"quantization_config": quantization} if quantization else {})}


_PROJECTIONS = ["gate_proj", "up_proj", "down_proj"]
_FP8_CHANNELS = {
    "targets": ["Linear"],
    "weights": {"type": "float", "num_bits": 8, "strategy": "channel", "group_size": None},
    "input_activations": {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True},
    "output_activations": None,
}
# By name, the fields of each file.
_LIKENESSES = {
    "like-qwen3-fp8": _alone(
        _QWEN3, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    ),
    "like-mistral": _alone(_MISTRAL),
    "like-mistral-small-3": _alone(_wrapped("mistral3", "Mistral3", _MISTRAL)),
    "like-devstral-2-fp8": _alone(
        _wrapped("mistral3", "Mistral3", _flat("devstral-small-2", sliding_window=None)), STATIC_FP8
    ),
    "like-qwen2.5-awq": _alone(
        _flat("qwen2.5-7b", sliding_window=131_072, use_sliding_window=False),
        {"quant_method": "awq", "version": "gemm", "modules_to_not_convert": None},
    ),
    "like-gemma-4-12b": _alone(_wrapped("gemma4_unified", "Gemma4Unified", _flat("gemma-4-12b"))),
    # Its vocabulary and its length are the family's defaults.
    "like-gemma-3": _alone(
        _wrapped("gemma3", "Gemma3", _flat("gemma-3-27b", "vocab_size", "max_position_embeddings"))
    ),
    "like-gpt-oss": _alone(
        _flat("gpt-oss-20b", rope_scaling=_YARN | {"truncate": False}, experts_per_token=4),
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    ),
    "like-llama-4-fp8": _alone(
        _LLAMA4,
        {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {"group_0": _FP8_CHANNELS},
            "ignore": ["vision_model.patch_embedding.linear", "language_model.lm_head"],
            "kv_cache_scheme": None,
            "sparsity_config": {},
            "transform_config": {},
        },
    ),
    "like-llama-fp8": _modelopt(_flat("llama-3.1-8b"), "FP8", exclude_modules=["lm_head"]),
    "like-nemotron-nvfp4": _modelopt(
        _flat("nemotron-3-nano"),
        "NVFP4",
        exclude_modules=[f"backbone.layers.{n}.mixer.{x}_proj" for n in range(52) for x in "qkvo"],
    ),
    "like-gemma-4-nvfp4": _modelopt(
        _GEMMA4,
        "NVFP4",
        is_in_config=True,
        exclude_modules=[
            "lm_head",
            *(f"{_INNER}.{n}.{x}*" for n in range(30) for x in ("mlp", "router", "self_attn")),
        ],
    ),
    "like-qwen3.6-nvfp4": _mixed_precision(_QWEN3_5, _PROJECTIONS),
    "like-qwen3.6-moe-nvfp4": _mixed_precision(
        _QWEN3_5_MOE, ["experts", *(f"shared_expert.{name}" for name in _PROJECTIONS)]
    ),
}
# A draft model may have its target's model_type, or none.
_DRAFT_LIKENESSES = {
    "like-eagle3": _flat("llama-3.1-8b", architectures=["LlamaForCausalLMEagle3"]),
    "like-dflash": _QWEN3 | {"architectures": ["DFlashDraftModel"], "block_size": 16},
    "like-a-speculator": {"architectures": ["Eagle3DraftModel"], "transformer_layer_config": {}},
}


def _read_copies():
    more = PUBLISHED_CONFIGS.with_name("more-configs")
    paths = [x for x in PUBLISHED_CONFIGS.rglob("*.json") if not x.name.endswith(_MODELOPT_FILE)]
    paths += [*more.rglob("*.config.json"), *more.glob("*.llm_config.json")]
    models = {}
    for path in sorted(paths):
        files = {"config.json": path, _MODELOPT_FILE: path.with_suffix(f".{_MODELOPT_FILE}")}
        models[path.stem] = {k: json.loads(x.read_text()) for k, x in files.items() if x.exists()}
    drafts = sorted([*more.glob("specforge--*.json"), *more.glob("*speculator*.json")])
    return models, {path.stem: json.loads(path.read_text()) for path in drafts}


_COPIES, _DRAFT_COPIES = _read_copies()
CONFIG_FILES, DRAFT_CONFIGS = _LIKENESSES | _COPIES, _DRAFT_LIKENESSES | _DRAFT_COPIES


def write_config_files(name, folder):
    if name not in CONFIG_FILES:
        pytest.skip("needs the copies of published configs")
    for file, fields in CONFIG_FILES[name].items():
        (folder / file).write_text(json.dumps(fields))
