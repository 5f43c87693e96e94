"""PEFT's folders, read and merged on the host, against what PEFT itself computes."""

import copy
import dataclasses
import json
import re

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from jaxllm import CheckpointError
from jaxllm.files.adapters import config as adapter_config
from jaxllm.files.adapters.reading import read_adapter
from jaxllm.files.storage.stamps import stamp_files
from jaxllm.files.tensors import ALL_ROWS, stack_experts
from tests.support.adapters import (
    KINDS,
    assert_same_model,
    make_adapter,
    with_matrices,
    with_weights,
)
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import VARIANTS, make_reference, make_variant
from tests.support.folders import open_checkpoint, open_files
from tests.support.helpers import edit_json

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
SAMPLE = [
    *("qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_moe-wrapped", "nemotron_h-wrapped"),
    *("gemma4-small-wrapped", "gpt_oss", "llama4-wrapped"),
]


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    """A variant's model, its folder, and its `Naming`."""
    made = {}

    def make(variant, **fields):
        if (key := (variant, *fields.items())) not in made:
            folder, (model_type, own) = tmp_path_factory.mktemp("base"), VARIANTS[variant]
            reference = make_reference(model_type, **own | fields)
            reference.save_pretrained(folder)
            reference.name_or_path = str(folder)
            made[key] = reference, open_checkpoint(folder).naming
        return made[key]

    return make


def merged_into(reference, folder):
    checkpoint = open_checkpoint(folder)
    naming, tensors = checkpoint.naming, checkpoint.open_tensors(0).tensors
    weights = {}
    for name in naming.shapes:
        tensor = tensors.get(name) or stack_experts(name, tensors, naming)
        spans = [slice(1), slice(1, None)] if tensor.shape and tensor.reads_in_parts else []
        weights[name] = (
            np.concatenate(list(map(tensor.read, spans))) if spans else tensor.read(ALL_ROWS)
        )
    return with_weights(reference, weights)


def assert_read_and_merged(folder, reference, naming, expected):
    assert_same_model(with_matrices(reference, read_adapter(folder, naming)), expected)
    assert_same_model(merged_into(reference, folder), expected)


def edit_tensors(folder, change):
    tensors = change(load_file(folder / WEIGHTS))
    save_file(
        {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()},
        folder / WEIGHTS,
    )


@pytest.mark.parametrize("variant", VARIANTS if IS_EXHAUSTIVE else SAMPLE)
def test_every_matrix_of_every_family(variant, base_of, tmp_path):
    reference, naming = base_of(variant)
    patterns = {
        "rank_pattern": {"down_proj": 3, r".*\.1\..*[qv]_proj": 7, "gate.weight": 2},
        "alpha_pattern": {"gate_up_proj": 9, "lm_head": 2, r"^model.*\.0\..*": 3},
    }
    dora = {"kinds": ("projections", "embedding", "head"), "use_dora": True, "use_rslora": True}
    for fields in (dora, {"kinds": KINDS, **patterns}):
        assert_read_and_merged(
            tmp_path, reference, naming, make_adapter(reference, tmp_path, **fields)
        )
    assert read_adapter(tmp_path, naming).matrices.keys() >= {
        path for path in naming.targets if "mixer.out_proj" not in path
    }


@pytest.mark.parametrize("stack", ["gate_up_proj", "down_proj"])
@pytest.mark.parametrize(
    ("variant", "square"),
    [("qwen3_moe", {"moe_intermediate_size": 48}), ("llama4", {"intermediate_size": 48})],
)
def test_one_stack_of_experts_alone(variant, square, stack, base_of, tmp_path):
    reference, naming = base_of(variant, **square)
    model = make_adapter(
        reference, tmp_path, target_modules=[], target_parameters=[f"experts.{stack}"]
    )
    assert_read_and_merged(tmp_path, reference, naming, model)
    edit_json(tmp_path / CONFIG, target_parameters=None)
    with pytest.raises(CheckpointError, match="do not match target_parameters"):
        read_adapter(tmp_path, naming)


@pytest.mark.parametrize("width", [20, 48])
def test_stacks_from_before_peft_knew_their_order(width, base_of, tmp_path):
    reference, naming = base_of("qwen3_moe", moe_intermediate_size=width)
    older = copy.deepcopy(reference)
    for module in older.modules():  # PEFT then computes as 0.18 did
        module.is_transposed = True
    model = make_adapter(older, tmp_path, kinds=["experts"])
    for module in model.modules():
        module.is_transposed = False
    edit_json(tmp_path / CONFIG, peft_version="0.18.1")
    assert_read_and_merged(tmp_path, reference, naming, model)


