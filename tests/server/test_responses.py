"""/v1/responses, from a model with a script."""

import json
import re
from functools import partial

import openai
import pydantic
import pytest
from openai.types import ErrorObject

from jaxllm.server.openai.responses.store import ResponseStore
from tests.support.agents import SCHEMA, events_of, whole_reply

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": SCHEMA}
GEO = {"type": "namespace", "name": "geo", "description": "", "tools": [WEATHER | {"name": "find"}]}
IMAGE = {"type": "input_image", "image_url": "http://example.invalid/a.png"}


def without_ids(value):
    text = re.sub(r"\b([a-z]+)_[0-9a-f]{24,32}\b", r"\1", json.dumps(value))
    return json.loads(re.sub(r'(_at|"cached_tokens)": \d+', r'\1": 0', text))


@pytest.fixture
def ask(agent_server):
    """The whole response, after checking that the stream's events add up to the same."""

    def ask(given, **fields):
        body = {"input": given, "tools": [WEATHER]} | fields
        *events, last = events_of(agent_server, PATH, body)
        whole = whole_reply(agent_server, PATH, body)
        assert last["type"] == f"response.{whole['status']}"
        assert without_ids(last["response"]) == without_ids(whole)
        assert [x["sequence_number"] for x in [*events, last]] == list(range(len(events) + 1))
        assert [x["response"]["output"] for x in events[:2]] == [[], []]
        indices = [event["output_index"] for event in events[2:]]
        assert indices == sorted(indices)
        for index, item in enumerate(last["response"]["output"]):
            added, *inner, done = (x for x in events[2:] if x["output_index"] == index)
            assert (added["type"], done["item"]) == ("response.output_item.added", item)
            assert {x["item_id"] for x in inner} == {item["id"], added["item"]["id"]}
            assert "".join(x.get("delta", "") for x in inner) == summary(item)[-1]
        return whole

    return ask


def summary(item):
    if "call_id" in item:
        return item["name"], item.get("arguments", item.get("input"))
    return item["type"], item["content"][0]["text"]


def items(response):
    return list(map(summary, response["output"]))


def test_reasoning_and_a_call_need_no_flags_though_chat_still_does(ask, agent_server):
    response = ask("Hi")
    assert items(response) == [("reasoning", "Plan 0."), ("weather", '{"town": "T0"}')]
    assert (response["usage"]["output_tokens"], response["tools"]) == (3, [WEATHER])
    assert 0 < response["usage"]["output_tokens_details"]["reasoning_tokens"] <= 3
    chat = partial(agent_server.client.chat.completions.create, model="m")
    messages = [{"role": "user", "content": "Hi"}]
    assert chat(messages=messages).choices[0].message.content.startswith("<think>")
    with pytest.raises(openai.BadRequestError, match="--enable-auto-tool-choice"):
        chat(messages=messages, tools=[{"type": "function", "function": {"name": "f"}}])


def test_items_keep_their_order_and_come_back_as_one_message(ask, last_prompt):
    response = ask("<cue mixed>")
    texts = [("message", "Fürst."), ("weather", '{"town": "A"}'), ("message", "\nThen.")]
    assert items(response) == texts
    ask([*response["output"], {"role": "user", "content": "ok"}])
    assert '[assistant]Fürst.\nThen.weather{"town": "A"}[user]ok' in last_prompt()


def test_a_reply_that_is_cut_off_is_incomplete_and_can_be_sent_back(ask):
    response = ask("<cue mixed>", max_output_tokens=1)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]
    assert ask("Go on", previous_response_id=response["id"])["status"] == "completed"


def test_codexs_tools_become_functions_and_their_calls_change_back(ask, last_prompt):
    form = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        WEATHER,
        GEO,
        {"type": "web_search"},
        {"type": "custom", "name": "patch", "format": form},
    ]
    _, found = ask("<cue two>", tools=tools)["output"]
    assert (found["namespace"], found["name"]) == ("geo", "find")
    [patch] = ask("<cue patch>", tools=tools)["output"]
    assert (patch["type"], patch["input"]) == ("custom_tool_call", "a\nb")
    results = [
        {"type": "function_call_output", "call_id": found["call_id"], "output": [IMAGE]},
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "done"},
    ]
    ask([found, patch, *results], tools=tools)
    calls = '[assistant]geo__find{}patch{"input": "a\\nb"}'
    note = "[input_image left out: this model reads only text]"
    assert last_prompt() == f"weather;geo__find;patch;{calls}[tool]{note}[tool]done<cue 2>"


