"""Whatever is put in a field of a model's files, they open or give a short error of ours."""

import json
import random
import shutil
from functools import partial
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Type

from jaxllm import CheckpointError, InvalidArgumentError
from jaxllm.files.contents.tokenizer_files import read_tokenizer
from jaxllm.files.folder import ModelFolder
from jaxllm.text.tokenizer import Tokenizer
from tests.support.folders import open_checkpoint, open_files, save_in_shards
from tests.support.gguf_files import write_gguf
from tests.support.helpers import edit_json
from tests.support.real_widths import QUANTIZED, full_config
from tests.support.scripted import TOKENIZER
from tests.support.vocabularies import tekken_file, train_sentencepiece

VERSION_1 = Path(__file__).parents[2] / "checkpoints/format-1"
JUNK = [
    *(None, True, 0, -1, 3, 2.5, 5e-324, 1e300, 2**24, 2**64, 10**400, float("nan")),
    *("", "x", "\ud800", "a\0b", "9" * 5000, [], [None], [[1]], {}, {"9" * 4500: {}}),
]


def with_junk(value, rng):
    """In one place, at any depth."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice(JUNK)
    changed = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed[key] = with_junk(value[key], rng)
    return changed


def try_each(path, contents, open_model):
    messages = []
    for content in contents:
        path.write_bytes(content)
        try:
            open_model()
        except InvalidArgumentError as error:
            messages.append(str(error))
    assert messages
    assert all(len(message) < 1500 and "\n" not in message for message in messages)


def junk_versions(path, count):
    fields, rng = json.loads(path.read_bytes()), random.Random(0)
    return [json.dumps(with_junk(fields, rng)).encode() for _ in range(count)]


def damaged_versions(data, count, within):
    rng = random.Random(0)
    for _ in range(count):
        at, patch = rng.choice(within), rng.choice([rng.randbytes(1), b"\xff" * 8, b"\0" * 4])
        yield data[:at] + patch + data[at + len(patch) :]


@pytest.mark.parametrize(
    "file_name",
    ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors.index.json"],
)
def test_junk_in_a_folders_json(own_folder, file_name):
    save_in_shards(own_folder)
    added = {"added_tokens_decoder": {"268": {"content": "<tool>", "special": True}}}
    edit_json(own_folder / "tokenizer_config.json", **added, additional_special_tokens=["<a>"])
    path = own_folder / file_name
    try_each(path, junk_versions(path, 30), partial(open_files, own_folder))


def test_junk_in_the_generation_config(own_folder):
    path = own_folder / "generation_config.json"
    path.write_text('{"temperature": 0.6, "top_k": 20, "top_p": 0.9, "max_new_tokens": 9}')
    try_each(path, junk_versions(path, 20), partial(open_files, own_folder))


@pytest.mark.parametrize("shape", QUANTIZED.values())
def test_junk_in_a_quantization_config(shape, tmp_path):
    fields, rng = full_config(shape) | {"num_hidden_layers": 1}, random.Random(0)
    configs = [with_junk(fields["quantization_config"], rng) for _ in range(25)]
    contents = [json.dumps(fields | {"quantization_config": x}).encode() for x in configs]
    try_each(
        tmp_path / "config.json", contents, partial(open_checkpoint, tmp_path, load_format="dummy")
    )


@pytest.mark.parametrize("file_name", ["jaxllm.json", "_METADATA"])
def test_junk_in_a_checkpoints_metadata(file_name, tmp_path):
    path = shutil.copytree(VERSION_1, tmp_path / "copy") / file_name
    try_each(path, junk_versions(path, 10), partial(open_files, path.parent))


def test_orbax_may_leave_its_storage_format_unsaid(tmp_path):
    edit_json(shutil.copytree(VERSION_1, tmp_path / "copy") / "_METADATA", use_ocdbt=None)
    assert open_files(tmp_path / "copy") == open_files(VERSION_1)


def test_damage_to_a_gguf_header(tiny_folder, tmp_path):
    write_gguf(tiny_folder, path := tmp_path / "model.gguf", lambda _: Type.F16)
    data = path.read_bytes()
    tensors = data.index(b"tokenizer.chat_template")
    within = [*range(data.index(b"tokenizer.ggml.tokens")), *range(tensors, tensors + 1000)]
    try_each(path, damaged_versions(data, 80, within), partial(open_files, path))


def test_damage_to_a_vocabulary(tmp_path):
    data, read = train_sentencepiece(), partial(read_tokenizer, ModelFolder(tmp_path))
    try_each(tmp_path / "tokenizer.model", damaged_versions(data, 40, range(len(data))), read)
    (path := tmp_path / "tekken.json").write_bytes(tekken_file())
    try_each(path, junk_versions(path, 40), read)


def test_a_tokenizer_that_fails_only_once_it_encodes():
    definition = json.loads(TOKENIZER.to_str())
    without_unknown = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "<unk>"}
    with pytest.raises(InvalidArgumentError, match="cannot encode the prompt"):
        Tokenizer(definition | {"model": without_unknown}, {}).encode("b", True)
    definition["post_processor"]["special_tokens"] = {}
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is not a tokenizer"):
        Tokenizer(definition, {})
