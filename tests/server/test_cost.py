"""One client must not hurt the others: large bodies, large replies, and clients that stall."""

import http.client
import json
import random
import re
import socket
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from unittest import mock

import pytest

from jaxllm import SamplingParams
from jaxllm.server import generation
from jaxllm.server.openai import job
from jaxllm.server.transport import bodies, connection, encoding, guard, replies
from jaxllm.server.transport.encoding import Each, Repeated, Text
from tests.support.engine import stats_of, wait_until_idle
from tests.support.helpers import generate, small_engine
from tests.support.servers import KEY, server_thread, wait_until

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "hi"}]
VERBOSE = {"prompt": "a", "n": 16, "max_tokens": 100, "logprobs": 20, "ignore_eos": True}
VERBOSE |= {"return_tokens_as_token_ids": True}


@pytest.fixture(scope="module")
def server(tiny_folder):
    options = {"max_num_seqs": 16}
    with server_thread(
        {"m": tiny_folder}, engine_options=options, max_queued_samples=300
    ) as server:
        yield server


@pytest.fixture
def shares(monkeypatch):
    """Of each budget, as requests take them."""
    made, make = {"bodies": [], "unsent": []}, guard.Share
    for module, name in ((guard, "bodies"), (generation, "unsent")):

        def record(budget, name=name):
            made[name].append(make(budget))
            return made[name][-1]

        monkeypatch.setattr(module, "Share", record)
    return made


def head(path, length, method="POST", key=KEY):
    lines = [f"{method} {path} HTTP/1.1", "Host: x", f"Authorization: Bearer {key}"]
    lines += ["Content-Type: application/json", f"Content-Length: {length}", "", ""]
    return "\r\n".join(lines).encode()


def status_of(link):
    return int(link.recv(12)[9:])


def read_to_end(link):
    data = b""
    with suppress(ConnectionError):
        while more := link.recv(2**20):
            data += more
    return data


@pytest.fixture
def small_buffers(monkeypatch):
    made = connection.Connection.connection_made

    def shrink(self, transport):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**15)
        made(self, transport)

    monkeypatch.setattr(connection.Connection, "connection_made", shrink)


def without_reading(server, body):
    link, content = socket.socket(), json.dumps(body).encode()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    link.settimeout(100)
    link.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    link.sendall(head("/v1/completions", len(content)) + content)
    return link


@pytest.mark.parametrize(
    ("method", "path", "key", "status"),
    [
        ("GET", "/health", "", 200),
        ("POST", "/health", "", 405),
        ("POST", "/v1/completions", "", 401),
        ("GET", "/v1/models", KEY, 200),
        ("POST", "/nowhere", KEY, 404),
        ("POST", "/reset_prefix_cache", KEY, 200),
        ("POST", "/sleep", KEY, 413),
        ("POST", "/update_weights", KEY, 413),
    ],
)
def test_no_body_is_awaited_without_the_key_or_a_use_for_it(server, method, path, key, status):
    with server.connect() as link:
        link.sendall(head(path, 30_000_000, method, key))
        assert status_of(link) == status


def test_a_half_sent_request_is_dropped(server, monkeypatch):
    for module in (guard, connection):
        monkeypatch.setattr(module, "READ_TIMEOUT_S", 0.3)
    whole = head("/tokenize", 100)
    for sent, answer in ((b"", b""), (whole[:30], b""), (whole + b"{", b"HTTP/1.1 408")):
        with server.connect() as link:
            link.sendall(sent)
            assert read_to_end(link)[:12] == answer


def test_a_body_that_drips_is_dropped(server, monkeypatch):
    monkeypatch.setattr(guard, "READ_TIMEOUT_S", 0.3)
    with server.connect() as link:
        link.sendall(head("/tokenize", 10_000))
        link.settimeout(0.05)
        for _ in range(1000):
            with suppress(TimeoutError):
                assert status_of(link) == 408
                return
            link.sendall(b" ")
    pytest.fail("each byte renewed the deadline")


