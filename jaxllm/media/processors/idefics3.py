"""Idefics 3 and SmolVLM see a picture as a grid of square tiles, and then as a whole."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import jaxllm._checks as check
from jaxllm.media.pixels import Pixels
from jaxllm.media.processor import Prepared, Processor, read_size

if TYPE_CHECKING:
    from PIL.Image import Image

_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"
_MAX_EDGE = 4096  # as in transformers


@dataclass(frozen=True, kw_only=True)
class Idefics3Processor(Processor):
    option_names = "size", "do_image_splitting"

    placeholder: str = "<image>"
    row_token: str = "<image>"
    pixels: Pixels
    tile_size: int
    rows_per_tile: int
    longest_edge: int = 1456
    do_image_splitting: bool = True

    def with_options(self, options: Mapping[str, Any]) -> Self:
        [edge] = read_size(options, longest_edge=self.longest_edge)
        edge = check.integer("size's longest_edge", edge, 1, _MAX_EDGE)
        resized = replace(self, longest_edge=edge)
        return resized._with_checked(options, do_image_splitting=check.flag)

    def prepare(self, decoded: "Image") -> Prepared:
        resize, side = self.pixels.resize, self.tile_size
        image = resize(decoded, *_with_longer_side(decoded, self.longest_edge, 2, least=1))
        if self.do_image_splitting:
            longer = _round_up(max(image.size), side)
            image = resize(image, *_with_longer_side(image, longer, side, least=side))
        rows_text, tiles, text = self.row_token * self.rows_per_tile, [], ""
        if self.do_image_splitting and max(image.size) > side:
            for row, top in enumerate(range(0, image.height, side), 1):
                for column, left in enumerate(range(0, image.width, side), 1):
                    tiles.append(image.crop((left, top, left + side, top + side)))
                    text += f"{_AROUND}<row_{row}_col_{column}>{rows_text}"
                text += "\n"
            text += "\n"
        tiles.append(resize(image, side, side))
        crops = tuple(self.pixels.tile(x, self.rows_per_tile) for x in tiles)
        return Prepared(crops, f"{text}{_AROUND}{_WHOLE}{rows_text}{_AROUND}")


def _with_longer_side(image: "Image", longer: int, multiple: int, least: int) -> tuple[int, int]:
    """Height and width, of which the shorter is rounded up to a multiple."""
    is_wide, ratio = image.width >= image.height, image.width / image.height
    shorter = max(_round_up(int(longer / ratio if is_wide else longer * ratio), multiple), least)
    return (shorter, longer) if is_wide else (longer, shorter)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
