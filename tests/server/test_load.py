"""Disconnects, a soak, and several models in one process."""

import asyncio
import json
import math
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.support.engine import (
    assert_nothing_held,
    share_programs,
    stats_of,
    stepping_while,
    wait_until_idle,
)
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import make_reference, make_variant
from tests.support.fleets import reference_tokens
from tests.support.servers import KEY, num_sequences, server_thread, wait_until

pytestmark = pytest.mark.slow

LONG = {"prompt": [1] * 100, "n": 3, "max_tokens": 200, "ignore_eos": True}


@pytest.fixture(scope="module")
def hybrid_folder(tmp_path_factory):
    make_variant("qwen3_5").save_pretrained(folder := tmp_path_factory.mktemp("hybrid"))
    return folder


@pytest.fixture(scope="module")
def server(hybrid_folder):
    with server_thread({"m": hybrid_folder}) as server:
        yield server


@pytest.fixture(scope="module")
def pair(tiny_folder, hybrid_folder):
    """With memory for only one."""
    with server_thread({"a": tiny_folder, "b": hybrid_folder}) as server:
        server.fleet._budget_bytes = max(x.engine.info.device_bytes for x in server.fleet.models)
        yield server


def send(server, body):
    connection, content = server.connect(), json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall((head + content).encode())
    return connection


def tokens(server, name, **fields):
    body = {"model": name, "prompt": [1, 2, 3], "temperature": 0, "return_token_ids": True}
    reply = server.http.post("/v1/completions", json=body | fields)
    return reply.json()["choices"][0]["token_ids"] if reply.is_success else reply.status_code


def awake(server):
    assert server.fleet.is_healthy()
    return [model.names[0] for model in server.fleet.models if not model.is_sleeping]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_disconnect_aborts_every_sample_before_another_step(server, phase, stream):
    wait_until_idle(engine := server.fleet.models[0].engine)
    server.http.post("/reset_prefix_cache")
    aborted = stats_of(engine).finished["abort"]
    length = {"queued": 0, "prefill": 30, "decode": 103}[phase]

    def is_early():
        return max(engine.progress().values(), default=0) < length

    with stepping_while(engine, is_early):
        with send(server, LONG | {"stream": stream}):
            wait_until(lambda: num_sequences(engine) == 3 and not is_early())
        wait_until(lambda: stats_of(engine).finished["abort"] == aborted + 3)
    assert_nothing_held(engine)


def test_soak(server):
    outcomes, refusals, rng = Counter(), [], random.Random(0)
    num_requests = 2000 if IS_EXHAUSTIVE else 500

    async def one_request(http):
        body = {"prompt": [rng.randrange(3)] * rng.randrange(1, 40), "n": rng.choice([1, 1, 2])}
        body |= {"max_tokens": rng.randrange(1, 5), "stream": rng.random() < 0.5}
        kind = rng.choice(["good"] * 6 + ["bad", "leaves"])
        body |= rng.choice([{"prompt": [300]}, {"top_p": 0}, {"n": "x"}]) if kind == "bad" else {}
        if kind == "leaves":
            with send(server, body | {"max_tokens": 200}):
                await asyncio.sleep(rng.random() / 5)
            return kind
        # How many requests meet a sleep depends on the machine, so each tries until it is served.
        while (reply := await http.post("/v1/completions", json=body)).status_code == 503:
            refusals.append(reply.json()["error"]["type"])
            await asyncio.sleep(0.1)
        assert reply.status_code == (400 if kind == "bad" else 200), reply.text
        if reply.is_success:
            assert reply.text.count('"finish_reason":"') == body["n"], reply.text
            assert reply.text.endswith("data: [DONE]\n\n") == body["stream"]
        return reply.status_code

    async def client(remaining):
        async with server.async_http() as http:
            for number in remaining:
                outcomes.update([await one_request(http)])
                if number % 100 == 50:
                    how = {"level": rng.randrange(3), "mode": rng.choice(["abort", "wait", "keep"])}
                    assert (await http.post("/sleep", params=how)).is_success
                    assert (await http.get("/health")).is_success
                    assert (await http.post("/wake_up")).is_success

    async def main():
        remaining = iter(range(num_requests))
        await asyncio.gather(*(client(remaining) for _ in range(64)))

    asyncio.run(main())
    assert outcomes.total() == num_requests
    assert outcomes.keys() == {200, 400, "leaves"}
    assert outcomes[200] > 0.75 * num_requests - 5 * math.sqrt(0.75 * 0.25 * num_requests)
    assert set(refusals) == {"ServiceUnavailableError"}
    [model] = server.fleet.models
    wait_until(lambda: not model.num_samples)
    assert_nothing_held(model.engine)
    assert not any((model.queued, model.entering, model.engine.snapshot().has_requests))