@pytest.mark.parametrize(
    "start",
    [
        b"GET /health?",
        b"GET /health HTTP/1.1\r\nX: ",
        b"POST /health HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: ",
    ],
    ids=["path", "header", "trailer"],
)
def test_an_endless_head_is_refused(server, start):
    with server.connect() as link, pytest.raises(ConnectionError):
        list(map(link.sendall, [start] + [b"a" * 2**20] * 100))


def test_requests_may_be_pipelined_but_not_without_end(server):
    request = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
    for count, num_answers in ((20, 21), (1000, 0)):
        with server.connect() as link:
            link.sendall(request * count + request.replace(b"Host: x", b"Connection: close"))
            assert read_to_end(link).count(b"200 OK") == num_answers


def test_large_bodies_share_a_budget_and_small_ones_always_pass(server, shares, monkeypatch):
    def tokenize(size):
        return server.http.post("/tokenize", json={"prompt": "a", "x": "a" * size}).status_code

    assert tokenize(2**20) == 200
    monkeypatch.setattr(budget := shares["bodies"][0]._budget, "total_bytes", 2**22)
    with ExitStack() as stack:
        for size in (2**21, 2**20):
            stack.enter_context(server.connect()).sendall(head("/tokenize", 2**22) + b" " * size)
            wait_until(lambda size=size: shares["bodies"][-1]._held_bytes == size - 2**16)
        assert list(map(tokenize, (2**20, 2**18, 0))) == [429, 200, 200]
    wait_until(lambda: not budget.used_bytes)
    assert tokenize(2**20) == 200


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 1}),
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1}),
        ("/tokenize", {"prompt": "a"}),
        ("/detokenize", {"tokens": [1]}),
    ],
)
def test_small_requests_pass_however_many_large_ones_are_being_parsed(server, path, fields):
    release, parse, large = threading.Event(), bodies._parse, fields | {"x": [0.5, 1] * 400_000}
    parsing = []

    def slow_parse(blocks, kind):
        if len(blocks) > 1:
            parsing.append(sys.getswitchinterval())
            release.wait(100)
        return parse(blocks, kind)

    with mock.patch.object(bodies, "_parse", slow_parse), ThreadPoolExecutor(3) as threads:
        waiting = [threads.submit(server.http.post, path, json=large) for _ in range(3)]
        wait_until(lambda: len(parsing) == 2)
        assert server.http.post(path, json=fields).status_code == 200
        assert len(parsing) == 2
        release.set()
        assert [reply.result().status_code for reply in waiting] == [200] * 3
    assert max(parsing) < sys.getswitchinterval()


def test_json_is_measured_as_a_parser_would(monkeypatch):
    rng = random.Random(0)

    def make(depth):
        text = "".join(rng.choices('\\\\"[]{},é', k=rng.randrange(6)))
        if not depth or rng.random() < 0.2:
            return rng.choice([text, 1, None])
        items = [make(depth - 1) for _ in range(rng.randrange(4))]
        return rng.choice([items, {f"{n}{text}": item for n, item in enumerate(items)}])

    def shape(value):
        if not isinstance(value, list | dict):
            return 0, int(isinstance(value, str)), 0
        items, num_keys = (value, 0) if isinstance(value, list) else (value.values(), len(value))
        depths, objects, commas = zip((0, 0, 0), *map(shape, items), strict=True)
        return 1 + max(depths), 1 + num_keys + sum(objects), max(0, len(value) - 1) + sum(commas)

    for _ in range(200):
        monkeypatch.setattr(bodies, "_BLOCK", rng.choice([1, 2, 7, 1000]))
        value = make(4)
        assert bodies.measure(json.dumps(value, ensure_ascii=False)) == shape(value)


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16"])
def test_too_many_objects_are_refused_before_any_is_made(server, codec):
    def post(count):
        content = json.dumps({"prompt": "∀", "x": [[]] * count}, ensure_ascii=False).encode(codec)
        headers = {"Content-Type": "application/json; charset=utf-8"}
        return server.http.post("/tokenize", content=content, headers=headers)

    assert post(1000).json()["count"] == 4
    assert "more than 524,288" in post(600_000).json()["error"]["message"]


