"""The checks of `check-install`, by name. Each runs in the environment that it checks."""

import json
import re
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import urllib.request
import zipfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[1]
JAXLLM = str(Path(sys.executable).with_name("jaxllm"))
PACKAGES = ("jaxllm", "pallas_kernels")
QUESTION = "Where is Machu Picchu?"
TIMEOUT_S = 600
TYPED_USE = """
from jaxllm import LLM, SamplingParams
reveal_type(LLM("model").generate("text", SamplingParams(top_k=5))[0].outputs[0].text)
SamplingParams(top_k="five")
"""


def archives(*paths: str) -> None:
    sources = {f"{package}/py.typed" for package in PACKAGES}
    sources |= {str(x.relative_to(ROOT)) for name in PACKAGES for x in (ROOT / name).rglob("*.py")}
    for path in paths:
        if path.endswith(".whl"):
            names = zipfile.ZipFile(path).namelist()
            found = {re.sub(r"^jaxllm-[^/]*\.dist-info/", "", name) for name in names}
            wanted = {"licenses/LICENSE", "METADATA", "RECORD", "WHEEL", "entry_points.txt"}
            optional = {"top_level.txt"}
        else:
            with tarfile.open(path) as archive:
                found = {entry.name.partition("/")[2] for entry in archive if entry.isfile()}
            wanted = {"LICENSE", "MANIFEST.in", "PKG-INFO", "README.md", "pyproject.toml"}
            optional = {"setup.cfg", *(name for name in found if ".egg-info/" in name)}
        assert not (wrong := (found - optional) ^ (sources | wanted)), f"missing or stray: {wrong}"
        print(f"{Path(path).name} holds the right {len(found)} files")


def without_server() -> None:
    done = _run(JAXLLM, "serve", "model", status=1)
    assert re.fullmatch(r"jaxllm: error: .*server extra.*\n", done.stderr), done.stderr
    print(done.stderr, end="")


def chat(model: str, expected: str) -> None:
    flags = ["--temperature", "0", "--max-tokens", "32", "--sleep-level", "2"]
    done = _run(JAXLLM, "chat", model, "--prompt", QUESTION, *flags)
    assert expected in done.stdout, done.stdout
    assert "The same answer." in done.stderr, done.stderr
    _require_no_warning(done.stderr)
    versions = f"Python {sys.version.split()[0]} and JAX {metadata.version('jax')}"
    print(f"chat answers, sleeps and answers alike on {versions}")


def doctor() -> None:
    printed = _run(JAXLLM, "doctor").stdout
    assert re.search(r"Device 0 .*Server +installed", printed, re.DOTALL), printed
    print(printed, end="")


def serve(model: str, expected: str) -> None:
    command = [JAXLLM, "serve", model, "--port", "0", "--enable-sleep-mode"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            log = ""
            while not (address := re.search(r"serving on (\S+)\n", log)):
                log += (line := server.stderr.readline())
                assert line, log
            _use_server(address[1], expected)
            server.terminate()
            log += server.communicate(timeout=TIMEOUT_S)[1]
        finally:
            server.kill()
    assert server.returncode == 0, log
    _require_no_warning(log)
    print("serve answers, streams, follows a form, sleeps and stops")


def checkpoint(model: str, expected: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _run(JAXLLM, "convert", model, f"{folder}/orbax")
        _run(JAXLLM, "convert", f"{folder}/orbax", f"{folder}/safetensors")
        chat(f"{folder}/safetensors", expected)


def types() -> None:
    printed = _run(sys.executable, "-m", "mypy", "-c", TYPED_USE, status=1).stdout
    expected = r'Revealed type is "(builtins\.)?str".*"top_k".*\[arg-type\]\nFound 1 error'
    assert re.search(expected, printed, re.DOTALL), printed
    print("mypy sees the types")


def cuda_plan(extra: str) -> None:
    """Reads pip's report."""
    plan = [entry["metadata"] for entry in json.load(sys.stdin)["install"]]
    versions = {entry["name"].replace("_", "-"): entry["version"] for entry in plan}
    assert versions[f"jax-{extra}-plugin"] == versions["jaxlib"], versions
    print(f"{extra} resolves to JAX {versions['jax']} on Python {sys.version.split()[0]}")


def lowest_versions() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirement in project["dependencies"] + project["optional-dependencies"]["server"]:
        print(requirement.replace(">=", "=="))


def _use_server(url: str, expected: str) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send(route: str, body: object = None) -> str:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url + route, data, {"Content-Type": "application/json"})
        return opener.open(request, timeout=TIMEOUT_S).read().decode()

    def ask(**fields: object) -> str:
        body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
        return send("/v1/chat/completions", body | {"max_tokens": 32} | fields)

    assert expected in (reply := ask()), reply
    send("/sleep", {"level": 1})
    send("/wake_up", {})
    assert expected in (reply := ask(stream=True)), reply
    assert reply.endswith("data: [DONE]\n\n"), reply
    reply = ask(structured_outputs={"choice": ["north", "south"]})
    assert json.loads(reply)["choices"][0]["message"]["content"] in ("north", "south"), reply
    assert "vllm:generation_tokens_total" in send("/metrics")
    assert "/v1/completions" in send("/openapi.json")


def _run(*command: str, status: int = 0) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def _require_no_warning(log: str) -> None:
    assert not re.search(r"\wWarning: |Traceback", log), log


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
