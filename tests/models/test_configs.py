"""Real models' configs give transformers' shapes, and no broken config gives a stack trace."""

import json
import random
from copy import deepcopy

import jax
import pytest
import torch
import transformers
from flax import nnx

from jaxllm import CheckpointError
from jaxllm.models import build_model, find_family
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.inspect import describe_fallbacks, kernel_obstacles, named_shapes
from tests.support.configs import CONFIG_FILES, DRAFT_CONFIGS
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import VARIANTS, make_variant
from tests.support.real_widths import full_config

_LENGTH, _ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"
BILLIONS = {
    "llama-3.1-8b": 8.0,
    "devstral-small-2": 23.6,
    "qwen2.5-7b": 7.6,
    "qwen3-30b-a3b": 30.5,
    "qwen3.6-27b": 26.9,
    "qwen3.6-35b-a3b": 34.7,
    "qwen3-coder-next": 79.7,
    "nemotron-3-nano": 31.6,
    "gemma-3-27b": 27.0,
    "gemma-4-26b-a4b": 25.2,
    "gemma-4-12b": 11.9,
    "gpt-oss-20b": 20.9,
    "llama-4-scout": 107.8,
}


def assert_shapes_match_transformers(fields):
    model = build_model(HFConfig(fields), "bfloat16")
    config = transformers.AutoConfig.for_model(**fields).get_text_config()
    with torch.device("meta"):
        expected = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    shapes = {name: spec.shape for name, spec in named_shapes(model).items()}
    shapes |= {copy: shapes[original] for copy, original in model.tied_weights().items()}
    assert shapes == {name: tuple(tensor.shape) for name, tensor in expected.items()}
    assert bool(model.tied_weights()) == config.tie_word_embeddings
    assert model.max_length == config.max_position_embeddings
    assert not kernel_obstacles(model)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIG_FILES)
def test_published_config(name):
    assert_shapes_match_transformers(deepcopy(CONFIG_FILES[name]["config.json"]))


@pytest.mark.parametrize("name", DRAFT_CONFIGS)
def test_a_published_draft_model_is_refused(name):
    with pytest.raises(CheckpointError, match="draft model"):
        build_model(HFConfig(DRAFT_CONFIGS[name]), "bfloat16")


@pytest.mark.parametrize(
    "names", ["LlamaForCausalLM", ["LLaMAForCausalLM"], ["Other", "FSDPLlamaForCausalLM"], []]
)
def test_other_spellings_of_an_architecture(names):
    config = HFConfig({"model_type": "llama", "architectures": names})
    assert find_family(config).model_types == ("llama",)


@pytest.mark.parametrize("inner", ["mistral", "ministral", "ministral3", None])
def test_a_shared_wrapper_goes_by_its_language_model(inner):
    config = HFConfig({"model_type": "mistral3", "text_config": {"model_type": inner}})
    assert find_family(config).model_types[0] == (inner or "mistral")


@pytest.mark.parametrize("inner", ["mistral4", "llama", ["mistral"]])
def test_another_language_model_in_that_wrapper_is_refused(inner):
    config = HFConfig({"model_type": "mistral3", "text_config": {"model_type": inner}})
    with pytest.raises(CheckpointError, match=r"text_config has the model_type.*hold mistral, "):
        find_family(config)


@pytest.mark.parametrize(
    ("changes", "length"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4, _ORIGINAL: 32_768}}, 131_072),
        ({_LENGTH: 1_010_000, "dual_chunk_attention_config": {_ORIGINAL: 262_144}}, 262_144),
    ],
    ids=["yarn", "dual chunks"],
)
def test_qwen2s_long_contexts(changes, length):
    config = HFConfig(full_config("qwen2.5-7b")).with_overrides(changes)
    assert build_model(config, "bfloat16").max_length == length


@pytest.mark.slow
@pytest.mark.parametrize("shape", BILLIONS)
def test_benchmark_shape(shape):
    model = assert_shapes_match_transformers(full_config(shape))
    assert round(sum(x.size for x in named_shapes(model).values()) / 1e9, 1) == BILLIONS[shape]


JUNK = [None, 0, -1, 1, 3, 2.5, float("nan"), True, "", "x", [], [None], [[1]], {}, {"a": {}}, ...]


@pytest.mark.slow
@pytest.mark.parametrize("variant", [name for name in VARIANTS if "wrapped" not in name])
def test_junk_in_any_field_is_refused_by_name_or_gives_a_model_that_runs(variant):
    fields = json.loads(make_variant(variant).config.to_json_string(use_diff=False))
    models, rng = [], random.Random(0)
    for name in fields:
        for junk in JUNK if IS_EXHAUSTIVE else rng.sample(JUNK, 2):
            broken = {
                key: value for key, value in (fields | {name: junk}).items() if value is not ...
            }
            try:
                model = build_model(HFConfig(broken), "float32")
            except CheckpointError:
                continue
            if type(fields[name]) is int:
                models.append(model)
    for model in rng.sample(models, 2):
        logits = jax.eval_shape(lambda model: model([1, 2, 3]), model)
        assert logits.shape == (3, model.vocab_size)


