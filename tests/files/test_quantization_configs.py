"""What configs declare about quantization: dummy weights, memory, and what is refused."""

import json
import re

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import jaxllm
from jaxllm import CheckpointError, InvalidArgumentError
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.files.export.convert import convert
from jaxllm.models.inspect import named_shapes, quantized_formats
from jaxllm.runtime.devices import total_bytes
from jaxllm.weights.layout import WeightLayout
from tests.kernels.common import HOPPER
from tests.support.configs import write_config_files
from tests.support.formats import (
    DESC_ACT,
    GPTQ,
    NVFP4,
    OTHER_FORMATS,
    PUBLISHED_FORMATS,
    W4A16,
    save_in_format,
)
from tests.support.helpers import edit_json
from tests.support.real_widths import QUANTIZED, full_config


def open_model(folder, load_format="dummy", overrides=None, **keywords):
    options = {"dtype": "bfloat16", "revision": None, "hf_overrides": overrides}
    return Checkpoint(folder, load_format=load_format, **options, **keywords)


def titles(checkpoint):
    formats = quantized_formats(checkpoint.model)
    return {re.sub(r".*\.\d+\.", "", name): format_.title for name, format_ in formats}


def compressed(stored_as="pack-quantized", **weights):
    config = json.loads(json.dumps(W4A16[1])) | {"format": stored_as}
    config["config_groups"]["group_0"]["weights"] |= weights
    return config


@pytest.mark.parametrize("shape", QUANTIZED.values())
def test_packed_weights_take_little_more_than_their_files(shape, tmp_path):
    """Without the embeddings, which would hide the layers' share."""
    config = full_config(shape) | {"num_hidden_layers": 4, "vocab_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config | {"layer_types": None}))
    packed = open_model(tmp_path).model
    plain = open_model(tmp_path, overrides={"quantization_config": None}).model
    in_files = total_bytes(named_shapes(packed))
    assert in_files < 0.55 * total_bytes(named_shapes(plain))
    assert total_bytes(WeightLayout(packed, HOPPER).shapes) < 1.1 * in_files


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected", "left_out"),
    [
        ("like-qwen3-fp8", {"self_attn.q_proj": "FP8"}, "lm_head"),
        ("like-gpt-oss", {"mlp.experts": "MXFP4"}, "self_attn.q_proj"),
        ("like-gemma-4-nvfp4", {"experts": "NVFP4"}, "mlp.up_proj"),
        ("like-llama-fp8", {"mlp.up_proj": "FP8"}, "lm_head"),
        ("like-nemotron-nvfp4", {"mixer.experts": "NVFP4"}, "mixer.q_proj"),
        (
            "like-qwen3.6-nvfp4",
            {"lm_head": "NVFP4", "linear_attn.in_proj_z": "FP8"},
            "linear_attn.in_proj_a",
        ),
        ("like-llama-4-fp8", {"feed_forward.experts": "FP8"}, "lm_head"),
        ("like-devstral-2-fp8", {"mlp.up_proj": "FP8"}, "lm_head"),
        ("like-qwen2.5-awq", {"self_attn.q_proj": "AWQ"}, "lm_head"),
        ("mistralai--Devstral-Small-2-24B-Instruct-2512.config", {"mlp.up_proj": "FP8"}, "lm_head"),
        ("Qwen--Qwen3-32B-FP8", {"self_attn.q_proj": "FP8"}, "lm_head"),
        ("openai--gpt-oss-20b", {"mlp.experts": "MXFP4"}, "self_attn.q_proj"),
        ("nvidia--Gemma-4-26B-A4B-NVFP4", {"experts": "NVFP4"}, "mlp.up_proj"),
        ("nvidia--Llama-3.1-70B-Instruct-FP8", {"mlp.up_proj": "FP8"}, "lm_head"),
        (
            "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4",
            {"mixer.experts": "NVFP4"},
            "mixer.q_proj",
        ),
        (
            "nvidia--Qwen3.6-27B-NVFP4",
            {"lm_head": "NVFP4", "linear_attn.in_proj_z": "FP8"},
            "linear_attn.in_proj_a",
        ),
        ("Llama-4-Scout-17B-16E-Instruct-FP8-dynamic", {"feed_forward.experts": "FP8"}, "lm_head"),
    ],
)
def test_published_configs_name_their_modules(name, expected, left_out, tmp_path):
    write_config_files(name, tmp_path)
    found = titles(open_model(tmp_path))
    assert found.items() >= expected.items()
    assert left_out not in found


