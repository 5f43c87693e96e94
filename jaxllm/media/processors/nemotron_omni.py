"""Nemotron Omni sees a picture whole, and hears a sound in clips of 30 seconds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.media.mel import MelSpectrum
from jaxllm.media.pixels import Pixels
from jaxllm.media.processor import Crop, Prepared, Processor

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PATCHES, MERGE = 13_312, 2
# Pictures are resized without rounding or clipping to bytes, so they travel as finer int16 values.
STEPS_PER_LEVEL = 64
CLIP_FRAMES, _MIN_FRAMES = 3000, 10  # vLLM's, after the model's training
_EPS = 1e-5


@dataclass(frozen=True, kw_only=True)
class ImageProcessor(Processor):
    option_names = "min_num_patches", "max_num_patches"

    placeholder: str = "<image>"
    row_token: str = "<image>"
    pixels: Pixels
    min_num_patches: int = 1024
    max_num_patches: int = MAX_PATCHES
    context_patches: int  # those of the context for which the processor's file was written

    def with_options(self, options: Mapping[str, Any]) -> Self:
        count = partial(check.integer, low=1, high=MAX_PATCHES)
        return self._with_checked(options, min_num_patches=count, max_num_patches=count)

    def prepare(self, decoded: "Image") -> Prepared:
        rows, columns = self.grid(decoded.height, decoded.width)
        if not 0 < rows * columns <= MAX_PATCHES:
            raise InvalidArgumentError(
                f"the image is {decoded.width:,} x {decoded.height:,} pixels, and its shape does "
                f"not fit in the {MAX_PATCHES:,} patches that this model takes"
            )
        sides = rows * self.pixels.patch_size, columns * self.pixels.patch_size
        bands = (self.pixels.resize(band.convert("F"), *sides) for band in decoded.split())
        channels = [np.asarray(band) for band in bands]
        steps = np.rint(np.stack(channels, axis=-1) * STEPS_PER_LEVEL).astype(np.int16)
        crop = self.pixels.whole(steps, MERGE)
        return Prepared((crop,), f"<img>{self.row_token * crop.num_rows}</img>")

    def grid(self, height: int, width: int) -> list[int]:
        """The rows and columns of patches. One is 0 for a picture that is too thin."""
        least = self.min_num_patches
        most = max(min(self.max_num_patches, self.context_patches), least)
        grid = [round(side / self.pixels.patch_size + 0.5) for side in (height, width)]
        grid = [math.floor(min(math.sqrt(most / math.prod(grid)), 1) * side) for side in grid]
        if 0 < math.prod(grid) < least < most:
            grid = [math.ceil(math.sqrt(least / math.prod(grid)) * side) for side in grid]
        for axis in (0, 1):
            if grid[axis] % MERGE:
                has_room = (grid[axis] + 1) * grid[1 - axis] <= most
                grid[axis] = grid[axis] + 1 if has_room else max(grid[axis] - 1, MERGE)
        return grid


@dataclass(frozen=True, kw_only=True)
class AudioProcessor(Processor):
    modality = "audio"

    placeholder: str = "<so_embedding>"
    row_token: str = "<so_embedding>"
    spectrum: MelSpectrum
    preemphasis: float
    frames_per_row: int

    def prepare(self, decoded: np.ndarray) -> Prepared:
        length = CLIP_FRAMES * self.spectrum.hop_length
        crops = tuple(
            self._crop(decoded[start : start + length], is_last=start + length >= len(decoded))
            for start in range(0, len(decoded), length)
        )
        num_rows = sum(crop.num_rows for crop in crops)
        return Prepared(crops, f"<so_start>{self.row_token * num_rows}<so_end>")

    def _crop(self, samples: np.ndarray, is_last: bool) -> Crop:
        hop = self.spectrum.hop_length
        samples = np.pad(samples, (0, max(_MIN_FRAMES * hop - len(samples), 0)))
        samples[1:] -= np.float32(self.preemphasis) * samples[:-1]
        mels = self.spectrum.log_mels(samples, len(samples) // hop)
        frames = (mels - mels.mean(0)) / (mels.std(0, ddof=1) + _EPS)
        # The sound's tokens are counted with one more frame than the encoder hears.
        num_rows = -(-(len(frames) + is_last) // self.frames_per_row)
        return Crop(len(frames), {"frames": frames.astype(np.float32)}, num_rows)
