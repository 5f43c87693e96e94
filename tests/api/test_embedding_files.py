"""What the files of an embedding model, and vLLM's keywords, make of an engine."""

import json
import shutil
from unittest import mock

import pytest
from huggingface_hub.utils import filter_repo_objects
from safetensors.numpy import load_file, save_file
from sentence_transformers import SentenceTransformer

from jaxllm import CheckpointError, InvalidArgumentError
from jaxllm.engine.options import EngineOptions
from jaxllm.files.contents.pooling_files import Pooling, read_pooling
from jaxllm.files.storage import hub
from tests.support.embedders import assert_close, save_embedder, vectors
from tests.support.families import VARIANTS, make_variant
from tests.support.folders import open_checkpoint, save_in_shards
from tests.support.helpers import edit_json, generate, small_engine

POOLING, ENCODER = "1_Pooling/config.json", "sentence_bert_config.json"
SHARED = "config_sentence_transformers.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    save_embedder(folder := tmp_path_factory.mktemp("embedder"))
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def pooling_of(folder, **overrides):
    checkpoint = open_checkpoint(folder)
    return read_pooling(checkpoint.folder, checkpoint.config, overrides)


def write_modules(folder, *names):
    modules = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{x}" * bool(i),
            "type": f"sentence_transformers.models.{x}",
        }
        for i, x in enumerate(names)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))


@pytest.mark.slow
def test_the_older_layout_in_which_qwen3_embedding_is_published(folder):
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    write_modules(folder, "Transformer", "Pooling", "Normalize")
    shutil.rmtree(folder / "2_Normalize")
    old = {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
    (folder / POOLING).write_text(json.dumps(old | {"word_embedding_dimension": 48}))
    (folder / ENCODER).write_text(json.dumps({"max_seq_length": 40, "do_lower_case": False}))
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages }}")
    texts = ["a", "b" * 38]
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts)
    with small_engine(folder, max_model_len=None) as llm:
        assert_close(vectors(llm, texts), expected)
        with pytest.raises(InvalidArgumentError, match=r"40 tokens \(max_seq_length\)"):
            vectors(llm, "b" * 39)
        llm.save_checkpoint(folder.with_name("saved"))
    assert not open_checkpoint(folder.with_name("saved")).has_head
    assert pooling_of(folder.with_name("saved")) == Pooling(max_length=40)


