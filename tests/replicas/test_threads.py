"""Replicas in a trainer's process, on its mesh."""

import asyncio

import jax
import numpy as np
import peft
import pytest

from jaxllm import AsyncLLM, EngineStalledError, InvalidArgumentError, LoRARequest, load_model
from tests.support import engine
from tests.support.engine import handle_of, on_replica
from tests.support.formats import PUBLISHED_FORMATS, save_in_format
from tests.support.helpers import (
    assert_matches,
    collect,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    small_engine,
)
from tests.support.replicas import (
    CHECKED_PAIR,
    PAIR,
    ReplicaChecks,
    adapter,
    assert_each_applies,
    assert_each_has,
    assert_from,
    eventually,
    generate_on_each,
    reference,
    standing_still,
    states,
    under_way,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mesh():
    return jax.make_mesh((4,), ("fsdp",))


@pytest.fixture(scope="module")
def pair(tiny_folder, mesh):
    with small_engine(tiny_folder, mesh=mesh, **CHECKED_PAIR) as llm:
        yield llm


class TestChecks(ReplicaChecks):
    def test_the_mesh_is_divided_among_them(self, llm):
        assert [on_replica(llm, index, engine.device_ids) for index in (0, 1)] == [[0, 1], [2, 3]]
        assert "float32 on 2 replicas of 2 x cpu, awake" in repr(llm)

    def test_a_trainers_arrays_never_pass_through_the_host(self, llm, mesh, tmp_path, monkeypatch):
        reference(1).save_pretrained(tmp_path)
        model = load_model(tmp_path, dtype="float32", use_tqdm_on_load=False)
        model = jax.device_put(model, jax.NamedSharding(mesh, jax.P("fsdp")))
        put, from_host = jax.device_put, []

        def watched_put(values, *arguments, **keywords):
            from_host.extend([values.size] if isinstance(values, np.ndarray) else [])
            return put(values, *arguments, **keywords)

        with under_way(llm, random_prompts(20, 25), greedy(20)) as outputs, monkeypatch.context():
            monkeypatch.setattr(jax, "device_put", watched_put)
            version = llm.update_weights(model)
            assert set(from_host) == {2}  # only where each tensor goes
        assert not any(x.is_deleted() for x in jax.tree.leaves(model))
        for output in outputs.result():
            assert [span.version for span in output.outputs[0].weight_versions][1:] == [version]
        assert_each_has(llm, 1, version)

    @pytest.mark.parametrize("axes", [(), ("fsdp",)], ids=["replicated", "sharded"])
    def test_an_adapter_on_the_mesh_is_copied_under_running_requests(self, llm, mesh, axes):
        own, oracle = LoRARequest("policy", 1), adapter(3)
        tensors = {name: x.numpy() for name, x in peft.get_peft_model_state_dict(oracle).items()}
        arrays = jax.device_put(tensors, jax.NamedSharding(mesh, jax.P(*axes)))
        with under_way(llm, random_prompts(20, 25), greedy(20)) as outputs:
            llm.add_lora(own, (arrays, oracle.peft_config["default"]))
        for array in arrays.values():
            array.delete()
        assert_from(0, outputs.result())
        assert_each_applies(llm, own, oracle)
        llm.remove_lora(1)


def test_a_stalled_thread_is_left_out_and_the_last_one_stops_the_engine(tiny_folder):
    keywords = PAIR | {"distributed_executor_backend": "uni", "step_timeout": 3}
    with small_engine(tiny_folder, **keywords) as llm, engine.hanging_steps() as hang:
        generate_on_each(llm, random_prompts(20, 20))
        on_replica(llm, 0, hang)
        assert_from(0, generate(llm, random_prompts(21, 22)))
        assert [x.health for x in states(llm)] == ["down", "running"]
        assert handle_of(llm).snapshot().health == "running"
        on_replica(llm, 1, hang)
        with pytest.raises(EngineStalledError, match="every replica is lost"):
            generate(llm, random_prompts(5))
        eventually(lambda: handle_of(llm).snapshot().health == "stalled")
        with pytest.raises(EngineStalledError):
            llm.sleep()


def test_a_quantized_hybrid_with_experts_is_copied_to_a_replica_that_lacks_it(tmp_path):
    """Only one can read the update's files again, as on two hosts."""
    format_ = PUBLISHED_FORMATS["nvfp4-coder-next"]
    save_in_format(tmp_path, *format_)
    trained, _ = save_in_format(tmp_path / "trained", *format_, seed=1)
    with small_engine(tmp_path, distributed_executor_backend="uni", **PAIR) as llm:
        llm.update_weights(tmp_path / "trained")
        on_replica(llm, 1, engine.forget_files)
        llm.sleep(2)
        assert not llm.wake_up().missing_weights
        outputs = generate_on_each(llm, random_prompts(20, 20), greedy(4))
    assert_matches(outputs, lambda token_ids: reference_logprobs(trained, token_ids))


def test_async_streams_and_aborts_reach_each(tiny_folder):
    async def run(llm):
        prompts = random_prompts(20, 21)
        streams = await asyncio.gather(*(collect(llm.generate(x, greedy())) for x in prompts))
        assert_from(0, [outputs[-1] for outputs in streams])
        with standing_still(llm, after_steps=4):
            streams = [llm.generate(x, greedy(400), "name") for x in prompts]
            await asyncio.gather(*map(anext, streams))
            assert all(state.has_requests for state in states(llm))
            await llm.abort("name")
            for stream in streams:
                assert (await collect(stream))[-1].outputs[0].finish_reason == "abort"

    async def run_and_close():
        keywords = PAIR | {"distributed_executor_backend": "uni"}
        async with small_engine(tiny_folder, AsyncLLM, **keywords) as llm:
            await run(llm)

    asyncio.run(run_and_close())


def test_too_few_devices_are_refused(tiny_folder, mesh):
    with pytest.raises(InvalidArgumentError, match="needs 6 devices of the mesh, which has 4"):
        small_engine(tiny_folder, mesh=mesh, data_parallel_size=3, tensor_parallel_size=2)
