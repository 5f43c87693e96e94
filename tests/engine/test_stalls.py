"""Steps that do not return."""

import subprocess
import sys
import threading
import time

import openai
import pytest

from jaxllm import EngineStalledError
from tests.support.engine import around_steps, before_lowering
from tests.support.helpers import generate, live_bytes, small_engine
from tests.support.servers import SMALL, server_process, wait_until

pytestmark = pytest.mark.slow

HANG = """
from tests.support.engine import hang_steps_at
hang_steps_at(7)
"""
OFFLINE = """
import sys, jaxllm
llm = jaxllm.LLM(
    sys.argv[1], step_timeout=1, max_model_len=512, max_num_seqs=4, max_num_batched_tokens=32
)
for call in (lambda: llm.generate("abc"), lambda: llm.generate("abc"), llm.sleep):
    try:
        call()
    except jaxllm.EngineStalledError:
        print("stalled")
"""


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


def test_offline_every_call_fails_and_the_process_exits(tiny_folder):
    command = [sys.executable, "-c", HANG + OFFLINE, tiny_folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout) == (1, "stalled\n" * 3), done.stderr
    assert "The batch: 1 tokens of 1 sequences" in done.stderr
    assert "Thread jaxllm-engine" in done.stderr


def test_the_server_fails_its_requests_turns_unhealthy_and_exits(tiny_folder, tmp_path):
    arguments = (tiny_folder, "--step-timeout", "1", *SMALL)
    with server_process(tmp_path / "log", *arguments, preamble=HANG) as server:
        create, request = server.client.completions.create, {"model": "", "prompt": "abc"}
        stream = create(**request, stream=True, temperature=0)
        assert server.http.get("/health").status_code == 200
        with pytest.raises(openai.InternalServerError, match="step_timeout=1 s"):
            create(**request)
        with pytest.raises(openai.APIError, match="step_timeout=1 s"):
            list(stream)
        assert server.http.get("/health").status_code == 503
        assert server.process.wait(100) == 1


def test_compiling_and_idling_do_not_count(tiny_folder):
    with small_engine(tiny_folder, step_timeout=1) as llm:
        delays = [1.5]
        with before_lowering(llm, lambda: time.sleep(delays.pop() if delays else 0)):
            generate(llm, "abc")
        assert not delays
        time.sleep(1.5)
        assert generate(llm, "abc")[0].finished


def test_a_step_that_comes_back_too_late_frees_the_device(tiny_folder):
    before, released = live_bytes("device"), threading.Event()
    llm = small_engine(tiny_folder, step_timeout=0.1)
    with around_steps(llm, lambda _: released.wait()):
        with pytest.raises(EngineStalledError):
            generate(llm, "abc")
        assert "stalled" in repr(llm)
        released.set()
    wait_until(lambda: live_bytes("device") <= before)
    with pytest.raises(EngineStalledError):
        llm.wake_up()
