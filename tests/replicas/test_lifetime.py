"""How replicas' processes begin and end: in scripts and notebooks, and when a start fails."""

import gc
import os
import queue
import re
import signal
import subprocess
import sys
from functools import partial
from unittest import mock

import jax
import nbformat
import psutil
import pytest
from nbclient import NotebookClient

from jaxllm import (
    LLM,
    EngineClosedError,
    EngineError,
    EngineStalledError,
    InvalidArgumentError,
    JaxLLMError,
)
from jaxllm.engine.options import EngineOptions
from jaxllm.replicas.backends import processes
from jaxllm.replicas.engine import Launch
from jaxllm.runtime.devices import Devices
from tests.support.engine import handle_of, limit_steps, on_replica
from tests.support.helpers import edit_json, generate, random_prompts, small_engine
from tests.support.replicas import PAIR, eventually, have_ended, kill

START = """
import jaxllm
llm = jaxllm.LLM({folder!r}, max_model_len=512, use_tqdm_on_load=False, **{pair})
"""
# It has no guard for `__main__`, and a fork that holds its ends of the sockets.
SCRIPT = """
import os, sys, time, psutil
from jax._src.xla_bridge import backends_are_initialized
greedy = jaxllm.SamplingParams(temperature=0, max_tokens=3)
assert len(llm.generate(["a", "b"], greedy, use_tqdm=False)) == 2
assert not backends_are_initialized()
replicas = [child.pid for child in psutil.Process().children()]
if not (fork := os.fork()):
    time.sleep(300)
try:
    print(fork, *replicas, flush=True)
    time.sleep(300)
except KeyboardInterrupt:
    print(len(llm.generate(["a", "b"], greedy, use_tqdm=False)), flush=True)
time.sleep(300)
"""


def replica_processes():
    return {x for x in psutil.Process().children() if "backends/child.py" in " ".join(x.cmdline())}


