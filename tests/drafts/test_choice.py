"""Which method a config stands for, and which drafts are refused."""

import pytest

from jaxllm.errors import CheckpointError, InvalidArgumentError
from jaxllm.models.drafts.choice import default_num_drafts, has_native_head, method_of
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.inspect import kernel_obstacles, named_shapes
from jaxllm.models.splitting import split_model
from tests.drafts.common import build
from tests.drafts.shapes import ASSISTANT, DFLASH, EAGLE3, REAL_HEADS, SPECULATOR
from tests.support.configs import CONFIG_FILES, DRAFT_CONFIGS
from tests.support.real_widths import full_config

QWEN3, QWEN3_5, GEMMA4 = map(full_config, ["qwen3-8b", "qwen3.6-27b", "gemma-4-26b-a4b"])
NEMOTRON = full_config("nemotron-3-nano") | {"num_nextn_predict_layers": 1}
_GEMMA4_31B = full_config("gemma-4-12b") | {"hidden_size": 5376, "num_hidden_layers": 60}
# For the copies of published configs: the target, the method, and the residuals that it reads.
PUBLISHED = {
    "specforge--gpt-oss-20B-eagle3": (full_config("gpt-oss-20b"), "eagle3", (2, 12, 22)),
    "specforge--llama3-8B-eagle3": (full_config("llama-3.1-8b"), "eagle3", (2, 16, 29)),
    "specforge--qwen3-30B-A3B-eagle3.1": (full_config("qwen3-30b-a3b"), "eagle3", (2, 24, 45)),
    "specforge--qwen3-8b-dflash": (QWEN3, "dflash", (2, 10, 18, 26, 34)),
    "specforge--qwen3.6-27b-dflash": (QWEN3_5, "dflash", (2, 17, 32, 47, 62)),
    "RedHatAI--gemma-4-31B-it-speculator.eagle3.trimmed": (
        *(_GEMMA4_31B | {"layer_types": None}, "eagle3"),
        (2, 30, 57),
    ),
}


def inside(fields, section, **changes):
    return fields | {section: fields[section] | changes}


def trained_for(architecture):
    return inside(SPECULATOR, "speculators_config", verifier={"architectures": [architecture]})


@pytest.mark.parametrize(
    ("fields", "method", "num_drafts"),
    [
        (EAGLE3, "eagle3", None),
        (EAGLE3 | {"architectures": ["LlamaForCausalLM"]}, "eagle3", None),
        (SPECULATOR, "eagle3", 3),
        (DFLASH, "dflash", 15),
        (DFLASH | {"sample_from_anchor": True}, "dflash", 16),
        (ASSISTANT, "mtp", 1),
        (QWEN3, "draft_model", None),
        (full_config("llama-3.1-8b"), "draft_model", None),
    ],
)
def test_a_config_gives_its_method_and_its_number_of_drafts(fields, method, num_drafts):
    assert method_of(HFConfig(fields)) == method
    assert default_num_drafts(method, HFConfig(QWEN3), HFConfig(fields)) == num_drafts


@pytest.mark.parametrize(
    ("fields", "title"),
    [
        ({"architectures": ["DSparkDraftModel"]}, "DSpark"),
        ({"architectures": ["DFlash2DraftModel"]}, "DFlash2"),
        ({"architectures": ["EagleLlamaForCausalLM"]}, "EAGLE-1"),
        ({"speculators_model_type": "peagle"}, "P-EAGLE"),
        ({"speculators_model_type": "mtp"}, "an MTP head"),
        ({"speculators_model_type": "novel"}, "another method"),
        ({"model_type": "medusa"}, "Medusa"),
    ],
)
def test_other_methods_are_refused_by_name(fields, title):
    with pytest.raises(CheckpointError, match=f"with {next(iter(fields))} .* is for {title}"):
        method_of(HFConfig(fields))


def test_a_config_says_whether_its_model_has_a_head():
    wrapped = CONFIG_FILES["like-qwen3.6-nvfp4"]["config.json"]
    for fields in (QWEN3_5, wrapped, NEMOTRON, full_config("qwen3-coder-next")):
        assert has_native_head(HFConfig(fields))
        assert default_num_drafts("mtp", HFConfig(fields), None) == 1
    for fields in (QWEN3, GEMMA4, full_config("nemotron-3-nano")):
        assert not has_native_head(HFConfig(fields))


