"""Whole and broken calls in the Hermes, XML, Llama and Mistral formats."""

import json

import pytest

from tests.support.parsing import hermes, parse, parse_pieces, xml


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("{}", None),
        ("5", None),
        ('{"a": -1.5e+3, "b": {"c": [1, [], {"d": null}]}}', None),
        (r'{"a": "</tool_call> <tool_call> } \" \\", "b": "é\u00e9\ud83d\ude00"}', None),
        ("null", "{}"),
        ('""', "{}"),
        (r'"{\"a\": NaN}"', '{"a": "NaN"}'),
        ('{"a": [NaN, -Infinity, True, "NaN"]}', '{"a": ["NaN", "-Infinity", true, "NaN"]}'),
        ('{"a": "two\nlines \\d+"}', r'{"a": "two\nlines \\d+"}'),
        (r'{"a": "\ud83d \ude00"}', '{"a": "\ufffd \ufffd"}'),
    ],
)
def test_hermes_arguments(written, arguments):
    assert parse(hermes(written), "hermes") == ("", "", [("f", arguments or written)])


@pytest.mark.parametrize(
    ("text", "content", "arguments"),
    [
        (f"Look.\n\n{hermes('{}')}\n{hermes('[1]')}\n\nDone.", "Look.\nDone.", ["{}", "[1]"]),
        ('<tool_call>{"name": "f"}</tool_call>\n', "", ["{}"]),
        ('<tool_call>{"arguments": {"a": 1}, "id": "x", "name": "f"}', "", ['{"a": 1}']),
        ('<tool_call>{"name": "f"}\n{"name": "f"}</tool_call>', "", ["{}", "{}"]),
        ('<tool_call>{"name": "f", "arguments": {"a": "cu', "", ['{"a": "cu']),
        ('<tool_call>{"name": "f", "arguments": {"a": 1}\n</tool_call>', "", ['{"a": 1}']),
        ('<tool_call>{"name": "f", "arguments": {"a": [</tool_call>Hi', "Hi", ['{"a": [']),
        (f"<tool_call> oops {hermes('{}')}", "<tool_call> oops", ["{}"]),
        ('Hi\n<tool_call>\n{"name": "f', None, []),
        ('<tool_call>{"name": "f", "args": {"a": 1}}</tool_call>', None, []),
        ('<tool_call>{"name": 5}</tool_call><tool_call></tool_call> <tool_', None, []),
    ],
)
def test_hermes_among_text_and_broken(text, content, arguments):
    expected = ("", text if content is None else content, [("f", x) for x in arguments])
    assert parse(text, "hermes") == expected


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("text", "123", "123"),
        ("text", "", ""),
        ("text", '\n  "a" \\ <b>\n', '\n  "a" \\ <b>\n'),
        ("text", "<b></parameter> and </tool_call> </parameter>", None),
        ("count", "-7", -7),
        ("count", "many", None),
        ("count", "NaN", None),
        ("count", "1e999", None),
        ("count", "10,000", None),
        ("items", "1, 2", [1, 2]),
        ("items", "[1] # and more", None),
        ("undeclared", "1 #2 fan", None),
        ("undeclared", "['#1', (2,)]", ["#1", [2]]),
        ("flag", "True", True),
        ("flag", "false", False),
        ("items", "['a', \"b\"]", ["a", "b"]),
        ("options", r'{"a": {"b": "\ud800"}}', {"a": {"b": "\ufffd"}}),
        ("note", "5", "5"),
        ("code", "1", "1"),
        ("title", "1984", "1984"),
        ("path", "7", "7"),
        ("loop", "1", 1),
        ("undeclared", "[1]", [1]),
        ("undeclared", "a b", None),
    ],
)
def test_xml_values_follow_the_schema(name, written, value):
    _, content, [(_, arguments)] = parse(xml(**{name: written}), "qwen3_xml")
    assert (content, json.loads(arguments)) == ("", {name: written if value is None else value})


