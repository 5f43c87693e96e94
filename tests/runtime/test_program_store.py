"""Programs on disk: equal keys mean equal programs, and a bad entry is only a miss."""

import os
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest

from jaxllm.engine.planning.cache import StateCosts
from jaxllm.engine.sampling import logprobs
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.step.programs import Programs
from jaxllm.errors import JaxLLMError
from jaxllm.models.splitting import split_model
from jaxllm.runtime import program_store, surroundings
from jaxllm.runtime.devices import Devices, Input, Program
from jaxllm.runtime.fingerprint import Fingerprints
from jaxllm.runtime.program_store import ProgramStore, _private_folder
from jaxllm.weights.layout import WeightLayout
from tests.kernels.common import HOPPER, PORTABLE, TWIN, abstract_model
from tests.support.exhaustive import in_ci
from tests.support.real_widths import CUT_DOWN, QUANTIZED, cut_down_config

FAMILIES = [*CUT_DOWN, *(f"{family}-quantized" for family in QUANTIZED)]
LOGITS, OWN = (Input(jax.ShapeDtypeStruct((1, size), np.float32)) for size in (8, 3))


def top(width):
    return Program(partial(logprobs.top, width), {"logits": LOGITS, "own": OWN})


def table_of(model, backend=TWIN, taps=(), max_logprobs=20, **changes):
    pools = dict.fromkeys(StateCosts(model, backend).page_bytes, 50)
    capacity = replace(Capacity(512, 2, 32, backend.page_size, pools), **changes)
    layout = WeightLayout(model, backend)
    return Programs(model, layout, capacity, backend, taps, max_logprobs).table


def near_values(value):
    """Each differs from it in one place."""
    if isinstance(value, dict):
        yield from (value | {key: x} for key in value for x in near_values(value[key]))
    elif isinstance(value, list):
        yield value[::-1]
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, int | float):
        yield value * 2


def assert_equal_keys_mean_equal_text(programs):
    """Returns the number of different keys."""
    by_key, devices = defaultdict(list), Devices(jax.devices()[:1])
    for program in programs:
        by_key[Fingerprints().of(program)].append(program)
    for equal in by_key.values():
        if equal[1:]:
            assert len({devices.lower(program, "step").as_text() for program in equal}) == 1
    return len(by_key)


@pytest.mark.slow
@pytest.mark.parametrize("family", in_ci(FAMILIES[::4], FAMILIES[1::2] + FAMILIES[2::4]))
def test_a_change_to_the_config_changes_the_key_or_leaves_the_program(family, tmp_path):
    config, programs = cut_down_config(family), []
    for own in (config, config, *near_values(config)):
        try:
            programs.append(table_of(abstract_model(own, tmp_path))["decode", 2])
        except JaxLLMError:
            continue
    assert 5 < assert_equal_keys_mean_equal_text(programs) < len(programs)


@pytest.mark.slow
def test_a_change_to_the_engine_changes_the_key_or_leaves_the_program(tmp_path):
    config = cut_down_config("qwen3_5_moe")
    model = abstract_model(config, tmp_path)
    changes = [
        {},
        {"max_model_len": 1024},
        {"max_num_seqs": 3},
        {"max_num_batched_tokens": 24},
        {"page_dtype": "float8_e4m3fn"},
        {"is_recurrent": True, "num_snapshots": 2},
        {"num_pages": dict.fromkeys(StateCosts(model, TWIN).page_bytes, 51)},
        {"max_logprobs": 19},
        {"taps": ("experts",)},
    ]
    tables = [table_of(model, **x) for x in changes]
    tables.append(table_of(abstract_model(config, tmp_path, "float32")))
    programs = [program for table in tables for program in table.values()]
    assert len(tables[0]) < assert_equal_keys_mean_equal_text(programs) < len(programs)

    backends = [TWIN, HOPPER, PORTABLE, replace(HOPPER, num_sms=114)]
    backends.append(replace(PORTABLE, twins=("recurrence",)))
    tables = [table_of(model, x) for x in backends] + [table_of(split_model(model, 2).model)]
    assert len({Fingerprints().of(table["mixed", 16]) for table in tables}) == len(tables)


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Turns the store on, in a folder of the test's own."""
    before = dict(jax.config.values)
    changed = set()

    def update(name, value):
        changed.add(name)
        jax.config.update(name, value)

    monkeypatch.setattr(program_store, "_private_folder", _private_folder)
    jax.jit(lambda: 1)()  # JAX settles on its own folder for good, at the first compilation
    update("jax_compilation_cache_dir", str(tmp_path))
    yield update
    for name in changed:
        jax.config.update(name, before[name])


def key_of(program=None, devices=slice(1), options=None):
    return ProgramStore(Devices(jax.devices()[devices])).key(program or top(2), "top", options)


def save(width):
    devices = Devices(jax.devices()[:1])
    store, key = ProgramStore(devices), key_of(top(width))
    store.compile(key, devices.lower(top(width), "top"), None)
    store.trim()
    return store, key, _private_folder() / key


