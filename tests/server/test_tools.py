"""Reasoning, tool calls and forced forms over HTTP, from a model with a script."""

import asyncio
import json
import re
import shutil

import jsonschema
import openai
import pydantic
import pytest
import tokenizers

from jaxllm import CompletionOutput
from jaxllm.server import chat_plan
from jaxllm.server.openai import chat
from jaxllm.server.turn import Call, Chat, Finish, Reasoning, Text, Turn
from jaxllm.text.grammar import Grammar
from jaxllm.text.parsers import parser
from tests.support.families import make_variant
from tests.support.helpers import edit_json
from tests.support.scripted import TOKENIZER, save_scripted
from tests.support.servers import server_thread

THOUGHT = ["<think>", "\nHmm.\n", "</think>"]
CALL = ["\n\nLook:\n", "<tool_call>", '\n{"name": "weather", "argu', 'ments": {"days": 2}}\n']
CHANNELS = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
WORDS = [*THOUGHT, *CALL, "</tool_call>"]
MISTRAL = ["[TOOL_CALLS]", "ough", "[ARGS]", "{", "}"]
TEMPLATE = "{{ messages[-1].content }}"


class Forecast(pydantic.BaseModel):
    class Place(pydantic.BaseModel):
        is_coast: bool

    place: Place
    is_wet: bool


SCHEMAS = {
    "weather": openai.pydantic_function_tool(Forecast)["function"]["parameters"] | {"$id": "urn:a"},
    "time": None,
}
TOOLS = [{"type": "function", "function": {"name": k, "parameters": x}} for k, x in SCHEMAS.items()]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tokenizers.Tokenizer.from_str(TOKENIZER.to_str())
    tokenizer.add_tokens(WORDS)
    tokenizer.add_special_tokens([*CHANNELS, "[TOOL_CALLS]", "[ARGS]"])
    return tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("scripted")
    scripts = [["?", *WORDS, "</s>"], ["!", *MISTRAL, "</s>"]]
    scripts = [list(map(tokenizer.token_to_id, script)) for script in scripts]
    save_scripted(folder, scripts, nan_token=tokenizer.token_to_id("Ā"))
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    parsers = {"reasoning_parser": "qwen3", "tool_call_parser": "hermes"}
    with server_thread({"m": folder}, enable_auto_tool_choice=True, **parsers) as server:
        yield server


def ask(server, prompt="?", **options):
    """Whole, after checking that the client puts the same together from the stream."""
    messages = [{"role": "user", "content": prompt}]
    request = {"model": "m", "messages": messages, "seed": 0, "max_tokens": 300} | options
    [whole] = server.client.chat.completions.create(**request).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    assert summary(state.current_completion_snapshot.choices[0]) == summary(whole)
    return summary(whole)


def summary(choice):
    message = choice.message
    assert all(call.id and call.type == "function" for call in message.tool_calls or ())
    calls = [(x.function.name, json.loads(x.function.arguments)) for x in message.tool_calls or ()]
    return getattr(message, "reasoning", None), message.content or None, calls, choice.finish_reason


def test_reasoning_then_a_call(server):
    expected = "Hmm.", "Look:", [("weather", {"days": 2})], "tool_calls"
    assert ask(server, tools=TOOLS, temperature=0) == expected
    _, content, calls, reason = ask(server, tools=TOOLS, tool_choice="none", temperature=0)
    assert ("<tool_call>" in content, calls, reason) == (True, [], "stop")


def test_a_stop_string_ends_only_the_answer(server):
    for stop in ("Hmm", "think", "\n\n"):
        assert ask(server, stop=stop, temperature=0) == ask(server, temperature=0)
    assert ask(server, stop=["\n", "."], temperature=0) == ("Hmm.", "Look:", [], "stop")


def test_reasoning_that_the_prompt_opened_stays_reasoning_when_cut_off(server):
    assert ask(server, "<think>", max_tokens=1, temperature=0) == ("Hmm.", None, [], "length")


@pytest.mark.parametrize(
    ("prompt", "thought"), [("?", "Hmm."), ("<think>", "Hmm."), ("<think></think>\n\n", None)]
)
def test_a_form_is_forced_only_after_the_reasoning(server, prompt, thought):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMAS["weather"]}}
    reasoning, content, _, reason = ask(server, prompt, response_format=form)
    assert (reasoning, reason) == (thought, "stop")
    Forecast.model_validate_json(content)


