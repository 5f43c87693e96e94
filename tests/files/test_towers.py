"""Which towers a checkpoint gives, under which names, and what becomes of them in a conversion."""

import copy
import json
import pickle
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from jaxllm.errors import InvalidArgumentError
from jaxllm.files.contents.towers import open_towers
from jaxllm.files.export.convert import convert
from jaxllm.files.tensors import ALL_ROWS
from jaxllm.weights.update_paths import open_path
from jaxllm.weights.updates import prepare_update
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.folders import open_checkpoint
from tests.support.formats import NVFP4
from tests.support.helpers import edit_json
from tests.support.media import CASES
from tests.support.quantizers import save_quantized
from tests.support.towers import save_media_model

BIAS = "model.visual.merger.linear_fc2.bias"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_media_model(CASES["qwen3_5"].family, tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def folder(qwen, tmp_path):
    return shutil.copytree(qwen.folder, tmp_path / "model")


def opened(folder, **keywords):
    return open_towers(open_checkpoint(folder, **keywords), ["image", "audio"])


def tower_values(source, naming):
    names = [name for own in naming.towers.values() for name in own]
    return {name: np.asarray(source.tensors[name].read(ALL_ROWS)) for name in names}


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def without_tower(tensors):
    return {name: x for name, x in tensors.items() if "visual" not in name and "vision" not in name}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES if IS_EXHAUSTIVE else ["qwen3_5", "gemma3"])
def test_a_tower_comes_from_transformers_and_goes_back(name, tmp_path):
    model = save_media_model(CASES[name].family, tmp_path / "a")
    checkpoint, _ = opened(model.folder)
    assert CASES[name].modality in checkpoint.towers
    naming = pickle.loads(pickle.dumps(checkpoint.naming))  # as replicas send it
    in_files = tower_values(checkpoint.open_tensors(0), naming)
    state = model.reference.state_dict()
    np.testing.assert_equal(tower_values(prepare_update(state, naming), naming), in_files)

    saved = convert(model.folder, tmp_path / "b", None, False)
    assert json.loads((saved / "jaxllm.json").read_text())["format_version"] == 1
    assert not open_checkpoint(saved).open_tensors(0).tensors.keys() & in_files.keys()
    back = convert(saved, tmp_path / "c", None, False)
    theirs = transformers.AutoModelForMultimodalLM.from_pretrained(back)
    used = [x for x in state if naming.plain_name(x)]  # and not SigLIP's pooling head, say
    pair = ({name: own[name] for name in used} for own in (theirs.state_dict(), state))
    torch.testing.assert_close(*pair, rtol=0, atol=0)
    for modality, tower in opened(back)[0].towers.items():
        assert tower.processor == checkpoint.towers[modality].processor


@pytest.mark.slow
def test_without_its_tower_a_wrapper_converts_to_its_language_model(tmp_path):
    model = save_media_model(CASES["idefics3"].family, tmp_path / "a")
    edit_tensors(model.folder, without_tower)
    back = convert(convert(model.folder, tmp_path / "b", None, False), tmp_path / "c", None, False)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(back).model
    expected = model.reference.get_decoder().state_dict()
    torch.testing.assert_close(theirs.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_quantized_language_model_keeps_its_plain_tower(qwen, folder, tmp_path):
    only = r"language_model.*mlp"
    stored = save_quantized(copy.deepcopy(qwen.reference), folder, *NVFP4[:2], only=only)
    checkpoint, _ = opened(folder)
    assert checkpoint.naming.fields
    assert list(checkpoint.towers) == ["image"]
    back = convert(convert(folder, tmp_path / "b", None, False), tmp_path / "c", None, False)
    written = load_file(back / "model.safetensors")
    assert written.keys() == stored.keys()
    for name, tensor in stored.items():
        assert written[name].flatten().view(torch.uint8).equal(tensor.flatten().view(torch.uint8))


def test_a_base_model_has_its_tower_too(qwen, folder):
    qwen.reference.model.save_pretrained(folder)
    checkpoint, _ = opened(folder)
    assert not checkpoint.has_head
    bias = tower_values(checkpoint.open_tensors(0), checkpoint.naming)[BIAS]
    np.testing.assert_array_equal(bias, qwen.reference.state_dict()[BIAS])


def _in_fp8(tensors):
    name = "model.visual.blocks.0.attn.qkv.weight"
    return tensors | {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(1)}


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda x: edit_tensors(x, without_tower), "the checkpoint lacks 'model.visual."),
        (lambda x: edit_tensors(x, _in_fp8), "only an unquantized tower can run"),
        (lambda x: edit_tensors(x, lambda own: own | {BIAS: torch.ones(3)}), "has shape (3,)"),
        (lambda x: (x / "processor_config.json").unlink(), "no preprocessor_config.json"),
        (lambda x: (x / "processor_config.json").write_text("{"), "as JSON"),
        (lambda x: edit_json(x / "config.json", vision_config={"depth": "2"}), "depth"),
        (lambda x: edit_json(x / "config.json", vision_config=None), "has no image tower"),
    ],
)
def test_the_language_model_opens_whatever_is_wrong_with_the_tower(folder, damage, reason):
    expected = open_checkpoint(folder).open_tensors(0).tensors.keys()
    damage(folder)
    checkpoint, obstacles = opened(folder)
    assert reason in obstacles["image"]
    assert "has no audio tower" in obstacles["audio"]
    assert checkpoint.open_tensors(0).tensors.keys() == expected


