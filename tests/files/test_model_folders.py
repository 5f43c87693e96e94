"""A model's folder as people have it: it opens like a tidy one, or names the file at fault."""

import json
import os
import shutil

import numpy as np
import pytest
import transformers
from safetensors.numpy import save_file

from jaxllm import CheckpointError, InvalidArgumentError
from jaxllm.files.export.convert import convert
from tests.support.families import make_variant
from tests.support.folders import open_checkpoint, open_files, save_in_shards
from tests.support.helpers import edit_json, small_engine
from tests.support.scripted import TEMPLATE, byte_ids

INDEX = "model.safetensors.index.json"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4976698672\n"


@pytest.fixture(scope="module")
def tidy(tiny_folder):
    return open_files(tiny_folder)


@pytest.mark.parametrize(
    "spelling", ["~/my modèle [v2]", "~/my modèle [v2]/", "my modèle [v2]/", "./my modèle [v2]/."]
)
def test_paths_with_a_tilde_spaces_accents_or_a_slash(own_folder, tidy, spelling, monkeypatch):
    own_folder.rename(own_folder.with_name("my modèle [v2]"))
    monkeypatch.setenv("HOME", str(own_folder.parent))
    monkeypatch.chdir(own_folder.parent)
    assert open_files(spelling) == tidy


def test_a_checkpoint_in_a_path_with_spaces_accents_and_percent_signs(own_folder, tidy, tmp_path):
    target = tmp_path / "lr=1e-4 50%25 #é [a]?"
    assert open_files(convert(str(own_folder), f"{target}/", None, overwrite=False)) == tidy


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_text_file_may_come_from_windows(own_folder, tidy, encoding):
    save_in_shards(own_folder)
    (own_folder / "chat_template.jinja").write_text(TEMPLATE.replace("%}", "%}\n"))
    for path in [*own_folder.glob("*.json"), own_folder / "chat_template.jinja"]:
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert open_files(own_folder) == tidy


@pytest.mark.parametrize("field", ["dtype", "torch_dtype"])
def test_a_dtype_at_either_level_never_makes_the_model_float16(field, tmp_path):
    fields = make_variant("gemma3-wrapped").config.to_dict()
    for root, inner in [("float16", None), (None, "float16"), ("bfloat16", "torch.float16")]:
        text_config = fields["text_config"] | {"dtype": None, field: inner}
        config = fields | {"dtype": None, field: root, "text_config": text_config}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert open_checkpoint(tmp_path).dtype == np.float32


def test_null_stands_for_an_absent_field(own_folder, tidy):
    nulls = {
        "config.json": "architectures rope_scaling quantization_config text_config sliding_window "
        "attention_bias mlp_bias hidden_act tie_word_embeddings dtype pad_token_id layer_types",
        "generation_config.json": "temperature top_k top_p max_new_tokens eos_token_id do_sample",
        "tokenizer_config.json": "pad_token added_tokens_decoder additional_special_tokens "
        "extra_special_tokens add_bos_token legacy",
    }
    for file_name, names in nulls.items():
        edit_json(own_folder / file_name, **dict.fromkeys(names.split()))
    assert open_files(own_folder) == tidy


def test_whole_numbers_may_have_a_point(own_folder):
    edit_json(own_folder / "config.json", hidden_size=48.0)
    edit_json(own_folder / "generation_config.json", top_k=20.0, eos_token_id=[7.0])
    opened = open_files(own_folder)
    assert (opened.sampling.top_k, 7 in opened.eos_ids) == (20, True)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("chat_template.jinja", TEMPLATE),
        ("chat_template.json", {"chat_template": TEMPLATE}),
        ("chat_template.json", {"chat_template": {"default": TEMPLATE}}),
        ("chat_template.json", {"chat_template": [{"name": "default", "template": TEMPLATE}]}),
    ],
    ids=["jinja", "json", "by name", "listed"],
)
def test_a_template_in_a_file_of_its_own(own_folder, tidy, file_name, content):
    is_jinja = isinstance(content, str)
    edit_json(own_folder / "tokenizer_config.json", chat_template="stale" if is_jinja else None)
    (own_folder / file_name).write_text(content if is_jinja else json.dumps(content))
    assert open_files(own_folder) == tidy


def test_named_templates_as_transformers_saves_them(own_folder, tmp_path):
    edit_json(own_folder / "tokenizer_config.json", eos_token="</s>")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(own_folder)
    tokenizer.chat_template = {"default": "plain", "tool_use": "tools"}
    tokenizer.save_pretrained(own_folder)
    expected = {"default": byte_ids("plain"), "tool_use": byte_ids("tools")}
    assert open_files(own_folder).chat_ids == expected
    saved = convert(str(own_folder), str(tmp_path / "saved"), None, overwrite=False)
    assert open_files(saved).chat_ids == expected
    shutil.rmtree(own_folder / "additional_chat_templates")
    convert(str(own_folder), str(saved), None, overwrite=True)
    assert open_files(saved).chat_ids.keys() == {"default"}


