import re
from dataclasses import fields
from pathlib import Path

import jaxllm
from jaxllm.engine.options import EngineOptions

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
