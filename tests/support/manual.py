"""The manual's pages, and the examples in them."""

import re
import shlex
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the model of most examples
PAGES = {
    page: MarkdownIt("commonmark").enable("table").parse(page.read_text())
    for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md")))
}


def blocks(page, *languages):
    return [x.content for x in PAGES[page] if x.type == "fence" and x.info in languages]


def command_lines(page, program):
    """Each as its arguments."""
    lines = "".join(blocks(page, "sh", "bash")).replace("\\\n", " ")
    found = re.findall(rf"^(?:\w+=\S* )*{program} ((?:'[^']*'|.)*)", lines, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in found]


def save_example_config(path):
    path.write_text(*blocks(ROOT / "docs/server.md", "yaml"))
    return path