def test_unsloths_layouts_of_experts(base_of, tmp_path):
    reference, naming = base_of("qwen3_moe")
    model = make_adapter(reference, tmp_path, kinds=["experts"])
    edit_json(tmp_path / CONFIG, auto_mapping={"unsloth_fixed": True}, unsloth_load_in_4bit=True)
    with pytest.raises(CheckpointError, match="Set lora_B_layout"):
        read_adapter(tmp_path, naming)
    edit_json(tmp_path / CONFIG, lora_B_layout="rank_major")
    assert_read_and_merged(tmp_path, reference, naming, model)

    def group(name, x):
        return x.unflatten(1, (4, 6)).mT.flatten(1) if "lora_B" in name else x

    edit_tensors(tmp_path, lambda tensors: {name: group(name, x) for name, x in tensors.items()})
    edit_json(tmp_path / CONFIG, lora_B_layout="grouped_by_expert")
    assert_read_and_merged(tmp_path, reference, naming, model)


class ExpertsApart(torch.nn.Module):
    """As transformers 4 had them, and without a prefix that PEFT would convert."""

    def __init__(self, gate_up, down):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Module() for _ in down)
        for expert, *own in zip(self.experts, *gate_up.chunk(2, dim=1), down, strict=True):
            for name, weight in zip(("gate_proj", "up_proj", "down_proj"), own, strict=True):
                expert.add_module(name, torch.nn.Linear(*weight.shape[::-1], bias=False))
                getattr(expert, name).weight.data = weight.detach().clone()


@pytest.mark.parametrize(
    "fields",
    [
        {"target_modules": ["gate_proj", "up_proj", "down_proj"], "use_dora": True},
        {
            "target_modules": r".*\.[0-3]\.(up|down)_proj|.*2.gate_proj",
            "rank_pattern": {"2.up_proj": 7},
        },
    ],
)
def test_experts_with_modules_of_their_own(fields, base_of, tmp_path):
    reference, naming = base_of("qwen3_moe")
    expected = copy.deepcopy(reference)
    stacked = expected.model.layers[1].mlp.experts
    model = make_adapter(ExpertsApart(stacked.gate_up_proj, stacked.down_proj), tmp_path, **fields)
    experts = model.merge_and_unload().experts
    gate_up = [torch.cat([x.gate_proj.weight, x.up_proj.weight]) for x in experts]
    stacked.gate_up_proj.data = torch.stack(gate_up)
    stacked.down_proj.data = torch.stack([x.down_proj.weight for x in experts])
    prefix = "base_model.model.", "model.layers.1.mlp."  # prime-rl saves no prefix
    edit_tensors(tmp_path, lambda tensors: {k.replace(*prefix): x for k, x in tensors.items()})
    edit_json(tmp_path / CONFIG, base_model_name_or_path=reference.name_or_path)
    assert_read_and_merged(tmp_path, reference, naming, expected)
    with pytest.raises(CheckpointError, match="gate and up may add up, but max_lora_rank is 7"):
        read_adapter(tmp_path, naming, max_rank=7)


@pytest.mark.parametrize(
    ("variant", "old", "new"),
    [
        ("gemma3-wrapped", "model.language_model.", "language_model.model."),  # transformers 4
        ("gemma3-wrapped", "model.language_model.", "model."),  # trained without the wrapper
        ("nemotron_h", "model.layers.", "backbone.layers."),  # NVIDIA's own code
        ("qwen3", "model.layers.", "layers."),  # trained without a head
    ],
)
def test_other_names_for_the_same_model(variant, old, new, base_of, tmp_path):
    reference, naming = base_of(variant)
    model = make_adapter(reference, tmp_path)
    old, new = (f"base_model.model.{x}" for x in (old, new))
    assert all(name.startswith(old) for name in load_file(tmp_path / WEIGHTS))
    edit_tensors(tmp_path, lambda tensors: {k.replace(old, new): x for k, x in tensors.items()})
    assert_read_and_merged(tmp_path, reference, naming, model)


@pytest.mark.parametrize(
    "variant",
    [x for x in VARIANTS if x.endswith("wrapped")] if IS_EXHAUSTIVE else ["mistral-wrapped"],
)
def test_a_towers_adapters_are_left_out_with_a_warning(variant, base_of, tmp_path, caplog):
    reference, naming = base_of(variant)
    modules = (name for name, x in reference.named_modules() if type(x) is torch.nn.Linear)
    names = [name for name in modules if not name.endswith("out_proj")]
    model = make_adapter(reference, tmp_path, target_modules=names)
    assert_read_and_merged(tmp_path, reference, naming, model)
    assert "left out, since no text passes through them" in caplog.text
    make_adapter(reference, tmp_path, target_modules=[x for x in names if re.search("vis", x)])
    with pytest.raises(CheckpointError, match="are adapted, which no text passes through"):
        read_adapter(tmp_path, naming)


