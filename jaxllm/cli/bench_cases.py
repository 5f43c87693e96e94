"""A case of `jaxllm bench`, and what timing it takes with or without drafts."""

import argparse
import re
from typing import NamedTuple, Self

from jaxllm.errors import EngineError

_SPARE_STEPS = 64  # the engine runs ahead of its client
_MIN_PREFILL_TOKENS = 16  # in a step


class Case(NamedTuple):
    num_seqs: int
    context: int

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := re.fullmatch(r"([1-9]\d{0,4})x([1-9]\d{0,7})", text)):
            raise argparse.ArgumentTypeError(f"{text!r} is not SEQUENCESxCONTEXT, such as 64x1000")
        return cls(int(match[1]), int(match[2]))

    def too_large_error(self) -> EngineError:
        return EngineError(
            f"{self.num_seqs} sequences of {self.context} tokens did not all run at once; "
            "raise --max-num-seqs, --max-model-len or the size of the cache"
        )


def num_spare_steps(num_prompt_tokens: int) -> int:
    """The first sequences decode while the last still prefill, and must not end before them."""
    return _SPARE_STEPS + num_prompt_tokens // _MIN_PREFILL_TOKENS


def format_spread(seconds: list[float]) -> str:
    """In milliseconds."""
    return f"({min(seconds) * 1e3:.2f} to {max(seconds) * 1e3:.2f})"