REFUSED = {
    "model_type qwen3 has no MTP head": ("mtp", QWEN3, None),
    "mtp_num_hidden_layers must be 1": ("mtp", QWEN3_5 | {"mtp_num_hidden_layers": 2}, None),
    "mtp_use_dedicated_embeddings": ("mtp", QWEN3_5 | {"mtp_use_dedicated_embeddings": True}, None),
    "mtp_hybrid_override_pattern": ("mtp", NEMOTRON | {"mtp_hybrid_override_pattern": "M*"}, None),
    "eagle3 needs a model": ("eagle3", QWEN3, None),
    "method is dflash, but .* is for eagle3": ("dflash", QWEN3, EAGLE3),
    "hidden_size is 4096, but the target's hidden_size is 5120": ("eagle3", QWEN3_5, EAGLE3),
    "vocab_size is 151936, but .* is 128256": ("eagle3", full_config("llama-3.1-8b"), EAGLE3),
    "draft_vocab_size": ("eagle3", QWEN3, EAGLE3 | {"draft_vocab_size": 200_000}),
    "num_hidden_layers of 2": ("eagle3", QWEN3, EAGLE3 | {"num_hidden_layers": 2}),
    "parallel_drafting": ("eagle3", QWEN3, EAGLE3 | {"parallel_drafting": True}),
    "model_type must be": ("eagle3", QWEN3, EAGLE3 | {"model_type": "deepseek_v3"}),
    "36 layers, each of eagle_aux_hidden_state_layer_ids": (
        *("eagle3", QWEN3),
        SPECULATOR | {"eagle_aux_hidden_state_layer_ids": [2, 30, 57]},
    ),
    "a target of only 2 layers": ("eagle3", QWEN3 | {"num_hidden_layers": 2}, EAGLE3),
    "verifier.architectures": ("eagle3", QWEN3, trained_for("MistralForCausalLM")),
    "num_target_layers is 36": ("dflash", QWEN3 | {"num_hidden_layers": 40}, DFLASH),
    "num_speculative_tokens must be at most 2": ("dflash", QWEN3, DFLASH | {"block_size": 3}),
    "mask_token_id": ("dflash", QWEN3, inside(DFLASH, "dflash_config", mask_token_id=None)),
    "target_layer_ids": ("dflash", QWEN3, inside(DFLASH, "dflash_config", target_layer_ids=[36])),
    "markov_rank": ("dflash", QWEN3, inside(DFLASH, "dflash_config", markov_rank=256)),
    "only for Gemma 4, but the target's is qwen3": ("mtp", QWEN3, ASSISTANT),
    "backbone_hidden_size is 1536": ("mtp", GEMMA4, ASSISTANT | {"backbone_hidden_size": 1536}),
    "num_centroids": (
        *("mtp", GEMMA4),
        ASSISTANT | {"use_ordered_embeddings": True, "num_centroids": 1000},
    ),
    **{
        f"{name} is {value}, but": (
            "mtp",
            GEMMA4,
            inside(ASSISTANT, "text_config", **{name: value}),
        )
        for name, value in {
            "sliding_window": 512,
            "head_dim": 128,
            "global_head_dim": 256,
            "num_key_value_heads": 4,
            "num_global_key_value_heads": 1,
        }.items()
    },
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_draft_that_does_not_suit_its_target_is_refused_by_field(message):
    with pytest.raises(InvalidArgumentError, match=message):
        build(*REFUSED[message])


@pytest.mark.parametrize("architecture", ["Qwen3ForCausalLM", "LlamaForCausalLM"])
def test_a_draft_may_name_its_target_or_the_trainers_default(architecture):
    assert build("eagle3", QWEN3, trained_for(architecture))[1].residual_ids == (2, 18, 33)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_drafts_suit_their_targets(name):
    if name not in DRAFT_CONFIGS:
        pytest.skip("needs the copies of published configs")
    target, method, residual_ids = PUBLISHED[name]
    assert build(method, target, DRAFT_CONFIGS[name])[1].residual_ids == residual_ids


@pytest.mark.parametrize("name", REAL_HEADS)
def test_real_heads_divide_among_four_devices_and_keep_their_kernels(name):
    target, head = build(*REAL_HEADS[name])
    target.attach(head)
    part = split_model(target, 4).model
    assert not kernel_obstacles(part)
    whole, own = (sum(x.size for x in named_shapes(m).values()) for m in (head, part.proposer))
    assert own < 0.6 * whole