@pytest.mark.parametrize(
    ("variant", "fields", "is_tied"),
    [
        ("llama", {"bias": "all"}, False),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}, False),
        ("qwen3", {"modules_to_save": ["norm"]}, True),
        ("qwen3", {"modules_to_save": ["lm_head"]}, False),
        ("qwen3", {"modules_to_save": ["embed_tokens"]}, False),
        ("qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
)
def test_whole_tensors_are_merged_and_otherwise_refused(
    variant, fields, is_tied, base_of, tmp_path
):
    reference, naming = base_of(variant)
    model = make_adapter(reference, tmp_path, **fields)
    assert_same_model(merged_into(reference, tmp_path), model)
    assert bool(open_checkpoint(tmp_path).naming.tied) == is_tied
    with pytest.raises(CheckpointError, match=r"it replaces '.* whole.*Merge it"):
        read_adapter(tmp_path, naming)


def test_a_head_stays_tied_if_its_adapter_is(base_of, tmp_path):
    reference, naming = base_of("qwen3")
    model = make_adapter(reference, target_modules=["embed_tokens"], ensure_weight_tying=True)
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    assert_read_and_merged(tmp_path, reference, naming, model)
    assert open_checkpoint(tmp_path).naming.tied


@pytest.mark.parametrize("variant", ["llama", "qwen3"])
def test_added_tokens(variant, base_of, tmp_path):
    reference, naming = base_of(variant)
    grown = copy.deepcopy(reference)
    grown.resize_token_embeddings(304, mean_resizing=False)
    model = make_adapter(grown, tmp_path)
    assert_same_model(merged_into(grown, tmp_path), model)
    with pytest.raises(CheckpointError, match=r"\(304, 48\).*If tokens were added"):
        read_adapter(tmp_path, naming)


@pytest.fixture
def folder(base_of, tmp_path):
    make_adapter(base_of("qwen3")[0], tmp_path, target_modules=["q_proj"])
    return tmp_path


@pytest.fixture
def naming(base_of):
    return base_of("qwen3")[1]


