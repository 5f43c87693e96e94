"""Towers at their full sizes, and with the tokenizers and templates that their makers publish."""

import json
import re
from dataclasses import replace

import pytest
import torch
import transformers

from jaxllm.files.contents.towers import open_towers
from tests.support.configs import CONFIG_FILES, write_config_files
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.folders import open_checkpoint
from tests.support.helpers import assert_matches, edit_json
from tests.support.media import (
    CASES,
    data_url,
    media_engine,
    media_logprobs,
    plain_tokens,
    reference_inputs,
)
from tests.support.pictures import picture_file
from tests.support.published import PUBLISHED_TEMPLATES
from tests.support.seeing import MISTRAL3, REAL_WIDTHS
from tests.support.towers import save_media_model
from tests.support.vocabularies import tekken_file

pytestmark = pytest.mark.slow
# The copies have their towers' sizes, and our likenesses get them here.
CONFIGS = {
    "google--gemma-4-26B-A4B": None,
    "nvidia--Gemma-4-26B-A4B-NVFP4": None,
    "Llama-4-Scout-17B-16E-Instruct-FP8-dynamic": None,
    "nvidia--Qwen3.6-27B-NVFP4": None,
    "like-gemma-4-nvfp4": "gemma4-small",
    "like-gemma-4-12b": "gemma4_unified",
    "like-devstral-2-fp8": "mistral3",
}
FILE = picture_file(56, 40)


def picture_chat():
    parts = [{"type": "image_url", "image_url": {"url": data_url(FILE)}}, "What is this?"]
    return [{"role": "user", "content": parts}]


@pytest.mark.parametrize("name", list(CONFIGS)[:: 1 if IS_EXHAUSTIVE else 3])
def test_a_published_tower_has_transformers_tensors(name, tmp_path):
    write_config_files(name, tmp_path)
    if CONFIGS[name]:
        edit_json(tmp_path / "config.json", **REAL_WIDTHS[CONFIGS[name]][0])
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"do_resize": True}))
    checkpoint, obstacles = open_towers(open_checkpoint(tmp_path, load_format="dummy"), ["image"])
    assert obstacles == {}
    naming, config = checkpoint.naming, transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        tensors = transformers.AutoModelForMultimodalLM.from_config(config).state_dict()
    theirs = {naming.plain_name(k): x.shape for k, x in tensors.items() if naming.modality_of(k)}
    assert {name: naming.shapes[name].shape for name in naming.towers["image"]} == theirs
    assert [x for x in tensors if re.search("vis|multi_m", x) and not naming.modality_of(x)] == []

    # Llama 4's list of what stays unquantized names every matrix of the real tower.
    listed = CONFIG_FILES[name]["config.json"].get("quantization_config", {}).get("ignore", [])
    if matrices := {f"{x}.weight" for x in listed if naming.modality_of(x) and "*" not in x}:
        assert matrices == {k for k, x in theirs.items() if k.endswith("weight") and len(x) == 2}


def test_a_tekken_vocabulary_and_its_template_take_a_picture(tmp_path):
    fields = MISTRAL3.fields | {"image_token_index": 10}
    family = replace(MISTRAL3, fields=fields, ids={}, text_fields={"vocab_size": 830})
    model = save_media_model(family, tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (tmp_path / name).unlink()
    (tmp_path / "tekken.json").write_bytes(tekken_file())
    with media_engine(model, skip_tokenizer_init=False) as llm:
        [output] = llm.chat(picture_chat(), plain_tokens(ignore_eos=True), use_tqdm=False)
    assert output.prompt == "<s>[INST][IMG]What is this?[/INST]"
    ids, row = output.prompt_token_ids, [10] * 6
    assert ids[:30] == [1, 3, *[*row, 12] * 3, *row, 13]
    inputs = reference_inputs(model, {"prompt": "[IMG]", "multi_modal_data": {"image": [FILE]}})
    inputs = {name: inputs[name] for name in ("pixel_values", "image_sizes")}
    inputs["input_ids"] = torch.tensor([ids])
    assert_matches([output], lambda token_ids: media_logprobs(model, inputs, token_ids), False)


@pytest.mark.skipif(not IS_EXHAUSTIVE, reason="starts an engine for each")
@pytest.mark.parametrize(
    ("name", "template"),
    [("gemma4-small", "gemma4"), ("llama4", "llama4"), ("mistral3", "devstral_2507_unsloth")],
)
def test_a_published_template_places_a_picture_as_in_transformers(name, template, tmp_path):
    if not (template := PUBLISHED_TEMPLATES.get(template)):
        pytest.skip("needs the copies of published templates")
    model = save_media_model(CASES[name].family, tmp_path)
    system = [{"role": "system", "content": "Be brief."}]
    with media_engine(model) as llm:
        keywords = {"chat_template": template, "use_tqdm": False}
        [output] = llm.chat(system + picture_chat(), plain_tokens(1), **keywords)
    parts = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    text = model.processor.apply_chat_template(
        [*system, {"role": "user", "content": parts}], template, add_generation_prompt=True
    )
    inputs = reference_inputs(model, {"prompt": text, "multi_modal_data": {"image": [FILE]}})
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
