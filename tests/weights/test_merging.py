"""Adapters merged into an engine's weights, by `update_weights` or from the start, against PEFT."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from flax import nnx

from jaxllm import CheckpointError, EngineError, InvalidArgumentError, WeightsMissingError
from jaxllm.cli import main
from jaxllm.files.adapters.reading import read_adapter
from jaxllm.files.tensors import ALL_ROWS
from tests.support.adapters import KINDS, assert_same_model, make_adapter
from tests.support.engine import held_tensors
from tests.support.families import make_reference, make_variant
from tests.support.folders import open_checkpoint, open_files
from tests.support.formats import PUBLISHED_FORMATS, save_in_format
from tests.support.helpers import (
    assert_matches,
    assert_nothing_compiles,
    assert_same_logits,
    edit_json,
    failing_transfer,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    small_engine,
)
from tests.support.scripted import save_tokenizer
from tests.support.training import load

VARIANT, CONFIG = "qwen3_5_moe", "adapter_config.json"
PROMPTS = random_prompts(20, 3)
BASE, TRAINED = (make_variant(VARIANT, seed) for seed in (0, 1))


def assert_answers_as(llm, model):
    assert_matches(generate(llm, PROMPTS, greedy(3)), partial(reference_logprobs, model))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("merging")
    BASE.save_pretrained(root / "base")  # with each expert apart
    TRAINED.save_pretrained(root / "trained", save_original_format=False)
    BASE.name_or_path = str(root / "base")
    return root


@pytest.fixture(scope="module")
def wide(root):
    return make_adapter(BASE, root / "wide", kinds=KINDS)


@pytest.fixture(scope="module")
def narrow(root):
    fields = {"target_modules": ["q_proj", "in_proj_z"], "modules_to_save": ["lm_head"]}
    return make_adapter(BASE, root / "narrow", seed=1, use_dora=True, **fields)


@pytest.fixture(scope="module")
def shared_llm(root):
    """With few buckets, since a test warms it up."""
    with small_engine(root / "base", max_num_seqs=1, max_num_batched_tokens=16) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm, root):
    shared_llm.update_weights(root / "base")
    return shared_llm


@pytest.mark.slow
def test_an_adapter_replaces_the_one_before(llm, root, wide, narrow, caplog):
    llm.warm_up()
    steps = [("wide", wide), ("wide", wide), ("narrow", narrow), ("wide", wide)]
    with assert_nothing_compiles(caplog):
        for name, model in steps:
            llm.update_weights(root / name)
            assert_answers_as(llm, model)
        for model in (narrow, narrow):
            llm.update_weights(model)
            assert_answers_as(llm, model)


@pytest.mark.parametrize("level", [1, 2])
def test_while_asleep_and_through_sleep(llm, root, wide, narrow, level):
    llm.update_weights(root / "wide")
    llm.sleep(level)
    llm.wake_up()
    assert_answers_as(llm, wide)
    llm.sleep(level)
    llm.update_weights(root / "narrow")
    llm.wake_up()
    assert_answers_as(llm, narrow)


def test_the_base_is_the_latest_that_was_given(llm, root, wide):
    first, second = (make_adapter(TRAINED, seed=seed, kinds=KINDS) for seed in (1, 2))
    naming = open_checkpoint(root / "base").naming
    for base in (root / "trained", TRAINED):  # no file holds the second
        llm.update_weights(root / "wide")
        llm.update_weights(base)
        llm.update_weights((first.state_dict(), first.peft_config["default"]))
        llm.sleep(1)
        llm.update_weights(read_adapter(second, naming))
        llm.wake_up()
        assert_answers_as(llm, second)


def test_a_failed_merge_can_be_repeated(llm, root, wide):
    with failing_transfer(9), pytest.raises(EngineError):
        llm.update_weights(root / "wide")
    with pytest.raises(WeightsMissingError):
        generate(llm, PROMPTS)
    llm.update_weights(root / "wide")
    assert_answers_as(llm, wide)


def test_a_base_whose_files_are_gone(llm, root, wide, narrow, tmp_path):
    for name in ("before", "after"):
        llm.update_weights(shutil.copytree(root / "base", tmp_path / name))
        if name == "before":
            shutil.rmtree(tmp_path / name)
        llm.update_weights(root / "wide")
        assert_answers_as(llm, wide)
    shutil.rmtree(tmp_path / "after")
    with pytest.raises(WeightsMissingError, match="cannot be taken out again"):
        llm.update_weights(root / "narrow")
    assert_answers_as(llm, wide)


@pytest.mark.slow
def test_an_nnx_module_brings_its_base_and_a_state_does_not(llm, root):
    module, small = load(root / "trained"), nnx.initializers.normal(0.1)
    attention = module.model.layers[1].self_attn
    sizes = attention.o_proj.in_size, 2, attention.o_proj.out_size
    attention.o_proj = nnx.LoRA(
        *sizes, base_module=attention.o_proj, b_initializer=small, rngs=nnx.Rngs(0)
    )
    delta = torch.tensor(np.array(attention.o_proj.lora_a[...] @ attention.o_proj.lora_b[...])).T
    for seed, given in enumerate((nnx.state(module, nnx.LoRAParam), module)):
        expected = make_variant(VARIANT, seed)
        expected.model.layers[1].self_attn.o_proj.weight.data += delta
        llm.update_weights(given)
        assert_answers_as(llm, expected)


@pytest.mark.slow
def test_an_adapters_folder_is_a_model_on_two_devices(root, wide, narrow, tmp_path):
    folder = shutil.copytree(root / "wide", tmp_path / "adapter")
    with small_engine(folder, tensor_parallel_size=2) as llm:
        llm.sleep(2)
        llm.wake_up()
        assert_answers_as(llm, wide)
        llm.save_checkpoint(tmp_path / "saved")
        shutil.copytree(root / "narrow", folder, dirs_exist_ok=True)  # training goes on
        llm.update_weights(folder)
        assert_answers_as(llm, narrow)
    assert_same_logits(tmp_path / "saved", wide)


@pytest.fixture
def adapter_folder(tiny_folder, tmp_path):
    reference = make_reference("llama")
    reference.name_or_path = str(tiny_folder)
    return tmp_path / "adapter", make_adapter(reference, tmp_path / "adapter")


@pytest.mark.slow
def test_it_loads_as_a_module_and_converts(adapter_folder, tiny_folder, tmp_path):
    folder, model = adapter_folder
    assert_same_logits(folder, model)
    main(["convert", str(folder), str(tmp_path / "orbax")])
    main(["convert", str(tiny_folder), str(tmp_path / "base")])
    from_orbax = open_files(folder, hf_overrides={"base_model_name_or_path": tmp_path / "base"})
    assert from_orbax == open_files(folder)
    main(["convert", str(tmp_path / "orbax"), str(tmp_path / "plain")])
    assert open_files(tmp_path / "plain") == open_files(folder)
    assert_same_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain"), model)


def test_with_batch_invariance_a_merge_does_not_depend_on_how_blas_parts_it(root, wide):
    """Its threads part a product too, and their number differs between processes."""
    usual, exact = (
        open_checkpoint(root / "wide", batch_invariant=x).open_tensors(0).tensors
        for x in (False, True)
    )
    merged = {name: x for name, x in exact.items() if x.unmerged and x.reads_in_parts}
    assert any("experts" in name for name in merged)
    for name, tensor in merged.items():
        whole = tensor.read(ALL_ROWS)
        np.testing.assert_allclose(whole, usual[name].read(ALL_ROWS), atol=1e-6)
        for rows in slice(1), slice(1, 4), slice(3, None):
            np.testing.assert_array_equal(tensor.read(rows), whole[rows])


@pytest.mark.slow
def test_with_batch_invariance_engines_updates_and_modules_merge_alike(adapter_folder, tiny_folder):
    folder = adapter_folder[0]
    tensors = open_checkpoint(folder, batch_invariant=True).open_tensors(0).tensors
    expected = {name: x.read(ALL_ROWS) for name, x in tensors.items()}
    with small_engine(folder, batch_invariant=True) as llm:
        np.testing.assert_equal(held_tensors(llm), expected)
        llm.update_weights(tiny_folder)
        llm.update_weights(folder)
        np.testing.assert_equal(held_tensors(llm), expected)
    weight = load(folder, batch_invariant=True).model.layers[0].mlp.up_proj.weight
    np.testing.assert_array_equal(weight[...], expected["model.layers.0.mlp.up_proj.weight"])


def test_its_own_tokenizer_and_template_come_first(adapter_folder, tiny_folder, tmp_path):
    folder, base = adapter_folder[0], open_files(tiny_folder)
    assert open_files(folder)[1:] == base[1:]
    save_tokenizer(folder)
    edit_json(folder / "tokenizer.json", post_processor=None)
    edit_json(folder / "tokenizer_config.json", chat_template=..., eos_token="<pad>")
    opened = open_files(folder)
    assert (opened.text_ids, opened.chat_ids) == (base.text_ids[1:], base.chat_ids)
    assert opened.eos_ids != base.eos_ids
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    assert open_files(folder).chat_ids == {"default": base.text_ids[1:3]}


def test_finding_the_base(adapter_folder, tiny_folder, own_folder):
    folder, expected = adapter_folder[0], open_files(adapter_folder[0])
    shutil.copy(tiny_folder / "config.json", folder)  # as Axolotl does
    for base, message in ((None, "has no base_model"), ("/gone", "no folder '/gone'")):
        edit_json(folder / CONFIG, base_model_name_or_path=base)
        with pytest.raises(CheckpointError, match=f"{message}.*Name its base with hf_overrides"):
            open_files(folder)
    assert open_files(folder, hf_overrides={"base_model_name_or_path": own_folder}) == expected
    edit_json(folder / CONFIG, base_model_name_or_path=str(own_folder))
    edit_json(own_folder / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(CheckpointError, match=r"the base of the adapter.*bitsandbytes"):
        open_files(folder)
    shutil.copy(tiny_folder / "model.safetensors", folder)  # it is now a model that was merged
    assert open_files(tiny_folder).tensors == {
        name: x.read(slice(None)).tobytes()
        for name, x in open_checkpoint(folder).open_tensors(0).tensors.items()
    }


@pytest.mark.slow
def test_quantized_matrices_and_tied_heads_are_refused(tmp_path):
    reference, _ = save_in_format(tmp_path / "base", *PUBLISHED_FORMATS["gptq-qwen2"])
    reference.name_or_path, folder = str(tmp_path / "base"), tmp_path / "adapter"
    make_adapter(reference, folder)
    with small_engine(tmp_path / "base") as llm:
        for merge in (small_engine, llm.update_weights):
            with pytest.raises(CheckpointError, match="cannot be merged into quantized matrices"):
                merge(folder)
        with pytest.raises(InvalidArgumentError, match="but this model ties them"):
            llm.update_weights(make_adapter(reference, kinds=["head"]))
        assert llm.get_weight_version() == "default"


@pytest.mark.slow
def test_unquantized_matrices_of_a_quantized_model_are_merged(tmp_path):
    reference, _ = save_in_format(tmp_path / "base", *PUBLISHED_FORMATS["mxfp4"])
    reference.name_or_path = str(tmp_path / "base")
    assert_same_logits(tmp_path / "adapter", make_adapter(reference, tmp_path / "adapter"))


def test_fp8_is_made_of_the_sums(adapter_folder):
    folder, model = adapter_folder
    name = "model.layers.0.mlp.up_proj.weight"
    tensor = open_checkpoint(folder, quantization="fp8").open_tensors(0).writes[name]
    assert tensor.unquantized
    expected = model.merge_and_unload().state_dict()[name]
    np.testing.assert_allclose(tensor.read(slice(None)), expected, atol=1e-6)
