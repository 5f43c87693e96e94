"""The engine's whole step, kernel included, lowers for CUDA at Llama-3.1-8B's widths."""

from pathlib import Path

import pytest

from jaxllm.engine.capacity import Capacity
from jaxllm.engine.compiler import Compiler
from jaxllm.engine.programs import Programs
from jaxllm.weights.checkpoint import Checkpoint
from jaxllm.weights.layout import WeightLayout
from tests.kernels.test_paged_attention import HOPPER, needs_mosaic


@needs_mosaic
@pytest.mark.parametrize(
    "key", [("decode", 1), ("decode", 256), ("mixed", 16), ("mixed", 8192)], ids=str
)
def test_step_lowers_for_cuda(key):
    checkpoint = Checkpoint(
        Path(__file__).parents[2] / "checkpoints/llama-3.1-8b-shape",
        dtype="bfloat16",
        revision=None,
        hf_overrides={"num_hidden_layers": 3},
        load_format="dummy",
    )
    model, capacity = checkpoint.model, Capacity(131_072, 256, 8192, HOPPER.page_size, {0: 6000})
    layout = WeightLayout(model, fuse=True)
    table = Programs(model, layout, capacity, HOPPER).table
    compiler = Compiler(table, checkpoint.sharding, show_progress=False)
    # The layers share one copy of the kernel, or lowering would take a second for each.
    text = compiler.lower(key, "cuda").as_text()
    assert text.count("custom_call @mosaic_gpu") == 1
    # Each layer's pages are updated in place, and so are a decode step's logits and settings.
    assert text.count("tf.aliasing_output") == (5 if key[0] == "decode" else 3)
