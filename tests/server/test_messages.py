"""Anthropic's /v1/messages, from a model with a script."""

import json
import re

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse

from jaxllm.server.anthropic import messages
from tests.support.agents import SCHEMA, anthropic_client, events_of, whole_reply

PATH = "/v1/messages"
WEATHER = {"name": "weather", "input_schema": SCHEMA}
NOW = {"name": "now", "input_schema": {"type": "object", "additionalProperties": False}}
DEFERRED = NOW | {"defer_loading": True}
IMAGE = {"type": "image", "source": {"type": "url", "url": "http://example.invalid/a.png"}}
USE = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def text(words):
    return {"type": "text", "text": words}


def body_of(given, **fields):
    listed = [user(given)] if isinstance(given, str) else given
    return {"model": "m", "max_tokens": 100, "messages": listed, "tools": [WEATHER]} | fields


def summary(message):
    keys = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [block[keys[block["type"]]] for block in message["content"]], message["stop_reason"]


@pytest.fixture
def ask(agent_server):
    """The whole message, after checking that the client puts the same together from the stream."""
    client = anthropic_client(agent_server)

    def ask(given, **fields):
        body = body_of(given, **fields)
        kinds = " ".join(event["type"] for event in events_of(agent_server, PATH, body))
        block = "content_block_start (content_block_delta )+content_block_stop "
        assert re.fullmatch(f"message_start ({block})*message_delta message_stop", kinds)
        with client.messages.stream(
            model="m", max_tokens=1, messages=[], extra_body=body
        ) as stream:
            streamed = stream.get_final_message().to_dict()
        whole = whole_reply(agent_server, PATH, body)
        assert summary(streamed) == summary(whole)
        assert (streamed["usage"], streamed["stop_sequence"]) == (
            whole["usage"],
            whole["stop_sequence"],
        )
        return whole

    return ask


def test_blocks_keep_their_order_and_come_back_as_one_message(ask, last_prompt):
    assert summary(ask("Hi")) == (["Plan 0.", {"town": "T0"}], "tool_use")
    message = ask("<cue mixed>")
    assert summary(message) == (["Fürst.", {"town": "A"}, "\nThen."], "tool_use")
    ask([user("a"), assistant(message["content"]), user("ok")])
    assert '[assistant]Fürst.\nThen.weather{"town": "A"}[user]ok' in last_prompt()


def test_a_broken_or_cut_off_call_still_has_an_object_as_its_input(ask):
    assert summary(ask("<cue broken>")) == ([{"invalid_json": '{"town": 1e999}'}], "tool_use")
    cut_off = ["Fürst.", {"invalid_json": '{"to'}], "max_tokens"
    assert summary(ask("<cue mixed>", max_tokens=1)) == cut_off


def test_an_eager_tools_input_is_sent_as_it_comes(agent_server):
    body = body_of("<cue mixed>", tools=[WEATHER | {"eager_input_streaming": True}], max_tokens=1)
    deltas = [x["delta"] for x in events_of(agent_server, PATH, body) if "delta" in x]
    assert [x["partial_json"] for x in deltas if "partial_json" in x] == ['{"to']


def test_a_stream_that_holds_text_back_sends_pings(agent_server, monkeypatch):
    monkeypatch.setattr(messages, "_PING_INTERVAL_S", -1)
    assert {"type": "ping"} in events_of(agent_server, PATH, body_of("Hi"))


def test_a_stop_sequence_ends_only_the_answer_and_is_named(ask):
    message = ask("<cue 2>", stop_sequences=["Plan", " days"])
    assert summary(message) == (["Plan 2.", "Sunny for 2"], "stop_sequence")
    assert message["stop_sequence"] == " days"


def test_thinking_can_be_off_or_omitted_and_still_comes_back(ask, last_prompt):
    assert summary(ask("Hi", thinking={"type": "disabled"}))[0] == [{"town": "T0"}]
    assert last_prompt().endswith("[False]<cue 0>")
    options = {"thinking": {"type": "adaptive", "display": "omitted"}}
    message = ask("Hi", **options, output_config={"effort": "low"})
    assert summary(message)[0] == ["", {"town": "T0"}]
    assert last_prompt().endswith("[True]low<cue 0>")
    assert message["usage"]["output_tokens_details"]["thinking_tokens"] > 0
    ask([user("Hi"), assistant(message["content"]), user("ok")])
    assert "[assistant]Plan 0.weather" in last_prompt()


