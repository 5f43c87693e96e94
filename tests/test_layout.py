"""The rules by which the tests themselves are arranged."""

import re
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
SOURCE = TESTS.parent / "jaxllm"
FILES = sorted(set(TESTS.rglob("*.py")) - {Path(__file__)})
ENGINE_SUPPORT = set(TESTS.glob("support/engine/*.py"))
# The top-level modules, the tests that need a GPU, pallas_kernels, the docs, and shared code.
OTHER_FOLDERS = {"api", "gpu", "kernels", "manual", "support"}


def private_names(*patterns):
    text = "".join(path.read_text() for pattern in patterns for path in SOURCE.glob(pattern))
    return set(re.findall(r"\bself\.(_[a-z]\w*)", text))


# Every way into an engine begins with one of the first. The server has some of the others too.
ENGINE_INTERNALS = private_names("*llm.py", "_local_engine.py") | (
    private_names("engine/core.py", "engine/loop.py", "engine/step/*.py", "sleep/*.py")
    | private_names("weights/store.py")
) - private_names("server/**/*.py")


def engine_internals_in(text):
    """It is searched as text, since scripts for subprocesses are strings."""
    names = re.findall(r"(?<!\bself)\.(_\w+)|[\"'](_\w+)[\"']", text)
    return ENGINE_INTERNALS & {attribute or patched for attribute, patched in names}


def private_helpers_in(text):
    imported = re.findall(r"support\.engine(?:\.\w+)? import (\([^)]*\)|.*)", text)
    return re.findall(r"\b_\w+", " ".join(imported)) + re.findall(r"\bengine\.(_\w+_of)\b", text)


def imported_tests_in(text):
    return re.findall(r"^\s*(?:from|import) [\w.]*(?: import \(?[\w\s,]*?)?\btest_\w+", text, re.M)


def offenders(find, files):
    return {str(x.relative_to(TESTS)): found for x in files if (found := find(x.read_text()))}


@pytest.mark.parametrize("find", [engine_internals_in, private_helpers_in])
def test_only_one_package_reaches_into_an_engine(find):
    assert offenders(find, set(FILES) - ENGINE_SUPPORT) == {}


def test_no_file_imports_from_a_test_file():
    assert offenders(imported_tests_in, FILES) == {}


@pytest.mark.parametrize(
    ("find", "text"),
    [
        (engine_internals_in, "llm._engine.snapshot()"),
        (engine_internals_in, "handle_of(llm)._parts"),
        (engine_internals_in, 'mock.patch.object(sleeper_of(llm), "_free_cache")'),
        (private_helpers_in, "from tests.support.engine import (\n    _parts_of,\n)"),
        (imported_tests_in, "from tests.text.test_parsers import parse"),
        (imported_tests_in, "from tests.models import test_quantization as formats"),
        (imported_tests_in, "    import tests.api.test_llm"),
    ],
)
def test_a_breach_is_found(find, text):
    assert find(text)


def test_folders_mirror_the_packages():
    packages = {path.parent.name for path in SOURCE.glob("**/__init__.py")}
    assert {path.parent.name for path in TESTS.glob("*/__init__.py")} - packages == OTHER_FOLDERS
