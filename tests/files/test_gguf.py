"""GGUF files, against transformers on the same weights and against the `gguf` package."""

import os
import struct
from functools import partial

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from jaxllm import LLM, load_model
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.requests.defaults import read_generation_defaults
from jaxllm.errors import CheckpointError
from jaxllm.files.contents.tokenizer_files import read_chat_templates
from jaxllm.files.export.convert import convert
from jaxllm.files.gguf import blocks, tensors
from jaxllm.files.opening import find_folder, stored_tensors
from jaxllm.files.tensors import ALL_ROWS
from tests.support.families import LLAMA3_ROPE, MINISTRAL3_ROPE, make_reference
from tests.support.gguf_files import write_gguf
from tests.support.helpers import (
    assert_matches,
    assert_same_logits,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    small_engine,
    tokens_of,
)
from tests.support.scripted import TEMPLATE, byte_ids, ids

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
_AS_DEVSTRAL_123B = {"beta_fast": 4.0, "mscale_all_dim": 0.0, "llama_4_scaling_beta": 0.0}
_MODELS = {
    "llama3-biases": {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "llama-linear": {"rope_parameters": {"rope_type": "linear", "factor": 2.5}},
    "ministral3-scaled": {"rope_parameters": MINISTRAL3_ROPE},
    "ministral3-unscaled": {"rope_parameters": MINISTRAL3_ROPE | _AS_DEVSTRAL_123B},
    "qwen3-yarn-tied": {"rope_parameters": _YARN | {"beta_fast": 8.0}, "tie_word_embeddings": True},
}
# From the format's specification: the fields of a block in order, and how many each has.
_FIELDS = {
    Type.Q8_0: {"d": 1, "qs": 32},
    Type.Q4_0: {"d": 1, "qs": 16},
    Type.Q4_1: {"d": 1, "m": 1, "qs": 16},
    Type.Q5_0: {"d": 1, "qh": 4, "qs": 16},
    Type.Q5_1: {"d": 1, "m": 1, "qh": 4, "qs": 16},
    Type.Q2_K: {"scales": 16, "qs": 64, "d": 1, "dmin": 1},
    Type.Q3_K: {"qs": 32 + 64, "scales": 12, "d": 1},
    Type.IQ4_NL: {"d": 1, "qs": 16},
    Type.IQ4_XS: {"d": 1, "scales": 2 + 4, "qs": 128},
    Type.Q4_K: {"d": 1, "dmin": 1, "scales": 12, "qs": 128},
    Type.Q5_K: {"d": 1, "dmin": 1, "scales": 12, "qh": 32, "qs": 128},
    Type.Q6_K: {"ql": 128, "qh": 64, "scales": 16, "d": 1},
}
_SIGNED_FIELDS = ("q8_0_qs", "q6_k_scales")
_CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    """Its query and key matrices have two of the largest blocks in a row."""
    folder = tmp_path_factory.mktemp("wide")
    make_reference(
        "llama", hidden_size=512, num_attention_heads=4, num_hidden_layers=1
    ).save_pretrained(folder)
    return folder


def _read_all(path):
    return {x.name: x.read(ALL_ROWS) for x in stored_tensors(find_folder(path))[0]}


def _assert_refused(path, message):
    with pytest.raises(CheckpointError, match=message):
        load_model(path, use_tqdm_on_load=False)


@pytest.mark.parametrize("name", _MODELS)
def test_logits_match_transformers(name, tmp_path, path):
    model_type = "llama" if name.startswith("llama") else name.partition("-")[0]
    reference = make_reference(model_type, num_hidden_layers=1, **_MODELS[name])
    reference.save_pretrained(tmp_path)
    write_gguf(tmp_path, path)
    assert_same_logits(path, reference)


def test_qwen2_with_plain_biases_on_quantized_matrices(tmp_path, path):
    reference = make_reference("qwen2", num_hidden_layers=1, hidden_size=96, intermediate_size=64)
    reference.save_pretrained(tmp_path)
    sizes = ["attention.key_length", "attention.value_length", "rope.dimension_count"]
    absent = {f"qwen2.{name}": None for name in sizes}  # as in Qwen's files
    exact = write_gguf(tmp_path, path, lambda name: Type.Q5_0, metadata=absent)
    reference.load_state_dict({name: torch.tensor(x) for name, x in exact.items()})
    assert_same_logits(path, reference)


def test_a_mistral3_file_without_yarn_has_plain_rope(tmp_path, path):
    """Mistral Small 3 shares that architecture's name with Ministral 3."""
    plain = MINISTRAL3_ROPE | {"rope_type": "default", "llama_4_scaling_beta": 0.0}
    reference = make_reference("ministral3", num_hidden_layers=1, rope_parameters=plain)
    reference.save_pretrained(tmp_path)
    write_gguf(tmp_path, path, metadata={"mistral3.attention.temperature_scale": None})
    assert_same_logits(path, reference)


def test_an_engine_chats_wakes_updates_and_saves(tiny_folder, tmp_path, path):
    write_gguf(tiny_folder, path, metadata={"tokenizer.ggml.eot_token_id": ids("<eot>")[0]})
    other, other_path = make_reference("llama", seed=1), tmp_path / "other.gguf"
    other.save_pretrained(tmp_path / "other")
    write_gguf(tmp_path / "other", other_path)
    prompts, params = random_prompts(9), greedy(4, ignore_eos=True)
    with small_engine(path, skip_tokenizer_init=False) as llm:
        [chat] = llm.chat(_CHAT, params, use_tqdm=False)
        assert chat.prompt_token_ids == byte_ids("<s>[user]hi<eot>[assistant]")
        assert_matches([chat], partial(reference_logprobs, make_reference("llama")))
        with pytest.raises(ValueError, match="is read from GGUF, which has no image tower"):
            generate(llm, {"prompt": "a", "multi_modal_data": {"image": b"a"}})
        llm.sleep(2)
        llm.wake_up()
        assert tokens_of(llm.chat(_CHAT, params, use_tqdm=False)) == tokens_of([chat])
        llm.update_weights(other_path)
        assert_matches(generate(llm, prompts, params), partial(reference_logprobs, other))
        llm.save_checkpoint(tmp_path / "saved")
        write_gguf(tiny_folder, path, tensors={"output_norm.weight": None})
        with pytest.raises(CheckpointError, match=r"lacks 'model\.norm\.weight'"):
            llm.update_weights(path)
    path.unlink()
    other_path.unlink()
    with small_engine(tmp_path / "saved") as llm:
        [again] = llm.chat(_CHAT, params, use_tqdm=False)
        assert again.prompt_token_ids == chat.prompt_token_ids
        assert_matches([again], partial(reference_logprobs, other))
    generation = find_folder(tmp_path / "saved").read_json("generation_config.json")
    assert generation == {"eos_token_id": ids("</s>", "<eot>")}


def test_another_tokenizer_stands_in_for_an_unknown_one(tiny_folder, path):
    changes = {"tokenizer.ggml.pre": "novel", "tokenizer.chat_template": "{{ 'unused' }}"}
    write_gguf(tiny_folder, path, metadata=changes)
    with pytest.raises(CheckpointError, match=r"pre-tokenizer 'novel'.* tokenizer="):
        LLM(path)
    with small_engine(path, skip_tokenizer_init=False, tokenizer=tiny_folder) as llm:
        [chat] = llm.chat(_CHAT, greedy(1), use_tqdm=False)
    assert chat.prompt_token_ids == byte_ids("<s>[user]hi<eot>[assistant]")
    assert find_folder(path).read_files(["tokenizer.json"]) == {}


def test_converts_to_what_transformers_reads(tiny_folder, tmp_path, path):
    exact = write_gguf(tiny_folder, path, lambda name: Type.F16)
    convert(str(path), str(tmp_path / "orbax"), None, False)
    folder = convert(str(tmp_path / "orbax"), str(tmp_path / "back"), None, False)
    converted = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    assert converted.state_dict().keys() == exact.keys()
    for name, values in converted.state_dict().items():
        np.testing.assert_array_equal(values, exact[name])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.encode("hé</s>") == byte_ids("<s>hé</s>")
    assert tokenizer.chat_template == TEMPLATE


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16], ids=lambda kind: kind.name)
def test_narrow_floats_are_exact(kind, tiny_folder, path):
    exact = write_gguf(tiny_folder, path, lambda name: kind, metadata={"general.alignment": 4096})
    found = _read_all(path)
    assert found.keys() == exact.keys()
    assert found["lm_head.weight"].itemsize == 2
    for name, values in found.items():
        np.testing.assert_array_equal(values.astype(np.float32), exact[name])
    assert "quantization_config" not in find_folder(path).read_json("config.json")


