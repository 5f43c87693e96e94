"""Qwen3.5 and Qwen3.6 see a picture whole, at about its own size."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.media.pixels import Pixels
from jaxllm.media.processor import Prepared, Processor, read_size

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PATCHES = 2**16
_MAX_RATIO = 200


@dataclass(frozen=True, kw_only=True)
class QwenProcessor(Processor):
    option_names = "min_pixels", "max_pixels", "size"

    placeholder: str = "<|image_pad|>"
    row_token: str = "<|image_pad|>"
    markers: tuple[str, str] = ("<|vision_start|>", "<|vision_end|>")
    pixels: Pixels
    merge: int  # a token is a square of this many patches a side
    min_pixels: int = 56 * 56
    max_pixels: int = 28 * 28 * 1280

    def with_options(self, options: Mapping[str, Any]) -> Self:
        # Whatever their names, the fields of `size` are areas.
        areas = read_size(options, shortest_edge=self.min_pixels, longest_edge=self.max_pixels)
        low, high = (
            check.integer(name, area if options.get(name) is None else options[name], 1, 2**31)
            for name, area in zip(("min_pixels", "max_pixels"), areas, strict=True)
        )
        return replace(self, min_pixels=low, max_pixels=high)

    def prepare(self, decoded: "Image") -> Prepared:
        merge, patch = self.merge, self.pixels.patch_size
        rows, columns = self._grid(decoded.height, decoded.width)
        if (num_patches := rows * columns * merge**2) > MAX_PATCHES:
            raise InvalidArgumentError(
                f"the image would have {num_patches:,} patches, and the most is {MAX_PATCHES:,}. "
                "Lower min_pixels or max_pixels in mm_processor_kwargs"
            )
        image = self.pixels.resize(decoded, rows * merge * patch, columns * merge * patch)
        crop = self.pixels.whole(image, merge)
        positions = np.indices((1, rows, columns), np.int32).reshape(3, -1)
        return Prepared((crop,), self.row_token * crop.num_rows, positions)

    def _grid(self, height: int, width: int) -> list[int]:
        """The rows and columns of tokens."""
        sides, unit = (height, width), self.pixels.patch_size * self.merge
        if max(sides) / min(sides) > _MAX_RATIO:
            raise InvalidArgumentError(
                f"the image is {width:,} x {height:,} pixels, and this model takes none whose "
                f"longer side is over {_MAX_RATIO} times its shorter"
            )
        nearest = [round(side / unit) for side in sides]
        if (area := math.prod(nearest) * unit**2) > self.max_pixels:
            excess = math.sqrt(height * width / self.max_pixels)
            return [max(math.floor(side / excess / unit), 1) for side in sides]
        if area < self.min_pixels:
            lack = math.sqrt(self.min_pixels / (height * width))
            return [math.ceil(side * lack / unit) for side in sides]
        return nearest
