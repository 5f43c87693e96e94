"""The manual's examples run, on a tiny model in place of the one that they name."""

import re
import shutil
import subprocess
from dataclasses import fields
from pathlib import Path

import httpx2
import pytest

import jaxllm
from jaxllm import cli
from jaxllm.engine.options import EngineOptions
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import make_reference
from tests.support.helpers import assert_same_logits
from tests.support.manual import PAGES, ROOT, SMOLLM2, blocks, command_lines, save_example_config
from tests.support.seeing import IDEFICS3
from tests.support.servers import server_thread
from tests.support.smolvlm import MODEL as SMOLVLM
from tests.support.towers import save_media_model

FAMILY_PAGE = ROOT / "docs/adding-a-family.md"
TESTED_APART = FAMILY_PAGE, ROOT / "docs/trl.md", ROOT / "docs/tunix.md"
ADDRESS = "localhost:8000"
# As in other tests, so that their compiled programs serve here too.
SMALL = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 32}
ON_THREADS = "distributed_executor_backend='uni'"


def inline(page, kind):
    return [x for token in PAGES[page] for x in token.children or () if x.type == kind]


def examples(find):
    return [
        pytest.param(example, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, example in enumerate(find(page))
    ]


def anchors(page):
    """As GitHub makes them."""
    tokens = PAGES[page]
    headings = [tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open"]
    titles = ("".join(x.content for x in heading.children).lower() for heading in headings)
    return {re.sub(r"[^\w\- ]", "", title).replace(" ", "-") for title in titles}


@pytest.fixture(scope="module")
def address(tiny_folder):
    with server_thread({SMOLLM2: tiny_folder}, api_keys=()) as server:
        yield server.url.removeprefix("http://")


@pytest.fixture
def small_engines(monkeypatch, tmp_path):
    read = EngineOptions.from_keywords
    monkeypatch.setattr(EngineOptions, "from_keywords", lambda given: read(SMALL | given))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("small_engines")
@pytest.mark.parametrize(
    "code", examples(lambda page: [] if page in TESTED_APART else blocks(page, "python"))
)
def test_a_python_example_runs(code, tiny_folder, request, tmp_path):
    if SMOLVLM in code:
        code = code.replace(SMOLVLM, str(save_media_model(IDEFICS3, tmp_path / "model").folder))
    if ADDRESS in code:
        code = code.replace(ADDRESS, request.getfixturevalue("address"))
    else:
        code = re.sub(rf'"({SMOLLM2}|Qwen/Qwen3-8B)"', repr(str(tiny_folder)), code)
    if not IS_EXHAUSTIVE:  # child processes take long to start, and tests/replicas covers them
        code = code.replace("data_parallel_size=2", f"data_parallel_size=2, {ON_THREADS}")
    names = {"__name__": "__main__"}
    exec(code, names)
    if llm := names.get("llm"):
        llm.close()


def test_the_example_of_a_new_family_matches_transformers(tmp_path, monkeypatch):
    [code], example = blocks(FAMILY_PAGE, "python"), {}
    exec(code, example)
    monkeypatch.setattr("jaxllm.models.FAMILIES", [example["FAMILY"]])
    reference = make_reference("smollm3", no_rope_layer_interval=2)
    reference.save_pretrained(tmp_path)
    assert_same_logits(tmp_path, reference)


@pytest.mark.usefixtures("small_engines")
@pytest.mark.parametrize("words", examples(lambda page: command_lines(page, "jaxllm")))
def test_a_command_line_is_accepted(words, tiny_folder, monkeypatch):
    arguments = cli.parse(words)
    if "--config" in words:
        save_example_config(Path(arguments.config))
    if words[0] == "serve":  # up to the point where it would load its models
        monkeypatch.setattr("jaxllm.server.process.serve", lambda *_, **__: None)
        arguments.run(arguments)
    if hasattr(arguments, "max_model_len"):
        EngineOptions.from_keywords(cli.flags.engine_keywords(arguments))
    if SMOLLM2 in words and "--prompt" in words:
        assert cli.main([str(tiny_folder) if word == SMOLLM2 else word for word in words]) == 0
    assert all((ROOT / word).exists() for word in words if word.startswith("checkpoints/"))


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if command_lines(page, "curl")], ids=lambda page: page.stem
)
def test_a_pages_requests_succeed_in_order(page, address):
    for words in command_lines(page, "curl"):
        assert any(ADDRESS in word for word in words)
        words = [word.replace(ADDRESS, address) for word in words]
        command = ["curl", "--noproxy", "*", "--write-out", "\n%{http_code}", *words]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200)
        assert done.stdout.endswith("\n200"), (words, done.stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_and_scripts_that_a_page_names_exist(page, capsys):
    spans = [span.content for span in inline(page, "code_inline")]
    for span in filter(lambda span: span.startswith("jaxllm "), spans):
        with pytest.raises(SystemExit, match="0"):
            cli.parse([*span.split()[1:3], "--help"])
        assert set(re.findall(r"--[\w-]+", span)) <= set(
            re.split(r"[ ,\n]", capsys.readouterr().out)
        )
    text = " ".join(spans + blocks(page, "sh", "bash"))
    paths = re.findall(r"(?<![\w/])(?:scripts|benchmarks|tests|\.ci)/[\w./-]+", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_source_files_that_a_page_names_exist():
    """A page may leave out the folders that its text has named."""
    folders = ("jaxllm", "pallas_kernels", "benchmarks", "examples", "tests")
    files = [f"/{x.relative_to(ROOT)}" for name in folders for x in ROOT.glob(f"{name}/**/*.py")]
    named = {(page.name, x.content) for page in PAGES for x in inline(page, "code_inline")}
    paths = {(page, x) for page, x in named if re.fullmatch(r"\w[\w/]*\.py", x)}
    assert paths
    assert [(page, x) for page, x in paths if not any(y.endswith(f"/{x}") for y in files)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_anchors_exist(page):
    links = [x.attrs["href"] for x in inline(page, "link_open")]
    for link in links + [x.attrs["src"] for x in inline(page, "image")]:
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    links = {ROOT / x.attrs["href"] for x in inline(ROOT / "README.md", "link_open")}
    assert {*ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")} <= links


def test_the_api_page_names_everything_public():
    names = {*jaxllm.__all__, *(name for name in dir(jaxllm.LLM) if name[0] != "_")}
    for kind in (
        EngineOptions,
        jaxllm.SamplingParams,
        jaxllm.RequestOutput,
        jaxllm.CompletionOutput,
    ):
        names.update(field.name for field in fields(kind) if field.name[0] != "_")
    assert not names - set(re.findall(r"`(\w+)", (ROOT / "docs/python-api.md").read_text()))


def test_what_is_listed_as_missing_is_missing(address):
    page = (ROOT / "docs/moving-from-vllm.md").read_text()

    def listed(area):
        return re.findall(r"`([\w/]+)`", re.search(rf"^\| {area} \|(.*)", page, re.MULTILINE)[1])

    assert not set(listed("`LLM`")) & set(dir(jaxllm.LLM))
    assert not set(listed("`SamplingParams`")) & set(dir(jaxllm.SamplingParams))
    with httpx2.Client(base_url=f"http://{address}", trust_env=False) as client:
        assert {client.post(route).status_code for route in listed("Routes")} == {404}