def test_mistrals_fp8_config_implies_the_names_of_its_scales(tmp_path):
    save_in_format(tmp_path, *PUBLISHED_FORMATS["fp8-static"])
    from_files = named_shapes(open_model(tmp_path).model)
    (tmp_path / "model.safetensors").unlink()
    assert named_shapes(open_model(tmp_path).model).keys() == from_files.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp8-blocks", "mxfp4", "awq", "nvfp4-coder-next"])
def test_dummy_matrices_have_the_spread_of_plain_ones(name, tmp_path):
    save_in_format(tmp_path, *PUBLISHED_FORMATS[name])
    (tmp_path / "model.safetensors").unlink()
    checkpoint = open_model(tmp_path)
    tensors = checkpoint.open_tensors(seed=0).tensors
    prefix, format_ = next(x for x in quantized_formats(checkpoint.model) if "down" not in str(x))
    stored = {x.name: tensors[f"{prefix}.{x.name}"].read(slice(None)) for x in format_.fields}
    values = jax.jit(lambda stored: format_.pack(stored).dequantize("float32"))(stored)
    assert 0.7 < np.std(values) * values.shape[-1] ** 0.5 < 1.4


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method.*bitsandbytes"),
        ({"bits": 4}, "quant_method"),
        ("fp8", "must be an object"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "two sizes"),
        ({"quant_method": "fp8", "ignored_layers": "lm_head"}, "list of strings"),
        (GPTQ | {"bits": 3}, "bits must be 4 or 8, got 3"),
        (GPTQ | {"group_size": 48}, "power of two"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed("int-quantized", num_bits=8), "int-quantized"),
        (compressed("mxfp4-pack-quantized", type="float"), "mxfp4-pack-quantized"),
        (compressed(num_bits=2), "int2"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (compressed() | {"ignore": ["re:("]}, "bad pattern"),
        (compressed() | {"ignore": ["re:a{99999999999}"]}, "bad pattern"),
        ({"quant_method": "fp8", "weight_block_size": [2**64, 128]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_block_size": [128, 2]}, "weight_block_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_scheme_that_we_lack_is_refused_by_name(config, problem, tmp_path):
    fields = full_config("llama-3.1-8b") | {"quantization_config": config, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(CheckpointError, match=problem):
        open_model(tmp_path)


def test_fp8_at_load_leaves_gates_alone_and_suits_fp8_activations(tmp_path):
    config = full_config("qwen3.6-35b-a3b") | {"num_hidden_layers": 4, "layer_types": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    checkpoint = open_model(tmp_path, quantization="fp8")
    assert all(format_.takes_fp8 for _, format_ in quantized_formats(checkpoint.model))
    shapes = named_shapes(checkpoint.model).items()
    plain = {name.split(".")[-2] for name, x in shapes if x.ndim == 2 and x.dtype == "bfloat16"}
    gates = {"gate", "shared_expert_gate", "in_proj_a", "in_proj_b"}
    assert plain == {"embed_tokens", "lm_head", *gates}


@pytest.mark.slow
def test_the_quantization_argument_is_checked_against_the_checkpoint(tmp_path, tiny_folder):
    save_in_format(tmp_path, *PUBLISHED_FORMATS["fp8-tensors"])
    assert titles(open_model(tmp_path, quantization="modelopt"))
    for folder, name, problem in [
        (tmp_path, "modelopt_fp4", "'modelopt' in FP8"),
        (tmp_path, "awq", "the checkpoint's is 'modelopt'"),
        (tmp_path, "hqq", "must be one of compressed-tensors"),
        (tiny_folder, "awq", "is not quantized, and only 'fp8'"),
    ]:
        with pytest.raises(InvalidArgumentError, match=problem):
            jaxllm.LLM(folder, quantization=name)


@pytest.mark.parametrize(
    ("stored", "declared", "problem"),
    [
        (W4A16, NVFP4[1], "stored as packed-int, which the config's"),
        (W4A16, compressed(group_size=16), r"weight_scale' has shape \(300, 3\).*\(300, 6\)"),
        (W4A16, compressed(num_bits=8), "weight_packed' has shape"),
        (W4A16, None, "weight_packed.*no place"),
        (OTHER_FORMATS["w4a16-zeros"], compressed(group_size=16), "weight_zero_point.*no place"),
        (OTHER_FORMATS["fp8-tensor"], None, "weight_scale.*no place"),
        (DESC_ACT, {"quant_method": "awq", "group_size": 32}, "g_idx.*no place"),
        (DESC_ACT, GPTQ | {"group_size": 16}, "g_idx' is not what the model was built for"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_disagree_with_their_config_are_refused(stored, declared, problem, tmp_path):
    save_in_format(tmp_path, "llama", *stored, num_hidden_layers=1)
    edit_json(tmp_path / "config.json", quantization_config=declared)
    with pytest.raises(CheckpointError, match=problem):
        open_model(tmp_path, "auto").open_tensors(0)


def test_an_old_gptq_release_with_its_own_config_file_and_zero_biases(tmp_path):
    _, tensors = save_in_format(tmp_path, "llama", *DESC_ACT, num_hidden_layers=1, mlp_bias=False)
    edit_json(tmp_path / "config.json", quantization_config=...)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    name, file = "model.layers.0.mlp.up_proj.bias", tmp_path / "model.safetensors"
    save_file(tensors | {name: torch.zeros(96).half()}, file)
    assert name not in open_model(tmp_path, "auto", quantization="gptq").open_tensors(0).tensors
    save_file(tensors | {name: torch.ones(96).half()}, file)
    with pytest.raises(CheckpointError, match=r"up_proj\.bias.*must be zero"):
        open_model(tmp_path, "auto").open_tensors(0)


def test_dummy_weights_follow_gptqs_exclusions(tmp_path):
    config = GPTQ | {"dynamic": {"-:.*attn.*": {}}}
    fields = full_config("llama-3.1-8b") | {"quantization_config": config, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert set(titles(open_model(tmp_path))) == {f"mlp.{x}_proj" for x in ("gate", "up", "down")}


def test_converting_a_wrapped_model_renames_what_its_config_names(tmp_path):
    ignored = ["model.language_model.layers.0.self_attn", "re:language_model.lm_head"]
    config = NVFP4[1] | {"ignore": ignored}
    save_in_format(tmp_path / "0", "gemma3-wrapped", NVFP4[0], config, {"only": "mlp"})
    for step in range(2):
        convert(tmp_path / str(step), tmp_path / str(step + 1), revision=None, overwrite=False)
    converted = json.loads((tmp_path / "2/config.json").read_text())["quantization_config"]
    assert converted == config | {"ignore": ["model.layers.0.self_attn", "re:lm_head"]}


def test_shuffled_experts_are_refused(tmp_path):
    save_in_format(tmp_path, "qwen3_moe", *DESC_ACT)
    with pytest.raises(CheckpointError, match="desc_act is not supported for experts"):
        open_model(tmp_path, "auto")


def test_kv_scales_are_found_under_each_spelling(tmp_path):
    save_in_format(tmp_path, *PUBLISHED_FORMATS["fp8-tensors"])
    file, layer = tmp_path / "model.safetensors", "model.layers.{}.self_attn.{}"
    scales = {
        (0, "k_proj.k_scale"): 0.02,
        (0, "v_proj.output_scale"): 0.03,
        (1, "attn.kv_scale"): 0.5,
    }
    added = {layer.format(*key): torch.tensor(value) for key, value in scales.items()}
    save_file(load_file(file) | added, file)
    first, second = (x.self_attn for x in jaxllm.load_model(tmp_path).model.layers)
    values = first.k_scale[...], first.v_scale[...], second.kv_scale[...]
    np.testing.assert_array_equal(values, np.float32([*scales.values()]))
