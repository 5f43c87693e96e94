"""Models by hub id, through the real client, from a hub of our own on this machine."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

from jaxllm import CheckpointError
from jaxllm.cli import main
from jaxllm.files.adapters.reading import read_adapter
from jaxllm.weights.update_paths import open_path
from jaxllm.weights.updates import prepare_update
from tests.support.adapters import make_adapter
from tests.support.families import LLAMA3_ROPE, make_reference
from tests.support.folders import (
    open_checkpoint,
    open_files,
    open_with_draft,
    read_draft,
    save_in_shards,
)
from tests.support.gguf_files import Type, write_gguf
from tests.support.helpers import edit_json
from tests.support.servers import SMALL, run_serve_command

MODEL = "someone/tiny"


class Hub(ThreadingHTTPServer):
    """Has one model, whose commit follows from the files in `folder`."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.state, self.sent, self.ended = folder, "up", [], threading.Event()

    def files(self):
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file())
        return {str(path.relative_to(self.folder)): path.read_bytes() for path in paths}

    def close(self):
        self.ended.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        files = hub.files()
        commit = digest(b"".join(files.values()))
        route = path.removeprefix("/api/models").removeprefix(f"/{MODEL}")
        _, action, revision, name = [*route.split("/", 3), "", "", ""][:4]
        if hub.state == "stalled":
            hub.ended.wait()
        elif hub.state == "failing":
            self.reply(503)
        elif not f"{path}/".removeprefix("/api/models").startswith(f"/{MODEL}/"):
            self.reply(401, code="RepoNotFound")
        elif revision not in ("", "main", commit):
            self.reply(404, code="RevisionNotFound")
        elif action == "tree":
            self.reply(200, describe(files))
        elif action != "resolve":
            info = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": x} for x in files]}
            self.reply(200, json.dumps(info).encode())
        elif hub.state == "gated" and name != "README.md":
            self.reply(401, code="GatedRepo")
        elif name not in files:
            self.reply(404, code="EntryNotFound", commit=commit)
        elif span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.reply(206, files[name][int(span[1]) : int(span[2]) + 1], commit=commit)
        else:
            hub.sent += [name] * (self.command == "GET")
            self.reply(200, files[name], commit=commit)

    do_HEAD = do_GET

    def do_POST(self):
        """Only `paths-info`."""
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.reply(200, describe({x: self.server.files()[x] for x in form["paths"]}))

    def reply(self, status, body=b"", code="", commit=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": f'"{digest(body)}"'}
        for name, value in (headers | {"X-Error-Code": code, "X-Repo-Commit": commit}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def describe(files):
    entries = [
        {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
        for name, data in files.items()
    ]
    return json.dumps(entries).encode()


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(own_folder, tmp_path, monkeypatch):
    server = Hub(own_folder)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    yield server
    server.close()


def cut_off(hub, how, monkeypatch):
    hub.state = how
    if how == "closed":
        hub.close()
    elif how == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif how == "stalled":
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)


CAUSES = {
    "closed": "could not be reached",
    "stalled": "HF_HUB_ETAG_TIMEOUT",
    "failing": "503",
    "offline": "HF_HUB_OFFLINE is set",
    "gated": "gated.*hf auth login",
}


def test_only_the_files_that_are_used_are_downloaded(hub, tiny_folder):
    shards = save_in_shards(hub.folder)
    for name in ("consolidated.safetensors", "pytorch_model.bin", "tekken.json", "tokenizer.model"):
        (hub.folder / name).write_text(name)
    assert open_files(MODEL) == open_files(tiny_folder)
    assert set(hub.sent) == {
        *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
        *("model.safetensors.index.json", *(shard.name for shard in shards)),
    }


def test_a_bad_config_costs_no_weights(hub):
    (hub.folder / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(CheckpointError, match="unsupported architecture"):
        open_files(MODEL)
    assert "model.safetensors" not in hub.sent


@pytest.mark.parametrize("how", CAUSES)
def test_a_warm_cache_needs_no_hub(hub, tiny_folder, how, monkeypatch):
    open_files(MODEL)
    cut_off(hub, how, monkeypatch)
    assert open_files(MODEL) == open_files(tiny_folder)


@pytest.mark.parametrize("how", CAUSES)
def test_with_a_cold_cache_the_cause_is_one_line(hub, how, monkeypatch, capsys):
    (hub.folder / "README.md").write_text("Even a gated model gives this away.")
    if how == "gated":
        hf_hub_download(MODEL, "README.md")
    cut_off(hub, how, monkeypatch)
    with pytest.raises(CheckpointError, match=f"{MODEL}.*{CAUSES[how]}") as error:
        open_files(MODEL)
    capsys.readouterr()
    assert main(["chat", MODEL]) == 1
    assert capsys.readouterr().err.splitlines() == [f"jaxllm: error: {error.value}"]


@pytest.mark.parametrize("how", ["closed", "offline", "gated"])
@pytest.mark.parametrize("missing", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_partly_warm_cache_names_what_it_lacks(hub, missing, how, monkeypatch):
    snapshot_download(MODEL, ignore_patterns=[missing])
    cut_off(hub, how, monkeypatch)
    with pytest.raises(CheckpointError, match=f"cache.* no {missing}.*{CAUSES[how]}"):
        open_files(MODEL)


def test_a_cache_that_lacks_only_optional_files_loads_with_a_warning(hub, monkeypatch, caplog):
    """transformers leaves some out."""
    expected = open_files(hub.folder)
    (hub.folder / "chat_template.json").write_text("{}")
    snapshot_download(MODEL, ignore_patterns=["chat_template.json"])
    cut_off(hub, "offline", monkeypatch)
    assert open_files(MODEL) == expected
    assert "chat_template.json" in caplog.text


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("someone/tinny", None, "'someone/tinny' is not a local folder.*no such model.*private"),
        (MODEL, "v2", "no revision 'v2'"),
        ("my model", None, "'my model' is not a local folder.*not a valid id"),
        (f"https://example.invalid/{MODEL}", None, "is a URL"),
    ],
)
def test_a_misspelt_name_is_named(hub, name, revision, message):
    with pytest.raises(CheckpointError, match=message):
        open_files(name, revision=revision)


@pytest.mark.parametrize(
    ("instead", "message"),
    [("pytorch_model.bin", r"pytorch_model\.bin.*pickle"), ("q4.gguf", "hf download .* q4.gguf")],
)
def test_weights_in_another_form_are_named_and_not_downloaded(hub, instead, message):
    (hub.folder / "model.safetensors").rename(hub.folder / instead)
    with pytest.raises(CheckpointError, match=message):
        open_files(MODEL)
    assert instead not in hub.sent


def test_the_caches_own_folders_load(hub, tiny_folder, tmp_path):
    snapshot = snapshot_download(MODEL)
    hub.close()
    expected = open_files(tiny_folder)
    assert open_files(snapshot) == expected
    assert open_files(tmp_path / "cache/models--someone--tiny") == expected
    (tmp_path / "cache/models--someone--tiny/blobs").rename(tmp_path / "left behind")
    with pytest.raises(CheckpointError, match=r"config\.json is a link to .*blobs.*not there"):
        open_files(snapshot)


def test_a_tied_models_head_is_found_in_what_is_downloaded(hub):
    edit_json(hub.folder / "config.json", tie_word_embeddings=True)
    assert open_checkpoint(MODEL, load_format="dummy").model.lm_head is None
    assert "model.safetensors" not in hub.sent
    assert open_checkpoint(MODEL).model.lm_head is not None


def test_an_index_without_a_head_leaves_the_weights_for_last(hub):
    make_reference("llama", tie_word_embeddings=True).save_pretrained(hub.folder)
    save_in_shards(hub.folder)
    assert open_checkpoint(MODEL).model.lm_head is None
    assert not [name for name in hub.sent if name.endswith(".safetensors")]


GGUF_NAMES = [
    *("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m.q4_0.gguf", "m-Q4_0_4_4.gguf"),
    *("m-BF16.gguf", "m-f16.gguf", "mmproj-F16.gguf", "a-Q2_K.gguf", "b-Q2_K.gguf"),
    *("m-Q6_K.gguf", "m-Q6_K-00001-of-00002.gguf", "m-Q6_K-00002-of-00002.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("q4_k_xl", "m-UD-Q4_K_XL.gguf"),
        ("Q4_0", "m.q4_0.gguf"),
        ("F16", "m-f16.gguf"),
        ("Q6_K", "m-Q6_K.gguf"),
        ("b-Q2_K.gguf", "b-Q2_K.gguf"),
    ],
)
def test_a_tag_names_one_gguf_file(hub, tiny_folder, tag, chosen):
    for name in GGUF_NAMES:
        (hub.folder / name).write_text(name)
    write_gguf(tiny_folder, hub.folder / chosen)
    assert open_files(f"{MODEL}:{tag}") == open_files(hub.folder / chosen)
    assert hub.sent == [chosen]


@pytest.mark.parametrize(
    ("tag", "message"),
    [("Q4_K", "no GGUF file for Q4_K.*m-Q4_K_M.gguf"), ("Q2_K", "any of a-Q2_K.gguf, b-Q2_K.gguf")],
)
def test_a_tag_for_no_file_or_several_lists_them(hub, tag, message):
    for name in GGUF_NAMES:
        (hub.folder / name).write_text(name)
    with pytest.raises(CheckpointError, match=message):
        open_files(f"{MODEL}:{tag}")


@pytest.mark.parametrize("how", ["closed", "offline"])
def test_a_split_gguf_model_loads_and_updates_from_the_cache(hub, tiny_folder, how, monkeypatch):
    (folder := hub.folder / "F32").mkdir()
    write_gguf(tiny_folder, folder / "m.gguf", split_max_tensors=8)
    expected = open_files(folder / "m-00001-of-00003.gguf")
    assert open_files(f"{MODEL}:F32") == expected
    cut_off(hub, how, monkeypatch)
    assert open_files(f"{MODEL}:F32") == expected
    checkpoint = open_checkpoint(f"{MODEL}:F32")
    update = open_path(prepare_update(checkpoint.folder.path, checkpoint.naming), checkpoint.naming)
    assert update.tensors.keys() == expected.tensors.keys()
    with pytest.raises(CheckpointError, match=f"cache.* no GGUF file for Q8_0.*{CAUSES[how]}"):
        open_files(f"{MODEL}:Q8_0")


def test_a_gguf_file_is_sized_or_refused_without_a_download(hub, tmp_path, monkeypatch):
    reference = make_reference("llama", hidden_size=96, rope_parameters=LLAMA3_ROPE)
    reference.save_pretrained(source := tmp_path / "source")
    write_gguf(source, hub.folder / "m-Q4_1.gguf", lambda x: Type.Q4_1 if "_q." in x else Type.F32)
    write_gguf(source, hub.folder / "m-F32.gguf", metadata={"general.architecture": "gemma3"})
    remote = open_checkpoint(f"{MODEL}:Q4_1", load_format="dummy")
    local = open_checkpoint(hub.folder / "m-Q4_1.gguf")
    assert (remote.config.fields, remote.naming.shapes) == (
        local.config.fields,
        local.naming.shapes,
    )
    with pytest.raises(CheckpointError, match="architecture 'gemma3'"):
        open_files(f"{MODEL}:F32")
    assert not hub.sent
    cut_off(hub, "gated", monkeypatch)
    with pytest.raises(CheckpointError, match=CAUSES["gated"]):
        open_files(f"{MODEL}:Q4_1")


def test_the_servers_flags_choose_the_cache_and_the_token(hub, tmp_path, monkeypatch, capfd):
    keys, reply = set(), Handler.reply

    def record(self, *arguments, **options):
        keys.add(self.headers["Authorization"])
        reply(self, *arguments, **options)

    monkeypatch.setattr(Handler, "reply", record)
    flags = ["--download-dir", str(tmp_path / "own"), "--hf-token", "hf_mine", *SMALL]
    run_serve_command([MODEL, *flags], lambda server: None)
    assert list((tmp_path / "own").rglob("model.safetensors"))
    assert keys == {"Bearer hf_mine"}
    assert "%|" not in capfd.readouterr().err  # of a progress bar


def test_a_draft_comes_from_the_hub_or_from_a_subfolder_of_its_target(hub, tiny_folder):
    def draft_of(target, **config):
        checkpoint, _ = open_with_draft(target, config | {"num_speculative_tokens": 2})
        return {name: x.tobytes() for name, x in read_draft(checkpoint).items()}

    make_reference("qwen3").save_pretrained(small := hub.folder / "drafts/small")
    assert draft_of(tiny_folder, model=MODEL) == draft_of(tiny_folder, model=tiny_folder)
    assert not any("/" in name for name in hub.sent)
    assert draft_of(MODEL, subfolder="drafts/small") == draft_of(tiny_folder, model=small)
    assert "drafts/small/model.safetensors" in hub.sent
    with pytest.raises(CheckpointError, match="no draft in a subfolder 'drafts/large'"):
        draft_of(MODEL, subfolder="drafts/large")


def test_an_adapter_in_a_subfolder_with_its_base_on_the_hub(hub, tiny_folder):
    reference, naming = make_reference("llama"), open_checkpoint(tiny_folder).naming
    reference.name_or_path = MODEL
    for seed, name in enumerate(("", "runs/first")):
        make_adapter(reference, hub.folder / name, seed)
    for name in ("runs/first", ""):
        on_hub = read_adapter(f"{MODEL}/{name}".rstrip("/"), naming)
        assert on_hub.digest == read_adapter(hub.folder / name, naming).digest
    assert "model.safetensors" not in hub.sent
    with pytest.raises(CheckpointError, match=r"has no runs/adapter_config\.json"):
        read_adapter(f"{MODEL}/runs", naming)
    with pytest.raises(CheckpointError, match="there is no folder"):
        read_adapter(Path(MODEL), naming)
    folder = hub.folder / "runs/first"
    local = open_files(folder, hf_overrides={"base_model_name_or_path": tiny_folder})
    assert open_files(folder) == local != open_files(tiny_folder)
