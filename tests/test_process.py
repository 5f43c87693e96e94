"""The engine in other people's processes: their JAX settings, their threads, their exits."""

import os
import subprocess
import sys

import pytest

from tests.helpers import generate, greedy, small_engine, tokens_of

PREAMBLE = """
import os, signal, sys, threading
import jax, jaxllm
def start():
    return jaxllm.LLM(
        sys.argv[1], dtype="float32", max_model_len=512, max_num_seqs=4, max_num_batched_tokens=32
    )
def answer(llm):
    params = jaxllm.SamplingParams(seed=1, top_k=20, min_tokens=2, max_tokens=12, logprobs=5)
    print(llm.generate("abc", params)[0].outputs[0].token_ids)
"""
SCRIPTS = {
    "a trainer's settings": """
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_transfer_guard", "disallow")
jax.config.update("jax_threefry_partitionable", False)
jax.config.update("jax_debug_infs", True)
jax.config.update("jax_disable_jit", True)
with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices("cpu"))):
    llm = start()
    model = jax.device_put(jaxllm.load_model(sys.argv[1]), jax.P("data"))
    llm.sleep(2)
    llm.update_weights(model)
    llm.wake_up()
    answer(llm)
""",
    "a thread that outlives main": """
llm = start()
def reload_and_answer():
    llm.sleep(2)
    llm.wake_up()
    answer(llm)
threading.Thread(target=lambda: threading.main_thread().join() or reload_and_answer()).start()
""",
    "exit with requests running": """
llm = start()
answer(llm)
stream = llm.stream(["a"] * 100, jaxllm.SamplingParams(max_tokens=None, ignore_eos=True))
next(stream)
""",
    "fork": """
llm = start()
if os.fork() == 0:
    try:
        answer(llm)
    except jaxllm.EngineError as error:
        os._exit("fork" not in str(error))
assert os.wait()[1] == 0
answer(llm)
""",
}


@pytest.fixture(scope="module")
def expected(tiny_folder):
    with small_engine(tiny_folder) as llm:
        params = greedy(temperature=1, seed=1, top_k=20, min_tokens=2)
        return f"{tokens_of(generate(llm, 'abc', params))[0]}\n"


@pytest.mark.parametrize("script", SCRIPTS)
def test_it_answers_and_exits_cleanly(script, tiny_folder, expected):
    command = [sys.executable, "-c", PREAMBLE + SCRIPTS[script], tiny_folder]
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, env=on_cpu, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, expected), done.stderr
