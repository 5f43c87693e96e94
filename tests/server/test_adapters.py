"""Adapters by name on every protocol, and the routes that load them. PEFT is the oracle."""

import json
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product

import numpy as np
import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file, save_file

from tests.support.adapters import make_adapter
from tests.support.agents import anthropic_client
from tests.support.engine import generated_counts, stepping_while
from tests.support.families import make_reference
from tests.support.helpers import TOLERANCE, edit_json, random_prompts, reference_logprobs
from tests.support.scripted import TOKENIZER
from tests.support.servers import SMALL, num_sequences, run_serve_command, server_thread, wait_until

pytestmark = pytest.mark.slow

PROMPT = random_prompts(40)[0]["prompt_token_ids"]
HELLO = [{"role": "user", "content": "hi"}]
BASE = make_reference("llama")
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def peft_of(root):
    """That of seed 1 is in the folder `1`."""
    peft_of = cache(lambda seed: make_adapter(BASE, root / str(seed), seed))
    assert all(map(peft_of, (1, 2, 3)))
    return peft_of


@pytest.fixture(scope="module")
def shared_server(tiny_folder, root):
    options = {"enable_lora": True, "max_loras": 2, "max_cpu_loras": 2}
    with server_thread({"m": tiny_folder}, engine_options=options, weights_dir=root) as server:
        yield server


@pytest.fixture
def server(shared_server, peft_of):
    assert load(shared_server, "one", "1").is_success
    yield shared_server
    for name in list(shared_server.fleet.models[0].adapters):
        assert shared_server.http.post(UNLOAD, json={"lora_name": name}).is_success
    assert not shared_server.fleet.models[0].engine.adapters.ids()


def load(server, name, path, route=LOAD, **fields):
    body = json.dumps({"lora_name": name, "lora_path": str(path)} | fields)
    return server.http.post(route, content=body, headers={"Content-Type": "application/json"})


def sample(server, model, max_tokens=4):
    sampling = {"temperature": 0, "max_tokens": max_tokens, "logprobs": 0, "ignore_eos": True}
    body = {"model": model, "token_ids": PROMPT, "sampling_params": sampling}
    return server.http.post("/inference/v1/generate", json=body)


def assert_from(oracle, reply):
    assert reply.is_success, reply.text
    [choice] = reply.json()["choices"]
    rows = reference_logprobs(oracle, PROMPT + choice["token_ids"])[len(PROMPT) - 1 : -1]
    assert choice["token_ids"] == rows.argmax(-1).tolist()
    reported = [x["logprob"] for x in choice["logprobs"]["content"]]
    np.testing.assert_allclose(reported, rows.max(-1), atol=TOLERANCE)