@pytest.mark.parametrize(
    ("shape", "changes", "message"),
    [
        ("qwen3.6-27b", {"linear_num_value_heads": 40}, "linear_num_key_heads must be a divisor"),
        ("qwen3.6-27b", {"layer_types": ["mamba"] * 64}, "layer_types must be one of"),
        ("qwen3-30b-a3b", {"num_experts_per_tok": 129}, "num_experts_per_tok must be.* to 128"),
        ("nemotron-3-nano", {"hybrid_override_pattern": "MX"}, "pattern must be.*'X'"),
        ("nemotron-3-nano", {"moe_latent_size": 1024}, "moe_latent_size"),
        ("nemotron-3-nano", {"time_step_limit": [5, 1]}, "end of time_step_limit"),
        ("nemotron-3-nano", {"time_step_limit": 5}, "time_step_limit must be a lowest"),
        ("nemotron-3-nano", {"n_group": 3}, "n_group must be"),
        ("llama-3.1-8b", {"architectures": ["LlamaForCausalLMEagle3"]}, "Eagle3.*draft model"),
        ("llama-3.1-8b", {"architectures": ["LlavaLlamaForCausalLM"]}, "Llava.*hf_overrides"),
        ("gemma-3-27b", {"rope_parameters": {"rope_type": "yarn"}}, "keyed by layer type"),
        ("gemma-3-27b", {"use_bidirectional_attention": True}, "embedding model"),
        ("gemma-4-26b-a4b", {"num_kv_shared_layers": 27}, "a layer of each type"),
        ("llama-4-scout", {"no_rope_layers": [1, 0]}, "no_rope_layers must be a list of 48"),
        ("qwen2.5-7b", {"is_causal": False}, "is_causal must be true"),
        ("devstral-small-2", {"is_causal": False}, "is_causal must be true"),
        ("devstral-small-2", {"rope_parameters": {"llama_4_scaling_beta": -1}}, "beta must be"),
        ("gemma-4-12b", {"use_bidirectional_attention": "all"}, "embedding model"),
        ("gpt-oss-20b", {"num_local_experts": 10**6}, "num_local_experts must be"),
        ("gpt-oss-20b", {"rope_scaling": {"type": "yarn", "factor": 1e9}}, "times rope's factor"),
        ("gpt-oss-20b", {"rope_scaling": {"type": "yarn", "factor": 5e-324}}, "factor must be"),
        ("qwen3.6-27b", {"linear_value_head_dim": 2**24}, "linear_value_head_dim must be"),
        ("llama-3.1-8b", {"num_attention_heads": 2**24}, "num_attention_heads must be"),
        ("llama-4-scout", {"text_config": "x"}, "text_config must be an object"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_would_be_misread_is_refused(shape, changes, message):
    with pytest.raises(CheckpointError, match=message):
        build_model(HFConfig(full_config(shape) | changes), "bfloat16")


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        ("gpt-oss-20b", "rope_parameters"),
        ("gpt-oss-20b", "rms_norm_eps"),
        ("qwen3-coder-next", "norm_topk_prob"),
        ("gemma-3-27b", "tie_word_embeddings"),
        ("llama-3.1-8b", "max_position_embeddings"),
    ],
)
def test_a_null_field_takes_the_familys_default(shape, name):
    absent = full_config(shape) | {"num_hidden_layers": 2}
    for dropped in (name, "rope_scaling"):
        absent.pop(dropped, None)
    built = [build_model(HFConfig(x), "float32") for x in (absent, absent | {name: None})]
    assert nnx.split(built[0]) == nnx.split(built[1])


@pytest.mark.parametrize(
    ("shape", "changes", "obstacle"),
    [
        ("qwen3-30b-a3b", {"moe_intermediate_size": 100}, "experts of 100 x 2048"),
        ("nemotron-3-nano", {"ssm_state_size": 256}, "state of 64 x 256"),
        ("llama-3.1-8b", {"head_dim": 1024}, "heads wider than 512"),
    ],
)
def test_sizes_that_no_kernel_takes_are_named(shape, changes, obstacle):
    assert obstacle in describe_fallbacks(
        build_model(HFConfig(full_config(shape) | changes), "float16")
    )


@pytest.mark.parametrize(
    "overrides", [{"num_hidden_layers": 4}, {"text_config": {"num_hidden_layers": 4}}]
)
def test_overrides_reach_a_wrapped_language_model(overrides):
    wrapper = HFConfig({"model_type": "qwen3_5", "text_config": full_config("qwen3.6-27b")})
    model = build_model(wrapper.with_overrides(overrides), "bfloat16")
    assert (len(model.model.layers), model.hidden_size) == (4, 5120)
