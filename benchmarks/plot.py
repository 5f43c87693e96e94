"""Draws docs/decode.svg from the table under "Decode" in docs/performance.md.

python benchmarks/plot.py
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| (.+?) \| (\d+ x [\d,]+) \| ([a-z][^|]*) \| ([\d.]+) ms \|\s(\d*)", re.M)

if __name__ == "__main__":
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "jaxllm"}
    rows = ROW.findall((DOCS / "performance.md").read_text())[::-1]
    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    for place, (_, _, engine, step, share) in enumerate(rows):
        bars = axes.barh(place, float(step), color="tab:blue" if share else "darkgray")
        axes.bar_label(bars, [f"{step} ms, {engine}"], padding=4, fontsize=9)
        if share:
            floor = axes.vlines(float(step) * int(share) / 100, place - 0.4, place + 0.4, "orange")
    axes.set_yticks(range(len(rows)), [f"{shape}, {case}" for shape, case, *_ in rows])
    axes.set(xlabel="A decode step on an H100, in ms (shorter is better)", xlim=(0, 33))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend([floor], ["floor"], frameon=False)
    figure.savefig(DOCS / "decode.svg", metadata={"Date": None, "Creator": None})
