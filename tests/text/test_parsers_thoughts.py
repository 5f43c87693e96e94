"""Calls inside a thought, and Gemma 4's format. Every case is also split at each offset."""

import json

import pytest

from tests.support.parsing import OPEN, hermes, parse, xml

MODEL = "<|turn>model\n"
THOUGHT = "<|channel>thought\n"
CALL = "<|tool_call>call:f{count:1}<tool_call|>"
FOUND = [("f", '{"count": 1}')]


@pytest.mark.parametrize(
    ("parsers", "prompt", "call", "close"),
    [
        (("hermes", "qwen3"), OPEN, hermes('{"count": 1}'), "</think>"),
        (("qwen3_xml", "qwen3"), OPEN, xml(count=1), "</think>"),
        (("mistral", "qwen3"), OPEN, '[TOOL_CALLS]f[ARGS]{"count": 1}', "</think>"),
        (("gemma4", "gemma4"), MODEL + THOUGHT, CALL, "<channel|>"),
    ],
    ids=["hermes", "xml", "mistral", "gemma4"],
)
def test_a_call_in_a_thought_counts_unless_an_answer_follows(parsers, prompt, call, close):
    def read(text, **options):
        return parse(f"Hm.\n\n{text}", *parsers, prompt=prompt, **options)

    assert read(call) == ("Hm.", "", FOUND)
    assert read(f"{call}\n{call}\nSo.\n{close}\n\n") == ("Hm.\nSo.", "", FOUND * 2)
    assert read(f"{call}{close}No.") == (f"Hm.\n\n{call}", "No.", [])
    assert read(f"{call}{close}{call}") == (f"Hm.\n\n{call}", "", FOUND)
    assert read(call, tool_choice="none") == (f"Hm.\n\n{call}", "", [])


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        (MODEL, THOUGHT + "Hm.\n<channel|>Yes.<turn|>", ("Hm.", "Yes.", [])),
        (MODEL, THOUGHT + "Cut <chan", ("Cut <chan", "", [])),
        (MODEL, " thought is free", ("", " thought is free", [])),
        (MODEL, "a" + THOUGHT + "b<channel|>c", ("b", "a\nc", [])),
        ("<tool_response|>" + THOUGHT, "thought so<channel|>Yes.", ("thought so", "Yes.", [])),
        (MODEL + THOUGHT + "<channel|>", "Yes.<channel|>", ("", "Yes.", [])),
        (MODEL + THOUGHT + "<channel|>", THOUGHT + "<channel|>Yes.", ("", "Yes.", [])),
        ("<|turn>user\n<|channel><turn|>\n" + MODEL, "Yes.", ("", "Yes.", [])),
    ],
)
@pytest.mark.parametrize("parsers", [("gemma4", None), (None, "gemma4")], ids=str)
def test_gemmas_thoughts(parsers, prompt, text, expected):
    assert parse(text, *parsers, prompt=prompt) == expected


def test_gemmas_thought_before_a_call_in_another_format():
    text = THOUGHT + "Hm.<channel|>" + hermes('{"count": 1}')
    assert parse(text, "hermes", "gemma4", prompt=MODEL) == ("Hm.", "", FOUND)


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("{}", {}),
        ("", {}),
        ('{a b:<|"|>x:"1",\n}<tool_call|>\\<|"|>}', {"a b": 'x:"1",\n}<tool_call|>\\'}),
        (
            "{a:[1,-2.5e3,{b:null}],c:true,d:None,}",
            {"a": [1, -2500, {"b": None}], "c": True, "d": None},
        ),
        ('{ "a" : "b" , c: New York, d:NaN}', {"a": "b", "c": "New York", "d": "NaN"}),
    ],
)
def test_gemmas_arguments(written, arguments):
    text = f"Look.<|tool_call>call:get-time{written}<tool_call|>{CALL}<|tool_response>"
    _, content, [(name, found), second] = parse(text, "gemma4", prompt=MODEL)
    assert (content, name, json.loads(found), [second]) == ("Look.", "get-time", arguments, FOUND)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("<|tool_call>call:f", "<|tool_call>call:f", []),
        ('<|tool_call>call:f{a:<|"|>Li', "", [("f", '{"a": "Li')]),
        ("<|tool_call>call:f{a:[1<tool_call|>b", "b", [("f", '{"a": [1')]),
    ],
)
def test_gemmas_broken_calls(text, content, calls):
    assert parse(text, "gemma4", prompt=MODEL) == ("", content, calls)
