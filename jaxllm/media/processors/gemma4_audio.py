"""Gemma 4 hears up to 30 seconds at a time, as 25 tokens a second."""

from dataclasses import dataclass

import numpy as np

from jaxllm.errors import InvalidArgumentError
from jaxllm.media.mel import MelSpectrum
from jaxllm.media.processor import Crop, Prepared, Processor

MAX_SAMPLES = 480_000
FRAMES_PER_ROW = 4
_PADDING_SECONDS = 0.25  # what a codec may have added to a clip of the greatest length


@dataclass(frozen=True, kw_only=True)
class _GemmaAudio(Processor):
    modality = "audio"

    placeholder: str = "<|audio|>"
    row_token: str = "<|audio|>"

    def prepare(self, decoded: np.ndarray) -> Prepared:
        rate = self.sampling_rate
        if len(decoded) > MAX_SAMPLES + _PADDING_SECONDS * rate:
            raise InvalidArgumentError(
                f"the audio is {len(decoded) / rate:.1f} seconds long, and this model takes at "
                f"most {MAX_SAMPLES / rate:g} seconds in one clip. Send it as several"
            )
        crop = self._crop(decoded[:MAX_SAMPLES])
        return Prepared((crop,), f"<|audio>{self.row_token * crop.num_rows}<audio|>")

    def _crop(self, samples: np.ndarray) -> Crop:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class MelProcessor(_GemmaAudio):
    spectrum: MelSpectrum

    def _crop(self, samples: np.ndarray) -> Crop:
        # A frame counts only if the clip goes on past its end.
        length, hop = self.spectrum.frame_length, self.spectrum.hop_length
        num_frames = (len(samples) + length // 2 - length - 1) // hop + 1
        if num_frames < 1:
            raise InvalidArgumentError(f"the audio is too short: it has {len(samples)} samples")
        frames = self.spectrum.log_mels(samples, num_frames).astype(np.float32)
        return Crop(num_frames, {"frames": frames}, -(-num_frames // FRAMES_PER_ROW))


@dataclass(frozen=True, kw_only=True)
class WaveProcessor(_GemmaAudio):
    """For the model without an encoder, which takes the samples themselves."""

    samples_per_row: int

    def _crop(self, samples: np.ndarray) -> Crop:
        padded = np.pad(samples, (0, -len(samples) % self.samples_per_row))
        frames = padded.reshape(-1, self.samples_per_row)
        return Crop(len(frames), {"frames": frames}, len(frames))
