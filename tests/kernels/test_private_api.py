"""A new JAX may change anything private, so the uses stay where they can be found."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
# import-linter cannot tell one module of another package from the next.
BELOW_PALLAS = re.compile(r"jaxlib|jax\.(extend|interpreters|experimental\.mosaic)|jax\b.*\._[a-z]")
PRIVATE_NAME = re.compile(r"(?!_(replace|fields|make)$)_[a-z]|.*mgpu$")  # but not NamedTuple's


def files_with(package, is_private):
    return {
        path.relative_to(ROOT).as_posix()
        for path in (ROOT / package).rglob("*.py")
        if any(map(is_private, ast.walk(ast.parse(path.read_text()))))
    }


def imports_below_pallas(node):
    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    names = node.names if isinstance(node, ast.Import | ast.ImportFrom) else ()
    return any(BELOW_PALLAS.match(prefix + alias.name) for alias in names)


def names_something_private(node):
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
        return PRIVATE_NAME.match(node.attr)
    return isinstance(node, ast.keyword) and PRIVATE_NAME.match(node.arg or "")


def test_one_folder_of_the_kernels_reaches_below_pallas():
    for is_private in (imports_below_pallas, names_something_private):
        folders = {Path(name).parent for name in files_with("pallas_kernels", is_private)}
        assert folders == {Path("pallas_kernels/_inline")}


def test_the_engine_imports_private_jax_only_for_its_runtime():
    allowed = {"jaxllm/runtime/compile_cache.py", "jaxllm/runtime/forks.py"}
    assert files_with("jaxllm", imports_below_pallas) == allowed
