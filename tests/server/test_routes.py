"""The routes, through the official client, against the Python API and transformers."""

import json
import re
import shutil
from collections import defaultdict
from functools import partial

import numpy as np
import openai
import pytest
import schemathesis
import transformers
from hypothesis import HealthCheck, Phase, given, settings
from openai.types import Completion, ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from jaxllm import SamplingParams
from tests.support.engine import (
    generated_counts,
    is_draining,
    stats_of,
    stepping_while,
    wait_until_idle,
)
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import make_reference
from tests.support.helpers import generate, greedy, live_bytes, reference_logprobs, small_engine
from tests.support.scripted import TOKENIZER
from tests.support.servers import HEADERS, server_thread

HELLO = [{"role": "user", "content": "hi"}]
IMAGE = [{"type": "image_url", "image_url": {"url": "http://example.invalid/a.png"}}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
SEEDED = {"n": 3, "seed": 7, "max_tokens": 20, "frequency_penalty": 0.5, "top_p": 0.9}


@pytest.fixture(scope="module")
def weights_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("weights")


@pytest.fixture(scope="module")
def server(tiny_folder, weights_dir):
    limits = {"max_body_bytes": 2**20, "max_queued_samples": 64, "max_log_len": 12}
    options = {"weights_dir": weights_dir, "enable_log_requests": True}
    with server_thread({"tiny": tiny_folder}, **limits, **options) as server:
        yield server


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with small_engine(tiny_folder) as llm:
        yield llm


@pytest.fixture
def chat(server):
    return partial(server.client.chat.completions.create, model="tiny", messages=HELLO)


@pytest.fixture
def complete(server):
    return partial(server.client.completions.create, model="tiny")


def joined(chunks, text_of):
    texts = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] = texts.get(choice.index, "") + (text_of(choice) or "")
    return [texts[index] for index in sorted(texts)]


