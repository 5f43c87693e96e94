"""Quantized checkpoints, against transformers running their exactly dequantized weights."""

import json
from functools import partial

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
import transformers
from flax import nnx
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from jaxllm import InvalidArgumentError, load_model
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.files.export.convert import convert
from tests.support import quantizers as q
from tests.support.engine import held_bytes, is_quantized
from tests.support.families import VARIANTS, make_reference
from tests.support.formats import DESC_ACT, OTHER_FORMATS, PUBLISHED_FORMATS, W4A16, save_in_format
from tests.support.gguf_files import write_gguf
from tests.support.helpers import (
    assert_matches,
    assert_same_logits,
    edit_json,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    small_engine,
)
from tests.support.real_widths import SHAPES

pytestmark = pytest.mark.slow

PROMPTS = random_prompts(30)


def assert_generates_as(llm, reference):
    outputs = generate(llm, PROMPTS, greedy(4))
    assert_matches(outputs, partial(reference_logprobs, reference))


def assert_right_through_sleep(llm, reference):
    before = held_bytes(llm)
    assert_generates_as(llm, reference)
    for level in (1, 2):
        llm.sleep(level)
        llm.wake_up()
        assert held_bytes(llm) == before
        assert_generates_as(llm, reference)


def as_bytes(tensors):
    return {
        name.replace("language_model.", ""): (
            x.dtype,
            x.shape,
            x.flatten().view(torch.uint8).tolist(),
        )
        for name, x in tensors.items()
    }


@pytest.mark.parametrize("name", PUBLISHED_FORMATS)
def test_published_formats_match_transformers_through_sleep(name, tmp_path):
    reference, _ = save_in_format(tmp_path, *PUBLISHED_FORMATS[name])
    with small_engine(tmp_path) as llm:
        assert is_quantized(llm)
        assert_right_through_sleep(llm, reference)


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_other_variants_match_transformers(name, tmp_path):
    reference, _ = save_in_format(
        tmp_path, "qwen3_moe", *OTHER_FORMATS[name], mlp_only_layers=[], num_hidden_layers=1
    )
    assert_same_logits(tmp_path, reference)


@pytest.mark.parametrize(
    ("variant", "types"),
    [
        ("mistral", {"attn_v": "Q6_K", "down": "Q5_K", "output.w": "Q6_K", "": "Q4_K"}),
        ("ministral3", {"attn_q": "Q4_K", "attn_k": "Q6_K", "": "Q8_0"}),
        ("qwen3", {"attn_q": "Q4_0", "attn_k": "F16", "ffn": "Q5_0", "": "Q8_0"}),
    ],
)
def test_gguf_matches_transformers_through_sleep_and_orbax(variant, types, tmp_path):
    model_type, fields = VARIANTS[variant]
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    reference = make_reference(model_type, **fields | sizes, num_attention_heads=16)
    reference.save_pretrained(tmp_path)

    def type_of(name):
        return Type[next(kind for part, kind in types.items() if part in name)]

    exact = write_gguf(tmp_path, tmp_path / "model.gguf", type_of)
    reference.load_state_dict({k: torch.tensor(x) for k, x in exact.items()}, strict=False)
    with small_engine(tmp_path / "model.gguf", quantization="gguf") as llm:
        assert_right_through_sleep(llm, reference)
        llm.save_checkpoint(tmp_path / "saved")
    assert_same_logits(tmp_path / "saved", reference)
    with pytest.raises(InvalidArgumentError, match="GGUF's blocks"):
        convert(str(tmp_path / "saved"), tmp_path / "back", revision=None, overwrite=False)


def test_mistrals_fp8_converts_to_what_transformers_reads(tmp_path):
    reference, _ = save_in_format(tmp_path / "model", *PUBLISHED_FORMATS["fp8-static"])
    convert(tmp_path / "model", tmp_path / "saved", revision=None, overwrite=False)
    convert(tmp_path / "saved", tmp_path / "back", revision=None, overwrite=False)
    back = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "back", quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    token_ids = PROMPTS[0]["prompt_token_ids"]
    expected = reference_logprobs(reference, token_ids)
    np.testing.assert_allclose(reference_logprobs(back, token_ids), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["gptq-desc-act", "modelopt-mixed", "modelopt-scout", "mxfp4"])