def test_only_allowed_tools_are_called(server):
    def allowing(name):
        tools = [{"type": "function", "function": {"name": name}}]
        return {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools}}

    for name in SCHEMAS:
        options = {"tool_choice": allowing(name), "parallel_tool_calls": False}
        assert [called for called, _ in ask(server, tools=TOOLS, **options)[2]] == [name]
    with pytest.raises(openai.BadRequestError, match="'other', not in tools"):
        ask(server, tools=TOOLS, tool_choice=allowing("other"))


def test_mistrals_special_tokens_make_a_call_with_an_id_of_its_kind(server, monkeypatch):
    monkeypatch.setitem(vars(server.fleet.models[0].settings), "tool_call_parser", "mistral")
    messages, create = [{"role": "user", "content": "!"}], server.client.chat.completions.create
    [choice] = create(model="m", messages=messages, tools=TOOLS, temperature=0).choices
    assert summary(choice) == (None, None, [("ough", {})], "tool_calls")
    assert re.fullmatch("[a-zA-Z0-9]{9}", choice.message.tool_calls[0].id)


@pytest.mark.parametrize("choice", ["required", "weather", "time"])
def test_a_forced_call(server, choice):
    named = {"type": "function", "function": {"name": choice}}
    for seed in range(3):
        options = {"tool_choice": named if choice in SCHEMAS else choice, "seed": seed}
        reasoning, content, calls, reason = ask(server, tools=TOOLS, **options)
        assert (reasoning, content, reason) == ("Hmm.", None, "tool_calls")
        for name, arguments in calls:
            assert choice in ("required", name)
            jsonschema.validate(arguments, SCHEMAS[name] or {"const": {}})


def test_a_forced_call_takes_the_place_of_a_format_even_if_that_is_wrong(server):
    options = {"tool_choice": TOOLS[1], "response_format": {"type": "json_schema"}}
    assert ask(server, tools=TOOLS, **options)[1:] == (None, [("time", {})], "tool_calls")


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_cannot_go_on_is_the_clients_error(server, monkeypatch, stream):
    monkeypatch.setattr(Grammar, "error", "it cannot go on")
    body = {"prompt": "a", "guided_regex": "a+", "stream": stream}
    reply = server.http.post("/v1/completions", json=body)
    assert (reply.status_code, reply.json()["error"]["message"]) == (400, "it cannot go on")


def test_a_turn_gives_the_same_events_whole_or_in_pieces(server):
    """Without a protocol. The second call is dropped, since the turn allows only one."""
    plan = chat_plan.ChatPlan(server.fleet.models[0], is_automatic=False)
    given = Chat([{"role": "user", "content": "?"}], TOOLS)
    [prompt], params = plan.prepare(Turn(given, {"seed": 3}, "auto", parallel_calls=False))
    assert (prompt["prompt"], params.seed, params.max_tokens) == ("?", 3, None)
    pieces = [*WORDS[:-2], WORDS[-2][:12], WORDS[-2][12:], WORDS[-1], *WORDS[-4:]]
    whole = list(plan.events(CompletionOutput(0, "".join(pieces), [], None, finish_reason="stop")))
    call = Call(0, whole[2].id, "weather", '{"days": 2}')
    assert [(type(x), *x) for x in whole] == [
        (Reasoning, "Hmm."),
        (Text, "Look:"),
        (Call, *call),
        (Finish, "calls", None),
    ]
    samples = [CompletionOutput(1, piece, [], None) for piece in pieces]
    samples[-1].finish_reason = "length"
    thought, text, *calls, finish = (x for sample in samples for x in plan.events(sample))
    assert (thought.text, text.text, finish.reason) == ("Hmm.", "Look:", "length")
    assert "".join(x.arguments for x in calls) == call.arguments
    assert [(bool(x.id), x.name) for x in calls] == [(True, "weather"), (False, None)]


def test_a_bad_form_after_reasoning_is_the_clients_error(server):
    with pytest.raises(openai.BadRequestError, match="structured_outputs"):
        ask(server, extra_body={"guided_json": "{bad"})


def test_nan_logits_are_a_server_error_that_names_the_cause(server):
    with pytest.raises(openai.InternalServerError, match="non-finite"):
        ask(server, "\0")


