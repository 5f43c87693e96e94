import re
from dataclasses import fields
from pathlib import Path

import jaxllm
from jaxllm.engine.options import EngineOptions
from tests.families import make_reference
from tests.helpers import assert_same_logits

API_PAGE = Path(__file__).parents[1] / "docs/python-api.md"


def test_the_api_page_names_everything_public():
    names = {*jaxllm.__all__, *(name for name in dir(jaxllm.LLM) if name[0] != "_")}
    for kind in (
        EngineOptions,
        jaxllm.SamplingParams,
        jaxllm.RequestOutput,
        jaxllm.CompletionOutput,
    ):
        names.update(field.name for field in fields(kind))
    assert not names - set(re.findall(r"`(\w+)", API_PAGE.read_text()))


def test_the_example_of_a_new_family_matches_transformers(tmp_path, monkeypatch):
    page, example = API_PAGE.with_name("adding-a-family.md").read_text(), {}
    exec(re.search("```python(.*?)```", page, re.DOTALL)[1], example)
    monkeypatch.setattr("jaxllm.models.FAMILIES", [example["FAMILY"]])
    reference = make_reference("smollm3", no_rope_layer_interval=2)
    reference.save_pretrained(tmp_path)
    assert_same_logits(tmp_path, reference)
