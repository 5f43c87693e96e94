"""Whatever history an agent has built, every template takes it and prints all of it."""

import json
import logging
import random
import re

import jinja2
import pytest

from jaxllm import InvalidArgumentError
from jaxllm.text import template_sandbox
from jaxllm.text.chat_template import render_chat
from tests.support.conversations import COMPLETE_TEMPLATES, OWN_TEMPLATES, History
from tests.support.parsing import FRAGMENTS, TOOLS, WRITERS, parse_pieces
from tests.support.published import PUBLISHED_TEMPLATES
from tests.support.rendering import DUMP, USER, call, oracle, render
from tests.support.tool_schemas import SCHEMAS

TEMPLATES = OWN_TEMPLATES | COMPLETE_TEMPLATES | PUBLISHED_TEMPLATES
every_template = pytest.mark.parametrize("name", TEMPLATES)
RESULT_NAMES = re.compile(
    r"(?:<result of |Result of |<\|start\|>functions\.|response:)(Word\d+End)"
    r"(?:>|:\n| to=assistant\S*?\"|\{value:<\|\"\|>)(Word\d+End)"
)


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


@pytest.mark.slow
@every_template
def test_every_message_of_a_random_history_reaches_the_prompt(name):
    for seed in range(60):
        history = History(random.Random(seed))
        for _ in range(3):
            history.extend()
            prompt = render(TEMPLATES[name], history.messages, tools=history.tools)
            assert [word for word in history.words if word not in prompt] == [], seed
            for called, result in RESULT_NAMES.findall(prompt):
                assert history.results.get(result, called) == called, seed


# That one prints the system's text beside the last question, whatever we do.
@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "short_ids"])
def test_instructions_leave_the_prompt_of_earlier_turns_as_it_was(name):
    for seed in range(40):
        history = History(random.Random(seed))
        history.extend()
        messages = [*history.messages, USER, said("assistant", "", tool_calls=[call("f", "{}")])]
        messages.append(said("tool", "LastWord", tool_call_id="f"))
        messages += [said("assistant", "LastWord"), said("user", "LastWord")][: 2 * (seed % 3 == 0)]
        late = said(["system", "developer"][seed % 2], "Be brief.")
        before, after = (
            render(TEMPLATES[name], x, tools=history.tools) for x in (messages, [*messages, late])
        )
        assert after.startswith(before[: before.rindex("LastWord")]), seed


@every_template
def test_whatever_a_parser_makes_of_damaged_text_can_be_sent_back(name):
    rng = random.Random(0)
    for parser, write in [*WRITERS.items()] * 12:
        text = rng.choice(["", "<think>a</think>"]) + write(["a", {"b": None}]) * rng.randint(1, 2)
        for _ in range(rng.randrange(4)):
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice(FRAGMENTS) + text[at + rng.choice([0, 9, 999]) :]
        reasoning, content, calls = parse_pieces(
            [text], "openai" if name == "gpt_oss" else parser, "qwen3"
        )
        reply = said("assistant", content or None, reasoning=reasoning)
        reply["tool_calls"] = [call(*x) | {"id": f"call_{i}"} for i, x in enumerate(calls)]
        results = [said("tool", "Failed.", tool_call_id=x["id"]) for x in reply["tool_calls"]]
        prompt = render(TEMPLATES[name], [USER, reply, *results, said("user", "On.")], tools=TOOLS)
        assert (prompt.encode().count(b"Failed."), "On." in prompt) == (len(calls), True)


@every_template
@pytest.mark.parametrize("arguments", ['"\\ud800"', '{"a": ' * 400 + "1" + "}" * 400, "[" * 9999])
def test_extreme_arguments_can_be_sent_back(name, arguments):
    messages = [USER, said("assistant", None, tool_calls=[call("odd name\n", arguments)])]
    assert b"odd name" in render(TEMPLATES[name], messages).encode()


@every_template
def test_every_schema_renders_or_the_log_says_that_tools_are_ignored(name, caplog):
    template = TEMPLATES[name] + "{# not warned of yet #}"
    for key, schema in SCHEMAS.items():
        prompt = render(template, [USER], tools=[tool(f"tool_{key}", schema)])
    warnings = [x for x in caplog.records if x.levelno == logging.WARNING]
    assert len(warnings) == (f"tool_{key}" not in prompt)
    assert all("ignores tools" in x.message for x in warnings)


@pytest.mark.parametrize(
    "name", sorted(TEMPLATES.keys() & {*COMPLETE_TEMPLATES, "qwen3", "qwen3_coder", "llama4"})
)
def test_a_template_that_takes_everything_gets_it_unchanged(name):
    calls = [call("f", {"a": 1}), call("g", {})]
    messages = [said("system", "a"), said("system", "b"), USER, USER, said("assistant", "c")]
    messages += [said("assistant", "d", tool_calls=calls), said("tool", "e", tool_call_id="g")]
    messages += [said("system", "f"), said("tool", "g", tool_call_id="f"), USER, said("tool", "")]
    template = TEMPLATES[name]
    assert render(template, messages, tools=TOOLS) == oracle(template, messages, tools=TOOLS)


