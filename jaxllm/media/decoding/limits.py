"""How large one image or clip may be."""

from dataclasses import dataclass

from jaxllm import _checks
from jaxllm.errors import InvalidArgumentError


@dataclass(frozen=True, kw_only=True)
class MediaLimits:
    max_bytes: int = 64 * 2**20  # of a file
    max_pixels: int = 2**26  # a phone's 64 megapixels, and below where Pillow starts to warn
    max_seconds: float = 600.0

    def __post_init__(self) -> None:
        _checks.integer("max_bytes", self.max_bytes, 1)
        _checks.integer("max_pixels", self.max_pixels, 1)
        _checks.positive("max_seconds", self.max_seconds)

    def check_file(self, noun: str, data: bytes) -> None:
        if not data:
            raise InvalidArgumentError(f"the {noun} file is empty")
        if len(data) > self.max_bytes:
            raise InvalidArgumentError(
                f"the {noun} file has {len(data):,} bytes, and the limit is {self.max_bytes:,}"
            )

    def check_pixels(self, width: int, height: int) -> None:
        if not 0 < width * height <= self.max_pixels:
            raise InvalidArgumentError(
                f"the image is {width:,} x {height:,}, and must have from 1 to "
                f"{self.max_pixels:,} pixels"
            )

    def check_seconds(self, seconds: float) -> None:
        if seconds > self.max_seconds:
            raise InvalidArgumentError(
                f"the audio is longer than the limit of {self.max_seconds:g} seconds"
            )


DEFAULT_LIMITS = MediaLimits()