@pytest.mark.parametrize("file_name", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize(
    "form", [str, lambda x: {"content": x, "lstrip": False}], ids=["str", "obj"]
)
def test_special_tokens_as_strings_or_objects(own_folder, tidy, file_name, form):
    edit_json(own_folder / "tokenizer_config.json", bos_token=None, eos_token=...)
    (own_folder / "special_tokens_map.json").write_text("{}")
    edit_json(own_folder / file_name, bos_token=form("<s>"), eos_token=form("</s>"))
    assert open_files(own_folder) == tidy


def test_a_trainers_consolidated_file_is_read(own_folder, tidy):
    (own_folder / "model.safetensors").rename(own_folder / "consolidated.safetensors")
    assert open_files(own_folder) == tidy


@pytest.mark.parametrize("has_index", [True, False])
def test_other_weights_beside_the_shards_are_ignored(own_folder, tidy, has_index):
    save_in_shards(own_folder)
    for name in ("consolidated", "adapter_model", "._model-00001-of-00003"):
        save_file({"layers.0.attention.wq.weight": np.zeros(1)}, own_folder / f"{name}.safetensors")
    (own_folder / "pytorch_model.bin").touch()
    if not has_index:
        (own_folder / INDEX).unlink()
    assert open_files(own_folder) == tidy


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (os.unlink, "is a download or save unfinished"),
        (lambda path: os.truncate(path, 0), "incomplete"),
        (lambda path: os.truncate(path, 100), "incomplete"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "incomplete"),
        (lambda path: path.write_text("<html>Sign in</html>"), "not a safetensors file"),
        (lambda path: path.write_text(LFS_POINTER), "Git LFS pointer.*git lfs pull"),
        (lambda path: (path.unlink(), path.symlink_to("../blobs/1")), "link to ../blobs/1"),
        (lambda path: (path.unlink(), path.mkdir()), "Is a directory"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_bad_shard_is_named(own_folder, has_index, damage, cause):
    shard = save_in_shards(own_folder)[2]
    if not has_index:
        (own_folder / INDEX).unlink()
    damage(shard)
    with pytest.raises(CheckpointError, match=f"{shard.name}.*{cause}"):
        open_files(own_folder)


@pytest.mark.parametrize(
    ("instead", "cause"),
    [
        ("pytorch_model.bin", "pickle.*save_pretrained"),
        ("pytorch_model-00001-of-00002.bin", "pickle"),
        ("consolidated.safetensors", "publisher's own layout"),
        ("consolidated.00.pth", "publisher's own layout"),
        ("adapter_model.safetensors", "is an adapter, and no model"),
        ("q4.gguf", ""),
    ],
)
@pytest.mark.parametrize("has_config", [True, False])
def test_weights_only_in_another_form_are_named(own_folder, has_config, instead, cause):
    (own_folder / "model.safetensors").rename(own_folder / instead)
    (own_folder / "training_args.bin").touch()
    (own_folder / "params.json").touch()
    if not has_config:
        (own_folder / "config.json").unlink()
    with pytest.raises(CheckpointError, match=f"has no .*{instead}.*{cause}"):
        open_files(own_folder)


@pytest.mark.parametrize(
    "file_name", ["tokenizer.json", "generation_config.json", "chat_template.jinja"]
)
def test_a_small_file_that_is_only_a_pointer_or_a_dead_link_is_named(own_folder, file_name):
    (own_folder / file_name).write_text(LFS_POINTER)
    with pytest.raises(CheckpointError, match=f"{file_name} is a Git LFS pointer"):
        open_files(own_folder)
    (own_folder / file_name).unlink()
    (own_folder / file_name).symlink_to("gone")
    with pytest.raises(CheckpointError, match=f"{file_name} is a link to gone"):
        open_files(own_folder)


def test_a_template_in_another_encoding_is_named(own_folder):
    (own_folder / "chat_template.jinja").write_text("Réponse : " + TEMPLATE, encoding="cp1252")
    with pytest.raises(CheckpointError, match=r"chat_template\.jinja is not UTF-8"):
        open_files(own_folder)


@pytest.mark.parametrize("template", ["{% if %}", "{% for x in y %}" * 30 + "{% endfor %}" * 30])
def test_a_broken_template_is_named_at_start_up(own_folder, template, caplog):
    (own_folder / "chat_template.jinja").write_text(template)
    with pytest.raises(InvalidArgumentError, match="template is invalid"):
        open_files(own_folder)
    assert "chat_template.jinja: the chat template is invalid" in caplog.text


def test_a_trainers_output_folder_points_to_the_model_within(own_folder):
    with pytest.raises(CheckpointError, match=f"no config.json. Did you mean {own_folder}"):
        open_files(own_folder.parent)


def test_files_that_the_engine_does_not_use_cannot_stop_it(own_folder, tmp_path, caplog):
    (own_folder / "tokenizer.json").write_text(LFS_POINTER)
    (own_folder / "added_tokens.json").symlink_to("../blobs/1")
    with small_engine(own_folder, skip_tokenizer_init=True) as llm:
        llm.save_checkpoint(tmp_path / "saved")
    assert "tokenizer.json is a Git LFS pointer" in caplog.text
    assert "added_tokens.json is a link" in caplog.text
    assert (tmp_path / "saved/tokenizer_config.json").exists()
    assert not (tmp_path / "saved/tokenizer.json").exists()
    with pytest.raises(CheckpointError, match="Git LFS pointer"):
        convert(str(own_folder), str(tmp_path / "converted"), None, False)