def test_chat_equals_the_python_api_streamed_or_not(chat, llm):
    [expected] = llm.chat(HELLO, SamplingParams(**SEEDED, logprobs=2))
    options = SEEDED | {"logprobs": True, "top_logprobs": 2}
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    whole = chat(**options, messages=parts, extra_body={"return_token_ids": True})
    chunks = list(chat(**options, stream=True, stream_options={"include_usage": True}))
    assert whole.prompt_token_ids == expected.prompt_token_ids
    assert joined(chunks, lambda choice: choice.delta.content) == [x.text for x in expected.outputs]
    for choice, sample in zip(whole.choices, expected.outputs, strict=True):
        assert (choice.message.content, choice.token_ids) == (sample.text, sample.token_ids)
        own = [x for chunk in chunks for x in chunk.choices if x.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + [sample.finish_reason]
        for entries in (choice.logprobs.content, [y for x in own for y in x.logprobs.content]):
            assert sum(x.logprob for x in entries) == pytest.approx(sample.cumulative_logprob, 1e-4)
            assert {len(x.top_logprobs) for x in entries} == {2}
    sizes = len(expected.prompt_token_ids), sum(len(x.token_ids) for x in expected.outputs)
    for usage in (whole.usage, chunks[-1].usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == sizes
    assert not chunks[-1].choices


def test_completions_of_several_prompts_in_every_form(complete, llm):
    prompts = ["abc", "hello you"]
    outputs = generate(llm, prompts, SamplingParams(**SEEDED))
    expected = [sample.text for output in outputs for sample in output.outputs]
    for prompt in (prompts, [output.prompt_token_ids for output in outputs]):
        assert [x.text for x in complete(prompt=prompt, **SEEDED).choices] == expected
        assert joined(complete(prompt=prompt, **SEEDED, stream=True), lambda x: x.text) == expected
    assert complete(prompt=outputs[0].prompt_token_ids, **SEEDED).choices[0].text == expected[0]
    assert complete(prompt="abc", temperature=0).usage.completion_tokens == 16


def test_listed_tokens_take_the_place_of_the_likeliest(chat, complete, llm):
    ids, options = [9, 200], {"max_tokens": 1, "temperature": 0}
    extra = {"logprob_token_ids": ids, "return_tokens_as_token_ids": True}
    params = SamplingParams(**options, logprob_token_ids=ids)
    in_chat, in_text = (
        {f"token_id:{id_}": x.logprob for id_, x in output.outputs[0].logprobs[0].items()}
        for [output] in (llm.chat(HELLO, params), generate(llm, "abc", params))
    )
    [entry] = chat(**options, logprobs=True, extra_body=extra).choices[0].logprobs.content
    assert {x.token: x.logprob for x in entry.top_logprobs} == pytest.approx(in_chat, abs=1e-4)
    [choice] = complete(prompt="abc", **options, logprobs=5, extra_body=extra).choices
    assert choice.logprobs.top_logprobs == [pytest.approx(in_text, abs=1e-4)]
    for refused in (chat, partial(complete, prompt="a", echo=True, max_tokens=0, logprobs=1)):
        with pytest.raises(openai.BadRequestError, match="logprob_token_ids needs"):
            refused(extra_body=extra)
    with pytest.raises(openai.BadRequestError, match="max_logprobs"):
        chat(logprobs=True, top_logprobs=21)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(complete, tiny_folder, max_tokens):
    options = {"echo": True, "logprobs": 5, "max_tokens": max_tokens}
    extra = {"top_k": 1, "return_tokens_as_token_ids": True}
    reply = complete(prompt="abcdef", **options, extra_body=extra)
    [choice], reference = reply.choices, transformers.LlamaForCausalLM.from_pretrained(tiny_folder)
    token_ids = [int(token.removeprefix("token_id:")) for token in choice.logprobs.tokens]
    expected = reference_logprobs(reference, token_ids)[range(len(token_ids) - 1), token_ids[1:]]
    assert choice.text.startswith("abcdef")
    assert choice.logprobs.text_offset[:7] == [0, 0, 1, 2, 3, 4, 5]  # BOS is not in the text
    assert (len(token_ids), reply.usage.completion_tokens) == (7 + max_tokens, max_tokens)
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
    np.testing.assert_allclose(choice.logprobs.token_logprobs[1:], expected, atol=1e-3)


@pytest.mark.parametrize("echo", [False, True])
def test_offsets_count_the_characters_of_the_text(complete, echo):
    options = {"echo": echo, "logprobs": 0, "extra_body": {"guided_choice": ["中b"]}}
    expected = [0, 0, 0, 1, 6, 6, 6, 7] if echo else [0, 0, 0, 1]
    [whole] = complete(prompt="é<eot>", **options).choices
    assert (whole.text, whole.logprobs.text_offset) == ("é<eot>" * echo + "中b", expected)
    pieces = [x.choices[0].logprobs for x in complete(prompt="é<eot>", **options, stream=True)]
    assert [offset for piece in pieces for offset in piece.text_offset] == expected


def assert_strictly(kind, text):
    """The client itself checks nothing."""
    json.loads(text, parse_constant=pytest.fail)
    return kind.model_validate_json(text, strict=True)


def test_replies_and_events_are_strictly_in_openais_schema(server):
    def post(path, **fields):
        return server.http.post(f"/v1/{path}", json={"max_tokens": 4, "top_k": 1, "n": 2} | fields)

    asked = {"messages": HELLO, "logprobs": True, "top_logprobs": 5}
    for more in ({}, {"tools": TOOLS, "tool_choice": TOOLS[0]}):
        reply = assert_strictly(ChatCompletion, post("chat/completions", **asked, **more).text)
        assert "refusal" in reply.choices[0].message.model_fields_set
        assert "refusal" in reply.choices[0].logprobs.model_fields_set
        streams = {"stream": True, "stream_options": {"include_usage": True}}
        reply = post("chat/completions", **asked, **more, **streams)
        assert reply.headers["content-type"] == "text/event-stream; charset=utf-8"
        assert re.fullmatch(r"(data: [^\r\n]+\n\n)+data: \[DONE\]\n\n", reply.text)
        events = re.findall(r"data: ({.*)", reply.text)
        chunks = [assert_strictly(ChatCompletionChunk, event) for event in events]
        assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
        assert [json.loads(x)["usage"] for x in events[:-1]] == [None] * (len(events) - 1)
    assert_strictly(Completion, post("completions", prompt="a", logprobs=5).text)
    # OpenAI's types leave out the null that it sends itself for an echoed prompt's first token.
    json.loads(
        post("completions", prompt="a", logprobs=5, echo=True).text, parse_constant=pytest.fail
    )
    assert_strictly(Model, server.http.get("/v1/models/tiny").text)


@pytest.mark.parametrize("start", ["{{ bos_token }}", ""])
def test_both_apis_prompt_with_the_templates_own_bos(server, chat, llm, start, monkeypatch):
    template = start + "{{ messages[0].content }}"
    oracle = transformers.PreTrainedTokenizerFast(tokenizer_object=TOKENIZER, bos_token="<s>")
    expected = oracle.apply_chat_template(HELLO, chat_template=template)["input_ids"]
    monkeypatch.setitem(server.fleet.models[0].engine.inputs.chat_templates, "default", template)
    assert chat(max_tokens=1, extra_body={"return_token_ids": True}).prompt_token_ids == expected
    assert llm.chat(HELLO, greedy(1), chat_template=template)[0].prompt_token_ids == expected


def test_no_reasoning_effort_switches_thinking_off(server, monkeypatch):
    templates = server.fleet.models[0].engine.inputs.chat_templates
    monkeypatch.setitem(templates, "default", "{{ enable_thinking }}.")
    for effort, prompt in (("none", "False."), ("low", ".")):
        reply = server.http.post("/tokenize", json={"messages": HELLO, "reasoning_effort": effort})
        assert TOKENIZER.decode(reply.json()["tokens"]) == prompt


def test_the_bytes_of_tokens_join_up_to_a_character(chat):
    [choice] = chat(logprobs=True, extra_body={"guided_choice": ["😀\u00ad"]}).choices
    assert b"".join(bytes(x.bytes) for x in choice.logprobs.content).decode() == "😀\u00ad"


def test_the_small_routes(server, chat):
    post = server.http.post
    assert [(x.id, x.max_model_len) for x in server.client.models.list()] == [("tiny", 512)]
    assert server.client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError, match="no model 'org/other'"):
        server.client.models.retrieve("org/other")
    assert server.http.get("/version").json()["version"]
    reply = post("/tokenize", json={"prompt": "a é", "return_token_strs": True}).json()
    encoded = TOKENIZER.encode("a é")
    assert (reply["tokens"], reply["token_strs"]) == (encoded.ids, encoded.tokens)
    assert post("/detokenize", json={"tokens": encoded.ids}).json() == {"prompt": "<s>a é"}
    count = post("/tokenize", json={"messages": HELLO}).json()["count"]
    assert count == chat(max_tokens=1).usage.prompt_tokens


def test_metrics_count_what_was_served(server, complete):
    names = ["prompt_tokens_total", "prefix_cache_hits_total", "generation_tokens_total"]
    names += ["time_to_first_token_seconds_count", "inter_token_latency_seconds_count"]
    before = np.array([server.metric(name, model_name="tiny") for name in names])
    for _ in range(2):
        reply = complete(prompt=[9] * 40, max_tokens=5, temperature=0)
    assert reply.usage.prompt_tokens_details.cached_tokens == 32
    assert (list(map(server.metric, names)) - before).tolist() == [80, 32, 10, 2, 8]
    assert server.metric("num_requests_running") == server.metric("kv_cache_usage_perc") == 0


@pytest.mark.parametrize(
    ("how", "level", "state"),
    [
        ({}, 1, "weights_offloaded"),
        ({"params": {"level": 2}}, 2, "discard_all"),
        ({"content": '{"level": 2}'}, 2, "discard_all"),
    ],
)
def test_a_sleeping_server_refuses_and_then_wakes_without_its_prefixes(
    server, complete, how, level, state
):
    post, ask = server.http.post, partial(complete, prompt=[5] * 40, temperature=0)
    expected = ask().choices[0].text
    assert post("/sleep", **how).json()["level"] == level
    assert server.metric("engine_sleep_state", sleep_state=state) == 1
    assert post("/wake_up?tags=weights&tags=cache").status_code == 400
    assert post("/wake_up?tags=weights").json()["status"] == "sleeping"
    assert server.http.get("/is_sleeping").json() == {"is_sleeping": True}
    assert server.http.get("/health").status_code == 200
    for stream in (False, True):
        with pytest.raises(openai.InternalServerError, match=r"503.*wake_up"):
            ask(stream=stream)
    for _ in range(2):
        assert post("/wake_up").json()["status"] == "awake"
    reply = ask()
    assert (reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens) == (expected, 0)
    assert post("/reset_prefix_cache").json() == {"success": True}
    assert ask().usage.prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize(("mode", "last_reason"), [("abort", "abort"), ("wait", "length")])
def test_every_stream_gets_a_last_event_when_it_sleeps(server, complete, mode, last_reason):
    options = {"prompt": "a", "max_tokens": 100, "stream": True, "extra_body": {"ignore_eos": True}}
    wait_until_idle(engine := server.fleet.models[0].engine)
    with stepping_while(engine, lambda: is_draining(engine) or 0 in generated_counts(engine)):
        streams = [complete(**options) for _ in range(4)]
        awake = live_bytes("device")
        assert server.http.post("/sleep", params={"mode": mode}).status_code == 200
        assert live_bytes("device") < awake - engine.info.cache_bytes
    server.http.post("/wake_up")
    assert [list(stream)[-1].choices[0].finish_reason for stream in streams] == [last_reason] * 4


def test_updates_come_only_from_the_named_folder(server, complete, tiny_folder, weights_dir):
    def update(path, **more):
        return server.http.post("/update_weights", json={"path": str(path), **more})

    ask = partial(complete, prompt="a", temperature=0, extra_body={"return_weight_versions": True})
    before = ask().choices[0].text
    make_reference("llama", seed=1).save_pretrained(weights_dir / "step 1")
    shutil.copytree(tiny_folder, weights_dir / "base")
    (weights_dir / "link").symlink_to(tiny_folder)
    for path in (tiny_folder, f"../{tiny_folder.name}", "link"):
        assert update(path).status_code == 403
    assert update("nowhere").status_code == 400
    assert update("step 1", weight_version="v1").json() == {"weight_version": "v1"}
    [choice] = ask().choices
    assert choice.text != before
    assert choice.weight_versions == [{"version": "v1", "start": 0, "end": 16}]
    update(weights_dir / "base")
    assert ask().choices[0].text == before


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"model": "other"}, 404, "'tiny'"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": IMAGE}]}, 400, "takes no images"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "Unicode"),
        ({"messages": [{"role": "user", "content": "x" * 600}]}, 400, "max_model_len=512"),
        ({"logit_bias": {"-1": 1}}, 400, "logit_bias"),
        ({"web_search_options": {}}, 400, "not supported"),
        ({"seed": 2**64}, 400, "seed"),
        ({"top_k": 0.01}, 400, "top_k"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"logit_bias": {"300": 1}}, 400, "logit_bias"),
        ({"max_tokens": -1}, 400, "max_tokens"),
        ({"n": 5000}, 400, "4096"),
        ({"n": 65}, 429, "64 samples"),
        ({"bad_words": [""]}, 400, "bad_words"),
        ({"chat_template": "/etc/passwd"}, 400, "not supported"),
        ({"tools": TOOLS}, 400, "--enable-auto-tool-choice"),
        ({"tools": [{}], "tool_choice": "required"}, 400, "a function with a name"),
        ({"response_format": {"type": "json_schema"}}, 400, "schema"),
        *(
            (
                {"response_format": {"type": "json_schema", "json_schema": x}},
                400,
                "json_schema.schema",
            )
            for x in ({"type": "array"}, {"name": "x", "parameters": {"type": "array"}})
        ),
        ({"tool_choice": {"type": "function", "name": "f"}}, 400, "'function': {'name'"),
        ({"structured_outputs": {"regex": "("}}, 400, "structured_outputs"),
        ({"user": json.loads("[" * 130 + "]" * 130)}, 400, "128 deep"),
        ({"user": "x" * 2**20}, 413, "1,048,576 bytes"),
    ],
    ids=lambda value: ascii(value)[:25],
)
def test_a_bad_request_gets_an_error_in_openais_shape(server, fields, status, message):
    body = json.dumps({"messages": HELLO, "stream": True} | fields)
    headers = {"Content-Type": "application/json"}
    reply = server.http.post("/v1/chat/completions", content=body, headers=headers)
    error = reply.json()["error"]
    assert reply.status_code == status
    assert_strictly(ErrorObject, json.dumps(error))
    assert error.keys() == {"message", "type", "param", "code"}
    assert message in error["message"]


