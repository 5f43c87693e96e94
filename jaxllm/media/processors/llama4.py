"""Llama 4 lays a picture on a grid of square tiles, and adds a thumbnail if it takes several."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, Self

import numpy as np

import jaxllm._checks as check
from jaxllm.media.pixels import Pixels
from jaxllm.media.processor import Crop, Prepared, Processor

if TYPE_CHECKING:
    from PIL.Image import Image

_BEGIN, _END = "<|image_start|>", "<|image_end|>"
_NEXT_TILE, _NEXT_ROW = "<|tile_x_separator|>", "<|tile_y_separator|>"
_MAX_TILES = 64


@dataclass(frozen=True, kw_only=True)
class Llama4Processor(Processor):
    option_names = "max_patches", "resize_to_max_canvas"

    placeholder: str = "<|image|>"
    row_token: str = "<|patch|>"
    pixels: Pixels
    rescale_factor: float  # already part of the pixels' scale; the tower rounds after it
    tile_size: int
    rows_per_tile: int
    max_patches: int = 16  # tiles, despite the name
    resize_to_max_canvas: bool = False

    def with_options(self, options: Mapping[str, Any]) -> Self:
        count = partial(check.integer, low=1, high=_MAX_TILES)
        return self._with_checked(options, max_patches=count, resize_to_max_canvas=check.flag)

    def prepare(self, decoded: "Image") -> Prepared:
        side, (rows, columns) = self.tile_size, self._grid(decoded.height, decoded.width)
        size = self._fitted(decoded.height, decoded.width, rows * side, columns * side)
        image = self.pixels.resize(decoded, *size)
        corners = product(range(0, rows * side, side), range(0, columns * side, side))
        # What a tile has beyond the picture is black.
        tiles = [image.crop((left, top, left + side, top + side)) for top, left in corners]
        tile_text, grid_text = self.row_token * self.rows_per_tile, ""
        if len(tiles) > 1:
            tiles.append(self.pixels.resize(decoded, side, side))
            grid_text = (_NEXT_TILE.join([tile_text] * columns) + _NEXT_ROW) * rows
        text = f"{_BEGIN}{grid_text}{self.placeholder}{tile_text}{_END}"
        return Prepared(tuple(map(self._crop, tiles)), text)

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        """That which enlarges least, or else shrinks least. Of several, it is the smallest."""
        side, limit = self.tile_size, self.max_patches
        scales = {
            (rows, columns): min(rows * side / height, columns * side / width)
            for rows in range(1, limit + 1)
            for columns in range(1, limit // rows + 1)
        }
        enlarging = [] if self.resize_to_max_canvas else [x for x in scales.values() if x >= 1]
        best = min(enlarging, default=max(scales.values()))
        return min((grid for grid, scale in scales.items() if scale == best), key=math.prod)

    def _fitted(self, height: int, width: int, *canvas: int) -> tuple[int, int]:
        """The picture's size on the canvas. By default it is enlarged only to fill one tile."""
        # transformers has the canvas in float32, and the last pixel depends on that.
        room: list[Any] = list(map(np.float32, canvas))
        if not self.resize_to_max_canvas:
            sides = zip((height, width), room, strict=True)
            room = [min(max(own, self.tile_size), limit) for own, limit in sides]
        down, across = room[0] / height, room[1] / width
        if across < down:
            return max(int(min(height * across, room[0])), 1), int(room[1])
        return int(room[0]), max(int(min(width * down, room[1])), 1)

    def _crop(self, tile: "Image") -> Crop:
        patches, factor = self.pixels.arrays(tile)["patches"], self.rescale_factor
        std = factor / np.array(self.pixels.scale)
        levels = np.stack(np.broadcast_arrays(factor, -std * self.pixels.shift, std))
        arrays = {"patches": patches, "levels": levels.astype(np.float32)}
        return Crop(len(patches), arrays, self.rows_per_tile)