def greedy_ids(oracle, prompt):
    tokens = list(prompt)
    for _ in range(6):
        tokens.append(int(reference_logprobs(oracle, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def gauge(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    [family] = (x for x in families if x.name == "vllm:lora_requests_info")
    return [
        (x.labels["max_lora"], x.labels["running_lora_adapters"], x.labels["waiting_lora_adapters"])
        for x in family.samples
    ]


def refusal(reply):
    return reply.status_code, reply.json()["error"]["message"]


def test_every_protocol_answers_as_the_adapter_and_with_its_name(server, peft_of):
    client, claude = server.client, anthropic_client(server)
    prompt = server.http.post("/tokenize", json={"model": "one", "messages": HELLO}).json()[
        "tokens"
    ]
    expected = greedy_ids(peft_of(1), prompt)
    assert TOKENIZER.decode(expected) != TOKENIZER.decode(greedy_ids(BASE, prompt))
    common = {"model": "one", "extra_body": {"temperature": 0}}
    chat = client.chat.completions.create(messages=HELLO, max_tokens=6, **common)
    response = client.responses.create(input="hi", max_output_tokens=6, **common)
    message = claude.messages.create(messages=HELLO, max_tokens=6, **common)
    chunks = list(client.completions.create(prompt=prompt, max_tokens=6, stream=True, **common))
    texts = [chat.choices[0].message.content, response.output_text, message.content[0].text]
    texts.append("".join(x.choices[0].text for x in chunks))
    assert set(texts) == {TOKENIZER.decode(expected)}
    assert {x.model for x in (chat, response, message, *chunks)} == {"one"}
    assert claude.messages.count_tokens(model="one", messages=HELLO).input_tokens == len(prompt)
    assert client.responses.input_tokens.count(model="one", input="hi").input_tokens == len(prompt)
    assert server.http.post("/detokenize", json={"model": "one", "tokens": [1]}).is_success


def test_an_embedding_is_the_adapters(server, peft_of):
    reply = server.client.embeddings.create(model="one", input=PROMPT)
    with torch.no_grad():
        last = peft_of(1).get_base_model().model(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    assert reply.model == "one"
    np.testing.assert_allclose(reply.data[0].embedding, last / last.norm(), atol=TOLERANCE)


def test_a_name_is_loaded_listed_replaced_and_unloaded(server, peft_of):
    name, client = "team/é 1", server.client
    assert load(server, name, "2").text == f"Success: LoRA adapter '{name}' added successfully."
    cards = [(x.id, x.parent) for x in client.models.list()]
    assert cards == [("m", None), ("one", "m"), (name, "m")]
    assert client.models.retrieve(name).root == "2"
    assert [x.id for x in anthropic_client(server).models.list()] == ["m", "one", name]
    assert_from(peft_of(2), sample(server, name))
    assert sample(server, name).json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert "set load_inplace" in refusal(load(server, name, "3"))[1]
    assert load(server, name, "3", load_inplace=True).is_success
    assert_from(peft_of(3), sample(server, name))
    assert_from(BASE, sample(server, "m"))
    unload = {"lora_name": name, "lora_int_id": 1}
    reply = server.http.post(UNLOAD, json=unload)
    assert reply.text == f"Success: LoRA adapter '{name}' removed successfully."
    assert server.http.post(UNLOAD, json=unload).json()["error"]["type"] == "NotFoundError"
    with pytest.raises(openai.NotFoundError, match="there is no model 'team/é 1'"):
        client.completions.create(model=name, prompt="a")


def test_requests_under_way_keep_their_adapters_and_show_in_the_gauge(server, peft_of):
    engine, odd = server.fleet.models[0].engine, 'a"} 1 \\n%s{'
    assert load(server, odd, "2").is_success
    assert load(server, "late", "3").is_success
    assert gauge(server) == [("2", "", "")]
    with ThreadPoolExecutor(3) as threads:
        with stepping_while(engine, lambda: min(generated_counts(engine)[:2], default=0) < 1):
            server.http.post("/pause")
            replies = []
            for count, name in enumerate(("one", odd, "late"), 1):
                replies.append(threads.submit(sample, server, name, 12))
                wait_until(lambda: num_sequences(engine) == count)  # noqa: B023
            server.http.post("/resume")
            wait_until(lambda: gauge(server) == [("2", f"{odd},one", "late")])
            assert load(server, "one", "3", load_inplace=True).is_success
            assert server.http.post(UNLOAD, json={"lora_name": "late"}).is_success
        for seed, reply in enumerate(replies, 1):
            assert_from(peft_of(seed), reply.result())
    wait_until(lambda: gauge(server) == [("2", "", "")])


def test_prime_rl_trains_an_adapter_under_its_bases_name(server, root, peft_of, tiny_folder):
    """Its tensors lack PEFT's prefix, and its config has few fields."""
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 6}
    config |= {"base_model_name_or_path": "m", "lora_dropout": 0.0, "bias": "none"}
    config |= {"target_modules": ["q_proj"], "modules_to_save": None}
    for step in (2, 3):
        folder = root / f"broadcasts/step_{step}"
        assert load(server, "m", folder, "/load_lora_adapter").status_code == 404  # so it retries
        folder.mkdir(parents=True)
        tensors = load_file(root / f"{step}/adapter_model.safetensors")
        tensors = {name.removeprefix("base_model.model."): x for name, x in tensors.items()}
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config))
        query = f"?weight_version={step}" * (step == 3)
        assert load(server, "m", folder, f"/load_lora_adapter{query}").json() == {"status": "ok"}
        shutil.rmtree(folder)
        assert_from(peft_of(step), reply := sample(server, "m"))
    assert reply.json()["choices"][0]["weight_versions"] == [{"version": "3", "start": 0, "end": 4}]
    assert server.http.get("/weight_info?model=m").json() == {"weight_version": "3"}
    assert [x.id for x in server.client.models.list()] == ["m", "one"]
    assert server.http.post(UNLOAD, json={"lora_name": "m"}).is_success
    assert_from(BASE, sample(server, "m"))


@pytest.mark.parametrize("level", [1, 2])
def test_adapters_outlast_a_sleep_and_load_during_it(server, peft_of, level):
    assert_from(peft_of(1), sample(server, "one"))
    assert server.http.post(f"/sleep?level={level}").is_success
    assert load(server, "two", "2").is_success
    assert server.http.get("/is_sleeping?model=two").json() == {"is_sleeping": True}
    assert server.http.post("/wake_up").is_success
    assert_from(peft_of(1), sample(server, "one"))
    assert_from(peft_of(2), sample(server, "two"))


@pytest.mark.parametrize("change", ["replaced", "removed", "linked"])
def test_beyond_max_cpu_loras_files_are_read_again_unless_they_changed(
    server, root, peft_of, tmp_path, change
):
    folder = shutil.copytree(root / "2", root / change)
    assert load(server, "two", change).is_success
    assert load(server, "three", "3").is_success
    assert_from(peft_of(1), sample(server, "one"))
    assert len(server.fleet.models[0].engine.adapters.ids()) == 2
    weights = folder / "adapter_model.safetensors"
    shutil.move(weights, tmp_path)
    if change == "replaced":
        shutil.copy(root / "3" / weights.name, weights)
    elif change == "linked":
        weights.symlink_to(tmp_path / weights.name)
    for _ in range(2):
        status, message = refusal(sample(server, "two"))
        assert (status, "load it again" in message) == (503, True)
    assert load(server, "two", "2", load_inplace=True).is_success
    assert_from(peft_of(2), sample(server, "two"))


def test_nothing_outside_the_weights_dir_is_read(server, root, tmp_path):
    outside = shutil.copytree(root / "2", tmp_path / "outside")
    (root / "link").symlink_to(outside)
    paths = [outside, os.path.relpath(outside, root), "link", tmp_path / "absent"]
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        paths.append(folder := shutil.copytree(root / "2", root / f"own {name}"))
        (folder / name).unlink()
        (folder / name).symlink_to(outside / name)
    for path in paths:
        for route in (LOAD, "/load_lora_adapter"):
            assert load(server, "x", path, route).status_code == 403, path
        assert server.http.post("/update_weights", json={"path": str(path)}).status_code == 403
    (root / "latest").symlink_to("2")
    assert load(server, "x", "latest").is_success
    assert load(server, "y", "someone/on-the-hub").status_code == 404
    (folder / name).unlink()
    os.mkfifo(folder / name)
    assert "not a regular file" in refusal(load(server, "y", folder))[1]


def test_a_refused_load_changes_nothing(server, root, peft_of, caplog, monkeypatch):
    make_adapter(BASE, root / "wide", r=17)
    make_adapter(make_reference("llama", intermediate_size=40), root / "other")
    edit_json(shutil.copytree(root / "2", root / "odd") / "adapter_config.json", lora_bias=True)
    (shutil.copytree(root / "2", root / "cut") / "adapter_model.safetensors").write_bytes(b"x" * 9)
    paths = {"wide": "max_lora_rank", "other": "mlp", "odd": "lora_bias", "cut": "safetensors"}
    for path, cause in (paths | {"": "lora_path", "a\0": "NUL", "x" * 5000: "4,096"}).items():
        status, message = refusal(load(server, "one", path, load_inplace=True))
        assert (status, cause in message) == (400, True), message
    with caplog.at_level(logging.INFO, "jaxllm"):
        for name in ("", "a,b", "a\nb", "\x1b[2J", "\ud800", "x" * 257, "m", 5, None):
            assert load(server, name, "2").status_code == 400, name
    assert all(message.isprintable() for message in caplog.messages)
    body = {"lora_name": "one", "lora_path": "2", "load_inplace": True}
    for route in (LOAD, UNLOAD, "/load_lora_adapter"):
        assert server.http.post(route, json=body, headers={"Authorization": ""}).status_code == 401
        assert "Content-Type" in refusal(server.http.post(route, content=json.dumps(body)))[1]
    update = server.http.post("/update_weights", json={"path": "2", "model": "one"})
    assert refusal(update) == (400, "'one' is an adapter of 'm'")
    monkeypatch.setattr("jaxllm.server.adapter_routes.MAX_ADAPTERS", 1)
    assert "unload one first" in refusal(load(server, "x" * 256, "2"))[1]
    assert_from(peft_of(1), sample(server, "one"))
    assert load(server, "one", "2", load_inplace=True).is_success


def test_junk_in_any_field_is_never_the_servers_fault(server):
    junk = None, -1, 1e999, True, "", ".", "/", "~x", "a://b", "\udc80", "é" * 300, [], {"a": [1]}
    for field in ("lora_name", "lora_path", "load_inplace", "model"):
        for value, route in product(junk, (LOAD, UNLOAD, "/load_lora_adapter")):
            reply = load(server, "x", "2", route, **{field: value})
            assert reply.status_code < 500, (route, field, value)


def test_two_models_keep_their_own_adapters_while_they_take_turns(tiny_folder, root, peft_of):
    def use(server):
        cards = [(x.id, x.parent) for x in server.client.models.list()]
        assert cards == [("a", None), ("b", None), ("one", "a"), ("two", "b")]
        assert "`model` must name one" in refusal(load(server, "three", "3"))[1]
        assert "belongs to 'a'" in refusal(load(server, "one", "3", model="b"))[1]
        assert load(server, "three", "3", model="b").is_success  # which is asleep
        for name, seed in (("three", 3), ("one", 1), ("two", 2)):
            assert_from(peft_of(seed), sample(server, name))
        assert server.metric("generation_tokens_total", model_name="b") == 8
        assert server.http.post("/sleep").status_code == 404

    pairs = (("one", 1, "a"), ("two", 2, "b"))
    listed = [{"name": x, "path": str(root / str(y)), "base_model_name": z} for x, y, z in pairs]
    flags = [*["--model", str(tiny_folder)] * 2, "--served-model-name", "a", "b", *SMALL]
    flags += ["--enable-lora", "--max-loras=2", "--max-awake-models=1", "--sleep-level=2"]
    flags += [f"--weights-dir={root}", "--lora-modules", *map(json.dumps, listed)]
    run_serve_command(flags, use)


def test_the_routes_need_both_flags(tiny_folder, root, peft_of):
    def use(server):
        assert [x.id for x in server.client.models.list()][1:] == ["one"]
        assert load(server, "two", root / "2").status_code == 403
        assert server.http.post(UNLOAD, json={"lora_name": "one"}).status_code == 403

    run_serve_command(
        [str(tiny_folder), *SMALL, "--enable-lora", f"--lora-modules=one={root}/1"], use
    )
    with server_thread({"m": tiny_folder}, weights_dir=root) as plain:
        assert load(plain, "one", "1").status_code == 404
        assert "lora" not in plain.http.get("/metrics").text