def test_tensors_come_back_from_the_device_and_orbax_bit_for_bit(name, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxllm.files.tensors._BLOCK_BYTES", 2500)
    reference, tensors = save_in_format(tmp_path / "model", *PUBLISHED_FORMATS[name])
    with small_engine(tmp_path / "model") as llm:
        llm.save_checkpoint(tmp_path / "saved")
    convert(tmp_path / "saved", tmp_path / "back", revision=None, overwrite=False)
    back = as_bytes(load_file(tmp_path / "back/model.safetensors"))
    text_only = {k: x for k, x in as_bytes(tensors).items() if "vis" not in k and "modal" not in k}
    assert back == text_only
    assert_same_logits(tmp_path / "saved", reference)


def test_a_file_replaced_during_start_up_is_not_read_by_its_old_header(tmp_path):
    save_in_format(tmp_path, *PUBLISHED_FORMATS["fp8-tensors"])
    options = {"dtype": "float32", "revision": None, "hf_overrides": None, "load_format": "auto"}
    checkpoint = Checkpoint(tmp_path, **options)
    save_in_format(tmp_path, "llama", *W4A16)
    assert checkpoint.open_tensors(0).changed_file() == tmp_path / "model.safetensors"


def test_a_quantized_checkpoint_of_format_1_opens():
    folder = SHAPES / "format-1-quantized"
    expected = json.loads((folder / "expected.json").read_text())
    run = jax.jit(lambda model: jax.nn.log_softmax(model(expected["token_ids"])[-1]))
    logprobs = run(load_model(folder, dtype="float32"))
    np.testing.assert_allclose(logprobs, expected["last_logprobs"], atol=1e-4)


def test_updates_take_the_checkpoints_own_format_and_refuse_others(tmp_path):
    case = "qwen3_moe", *W4A16
    _, first = save_in_format(tmp_path / "first", *case)
    reference, tensors = save_in_format(tmp_path / "second", *case, seed=1)
    with small_engine(tmp_path / "first", load_format="dummy") as llm:
        llm.update_weights(tmp_path / "first")
        before = held_bytes(llm)
        for name in ("0.self_attn.q_proj.weight", "1.mlp.experts.2.up_proj.weight"):
            with pytest.raises(InvalidArgumentError, match=r"in W4A16.*weight_packed"):
                llm.update_weights({f"model.layers.{name}": torch.zeros(96, 96, dtype=q.FP8)})
        module = "model.layers.0.self_attn.q_proj"
        with pytest.raises(InvalidArgumentError, match="is float32, but must be bfloat16"):
            llm.update_weights({f"{module}.weight_scale": first[f"{module}.weight_scale"].float()})
        with pytest.raises(InvalidArgumentError, match=r"must be \[96, 96\]"):
            llm.update_weights({f"{module}.weight_shape": torch.tensor([64, 96])})
        assert held_bytes(llm) == before

        names = sorted(tensors)
        llm.update_weights({name: tensors[name] for name in names[::2]})
        llm.sleep(1)
        llm.update_weights({name: tensors[name] for name in names[1::2]})
        llm.wake_up()
        assert_generates_as(llm, reference)


def test_an_update_cannot_change_what_the_codes_mean(tmp_path):
    for seed in range(2):
        save_in_format(tmp_path / str(seed), "llama", *DESC_ACT, seed=seed, num_hidden_layers=1)
    save_in_format(tmp_path / "v2", "llama", *OTHER_FORMATS["gptq-v2"], num_hidden_layers=1)
    with small_engine(tmp_path / "0") as llm:
        with pytest.raises(ValueError, match="must keep their columns"):
            llm.update_weights(tmp_path / "1")
        with pytest.raises(ValueError, match="another checkpoint_format"):
            llm.update_weights(tmp_path / "v2")
        edit_json(tmp_path / "v2/config.json", quantization_config=...)
        (tmp_path / "v2/quantize_config.json").write_text(json.dumps(OTHER_FORMATS["gptq-v2"][1]))
        with pytest.raises(ValueError, match="another checkpoint_format"):
            llm.update_weights(tmp_path / "v2")
        with pytest.raises(ValueError, match=r"qweight' without .*g_idx"):
            llm.update_weights(load_model(tmp_path / "v2"))
    save_in_format(tmp_path / "v1", "llama", q.gptq, *DESC_ACT[1:], num_hidden_layers=1)
    with small_engine(tmp_path / "v1") as llm:
        with pytest.raises(ValueError, match="quantized otherwise"):
            llm.update_weights(load_model(tmp_path / "v2"))
        with pytest.raises(ValueError, match="must keep their columns"):
            llm.update_weights(save_as_a_trainer(tmp_path / "0"))


def save_as_a_trainer(folder):
    with ocp.StandardCheckpointer() as checkpointer:
        state = {"params": nnx.state(load_model(folder)), "loss": jax.numpy.float32(2)}
        checkpointer.save(folder / "step", state)
    return folder / "step"


def test_scalar_scales_come_with_a_trainers_step(tmp_path):
    save_in_format(tmp_path / "first", *PUBLISHED_FORMATS["fp8-tensors"])
    reference, _ = save_in_format(tmp_path / "second", *PUBLISHED_FORMATS["fp8-tensors"], seed=1)
    with small_engine(tmp_path / "first") as llm:
        llm.update_weights(save_as_a_trainer(tmp_path / "second"))
        assert_generates_as(llm, reference)
