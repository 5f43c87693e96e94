"""FIFOs and devices in place of a model's files, and names that no file can have."""

import os
import shutil
from pathlib import Path

import pytest

from jaxllm import LLM, CheckpointError, InvalidArgumentError, load_model
from jaxllm.cli import main
from tests.support.folders import open_checkpoint, open_files, save_in_shards
from tests.support.gguf_files import write_gguf
from tests.support.helpers import edit_json, small_engine

pytestmark = pytest.mark.timeout(120)

SAVED = Path(__file__).parents[2] / "checkpoints/format-1"
SHARD, INDEX = "model-00002-of-00003.safetensors", "model.safetensors.index.json"


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with small_engine(tiny_folder) as engine:
        yield engine


@pytest.fixture(
    params=[os.mkfifo, lambda path: path.symlink_to(os.devnull)], ids=["fifo", "device"]
)
def make_special(request):
    def replace(path):
        path.unlink(missing_ok=True)
        request.param(path)
        return pytest.raises(CheckpointError, match="not a regular file")

    return replace


@pytest.mark.parametrize(
    "name",
    [SHARD, INDEX, "config.json", "tokenizer.json", "chat_template.jinja", "jaxllm.json"],
)
def test_in_a_folder(name, make_special, own_folder, llm):
    save_in_shards(own_folder)
    refusal = make_special(own_folder / name)
    with refusal:
        open_files(own_folder)
    if name in (SHARD, INDEX):
        with refusal:
            llm.update_weights(own_folder)


@pytest.mark.parametrize("pattern", ["_METADATA", "manifest.ocdbt", "d/*", "ocdbt.process_0/d/*"])
def test_in_an_orbax_checkpoint(pattern, make_special, tmp_path, llm):
    folder = shutil.copytree(SAVED, tmp_path / "saved")
    refusal = make_special(next(folder.glob(pattern)))
    for call in (open_files, llm.update_weights):
        with refusal:
            call(folder)


def test_as_a_lone_file_or_a_part(make_special, tiny_folder, tmp_path, llm):
    with make_special(tmp_path / "model.safetensors"):
        llm.update_weights(tmp_path / "model.safetensors")
    with make_special(tmp_path / "lone.gguf"):
        load_model(tmp_path / "lone.gguf")
    write_gguf(tiny_folder, tmp_path / "m.gguf", split_max_tensors=8)
    with make_special(tmp_path / "m-00002-of-00003.gguf"):
        llm.update_weights(tmp_path / "m-00001-of-00003.gguf")


def test_in_place_of_a_file_that_was_loaded(make_special, own_folder):
    source = open_checkpoint(own_folder).open_tensors(0)
    with make_special(own_folder / "model.safetensors"):
        source.tensors["lm_head.weight"].read(slice(None))
    assert source.changed_file() == own_folder / "model.safetensors"


@pytest.mark.parametrize("name", ["a\0b", "a\ud800b", "c\udc80d", "~\ud800/a.gguf"], ids=ascii)
def test_a_name_that_no_file_can_have(name, llm, tiny_folder, tmp_path, capsys):
    calls = [LLM, load_model, llm.update_weights, llm.save_checkpoint]
    calls += [lambda x: LLM(tiny_folder, tokenizer=x), lambda x: LLM(tiny_folder, revision=str(x))]
    for call in calls:
        for given in (name, tmp_path / name):
            with pytest.raises(InvalidArgumentError) as error:
                call(given)
            assert str(error.value).isprintable()
    assert main(["convert", str(tiny_folder), str(tmp_path / name)]) == 1
    assert "NULs and lone surrogates" in capsys.readouterr().err
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "name", ["../m.safetensors", "/m.safetensors", "a\0b", "a\ud800", ".."], ids=ascii
)
def test_an_index_names_only_files_beside_it(name, own_folder, llm):
    save_in_shards(own_folder)
    edit_json(own_folder / INDEX, weight_map={"lm_head.weight": name})
    for call in (load_model, llm.update_weights):
        with pytest.raises(CheckpointError, match="files in its own folder"):
            call(own_folder)


def test_orbax_cannot_use_a_folder_whose_name_is_not_utf8(llm, tmp_path):
    folder = shutil.copytree(SAVED, tmp_path / os.fsdecode(b"caf\xe9"))
    for call in (load_model, llm.update_weights, llm.save_checkpoint):
        with pytest.raises(InvalidArgumentError, match="UTF-8"):
            call(folder)
