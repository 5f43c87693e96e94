"""What holds on every route that runs a model."""

import base64
import json
import random
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import openai
import pytest

from tests.support.agents import SCHEMA
from tests.support.embedders import assert_close, save_embedder
from tests.support.engine import assert_nothing_held, stepping_while, wait_until_idle
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.servers import KEY, num_sequences, server_thread, wait_until

HELLO = [{"role": "user", "content": "Hi" * 20}]
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 9},
    "/v1/responses": {"input": HELLO, "max_output_tokens": 9},
    "/v1/messages": {"messages": HELLO, "max_tokens": 9},
    "/v1/embeddings": {"input": "Hi" * 20},
}
NEW, GENERATING = list(BODIES)[1:], list(BODIES)[:3]


@pytest.fixture
def submitted(agent_server, monkeypatch):
    model, requests = agent_server.fleet.models[0], []
    submit = model.submit
    monkeypatch.setattr(
        model, "submit", lambda new, sink: requests.extend(new) or submit(new, sink)
    )
    return requests


@pytest.mark.parametrize("path", BODIES)
def test_priority_and_the_salt_reach_the_engine(agent_server, submitted, path):
    body = BODIES[path] | {"priority": -3, "cache_salt": "s"}
    agent_server.http.post(path, json=body).raise_for_status()
    assert [(x.priority, x.salts) for x in submitted] == [(-3, ((0, b"s"),))]


@pytest.mark.parametrize("path", GENERATING)
def test_tokens_can_be_allowed_and_words_banned(agent_server, path):
    fields = {"allowed_token_ids": [64, 65], "bad_words": ["aaa"], "logit_bias": {"64": 100}}
    assert '"aabaabaab"' in agent_server.http.post(path, json=BODIES[path] | fields).text
    off = dict.fromkeys(("allowed_token_ids", "bad_words", "thinking_token_budget"), [])  # noqa: RUF024
    assert "Plan 0." in agent_server.http.post(path, json=BODIES[path] | off).text


def test_chat_can_hide_and_limit_the_reasoning(agent_server, monkeypatch):
    monkeypatch.setitem(vars(agent_server.fleet.models[0].settings), "reasoning_parser", "nano_v3")

    def ask(content, **fields):
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 12} | fields
        message = agent_server.http.post(GENERATING[0], json=body).json()["choices"][0]["message"]
        return message.get("reasoning"), message["content"]

    assert ask("<cue 2>") == ("Plan 2.", "Sunny for 2 days.")
    assert ask("<cue 2>", include_reasoning=False) == (None, "Sunny for 2 days.")
    assert ask("<cue\n<think>", thinking_token_budget=3, logit_bias={"64": 100}) == ("aaa", "a")


@pytest.mark.parametrize("path", NEW)
def test_the_queues_limit_and_sleep_refuse_a_request(agent_server, monkeypatch, path):
    http = agent_server.http
    with monkeypatch.context() as patch:
        patch.setitem(vars(agent_server.fleet._settings), "max_queued_samples", 0)
        full = http.post(path, json=BODIES[path])
    assert (full.status_code, full.headers["Retry-After"]) == (429, "1")
    engine = agent_server.fleet.models[0].engine
    wait_until_idle(engine)
    with ThreadPoolExecutor(1) as thread, stepping_while(engine, lambda: False):
        aborted = thread.submit(http.post, path, json=BODIES[path])
        wait_until(lambda: num_sequences(engine))
        http.post("/sleep?level=0")
    asleep = http.post(path, json=BODIES[path])
    http.post("/wake_up")
    assert (aborted.result().status_code, asleep.status_code) == (503, 503)
    assert "aborted" in aborted.result().json()["error"]["message"]


@pytest.mark.parametrize("path", NEW)
def test_a_disconnect_aborts_the_request(agent_server, path):
    wait_until_idle(engine := agent_server.fleet.models[0].engine)
    content = json.dumps(BODIES[path] | {"stream": True})
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nx-api-key: {KEY}\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
    with stepping_while(engine, lambda: False):
        with agent_server.connect() as link:
            link.sendall((head + content).encode())
            wait_until(lambda: num_sequences(engine))
        wait_until(lambda: not num_sequences(engine))
    assert_nothing_held(engine)
    assert not agent_server.fleet.models[0].num_samples


