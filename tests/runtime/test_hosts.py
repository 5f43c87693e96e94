"""One engine in two real processes, which meet on loopback."""

import json
import pickle
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import openai
import pytest

from jaxllm import EngineError, EngineStalledError, InvalidArgumentError
from jaxllm.runtime.hosts import joining
from jaxllm.runtime.hosts.channel import Channel
from jaxllm.runtime.hosts.team import Team
from tests.support.adapted import LORA, Adapted
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import make_reference
from tests.support.folders import open_checkpoint
from tests.support.helpers import (
    assert_matches,
    generate,
    greedy,
    reference_logprobs,
    small_engine,
    tokens_of,
)
from tests.support.media import assert_media_matches, media_prompt, plain_tokens
from tests.support.pictures import picture_file
from tests.support.seeing import QWEN3_5
from tests.support.servers import server_process
from tests.support.towers import save_media_model

pytestmark = pytest.mark.slow

LIMITS = {"max_model_len": 512, "max_num_seqs": 1, "max_num_batched_tokens": 16}
PROMPT = {"prompt_token_ids": list(range(5, 45))}
# Every process runs it, from a folder of its own. Only process 0 gets beyond the constructor.
SCRIPT = """
import json, os, sys
from safetensors.numpy import load_file
import jaxllm
from jaxllm.runtime.memory import moves
from tests.support import engine

def copy_to_host(arrays, earlier=None, meanwhile=lambda: None, copy=moves.copy_to_host):
    # It fails once, for a file that says when.
    def fail_if(moment):
        if os.path.exists(moment):
            os.remove(moment)
            raise OSError(moment)

    fail_if("parking" if earlier is None else "copying")
    copies = copy(arrays, earlier, meanwhile)
    if meanwhile.__name__ != "<lambda>":
        fail_if("waiting")
    return copies

moves.copy_to_host = copy_to_host
llm = jaxllm.LLM("model", **json.loads(sys.argv[1]))
handle = engine.handle_of(llm)
prompt = {"prompt_token_ids": list(range(5, 45))}
params = jaxllm.SamplingParams(temperature=0, max_tokens=12, presence_penalty=0.5)

def say(label, action=lambda: llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].token_ids):
    try:
        print(json.dumps([label, action()], default=str), flush=True)
    except jaxllm.JaxLLMError as error:
        print(json.dumps([label, f"{type(error).__name__}: {error}"]), flush=True)

def through_a_sleep(mode="keep", label=""):
    changes = []

    def sleep_and_wake(count):
        if count == 5:
            changes.extend([handle.sleep(1, mode), handle.wake_up(None)])

    with engine.after_each_step(llm, sleep_and_wake):
        tokens = llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].token_ids
    say(f"slept{label}", lambda: changes[0].result().is_sleeping)
    return tokens

say("first")
step = engine.lowered_decode_step(llm).as_text(debug_info=True)
say("the step names its callers", lambda: "compiler.py" in step)
say("kept", through_a_sleep)
for flag in ("../0/copying", "../1/copying", "../1/parking", "../0/waiting", "../1/waiting"):
    open(flag, "w").close()
    say(flag, lambda: through_a_sleep("abort" if "copying" in flag else "keep", flag))
os.rename("../1/model", "../1/moved")
say("level 2 without one host's files", lambda: llm.sleep(2))
say("still awake")
engine.set_default_sleep_level(llm, 2)
handle.sleep_without_loss().result()
say("unasked", lambda: engine.sleep_level_of(llm))
llm.wake_up()
os.rename("../1/moved", "../1/model")
llm.sleep(2)
os.rename("../1/model", "../1/moved")
say("wake without one host's files", lambda: bool(llm.wake_up().missing_weights))
say("incomplete")
os.rename("../1/moved", "../1/model")
llm.wake_up()
say("complete")
llm.update_weights(load_file("../trained/model.safetensors"))
say("trained")
say("nothing there", lambda: llm.update_weights("absent"))
llm.sleep(1)
llm.save_checkpoint("../saved")
llm.sleep(2)
llm.wake_up()
say("reloaded")

def through_a_pause(label, *changes):
    def start(count):
        if count == 5:
            handle.pause("keep", False), handle.sleep(1, "keep")
            [change() for change in changes], handle.wake_up(None), handle.resume()

    with engine.after_each_step(llm, start):
        say(label)

through_a_pause("cleared", handle.clear_cache)
through_a_pause("state kept", lambda: handle.update_weights("../saved", None))
"""
WITH_A_PICTURE = """
import json, pickle, sys
from pathlib import Path
import jaxllm
from tests.support import engine

llm = jaxllm.LLM("model", **json.loads(sys.argv[1]))
handle, call = engine.handle_of(llm), pickle.loads(Path("call").read_bytes())
changes = lambda: handle.sleep(1, "keep"), lambda: handle.wake_up(None)
with engine.interrupted(llm, *call, 1, *changes) as (outputs, *_):
    Path("outputs").write_bytes(pickle.dumps(outputs.result()))
"""
# A trainer in two processes, each with an engine of its own. They list the tensors differently.
TRAINER = """
import json, sys
from safetensors.numpy import load_file
import jax, jaxllm
from tests.support.engine import held_tensors

options = json.loads(sys.argv[1])
rank, address = options["node_rank"], f"127.0.0.1:{options['master_port']}"
jax.config.update("jax_enable_preemption_service", False)
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = jax.make_mesh((2, 2), ("data", "tensor"))
tensors = {k: x for k, x in load_file("../trained/model.safetensors").items() if "mlp" in k}
specs = dict(zip(sorted(tensors), [jax.P(("data", "tensor")), jax.P("data")] * 3))
arrays = {
    name: jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, specs[name]), x.__getitem__)
    for name, x in sorted(tensors.items(), reverse=bool(rank))
}
llm = jaxllm.LLM("../trained", mesh=mesh, load_format="dummy", skip_tokenizer_init=True)
llm.update_weights(arrays)
held = held_tensors(llm)
assert all((held[name] == x).all() for name, x in tensors.items())
try:
    rank and llm.save_checkpoint("saved")
except jaxllm.InvalidArgumentError as error:
    print(error)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")


def run_script(root, *options, script=SCRIPT):
    """One process for each of `options`. Returns their statuses and outputs."""
    shared = LIMITS | {"tensor_parallel_size": 4, "nnodes": 2, "master_port": free_port()}
    shared |= {"skip_tokenizer_init": True, "use_tqdm_on_load": False}

    def run(rank):
        command = [
            sys.executable,
            "-c",
            script,
            json.dumps(shared | {"node_rank": rank} | options[rank]),
        ]
        return subprocess.run(
            command, cwd=root / str(rank), capture_output=True, text=True, timeout=250
        )

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(run, range(2)))


def expected_tokens(folder, params):
    with small_engine(folder, **LIMITS) as llm:
        return tokens_of(generate(llm, PROMPT, params))[0]


@pytest.mark.skipif(not IS_EXHAUSTIVE, reason="two more processes")
def test_a_picture_on_two_hosts_is_kept_through_a_sleep(tmp_path):
    model = save_media_model(QWEN3_5, tmp_path / "0/model")
    shutil.copytree(model.folder, tmp_path / "1/model")
    prompts = [media_prompt(model, "See {} Why?", picture_file(56, 40))]
    (tmp_path / "0/call").write_bytes(pickle.dumps((prompts, plain_tokens())))
    own = {"skip_tokenizer_init": False, "tensor_parallel_size": 2, "dtype": "float32"}
    leader, follower = run_script(tmp_path, own, own, script=WITH_A_PICTURE)
    assert (leader.returncode, follower.returncode) == (0, 0), leader.stderr + follower.stderr
    assert_media_matches(model, prompts, pickle.loads((tmp_path / "0/outputs").read_bytes()))


def test_one_script_on_two_hosts_sleeps_updates_and_saves(tmp_path):
    for name, seed in {"0/model": 0, "trained": 1}.items():
        make_reference("llama", seed=seed, num_attention_heads=8).save_pretrained(tmp_path / name)
    shutil.copytree(tmp_path / "0/model", tmp_path / "1/model")
    leader, follower = run_script(tmp_path, {}, {})
    assert (leader.returncode, follower.returncode) == (0, 0), leader.stderr + follower.stderr
    assert "[" not in follower.stdout.replace("[Gloo]", "")
    said = dict(json.loads(x) for x in leader.stdout.splitlines() if x.startswith('["'))

    params = greedy(presence_penalty=0.5)
    first, trained = (expected_tokens(tmp_path / name, params) for name in ("0/model", "trained"))
    assert first != trained
    assert said["the step names its callers"] is False
    assert [said[x] for x in ("first", "kept", "still awake", "complete")] == [first] * 4
    for flag in ("../0/copying", "../1/copying", "../1/parking", "../0/waiting", "../1/waiting"):
        assert said[flag] == first
        assert not (tmp_path / "0" / flag).exists()
        assert (said[f"slept{flag}"] is True) == ("waiting" in flag)
    assert said["unasked"] == 1
    assert said["level 2 without one host's files"].startswith("WeightsMissingError: on process 1")
    assert said["wake without one host's files"] is True
    assert said["incomplete"].startswith("WeightsMissingError")
    assert said["nothing there"].startswith("CheckpointError")
    assert said["trained"] == said["reloaded"] == said["cleared"] == said["state kept"] == trained
    assert expected_tokens(tmp_path / "saved", params) == trained


def test_every_kind_of_logprobs_works_across_hosts_and_from_stored_programs(tmp_path):
    script = """