def test_what_surrounds_a_program_is_in_its_key(configure, monkeypatch):
    keys = [key_of(), key_of(devices=slice(2)), key_of(devices=slice(1, 2))]
    keys.append(key_of(options={"xla_gpu_autotune_level": 0}))
    with jax.default_matmul_precision("highest"), jax.log_compiles(True):
        assert key_of() == keys[0]  # a trace is shielded from the first
    for change in [
        partial(configure, "jax_optimization_level", "O1"),
        partial(monkeypatch.setenv, "XLA_FLAGS", "--xla_cpu_enable_fast_math=true"),
        partial(monkeypatch.setattr, jax, "__version__", "9"),
        partial(monkeypatch.setattr, surroundings, "_source_digest", lambda: "edited"),
        partial(monkeypatch.setattr, surroundings, "_distributions", lambda: ["a new plugin"]),
    ]:
        change()
        keys.append(key_of())
    assert None not in keys
    assert len(set(keys)) == len(keys)


def test_what_cannot_be_described_has_no_key(configure):
    itself = []
    itself.append(itself)
    for width in (object(), itself, jax.numpy.ones(1), lambda: 2):
        assert key_of(top(width)) is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("jax_enable_compilation_cache", False),
        ("jax_compilation_cache_dir", ""),
        ("jax_compilation_cache_dir", "gs://bucket"),
        ("jax_compilation_cache_max_size", 0),
    ],
)
def test_it_is_off_where_jax_has_no_local_cache(configure, tmp_path, name, value):
    configure(name, value)
    assert key_of() is None
    assert not list(tmp_path.iterdir())


def test_nothing_is_stored_once_the_source_has_changed_under_the_process(configure):
    store, key, path = save(2)
    path.unlink()
    with mock.patch.object(surroundings, "_source_stamps", return_value=[]):
        store.compile(key, Devices(jax.devices()[:1]).lower(top(2), "top"), None)
        assert key_of() is None
    assert not path.exists()


def test_a_bad_entry_is_a_miss_and_is_replaced(configure, caplog):
    (store, key, path), (*_, other) = save(2), save(3)
    content = path.read_bytes()
    flipped = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
    for bad in (b"", content[:-1], flipped, other.read_bytes()):
        path.write_bytes(bad)
        assert store.load(key) is None
    save(2)
    _, token_ids = store.load(key)(np.float32([[0, 5, 0, 0, 7, 0, 0, 0]]), np.zeros((1, 3), "f4"))
    assert token_ids.tolist() == [[4, 1]]
    assert caplog.text.count("replacing the compile cache's entry") == 4


def test_nothing_that_others_could_write_is_loaded(configure, caplog):
    store, key, path = save(2)
    assert (path.parent.stat().st_mode | path.stat().st_mode) & 0o077 == 0
    path.chmod(0o666)
    assert store.load(key) is None
    path.parent.chmod(0o777)
    assert key_of() is None
    assert "may write to it" in caplog.text


def test_a_full_disk_costs_only_the_entry(configure, caplog):
    with mock.patch.object(os, "replace", side_effect=OSError("no space left")):
        *_, path = save(2)
    assert not list(path.parent.iterdir())
    assert "no space left" in caplog.text


def test_the_least_recently_used_entries_go_first(configure):
    (store, key, used), (*_, unused) = save(2), save(3)
    for age, path in enumerate([used, unused]):
        os.utime(path, (age, age))
    assert store.load(key)
    configure("jax_compilation_cache_max_size", int(2.5 * used.stat().st_size))
    *_, newest = save(4)
    assert set(used.parent.iterdir()) == {used, newest}


@pytest.mark.slow
@pytest.mark.parametrize("num_devices", in_ci([1], [2]))  # test_hosts.py has several
def test_a_second_process_traces_nothing_and_answers_alike(tiny_folder, tmp_path, num_devices):
    script = """
import sys, jax, jaxllm
from jaxllm.runtime.devices import Devices
jax.config.update("jax_num_cpu_devices", 2)
lower, names = Devices.lower, []
Devices.lower = lambda *arguments: (names.append(arguments[2]), lower(*arguments))[1]
sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "tensor_parallel_size": int(sys.argv[2])}
with jaxllm.LLM(sys.argv[1], dtype="float32", **sizes) as llm:
    params = jaxllm.SamplingParams(seed=1, top_p=0.9, logprobs=2, prompt_logprobs=1, n=2)
    print(llm.generate("abc", params))
    llm.sleep(2)
    llm.wake_up()
    print(llm.generate("abc", params))
print(*names, sep=",")
"""
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [sys.executable, "-c", script, str(tiny_folder), str(num_devices)]
    (*cold, traced), (*warm, traced_again) = (
        subprocess.check_output(command, env=environment | {"PYTHONHASHSEED": seed}, text=True)
        .removesuffix("\n")
        .split("\n")
        for seed in "12"
    )
    assert cold == warm
    assert {"decode_2", "write_rows"} <= set(traced.split(","))
    assert not traced_again
    assert not [x for x in tmp_path.glob("*-cache") if "decode" in x.name or "write" in x.name]
