"""Gemma 4 scales every picture, up or down, to about as many tokens as it is allowed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import jaxllm._checks as check
from jaxllm.media.pixels import Pixels
from jaxllm.media.processor import Prepared, Processor

if TYPE_CHECKING:
    from PIL.Image import Image

TOKEN_BUDGETS = 70, 140, 280, 560, 1120  # those that it was trained with
_BEGIN, _END = "<|image>", "<image|>"


@dataclass(frozen=True, kw_only=True)
class Gemma4Processor(Processor):
    option_names = ("max_soft_tokens",)

    placeholder: str = "<|image|>"
    row_token: str = "<|image|>"
    pixels: Pixels
    merge: int  # a token is a square of this many patches a side
    max_soft_tokens: int = 280

    def with_options(self, options: Mapping[str, Any]) -> Self:
        return self._with_checked(options, max_soft_tokens=_check_budget)

    def prepare(self, decoded: "Image") -> Prepared:
        side = self.merge * self.pixels.patch_size
        rows, columns = _grid(decoded.height, decoded.width, side, self.max_soft_tokens)
        image = self.pixels.resize(decoded, rows * side, columns * side)
        crop = self.pixels.whole(image, self.merge)
        return Prepared((crop,), _BEGIN + self.row_token * crop.num_rows + _END)


def _check_budget(name: str, value: Any) -> int:
    if (budget := check.integer(name, value, 1)) not in TOKEN_BUDGETS:
        check.refuse(name, f"one of {', '.join(map(str, TOKEN_BUDGETS))}", budget)
    return budget


def _grid(height: int, width: int, side: int, budget: int) -> tuple[int, int]:
    """The rows and columns of tokens, each of which is `side` pixels square."""
    factor = math.sqrt(budget * side**2 / (height * width))
    rows, columns = (math.floor(factor * length / side) for length in (height, width))
    if rows and columns:
        return rows, columns
    count = min(max(height, width) // min(height, width), budget)  # of a strip
    return (count, 1) if rows else (1, count)
