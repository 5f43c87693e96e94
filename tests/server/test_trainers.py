"""Bodies like those of prime-rl and SkyRL, with replies read as their clients read them."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from jaxllm import Logprob, WeightVersionSpan
from tests.support.engine import generated_counts, stepping_while
from tests.support.families import make_variant
from tests.support.helpers import TOLERANCE, edit_json, random_prompts, reference_logprobs
from tests.support.scripted import save_tokenizer
from tests.support.servers import SMALL, num_sequences, run_serve_command, server_thread, wait_until
from tests.support.trainers import assert_follows_spans, reference_routes

pytestmark = pytest.mark.slow

PROMPT = random_prompts(40)[0]["prompt_token_ids"]
PRIME_RL = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "max_tokens": 12}
PRIME_RL |= {"return_token_ids": True, "skip_special_tokens": False}
PRIME_RL |= {"logprobs": 1, "stop_token_ids": [299], "ignore_eos": True}
SKYRL = {"min_tokens": 1, "skip_special_tokens": True, "include_stop_str_in_output": True}
SKYRL |= {"max_tokens": 6, "temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0}
SKYRL |= {"logprobs": 0, "stop": None}


@pytest.fixture(scope="module")
def models():
    return {str(seed): make_variant("qwen3_moe", seed) for seed in (0, 1)}


@pytest.fixture(scope="module")
def root(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("broadcasts")
    for step, model in models.items():
        model.save_pretrained(folder := root / f"step_{step}")
        (folder / "STABLE").touch()
    (root / "step_1/config.json").unlink()  # a broadcast has only the weights
    save_tokenizer(root / "step_0")
    edit_json(root / "step_0/generation_config.json", top_k=1)
    return root


@pytest.fixture(scope="module")
def shared_server(root):
    options = {"enable_return_routed_experts": True}
    with server_thread({"m": root / "step_0"}, engine_options=options, weights_dir=root) as server:
        yield server


@pytest.fixture
def server(shared_server, root):
    assert broadcast(shared_server, root, 0).json() == {"weight_version": "0"}
    return shared_server


def broadcast(server, root, step):
    body = {"weight_dir": (root / f"step_{step}").as_posix(), "weight_version": step}
    return server.http.post("/update_weights", json=body)


def post(server, sampling, token_ids=PROMPT, **fields):
    body = {"model": "m", "token_ids": token_ids, "sampling_params": sampling} | fields
    return server.http.post("/inference/v1/generate", json=body)


def choices_of(reply):
    assert reply.is_success, reply.text
    return reply.json()["choices"]


def assert_sampled_from(models, choice):
    entries, token_ids = choice["logprobs"]["content"], choice["token_ids"]
    assert [x["token"] for x in entries] == [f"token_id:{id_}" for id_ in token_ids]
    rows = [{x["token_id"]: Logprob(x["logprob"], x["rank"])} for x in entries]
    spans = [WeightVersionSpan(**span) for span in choice["weight_versions"]]
    sample = mock.Mock(token_ids=token_ids, logprobs=rows, weight_versions=spans)
    assert_follows_spans(mock.Mock(prompt_token_ids=PROMPT, outputs=[sample]), models)


def test_prime_rl_updates_the_policy_under_running_rollouts(server, root, models):
    http, engine, sampling = server.http, server.fleet.models[0].engine, PRIME_RL | {"seed": 1}
    with ThreadPoolExecutor(2) as thread:
        with stepping_while(engine, lambda: max(generated_counts(engine), default=0) < 3):
            running = thread.submit(post, server, sampling, cache_salt="0")
            wait_until(lambda: generated_counts(engine) == [3])
            paused = http.post("/pause", params={"mode": "keep", "clear_cache": "false"})
        assert paused.json() == {"status": "paused"}
        late = thread.submit(post, server, sampling, cache_salt="0")
        wait_until(lambda: num_sequences(engine) == 2)
        assert broadcast(server, root, 1).is_success
        assert http.get("/is_paused").json() == {"is_paused": True}
        assert http.get("/health").is_success
        assert http.post("/resume").json() == {"status": "resumed"}
    [running], [late] = choices_of(running.result()), choices_of(late.result())
    assert running["weight_versions"] == [
        {"version": "0", "start": 0, "end": 4},
        {"version": "1", "start": 4, "end": 12, "kept_from": "0"},
    ]
    assert late["weight_versions"] == [{"version": "1", "start": 0, "end": 12}]
    assert_sampled_from(models, running)
    assert_sampled_from(models, late)


def flags_for(root, *others):
    return [str(root / "step_0"), *SMALL, "--served-model-name", "m", *others]


def test_prime_rl_reads_routed_experts_in_its_own_format(root, models):
    flags = flags_for(root, "--enable-return-routed-experts", "--routed-experts-format", "prime-rl")
    replies, sampling = [], PRIME_RL | {"routed_experts_prompt_start": 9}
    run_serve_command(flags, lambda server: replies.append(post(server, sampling)))
    [reply] = replies
    assert b'"routed_experts":{"data":"' in reply.content  # its client cuts the data out as bytes
    [choice] = choices_of(reply)
    packed, read = choice["routed_experts"], PROMPT + choice["token_ids"][:-1]
    routes = np.frombuffer(base64.b64decode(packed["data"]), packed["dtype"])
    expected = reference_routes(models["0"], read)[packed["start"] :]
    assert packed["start"] == 9
    np.testing.assert_array_equal(np.sort(routes.reshape(packed["shape"])), expected)


@pytest.mark.parametrize("route", ["tokens", "completions", "stream", "chat"])
def test_vllms_clients_read_routed_experts_as_npy(server, models, route):
    body = {"model": "m", "max_tokens": 4, "return_token_ids": True, "ignore_eos": True}
    if route == "tokens":
        reply = post(server, {"max_tokens": 4}, return_token_ids=True).json()
    elif route == "chat":
        body["messages"] = [{"role": "user", "content": "Hello"}]
        reply = server.http.post("/v1/chat/completions", json=body).json()
    else:
        body |= {"prompt": PROMPT, "stream": route == "stream"}
        reply = server.http.post("/v1/completions", json=body)
        reply = joined(events_of(reply)) if route == "stream" else reply.json()
    [choice] = reply["choices"]
    read = reply.get("prompt_token_ids", PROMPT) + choice["token_ids"][:-1]
    routes = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    np.testing.assert_array_equal(np.sort(routes), reference_routes(models["0"], read))


def events_of(reply):
    return [json.loads(x[6:]) for x in reply.text.splitlines() if x.startswith("data: {")]


def joined(events):
    token_ids = [id_ for x in events for id_ in x["choices"][0]["token_ids"]]
    return {"choices": [events[-1]["choices"][0] | {"token_ids": token_ids}]}


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_teacher_scores_a_sequence(server, models, max_tokens):
    reply = post(
        server, {"max_tokens": max_tokens, "temperature": 1.0, "prompt_logprobs": 1}
    ).json()
    first, *rows = reply["prompt_logprobs"]
    scores = [row[str(id_)]["logprob"] for row, id_ in zip(rows, PROMPT[1:], strict=True)]
    expected = reference_logprobs(models["0"], PROMPT)[np.arange(39), PROMPT[1:]]
    np.testing.assert_allclose(scores, expected, atol=TOLERANCE)
    assert first is None
    assert (
        len(reply["choices"][0]["token_ids"]) == reply["usage"]["completion_tokens"] == max_tokens
    )


def test_openais_routes_score_with_no_tokens_too(server):
    body = {"model": "m", "max_tokens": 0, "prompt_logprobs": 0}
    [choice] = choices_of(server.http.post("/v1/completions", json=body | {"prompt": [5] * 512}))
    assert (choice["text"], choice["finish_reason"]) == ("", "length")
    assert len(choice["prompt_logprobs"]) == 512
    body["messages"] = [{"role": "user", "content": "Hello"}]
    reply = server.http.post("/v1/chat/completions", json=body).json()
    assert len(reply["prompt_logprobs"]) == reply["usage"]["total_tokens"]


@pytest.mark.parametrize("sampling", [SKYRL, {"n": 3, "logprobs": 0, "output_kind": 2}])
def test_skyrl_samples_without_the_models_own_defaults(server, models, sampling):
    choices = choices_of(post(server, sampling | {"max_tokens": 6, "prompt_logprobs": None}))
    assert [x["index"] for x in choices] == list(range(sampling.get("n", 1)))
    for choice in choices:
        assert choice["finish_reason"] in ("length", "stop")
        assert_sampled_from(models, choice)
        assert max(x["rank"] for x in choice["logprobs"]["content"]) > 1  # its top_k is 1


def test_a_stream_equals_the_whole_and_an_unset_length_fills_the_context(server):
    sampling, prompt = {"seed": 2, "ignore_eos": True}, PROMPT * 12
    whole = post(server, sampling, prompt, request_id="r").json()
    options = {"include_usage": True}
    *events, last = events_of(post(server, sampling, prompt, stream=True, stream_options=options))
    assert joined(events)["choices"] == whole["choices"]
    assert (whole["request_id"], last["usage"]["total_tokens"]) == ("generate-tokens-r", 512)


def test_skyrl_can_have_running_requests_computed_again(server):
    engine = server.fleet.models[0].engine
    with ThreadPoolExecutor(1) as thread:
        with stepping_while(engine, lambda: not any(generated_counts(engine))):
            running = thread.submit(post, server, SKYRL | {"ignore_eos": True})
            wait_until(lambda: any(generated_counts(engine)))
            server.http.post("/pause", params={"mode": "keep", "clear_cache": "false"})
        assert engine.progress()
        reset = server.http.post("/reset_prefix_cache", params={"reset_running_requests": "true"})
        assert (reset.json(), engine.progress()) == ({"success": True}, {})
        server.http.post("/resume")
    assert len(choices_of(running.result())[0]["token_ids"]) == 6


@pytest.mark.parametrize(
    ("sampling", "fields", "status", "cause"),
    [
        ({}, {"token_ids": []}, 400, "empty"),
        ({}, {"token_ids": "text"}, 400, "token_ids"),
        ({}, {"token_ids": None}, 400, "token_ids"),
        ({}, {"token_ids": [300]}, 400, "token_ids"),
        ({}, {"token_ids": [1] * 512}, 400, "too long"),
        ({}, {"model": "an-adapter"}, 404, "an-adapter"),
        ({}, {"features": {"mm_hashes": {}}}, 400, "features"),
        ({}, {"output_mode": "text"}, 400, "output_mode"),
        (None, {}, 400, "sampling_params"),
        ({"temperature": 9}, {}, 400, "temperature"),
        ({"extra_args": {"a": 1}}, {}, 400, "extra_args"),
        ({"routed_experts_prompt_start": 41}, {}, 400, "routed_experts_prompt_start"),
    ],
)
def test_a_bad_body_is_refused_by_name(shared_server, sampling, fields, status, cause):
    reply = post(shared_server, sampling, **fields)
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (status, True)


def test_a_shutdown_does_not_wait_for_the_requests_of_a_paused_model(root):
    flags, replies = flags_for(root, "--enable-sleep-mode", "--shutdown-timeout", "1000"), []

    def pause_with_a_request(server):
        server.http.post("/pause")
        replies.append(thread.submit(post, server, {}))
        wait_until(lambda: server.metric("num_requests_waiting"))

    with ThreadPoolExecutor(1) as thread:
        run_serve_command(flags, pause_with_a_request)
    assert [x["finish_reason"] for x in choices_of(replies[0].result())] == ["abort"]


def test_bad_calls_of_a_trainer_change_nothing(server, root):
    assert server.http.post("/pause", params={"mode": "freeze"}).status_code == 400
    assert server.http.get("/is_paused").json() == {"is_paused": False}
    for folder, status in [(root.parent.as_posix(), 403), (None, 400)]:  # null is for NCCL
        reply = server.http.post("/update_weights", json={"weight_dir": folder})
        assert reply.status_code == status
    assert server.http.get("/weight_info").json() == {"weight_version": "0"}
