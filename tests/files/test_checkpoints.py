"""Orbax checkpoints: ours, a trainer's, and saves that go wrong."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
import transformers
from flax import nnx
from safetensors.torch import load_file

import jaxllm
from jaxllm import CheckpointError, EngineError, InvalidArgumentError, WeightsMissingError
from jaxllm.cli import main
from jaxllm.files.storage import atomic_folder, orbax_files, safetensors_files
from tests.support.families import make_reference, make_variant
from tests.support.helpers import (
    assert_matches,
    assert_same_logits,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    small_engine,
)
from tests.support.published import save_as_published

VERSION_1 = Path(__file__).parents[2] / "checkpoints/format-1"
PROMPTS, HELLO = random_prompts(20), [{"role": "user", "content": "hi"}]
BASE, TRAINED = (make_reference("llama", seed=seed) for seed in (0, 1))

# Dies, or meets a full disk, while `jaxllm convert` replaces a checkpoint.
DOOMED = """
import os, pathlib, resource, signal, sys
from jaxllm.cli import main
from jaxllm.files.storage import atomic_folder, safetensors_files

def die_after(owner, name, calls):
    original, remaining = getattr(owner, name), [calls]
    def doomed(*arguments):
        result = original(*arguments)
        remaining[0] -= 1
        return result if remaining[0] else os.kill(os.getpid(), signal.SIGKILL)
    setattr(owner, name, doomed)

moment, source, target = sys.argv[1:]
if moment == "writing":
    from jaxllm.files.storage import orbax_files
    orbax_files._BATCH_BYTES = 1
    die_after(safetensors_files, "_read_rows", 9)
elif moment == "between renames":
    atomic_folder._exchange = lambda *_: die_after(pathlib.Path, "rename", 1)