def test_a_budget_closes_the_thought(ask):
    opened = [user("Hi"), assistant("<think>")]
    options = {"logit_bias": {"64": 100}, "max_tokens": 20}  # it says only "a"
    message = ask(opened, thinking={"type": "enabled", "budget_tokens": 5}, **options)
    assert summary(message) == (["a" * 5, "a" * (20 - 5 - len("</think>"))], "max_tokens")


def test_claude_codes_request_keeps_its_prefix_from_turn_to_turn(ask, last_prompt):
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "is_error": True,
        "content": [text("No"), IMAGE],
    }
    history = [
        user([text("Hi"), text("there")]),
        assistant([{"type": "redacted_thinking", "data": "x"}, USE]),
        user([text("Hurry."), result]),
        {"role": "system", "content": [text("Be brief.")]},
    ]
    system = [text("x-anthropic-billing-header: cch=1f;"), text("Rule.") | {"cache_control": {}}]
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    ask(history, system=system, tools=[WEATHER, hosted], context_management={"edits": []})
    assert last_prompt() == (
        "weather;[system]Rule.[user]Hi\nthere[assistant]weather{}"
        "[tool]Error: No\n[image left out: this model reads only text]"
        "[user]Hurry.[system]Be brief.<cue 1>"
    )


def change(kind, **tool):
    return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}


def test_tools_that_come_or_go_later_leave_the_prompts_start_alone(ask, last_prompt):
    reference = {"type": "tool_reference", "tool_name": "now"}
    found = {"type": "tool_result", "tool_use_id": "a", "content": [reference] * 2}
    history = [user("Hi"), assistant([USE]), user([found])]
    history += [change("addition", definition=NOW | {"name": "new"}), change("removal", **WEATHER)]
    ask(history, tools=[WEATHER, DEFERRED, DEFERRED | {"name": "unused"}])
    now, new = (
        f"The tool {name} can now be called like the others: "
        + json.dumps({"name": name, "description": "", "parameters": NOW["input_schema"]})
        for name in ("now", "new")
    )
    assert last_prompt() == (
        f"weather;[user]Hi[assistant]weather{{}}[tool]{now}\nThe tool now can be called."
        f"[system]{new}[system]The tool weather can no longer be called.<cue 1>"
    )


def test_a_forced_call_is_to_a_tool_that_is_on_offer_by_then(ask):
    changes = [change("addition", name="now"), change("removal", name="weather")]
    options = {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    options |= {"tools": [WEATHER, DEFERRED], "thinking_token_budget": 0}
    assert ask([*changes, user("<cue two>")], **options)["content"][-1]["name"] == "now"


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [WEATHER, DEFERRED, {"type": "tool_search_tool_bm25_20251119"}]},
        {"tools": [WEATHER | {"defer_loading": True}, DEFERRED]},
        {"tools": [WEATHER, DEFERRED], "tool_choice": {"type": "tool", "name": "now"}},
    ],
    ids=["hosted-search", "all-deferred", "forced"],
)
def test_a_deferred_tool_that_nothing_would_load_is_shown(ask, last_prompt, fields):
    ask("Hi", max_tokens=1, **fields)
    assert last_prompt().startswith("weather;now;[user]")


def test_a_document_of_text_is_read(ask, last_prompt):
    source = {"type": "text", "media_type": "text/plain", "data": "Rain."}
    ask([user([{"type": "document", "title": "Log", "source": source}])], tools=[])
    assert last_prompt() == "[user]Log\nRain.<cue 0>"


def test_a_last_message_of_the_assistant_is_continued(ask, last_prompt):
    assert summary(ask([user("Hi"), assistant("So <cue 2>")], tools=[]))[1] == "end_turn"
    assert last_prompt() == "[user]Hi[assistant]So <cue 2>"
    ask([user("Hi"), assistant("")], tools=[])
    assert last_prompt() == "[user]Hi<cue 0>"


