"""Pictures on every protocol, through the official clients, against transformers."""

import asyncio
import base64
import logging
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import anthropic
import openai
import pytest

from jaxllm.server import media_reader
from jaxllm.server.transport.budget import Budget
from tests.support.agents import anthropic_client
from tests.support.engine import decoded_images
from tests.support.file_host import file_host
from tests.support.helpers import TOLERANCE
from tests.support.media import media_logprobs, media_prompt, reference_inputs
from tests.support.pictures import picture_file
from tests.support.protocol_parts import CHAT, MESSAGES, RESPONSES, count, result, user
from tests.support.seeing import IDEFICS3
from tests.support.servers import server_thread, wait_until
from tests.support.towers import save_media_model

pytestmark = pytest.mark.slow

A, B, C = (picture_file(56, 40, seed) for seed in range(3))
BUDGET = Budget("images and audio", 2**30)
LETTERS = {"temperature": 0, "allowed_token_ids": list(range(65, 91))}  # of the byte tokenizer


def ask(server, path, messages, **fields):
    """The answer, the prompt's length, and how much of that was cached."""
    extra = {"model": "m", "extra_body": LETTERS | fields}
    if path == CHAT:
        reply = server.client.chat.completions.create(messages=messages, max_tokens=6, **extra)
        cached = reply.usage.prompt_tokens_details.cached_tokens
        return reply.choices[0].message.content, reply.usage.prompt_tokens, cached
    if path == RESPONSES:
        reply = server.client.responses.create(input=messages, max_output_tokens=6, **extra)
        usage = reply.usage
        return reply.output_text, usage.input_tokens, usage.input_tokens_details.cached_tokens
    with server.anthropic.messages.stream(messages=messages, max_tokens=6, **extra) as stream:
        reply = stream.get_final_message()
    cached = reply.usage.cache_read_input_tokens
    return reply.content[0].text, reply.usage.input_tokens + cached, cached


