"""Gemma 4 scales every picture, up or down, to about as many tokens as it is allowed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import jaxllm._checks as check
from jaxllm.media.pixels import Pixels, patch_places
from jaxllm.media.processor import Crop, Prepared, Processor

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
        budget = options.get("max_soft_tokens", self.max_soft_tokens)
        if (budget := check.integer("max_soft_tokens", budget, 1)) not in TOKEN_BUDGETS:
            check.refuse("max_soft_tokens", f"one of {', '.join(map(str, TOKEN_BUDGETS))}", budget)
        return replace(self, max_soft_tokens=budget)

    def prepare(self, decoded: "Image") -> Prepared:
        merge, side = self.merge, self.merge * self.pixels.patch_size
        rows, columns = _grid(decoded.height, decoded.width, side, self.max_soft_tokens)
        arrays = self.pixels.arrays(self.pixels.resize(decoded, rows * side, columns * side), merge)
        places = patch_places(rows * merge, columns * merge, merge)
        crop = Crop(len(places), arrays | {"places": places}, rows * columns)
        return Prepared((crop,), _BEGIN + self.row_token * crop.num_rows + _END)


def _grid(height: int, width: int, side: int, budget: int) -> tuple[int, int]:
    """The rows and columns of tokens, each of which is `side` pixels square."""
    factor = math.sqrt(budget * side**2 / (height * width))
    rows, columns = (math.floor(factor * length / side) for length in (height, width))
    if rows and columns:
        return rows, columns
    count = min(max(height, width) // min(height, width), budget)  # of a strip
    return (count, 1) if rows else (1, count)
