"""Tensors and configs as their makers published them, which is not how transformers saves them."""

import json
import math
import re

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import jaxllm
from jaxllm import CheckpointError
from jaxllm.engine.requests.defaults import read_eos_ids
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.models.inspect import named_shapes
from tests.support.families import VARIANTS, make_reference, make_variant
from tests.support.helpers import assert_same_logits, edit_json
from tests.support.published import JUNK, save_as_published


def write_config(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))


def load(folder):
    return jaxllm.load_model(folder, dtype="float32", use_tqdm_on_load=False)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["qwen3_5_moe-wrapped", "gemma4-wrapped", "llama4-wrapped"])
@pytest.mark.parametrize("split", [False, True], ids=["stacked", "split"])
def test_experts_stacked_or_one_module_each(variant, split, tmp_path):
    reference = make_variant(variant)
    save_as_published(
        tmp_path, reference, split=split, extra=["mtp.fc.weight"] if "qwen" in variant else []
    )
    expected = {
        name.replace("language_model.", ""): x for name, x in reference.state_dict().items()
    }
    model = load(tmp_path)
    for name, value in named_shapes(model).items():
        np.testing.assert_array_equal(value, expected[name], err_msg=name)


def test_a_missing_or_doubled_expert_is_named(tmp_path):
    reference, file = make_variant("qwen3_next"), tmp_path / "model.safetensors"
    save_as_published(tmp_path, reference, split=True)
    tensors, experts = load_file(file), "model.layers.1.mlp.experts"
    save_file({k: x for k, x in tensors.items() if k != f"{experts}.4.up_proj.weight"}, file)
    with pytest.raises(CheckpointError, match=rf"lacks '{experts}\.4\.up_proj\.weight'$"):
        load(tmp_path)
    save_file(
        tensors | {f"{experts}.down_proj": reference.state_dict()[f"{experts}.down_proj"]}, file
    )
    with pytest.raises(CheckpointError, match="has both"):
        load(tmp_path)
    save_file(tensors | {f"{experts}.6.up_proj.weight": JUNK}, file)
    with pytest.raises(CheckpointError, match=r"experts\.6.*no place"):
        load(tmp_path)


def test_nemotron_omni(tmp_path):
    reference = make_variant("nemotron_h")
    fields = save_as_published(
        tmp_path,
        reference,
        lambda name: "language_model." + name.replace("model.", "backbone."),
        split=True,
        extra=["vision_model.radio_model.x", "mlp1.0.weight", "sound_encoder.encoder.x"],
    )
    del fields["layers_block_type"]
    fields |= {"hybrid_override_pattern": "ME*-", "time_step_limit": [0.0, math.inf]}
    name = "NemotronH_Nano_Omni_Reasoning_V3"
    wrapper = {"model_type": name, "architectures": [name], "eos_token_id": [11, 2]}
    write_config(tmp_path, wrapper | {"llm_config": fields | {"eos_token_id": 7}})
    assert_same_logits(tmp_path, reference)
    (tmp_path / "generation_config.json").unlink()
    options = {"dtype": "auto", "revision": None, "hf_overrides": None, "load_format": "auto"}
    assert read_eos_ids(Checkpoint(tmp_path, **options), None) == {2, 7, 11}


def test_gemma3_that_leaves_out_its_defaults(tmp_path):
    reference = make_variant("gemma3")
    fields = save_as_published(
        tmp_path, reference, "language_model.{}".format, extra=["vision_tower.x"]
    )
    sizes = {name: value for name, value in fields.items() if re.search("size|num_|_dim", name)}
    text = sizes | {"query_pre_attn_scalar": 11, "sliding_window": 21, "sliding_window_pattern": 2}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    write_config(tmp_path, {"model_type": "gemma3", "text_config": text})
    assert_same_logits(tmp_path, reference)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gemma4", "gemma4-small"])
def test_gemma4_with_global_head_sizes_and_the_unused_keys_of_layers_that_share(variant, tmp_path):
    reference = make_variant(variant)
    unused = [f"model.layers.4.self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")]
    save_as_published(tmp_path, reference, extra=unused if variant == "gemma4-small" else [])
    published = {"global_head_dim": 32, "num_global_key_value_heads": 1, "per_layer_config": ...}
    edit_json(tmp_path / "config.json", **published)
    assert_same_logits(tmp_path, reference)


def test_llama4_with_an_empty_list_of_rope_layers(tmp_path):
    reference = make_variant("llama4")
    save_as_published(tmp_path, reference)
    published = {"no_rope_layers": [], "attn_temperature_tuning": 4}
    edit_json(tmp_path / "config.json", **published, layer_types=..., moe_layers=...)
    assert_same_logits(tmp_path, reference)


def test_mistral_small_3_beside_mistrals_own_layout(tmp_path):
    """Its config has transformers 4's spelling, and leaves out that the head is not tied."""
    reference = make_variant("mistral-wrapped")
    reference.save_pretrained(tmp_path, max_shard_size="40KB")
    names = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert {name.partition(".")[0] for name in names} == {
        *("language_model", "vision_tower", "multi_modal_projector")
    }
    save_file({"tok_embeddings.weight": JUNK}, tmp_path / "consolidated.safetensors")
    (tmp_path / "params.json").write_text("{}")
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    text["rope_theta"] = text.pop("rope_parameters")["rope_theta"]
    del text["tie_word_embeddings"]
    edit_json(tmp_path / "config.json", text_config=text, tie_word_embeddings=...)
    assert_same_logits(tmp_path, reference)


def test_ministral_3_whose_language_model_alone_ties_the_head(tmp_path):
    reference = make_reference("ministral3", **VARIANTS["ministral3"][1], tie_word_embeddings=True)
    fields = save_as_published(
        tmp_path,
        reference,
        lambda name: name.replace("lm_head", "model.embed_tokens").replace(
            ".", ".language_model.", 1
        ),
        extra=["model.vision_tower.x", "model.multi_modal_projector.x"],
    )
    write_config(tmp_path, {"model_type": "mistral3", "text_config": fields})
    assert_same_logits(tmp_path, reference)


def test_gemma4_12b_with_the_fields_of_its_relatives(tmp_path):
    reference = make_variant("gemma4_unified-wrapped")
    fields = save_as_published(tmp_path, reference, extra=["model.vision_embedder.pos_embedding"])
    text = fields["text_config"] | {"global_head_dim": 32, "num_global_key_value_heads": 1}
    del text["per_layer_config"]
    text |= {"num_experts": None, "vocab_size_per_layer_input": 262_144}
    edit_json(tmp_path / "config.json", text_config=text)
    assert_same_logits(tmp_path, reference)
