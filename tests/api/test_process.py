"""The engine in other people's processes: their JAX settings, their threads, their exits."""

import gc
import logging
import os
import subprocess
import sys

import jax
import pytest

from jaxllm import load_model
from jaxllm.files.export.convert import convert
from jaxllm.files.storage import safetensors_files
from tests.support.helpers import generate, greedy, small_engine, tokens_of

pytestmark = pytest.mark.slow

PREAMBLE = """
import os, signal, sys, threading
import jax, jaxllm
def start(kind=jaxllm.LLM):
    return kind(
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
    "an event loop that outlives main": """
import asyncio
llm = start(jaxllm.AsyncLLM)
async def answer_and_close():
    async with llm:
        params = jaxllm.SamplingParams(seed=1, top_k=20, min_tokens=2, max_tokens=12)
        print([x async for x in llm.generate("abc", params)][-1].outputs[0].token_ids)
threading.Thread(
    target=lambda: threading.main_thread().join() or asyncio.run(answer_and_close())
).start()
""",
    "atexit": """
import atexit, tempfile
llm, model = start(), jaxllm.load_model(sys.argv[1])
@atexit.register
def last_words():
    llm.update_weights(model)
    llm.sleep(1)
    llm.update_weights(sys.argv[1])
    llm.wake_up()
    with tempfile.TemporaryDirectory() as folder:
        try:
            llm.save_checkpoint(folder + "/run")
        except jaxllm.EngineError as error:
            assert "before the main thread returns" in str(error) and not os.listdir(folder)
            answer(llm)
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
    "engines in children of fork": """
def in_child(action):
    if os.fork() == 0:
        signal.alarm(200)
        try:
            action()
            sys.stdout.flush()
        except jaxllm.EngineError as error:
            os._exit(7 if "spawn" in str(error) else 1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.wait()[1])
assert in_child(lambda: answer(start())) == 0
jax.numpy.ones(2).block_until_ready()
assert in_child(start) == in_child(lambda: jaxllm.load_model(sys.argv[1])) == 7
""",
}


@pytest.fixture(scope="module")
def expected(tiny_folder):
    with small_engine(tiny_folder) as llm:
        params = greedy(temperature=1, seed=1, top_k=20, min_tokens=2)
        return f"{tokens_of(generate(llm, 'abc', params))[0]}\n"


def run(script, *arguments, **variables):
    command = [sys.executable, "-c", script, *arguments]
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"} | variables
    done = subprocess.run(command, env=on_cpu, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("script", SCRIPTS)
def test_it_answers_and_exits_cleanly(script, tiny_folder, expected):
    done = run(PREAMBLE + SCRIPTS[script], tiny_folder)
    assert done.stdout == expected, done.stderr


def test_a_child_that_first_imports_it_is_refused_too(tiny_folder):
    script = """
import os, signal, sys, jax
jax.numpy.ones(2).block_until_ready()
if os.fork() == 0:
    signal.alarm(200)
    import jaxllm
    jaxllm.LLM(sys.argv[1])
os.wait()
"""
    assert "get_context('spawn')" in run(script, tiny_folder).stderr


def test_damaged_entries_of_the_compile_cache_are_replaced_once(tiny_folder, tmp_path):
    script = """
import pathlib, sys, warnings, zlib, jaxllm
warnings.simplefilter("error")
def load():
    jaxllm.load_model(sys.argv[1], use_tqdm_on_load=False)
    print("loaded", file=sys.stderr)
    return sorted(pathlib.Path(sys.argv[2]).glob("*-cache"))
entries = load()
for entry, content in zip(entries, [b"", entries[1].read_bytes()[:50], zlib.compress(bytes(99))]):
    entry.write_bytes(content)
assert load() == load() == entries
"""
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    logs = run(script, tiny_folder, tmp_path, **settings).stderr.split("loaded\n")
    assert [log.count("replacing the compile cache's entry") for log in logs] == [0, 3, 0, 0]


def test_a_save_leaves_logging_as_the_application_has_it(tiny_folder, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        convert(tiny_folder, tmp_path / "first", None, False)
        assert not logging.root.handlers
        added, read_rows = logging.NullHandler(), safetensors_files._read_rows
        patch.setattr(
            safetensors_files,
            "_read_rows",
            lambda *arguments: logging.root.addHandler(added) or read_rows(*arguments),
        )
        convert(tiny_folder, tmp_path / "second", None, False)
        assert logging.root.handlers == [added]


def test_no_program_outlives_an_engine(tiny_folder):
    def count_programs():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    on_device = {"lm_head.weight": load_model(tiny_folder).lm_head.weight[...]}
    before = count_programs()
    with small_engine(tiny_folder, tensor_parallel_size=2) as llm:
        llm.update_weights(on_device)
        assert count_programs() > before
    assert count_programs() <= before
    load_model(tiny_folder, load_format="dummy", dtype="float16")
    assert count_programs() <= before
