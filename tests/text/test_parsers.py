"""Scripted text. Every case is also split at each offset, and pushed a character at a time."""

import time

import pytest

from jaxllm import InvalidArgumentError
from jaxllm.text.parsers.output import Piece
from jaxllm.text.parsers.parser import needs_special_tokens
from jaxllm.text.parsers.thinking import thinking_state
from tests.support.parsing import (
    ANALYSIS,
    ASSISTANT,
    CLOSED,
    FINAL,
    OPEN,
    TO_F,
    hermes,
    new_parser,
    parse,
)


@pytest.mark.parametrize(
    ("prompt", "state"),
    [
        (OPEN, "open"),
        (OPEN + "Let me", "open"),
        ("Assistant: <think>", "open"),
        (CLOSED, "closed"),
        (ASSISTANT + "<think></think>", "closed"),
        (ASSISTANT, "unknown"),
        (CLOSED + "Hi<|im_end|>\n" + ASSISTANT, "unknown"),
        ("<|im_start|>user\n<think><|im_end|>\n" + ASSISTANT, "unknown"),
        ("User: what is <think> for?\nAssistant:", "unknown"),
    ],
)
def test_the_thinking_state_comes_from_the_last_turn(prompt, state):
    assert thinking_state(prompt, "qwen3") == state


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        (OPEN, "Let me\n\nsee\n</think>\n\nYes.\n", "Let me\n\nsee", "Yes.\n"),
        (OPEN, "Cut off </thi", "Cut off </thi", ""),
        (OPEN, "<think>\nagain</think> a </think>", "again", "a </think>"),
        (OPEN, "a</think>\n\n    indented", "a", "    indented"),
        (OPEN, hermes("{}") + "</think>\n\n  No.", hermes("{}"), "  No."),
        (OPEN, "A <tool_call> tag", "A <tool_call> tag", ""),
        (CLOSED, "Plain <think>a</think>", "", "Plain <think>a</think>"),
        (ASSISTANT, "\n<think>\n\n</think>\n\nHi", "", "Hi"),
        (ASSISTANT, "<think>\ncut", "cut", ""),
        (ASSISTANT, " Plain <think> ", "", " Plain <think> "),
        (ASSISTANT, "<thi", "", "<thi"),
        (ASSISTANT, "a\ud800", "", "a\ufffd"),
    ],
)
@pytest.mark.parametrize("tool_parser", [None, "hermes"])
def test_reasoning(tool_parser, prompt, text, reasoning, content):
    assert parse(text, tool_parser, "qwen3", prompt=prompt) == (reasoning, content, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ANALYSIS + FINAL + "Yes <b>.<|return|>", ("Hm.", "Yes <b>.", [])),
        (ANALYSIS * 2 + "<|channel|>fin", ("Hm.\nHm.", "", [])),
        ("<|channel|>analysis<|message|>Cut ", ("Cut", "", [])),
        (ANALYSIS + TO_F + '{"a": "<|end|>"}', ("Hm.", "", [("f", '{"a": "<|end|>"}')])),
        (" to=functions.f<|channel|>commentary json<|message|>", ("", "", [("f", "{}")])),
        (
            TO_F + "{}<|call|><|start|>assistant" + TO_F + "a b",
            ("", "", [("f", "{}"), ("f", "a b")]),
        ),
        (
            "<|channel|>commentary<|message|>First.<|end|>" + TO_F + "{",
            ("", "First.", [("f", "{")]),
        ),
        ("<|channel|>analysis to=python<|message|>1 + 1<|call|>", ("1 + 1", "", [])),
        ("<|channel|>commentary to=functions.f", ("", "to=functions.f", [])),
        ("<|channel|>analysis<|start|>assistant" + FINAL + "Yes.", ("", "Yes.", [])),
        ("<|channel|>final No marker", ("", "No marker", [])),
        (" no header", ("", " no header", [])),
    ],
)
@pytest.mark.parametrize("parsers", [("openai", None), (None, "openai_gptoss")], ids=str)
def test_channels(parsers, text, expected):
    assert parse(text, *parsers, prompt="<|end|><|start|>assistant") == expected


