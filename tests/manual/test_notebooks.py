"""The notebooks run, in a real kernel, and so inside its event loop."""

import os
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from jaxllm import CompletionOutput, RequestOutput

pytestmark = pytest.mark.slow

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
CHECKS = {
    "quick-start": "assert 'Peru' in output.outputs[0].text",
    "sleep-and-wake": """
used = [memory.get("GPU", memory["host"]) for _, memory in samples]
assert used[0] - min(used) > 0.7 < used[-1] - min(used)
""",
    "grpo": "assert np.mean(mean_rewards[:3]) < 0.25 and np.mean(mean_rewards[-3:]) > 0.8",
}
START = """
import jaxllm
llm = jaxllm.LLM({folder!r}, max_model_len=64, use_tqdm_on_load=False)
engines.append(llm)
"""


def execute(notebook, tmp_path):
    client = NotebookClient(notebook, timeout=500, resources={"metadata": {"path": tmp_path}})
    # Test workers share a compile cache, and one may read an entry that another is writing.
    quiet = "ignore:Error reading persistent compilation cache entry"
    return client.execute(env=os.environ | {"IPYTHONDIR": str(tmp_path), "PYTHONWARNINGS": quiet})


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_with_its_outputs_and_still_runs(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    stored = {kind for output in outputs_of(notebook) for kind in output.get("data", ())}

    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS[path.stem]))
    outputs = outputs_of(execute(notebook, tmp_path))
    assert stored & {"image/png", "text/html"}
    assert stored <= {kind for output in outputs for kind in output.get("data", ())}
    assert not any("Warning" in output.get("text", "") for output in outputs)


def test_running_a_cell_again_puts_its_old_engine_to_sleep_without_loss(tiny_folder, tmp_path):
    start = START.format(folder=str(tiny_folder))
    cells = [
        "import numpy as np; engines = []",
        start + "# another cell",
        start,
        "llm.update_weights({'model.norm.weight': np.ones(48)})",
        start,
        start,
        "assert [llm.is_sleeping() for llm in engines] == [False, True, True, False]",
        "assert not any(llm.wake_up().missing_weights for llm in engines)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    printed = "".join(output.get("text", "") for output in outputs_of(execute(notebook, tmp_path)))
    assert printed.count("was put to sleep") == 2


def test_text_stays_text_in_html():
    attack = "<script>alert(1)</script>"
    sample = CompletionOutput(0, attack + "x" * 10**6, [1], None, None, "error", attack)
    for shown in (sample, RequestOutput(attack, attack, [1], None, [sample], True)):
        html = shown._repr_html_()
        assert "<script" not in html
        assert "&lt;script&gt;" in html
        assert len(html) < 10_000