@pytest.mark.slow
@pytest.mark.parametrize("variant", [x for x in VARIANTS if "window" not in x])
def test_each_familys_base_model_opens_without_a_head(variant, tmp_path):
    reference = make_variant(variant)
    base = reference.get_decoder() if "wrapped" in variant else reference.base_model
    base = getattr(base, "model", base)
    base.save_pretrained(tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    assert not checkpoint.has_head
    assert checkpoint.open_tensors(0).tensors
    edit_json(tmp_path / "config.json", **checkpoint.as_saved(checkpoint.config).fields)
    assert not open_checkpoint(tmp_path).has_head


@pytest.mark.parametrize("in_shards", [False, True])
@pytest.mark.parametrize(
    ("prefix", "is_tied", "stores_head", "has_head"),
    [
        ("", True, False, False),
        ("", False, False, False),
        ("", False, True, True),
        ("", True, True, True),
        ("model.", False, False, False),
        ("model.", True, False, True),
        ("model.", False, True, True),
    ],
)
def test_which_checkpoints_have_a_head(folder, prefix, is_tied, stores_head, has_head, in_shards):
    tensors = load_file(path := folder / "model.safetensors")
    head = {"lm_head.weight": tensors["embed_tokens.weight"] + 1} if stores_head else {}
    save_file({prefix + name: x for name, x in tensors.items()} | head, path)
    if in_shards:
        save_in_shards(folder)
    edit_json(
        folder / "config.json", architectures=["Qwen3ForCausalLM"], tie_word_embeddings=is_tied
    )
    checkpoint = open_checkpoint(folder)
    assert checkpoint.has_head == has_head
    assert ("lm_head.weight" in checkpoint.open_tensors(0).tensors) == stores_head


@pytest.mark.parametrize(
    ("file", "fields", "message"),
    [
        (POOLING, {"pooling_mode": "weightedmean"}, "mode weightedmean"),
        (POOLING, {"pooling_mode": ["cls", "mean"]}, "cls + mean"),
        (POOLING, {"pooling_mode": ..., "pooling_mode_max_tokens": True}, "mode max"),
        (POOLING, {"pooling_mode": "mean", "include_prompt": False}, "include_prompt"),
        ("config.json", {"is_causal": False}, "bidirectional"),
        ("config.json", {"use_bidirectional_attention": True}, "bidirectional"),
        (ENCODER, {"do_lower_case": True}, "do_lower_case"),
        (ENCODER, {"config_args": {"is_causal": False}}, "is_causal"),
        (ENCODER, {"processing_kwargs": {"text": {"max_length": 3}}}, "'text'"),
        (ENCODER, {"transformer_task": "fill-mask"}, "fill-mask"),
        (ENCODER, {"max_seq_length": "long"}, "max_seq_length"),
        (ENCODER, {"modality_config": 3}, "modality_config"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
        (SHARED, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (SHARED, {"default_prompt_name": "absent"}, "no prompt 'absent'"),
        (POOLING, None, "has no 1_Pooling/config.json"),
        ("modules.json", "{", "a JSON list"),
        ("modules.json", '[{"type": "a", "path": "../b"}]', "a JSON list"),
        ("modules.json", '[{"type": "mine.Pooling", "path": ""}]', "'mine.Pooling'"),
        ("modules.json", "[]", "must list a Transformer"),
    ],
)
def test_what_is_not_implemented_is_named(folder, file, fields, message):
    edit_json(folder / SHARED, default_prompt_name="query", prompts={"query": "Find: "})
    if isinstance(fields, dict):
        edit_json(folder / file, **fields)
    elif fields:
        (folder / file).write_text(fields)
    else:
        (folder / file).unlink()
    assert message in pooling_of(folder).obstacle


def test_the_pooling_files_come_from_the_hub(folder, tmp_path, monkeypatch):
    edit_json(folder / POOLING, pooling_mode="mean")
    edit_json(folder / SHARED, truncate_dim=5)
    edit_json(folder / ENCODER, max_seq_length=9)
    names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]

    def download(_repo_id, allow_patterns, **_):
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            (tmp_path / "cache" / name).parent.mkdir(exist_ok=True, parents=True)
            shutil.copy(folder / name, tmp_path / "cache" / name)
        return tmp_path / "cache"

    info = mock.Mock(siblings=[mock.Mock(rfilename=name) for name in names])
    monkeypatch.setattr(hub.HfApi, "model_info", lambda *_, **__: info)
    monkeypatch.setattr(hub, "snapshot_download", download)
    assert pooling_of("someone/embedder") == Pooling("MEAN", True, 5, max_length=9)


def test_pooler_config_replaces_the_files_settings(folder):
    edit_json(folder / POOLING, pooling_mode="max")
    given = {"pooling_type": "MEAN", "use_activation": False, "dimensions": 5, "task": None}
    overrides = EngineOptions(pooler_config=given).pooling_overrides()
    assert pooling_of(folder, **overrides) == Pooling("MEAN", False, 5, max_length=2048)


@pytest.mark.slow
def test_a_chat_model_with_a_dense_module_still_generates(own_folder, tmp_path):
    write_modules(own_folder, "Transformer", "Pooling", "Dense")
    with small_engine(own_folder) as llm:
        assert generate(llm, "a")[0].outputs[0].token_ids
        with pytest.raises(InvalidArgumentError, match="the module 'Dense'"):
            llm.embed("a")
        llm.save_checkpoint(tmp_path / "saved")
    with pytest.raises(CheckpointError, match="the module 'Dense'"):
        small_engine(tmp_path / "saved", convert="embed")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"runner": "draft"}, "runner must be one of auto, generate, pooling"),
        ({"convert": "classify"}, "convert must be"),
        ({"task": "score"}, "task must be"),
        ({"runner": "generate", "convert": "embed"}, "both to generate and to embed"),
        ({"task": "generate", "pooler_config": {"normalize": True}}, "both"),
        ({"runner": "generate"}, "no lm_head"),
        ({"pooler_config": "LAST"}, "a dict"),
        ({"pooler_config": {"pooling_type": "ALL"}}, "one of LAST, MEAN, CLS"),
        ({"pooler_config": {"max_embed_len": 9}}, "'max_embed_len' in pooler_config"),
        ({"pooler_config": {"dimensions": 49}}, "from 1 to 48"),
    ],
)
def test_bad_keywords_are_refused(saved, keywords, message):
    with pytest.raises(InvalidArgumentError, match=message):
        small_engine(saved, **keywords)
