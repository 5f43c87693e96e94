"""Checkpoints whose config ties the head to the embedding, whatever their tensors say."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from jaxllm import CheckpointError, InvalidArgumentError
from jaxllm.files.export.convert import convert
from tests.support.families import make_reference, make_variant
from tests.support.folders import open_checkpoint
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

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture
def merged(own_folder):
    edit_json(own_folder / "config.json", tie_word_embeddings=True)
    return own_folder


def edit_tensors(folder, change):
    change(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors")


def test_a_head_of_its_own_is_used_updated_and_saved(merged, tmp_path):
    reference = transformers.AutoModelForCausalLM.from_pretrained(merged, dtype="float32")
    other, prompts = make_reference("llama", seed=1), random_prompts(9)
    assert_same_logits(merged, reference)
    with small_engine(merged) as llm:
        llm.sleep(2)
        llm.wake_up()
        assert_matches(generate(llm, prompts, greedy(2)), partial(reference_logprobs, reference))
        llm.update_weights(other.state_dict())
        llm.save_checkpoint(tmp_path / "saved")
    assert_same_logits(tmp_path / "saved", other)


def test_convert_keeps_the_head_and_corrects_the_config(merged, tmp_path):
    convert(merged, tmp_path / "orbax", None, False)
    back = convert(tmp_path / "orbax", tmp_path / "back", None, False)
    assert json.loads((back / "config.json").read_text())["tie_word_embeddings"] is False
    original, converted = (load_file(x / "model.safetensors") for x in (merged, back))
    torch.testing.assert_close(converted, original, rtol=0, atol=0)


def test_a_wrapped_models_head_is_used(tmp_path):
    reference = make_variant("gemma3-wrapped")
    reference.lm_head.weight = torch.nn.Parameter(reference.lm_head.weight.flip(0))
    reference.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"]
    assert_same_logits(tmp_path, reference)


def test_only_a_head_that_differs_is_kept_apart(merged):
    assert open_checkpoint(merged, load_format="dummy").model.lm_head is not None
    edit_tensors(merged, lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].double()}))
    assert open_checkpoint(merged, load_format="dummy").model.lm_head is None
    assert HEAD not in open_checkpoint(merged).open_tensors(0).tensors
    edit_tensors(merged, lambda tensors: tensors[HEAD][-1, -1].add_(1))
    assert HEAD in open_checkpoint(merged).open_tensors(0).tensors
    (merged / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert open_checkpoint(merged, load_format="dummy").model.lm_head is None


def test_a_quantized_head_beside_a_plain_embedding(merged):
    def quantize(tensors):
        tensors[HEAD] = tensors[HEAD].to(torch.float8_e4m3fn)
        tensors["lm_head.weight_scale"] = torch.ones(())

    edit_tensors(merged, quantize)
    edit_json(merged / "config.json", quantization_config={"quant_method": "fp8"})
    reference = make_reference("llama")
    reference.lm_head.weight.data = reference.lm_head.weight.data.to(torch.float8_e4m3fn).float()
    assert_same_logits(merged, reference)


def test_a_tied_engine_refuses_an_update_with_a_head_of_its_own(merged, tmp_path):
    tied = shutil.copytree(merged, tmp_path / "tied")
    edit_tensors(tied, lambda tensors: tensors.pop(HEAD))
    refusal = pytest.raises(InvalidArgumentError, match=r"they differ.*hf_overrides")
    with small_engine(tied) as llm, refusal:
        llm.update_weights(merged)


def test_an_untied_config_without_a_head_says_how_to_tie_it(own_folder):
    edit_tensors(own_folder, lambda tensors: tensors.pop(HEAD))
    with pytest.raises(CheckpointError, match=r"lacks 'lm_head.*'tie_word_embeddings': True"):
        open_checkpoint(own_folder).open_tensors(0)
