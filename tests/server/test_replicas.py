"""A server whose models have replicas."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from jaxllm.cli import main
from tests.support.fleets import reference_tokens
from tests.support.replicas import (
    PAIR,
    have_ended,
    kill,
    reference,
    standing_still,
    states,
    wait_for_all,
)
from tests.support.servers import KEY, SMALL, server_process, server_thread, wait_until

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "extra_body": {"ignore_eos": True, "return_token_ids": True}}


def complete(server, prompt, length, model=""):
    reply = server.client.completions.create(
        model=model, prompt=prompt, max_tokens=length, **GREEDY
    )
    return reply.choices[0].token_ids


def by_replica(server, name):
    return [server.metric(name, engine=engine) for engine in "01"]


def test_routes_metrics_and_health_cover_each_replica_through_a_death(tiny_folder, tmp_path):
    reference(1).save_pretrained(tmp_path / "step")
    with server_thread({"m": tiny_folder}, engine_options=PAIR, weights_dir=tmp_path) as server:
        engine, health = server.fleet.models[0].engine, lambda: server.http.get("/health")
        assert (health().status_code, health().json()) == (200, {"replicas": [["running"] * 2]})
        assert server.http.post("/sleep?level=2").is_success
        assert [server.metric("engine_sleep_state", sleep_state="discard_all")] == [2]
        assert server.http.post("/update_weights", json={"path": "step"}).is_success
        assert server.http.post("/wake_up").json()["status"] == "awake"
        for prompt in ([1, 2], [3]):
            assert complete(server, prompt, 5) == reference_tokens(reference(1), prompt, 5)
        assert by_replica(server, "generation_tokens_total") == [5, 5]

        with ThreadPoolExecutor(1) as thread, standing_still(engine, after_steps=4):
            create = server.client.completions.create
            stream = create(model="m", prompt=[5], max_tokens=50, stream=True, **GREEDY)
            next(stream)
            wait_until(lambda: states(engine)[0].has_requests)
            kill(engine, 0)
            with pytest.raises(openai.APIError, match=r"replica \(0\) was lost"):
                list(stream)
            kill(engine, 1)
            assert (health().status_code, health().json()) == (
                503,
                {"replicas": [["down"] * 2]},
            )
            assert by_replica(server, "replica_up") == [0, 0]
            waiting = thread.submit(complete, server, [7], 5)
            assert waiting.result() == reference_tokens(reference(1), [7], 5)
        wait_for_all(engine, 2)
        assert health().status_code == 200
        assert by_replica(server, "replica_restarts_total") == [1, 1]
        assert min(by_replica(server, "generation_tokens_total")) >= 5
        assert server.metric("request_success_total", finished_reason="error") == 1


def test_two_models_take_turns_and_sigterm_to_every_process_drains(tiny_folder, tmp_path):
    reference(1).save_pretrained(other := tmp_path / "other")
    flags = ["--model", tiny_folder, "--model", other, "--served-model-name", "a", "b", "-dp", 2]
    flags += ["--tokenizer", tiny_folder, "--max-awake-models", 1, "--api-key", KEY]
    with server_process(tmp_path / "log", *flags, *SMALL) as server, ThreadPoolExecutor() as pool:
        cases = [(seed, [number, 9]) for number in range(4) for seed in (0, 1)]
        answers = [pool.submit(complete, server, x, 20, "ab"[seed]) for seed, x in cases]
        for (seed, prompt), answer in zip(cases, answers, strict=True):
            assert answer.result() == reference_tokens(reference(seed), prompt, 20)
        assert server.metric("engine_sleep_state", sleep_state="awake") == 2

        replicas = psutil.Process(server.process.pid).children()
        assert len(replicas) == 4
        long = {"n": 8, "max_tokens": 300, "extra_body": {"ignore_eos": True}}
        stream = server.client.completions.create(model="a", prompt=[1], stream=True, **long)
        for process in (server.process, *replicas):
            process.send_signal(signal.SIGTERM)
        assert [x.finish_reason for y in stream for x in y.choices if x.finish_reason] == [
            "length"
        ] * 8
        assert server.process.wait(100) == 0
        assert have_ended(replicas)
    assert "[model=b] replica 1: float32 on cpu" in server.log.read_text()
    assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve --model a --model b -dp 2 -dpb ray", "ray, a server takes one model"),
        ("bench a -dp 2", "takes no -dp"),
    ],
)
def test_what_replicas_cannot_do_is_refused_by_name(capsys, line, message):
    assert main(line.split()) == 1
    assert message in capsys.readouterr().err
