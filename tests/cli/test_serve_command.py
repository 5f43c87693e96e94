"""`jaxllm serve` as a process, and its flags."""

import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from jaxllm import EngineError
from jaxllm.cli import main
from jaxllm.server.process import _bind, _listen
from tests.support.adapters import make_adapter
from tests.support.families import make_reference
from tests.support.servers import KEY, SMALL, server_process, wait_until

pytestmark = pytest.mark.slow

LONG = {"prompt": "a", "n": 12, "max_tokens": 400, "extra_body": {"ignore_eos": True}}


def last_reasons(stream):
    return [x.finish_reason for chunk in stream for x in chunk.choices if x.finish_reason]


def test_two_models_with_vllms_flags_sleep_when_idle_and_drain(tiny_folder, own_folder, tmp_path):
    flags = ["--model", tiny_folder, "--model", own_folder, "--served_model_name", "a", "b"]
    flags += ["--trust-remote-code", "--async-scheduling", "--mm-encoder-tp-mode", "data"]
    flags += ["--no-enable-prefix-caching", "--api-key", KEY, "--idle-sleep-seconds", "0.3"]
    with server_process(tmp_path / "log", *flags, *SMALL) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.http.post("/sleep").status_code == 404
        assert "async_scheduling=True has no effect" in server.log.read_text()
        server.client.completions.create(model="a", prompt="a", max_tokens=1)
        wait_until(lambda: not server.metric("engine_sleep_state", sleep_state="awake"))

        stream = server.client.completions.create(model="b", stream=True, **LONG)
        server.process.send_signal(signal.SIGTERM)
        assert last_reasons(stream) == ["length"] * 12
        assert server.process.wait(100) == 0
    assert "Traceback" not in server.log.read_text()


def test_requests_that_outlast_the_drain_get_a_last_event(tiny_folder, tmp_path):
    with server_process(tmp_path / "log", tiny_folder, "--shutdown-timeout", 0, *SMALL) as server:
        stream = server.client.completions.create(model="", stream=True, **LONG | {"n": 100})
        server.process.send_signal(signal.SIGTERM)
        reasons = last_reasons(stream)
        assert (len(reasons), reasons[-1]) == (100, "abort")
        assert server.process.wait(100) == 0


def test_a_second_ctrl_c_aborts_requests_without_a_traceback(tiny_folder, tmp_path):
    with server_process(tmp_path / "log", tiny_folder, *SMALL) as server:
        stream = server.client.completions.create(model="", stream=True, **LONG | {"n": 100})
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: "finishing requests" in server.log.read_text())
        server.process.send_signal(signal.SIGINT)
        reasons = last_reasons(stream)
        assert (len(reasons), reasons[-1]) == (100, "abort")
        assert server.process.wait(100) == 130
    assert "Traceback" not in server.log.read_text()


def test_sigterm_stops_a_containers_first_process_while_it_loads():
    contained = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if subprocess.run(" ".join([*contained, "true"]), shell=True).returncode:
        pytest.skip("needs a namespace of processes")
    script = """if True:
        import time, jaxllm.cli, jaxllm.server.process as process
        process.start_engine = lambda *_: (print("loading", flush=True), time.sleep(60))
        jaxllm.cli.main(["serve", "m", "--port", "0"])
    """
    command = [*contained, sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as outer:
        assert outer.stdout.readline() == b"loading\n"
        psutil.Process(outer.pid).children()[0].terminate()
        assert outer.wait() == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model m --trust-remote-code true", "unexpected word 'true'"),
        ("", "name a model"),
        ("--served-model-name a m", "before --served-model-name"),
        ("--api-key k m", "before --api-key"),
        ("--model m --model m", "a different name for each"),
        ("m --idle-sleep-seconds 0", "--idle-sleep-seconds must be"),
        ("m --weights-dir .", "--enable-sleep-mode"),
        ("m --api-key=", "--api-key is empty"),
        ("m --port 99999", "--port must be"),
    ],
)
def test_bad_flags_are_refused_before_anything_loads(arguments, message, capsys):
    assert main(["serve", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_bad_adapter_is_refused_before_anything_loads(tiny_folder, tmp_path, capsys, monkeypatch):
    """Nor may JAX start: that would take the GPUs of replicas, and hosts could not meet."""
    make_adapter(make_reference("llama"), tmp_path, r=8)
    monkeypatch.setattr("jaxllm.server.process.start_engine", None)
    monkeypatch.setattr("jax.local_devices", None)
    command = [
        "serve",
        str(tiny_folder),
        "--port=0",
        "--enable-lora",
        f"--lora-modules=x={tmp_path}",
    ]
    for flag, cause in {
        "--max-lora-rank=4": "max_lora_rank is 4",
        "--lora-target-modules=q_proj": "lora_target_modules has only q_proj",
        f"--lora-modules=y={tmp_path}/absent": "absent",
    }.items():
        assert main([*command, flag]) == 1
        assert re.search(f"error: adapter '[xy]': .*{cause}", capsys.readouterr().err)


def test_a_taken_port_is_refused_before_anything_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "./nowhere", "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen" in capsys.readouterr().err


def test_a_port_is_taken_while_its_server_is_still_loading(capsys):
    with _bind("127.0.0.1", 0) as loading:
        assert main(["serve", "./nowhere", "--port", str(loading.getsockname()[1])]) == 1
    assert "cannot listen" in capsys.readouterr().err


def test_one_server_can_restart_on_a_port_whose_connections_linger():
    with _bind("127.0.0.1", 0) as last:
        address = last.getsockname()
        _listen(last, *address)
        with socket.create_connection(address) as client:
            last.accept()[0].close()
            assert client.recv(1) == b""
    with _bind(*address) as first, _bind(*address) as second:
        _listen(first, *address)
        with pytest.raises(EngineError, match="cannot listen"):
            _listen(second, *address)
