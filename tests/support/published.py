"""Models' files as their makers publish them, which is not how transformers saves them."""

import json
import os
import re
from pathlib import Path

import torch
from safetensors.torch import save_file

# Copies of published files are not ours to ship. Without them, only our own likenesses are tested.
_COPIES = Path(__file__).parents[3] / "shared/reference"
PUBLISHED_CONFIGS = Path(os.environ.get("PUBLISHED_CONFIGS", _COPIES / "configs"))
PUBLISHED_TEMPLATES = {x.stem: x.read_text() for x in sorted(_COPIES.glob("templates/*.jinja"))}
PUBLISHED_COMMAND_LINES = [
    line for x in _COPIES.glob("command-lines.txt") for line in x.read_text().splitlines()
]
# What transformers' converter declares for Mistral's FP8 weights.
STATIC_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "static",
    "weight_block_size": None,
    "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
}
JUNK = torch.zeros(3, dtype=torch.int64)


def save_as_published(folder, reference, rename=lambda name: name, split=False, extra=()):
    """Experts are stacked, unless `split`."""
    reference.save_pretrained(folder)
    stored = split_experts(reference.state_dict()) if split else reference.state_dict()
    tensors = dict.fromkeys(extra, JUNK) | {rename(name): x for name, x in stored.items()}
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors")
    return json.loads((folder / "config.json").read_text())


def split_experts(tensors):
    """With each expert as a module of its own, as most are published."""
    apart = {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name):
            matrices, parts = tensor.mT if "feed_forward" in name else tensor, match[2].split("_")
            for expert, matrix in enumerate(matrices):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    apart[f"{match[1]}.{expert}.{part}_proj.weight"] = rows
        else:
            apart[name] = tensor
    return apart