def test_a_base_url_without_v1_is_named(server):
    with pytest.raises(openai.NotFoundError, match=r"no route '/models'.*must end in /v1"):
        server.client.with_options(base_url=server.url).models.list()


def test_a_json_schema_without_a_schema_forces_an_object(server):
    form = {"type": "json_schema", "json_schema": {"name": "x", "strict": False}}
    fields = {"messages": HELLO, "max_tokens": 1, "response_format": form}
    reply = server.client.chat.completions.create(model="tiny", **fields)
    assert reply.choices[0].message.content == "{"


def test_errors_have_the_codes_and_words_that_agents_look_for(server, complete):
    faults = {
        "context_length_exceeded": (partial(complete, prompt=[1] * 512), "maximum context length"),
        "model_not_found": (partial(complete, prompt="a", model="other"), "other"),
        "invalid_api_key": (server.client.with_options(api_key="wrong").models.list, "API key"),
        "400": (partial(complete, prompt="", temperature=3), "temperature"),
    }
    for code, (call, words) in faults.items():
        with pytest.raises(openai.APIStatusError, match=words) as error:
            call()
        assert error.value.code == code


@pytest.mark.parametrize("bad", [[300], [-1], [], [1] * 512], ids=len)
def test_no_prompt_of_a_refused_batch_runs(server, complete, bad):
    wait_until_idle(engine := server.fleet.models[0].engine)
    before = stats_of(engine).finished.total()
    with pytest.raises(openai.BadRequestError):
        complete(prompt=[[1], bad])
    wait_until_idle(engine)
    assert stats_of(engine).finished.total() == before


