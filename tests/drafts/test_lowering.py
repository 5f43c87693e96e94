"""The programs that run each head lower for CUDA at real widths, kernels included."""

import json
import re

import jax
import pytest

from jaxllm.engine.drafting import attach_draft
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.planning.cache import StateCosts
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.speculation.programs import SpeculativePrograms
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.models.splitting import split_model
from jaxllm.runtime.devices import Devices
from jaxllm.weights.layout import WeightLayout
from tests.drafts.shapes import REAL_HEADS
from tests.kernels.common import HOPPER, needs_mosaic

pytestmark = [needs_mosaic, pytest.mark.slow]


def programs_of(name, num_drafts, size, folder):
    method, target_fields, draft_fields = REAL_HEADS[name]
    config = {"method": method, "num_speculative_tokens": num_drafts}
    (folder / "config.json").write_text(json.dumps(target_fields))
    if draft_fields:
        (own := folder / "draft").mkdir()
        (own / "config.json").write_text(json.dumps(draft_fields))
        config["model"] = str(own)
    options = EngineOptions.from_keywords({"speculative_config": config, "load_format": "dummy"})
    target = Checkpoint(
        folder, dtype="bfloat16", revision=None, hf_overrides=None, load_format="dummy"
    )
    checkpoint, rules = attach_draft(target, options, None, size)
    model = split_model(checkpoint.model, size).model
    pools = dict.fromkeys(StateCosts(model, HOPPER).page_bytes, 6000)
    capacity = Capacity(32_768, 256, 8192, HOPPER.page_size, pools, num_drafts=num_drafts)
    return SpeculativePrograms(rules, model, WeightLayout(model, HOPPER), capacity, HOPPER).table


@pytest.mark.parametrize(
    ("name", "num_drafts", "num_seqs", "size"),
    [
        ("mtp-qwen3_5", 3, 1, 1),
        ("mtp-qwen3_next", 2, 64, 4),
        ("mtp-nemotron_h", 2, 4, 2),
        ("assistant", 2, 8, 4),
        ("eagle3", 3, 1, 1),
        ("dflash", 15, 2, 1),
    ],
)
def test_drafting_and_verifying_lower_to_the_kernels(name, num_drafts, num_seqs, size, tmp_path):
    table, devices = programs_of(name, num_drafts, size, tmp_path), Devices(jax.devices()[:size])
    for key in (("draft", num_seqs), ("verify", num_seqs * (1 + num_drafts))):
        text = devices.lower(table[key], "step", "cuda").as_text()
        assert "paged_attention_mosaic" in text
        assert "stablehlo.while" not in text  # a twin would bring one
        # Any other scatter of 16 bits is a compare-and-swap loop, which padding makes very slow.
        for attributes, dtype in re.findall(r'stablehlo.scatter"(.*)\n.*?tensor<(\w+)>', text):
            assert dtype in ("i32", "f32") or "unique_indices = true" in attributes
