"""Draws docs/versus.svg from the table under "Against vLLM" in docs/performance.md.

python benchmarks/plot.py
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
TABLE = re.compile(r"^\| Work \|.*\n(?:\|.*\n)+", re.M)


def speed_up(cell: str, is_time: bool) -> float | None:
    if "?" in cell:
        return None
    ours, theirs = (float(x.replace(",", "")) for x in re.findall(r"[\d,.]+", cell))
    return theirs / ours if is_time else ours / theirs


if __name__ == "__main__":
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "jaxllm"}
    [table] = TABLE.findall((DOCS / "performance.md").read_text())
    (_, *models), _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    figure, panels = plt.subplots(
        1, len(models), figsize=(11, 3.6), sharex=True, sharey=True, layout="constrained"
    )
    for column, (axes, model) in enumerate(zip(panels, models, strict=True), start=1):
        for place, row in enumerate(rows):
            if ratio := speed_up(row[column], row[0].endswith("ms")):
                bars = axes.barh(place, ratio, color="tab:blue" if ratio > 1 else "darkgray")
                axes.bar_label(bars, [f"{ratio:.2f}"], padding=3, fontsize=9)
        axes.axvline(1, color="orange")
        axes.set_title(model, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_yticks(range(len(rows)), [row[0].rpartition(", ")[0] for row in rows])
    axes.set(xlim=(0, 3.3), ylim=(len(rows) - 0.4, -0.6))
    figure.supxlabel("jaxllm's speed as a multiple of vLLM's, on an H100", fontsize=10)
    figure.savefig(DOCS / "versus.svg", metadata={"Date": None, "Creator": None})
