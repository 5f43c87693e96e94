"""Mel spectrograms, which audio towers take in place of samples."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# Slaney's scale is linear up to here, and logarithmic above.
_KNEE_HZ, _KNEE_MELS, _MELS_PER_LOG = 1000.0, 15.0, 27 / np.log(6.4)


@dataclass(frozen=True, kw_only=True)
class MelSpectrum:
    """Frame `i` is a Hann window centred on sample `i * hop_length`, with silence around a clip."""

    sampling_rate: int
    num_mels: int
    frame_length: int
    hop_length: int
    fft_length: int
    band_hz: tuple[float, float]
    is_periodic: bool  # whether the window lacks its last zero
    is_slaney: bool  # with his scale and filters of equal area, and else HTK's, of equal height
    power: int  # of the magnitudes
    floor: float  # added before the logarithm

    def log_mels(self, samples: np.ndarray, num_frames: int) -> np.ndarray:
        """Float64 `[frame, mel]`."""
        length = self.frame_length
        padded = np.pad(samples.astype(np.float64), (length // 2, length))
        frames = sliding_window_view(padded, length)[:: self.hop_length][:num_frames]
        window = np.hanning(length + self.is_periodic)[:length]
        magnitudes = np.abs(np.fft.rfft(frames * window, self.fft_length))
        return np.log(magnitudes**self.power @ self._filters + self.floor)

    @cached_property
    def _filters(self) -> np.ndarray:
        """`[frequency, mel]`: triangles, each from the peak before it to the peak after it."""
        corners = self._even_in_mels(self.num_mels + 2)
        frequencies = np.fft.rfftfreq(self.fft_length, 1 / self.sampling_rate)
        triangles = [np.interp(frequencies, x, (0, 1, 0)) for x in sliding_window_view(corners, 3)]
        return np.transpose(triangles) * (2 / (corners[2:] - corners[:-2]) if self.is_slaney else 1)

    def _even_in_mels(self, count: int) -> np.ndarray:
        """Frequencies in Hz, from one end of the band to the other."""
        low, high = self.band_hz
        if not self.is_slaney:
            return np.geomspace(700 + low, 700 + high, count) - 700
        ends = np.array(self.band_hz) / _KNEE_HZ
        low, high = np.minimum(ends, 1) * _KNEE_MELS + np.log(np.maximum(ends, 1)) * _MELS_PER_LOG
        mels = np.linspace(low, high, count)
        above = np.exp((mels - _KNEE_MELS) / _MELS_PER_LOG)
        return _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above)
