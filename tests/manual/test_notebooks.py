"""The notebooks run, in a real kernel, and so inside its event loop."""

import os
import re
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from jaxllm import CompletionOutput, RequestOutput
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.manual import ROOT, SMOLLM2

pytestmark = pytest.mark.slow

CHECKS = {
    "quick-start": "assert 'Peru' in output.outputs[0].text",
    "pictures": "assert 'flag' in second.outputs[0].text and second.num_cached_tokens > 64",
    "sleep-and-wake": """
used = [memory.get("GPU", memory["host"]) for _, memory in samples]
assert used[0] - min(used) > 0.7 < used[-1] - min(used)
""",
}
TINY_CHECK = "assert output.outputs[0].token_ids and len(outputs[0].outputs) == 2"
GRPO = ROOT / "notebooks/grpo.ipynb"
# A random model cannot add, but it soon learns to keep to half of its vocabulary.
TINY_GRPO = """
MODEL, MAX_PROMPT_TOKENS, LEARNING_RATE = {folder!r}, 64, 1e-2
NUM_STEPS, NUM_PROMPTS, GROUP_SIZE, NUM_HELD_OUT = 12, 2, 8, 3
"""
TINY_REWARD = "def reward_of(sample, _): return np.mean(np.array(sample.token_ids) < 150)"
REAL_GRPO = "NUM_STEPS, NUM_PROMPTS, GROUP_SIZE, NUM_HELD_OUT = 2, 2, 8, 3"
GRPO_CHECK = """
assert len(are_equal) > NUM_STEPS and all(are_equal) and (ratio == 1).all()
assert all(jax.tree.leaves(jax.tree.map(np.array_equal, resumed, trainer)))
assert train_step._cache_size() == 1
assert len(memory) == 3 * min(3, NUM_STEPS) and any(mean_rewards)
"""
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


@pytest.mark.parametrize(
    "path", sorted({*ROOT.glob("notebooks/*.ipynb")} - {GRPO}), ids=lambda path: path.stem
)
def test_a_notebook_is_stored_with_its_outputs_and_still_runs(path, tiny_folder, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    stored = {kind for output in outputs_of(notebook) for kind in output.get("data", ())}
    if path.stem == "pictures" and not IS_EXHAUSTIVE:
        pytest.skip("takes a minute on a CPU")
    check = CHECKS[path.stem]
    if path.stem == "quick-start" and not IS_EXHAUSTIVE:  # sleep-and-wake runs the real model
        check = TINY_CHECK
        for cell in code:
            cell.source = cell.source.replace(SMOLLM2, str(tiny_folder))

    notebook.cells.append(nbformat.v4.new_code_cell(check))
    outputs = outputs_of(execute(notebook, tmp_path))
    assert stored & {"image/png", "text/html"}
    assert stored <= {kind for output in outputs for kind in output.get("data", ())}
    assert not any("Warning" in output.get("text", "") for output in outputs)


def run_grpo(tmp_path, settings, reward="", check=""):
    """The notebook's own cells, with other settings."""
    notebook, cell = nbformat.read(GRPO, as_version=4), nbformat.v4.new_code_cell
    for marker, code in {"NUM_STEPS, ": settings, "def reward_of": reward}.items():
        index = next(i for i, x in enumerate(notebook.cells) if marker in x.source)
        notebook.cells.insert(index + 1, cell(code))
    notebook.cells.append(cell(GRPO_CHECK + check))
    outputs = outputs_of(execute(notebook, tmp_path))
    assert any("image/png" in output.get("data", ()) for output in outputs)
    printed = "".join(output.get("text", "") for output in outputs)
    assert "Warning" not in printed
    assert any(low != high for low, high in re.findall(r"(\d+) to (\d+) tokens", printed))


def test_grpo_raises_a_tiny_models_reward(tiny_folder, tmp_path):
    check = "assert mean_rewards[0] < 0.65 and mean_rewards[-1] > 0.85, mean_rewards"
    run_grpo(tmp_path, TINY_GRPO.format(folder=str(tiny_folder)), TINY_REWARD, check)


@pytest.mark.skipif(not IS_EXHAUSTIVE, reason="takes minutes on a CPU")
def test_grpo_takes_two_steps_with_its_own_model(tmp_path):
    run_grpo(tmp_path, REAL_GRPO)


def test_a_notebook_is_stored_only_if_it_runs(tmp_path):
    paths = {tmp_path / "good.ipynb": "print(6 * 7)", tmp_path / "bad.ipynb": "1 / 0"}
    for path, code in paths.items():
        nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]), path)
    assert subprocess.run([sys.executable, ROOT / "scripts/store-notebook", *paths]).returncode
    good, bad = (outputs_of(nbformat.read(path, as_version=4)) for path in paths)
    assert ([output.text for output in good], bad) == (["42\n"], [])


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
