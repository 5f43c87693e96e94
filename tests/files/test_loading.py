"""Checkpoints as people really save them, and start-up errors that name their cause."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import jaxllm
from jaxllm import CheckpointError, EngineError, InvalidArgumentError
from pallas_kernels.window import NO_WINDOW
from tests.support.engine import capacity_of, handle_of
from tests.support.helpers import edit_json, generate, random_prompts, small_engine
from tests.support.scripted import TOKENIZER

HELLO = [{"role": "user", "content": "hi"}]
NORM, EMBEDDING, HEAD = "model.norm.weight", "model.embed_tokens.weight", "lm_head.weight"


def edit_tensors(folder, change):
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors |= change(tensors)
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, file)


def logits(folder, **keywords):
    model = jaxllm.load_model(folder, **{"dtype": "float32", "use_tqdm_on_load": False} | keywords)
    return np.asarray(model([1, 2, 3]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]},
            "GPT2LM.*llama.*mistral.*qwen3",
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, "unsupported architecture"),
        ({"model_type": ["llama"]}, "unsupported architecture"),
        ({"hidden_size": ...}, "hidden_size is missing"),
        ({"hidden_size": "48"}, "hidden_size must be an integer"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be"),
        ({"num_attention_heads": 0}, "num_attention_heads must be"),
        ({"num_key_value_heads": 4}, "a divisor of num_attention_heads, which is 6"),
        ({"head_dim": 15}, "head_dim must be even"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type must be.*longrope"),
        ({"rope_scaling": {"type": "llama3"}}, "factor is missing"),
        ({"rope_parameters": ..., "rope_theta": None}, "rope_theta must be"),
        ({"rope_scaling": {"factor": 8.0}}, "rope_type must be.*None"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "by layer type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized with awq, but none"),
        ({"eos_token_id": "</s>"}, "eos_token_id in config.json"),
        ({"intermediate_size": 96}, r"mlp.*has shape .*80.*implies .*96"),
        ({"num_hidden_layers": 3}, r"lacks 'model\.layers\.2"),
        ({"num_hidden_layers": 1}, r"holds 'model\.layers\.1"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_config_names_its_fault(own_folder, changes, message):
    edit_json(own_folder / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        small_engine(own_folder)


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", '{\n"a": 1,\n}', r"config\.json as JSON.*line"),
        ("config.json", "[]", "JSON object"),
        ("config.json", "", "config.json as JSON: it is empty"),
        pytest.param("config.json", "[" * 100_000, "as JSON", id="deep"),
        ("generation_config.json", '{"top_p": 7}', "generation_config.json: top_p"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("tokenizer.json", None, "skip_tokenizer_init"),
        ("tokenizer.json", '{"model": 1}', "not a tokenizer"),
        ("tokenizer_config.json", '{"chat_template": 5}', "chat_template"),
    ],
)
def test_a_bad_file_names_itself(own_folder, file_name, content, message):
    path = own_folder / file_name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(CheckpointError, match=message):
        small_engine(own_folder, skip_tokenizer_init=False)


def test_packed_weights_that_the_config_does_not_declare_are_refused(own_folder):
    edit_tensors(own_folder, lambda tensors: {NORM: tensors[NORM].to(torch.int8)})
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight' is int8"):
        logits(own_folder)


def test_the_index_says_which_files_count(own_folder, tiny_folder):
    shard, index = own_folder / "shard.safetensors", own_folder / "model.safetensors.index.json"
    (own_folder / "model.safetensors").rename(shard)
    save_file({"other": torch.zeros(1)}, own_folder / "consolidated.safetensors")
    index.write_text(json.dumps({"weight_map": {NORM: shard.name}}))
    np.testing.assert_array_equal(logits(own_folder), logits(tiny_folder))
    for name, message in (("gone.safetensors", "has no gone"), ("../x.safetensors", "own folder")):
        index.write_text(json.dumps({"weight_map": {NORM: shard.name, HEAD: name}}))
        with pytest.raises(CheckpointError, match=message):
            logits(own_folder)


def test_tied_weights_may_be_stored_under_either_name_or_both(own_folder):
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(8)}
    edit_tensors(own_folder, lambda tensors: {HEAD: tensors[EMBEDDING].clone(), **stale})
    expected = logits(own_folder)
    edit_json(own_folder / "config.json", tie_word_embeddings=True)
    np.testing.assert_array_equal(logits(own_folder), expected)
    edit_tensors(own_folder, lambda _: {EMBEDDING: None})
    np.testing.assert_array_equal(logits(own_folder), expected)


def test_a_tokenizer_saved_with_truncation_and_padding(own_folder):
    tokenizer = type(TOKENIZER).from_str(TOKENIZER.to_str())
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(own_folder / "tokenizer.json"))
    with small_engine(own_folder) as llm:
        assert generate(llm, "abcdefgh")[0].prompt_token_ids == TOKENIZER.encode("abcdefgh").ids


def test_tokenizer_and_template_can_come_from_elsewhere(own_folder, tiny_folder, tmp_path):
    (own_folder / "tokenizer.json").unlink()
    (tmp_path / "template").write_text("<{{ messages[0].content }}>")
    keywords = {"tokenizer": str(tiny_folder), "chat_template": tmp_path / "template"}
    with small_engine(own_folder, skip_tokenizer_init=False, **keywords) as llm:
        assert llm.chat(HELLO)[0].prompt == "<hi>"


def test_named_templates(own_folder):
    named = [{"name": name, "template": f"{{{{ '{name}' }}}}"} for name in ("tool_use", "default")]
    edit_json(own_folder / "tokenizer_config.json", chat_template=named)
    with small_engine(own_folder) as llm:
        assert llm.chat(HELLO)[0].prompt == "default"
        assert llm.chat(HELLO, tools=[{"type": "function"}])[0].prompt == "tool_use"


def test_dummy_weights_need_only_a_config(tiny_folder, tmp_path):
    shutil.copy(tiny_folder / "config.json", tmp_path)
    first, again, other = (logits(tmp_path, load_format="dummy", seed=seed) for seed in (0, 0, 1))
    assert 0.5 < first.std() < 2
    assert (first == again).all()
    assert (first != other).all()


@pytest.mark.parametrize("dtype", ["half", torch.float16, np.float16, np.dtype("float16")], ids=str)
def test_dtype_spellings(tiny_folder, dtype):
    model = jaxllm.load_model(tiny_folder, dtype=dtype, use_tqdm_on_load=False)
    assert model.model.layers[0].self_attn.q_proj.weight[...].dtype == np.float16


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_model_length": 9}, "did you mean 'max_model_len'"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"load_format": "pt"}, "load_format must be"),
        ({"sleep_level": 0}, "sleep_level"),
        ({"logprobs_mode": "raw_logits"}, "logprobs_mode must be one of"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization"),
        ({"enable_prefix_caching": "no"}, "enable_prefix_caching"),
        ({"hf_overrides": "{}"}, "hf_overrides"),
        ({"chat_template": "missing.jinja"}, "nor a readable file"),
        ({"chat_template": "{% if %}"}, "invalid at line 1"),
        ({"tokenizer": "./nowhere"}, "there is no folder"),
        ({"max_model_len": 4096}, "beyond the 2048 positions"),
        ({"kv_cache_memory_bytes": 100}, "holds a sequence of 0 tokens"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_arguments_are_refused_by_name(tiny_folder, keywords, message):
    with pytest.raises(InvalidArgumentError, match=message):
        small_engine(tiny_folder, **keywords)


def test_a_cache_larger_than_memory_is_refused(tiny_folder):
    with pytest.raises(EngineError, match="but can have only"):
        small_engine(tiny_folder, kv_cache_memory_bytes=2**50)


@pytest.mark.slow
def test_a_length_that_cannot_fit_is_refused_with_one_that_can(tiny_folder, caplog):
    budget = {"kv_cache_memory_bytes": 9 * 2 * 2 * 2 * 16 * 16 * 4}  # 8 pages, and the reserved one
    with pytest.raises(InvalidArgumentError, match="does not fit") as error:
        small_engine(tiny_folder, **budget)
    assert re.search(r"sequence of (\d+) tokens", str(error.value))[1] == "128"

    with small_engine(tiny_folder, max_model_len=None, **budget) as llm:
        assert "max_model_len is 128, not 2048" in caplog.text
        with pytest.raises(InvalidArgumentError, match="200 tokens"):
            generate(llm, random_prompts(200))
        endless = jaxllm.SamplingParams(max_tokens=None, ignore_eos=True)
        outputs = generate(llm, random_prompts(120, 5), endless)
        assert [len(output.outputs[0].token_ids) for output in outputs] == [8, 123]
        assert capacity_of(llm).num_pages == {NO_WINDOW: 8}


def test_max_model_len_may_be_automatic_or_as_long_as_vllms_variable_allows(
    tiny_folder, monkeypatch
):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    for asked, length in ((-1, 2048), (4096, 4096)):
        with small_engine(tiny_folder, max_model_len=asked) as llm:
            assert handle_of(llm).inputs.max_model_len == length