def refusal(server, path, messages, **fields):
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as caught:
        ask(server, path, messages, **fields)
    return caught.value.response.json()["error"]["message"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_media_model(IDEFICS3, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def host():
    with file_host() as started:
        yield started


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return tmp_path_factory.mktemp("pictures")


@pytest.fixture(scope="module")
def server(model, host, pictures):
    options = {"allowed_media_domains": [host.place], "allowed_local_media_path": pictures}
    options |= {"limit_mm_per_prompt": {"image": 3}, "max_num_batched_tokens": 16}
    options |= {"max_num_seqs": 2, "max_model_len": 1024}
    with (
        mock.patch.object(media_reader, "Budget", return_value=BUDGET),
        server_thread({"m": model.folder}, 2**60, options, enable_log_requests=True) as server,
    ):
        server.anthropic = anthropic_client(server)
        yield server


@pytest.fixture(params=[CHAT, RESPONSES, MESSAGES], ids=["chat", "responses", "messages"])
def path(request):
    return request.param


def expected(model, text, *files):
    """The greedy answer among the letters, and the prompt's length."""
    inputs = reference_inputs(model, media_prompt(model, text, *files))
    ids, allowed = inputs["input_ids"][0].tolist(), LETTERS["allowed_token_ids"]
    for _ in range(6):
        ids.append(allowed[media_logprobs(model, inputs, ids)[-1][allowed].argmax()])
    return model.processor.tokenizer.decode(ids[-6:]), len(ids) - 6


def test_each_protocol_gives_transformers_answer_and_counts_its_tokens(server, model, path):
    answers = set()
    for files in ((A, B), (B, A), (C, C)):
        messages = user(path, "This: ", *files)
        answer = expected(model, "<s>[user]This: {}{}\n[assistant]", *files)
        assert ask(server, path, messages, cache_salt=path) == (*answer, 0)
        as_chat = ask(server, CHAT, user(CHAT, "This: ", *files), cache_salt=path)
        assert as_chat[2] == (answer[1] - 1) // 16 * 16  # so its pixels were the same
        assert count(server, path, messages) == answer[1]
        answers.add(answer)
    assert len(answers) > 1


def test_tokens_and_logprobs_follow_a_requests_processor_settings(server, model):
    options = {"mm_processor_kwargs": {"do_image_splitting": False}}
    prompt = media_prompt(model, "<s>[user]{}\n[assistant]", A) | options
    ids = (inputs := reference_inputs(model, prompt))["input_ids"][0].tolist()
    body = {"messages": user(CHAT, A)} | options
    assert server.http.post("/tokenize", json=body).json()["tokens"] == ids
    reply = server.http.post(CHAT, json=body | {"logprobs": True, "max_tokens": 1} | LETTERS).json()
    best = media_logprobs(model, inputs, ids)[-1][LETTERS["allowed_token_ids"]].max()
    [entry] = reply["choices"][0]["logprobs"]["content"]
    assert entry["logprob"] == pytest.approx(best, abs=TOLERANCE)
    assert ask(server, RESPONSES, user(RESPONSES, A), **options)[1] == len(ids)
    assert "'fps'" in refusal(server, CHAT, user(CHAT, A), mm_processor_kwargs={"fps": 2})


def test_screenshots_in_results_hit_the_cache_until_the_oldest_makes_way(server, path, last_prompt):
    history, before = user(path, "Go."), 0
    for turn, file in enumerate((A, B, C, A), start=1):
        history += result(path, f"Screen {turn}:", file)
        _, length, cached = ask(server, path, history, cache_salt=path)
        assert length == count(server, path, history)
        assert all(f"Screen {x}:<image>" in last_prompt() for x in range(2, turn + 1))
        assert last_prompt().count("<image>") == min(turn, 3)
        assert (cached >= before - 32) == (turn <= 3)
        before = length
    assert "Screen 1:\n[" in last_prompt()
    assert " left out: newer ones took its place]" in last_prompt()
    assert "--limit-mm-per-prompt" in refusal(server, path, user(path, A, B, C, A))


def test_a_stored_conversation_keeps_its_pictures(server):
    first = user(RESPONSES, A)
    stored = server.client.responses.create(
        model="m", input=first, max_output_tokens=6, extra_body=LETTERS
    )
    later = result(RESPONSES, B)
    chained = ask(server, RESPONSES, later, previous_response_id=stored.id)
    whole = ask(server, RESPONSES, [*first, *stored.output, *later])
    assert chained[:2] == whole[:2]
    assert whole[2] >= whole[1] - 16  # so the pictures were the same too


def test_a_conversation_that_is_too_long_drops_its_oldest_pictures(server, last_prompt):
    turns = [x for file in (A, B, C) for x in user(RESPONSES, "x" * 340, file)]
    assert "prompt is too long" in refusal(server, RESPONSES, turns)
    ask(server, RESPONSES, turns, truncation="auto")
    assert 0 < last_prompt().count("<image>") < 3
    assert "truncating" in refusal(server, CHAT, user(CHAT, A), truncate_prompt_tokens=20)


def test_listed_hosts_and_folders_are_read_and_no_others(server, host, pictures, path, tmp_path):
    for folder in (pictures, tmp_path):
        (folder / "b.png").write_bytes(B)
    urls = [host.redirect("/moved", host.url("/a.png", A))], [(pictures / "b.png").as_uri()]
    answer, length, _ = ask(server, path, user(path, A, B))
    assert ask(server, path, user(path, *urls)) == (answer, length, (length - 1) // 16 * 16)
    assert count(server, path, user(path, *urls)) == length
    outside = [(tmp_path / "b.png").as_uri()]
    assert "--allowed-local-media-path" in refusal(server, path, user(path, outside))
    with file_host() as other:
        for url in (other.url("/a.png", A), host.redirect("/away", other.url("/a.png"))):
            assert "--allowed-media-domains" in refusal(server, path, user(path, [url]))
        assert other.asked == []


@pytest.mark.parametrize(
    ("path", "given", "words"),
    [
        (CHAT, {"type": "video_url", "video_url": {"url": "data:,"}}, "video is not supported"),
        (CHAT, {"type": "file", "file": {"file_id": "file-1"}}, "documents are not"),
        (CHAT, {"type": "image_embeds", "image_embeds": "AAAA"}, "type is not supported"),
        (CHAT, {"input_audio": {"data": "AAAA", "format": "wav"}}, "takes no audio"),
        (RESPONSES, {"type": "input_image", "file_id": "file-1"}, "file ids are not"),
        (RESPONSES, {"type": "input_file", "file_data": "AAAA"}, "documents are not"),
        (MESSAGES, {"type": "image", "source": {"type": "file", "file_id": "a"}}, "file ids are"),
        (MESSAGES, {"type": "document", "source": {"type": "base64", "data": "AA"}}, "documents"),
    ],
)
def test_an_unreadable_part_is_refused_unless_a_tool_gave_it(
    server, path, given, words, last_prompt
):
    message = refusal(server, path, user(path, "Hi", given))
    assert words in message
    assert ".0.content.1: " in message
    ask(server, path, user(path, "Go.") + result(path, given, A))
    assert " left out: " in last_prompt()
    assert last_prompt().count("<image>") == 1


@pytest.mark.parametrize(
    "given",
    [
        {"type": "image_url"},
        {"type": "image_url", "image_url": {"url": None}, "uuid": "a"},
        {"type": "image_url", "image_url": {"url": [[1, 2], [3, 4]]}},
        {"type": "image", "image": [[1, 2], [3, 4]]},
        {"type": ["image_url"], "image_url": "data:,"},
    ],
)
def test_a_part_of_a_wrong_shape_is_refused_by_its_place(server, given):
    assert refusal(server, CHAT, user(CHAT, given)).startswith("messages.0.content.0: ")


def test_a_bad_file_fails_only_its_request_and_is_never_quoted(server, host, path, caplog):
    caplog.set_level(logging.DEBUG, "jaxllm")
    absent = [f"http://me:secret@{host.place}/absent?key=secret"]
    with ThreadPoolExecutor(1) as pool:
        good = pool.submit(ask, server, path, user(path, A))
        texts = [refusal(server, path, user(path, A, x)) for x in (A[:2000], absent)]
        assert good.result()[:2] == ask(server, path, user(path, A))[:2]
    assert "image 2: the image is damaged" in texts[0]
    assert "status 404" in texts[1]
    assert "<image>" in caplog.text
    for text in (*texts, caplog.text):
        assert "secret" not in text
        assert base64.b64encode(A[:24]).decode() not in text


def test_slow_hosts_hold_up_nobody_and_are_left_with_their_clients(server, host):
    left = []

    def hang(handler):
        handler.rfile.read(1)  # until the server closes the connection
        left.append(handler.path)

    async def run():
        async with server.async_http() as client:
            bodies = [{"messages": user(CHAT, [host.url(f"/slow{x}", hang)])} for x in range(24)]
            slow = [asyncio.create_task(client.post(CHAT, json=body)) for body in bodies]
            await asyncio.to_thread(wait_until, lambda: sum("slow" in x for x in host.asked) == 24)
            for source in ("Hi", A, [host.url("/a.png", A)]):
                await asyncio.to_thread(ask, server, CHAT, user(CHAT, source))
            assert not left
            for task in slow:
                task.cancel()

    asyncio.run(run())
    wait_until(lambda: len(left) == 24, seconds=20)  # before the downloads' own limit


def test_pictures_count_against_the_servers_memory(server, host, monkeypatch):
    monkeypatch.setattr(BUDGET, "total_bytes", 2**14)
    monkeypatch.setattr("jaxllm.server.transport.budget.SMALL_BYTES", 0)
    for sources in ([[host.url("/large", A + bytes(2**15))]], [A, B, C]):
        assert "8,192 bytes of images" in refusal(server, CHAT, user(CHAT, *sources))
    ask(server, CHAT, user(CHAT, [host.url("/a.png", A)], B))
    wait_until(lambda: BUDGET.used_bytes == 0, seconds=20)


def test_a_body_may_be_larger_than_for_text_alone(server):
    padded = user(CHAT, A + bytes(25 * 2**20))
    assert count(server, CHAT, padded) == count(server, CHAT, user(CHAT, A))


def test_the_caches_can_be_reset(server):
    messages = user(CHAT, "x" * 20, picture_file(30, 30))
    with decoded_images() as decoded:
        first = ask(server, CHAT, messages)
        assert ask(server, CHAT, messages)[2] > first[2]
        assert server.http.post("/reset_encoder_cache").json() == {"success": True}
        assert (ask(server, CHAT, messages), len(decoded)) == ((*first[:2], 0), 1)
        assert server.http.post("/reset_mm_cache").json() == {"success": True}
        assert (ask(server, CHAT, messages)[0], len(decoded)) == (first[0], 2)