@pytest.mark.slow
def test_gpt_oss_needs_no_flags_and_is_forced_in_its_final_channel(folder, tokenizer, tmp_path):
    make_variant("gpt_oss").save_pretrained(shutil.copytree(folder, tmp_path / "model"))
    structure = {"structured_outputs": {"choice": ["yes", "no"]}}
    with server_thread({"m": tmp_path / "model"}) as server:
        for start, reasons in (("a", True), ("f", False)):  # of "analysis" and "final"
            bias = {tokenizer.token_to_id(start): 30, tokenizer.token_to_id("<|end|>"): 15}
            options = {"logit_bias": bias, "temperature": 0, "frequency_penalty": 2}
            reasoning, content, *_ = ask(server, "x", **options, extra_body=structure)
            assert (bool(reasoning), content in ("yes", "no")) == (reasons, True)


def test_a_call_that_was_cut_off_can_be_sent_back(server):
    create, question = server.client.chat.completions.create, {"role": "user", "content": "?"}
    options = {"model": "m", "tools": TOOLS, "temperature": 0}
    for max_tokens in range(1, len(WORDS) + 1):
        [choice] = create(messages=[question], max_tokens=max_tokens, **options).choices
        calls = choice.message.tool_calls or ()
        results = [{"role": "tool", "tool_call_id": x.id, "content": None} for x in calls]
        history = [question, choice.message, *results, question]
        assert create(messages=history, **options).choices[0].finish_reason == "tool_calls"


def test_a_call_inside_an_open_thought(server):
    expected = "Look:", None, [("weather", {"days": 2})], "tool_calls"
    skipping = {server.fleet.models[0].engine.inputs.tokenizer.added_token_id(CALL[0]): 3}
    assert ask(server, "<think>\n", tools=TOOLS, temperature=0, logit_bias=skipping) == expected


def test_tools_on_auto_with_a_format_give_a_call_or_the_json(server, tokenizer):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": [1]}}}
    options = {"tools": TOOLS, "response_format": form, "temperature": 0}
    for start, expected in [
        ("<tool_call>", (None, [("weather", {"days": 2})])),
        ("[", ("[1]", [])),
    ]:
        bias = {tokenizer.token_to_id(start): 3}
        assert ask(server, **options, logit_bias=bias)[1:3] == expected


@pytest.mark.parametrize(
    ("name", "asking", "idle"),
    [
        ("return_routed_experts", True, False),
        ("lora_path", "adapter", None),
        ("modalities", ["text", "audio"], ["text"]),
        ("verbosity", "low", "medium"),
        ("use_beam_search", True, False),
        ("routed_experts_prompt_start", 3, 0),
        ("vllm_xargs", {"a": 1}, {}),
        ("separate_reasoning", False, True),
        ("truncation_side", "middle", "left"),
    ],
)
def test_a_field_that_we_lack_is_refused_unless_it_asks_for_nothing(server, name, asking, idle):
    assert ask(server, max_tokens=1, extra_body={name: idle})[-1] == "length"
    with pytest.raises(openai.BadRequestError, match=name):
        ask(server, extra_body={name: asking})


def test_tokenize_refuses_a_template_too(server):
    body = {"messages": [{"role": "user", "content": "a"}], "chat_template": "{{ 1 }}"}
    assert server.http.post("/tokenize", json=body).json()["error"]["param"] == "chat_template"


def test_truncation_cuts_the_side_that_it_is_told_to(server):
    body = {"prompt": [1, 2, 3], "truncate_prompt_tokens": 2, "return_token_ids": True}
    for side, kept in [("left", [2, 3]), ("right", [1, 2])]:
        reply = server.http.post("/v1/completions", json=body | {"truncation_side": side})
        assert reply.json()["choices"][0]["prompt_token_ids"] == kept


def test_tools_and_the_prompt_are_read_once_and_off_the_event_loop(server, monkeypatch):
    loops = []

    def watched(function):
        return lambda *x: loops.append(asyncio._get_running_loop()) or function(*x)

    monkeypatch.setattr(chat_plan, "render", watched(chat_plan.render))
    monkeypatch.setattr(chat, "_tools", watched(chat._tools))
    for name in ("schemas_by_name", "thinking_state"):
        monkeypatch.setattr(parser, name, watched(getattr(parser, name)))
    messages = [{"role": "user", "content": "?"}]
    server.client.chat.completions.create(model="m", messages=messages, tools=TOOLS, n=5)
    assert loops == [None] * 4
