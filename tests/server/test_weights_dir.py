"""What /update_weights may read, and what the routes for sleep and updates refuse."""

import asyncio
import json
import os
import shutil
from unittest import mock

import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

from jaxllm.server import weights_dir
from tests.support.families import make_reference
from tests.support.helpers import small_engine
from tests.support.servers import server_thread


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("weights")


@pytest.fixture(scope="module")
def server(tiny_folder, root):
    with server_thread({"m": tiny_folder}, weights_dir=root) as server:
        yield server


@pytest.fixture(scope="module")
def outside(tiny_folder, tmp_path_factory):
    """An update in each form."""
    outside = tmp_path_factory.mktemp("outside")
    make_reference("llama").save_pretrained(outside / "sharded", max_shard_size="200KB")
    with small_engine(tiny_folder) as llm:
        llm.save_checkpoint(outside / "saved")
    tensors = load_file(tiny_folder / "model.safetensors")
    for name, uses_ocdbt in (("step", True), ("old step", False)):
        saver = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=uses_ocdbt))
        saver.save(outside / name / "params", dict(list(tensors.items())[:2]))
        (outside / name / "_CHECKPOINT_METADATA").write_text("{}")
    return outside


def update(server, path, **fields):
    body = json.dumps({"path": str(path)} | fields)
    return server.http.post("/update_weights", content=body)


def remove(path):
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["sharded", "saved", "step", "old step"])
def test_nothing_is_read_through_a_link_that_leads_outside(server, root, outside, form):
    folder, twin = (shutil.copytree(outside / form, root / f"{form}{x}") for x in ("", " twin"))
    (folder / "wandb").symlink_to(outside / "nowhere")
    (folder / "README.md").symlink_to(outside / "sharded/config.json")
    assert update(server, form).is_success
    unread = ("generation_config.json", "_CHECKPOINT_METADATA", "tokenizer", "chat_", "special_")
    for entry in sorted((outside / form).rglob("*"), reverse=True):
        relative = entry.relative_to(outside / form)
        if entry.name.startswith(unread):
            continue
        remove(link := folder / relative)
        link.symlink_to(entry)
        reply = update(server, form)
        assert (reply.status_code, str(outside) in reply.text) == (403, False), relative
        if entry.is_file():
            link.unlink()
            os.mkfifo(link)
            assert update(server, form).status_code == 400, relative
        link.unlink()
        link.symlink_to(twin / relative)
        if entry.is_file():
            assert update(server, form).is_success, relative
    assert update(server, form).is_success


def test_a_hubs_cache_works_and_its_reference_cannot_lead_outside(server, root, outside):
    cache = root / "models--owner--name"
    shutil.copytree(outside / "sharded", cache / "blobs")
    (snapshot := cache / "snapshots/abc").mkdir(parents=True)
    for blob in (cache / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text("abc")
    assert update(server, snapshot).is_success
    assert update(server, cache).is_success
    (cache / "refs/main").write_text(str(outside / "sharded"))
    assert update(server, cache).status_code == 403


def test_other_ways_out(server, root, outside):
    (root / ".gone.saving").mkdir()
    (root / ".gone.saving/earlier").symlink_to(outside / "saved")
    (root / "m-00001-of-00002.gguf").write_bytes(b"GGUF")
    (root / "m-00002-of-00002.gguf").symlink_to(outside / "sharded/config.json")
    (root / "dangling").mkdir()
    (root / "dangling/model.safetensors").symlink_to(outside / "nowhere")
    for path in ("gone", "m-00001-of-00002.gguf", "dangling", ".."):
        assert update(server, path).status_code == 403, path


def test_bad_paths_and_names_get_a_400(server, root, outside):
    shutil.copytree(outside / "sharded", root / "good")
    os.mkfifo(root / "pipe.safetensors")
    (root / "loop").symlink_to("loop")
    for path in ("\ud800", "\udc80", "a\0b", "x" * 300, "a/" * 3000, "pipe.safetensors", "loop"):
        assert update(server, path).status_code == 400, path
    for field in ("model", "weight_version"):
        for text in ("\ud800", "a\0"):
            assert update(server, "good", **{field: text}).status_code == 400
    assert server.http.post("/update_weights", json={}).json()["error"]["param"] == "path"
    assert server.http.post("/sleep?model=%00").status_code == 400
    for route in ("/sleep", "/wake_up", "/update_weights"):
        assert server.http.post(route, json={"tags": ["weights"] * 10**5}).status_code == 413


def test_the_check_is_bounded_and_off_the_event_loop(server, root, outside):
    folder = shutil.copytree(outside / "saved", root / "cyclic")
    (folder / "d/back").symlink_to("..")
    entries_read = weights_dir._entries_read

    def watched(*arguments):
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        return entries_read(*arguments)

    with mock.patch.object(weights_dir, "_entries_read", watched):
        assert update(server, "cyclic").is_success
        with mock.patch.object(weights_dir, "MAX_ENTRIES", 10):
            assert "more than 10 files" in update(server, "cyclic").text