_TEXT = {"type": "text", "text": "a"}
_FUNCTION = {"type": "function", "name": "weather", "description": "d", "parameters": SCHEMA}
RICH = {
    "/v1/responses": {
        "instructions": "a",
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "content": [_TEXT], "encrypted_content": "jaxllm.YQ=="},
            {
                "type": "function_call",
                "call_id": "a",
                "name": "f",
                "namespace": "n",
                "arguments": "{}",
            },
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "a"},
            {"type": "function_call_output", "call_id": "a", "output": [_TEXT]},
            {"type": "additional_tools", "tools": [{"type": "custom", "name": "p", "format": {}}]},
        ],
        "tools": [_FUNCTION, {"type": "namespace", "name": "n", "tools": [_FUNCTION]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [_FUNCTION]},
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"format": {"type": "text"}, "verbosity": "low"},
        "metadata": {"a": "b"},
        "truncation": "auto",
        "include": ["reasoning.encrypted_content"],
    },
    "/v1/messages": {
        "system": [_TEXT],
        "messages": [
            {
                "role": "user",
                "content": [{"type": "search_result", "title": "a", "content": [_TEXT]}],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "", "signature": "jaxllm.YQ=="},
                    {"type": "tool_use", "id": "a", "name": "weather", "input": {"a": 1}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "content": [_TEXT]}],
            },
            {"role": "system", "content": [{"type": "tool_removal", "tool": {"name": "f"}}]},
        ],
        "tools": [{"name": "weather", "input_schema": SCHEMA, "eager_input_streaming": True}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "stop_sequences": ["a"],
    },
    "/v1/embeddings": {"input": [[1, 2], "a"], "dimensions": 4, "truncate_prompt_tokens": 9},
}
JUNK = [
    None,
    True,
    -1,
    2**70,
    0.5,
    float("nan"),
    "",
    "\ud800",
    "é",
    [],
    [None],
    [[]],
    {},
    {"type": []},
]


def places(value):
    inner = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in inner:
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


@pytest.mark.slow
@pytest.mark.parametrize("path", RICH)
def test_junk_anywhere_in_a_body_is_never_the_servers_fault(agent_server, path):
    """schemathesis sees items and blocks only as objects."""
    rng, statuses = random.Random(0), set()
    rich = json.loads(json.dumps(RICH[path] | {"max_tokens": 3, "max_output_tokens": 3}))
    for index in range(len(list(places(rich)))):
        for junk in rng.sample(JUNK, 6 if IS_EXHAUSTIVE else 3):
            holder, key = list(places(body := deepcopy(rich)))[index]
            holder[key] = junk
            content = json.dumps(body | {"stream": rng.random() < 0.5})
            headers = {"Content-Type": "application/json"}
            reply = agent_server.http.post(path, content=content, headers=headers)
            assert reply.status_code < 500, content
            assert "internal error" not in reply.text, content
            statuses.add(reply.status_code)
    assert {200, 400} <= statuses


@pytest.mark.slow
def test_embeddings_match_sentence_transformers_through_the_client(tmp_path):
    oracle, texts = save_embedder(tmp_path), ["hello", "é" * 100, "a b"]
    expected = oracle.encode(texts)
    with server_thread({"e": tmp_path}) as server:
        create = server.client.with_options(_extra_kwargs={"_strict_response_validation": True})
        create = create.embeddings.create
        reply = create(model="e", input=texts, encoding_format="float")
        assert_close([x.embedding for x in reply.data], expected)
        assert [x.index for x in reply.data] == [0, 1, 2]
        token_ids = oracle.tokenizer(texts)["input_ids"]
        assert reply.usage.total_tokens == sum(map(len, token_ids))

        create = server.client.embeddings.create  # which asks for base64, and decodes it
        assert_close([x.embedding for x in create(model="e", input=token_ids).data], expected)
        [packed] = create(model="e", input="hello", dimensions=8, encoding_format="base64").data
        shortened = expected[0, :8] / np.linalg.norm(expected[0, :8])
        assert_close(np.frombuffer(base64.b64decode(packed.embedding), "<f4"), shortened)

        assert create(model="e", input="a" * 999, extra_body={"truncate_prompt_tokens": -1}).data
        faults = {"maximum context length": "a" * 999, "at most 4,096": ["a"] * 4097, "empty": [[]]}
        for message, given in faults.items():
            with pytest.raises(openai.BadRequestError, match=message):
                create(model="e", input=given)
        with pytest.raises(openai.BadRequestError, match="cannot generate"):
            server.client.responses.create(model="e", input="a")
