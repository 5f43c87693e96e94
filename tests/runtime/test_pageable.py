"""Sleep and `offload` on a host that cannot pin, with CPU arrays standing in for a GPU's."""

import ctypes
import platform
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm.runtime.memory import cuda_driver, pageable, pinned
from tests.support.engine import handle_of, interrupted
from tests.support.helpers import generate, greedy, random_prompts, small_engine, tokens_of


@pytest.fixture(params=["refusal", "WSL"])
def stingy_host(request, monkeypatch, caplog):
    def call(function, *arguments):
        if function == "cuMemHostRegister_v2":
            assert request.param == "refusal"
            raise jaxllm.EngineError(f"{function} failed with CUDA_ERROR_OUT_OF_MEMORY (2)")
        if function != "cuStreamSynchronize":
            ctypes.memmove(*(argument.value for argument in arguments))

    monkeypatch.setattr(cuda_driver, "call", call)
    monkeypatch.setattr(cuda_driver, "context_of", nullcontext)
    monkeypatch.setattr(pinned, "is_plain", lambda x: x.sharding.memory_kind == "device")
    monkeypatch.setattr(pinned, "_MIN_BYTES", 2**13)
    monkeypatch.setattr(pageable, "_is_needed", False)
    if request.param == "WSL":
        monkeypatch.setattr(platform, "release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    yield
    warnings = [x.message for x in caplog.get_records("call") if "cannot be pinned" in x.message]
    assert len(warnings) == 1


def test_a_tree_comes_back_as_it_was(stingy_host):
    values = np.random.default_rng(0).random((64, 256), np.float32)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("x",))
    split, shared = (
        jax.device_put(values, jax.NamedSharding(mesh, jax.P(None, "x"))),
        jnp.ones(9999),
    )
    tree = [split, jnp.asarray(values, jnp.bfloat16), shared, shared, jnp.arange(3)]
    parked = jaxllm.offload(tree)
    assert isinstance(parked[0], pageable.PageableArray)
    np.testing.assert_array_equal(parked[0], values)
    back = jaxllm.restore(parked)
    assert back[2] is back[3]
    for old, new in zip(tree, back, strict=True):
        assert (new.sharding, new.committed, new.dtype) == (old.sharding, old.committed, old.dtype)
        np.testing.assert_array_equal(new, old)


@pytest.mark.slow
def test_an_engine_sleeps_with_its_requests_and_saves(stingy_host, tiny_folder, tmp_path):
    prompts, params = random_prompts(40, 3), greedy(20)
    with small_engine(tiny_folder, max_num_seqs=2) as llm:
        expected = tokens_of(generate(llm, prompts, params))
        sleep = partial(handle_of(llm).sleep, 1, "keep")
        with interrupted(llm, prompts, params, 8, sleep) as (kept, _):
            llm.save_checkpoint(tmp_path / "saved")
            llm.wake_up()
            assert tokens_of(kept.result()) == expected
        llm.sleep(2)
        llm.update_weights(tmp_path / "saved")
        llm.wake_up()
        assert tokens_of(generate(llm, prompts, params)) == expected