def test_brackets_in_text_are_not_nesting_and_a_chunked_body_has_the_same_limit(server):
    assert server.http.post("/tokenize", json={"prompt": '\\"' + "[" * 500}).status_code == 200
    assert server.http.post("/tokenize", content=iter([b" " * 2**19] * 3)).status_code == 413


def test_the_key_guards_everything_but_health(server):
    routes = server.http.get("/openapi.json").json()["paths"]
    for header in ("", "Bearer wrong", "secret"):
        headers = {"Authorization": header, "x-api-key": header.replace("secret", "Bearer secret")}
        send = partial(server.http.request, headers=headers)
        statuses = {path: send(next(iter(x)), path).status_code for path, x in routes.items()}
        assert statuses == dict.fromkeys(routes, 401) | {"/health": 200}
    assert {"/v1/responses", "/v1/messages", "/v1/embeddings"} <= routes.keys()


def test_a_prompt_stays_one_short_line_in_the_log(complete, caplog):
    complete(prompt="a\nERROR \x1b[2J and more", max_tokens=1)
    [line] = [message for message in caplog.messages if message.startswith("request ")]
    assert line.endswith(r"prompt 'a\nERROR \x1b[2J'")


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(server):
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    statuses = defaultdict(set)
    for operation in (result.ok() for result in schema.get_all_operations()):
        for_paths = [schemathesis.GenerationMode.POSITIVE] * bool(operation.path_parameters)
        for mode in schemathesis.GenerationMode if operation.body else for_paths:

            @settings(
                max_examples=25 if IS_EXHAUSTIVE else 12,
                derandomize=True,
                deadline=None,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(case=operation.as_strategy(generation_mode=mode))
            def check(case):
                # Or nearly every case would end at the first check.
                if isinstance(case.body, dict) and case.path.startswith("/v1"):
                    case.body |= {"model": "tiny", "max_tokens": 2, "max_output_tokens": 2}
                    if case.body.get("messages"):
                        case.body["messages"] = HELLO
                    if case.path.startswith("/v1/responses") and not case.body.get("input"):
                        case.body["input"] = HELLO
                reply = case.call(base_url=server.url, headers=HEADERS)
                statuses[case.path].add(reply.status_code)
                assert reply.status_code < 500, reply.text
                assert "InternalServerError" not in reply.text

            check()
    assert 404 in statuses["/v1/responses/{response_id}"]
    counting = ("messages/count_tokens", "responses/input_tokens")
    for route in (
        "chat/completions",
        "completions",
        "embeddings",
        "messages",
        "responses",
        *counting,
    ):
        assert {200, 400} <= statuses[f"/v1/{route}"], route
