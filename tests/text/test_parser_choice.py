"""Which parsers a model gets without flags."""

import pytest

from jaxllm.models import FAMILIES
from jaxllm.models.decoder import Parsers
from jaxllm.text.parsers.choice import REASONING_NAMES, TOOL_NAMES, choose_parsers
from tests.support.parsing import parse
from tests.support.published import PUBLISHED_TEMPLATES

_EXPECTED = {
    "devstral_2507_unsloth": (None, "mistral"),
    "gemma3": (None, "hermes"),
    "gemma4": ("gemma4", "gemma4"),
    "gpt_oss": ("openai_gptoss", "openai"),
    "llama4": (None, "llama4_pythonic"),
    "nemotron_3_nano": ("qwen3", "qwen3_coder"),
    "qwen3": ("qwen3", "hermes"),
    "qwen3_5": ("qwen3", "qwen3_coder"),
    "qwen3_6": ("qwen3", "qwen3_coder"),
    "qwen3_coder": (None, "qwen3_coder"),
}


@pytest.mark.parametrize("name", sorted(_EXPECTED.keys() & PUBLISHED_TEMPLATES.keys()))
def test_a_published_template_shows_its_own_formats(name):
    assert choose_parsers(Parsers(), [PUBLISHED_TEMPLATES[name]]) == Parsers(*_EXPECTED[name])


def test_the_template_wins_over_the_family_in_what_it_shows():
    family = Parsers("qwen3", "hermes")
    assert choose_parsers(family, ["{{ messages }}"]) == family
    coder = "<tool_call><function={{ name }}><parameter={{ key }}>"
    assert choose_parsers(family, ["", coder]) == Parsers("qwen3", "qwen3_coder")


def test_every_family_names_parsers_that_exist():
    assert {family.parsers.reasoning for family in FAMILIES} <= {*REASONING_NAMES.values()}
    assert {family.parsers.calls for family in FAMILIES} <= {None, *TOOL_NAMES.values()}


def test_mistrals_thought_and_llama_3s_call():
    text = '[THINK]Hm.[/THINK]So.[TOOL_CALLS]f[ARGS]{"count": 1}'
    expected = "Hm.", "So.", [("f", '{"count": 1}')]
    assert parse(text, "mistral", "mistral", prompt="[THINK]a[/THINK][INST]b[/INST]") == expected
    text = '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}<|eom_id|>'
    assert parse(text, TOOL_NAMES["llama3_json"]) == ("", "", [("f", "{}")])