def test_the_choice_of_tools(ask):
    single = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(ask("<cue two>")["content"]) == 2
    assert len(ask("<cue two>", tool_choice=single)["content"]) == 1
    assert ask("Hi", tool_choice={"type": "none"})["stop_reason"] == "end_turn"
    for choice in ({"type": "tool", "name": "now"}, single | {"type": "any"}):
        message = ask("<cue two>", tools=[NOW], tool_choice=choice, thinking_token_budget=0)
        assert (message["content"][-1]["name"], summary(message)[0][-1]) == ("now", {})


def test_the_clients_parse_gets_its_type(agent_server):
    class Forecast(pydantic.BaseModel):
        is_wet: bool

    parse = anthropic_client(agent_server).messages.parse
    options = body_of("<cue two>", tools=[], extra_body={"thinking_token_budget": 0})
    assert isinstance(parse(**options, output_format=Forecast).parsed_output, Forecast)


def test_either_header_may_hold_the_key(agent_server):
    client = anthropic_client(agent_server)
    count = {"model": "m", "messages": [user("x" * 10**5)]}  # far beyond the context
    assert client.beta.messages.count_tokens(**count).input_tokens == 10**5 + len("[user]") + 1
    assert agent_server.http.post(f"{PATH}/count_tokens", json=count).is_success
    with pytest.raises(anthropic.AuthenticationError) as error:
        client.with_options(api_key="wrong").messages.count_tokens(**count)
    assert error.value.body["error"]["type"] == "authentication_error"
    assert error.value.request_id == error.value.body["request_id"]


def test_a_failure_in_a_stream_is_an_event_that_the_client_raises(agent_server, in_lockstep):
    last = events_of(agent_server, PATH, body_of("<cue fails>"))[-1]
    assert ErrorResponse.model_validate(last, strict=True).error.type == "api_error"
    create = anthropic_client(agent_server).messages.create
    with pytest.raises(anthropic.APIStatusError, match="non-finite"):
        list(create(**body_of("<cue fails>"), stream=True))


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"model": "claude"}, 404, "this server has 'm'"),
        ({"max_tokens": None}, 400, "max_tokens"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [user([IMAGE])]}, 400, "messages.0.content.0: a part of type 'image'"),
        ({"messages": [user(None)]}, 400, "a string or a list of blocks"),
        ({"messages": [assistant([USE | {"input": "x"}])]}, 400, "this tool_use block"),
        ({"messages": [{"role": "tool", "content": ""}]}, 400, "the role must be"),
        ({"messages": [user("x" * 600)]}, 400, r"^prompt is too long: 6\d\d tokens > 511 maximum"),
        ({"tools": [{"name": "f"}]}, 400, "input_schema"),
        ({"messages": [change("removal", server_name="s")]}, 400, "must name or define one tool"),
        ({"tool_choice": {"type": "tool"}}, 400, "needs a name"),
        ({"tool_choice": "auto"}, 400, "^tool_choice: "),
        ({"mcp_servers": [{"url": "http://example.invalid"}]}, 400, "mcp_servers is not supported"),
    ],
    ids=lambda value: ascii(value)[:25],
)
def test_a_bad_request_gets_an_error_in_anthropics_shape(agent_server, fields, status, message):
    reply = agent_server.http.post(PATH, json=body_of("Hi", stream=True, **{"model": "m"} | fields))
    error = ErrorResponse.model_validate_json(reply.text, strict=True).error
    kind = {400: "invalid_request_error", 404: "not_found_error"}[status]
    assert (reply.status_code, error.type) == (status, kind)
    assert re.search(message, error.message)


def test_faults_outside_a_body_have_that_shape_too(agent_server):
    post = agent_server.http.post
    replies = {
        "request_too_large": post(PATH, json=body_of("x" * 2**20)),
        "not_found_error": post(f"/v1{PATH}"),
        "invalid_request_error": post(PATH, content=json.dumps(body_of("Hi"))[:-1]),
    }
    assert {x.json()["error"]["type"]: x for x in replies.values()} == replies
    assert "must not end in /v1" in replies["not_found_error"].text
