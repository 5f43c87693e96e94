"""Resizes pictures and cuts them into patches. Pixels stay bytes until they are on the device."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxllm.media.processor import Crop

if TYPE_CHECKING:
    from PIL.Image import Image

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers, which processors' files use
CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
NUM_CHANNELS = 3


@dataclass(frozen=True)
class Pixels:
    """How a family resamples a picture, and which value each byte then stands for."""

    patch_size: int
    resample: int
    scale: tuple[float, ...]  # for each channel
    shift: tuple[float, ...]

    def resize(self, image: "Image", height: int, width: int) -> "Image":
        return image.resize((width, height), self.resample)

    def arrays(self, image: "Image | np.ndarray", block: int = 1) -> dict[str, np.ndarray]:
        """What `PatchProjection` takes, in the order of `patch_places`."""
        pixels, side = np.asarray(image), self.patch_size
        rows, columns = (x // side // block for x in pixels.shape[:2])
        pixels = pixels[: rows * block * side, : columns * block * side]
        blocks = pixels.reshape(rows, block, side, columns, block, -1).transpose(0, 3, 1, 4, 2, 5)
        patches = blocks.reshape(rows * columns * block**2, -1)
        return {"patches": patches, "levels": np.array([self.scale, self.shift], np.float32)}

    def tile(self, image: "Image", num_rows: int) -> Crop:
        """For a tower that takes squares of one size."""
        arrays = self.arrays(image)
        return Crop(len(arrays["patches"]), arrays, num_rows)

    def whole(self, image: "Image | np.ndarray", merge: int) -> Crop:
        """For a tower that takes any grid, and makes a row of `merge` by `merge` patches."""
        pixels = np.asarray(image)
        rows, columns = (x // self.patch_size for x in pixels.shape[:2])
        arrays = self.arrays(pixels, merge) | {"places": patch_places(rows, columns, merge)}
        return Crop(rows * columns, arrays, rows * columns // merge**2)


def patch_places(rows: int, columns: int, block: int = 1) -> np.ndarray:
    """Int32 `[patch, 2]`: rows and columns. Each square of `block` patches a side is together."""
    places = np.indices((rows, columns), np.int32)
    blocks = places.reshape(2, rows // block, block, columns // block, block)
    return blocks.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
