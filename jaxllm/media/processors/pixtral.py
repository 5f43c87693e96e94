"""Mistral 3 sees a picture at its own size, up to a limit, and marks where each row ends."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import jaxllm._checks as check
from jaxllm.media.pixels import Pixels
from jaxllm.media.processor import Prepared, Processor, read_size

if TYPE_CHECKING:
    from PIL.Image import Image

_BREAK, _END = "[IMG_BREAK]", "[IMG_END]"


@dataclass(frozen=True, kw_only=True)
class PixtralProcessor(Processor):
    option_names = ("size",)

    placeholder: str = "[IMG]"
    row_token: str = "[IMG]"
    pixels: Pixels
    merge: int  # a token is a square of this many patches a side
    max_edge: int  # the most that the tower takes
    longest_edge: int = 1024

    def with_options(self, options: Mapping[str, Any]) -> Self:
        [edge] = read_size(options, longest_edge=self.longest_edge)
        edge = check.integer("size's longest_edge", edge, 1, self.max_edge)
        return replace(self, longest_edge=edge)

    def prepare(self, decoded: "Image") -> Prepared:
        side = self.merge * self.pixels.patch_size
        shrink = max(max(decoded.size) / self.longest_edge, 1)
        columns, rows = (math.ceil(max(int(x / shrink), 1) / side) for x in decoded.size)
        image = self.pixels.resize(decoded, rows * side, columns * side)
        crop = self.pixels.whole(image, self.merge)
        return Prepared((crop,), _BREAK.join([self.row_token * columns] * rows) + _END)