def test_tools_that_come_later_are_described_in_their_place(ask, last_prompt):
    first, later = ({"type": "additional_tools", "tools": [x]} for x in (WEATHER, GEO))
    given = [first, {"role": "user", "content": "Hi"}, later]
    _, found = ask([*given, {"role": "user", "content": "<cue two>"}], tools=[])["output"]
    assert (found["namespace"], found["name"]) == ("geo", "find")
    assert last_prompt().startswith("weather;[user]Hi[system]The tool geo__find can now be called")


def test_the_choice_of_tools(ask, last_prompt):
    assert items(ask("<cue two>", parallel_tool_calls=False)) == [("weather", "{}")]
    assert [x["type"] for x in ask("Hi", tool_choice="none")["output"]] == ["reasoning", "message"]
    now = {"type": "function", "name": "now", "parameters": {"additionalProperties": False}}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [now]}
    for choice in ({"type": "function", "name": "now"}, allowed):
        options = {"tool_choice": choice, "parallel_tool_calls": False, "thinking_token_budget": 0}
        assert items(ask("<cue two>", tools=[WEATHER, now], **options))[-1] == ("now", "{}")
    assert last_prompt().startswith("now;[user]")


def test_the_clients_parse_gets_its_type(agent_server):
    class Forecast(pydantic.BaseModel):
        is_wet: bool

    options = {"model": "m", "input": "<cue two>", "extra_body": {"thinking_token_budget": 0}}
    parsed = agent_server.client.responses.parse(**options, text_format=Forecast).output_parsed
    assert isinstance(parsed, Forecast)