import json, pickle, sys, jaxllm
llm = jaxllm.LLM("../model", max_logprobs=-1, **json.loads(sys.argv[1]))
kinds = [{"logprobs": 0}, {"logprobs": -1, "prompt_logprobs": -1}, {"logprob_token_ids": [7, 9]}]
params = [jaxllm.SamplingParams(temperature=0, max_tokens=3, **kind) for kind in kinds]
with open("../outputs", "wb") as file:
    pickle.dump(llm.generate([{"prompt_token_ids": list(range(5, 45))}] * 3, params), file)
"""
    reference, runs = make_reference("llama", num_attention_heads=8), []
    reference.save_pretrained(tmp_path / "model")
    for rank in "01":
        (tmp_path / rank).mkdir()
    for _ in range(2):
        for process in run_script(tmp_path, {}, {}, script=script):
            assert process.returncode == 0, process.stderr
            assert "compile cache" not in process.stderr
        runs.append(pickle.loads((tmp_path / "outputs").read_bytes()))
    assert runs[0] == runs[1]
    assert_matches(runs[0][:2], lambda token_ids: reference_logprobs(reference, token_ids))
    own, whole, listed = (output.outputs[0].logprobs[-1] for output in runs[0])
    assert (len(own), len(whole)) == (1, reference.config.vocab_size)
    expected = {id_: whole[id_].logprob for id_ in (*own, 7, 9)}
    assert {id_: x.logprob for id_, x in listed.items()} == pytest.approx(expected, abs=1e-4)


def test_adapters_work_across_hosts_of_which_only_the_first_has_their_files(tmp_path):
    script = """