def test_requests_wake_their_own_model(pair):
    references = {"a": make_reference("llama"), "b": make_variant("qwen3_5")}
    expected = {name: reference_tokens(x, [1, 2, 3], 16) for name, x in references.items()}
    for name in "abba":
        assert tokens(pair, name) == expected[name]
        assert awake(pair) == [name]
    assert tokens(pair, None) == 404
    names = random.Random(0).choices("ab", k=60)
    with ThreadPoolExecutor(16) as threads:
        answers = list(threads.map(lambda name: tokens(pair, name), names))
    assert answers == [expected[name] for name in names]


def test_a_busy_model_finishes_its_requests_and_then_makes_way(pair):
    served = []

    def keep_busy():
        while "b" not in served:
            assert len(tokens(pair, "a", max_tokens=40, ignore_eos=True)) == 40
            served.append("a")

    with ThreadPoolExecutor(6) as threads:
        clients = [threads.submit(keep_busy) for _ in range(6)]
        wait_until(lambda: served)
        try:
            assert len(tokens(pair, "b")) == 16
        finally:
            served.append("b")
        for client in clients:
            client.result()


def test_a_model_that_the_operator_put_to_sleep_stays_asleep(pair):
    pair.http.post("/sleep?model=a")
    assert tokens(pair, "a") == 503
    assert len(tokens(pair, "b")) == 16
    assert pair.http.get("/is_sleeping?model=a").json()["is_sleeping"]
    pair.http.post("/wake_up", json={"model": "a"})
    assert awake(pair) == ["a"]
    pair.http.post("/sleep")
    assert (tokens(pair, "b"), awake(pair)) == (503, [])
    pair.http.post("/wake_up")
    assert len(tokens(pair, "b")) == 16


def test_a_paused_model_makes_way_and_keeps_its_request(pair):
    [first, _], expected = pair.fleet.models, tokens(pair, "a", max_tokens=100, ignore_eos=True)
    engine = first.engine
    with ThreadPoolExecutor(1) as thread:
        with stepping_while(engine, lambda: not engine.snapshot().num_running):
            kept = thread.submit(tokens, pair, "a", max_tokens=100, ignore_eos=True)
            wait_until(lambda: engine.snapshot().num_running)
            pair.http.post("/sleep?model=a&level=0&mode=keep")
        assert len(tokens(pair, "b")) == 16
        assert pair.http.post("/wake_up?tags=weights").status_code == 400
        pair.http.post("/wake_up")
        assert kept.result() == expected


def test_the_least_recently_used_sleeps(tiny_folder):
    with server_thread(dict.fromkeys("abc", tiny_folder), max_awake_models=2) as server:
        programs = {}
        for model in server.fleet.models:
            share_programs(model.engine, programs)
        for name, expected in (("a", "ac"), ("b", "ab"), ("a", "ab"), ("c", "ac")):
            tokens(server, name, max_tokens=1)
            assert awake(server) == list(expected)
        with pytest.raises(httpx2.HTTPStatusError):
            server.http.post("/wake_up?model=b&tags=x").raise_for_status()
        assert awake(server) == ["a", "c"]
