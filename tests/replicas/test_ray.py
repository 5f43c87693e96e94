"""Replicas on a Ray cluster of two nodes. `scripts/test-ray` installs Ray and runs these."""

import importlib.util
import json
import os
import subprocess
import sys

import psutil
import pytest

if not importlib.util.find_spec("ray"):
    pytest.skip("needs Ray; see scripts/test-ray", allow_module_level=True)

from jaxllm import CheckpointError, InvalidArgumentError, SamplingParams
from tests.support import engine, ray_cluster
from tests.support.engine import handle_of, on_replica
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.helpers import greedy, random_prompts, small_engine
from tests.support.manual import ROOT
from tests.support.ray_cluster import ray
from tests.support.replica_media import assert_chats_stay_on_their_replicas, seeing_pair
from tests.support.replicas import (
    CHECKED_PAIR,
    PAIR,
    RestartChecks,
    assert_each_has,
    assert_from,
    eventually,
    have_ended,
    states,
    under_way,
    wait_for_all,
    weights,
)

pytestmark = pytest.mark.slow

ON_RAY = PAIR | {"distributed_executor_backend": "ray"}
DRIVER = """
import sys, time, jaxllm
from tests.support.engine import on_replica, process_id
llm = jaxllm.LLM(sys.argv[1], distributed_executor_backend="ray", max_model_len=512)
print("replica", on_replica(llm, 0, process_id), flush=True)
time.sleep(300)
"""


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster.two_nodes() as cluster:
        yield cluster


@pytest.fixture(scope="class")
def pair(cluster, tiny_folder):
    """It connects by itself, and names the model by a path that only this process can follow."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tiny_folder.parent)
        llm = small_engine(tiny_folder.relative_to(tiny_folder.parent), **ON_RAY | CHECKED_PAIR)
    with llm:
        yield llm


class TestChecks(RestartChecks):
    def test_each_has_a_node_and_its_gpu(self, llm):
        assert len({on_replica(llm, index, ray_cluster.node_id) for index in (0, 1)}) == 2
        assert [on_replica(llm, index, ray_cluster.visible_gpus) for index in (0, 1)] == ["0", "0"]

    def test_an_update_leaves_nothing_in_the_object_store(self, llm):
        def num_objects():
            return len(ray._private.worker.global_worker.core_worker.get_all_reference_counts())

        before = num_objects()
        llm.update_weights(weights(1))
        eventually(lambda: num_objects() <= before + 2)  # each has a call that waits for a batch

    def test_a_lost_node_is_made_up_for_when_another_joins(self, llm, cluster):
        version, restarts = llm.update_weights(weights(1)), handle_of(llm).snapshot().num_restarts
        [node] = cluster.worker_nodes
        index = [on_replica(llm, x, ray_cluster.node_id) for x in (0, 1)].index(node.node_id)
        with under_way(llm, random_prompts(20, 25), greedy(20)) as outputs:
            cluster.remove_node(node, allow_graceful=False)
            eventually(lambda: states(llm)[index].health == "down")
        assert_from(1, outputs.result())
        eventually(lambda: engine.starting_replicas(llm))
        llm.sleep(1)  # which does not wait for a replica that has no node
        llm.wake_up()
        ray_cluster.add_node(cluster)
        wait_for_all(llm, restarts + 1)
        assert_each_has(llm, 1, version)


def assert_all_free():
    eventually(lambda: ray.available_resources().get("GPU") == 2)


def test_a_failed_start_is_typed_and_frees_the_cluster(cluster, tiny_folder):
    with pytest.raises(InvalidArgumentError, match=r"needs 1 CPU and 1 GPU .* has room for 2"):
        small_engine(tiny_folder, **ON_RAY | {"data_parallel_size": 3})
    with pytest.raises(InvalidArgumentError, match=r"2 GPU on one node .* has room for 0"):
        small_engine(tiny_folder, **ON_RAY, tensor_parallel_size=2)
    with pytest.raises(CheckpointError, match=r"^there is no folder"):
        small_engine(tiny_folder / "nothing", **ON_RAY)
    assert_all_free()


def test_without_gpus_a_replica_runs_on_cpus_and_finds_a_relative_draft(
    cluster, tiny_folder, monkeypatch
):
    monkeypatch.chdir(tiny_folder.parent)
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 2}}])
    keywords = ON_RAY | {"data_parallel_size": 1, "tensor_parallel_size": 2}
    draft = {"model": f"./{tiny_folder.name}", "num_speculative_tokens": 2}
    with small_engine(tiny_folder, speculative_config=draft, **keywords) as llm:
        assert on_replica(llm, 0, engine.process_id) != os.getpid()
        assert on_replica(llm, 0, engine.device_ids) == [0, 1]


def test_no_actor_outlives_a_killed_driver(cluster, tiny_folder):
    command = [sys.executable, "-c", DRIVER, tiny_folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        try:
            line = next(line for line in driver.stdout if line.startswith("replica"))
            actor = psutil.Process(int(line.split()[1]))
        finally:
            driver.kill()
    eventually(lambda: have_ended([actor]))
    assert_all_free()


def test_the_ray_data_example_answers_each_row_as_one_engine_does(cluster, shared_llm, tmp_path):
    from pyarrow import parquet

    rows = [{"id": id_, "prompt": f"hello {id_ % 3}"} for id_ in range(12)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = [sys.executable, ROOT / "examples/ray_data.py", handle_of(shared_llm).info.name]
    command += [tmp_path / "in.jsonl", tmp_path / "out", "--engines=2", "--batch-size=3"]
    subprocess.run([*command, "--max-tokens=8", "--max-model-len=512"], check=True, timeout=400)
    found = sorted(parquet.read_table(tmp_path / "out").to_pylist(), key=lambda row: row["id"])
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    params = [SamplingParams(seed=row["id"], max_tokens=8) for row in rows]
    expected = [x.outputs[0].text for x in shared_llm.chat(chats, params, use_tqdm=False)]
    assert [row["answer"] for row in found] == expected
    assert len(set(expected)) == len(rows)


@pytest.mark.skipif(not IS_EXHAUSTIVE, reason="processes share all that carries pictures")
def test_chats_with_pictures_stay_on_their_replicas(cluster, tmp_path):
    model, llm = seeing_pair(tmp_path, distributed_executor_backend="ray")
    with llm:
        assert_chats_stay_on_their_replicas(llm, model)