@pytest.mark.parametrize("kind", _FIELDS, ids=lambda kind: kind.name)
def test_a_quantized_matrix_comes_as_its_fields(kind, wide_folder, path, monkeypatch):
    monkeypatch.setattr(tensors, "_CHUNK_BYTES", 3000)  # a few rows, and no whole heads
    exact = write_gguf(
        wide_folder, path, lambda name: Type.F32 if "_o" in name or "down" in name else kind
    )
    folder = find_folder(path)
    assert folder.read_json("config.json")["quantization_config"] == {"quant_method": "gguf"}
    stored = {tensor.name: tensor for tensor in stored_tensors(folder)[0]}
    num_blocks = 512 // gguf.GGML_QUANT_SIZES[kind][0]
    attention = [f"model.layers.0.self_attn.{letter}_proj" for letter in "qkv"]
    for module in ["model.embed_tokens", *attention]:
        expected = exact[f"{module}.weight"]
        assert f"{module}.weight" not in stored
        assert 0.5 < expected.std() * 512**0.5 < 2
        for rows in (ALL_ROWS, slice(5, 27)):
            parts = []
            for field, count in _FIELDS[kind].items():
                name = f"{kind.name.lower()}_{field}"
                tensor = stored[f"{module}.{name}"]
                dtype = "i1" if name in _SIGNED_FIELDS else "u1"
                dtype = "f2" if field in ("d", "m", "dmin") else dtype
                values = tensor.read(rows)
                assert tensor.shape == (len(expected), num_blocks * count)
                assert tensor.dtype == values.dtype == dtype
                parts.append(values.view(np.uint8).reshape(len(values), num_blocks, -1))
            data = np.concatenate(parts, axis=-1).reshape(len(values), -1)
            np.testing.assert_array_equal(gguf.dequantize(data, kind), expected[rows])