@pytest.mark.parametrize(
    ("text", "content", "arguments"),
    [
        (
            f"A\n\n{xml()}\n{xml(count=1, note=None)}\nB",
            "A\nB",
            ["{}", '{"count": 1, "note": null}'],
        ),
        ("<function=f><parameter=text>a</parameter></function>", "", ['{"text": "a"}']),
        (xml(text="a").replace("</parameter>\n", ""), "", ['{"text": "a"}']),
        (xml(text="a").replace("</function>", ""), "", ['{"text": "a"}']),
        ("<tool_call>\n<function=f>\n<parameter=text>\ncu", "", ['{"text": "cu']),
        ("<tool_call>\n<function=f>\n<parameter=items>\n[1, ", "", ['{"items": "[1, ']),
        ("<tool_call>\n<function=f>\n<parameter=te", "<parameter=te", ["{"]),
        ("<tool_call>\n<function=f", None, []),
        ("Write <function=name> or <tool_call>{}</tool_call>", None, []),
    ],
)
def test_xml_among_text_and_broken(text, content, arguments):
    expected = ("", text if content is None else content, [("f", x) for x in arguments])
    assert parse(text, "qwen3_coder") == expected


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("[f(a=-1.5), get-time()]", "", [("f", '{"a": -1.5}'), ("get-time", "{}")]),
        ("<|python_start|>[f(from='x',)]<|python_end|>", "", [("f", '{"from": "x"}')]),
        ("A [f(a={'b': (None, true)})] B", "A\nB", [("f", '{"a": {"b": [null, true]}}')]),
        (r"[f(a=')]\'<|eot|>', b='')]", "", [("f", '{"a": ")]\'<|eot|>", "b": ""}')]),
        (
            "[f(a='''it's\n''', b='\\d\\ud800')]",
            "",
            [("f", '{"a": "it\'s\\n", "b": "\\\\d\ufffd"}')],
        ),
        ('{"name": "f", "parameters": {"a": 1}}; ' * 2, "", [("f", '{"a": 1}')] * 2),
        ("<|python_start|>[f(a='cut<|python_end|>", "[f(a='cut", []),
        ('[1, 2] [] [g(a=1)] {"name": "Ann", "parameters": {}} {"name": "f"} {', None, []),
        ("[f(1)] [f(a=b)] [f(a=1e999)] [f(a=b'')] [f(a={1})] [f(**a)] [f(a=1j)]", None, []),
        ("[f(a=__import__('os').getcwd())] [f(a='\0')] [f(a={**b})] [f(a={[]: 1})]", None, []),
    ],
)
def test_llama(text, content, calls):
    assert parse(text, "llama4_pythonic") == ("", text if content is None else content, calls)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (
            'Look.[TOOL_CALLS]f[ARGS]{"a": "[TOOL_CALLS]"}[TOOL_CALLS]get-time[ARGS]{}',
            "Look.",
            [("f", '{"a": "[TOOL_CALLS]"}'), ("get-time", "{}")],
        ),
        ('[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{"a": [1]}', "", [("f", '{"a": [1]}')]),
        ("[TOOL_CALLS] f {}\nDone.", "Done.", [("f", "{}")]),
        (
            '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "x"}, {"name": "g"}]',
            "",
            [("f", '{"a": 1}'), ("g", "{}")],
        ),
        ('[TOOL_CALLS]f[ARGS]{"a": "cu', "", [("f", '{"a": "cu')]),
        ("[TOOL_CALLS][TOOL_CALLS]f[ARGS]{}", "[TOOL_CALLS]", [("f", "{}")]),
        ('[TOOL_CALLS]f[ARGS]no [TOOL_CALLS][ARGS]{} [TOOL_CALLS][{"name": "f', None, []),
    ],
)
def test_mistral(text, content, calls):
    assert parse(text, "mistral") == ("", text if content is None else content, calls)


@pytest.mark.parametrize(
    "value",
    [
        "[" * 5000 + "]" * 5000,
        "-" * 50_000 + "1",
        "1+" * 50_000 + "1",
        "9" * 9999,
        "0x" + "f" * 9999,
    ],
    ids=["nested", "signs", "sum", "digits", "hexadecimal"],
)
def test_monstrous_values_stay_text(value):
    assert parse_pieces([f"[f(a={value})]"], "llama4_pythonic") == ("", f"[f(a={value})]", [])
    assert parse_pieces([xml(count=value)], "qwen3_xml") == (
        "",
        "",
        [("f", f'{{"count": "{value}"}}')],
    )
