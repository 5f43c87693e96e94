"""Messages as OpenAI clients send them, with transformers and published templates as oracles."""

import json

import pytest

from jaxllm import InvalidArgumentError
from tests.support.conversations import COMPLETE_TEMPLATES
from tests.support.parsing import TOOLS, parse
from tests.support.published import PUBLISHED_TEMPLATES
from tests.support.rendering import DUMP, USER, call, oracle, render

TEMPLATES = COMPLETE_TEMPLATES | PUBLISHED_TEMPLATES
ARGUMENTS = {
    "text": 'Zoë said "<tool_call>"\n  and 12',
    "count": 3,
    "flag": False,
    "items": ["a", "b"],
    "options": {"deep": [1.5, None, {}]},
    "note": None,
}


def parts(text):
    return [{"type": "text", "text": text}]


def reasoning_key(name):
    return "thinking" if name == "gpt_oss" else "reasoning_content"


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("length", [2, 4, 6, 8])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_client_conversation_renders_as_in_transformers(name, length, key):
    sent = [
        {"role": "developer", "content": parts("Be brief.")},
        {"role": "user", "content": parts("Hi"), "name": None},
        {"role": "assistant", "content": parts("Yes?"), "tool_calls": [], key: None},
        USER,
        {"role": "assistant", key: "Hm.", "tool_calls": [call("f", json.dumps(ARGUMENTS))]},
        {"role": "tool", "tool_call_id": "f", "content": parts("é")},
        {"role": "assistant", "content": None, "tool_calls": [call("get-time", "")]},
        {"role": "tool", "tool_call_id": "get-time", "content": "noon"},
    ]
    thought = {reasoning_key(name): "Hm."}
    native = [
        {"role": "system", "content": "Be brief."},
        USER,
        {"role": "assistant", "content": "Yes?"},
        USER,
        {"role": "assistant", "content": "", **thought, "tool_calls": [call("f", ARGUMENTS)]},
        {"role": "tool", "tool_call_id": "f", "content": "é"},
        {"role": "assistant", "content": "", "tool_calls": [call("get-time", {})]},
        sent[-1],
    ]
    if name == "gemma3" and length > 4:
        text = render(TEMPLATES[name], sent[:length], tools=TOOLS)
        assert text.startswith(oracle(TEMPLATES[name], native[:4]) + '<tool_call>\n{"name": "f"')
        assert "<start_of_turn>user\nResult of f:\né<end_of_turn>" in text
    else:
        expected = oracle(TEMPLATES[name], native[:length], tools=TOOLS)
        assert render(TEMPLATES[name], sent[:length], tools=TOOLS) == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_that_the_api_allows_is_dropped_or_refused(name):
    messages = [{"role": "system", "content": "ONE"}, {"role": "developer", "content": "TWO"}, USER]
    calls = [{"function": {"name": "f"}}]
    messages.append(
        {"role": "assistant", "content": "THREE", "reasoning": "a", "tool_calls": calls}
    )
    tools = [{"type": "function", "function": {"name": "f"}}]
    text = render(TEMPLATES[name], messages, tools=tools)
    assert all(word in text for word in ("ONE", "TWO", "THREE"))


@pytest.mark.parametrize("with_calls", [False, True])
@pytest.mark.parametrize(
    ("name", "tool_parser", "reasoning_parser", "end"),
    [
        ("json_calls", "hermes", "qwen3", "<|im_end|>\n"),
        ("xml_calls", "qwen3_xml", "qwen3", "<|im_end|>\n"),
        ("qwen3", "hermes", "qwen3", "<|im_end|>\n"),
        ("qwen3_5", "qwen3_xml", "qwen3", "<|im_end|>\n"),
        ("qwen3_6", "qwen3_xml", "qwen3", "<|im_end|>\n"),
        ("nemotron_3_nano", "qwen3_coder", "qwen3", "<|im_end|>\n"),
        ("qwen3_coder", "qwen3_coder", None, "<|im_end|>\n"),
        ("llama4", "llama4_pythonic", None, "<|eot|>"),
        ("gemma4", "gemma4", "gemma4", "<|tool_response>"),
        ("gpt_oss", "openai", "openai_gptoss", "<|call|>"),
        ("devstral_2507_unsloth", "mistral", None, "</s>"),
    ],
)
def test_what_a_template_writes_is_parsed_back(
    name, tool_parser, reasoning_parser, end, with_calls
):
    if name not in TEMPLATES:
        pytest.skip("needs the copies of published templates")
    reasoning, content = "First,\n\nthink." if reasoning_parser else "", "I will look."
    calls = [("f", ARGUMENTS), ("get-time", {})] if with_calls else []
    if name == "gpt_oss" and with_calls:  # its template prints one call, and no content beside it
        content, calls = "", calls[:1]
    answer = {"role": "assistant", "content": content, reasoning_key(name): reasoning}
    if calls:
        answer["tool_calls"] = [call(*entry) for entry in calls]
    variables = {"tools": TOOLS, "enable_thinking": True}
    prompt = oracle(TEMPLATES[name], [USER], **variables)
    whole = oracle(TEMPLATES[name], [USER, answer], add_generation_prompt=False, **variables)
    assert whole.startswith(prompt)
    text = whole.removeprefix(prompt).removesuffix(end).removesuffix("<turn|>\n")
    *prose, found = parse(text, tool_parser, reasoning_parser, prompt=prompt)
    assert prose == [reasoning, content]
    assert [(called, json.loads(arguments)) for called, arguments in found] == calls


def test_the_developer_is_the_system_unless_the_template_knows_the_role():
    messages = [{"role": "system", "content": "a"}, {"role": "developer", "content": "b"}]
    assert json.loads(render(DUMP, messages)) == [{"role": "system", "content": "a\n\nb"}]
    assert json.loads(render("{% set role = 'developer' %}" + DUMP, messages)) == messages


def test_null_fields_are_absent_and_reasoning_has_every_name():
    message = {"role": "assistant", "content": None, "tool_calls": None, "reasoning": "a"}
    names = dict.fromkeys(["reasoning", "reasoning_content", "thinking"], "a")
    assert json.loads(render(DUMP, [message])) == [{"role": "assistant", "content": "", **names}]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"role": None}, "role"),
        ({"role": "user", "content": None}, "content"),
        ({"content": {"text": "a"}}, "content"),
        (
            {"content": [{"type": "image_url", "image_url": {}, "text": "a"}]},
            "each part of a message",
        ),
        ({"content": [{"type": "input_audio", "input_audio": {}}]}, "each part of a message"),
        ({"content": [{"type": [], "text": "a"}]}, "part"),
        ({"content": [{"type": "text", "text": 1}]}, "part"),
        ({"reasoning": ["a"]}, "reasoning"),
        ({"tool_calls": "f"}, "tool_calls"),
        ({"tool_calls": [None]}, "tool call"),
        ({"tool_calls": [{"function": None}]}, "tool call"),
        ({"tool_calls": [call(1, "{}")]}, "name"),
        ({"tool_calls": [call("f", 0)]}, "JSON object"),
    ],
)
def test_a_bad_message_is_refused(fields, message):
    with pytest.raises(InvalidArgumentError, match=message):
        render(DUMP, [USER, {"role": "assistant", **fields}])
