"""Finding a draft's files, checking them against the target, and reading their tensors."""

import pickle
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from jaxllm import CheckpointError, InvalidArgumentError
from jaxllm.errors import DraftMismatchError
from tests.support import quantizers
from tests.support.drafts import make_head
from tests.support.families import make_reference
from tests.support.folders import open_checkpoint, open_with_draft, read_draft
from tests.support.formats import BLOCKS, STATIC_FP8
from tests.support.helpers import edit_json

HEADS = ("mtp-qwen3_5", "mtp-nemotron_h", "assistant-clusters", "eagle3", "dflash-speculators")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """By name: the target's folder, the config, and the draft's tensors."""
    found = {}
    for name in HEADS:
        head, folder = make_head(name), tmp_path_factory.mktemp("head")
        found[name] = folder, head.save(folder), head.tensors()
    return found


@pytest.fixture
def own(published, tmp_path):
    def copy(name):
        folder = shutil.copytree(published[name][0], tmp_path / name)
        config = published[name][1]
        return folder, config | ({"model": folder / "the-draft"} if "model" in config else {})

    return copy


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: x.clone() for name, x in load_file(path).items()}), path)


def quantize_to_fp8(folder, pattern):
    def change(tensors):
        for name in [x for x in tensors if pattern in x and x.endswith("_proj.weight")]:
            stored, _ = quantizers.fp8_static(tensors[name])
            tensors |= {name.removesuffix("weight") + suffix: x for suffix, x in stored.items()}
        return tensors

    edit_tensors(folder, change)
    edit_json(folder / "config.json", quantization_config=STATIC_FP8)


@pytest.mark.parametrize("name", HEADS)
def test_a_head_has_its_published_tensors_and_dummy_ones_of_their_shapes(published, name):
    folder, config, tensors = published[name]
    checkpoint, _ = open_with_draft(folder, config)
    expected = [x.detach().numpy() for key, x in tensors.items() if key != "t2d"]
    total = sum(x.sum(dtype=np.float64) for x in read_draft(checkpoint).values())
    assert total == pytest.approx(sum(x.sum(dtype=np.float64) for x in expected))
    # Replicas in other processes send it to their front end.
    naming = pickle.loads(pickle.dumps(checkpoint.naming))
    dummy, _ = open_with_draft(folder, config, load_format="dummy")
    drawn = dummy.open_tensors(seed=0).tensors
    assert {key: x.shape for key, x in drawn.items()} == {
        key: x.shape for key, x in naming.shapes.items()
    }


def test_the_drafts_config_gives_the_method_and_the_number_of_drafts(published):
    folder, config, _ = published["dflash-speculators"]
    proposer = open_with_draft(folder, {"model": config["model"]})[0].model.proposer
    assert (type(proposer).__name__, proposer.num_drafts) == ("DFlash", 3)
    with pytest.raises(InvalidArgumentError, match=r"is eagle3, but .* is a draft for dflash"):
        open_with_draft(folder, config | {"method": "eagle3"})
    folder, config, _ = published["eagle3"]
    with pytest.raises(InvalidArgumentError, match="needs num_speculative_tokens"):
        open_with_draft(folder, {"model": config["model"]})


def test_without_the_keyword_an_mtp_head_is_skipped(published):
    checkpoint = open_checkpoint(published["mtp-qwen3_5"][0])
    assert checkpoint.model.proposer is None
    assert not any("mtp" in name for name in checkpoint.open_tensors(seed=0).tensors)


def test_a_dummy_head_needs_only_a_config_and_goes_with_real_weights(own):
    folder, config = own("eagle3")
    (config["model"] / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"has no model\.safetensors"):
        open_with_draft(folder, config)
    checkpoint, _ = open_with_draft(
        folder, config | {"draft_load_config": {"load_format": "dummy"}}
    )
    for name, tensor in checkpoint.open_tensors(seed=0).tensors.items():
        assert (tensor.origin == "dummy") == name.startswith("draft.")


@pytest.mark.parametrize("name", ["mtp-qwen3_5", "eagle3"])
def test_a_head_that_lacks_some_tensors_is_refused(own, name):
    folder, config = own(name)
    edit_tensors(
        config.get("model", folder),
        lambda tensors: {k: x for k, x in tensors.items() if not k.endswith("fc.weight")},
    )
    with pytest.raises(CheckpointError, match=r"lacks '\w+\.fc\.weight'"):
        open_with_draft(folder, config)