@pytest.mark.slow
def test_a_scripts_replicas_open_no_port_survive_ctrl_c_and_end_with_it(tiny_folder, tmp_path):
    (path := tmp_path / "job.py").write_text(
        START.format(folder=str(tiny_folder), pair=PAIR) + SCRIPT
    )
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, path], **options) as script:
        try:
            fork, *replicas = (psutil.Process(int(x)) for x in script.stdout.readline().split())
            assert len(replicas) == 2
            for process in (psutil.Process(script.pid), *replicas):
                assert {x.laddr for x in process.net_connections("all")} == {""}
            fork.suspend()
            os.killpg(script.pid, signal.SIGINT)
            assert script.stdout.readline() == "2\n"
            replicas[0].suspend()
            script.kill()
            eventually(lambda: have_ended(replicas))
        finally:
            os.killpg(script.pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_notebook_shows_their_log_and_a_cell_can_run_again(tiny_folder, tmp_path):
    start = START.format(folder=str(tiny_folder), pair=PAIR) + "engines.append(llm)"
    cells = ["engines = []", start, start, "assert [x.is_sleeping() for x in engines] == [1, 0]"]
    cells += ["assert len(llm.generate(['a', 'b'])) == 2", "llm"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=500).execute(env=os.environ | {"IPYTHONDIR": str(tmp_path)})
    assert "replica 1: float32 on cpu" in str(notebook.cells[1].outputs)
    assert "2 replicas of cpu" in notebook.cells[-1].outputs[0].data["text/html"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [{"revision": 5}, {"kv_cache_memory_bytes": 2**60}])
def test_a_failed_start_raises_what_one_engine_raises(tiny_folder, fault):
    errors, before = [], replica_processes()
    for size in (1, 2):
        with pytest.raises(JaxLLMError) as caught:
            small_engine(tiny_folder, data_parallel_size=size, **fault)
        errors.append((type(caught.value), re.sub(r"[\d.]+ [GM]iB", "", str(caught.value))))
    assert errors[0] == errors[1]
    assert replica_processes() == before


@pytest.mark.slow
def test_an_engine_whose_replicas_cannot_come_back_stops(own_folder, monkeypatch):
    monkeypatch.setattr("jaxllm.replicas.restarts._MAX_FAILURES", 1)
    before = replica_processes()
    with small_engine(own_folder, **PAIR) as llm:
        edit_json(own_folder / "config.json", rms_norm_eps=0.5)
        kill(llm, 0), kill(llm, 1)
        with pytest.raises(EngineStalledError, match="config or tokenizer has changed"):
            generate(llm, random_prompts(5))
        eventually(lambda: handle_of(llm).snapshot().health == "stalled")
    assert replica_processes() == before


@pytest.mark.slow
def test_only_batch_invariance_refuses_replicas_on_different_cards(tiny_folder, monkeypatch):
    monkeypatch.setattr(Devices, "__str__", lambda self: f"card {self.local[0].id}")
    threads = PAIR | {"distributed_executor_backend": "uni"}
    small_engine(tiny_folder, **threads).close()
    with pytest.raises(EngineError, match=r"batch_invariant .* replica 1 has card 1 .* card 0$"):
        small_engine(tiny_folder, batch_invariant=True, **threads)


@pytest.mark.slow
def test_under_batch_invariance_no_replica_comes_back_with_another_jax(
    tiny_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("jaxllm.replicas.restarts._MAX_FAILURES", 1)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with small_engine(tiny_folder, batch_invariant=True, **PAIR) as llm:
        (tmp_path / "sitecustomize.py").write_text("import jax; jax.__version__ += '.post1'")
        kill(llm, 0), kill(llm, 1)
        with pytest.raises(EngineStalledError, match=r"same version of JAX .* has \S+post1 and"):
            generate(llm, random_prompts(5))


@pytest.mark.slow
def test_dropping_an_engine_ends_its_replicas_and_answers_every_caller(tiny_folder, caplog):
    before, inbox = replica_processes(), queue.SimpleQueue()
    llm = small_engine(tiny_folder, **PAIR)
    handle = handle_of(llm)
    for index in (0, 1):
        on_replica(llm, index, limit_steps, 0)
    handle.submit(handle.inputs.requests(random_prompts(5, 5), None, True), inbox.put).result()
    [child, _] = replica_processes() - before
    child.suspend()
    calls = [handle.reset_prefix_cache(), handle.sleep(1, "wait"), handle.wake_up(None)]
    del llm
    assert replica_processes() == before
    errors = [inbox.get_nowait(), *(x.exception(0) for x in (*calls, handle.wake_up(None)))]
    assert set(map(type, errors)) == {EngineClosedError}
    del handle, calls
    gc.collect()
    assert not [record for record in caplog.records if record.levelname != "INFO"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"data_parallel_size": 0}, "data_parallel_size must be an integer from 1"),
        ({"distributed_executor_backend": "external_launcher"}, "must be .*mp.*ray"),
        ({"nnodes": 2, "tensor_parallel_size": 2}, "nnodes .* cannot be combined with replicas"),
        ({"mesh": "a mesh", "distributed_executor_backend": "ray"}, "give either mesh or"),
        ({"hf_overrides": lambda config: config}, "hf_overrides cannot be sent to a replica"),
    ],
)
def test_bad_keywords_are_refused_before_anything_starts(keywords, message):
    keywords |= {"mesh": jax.make_mesh((2,), ("x",))} if "mesh" in keywords else {}
    with pytest.raises(InvalidArgumentError, match=message):
        LLM("nowhere", **{"data_parallel_size": 2} | keywords)


def test_a_missing_ray_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "jaxllm.replicas.backends.ray_actors", raising=False)
    with pytest.raises(JaxLLMError, match=r"ray is missing.*pip install"):
        LLM("nowhere", distributed_executor_backend="ray")


def test_one_replica_is_the_plain_engine(tiny_folder):
    with small_engine(tiny_folder, data_parallel_size=1, distributed_executor_backend="mp") as llm:
        assert type(handle_of(llm)).__name__ == "LocalEngine"


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, ["0,1", "2,3"]), ("7, 5,GPU-a,GPU-b,-1,2", ["7,5", "GPU-a,GPU-b"])],
)
def test_each_process_sees_only_its_own_gpus(monkeypatch, tmp_path, request, visible, expected):
    # The doctor, in an earlier test, may have kept JAX to the CPU.
    request.addfinalizer(partial(jax.config.update, "jax_platforms", jax.config.jax_platforms))
    jax.devices()
    jax.config.update("jax_platforms", None)
    (tmp_path / "jax_plugins/xla_cuda13").mkdir(parents=True)
    (tmp_path / "jax_plugins/xla_cuda13/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(processes, "count_gpus", lambda: 4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    backend = processes.Processes(EngineOptions(data_parallel_size=2, tensor_parallel_size=2))
    with mock.patch("subprocess.Popen", side_effect=OSError("not now")) as spawn:
        for index in (0, 1):
            backend.start(index, Launch("m", EngineOptions(), False, False)).ended.result()
    backend.close()
    assert [x.kwargs["env"]["CUDA_VISIBLE_DEVICES"] for x in spawn.call_args_list] == expected
    with pytest.raises(InvalidArgumentError, match="needs 5 devices of this machine, which has 4"):
        LLM("nowhere", data_parallel_size=5)