import json, pickle, sys, jax.numpy as jnp, jaxllm
from safetensors.numpy import load_file
llm = jaxllm.LLM("../base", **json.loads(sys.argv[1]))
tensors = {k: jnp.asarray(x) for k, x in load_file("plain/adapter_model.safetensors").items()}
llm.add_lora(plain := jaxllm.LoRARequest("plain", 1), (tensors, {"r": 4, "lora_alpha": 6}))
requests = [plain, jaxllm.LoRARequest("ends", 2, "ends"), jaxllm.LoRARequest("dora", 3, "dora")]
params = jaxllm.SamplingParams(temperature=0, max_tokens=3, logprobs=0, prompt_logprobs=0)
run = lambda x: llm.generate([{"prompt_token_ids": [5, 6, 7]}] * len(x), params, lora_request=x)
outputs = run([None, *requests])
llm.sleep(1), llm.wake_up()
with open("../outputs", "wb") as file:
    pickle.dump(outputs + run(requests[::-1]), file)
"""
    adapted = Adapted(tmp_path / "0", make_reference("llama", num_attention_heads=8))
    adapted.folder.rename(tmp_path / "base")
    (tmp_path / "1").mkdir()
    for process in run_script(tmp_path, LORA, LORA, script=script):
        assert process.returncode == 0, process.stderr
    adapted.assert_right(pickle.loads((tmp_path / "outputs").read_bytes()))


def test_a_trainers_mesh_may_span_processes_that_each_have_an_engine(tmp_path):
    make_reference("llama").save_pretrained(tmp_path / "trained")
    for rank in "01":
        (tmp_path / rank).mkdir()
    first, second = run_script(tmp_path, {}, {}, script=TRAINER)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "only JAX's process 0 can save" in second.stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_model_len": 256}, "max_model_len is 512 on process 0, but 256 on process 1"),
        ({}, "the processes have different weights"),
    ],
)
def test_hosts_that_were_started_differently_both_say_how(options, cause, tmp_path):
    for rank in range(2):
        model = make_reference("llama", seed=rank, num_attention_heads=8)
        model.save_pretrained(tmp_path / f"{rank}/model")
    for process in run_script(tmp_path, {}, options):
        assert process.returncode == 1, process.stderr
        assert cause in process.stderr


@contextmanager
def two_servers(folder, tmp_path):
    flags = [folder, "--served-model-name", "tiny", "--enable-sleep-mode", "--step-timeout", "20"]
    flags += [x for name, value in LIMITS.items() for x in (f"--{name}", value)]
    flags += ["--tensor-parallel-size", "2", "--nnodes", "2", "--master-port", free_port()]
    command = [sys.executable, "-m", "jaxllm", "serve", *map(str, flags), "--node-rank", "1"]
    with (
        (tmp_path / "follower").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as follower,
    ):
        try:
            with server_process(tmp_path / "leader", *flags, "--node-rank", "0") as server:
                yield server, follower
        finally:
            follower.kill()


def complete(server, **fields):
    prompt, fields = PROMPT["prompt_token_ids"], {"max_tokens": 12, "temperature": 0} | fields
    return server.client.completions.create(model="tiny", prompt=prompt, **fields)


def test_two_hosts_serve_sleep_and_wake_and_a_death_fails_the_requests(tiny_folder, tmp_path):
    with small_engine(tiny_folder, **LIMITS) as llm:
        expected = generate(llm, PROMPT, greedy())[0].outputs[0].text
    with two_servers(tiny_folder, tmp_path) as (server, follower):
        assert complete(server).choices[0].text == expected
        for level in (1, 2):
            assert server.http.post(f"/sleep?level={level}").is_success
            assert server.http.post("/wake_up").is_success
            assert complete(server).choices[0].text == expected

        stream = complete(
            server,
            stream=True,
            max_tokens=400,
            n=50,
            temperature=1,
            extra_body={"ignore_eos": True},
        )
        next(stream)
        follower.kill()
        with pytest.raises(openai.APIError, match="process 1 is lost"):
            list(stream)
        assert server.http.get("/health").status_code == 503
        with pytest.raises(openai.InternalServerError, match="process 1 is lost"):
            complete(server)
        assert server.process.wait(60) == 1
    assert "Traceback" not in server.log.read_text()


def test_a_follower_ends_when_its_leader_dies(tiny_folder, tmp_path):
    with two_servers(tiny_folder, tmp_path) as (server, follower):
        server.process.send_signal(signal.SIGKILL)
        assert follower.wait(60) != 0
    # JAX's own client may notice first.
    assert re.search("process 0 is lost|another task died", (tmp_path / "follower").read_text())


@contextmanager
def connected():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        ends = Channel(near), Channel(listener.accept()[0])
    try:
        yield ends
    finally:
        for end in ends:
            end.close()


def test_a_channel_carries_arrays_of_any_layout():
    arrays = [
        np.arange(24).reshape(2, 3, 4).T,
        np.int32(7),
        np.zeros((0, 3)),
        np.ones(3, "bfloat16"),
    ]
    with connected() as (near, far):
        near.send({"arrays": arrays, "text": "é"})
        message = far.receive(5)
    assert message["text"] == "é"
    for sent, received in zip(arrays, message["arrays"], strict=True):
        np.testing.assert_array_equal(received, sent, strict=True)


def test_a_host_that_falls_silent_ends_every_wait():
    with connected() as (near, _):
        team = Team(0, 2, {1: near}, silence_s=0.2)
        answer = team.ask("compile")
        with pytest.raises(EngineStalledError, match="process 1 is lost: it has been silent"):
            team.gather("anything", 1)
        with pytest.raises(EngineStalledError):
            answer()


def test_probes_and_misnumbered_processes_do_not_spoil_the_meeting(monkeypatch):
    monkeypatch.setattr(joining.jax.distributed, "initialize", lambda *_, **__: None)
    monkeypatch.setattr(joining.jax.config, "update", lambda *_: None)
    address = "127.0.0.1", free_port()
    with ThreadPoolExecutor(1) as thread:
        leader = thread.submit(joining.join, *address, 0, 2, 60)
        with pytest.raises(InvalidArgumentError, match="nnodes is 2 on process 0, but 3 here"):
            joining.join(*address, 1, 3, 60)
        with socket.create_connection(address) as probe:
            probe.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        teams = [joining.join(*address, 1, 2, 60), leader.result()]
    assert [(team.rank, team.failure) for team in teams] == [(1, None), (0, None)]
    teams[1].expect_end()
    for team in teams:
        team.close()


@pytest.mark.parametrize(("rank", "cause"), [(0, r"\[1\] did not come"), (1, "no answer")])
def test_waiting_for_the_others_has_a_deadline(rank, cause, tiny_folder, monkeypatch):
    monkeypatch.setattr(joining, "JOIN_TIMEOUT_S", 0.3)
    with pytest.raises(EngineError, match=cause):
        small_engine(
            tiny_folder, tensor_parallel_size=2, nnodes=2, node_rank=rank, master_port=free_port()
        )


def test_two_hosts_save_a_draft_and_both_do_without_it_once_one_has_lost_it(tmp_path):
    script = """
import json, shutil, sys, jaxllm
from tests.support.engine import has_draft
config = {"model": "draft", "num_speculative_tokens": 2}
llm = jaxllm.LLM("../model", speculative_config=config, **json.loads(sys.argv[1]))
assert has_draft(llm)
llm.save_checkpoint("../saved")
shutil.move("../saved", "../moved")
shutil.rmtree("../1/draft")
llm.sleep(2)
assert not llm.wake_up().missing_weights and not has_draft(llm)
llm.update_weights("../moved")
assert has_draft(llm)
"""
    for name, seed in {"model": 0, "0/draft": 1, "1/draft": 1}.items():
        make_reference("llama", seed=seed, num_attention_heads=8).save_pretrained(tmp_path / name)
    for process in run_script(tmp_path, {}, {}, script=script):
        assert process.returncode == 0, process.stderr
        assert process.stderr.count("speculative decoding is") == 2
    assert open_tensors(tmp_path / "moved/draft_model") == open_tensors(tmp_path / "0/draft")


def open_tensors(folder):
    tensors = open_checkpoint(folder).open_tensors(seed=0).tensors
    return {name: x.read(slice(None)).tobytes() for name, x in tensors.items()}
