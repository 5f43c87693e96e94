"""Gemma 3 sees a picture stretched to a square, and with pan and scan also parts of a long one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import jaxllm._checks as check
from jaxllm.media.pixels import Pixels
from jaxllm.media.processor import Check, Prepared, Processor

if TYPE_CHECKING:
    from PIL.Image import Image

_MAX_CROPS = 16
_CHECKS: dict[str, Check] = {
    "do_pan_and_scan": check.flag,
    "pan_and_scan_min_crop_size": partial(check.integer, low=1),
    "pan_and_scan_max_num_crops": partial(check.integer, low=1, high=_MAX_CROPS),
    "pan_and_scan_min_ratio_to_activate": check.positive,
}


@dataclass(frozen=True, kw_only=True)
class Gemma3Processor(Processor):
    option_names = tuple(_CHECKS)

    placeholder: str = "<start_of_image>"
    row_token: str = "<image_soft_token>"
    pixels: Pixels
    side: int
    num_rows: int
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: int = 256
    pan_and_scan_max_num_crops: int = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2

    def with_options(self, options: Mapping[str, Any]) -> Self:
        return self._with_checked(options, **_CHECKS)

    def prepare(self, decoded: "Image") -> Prepared:
        text = f"\n\n{self.placeholder}{self.row_token * self.num_rows}<end_of_image>\n\n"
        if parts := self._parts(decoded):
            # The model was trained on these words.
            words = "Here is the original image {} and here are some crops to help you see better "
            text = words.format(text) + " ".join([text] * len(parts))
        squares = (self.pixels.resize(x, self.side, self.side) for x in (decoded, *parts))
        return Prepared(tuple(self.pixels.tile(x, self.num_rows) for x in squares), text)

    def _parts(self, image: "Image") -> list["Image"]:
        """Side by side along the longer edge."""
        (shorter, longer), least = sorted(image.size), self.pan_and_scan_min_crop_size
        if not self.do_pan_and_scan or longer / shorter < self.pan_and_scan_min_ratio_to_activate:
            return []
        count = max(min(math.floor(longer / shorter + 0.5), longer // least), 2)
        step = -(-longer // min(count, self.pan_and_scan_max_num_crops))
        if min(step, shorter) < least:
            return []
        spans = [(start, min(start + step, longer)) for start in range(0, longer, step)]
        if image.width == longer:
            return [image.crop((start, 0, end, shorter)) for start, end in spans]
        return [image.crop((0, start, shorter, end)) for start, end in spans]