else:
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
sys.exit(main(["convert", "--overwrite", source, target]))
"""


@pytest.fixture
def llm(shared_llm, tiny_folder):
    shared_llm.wake_up()
    shared_llm.update_weights(tiny_folder)
    return shared_llm


@pytest.fixture(scope="module")
def trained_folder(tmp_path_factory):
    TRAINED.save_pretrained(folder := tmp_path_factory.mktemp("trained"))
    return folder


def assert_holds(path, reference):
    """By plain orbax."""
    restored = ocp.StandardCheckpointer().restore(path)
    assert restored.keys() == reference.state_dict().keys()
    for name, tensor in reference.state_dict().items():
        np.testing.assert_array_equal(restored[name], tensor, strict=True)


def assert_runs(llm, reference):
    assert_matches(generate(llm, PROMPTS), partial(reference_logprobs, reference))


@pytest.mark.slow
def test_a_saved_engine_needs_nothing_from_its_origin(own_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(orbax_files, "_BATCH_BYTES", 30_000)
    path, overrides = tmp_path / "my runs/é 1", {"rope_theta": np.float32(77)}
    keywords = {"chat_template": "<{{ messages[0].content }}>", "hf_overrides": overrides}
    with small_engine(own_folder, **keywords) as llm:
        shutil.rmtree(own_folder)
        llm.update_weights(TRAINED.state_dict())
        [expected] = llm.chat(HELLO, greedy())
        llm.save_checkpoint(path)
    assert_holds(path, TRAINED)
    with small_engine(path) as llm:
        llm.sleep(2)
        llm.wake_up()
        [output] = llm.chat(HELLO, greedy())
        llm.save_checkpoint(path)  # over its own files
        assert llm.sleep(2).is_sleeping
        assert not llm.wake_up().missing_weights
    assert output.prompt == "<hi>"
    assert output.outputs[0].logprobs == expected.outputs[0].logprobs


@pytest.mark.parametrize("level", [1, 2])
def test_saving_while_asleep(llm, level, tmp_path):
    name, model = "model.layers.0.self_attn.v_proj.weight", make_reference("llama")
    model.state_dict()[name].copy_(TRAINED.state_dict()[name])
    llm.sleep(level)
    llm.update_weights({name: jax.numpy.asarray(model.state_dict()[name].numpy())})
    llm.save_checkpoint(tmp_path)
    assert llm.is_sleeping()
    assert_holds(tmp_path, model)
    llm.wake_up()
    assert_runs(llm, model)


def test_lost_weights_are_not_saved(llm, tmp_path):
    llm.save_checkpoint(tmp_path)
    llm.update_weights(TRAINED.state_dict())
    llm.sleep(2)
    with pytest.raises(WeightsMissingError):
        llm.save_checkpoint(tmp_path)
    assert_holds(tmp_path, BASE)


def test_level_2_does_not_read_a_checkpoint_that_another_save_replaced(llm, tiny_folder, tmp_path):
    llm.update_weights(TRAINED.state_dict())
    llm.save_checkpoint(tmp_path)
    llm.sleep(2)
    assert main(["convert", "--overwrite", str(tiny_folder), str(tmp_path)]) == 0
    llm.wake_up()
    with pytest.raises(WeightsMissingError, match="was changed or removed"):
        generate(llm, PROMPTS)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_saving_again_keeps_the_users_files(llm, tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(atomic_folder, "_exchange", lambda *_: False)
    llm.save_checkpoint(path := tmp_path / "run")
    (path / "notes").mkdir()
    own_files = [path / x for x in ("notes/loss.txt", "RUN_METADATA.json", "chat_template.jinja")]
    for file in own_files:
        file.write_text("0.3")
    path.chmod(0o700)
    (tmp_path / "latest").symlink_to(path)
    llm.update_weights(TRAINED.state_dict())
    llm.save_checkpoint(tmp_path / "latest")
    assert_holds(path, TRAINED)
    assert {file.read_text() for file in own_files} == {"0.3"}
    assert path.stat().st_mode & 0o777 == 0o700
    assert sorted(os.listdir(tmp_path)) == ["latest", "run"]


def test_the_files_of_an_earlier_save_do_not_outlive_it(llm, tmp_path):
    path = shutil.copytree(VERSION_1, tmp_path / "run")
    llm.save_checkpoint(path)
    assert not (path / "chat_template.jinja").exists()
    assert_holds(path, BASE)


def test_a_saved_update_may_be_moved_away(llm, tmp_path):
    llm.update_weights(TRAINED.state_dict())
    llm.save_checkpoint(tmp_path / "lr=[0.1]")
    (tmp_path / "lr=[0.1]").rename(tmp_path / "final")
    assert llm.sleep(2).is_sleeping
    assert_holds(tmp_path / "final", TRAINED)


def test_only_a_checkpoint_is_ever_replaced(llm, own_folder, tmp_path):
    for path in (own_folder, own_folder / "config.json", "", "gs://bucket/run", None):
        with pytest.raises(InvalidArgumentError, match=r"not be replaced|a local path"):
            llm.save_checkpoint(path)
    with pytest.raises(EngineError, match="cannot save to"):
        llm.save_checkpoint(own_folder / "config.json/below")
    with pytest.raises(KeyError), atomic_folder.replacing(tmp_path / "run", bool):  # noqa: PT012
        with pytest.raises(EngineError, match="another save"):
            llm.save_checkpoint(tmp_path / "run")
        raise KeyError
    assert_same_logits(own_folder, BASE)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["writing", "between renames", "full disk"])
def test_a_save_that_fails_leaves_the_earlier_one_whole(llm, trained_folder, tmp_path, moment):
    llm.save_checkpoint(path := tmp_path / "run")
    command = [sys.executable, "-c", DOOMED, moment, trained_folder, path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    if moment == "full disk":
        assert done.returncode == 1
        assert f"\njaxllm: error: cannot save to {path}" in done.stderr
        assert "Traceback" not in done.stderr
    else:
        assert done.returncode == -signal.SIGKILL, done.stderr
    assert_same_logits(path, BASE)
    assert main(["convert", str(trained_folder), str(path)]) == 1
    assert main(["convert", "--overwrite", str(trained_folder), str(path)]) == 0
    assert_holds(path, TRAINED)
    assert os.listdir(tmp_path) == ["run"]


def test_a_disk_that_is_too_small_is_refused_at_once(llm, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=2048)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(EngineError, match=r"needs 299\.4 KiB, and the disk has 2\.0 KiB"):
        llm.save_checkpoint(tmp_path / "run")
    assert not os.listdir(tmp_path)


def test_damage_and_newer_formats_are_named(tmp_path):
    def damaged(change):
        shutil.rmtree(path := tmp_path / "copy", ignore_errors=True)
        change(shutil.copytree(VERSION_1, path))
        return jaxllm.load_model(path, use_tqdm_on_load=False)

    def cut_largest(path):
        largest = max(path.glob("ocdbt.*/d/*"), key=lambda file: file.stat().st_size)
        largest.write_bytes(largest.read_bytes()[:100])

    with pytest.raises(CheckpointError, match=r"format version 2.*up to 1"):
        damaged(lambda path: (path / "jaxllm.json").write_text('{"format_version": 2}'))
    for change in (
        cut_largest,
        lambda path: (path / "_METADATA").write_text("[]"),
        lambda path: (path / "manifest.ocdbt").unlink(),
    ):
        with pytest.raises(CheckpointError, match="cannot read the orbax checkpoint"):
            damaged(change)


def test_format_version_1_opens():
    """`expected.json` holds what transformers gave for the model that was saved."""
    expected = json.loads((VERSION_1 / "expected.json").read_text())
    with small_engine(VERSION_1, max_num_seqs=1) as llm:
        [output] = llm.chat(expected["messages"], greedy(len(expected["token_ids"]), logprobs=0))
    assert output.prompt_token_ids == expected["prompt_token_ids"]
    assert output.outputs[0].token_ids == expected["token_ids"]
    logprobs = [entry.logprob for row in output.outputs[0].logprobs for entry in row.values()]
    np.testing.assert_allclose(logprobs, expected["logprobs"], atol=1e-3)


def trainer_saves(folder):
    state = nnx.state(jaxllm.load_model(folder, use_tqdm_on_load=False))
    moments, standard = optax.adam(0.1).init(state), ocp.args.StandardSave
    return {
        "state": standard(state),
        "names": standard(
            {name: x.numpy() for name, x in TRAINED.state_dict().items()}
            | {"rng": jax.random.key_data(jax.random.key(0))}
        ),
        "tuple": standard((state, optax.MultiSteps(optax.adam(0.1), 2).init(state))),
        "train state": standard({"model": state, "opt_state": moments, "step": 3}),
        "items": ocp.args.Composite(
            params=standard(nnx.to_pure_dict(state)),
            adam=standard(moments),
            data=ocp.args.JsonSave({"epoch": 1}),
        ),
        "two models": standard({"optimizer": {"model": state}, "reference": state}),
        "no model": standard({"opt_state": moments}),
    }


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["state", "names", "tuple", "train state", "items"])
def test_a_step_from_a_checkpoint_manager(llm, trained_folder, tmp_path, layout):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(3, args=trainer_saves(trained_folder)[layout])
    llm.update_weights(tmp_path / "3")
    llm.sleep(2)
    llm.wake_up()
    assert_runs(llm, TRAINED)
    with pytest.raises(CheckpointError, match="give one of them: '3'"):
        llm.update_weights(tmp_path)


@pytest.mark.parametrize("options", [{"use_ocdbt": False}, {"use_zarr3": True}], ids=str)
def test_the_other_storage_formats_of_orbax(llm, tmp_path, options):
    tree = {name: jax.numpy.asarray(x.numpy()) for name, x in TRAINED.state_dict().items()}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(tmp_path / "step", tree)
    llm.update_weights(tmp_path / "step")
    assert_runs(llm, TRAINED)


@pytest.mark.parametrize(
    ("layout", "message"),
    [("two models", "optimizer.model.*reference"), ("no model", "none of the model")],
)
def test_a_step_that_is_unclear_is_refused(llm, trained_folder, tmp_path, layout, message):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(3, args=trainer_saves(trained_folder)[layout])
    with pytest.raises(CheckpointError, match=message):
        llm.update_weights(tmp_path / "3")
    assert_runs(llm, BASE)


@pytest.mark.parametrize("variant", ["qwen3_next", "llama4"])
def test_convert_there_and_back_bit_for_bit(variant, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_files, "_SHARD_BYTES", 50_000)
    reference = make_variant(variant).bfloat16()
    save_as_published(tmp_path / "a", reference, split=True)
    assert main(["convert", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    assert main(["convert", str(tmp_path / "b"), str(tmp_path / "a")]) == 1
    assert main(["convert", str(tmp_path / "b"), str(tmp_path / "c")]) == 0
    shards = [load_file(file) for file in (tmp_path / "c").glob("*.safetensors")]
    assert len(shards) > 1
    assert {x.dtype for shard in shards for x in shard.values()} == {torch.bfloat16}
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "c").state_dict()
    torch.testing.assert_close(back, reference.state_dict(), rtol=0, atol=0)
