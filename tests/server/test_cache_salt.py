"""`cache_salt` over HTTP: only requests with the same salt share cached prefixes."""

import json
import logging

import openai
import pytest

from tests.support.servers import server_thread

TEXT, OTHER_TEXT = "a" * 40, "b" * 70  # with BOS, these fill two pages and four
SECRET = "hush-hush"


@pytest.fixture(scope="module")
def server(tiny_folder):
    with server_thread({"m": tiny_folder}, enable_log_requests=True) as server:
        yield server


@pytest.fixture(autouse=True)
def empty_cache(server):
    assert server.http.post("/reset_prefix_cache").is_success


@pytest.fixture(params=["completions", "chat"])
def ask(request, server):
    """Without a salt if it gets `...`. Either route's prompt fills two pages."""

    def ask(salt, **options):
        options |= {"model": "m", "max_tokens": 2, "seed": 0}
        options["extra_body"] = {} if salt is ... else {"cache_salt": salt}
        if request.param == "completions":
            return server.client.completions.create(prompt=TEXT, **options)
        messages = [{"role": "user", "content": TEXT[:20]}]
        return server.client.chat.completions.create(messages=messages, **options)

    return ask


def num_cached(reply):
    usage = list(reply)[-1].usage if isinstance(reply, openai.Stream) else reply.usage
    return usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize(
    "options",
    [{}, {"n": 3}, {"stream": True, "stream_options": {"include_usage": True}}],
    ids=["whole", "samples", "streamed"],
)
@pytest.mark.parametrize("salts", [["x", "y", ...], [..., "x", "X"]], ids=["salted", "plain"])
def test_a_salt_hits_only_what_it_left_itself(ask, salts, options):
    assert [num_cached(ask(salt, **options)) for salt in salts * 2] == [0] * 3 + [32] * 3


def test_a_salt_changes_no_reply(ask):
    assert ask("x").choices == ask("x").choices == ask(...).choices


def test_each_of_several_prompts_is_salted(server):
    def cached(prompt, **fields):
        options = {"model": "m", "max_tokens": 1, "n": 2, "extra_body": fields}
        return num_cached(server.client.completions.create(prompt=prompt, **options))

    assert cached([TEXT, OTHER_TEXT], cache_salt="x") == 0
    assert (cached(TEXT), cached(OTHER_TEXT), cached([TEXT, OTHER_TEXT], cache_salt="y")) == (
        0,
    ) * 3
    assert cached([OTHER_TEXT, TEXT], cache_salt="x") == 64 + 32


@pytest.mark.parametrize("salt", [None, "", False, []], ids=repr)
def test_a_value_that_asks_for_nothing_is_no_salt(ask, salt):
    assert (num_cached(ask(...)), num_cached(ask(salt))) == (0, 32)


@pytest.mark.parametrize("salt", ["\ud800", "é\0", "x" * 4096], ids=len)
def test_any_text_is_a_salt(server, salt):
    def cached(salt):
        body = json.dumps({"prompt": TEXT, "max_tokens": 1, "cache_salt": salt})
        headers = {"Content-Type": "application/json"}
        reply = server.http.post("/v1/completions", content=body, headers=headers)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt), cached(salt[:-1] + "?"), cached(salt)] == [0, 0, 32]


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_salt_is_named_and_not_repeated(ask, stream, caplog):
    caplog.set_level(logging.DEBUG, "jaxllm")
    for salt in ([SECRET], {SECRET: 1}, SECRET * 500, 987654321, 0, True, {}):
        with pytest.raises(openai.BadRequestError, match="cache_salt") as error:
            ask(salt, stream=stream)
        for text in (error.value.response.text, caplog.text):
            assert SECRET not in text
            assert "987654321" not in text


def test_a_salt_is_in_no_log_reply_or_metric(ask, server, caplog):
    caplog.set_level(logging.DEBUG, "jaxllm")
    reply = ask(SECRET).to_json()
    assert TEXT[:20] in caplog.text
    assert SECRET not in caplog.text + reply + server.http.get("/metrics").text
