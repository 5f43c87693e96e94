"""Reads the rope of a tower whose patches turn by their row and by their column."""

import jaxllm._checks as check
from jaxllm.models.hf_config.config import HFConfig


def read_theta(vision: HFConfig, head_dim: int, default: float) -> float:
    """In the spelling of transformers 4 or 5."""
    if head_dim % 4:
        check.refuse("the size of a tower's head", "a multiple of 4", head_dim)
    rope = vision.section("rope_parameters")
    check.choice("rope_type", rope.get("rope_type", "axial"), ("axial", "default"))
    return rope.positive("rope_theta", vision.get("rope_theta", default))