@pytest.mark.parametrize(
    "dtype", ["float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
)
def test_any_float(dtype, folder, naming):
    edit_tensors(
        folder, lambda tensors: {k: x.to(getattr(torch, dtype)) for k, x in tensors.items()}
    )
    a = read_adapter(folder, naming).matrices["model.layers.0.self_attn.q_proj"].a
    assert a.dtype.name == (dtype if dtype.endswith("16") else "float32")
    np.testing.assert_array_equal(a, load_file(folder / WEIGHTS)[f"{Q}.lora_A.weight"].float())


def test_the_digest_follows_the_content(folder, naming):
    digests = [read_adapter(folder, naming).digest]
    edit_json(folder / CONFIG, lora_dropout=0.5, r=4.0, new_and_off=False, task_type="CAUSAL_LM")
    assert read_adapter(str(folder), naming).digest == digests[0]
    edit_json(folder / CONFIG, lora_alpha=7)
    digests.append(read_adapter(folder, naming).digest)
    edit_tensors(folder, lambda x: x | {f"{Q}.lora_B.weight": x[f"{Q}.lora_B.weight"].flip(0)})
    assert len({*digests, read_adapter(folder, naming).digest}) == 3


def test_every_field_of_pefts_config_is_known():
    known = adapter_config.HONOURED | adapter_config.HARMLESS | adapter_config.REFUSED.keys()
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= known


@pytest.mark.parametrize(
    "fields",
    [
        *({"init_lora_weights": x} for x in ("gaussian", "orthogonal", "mica", "nora")),
        {"fan_in_fan_out": True},
        {"lora_dropout": 0.5},
        {"velora_config": {"num_groups": 2}},
        {"monteclora_config": {}},
        {"layers_to_transform": [1], "exclude_modules": ["k_proj"], "bias": "all"},
    ],
    ids=str,
)
def test_fields_that_only_steer_training(fields, base_of, tmp_path):
    reference, naming = base_of("qwen3")
    model = make_adapter(reference, tmp_path, target_modules=["q_proj", "k_proj"], **fields)
    assert_read_and_merged(tmp_path, reference, naming, model)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            ("init_lora_weights", x)
            for x in ("pissa_niter_4", "olora", "loftq", "corda", "lora_ga")
        ),
        *(("peft_type", "ADALORA"), ("task_type", "SEQ_CLS"), ("use_new_trick", True)),
        *(("lora_bias", True), ("use_qalora", True), ("trainable_token_indices", [0])),
        *(("layer_replication", [[0, 2]]), ("alora_invocation_tokens", [0])),
        *((name, {}) for name in ("use_bdlora", "arrow_config", "kasa_config")),
        *(("r", 5), ("r", 0), ("r", "4"), ("lora_alpha", None), ("lora_alpha", float("nan"))),
        *(("rank_pattern", {"(": 4}), ("rank_pattern", [4]), ("alpha_pattern", {"q_proj": "x"})),
        *(("use_dora", True), ("use_rslora", "no"), ("modules_to_save", "norm"), ("bias", 1)),
    ],
    ids=str,
)
def test_a_field_is_refused_by_name(name, value, folder, naming):
    edit_json(folder / CONFIG, **{name: value})
    with pytest.raises(CheckpointError, match=rf"the adapter '.*\b{name}\b"):
        read_adapter(folder, naming)
    with pytest.raises(CheckpointError, match=rf"the adapter '.*\b{name}\b"):
        open_files(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{Q}.lora_B.weight": None}, "has lora_A, but .* must have lora_A, lora_B"),
        ({f"{Q}.lora_A.weight": torch.ones(4, 64)}, "96 by 48 there. Was the adapter made for"),
        ({f"{Q}.lora_A.weight": torch.ones(())}, "96 by 48 there"),
        ({f"{Q}.lora_A.weight": torch.ones(4, 48).int()}, "int32, but must have only floats"),
        ({f"{Q}.lora_A.weight": torch.ones(4, 48).bool()}, "BOOL, but must have only floats"),
        ({f"{Q}.lora_A.weight": torch.ones(4, 48) / 0}, "not finite"),
        ({f"{Q}.lora_A.other.weight": torch.ones(4, 48)}, "has lora_A twice"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(96)}, "with use_dora=False"),
        ({f"{Q}.lora_B.bias": torch.ones(96)}, "lora_B"),
        ({Q.replace(".0.", ".2.") + ".lora_A.weight": torch.ones(4, 48)}, "no such projection"),
        ({"base_model.model.score.weight": torch.ones(2, 48)}, "'score.weight', which the model"),
    ],
)
def test_a_tensor_is_refused_by_name(changes, message, folder, naming):
    edit_tensors(folder, lambda old: {k: x for k, x in (old | changes).items() if x is not None})
    with pytest.raises(CheckpointError, match=message):
        read_adapter(folder, naming)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: (x / WEIGHTS).write_bytes((x / WEIGHTS).read_bytes()[:-9]), "is incomplete"),
        (lambda x: (x / WEIGHTS).write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda x: save_file({}, x / WEIGHTS), "no LoRA matrices, but no tensors at all"),
        (lambda x: (x / WEIGHTS).unlink(), f"has no {WEIGHTS}$"),
        (lambda x: (x / WEIGHTS).rename(x / "adapter_model.bin"), "is a pickle"),
        (lambda x: (x / CONFIG).write_text("{"), "as JSON"),
        (lambda x: (x / CONFIG).write_text(json.dumps([])), "must hold a JSON object"),
        (lambda x: (x / CONFIG).unlink(), f"has no {CONFIG}$"),
    ],
)
def test_a_damaged_folder(damage, message, folder, naming):
    damage(folder)
    with pytest.raises(CheckpointError, match=message):
        read_adapter(folder, naming)


def test_too_high_a_rank_is_refused_before_any_value_is_read(folder, naming, monkeypatch):
    monkeypatch.delattr("jaxllm.files.storage.safetensors_files.read_into")
    with pytest.raises(CheckpointError, match=r"rank 4 at .*q_proj, but max_lora_rank is 3"):
        read_adapter(folder, naming, max_rank=3)


def test_a_file_that_changes_while_it_is_read(folder, naming, monkeypatch):
    def stamp_and_change(paths):
        stamps = stamp_files(paths)
        edit_tensors(folder, lambda tensors: {name: -x for name, x in tensors.items()})
        return stamps

    monkeypatch.setattr("jaxllm.files.adapters.origins.stamp_files", stamp_and_change)
    with pytest.raises(CheckpointError, match="changed while it was read"):
        read_adapter(folder, naming)


def test_a_named_adapter_is_in_a_subfolder(base_of, naming, tmp_path):
    model = peft.get_peft_model(make_variant("qwen3"), peft.LoraConfig(), adapter_name="legal")
    model.save_pretrained(tmp_path)
    assert read_adapter(tmp_path / "legal", naming).rank == 8
    with pytest.raises(CheckpointError, match=f"Did you mean {tmp_path}/legal"):
        read_adapter(tmp_path, naming)
    with pytest.raises(CheckpointError, match="is a file; give the adapter's folder"):
        read_adapter(tmp_path / "legal" / WEIGHTS, naming)