def test_reasoning_comes_back_in_any_form_that_a_client_keeps(ask, last_prompt):
    thought, _ = ask("Hi", include=["reasoning.encrypted_content"])["output"]
    forms = [
        {"type": "item_reference", "id": thought["id"]},
        {"id": thought["id"]},
        {"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]},
        thought | {"encrypted_content": "from another server"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Plan 0."}]},
    ]
    for form in forms:
        ask([form, {"role": "user", "content": "ok"}], tools=[])
        assert last_prompt() == "[assistant]Plan 0.[user]ok<cue 0>"


def test_effort_reaches_the_template(ask, last_prompt):
    for effort, ending in (("high", "[True]high<cue 0>"), ("none", "[False]none<cue 0>")):
        assert ask("Hi", reasoning={"effort": effort})["reasoning"] == {"effort": effort}
        assert last_prompt().endswith(ending)


def test_a_chain_keeps_hidden_reasoning_but_not_instructions(ask, last_prompt):
    first = ask("Hi", instructions="Old.", include_reasoning=False)
    assert [item["type"] for item in first["output"]] == ["function_call"]
    second = ask("<cue two>", previous_response_id=first["id"], instructions="New.", tools=[])
    ask("Bye", previous_response_id=second["id"], tools=[])
    assert last_prompt().startswith(
        '[user]Hi[assistant]Plan 0.weather{"town": "T0"}[user]<cue two>'
    )


def test_a_stored_response_can_be_read_counted_and_deleted(ask, agent_server):
    responses, first = agent_server.client.responses, ask("Hi", metadata={"a": "b"})
    assert responses.retrieve(first["id"]).to_dict() == first
    following = {"model": "m", "input": "More", "previous_response_id": first["id"]}
    num_tokens = responses.input_tokens.count(**following).input_tokens
    assert responses.create(**following).usage.input_tokens == num_tokens
    responses.delete(first["id"])
    for gone in (first, ask("Hi", store=False)):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone["id"])
        with pytest.raises(openai.NotFoundError, match="Item with id"):
            responses.create(model="m", input=[{"id": gone["output"][0]["id"]}])
        with pytest.raises(openai.BadRequestError) as error:
            responses.create(**following | {"previous_response_id": gone["id"]})
        assert error.value.code == "previous_response_not_found"


def test_old_responses_make_way_and_a_huge_one_is_not_kept(agent_server):
    def create(size):
        return whole_reply(agent_server, PATH, {"input": "Hi", "metadata": {"a": "b" * size}})

    def is_kept(response):
        return agent_server.http.get(f"{PATH}/{response['id']}").is_success

    made = [create(30_000) for _ in range(5)]
    assert list(map(is_kept, made)) == [False] * 2 + [True] * 3
    huge = create(70_000)
    assert (huge["store"], is_kept(huge), is_kept(made[-1])) == (False, False, True)


def test_the_store_drops_the_least_recently_used():
    store = ResponseStore(max_bytes=3 * (512 + 3))
    for name in "abc":
        assert store.add({("item", name): name})
    store.get(("item", "a"))
    store.remove(("item", "c"))
    for name in "de":
        store.add({("item", name): name})
    assert [name for name in "abcde" if store.get(("item", name))] == ["a", "d", "e"]


def test_references_cannot_multiply_a_body(ask, agent_server):
    references = [{"id": ask("Hi")["output"][0]["id"]}] * 10_000
    assert agent_server.http.post(PATH, json={"input": references}).status_code == 413


def test_truncation_drops_the_oldest_turns(ask, agent_server, last_prompt):
    turns = [
        {"role": role, "content": f"{n:050}"} for n in range(9) for role in ("assistant", "user")
    ]
    given = [{"role": "developer", "content": "Rule."}, *turns]
    assert agent_server.http.post(PATH, json={"input": given}).status_code == 400
    assert 256 < ask(given, truncation="auto", tools=[])["usage"]["input_tokens"] <= 384
    assert re.fullmatch(r"\[system\]Rule.\[user\]0+6.*\[user\]0+8<cue 0>", last_prompt())
    too_long = {"input": [*turns, {"role": "user", "content": "x" * 600}], "truncation": "auto"}
    error = agent_server.http.post(PATH, json=too_long).json()["error"]
    assert error["code"] == "context_length_exceeded"


def test_a_failure_in_a_stream_is_an_event_that_the_client_raises(agent_server, in_lockstep):
    *_, failed, last = events_of(agent_server, PATH, {"input": "<cue fails>"})
    assert (failed["response"]["status"], last["type"]) == ("failed", "error")
    assert "non-finite" in failed["response"]["error"]["message"]
    with pytest.raises(openai.APIError, match="non-finite"):
        list(agent_server.client.responses.create(model="m", input="<cue fails>", stream=True))


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"model": "other"}, 404, "no model 'other'"),
        ({"input": []}, 400, "input: it is empty"),
        ({"input": 3}, 400, "a string or a list"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, 400, "input.0.content.0: a part of"),
        ({"input": [{"role": "tool", "content": ""}]}, 400, "this message item"),
        ({"input": [{"type": "compaction"}]}, 400, "'compaction' is not supported"),
        ({"input": "x" * 600}, 400, "maximum context length"),
        ({"input": "x" * 2**20}, 413, "1,048,576 bytes"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "beside the type"),
        ({"tool_choice": {"type": "web_search"}}, 400, "tool_choice: it must be"),
        ({"tool_choice": {"type": "function", "name": "f"}}, 400, "'f', not in tools"),
        ({"text": {"format": {"type": "json_schema"}}}, 400, "needs its schema"),
        ({"metadata": {"a": float("nan")}}, 400, "NaN"),
        ({"include": ["message.output_text.logprobs"]}, 400, "logprobs"),
        ({"background": True}, 400, "background is not supported"),
        ({"conversation": "conv_1"}, 400, "conversation is not supported"),
        ({"max_output_tokens": 0}, 400, "max_output_tokens"),
    ],
    ids=lambda value: ascii(value)[:25],
)
def test_a_bad_request_gets_its_status_even_as_a_stream(agent_server, fields, status, message):
    body = json.dumps({"input": "Hi", "stream": True} | fields)
    reply = agent_server.http.post(PATH, content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code == status
    assert message in ErrorObject.model_validate(reply.json()["error"], strict=True).message