@pytest.mark.parametrize("name", ["mtp-qwen3_5", "eagle3"])
def test_a_heads_files_say_which_of_its_modules_are_quantized(own, name):
    folder, config = own(name)
    quantize_to_fp8(config.get("model", folder), "mlp.down")
    checkpoint, _ = open_with_draft(folder, config)
    quantized = {x.rpartition(".")[0] for x in checkpoint.naming.fields}
    of_draft = set(filter(checkpoint.naming.is_draft, quantized))
    assert [x.partition(".")[2] for x in of_draft] == ["layers.0.mlp.down_proj"]
    assert (quantized == of_draft) == ("model" in config)
    assert sum(x.dtype.itemsize == 1 for x in read_draft(checkpoint).values()) == 1


def test_a_dummy_mtp_head_is_quantized_as_the_config_says(own):
    folder, config = own("mtp-qwen3_5")
    (folder / "model.safetensors").unlink()
    scheme = BLOCKS | {"modules_to_not_convert": ["re:mtp.fc", "linear_attn"]}
    edit_json(folder / "config.json", quantization_config=scheme)
    fields = open_with_draft(folder, config, load_format="dummy")[0].naming.fields
    assert "mtp.layers.0.mlp.down_proj.weight" in fields
    assert "mtp.fc.weight" not in fields


@pytest.mark.parametrize(
    ("name", "changes", "field"),
    [
        ("eagle3", {"vocab_size": 400}, "vocab_size is 400"),
        ("eagle3", {"hidden_size": 64}, "hidden_size is 64"),
        ("dflash-speculators", {"aux_hidden_state_layer_ids": [1, 9]}, "aux_hidden_state_layer"),
        ("assistant-clusters", {"backbone_hidden_size": 64}, "backbone_hidden_size is 64"),
    ],
)
def test_a_head_for_another_target_is_refused_by_field_even_in_a_server(own, name, changes, field):
    folder, config = own(name)
    edit_json(config["model"] / "config.json", **changes)
    (config["model"] / "model.safetensors").unlink()  # it must not have been downloaded by then
    with pytest.raises(DraftMismatchError, match=f"does not suit .*{field}"):
        open_with_draft(folder, config, _needs_draft=False)


def test_a_small_model_with_other_tokens_is_refused(tiny_folder, own_folder):
    config = {"model": own_folder, "num_speculative_tokens": 2}
    path = own_folder / "tokenizer.json"
    path.write_text(path.read_text().replace('"hello"', '"howdy"'))
    with pytest.raises(DraftMismatchError, match="its tokenizer has 'howdy' as token"):
        open_with_draft(tiny_folder, config)
    path.unlink()
    edit_json(own_folder / "config.json", vocab_size=5000)
    with pytest.raises(DraftMismatchError, match="its vocab_size is 5000"):
        open_with_draft(tiny_folder, config)


def test_a_small_model_may_have_a_tied_head_and_a_padded_vocabulary(tiny_folder, tmp_path):
    make_reference("qwen3", tie_word_embeddings=True, vocab_size=320).save_pretrained(tmp_path)
    checkpoint, _ = open_with_draft(tiny_folder, {"model": tmp_path, "num_speculative_tokens": 2})
    tensors = read_draft(checkpoint)
    assert tensors["draft.lm.model.embed_tokens.weight"].shape == (320, 48)
    assert not any("lm_head" in name for name in tensors)


def test_a_draft_that_cannot_be_split_like_its_target_is_named(tiny_folder, tmp_path):
    make_reference("llama", num_attention_heads=3, num_key_value_heads=3).save_pretrained(tmp_path)
    with pytest.raises(InvalidArgumentError, match="with this draft, tensor_parallel_size=2"):
        open_with_draft(tiny_folder, {"model": tmp_path, "num_speculative_tokens": 2}, 2)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"method": "mtp"}, "declares no MTP head"),
        ({"method": "eagle3"}, "has no eagle3 draft"),
        ({"model": "/no/such/draft"}, "there is no folder"),
    ],
)
def test_a_missing_draft_is_an_error_but_only_a_notice_in_a_server(
    tiny_folder, caplog, config, cause
):
    with pytest.raises(CheckpointError, match=cause):
        open_with_draft(tiny_folder, config)
    assert open_with_draft(tiny_folder, config, _needs_draft=False)[0].model.proposer is None
    [line] = caplog.messages
    assert line.startswith("speculative decoding is off")
    assert cause in line


def test_a_field_without_effect_and_synthetic_acceptance_each_get_a_line(tiny_folder, caplog):
    config = {"method": "ngram", "num_speculative_tokens": 2, "draft_tensor_parallel_size": 1}
    config |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}
    assert open_with_draft(tiny_folder, config)[1].synthetic_rates == (1, 0)
    ignored, synthetic = caplog.messages
    assert ignored.startswith("draft_tensor_parallel_size in speculative_config has no effect")
    assert "the text is wrong" in synthetic
