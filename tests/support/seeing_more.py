"""These now live in `tests/support/seeing.py`."""

from tests.support.seeing import GEMMA4, LLAMA4, MISTRAL3, REAL_WIDTHS, SEEING

__all__ = ["GEMMA4", "LLAMA4", "MISTRAL3", "REAL_WIDTHS", "SEEING"]