@pytest.mark.parametrize("content", [b"", b"[1]", b"{", b'{"prompt": "\xff"}', b"9" * 5000])
def test_a_body_that_is_no_json_object_is_named(server, content):
    headers = {"Content-Type": "application/json"}
    reply = server.http.post("/tokenize", content=content, headers=headers)
    assert reply.json()["error"]["message"] == "the body must be a JSON object"


def test_json_in_blocks_is_the_same_json(monkeypatch):
    monkeypatch.setattr(encoding, "BLOCK_BYTES", 7)
    plain = {"a": [{"b": {}, 1: []}, {}], "text": 'é😀"\ud800' * 9, "ids": list(range(9000))}

    def lazy():
        rows = ({"x": [n]} if n else None for n in range(200))
        each = Each({"text": Text(["a", "", "b"]), "shared": shared} for _ in range(2))
        return plain | {"rows": rows, "each": each, "none": Each([]), "empty": iter(())}

    shared = Repeated([1, 2])
    expected = plain | {"rows": [{"x": [n]} if n else None for n in range(200)]}
    expected |= {"each": [{"text": "ab", "shared": [1, 2]}] * 2, "none": [], "empty": []}
    text = json.dumps(expected, separators=(",", ":"))
    assert "".join(encoding.encode_in_blocks(lazy())) == encoding.encode(lazy()) == text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_prompt_logprobs_are_written_off_the_loop(server, tiny_folder, path, stream):
    text, threads, finite = "abcdefghij" * 40, set(), job.finite
    body = {"prompt": text, "messages": [{"role": "user", "content": text}], "stream": stream}
    body |= {"prompt_logprobs": 20, "max_tokens": 1, "n": 2, "return_token_ids": True}
    server.http.post(path, json=body)  # so that the second sample hits the cache, and ends first

    def noting(value):
        threads.add(threading.current_thread().name.partition("_")[0])
        return finite(value)

    with mock.patch.object(job, "finite", noting):
        reply = server.http.post(path, json=body)
    assert threads == {"jaxllm-worker"}
    first = json.loads(reply.text.removeprefix("data: ").partition("\n")[0])
    holder = first if "chat" in path else first["choices"][-1]
    with small_engine(tiny_folder) as llm:
        prompt = {"prompt_token_ids": holder["prompt_token_ids"]}
        [output] = generate(llm, prompt, SamplingParams(prompt_logprobs=20, max_tokens=1))
    assert holder["prompt_logprobs"][0] is None
    rows = holder["prompt_logprobs"][1:], output.prompt_logprobs[1:], prompt["prompt_token_ids"][1:]
    for row, expected, id_ in zip(*rows, strict=True):
        assert len(row) >= 20
        assert row[str(id_)]["logprob"] == pytest.approx(expected[id_].logprob, abs=1e-3)


def test_a_reply_that_repeats_its_prompt_is_never_whole_in_memory(server, monkeypatch):
    for module in (encoding, replies):
        monkeypatch.setattr(module, "BLOCK_BYTES", 2**14)
    prompt = "<eot>" * 500
    body = {"prompt": prompt, "n": 300, "max_tokens": 1, "echo": True, "return_token_ids": True}
    choices = server.http.post("/v1/completions", json=body).json()["choices"]
    assert [x["index"] for x in choices] == list(range(300))
    assert all(x["text"].startswith(prompt) and len(x["prompt_token_ids"]) == 501 for x in choices)
    begin = replies.Generated._begin

    def traced_begin(*arguments):
        tracemalloc.start()
        return begin(*arguments)

    monkeypatch.setattr(replies.Generated, "_begin", traced_begin)
    with server.http.stream("POST", "/v1/completions", json=body) as reply:
        size = sum(map(len, reply.iter_raw()))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < size / 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_stalled_reader_returns_its_quota_and_is_then_dropped(
    server, shares, small_buffers, stream, monkeypatch
):
    paused, expect = [], connection.Connection._expect_reading
    monkeypatch.setattr(connection.Connection, "_expect_reading", lambda x: paused.append(x))
    [model] = server.fleet.models
    with without_reading(server, VERBOSE | {"stream": stream}) as link:
        wait_until(lambda: paused and not model.num_samples)
        budget = shares["unsent"][0]._budget
        assert 0 < budget.used_bytes < 16 * 100 * 250
        monkeypatch.setattr(connection, "WRITE_TIMEOUT_S", 0.1)
        monkeypatch.setattr(connection.Connection, "_expect_reading", expect)
        paused[-1].loop.call_soon_threadsafe(expect, paused[-1])
        wait_until(lambda: not budget.used_bytes)
        assert b'"usage"' not in (data := read_to_end(link))
        assert b"[DONE]" not in data