def test_dummy_weights_fill_a_tower_that_the_files_lack(folder):
    edit_tensors(folder, without_tower)
    checkpoint, _ = opened(folder, load_format="dummy")
    tensors = checkpoint.open_tensors(0).tensors
    assert tensors.keys() == checkpoint.naming.shapes.keys()
    assert np.asarray(tensors[BIAS].read(ALL_ROWS)).all()


def test_an_index_decides_before_the_weights_are_there(folder, caplog):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    for listed, has_tower in ((without_tower(tensors), False), (tensors, True)):
        index = {"weight_map": dict.fromkeys(listed, "part.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        checkpoint, _ = opened(folder)
        assert bool(checkpoint.towers) == has_tower
    save_file(tensors | {BIAS: torch.ones(3)}, folder / "part.safetensors")
    assert set(checkpoint.open_tensors(0).tensors) == set(checkpoint.naming.parameters())
    assert "the image tower is not loaded" in caplog.text


def test_an_update_that_does_not_fit_the_tower_is_refused_by_name(qwen):
    naming = opened(qwen.folder)[0].naming
    with pytest.raises(InvalidArgumentError, match=r"linear_fc2.bias' has shape \(3,\)"):
        prepare_update({BIAS: np.ones(3)}, naming)
    unknown = {"visual.more.weight": np.ones(3)}
    with pytest.raises(InvalidArgumentError, match=r"'visual.more.weight'.*language_model_only"):
        prepare_update(unknown, naming)
    assert not prepare_update(unknown, open_checkpoint(qwen.folder).naming).tensors


@pytest.mark.slow
def test_nemotron_omni_takes_its_tower_as_nvidia_and_transformers_keep_it(tmp_path):
    """One has no gains in its blocks. The other has, and keeps queries, keys and values apart."""
    model = save_media_model(CASES["nemotron_omni"].family, tmp_path)
    edit_tensors(tmp_path, lambda own: {k: x for k, x in own.items() if "lambda1" not in k})
    checkpoint, _ = opened(tmp_path)
    naming, state = checkpoint.naming, model.reference.state_dict()
    trained = tower_values(prepare_update(state, naming), naming)
    assert naming.gains
    assert all((trained[name] != 1).any() for name in naming.gains)
    expected = trained | {name: np.ones_like(trained[name]) for name in naming.gains}
    for source in (checkpoint.open_tensors(0), open_path(tmp_path, naming)):
        np.testing.assert_equal(tower_values(source, naming), expected)
    name = "vision_model.encoder.layer.0.attention.q_proj.bias"
    with pytest.raises(InvalidArgumentError, match="must come together"):
        prepare_update({name: state[name]}, naming)


def test_an_adapter_says_what_it_leaves_out_of_a_tower(qwen, caplog):
    shapes = {
        "model.language_model.layers.0.mlp.up_proj": (80, 48),
        "model.visual.blocks.0.attn.proj": (32, 32),
    }
    tensors = {BIAS: np.ones(48, np.float32)}
    for module, (rows, columns) in shapes.items():
        tensors[f"{module}.lora_A.weight"] = np.ones((2, columns), np.float32)
        tensors[f"{module}.lora_B.weight"] = np.ones((rows, 2), np.float32)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    update = prepare_update((tensors, config), opened(qwen.folder)[0].naming)
    assert set(update.tensors) == {f"model.layers.0.mlp.up_proj.lora.{x}" for x in "ab"}
    for name in (BIAS, "model.visual.blocks.0.attn.proj"):
        assert f"{name}' are left out" in caplog.text