def test_parallel_calls_are_paired_with_their_results_by_id():
    calls = said("assistant", None, tool_calls=[call("f", "{}"), call("g", "{}")])
    results = [said("tool", text, tool_call_id=text.lower()) for text in "GF"]
    assert render(OWN_TEMPLATES["one_call_named_results"], [USER, calls, *results]) == (
        "<user>Hi<call f>{}<result of f>F<call g>{}<result of g>G<assistant>"
    )


@every_template
def test_results_without_ids_belong_to_the_calls_in_order(name):
    calls = [{"function": {"name": f"Word{index}End"}} for index in (0, 1)]
    results = [said("tool", f"Word{index}End") for index in (0, 1)]
    prompt = render(TEMPLATES[name], [USER, said("assistant", "", tool_calls=calls), *results])
    assert min(prompt.count(f"Word{index}End") for index in (0, 1)) >= 2
    assert all(called == result for called, result in RESULT_NAMES.findall(prompt))


def test_older_and_foreign_forms_of_a_message_are_kept():
    thought = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So."}]
    messages = [USER, said("assistant", None, refusal="No."), USER]
    messages += [said("assistant", thought, function_call={"name": "f", "arguments": '{"a'})]
    assert render(OWN_TEMPLATES["system_first"], [*messages, said("function", "Oh.")]) == (
        '<user>Hi<assistant>No.<user>Hi<assistant>(Hm.)So.<call f>invalid_json={"a<tool>Oh.'
        "<assistant>"
    )


def test_a_role_that_the_template_would_drop_is_refused():
    with pytest.raises(InvalidArgumentError, match="drops messages of role 'usr'"):
        render(OWN_TEMPLATES["one_call_named_results"], [USER, said("usr", "Hi")])


def test_a_joined_message_can_be_continued():
    messages = [USER, said("assistant", "One."), said("assistant", "Two")]
    options = {"add_generation_prompt": False, "continue_final_message": True, "variables": {}}
    text = render_chat(OWN_TEMPLATES["alternating"], messages, **options)
    assert text == "<user>Hi<assistant>One.\n\nTwo"


@pytest.mark.parametrize("name", sorted(TEMPLATES.keys() & {"results_inside_calls", "gemma4"}))
def test_a_search_over_later_messages_stops_at_its_find(name):
    def num_steps(num_turns):
        turn = [USER, said("assistant", "", tool_calls=[call("f", "{}")]), said("tool", "a")]
        with template_sandbox.time_limit():
            render(TEMPLATES[name], turn * num_turns)
            return template_sandbox._clock.get().num_steps

    num_steps(1)  # the probes
    assert num_steps(200) < 2.1 * num_steps(100)


@pytest.mark.parametrize(
    "body",
    [
        "{% if not ns.done %}{{ x }}{% set ns.done = x == 2 %}{% endif %}",
        "{% if ns.done %}{% elif x == 2 %}{% set ns.done = true %}{% else %}{{ x }}{% endif %}",
        "{% if x == 2 %}{% set ns.done = true %}{% endif %}",
        "{% if x %}{% set ns.done = x %}{% endif %}",
        "{% if not x.real %}{{ x }}{% endif %}",
        "{% if loop.first %}{% else %}{{ x }}{% endif %}",
    ],
)
def test_a_loop_that_stops_early_gives_what_jinja_gives(body):
    template = "{% set ns = namespace(done=false) %}{% for x in [1, 0, 2, 3, 0] %}"
    template += body + "{% endfor %}{{ ns.done }}"
    assert render(template, [USER]) == jinja2.Template(template).render()


def test_the_work_of_a_template_is_limited(monkeypatch):
    repeats = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    with pytest.raises(InvalidArgumentError, match=r"writes over .* characters"):
        render(repeats, [USER] * 100, eos_token="a" * 10**6)
    with pytest.raises(InvalidArgumentError, match="at most 65,536 messages"):
        render(DUMP, [USER] * 70_000)
    with pytest.raises(InvalidArgumentError, match="at most 16,384 tools"):
        render(DUMP, [USER], tools=[{}] * 20_000)
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * 10_000})}}
    with pytest.raises(InvalidArgumentError, match="at most 1,048,576 commas"):
        render(DUMP, [{"role": "assistant", "tool_calls": [call]}] * 60)
    monkeypatch.setattr(template_sandbox, "_MAX_SECONDS", 0.05)
    deep = json.loads("[" * 100 + "0," * 100_000 + "0" + "]" * 100)
    cubic = "{% for a in messages %}" * 3 + "{% endfor %}" * 3
    for template in (cubic, "{{ deep | tojson(indent=4) }}"):
        with pytest.raises(InvalidArgumentError, match=r"takes over 0\.05 s"):
            render(template, [USER] * 2000, deep=deep)