def test_a_reader_that_falls_behind_still_gets_everything(server, small_buffers):
    body = VERBOSE | {"seed": 1, "return_token_ids": True}
    with without_reading(server, body | {"stream": True}) as link:
        (reply := http.client.HTTPResponse(link)).begin()
        wait_until(lambda: not server.fleet.models[0].num_samples)
        *events, done, _ = reply.read().split(b"\n\n")
    pieces = [json.loads(event[6:])["choices"][0] for event in events]
    assert done == b"data: [DONE]"
    assert max(len(piece["token_ids"]) for piece in pieces) > 20
    for whole in server.http.post("/v1/completions", json=body).json()["choices"]:
        own = [piece for piece in pieces if piece["index"] == whole["index"]]
        assert "".join(piece["text"] for piece in own) == whole["text"]
        for name in ("tokens", "text_offset"):
            assert [x for piece in own for x in piece["logprobs"][name]] == whole["logprobs"][name]


def test_output_beyond_the_budget_ends_its_request(server, shares, monkeypatch):
    server.http.post("/v1/completions", json={"prompt": "a"})
    monkeypatch.setattr(budget := shares["unsent"][0]._budget, "total_bytes", 2**17)
    wait_until_idle(engine := server.fleet.models[0].engine)
    stats = stats_of(engine)
    before = stats.generated_tokens
    scoring = {"prompt": [[1] * 500] * 2, "prompt_logprobs": 20}
    assert "65,536 bytes" in server.http.post("/v1/completions", json=scoring).text
    assert stats.generated_tokens == before
    reply = server.http.post("/v1/completions", json=VERBOSE | {"n": 300, "max_tokens": 50})
    assert reply.status_code == 400
    wait_until_idle(engine)
    assert stats.generated_tokens - before < 100 * 50
    wait_until(lambda: not budget.used_bytes)


def test_long_text_is_tokenized_detokenized_and_truncated(server):
    text = "aé中 😀😀" * 12_000
    reply = server.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert reply["count"] == len(reply["token_strs"]) == 1 + len(text.encode())
    decoded = server.http.post("/detokenize", json={"tokens": reply["tokens"]}).json()
    assert decoded == {"prompt": f"<s>{text}"}
    body = {"max_tokens": 1, "return_token_ids": True, "prompt": text}
    error = server.http.post("/v1/completions", json=body).json()["error"]
    assert error["code"] == "context_length_exceeded"
    body |= {"truncate_prompt_tokens": 100}
    [choice] = server.http.post("/v1/completions", json=body).json()["choices"]
    assert choice["prompt_token_ids"] == reply["tokens"][-100:]
    body["messages"] = [{"role": "user", "content": text}]
    assert (
        server.http.post("/v1/chat/completions", json=body).json()["usage"]["prompt_tokens"] == 100
    )
    assert server.http.post("/tokenize", json=body).json()["count"] > reply["count"]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_a_prompt_that_is_far_too_long_is_not_tokenized_to_its_end(server, path):
    text = "😀" * 130_000
    body = {"prompt": text, "messages": [{"role": "user", "content": text}]}
    error = server.http.post(path, json=body).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert int(re.search(r"at least (\d+) tokens", error["message"])[1]) < 2 * len(text)