def test_types_have_their_names():
    names = {id_: kind.name for id_, kind in blocks.BLOCK_TYPES.items()} | blocks.OTHER_TYPE_NAMES
    assert names == {id_: Type(id_).name for id_ in names}


def test_split_files(tiny_folder, tmp_path, path):
    exact = write_gguf(tiny_folder, path, split_max_tensors=8)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert list(stored_tensors(find_folder(parts[1]))[1]) == parts
    np.testing.assert_equal(_read_all(parts[0]), exact)
    parts[2].rename(path)
    _assert_refused(parts[0], "cannot read .*model-00003-of-00003.gguf")
    _assert_refused(path, "one of 3 parts")
    parts[2].symlink_to(parts[1])
    _assert_refused(parts[0], "is not part 3")


def test_sampling_defaults_and_named_templates(tiny_folder, path):
    metadata = {
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.chat_template.tool_use": "{{ tools }}",
    }
    write_gguf(tiny_folder, path, metadata=metadata)
    folder = find_folder(path.rename(path.with_name("a-name-without-suffix")))
    params = read_generation_defaults(folder, 0, EngineOptions()).params
    assert (params.temperature, params.top_k) == (0.6, 20)
    assert read_chat_templates(folder) == {"default": TEMPLATE, "tool_use": "{{ tools }}"}


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "gemma3"}, "architecture 'gemma3'"),
        ({"general.type": "adapter"}, "general.type is 'adapter'"),
        ({"llama.expert_count": 8}, "'llama' with experts"),
        ({"llama.block_count": None}, "lacks the metadata llama.block_count"),
        ({"llama.block_count": 1}, "model.layers.1.* no place for"),
        ({"llama.attention.head_count": [6, 6]}, "head_count = .* not one int"),
        ({"llama.attention.value_length": 8}, "value_length = 8"),
        ({"llama.attention.sliding_window": 64}, "sliding_window = 64"),
        ({"llama.rope.dimension_count": 8}, "dimension_count = 8"),
        ({"llama.rope.scaling.type": "longrope"}, "rope scaling 'longrope'"),
        ({"llama.rope.scaling.attn_factor": 1.5}, "attn_factor = 1.5"),
        ({"llama.logit_scale": 0.5}, "llama.logit_scale = 0.5, which is not supported"),
    ],
)
def test_refuses_metadata(metadata, message, tiny_folder, path):
    write_gguf(tiny_folder, path, metadata=metadata)
    _assert_refused(path, message)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("rope_freqs.weight", np.arange(1, 9, dtype="f4"), "not Llama 3's rope scaling"),
        ("blk.0.attn_qkv.weight", np.ones((2, 2), "f4"), "'blk.0.attn_qkv.weight', which is not"),
        ("blk.0.attn_q.bias", np.ones(96, "f4"), "lacks .*k_proj.bias"),
        ("blk.0.attn_q.weight", np.ones((90, 48), "f4"), "not in heads of 16"),
        ("token_embd.weight", None, "lacks the tensor 'token_embd.weight'"),
    ],
)
def test_refuses_tensors(name, values, message, tiny_folder, path):
    write_gguf(tiny_folder, path, tensors={name: values})
    _assert_refused(path, message)


def test_refuses_other_types_and_byte_orders(wide_folder, path):
    write_gguf(wide_folder, path, lambda name: Type.TQ2_0 if "attn_v" in name else Type.F32)
    _assert_refused(path, "type TQ2_0. The supported types are F32")
    write_gguf(wide_folder, path, endianess=gguf.GGUFEndian.BIG)
    _assert_refused(path, "big-endian")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:4] + struct.pack("<I", 1) + data[8:], "version 1"),
        (lambda data: data[:24] + struct.pack("<Q", 2**62) + data[32:], "header does not end"),
        (lambda data: data[:2000], "header does not end"),
        (lambda data: data[:-40], "incomplete: it ends before tensor"),
    ],
)
def test_refuses_damaged_files(damage, message, tiny_folder, path):
    write_gguf(tiny_folder, path)
    path.write_bytes(damage(path.read_bytes()))
    _assert_refused(path, message)


def test_a_file_cut_short_while_open_is_an_error(tiny_folder, path):
    write_gguf(tiny_folder, path)
    stored, _ = stored_tensors(find_folder(path))
    os.truncate(path, 100)
    for tensor in stored:
        with pytest.raises(CheckpointError, match="ends too soon"):
            tensor.read(ALL_ROWS)


def test_says_where_a_file_should_be(tiny_folder, tmp_path, path):
    _assert_refused(path, "there is no file .* must be local")
    write_gguf(tiny_folder, path)
    _assert_refused(tmp_path, "give its own path, such as .*model.gguf")