@pytest.mark.parametrize(
    ("begun", "text", "expected"),
    [
        (FINAL + "Well", " to=me", ("", " to=me", [])),
        ("<|channel|>analysis<|message|>", "a<|end|>" + FINAL + "b", ("a", "b", [])),
        ("<|channel|>", "analysis<|message|>a", ("a", "", [])),
    ],
)
def test_the_prompt_can_begin_a_channel(begun, text, expected):
    assert parse(text, "openai", prompt="<|start|>assistant" + begun) == expected


FORCED = '{"a": "</think><|end|><|eot|>]}", "name": 1}'


@pytest.mark.parametrize(
    ("tool_choice", "text", "content", "calls"),
    [
        ("named", FORCED + "\n", "", [("f", FORCED)]),
        ("named", '{"a": ', "", [("f", '{"a": ')]),
        ("named", "", "", []),
        (
            "required",
            f'[ {{"name": "g", "parameters": {FORCED}}}, {{"name":"f","parameters":{{}}}} ]',
            "",
            [("g", FORCED), ("f", "{}")],
        ),
        ("required", '[{"name": "f", "parameters": {"a', "", [("f", '{"a')]),
        ("required", '[{"name": "f', '[{"name": "f', []),
    ],
)
@pytest.mark.parametrize(
    ("parsers", "before"),
    [
        ((None, None), ""),
        (("llama4_pythonic", None), ""),
        (("hermes", "qwen3"), "<think>Hm.</think>\n\n"),
        (("openai", None), ANALYSIS + FINAL),
        ((None, "gemma4"), "<|channel>thought\nHm.\n<channel|>"),
    ],
    ids=["bare", "llama", "think", "channels", "gemma"],
)
def test_forced_calls(parsers, before, tool_choice, text, content, calls):
    expected = ("Hm." if before else "", content, calls)
    assert parse(before + text, *parsers, tool_choice=tool_choice) == expected


@pytest.mark.parametrize("options", [{"tool_choice": "none"}, {"tools": []}], ids=str)
def test_calls_stay_content_unless_asked_for(options):
    assert parse(hermes("{}"), "hermes", **options) == ("", hermes("{}"), [])
    assert parse("<|python_start|>[f()]", "llama4_pythonic", **options) == ("", "[f()]", [])
    assert parse(TO_F + "{}", "openai", **options) == ("", "{}", [])


def test_text_is_not_held_back_without_need():
    assert new_parser().push("a <tool_ \n") == [Piece("content", "a <tool_ \n")]
    assert new_parser("hermes").push("a < b <tool_") == [Piece("content", "a < b")]
    assert new_parser(None, "qwen3", prompt=OPEN).push("so") == [Piece("reasoning", "so")]
    for parser, text in [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"text": "ab'),
        ("qwen3_xml", "<tool_call><function=f><parameter=text>ab"),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"text": "ab'),
        ("openai", TO_F + '{"text": "ab'),
    ]:
        assert new_parser(parser).push(text)[-1].text == '{"text": "ab'


@pytest.mark.parametrize(
    ("parser", "start"),
    [
        ("hermes", "a"),
        ("hermes", '<tool_call>{"arguments": {"a": "'),
        ("qwen3_xml", "<function=f><parameter=items>"),
        ("llama4_pythonic", "[f(a='"),
        ("mistral", "[TOOL_CALLS]f[ARGS]"),
        ("openai", "<|channel|>"),
        ("gemma4", "<|tool_call>call:f{a:"),
        ("gemma4", '<|channel><|tool_call>call:f{a:<|"|>'),
    ],
)
def test_a_push_costs_no_more_after_long_text(parser, start):
    def seconds(length):
        streaming = new_parser(parser)
        streaming.push(start + " " * length)
        began = time.process_time()
        for _ in range(2000):
            streaming.push(" ")
        return time.process_time() - began

    assert seconds(2_000_000) < 5 * seconds(0) + 0.05


def test_which_parsers_need_special_tokens():
    assert needs_special_tokens("openai_gptoss", None)
    assert needs_special_tokens(None, "openai")
    assert needs_special_tokens(None, "llama4_pythonic")
    assert needs_special_tokens(None, "mistral")
    assert not needs_special_tokens("qwen3", "hermes")


@pytest.mark.parametrize(
    "options",
    [
        {"tool_parser": "other"},
        {"reasoning_parser": "other"},
        {"tool_choice": "other"},
        {"tool_choice": "named", "named_tool": None},
    ],
)
def test_unknown_options_are_refused(options):
    with pytest.raises(InvalidArgumentError):
        new_parser(**options)
