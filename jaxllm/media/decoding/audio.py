"""Turns a sound, however it is stored, into float32 samples of one channel at a model's rate."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxllm import _checks
from jaxllm.errors import InvalidArgumentError
from jaxllm.media.decoding.libraries import require_libraries
from jaxllm.media.decoding.limits import DEFAULT_LIMITS, MediaLimits

MIN_RATE, MAX_RATE = 1_000, 384_000
MAX_CHANNELS = 64
MAX_AMPLITUDE = 16  # full scale is 1, which lossy codecs and float files overshoot


def decode_audio(source: Any, rate: int, limits: MediaLimits = DEFAULT_LIMITS) -> np.ndarray:
    """A new array, from a file's bytes, `(samples, their rate)`, or samples at `rate`.

    Samples that need no resampling need no library either.
    """
    blocks: Iterable[tuple[np.ndarray, int]]
    if isinstance(source, bytes | bytearray | memoryview):
        require_libraries("audio")
        from jaxllm.media.decoding.audio_files import read_blocks

        blocks = read_blocks(bytes(source), limits)
    else:
        is_pair = isinstance(source, tuple | list) and len(source) == 2
        samples, source_rate = source if is_pair else (source, rate)
        blocks = [(_channels_first(samples), _whole_rate(source_rate))]

    parts, seconds = [np.zeros(0, np.float32)], 0.0

    def checked(block: np.ndarray, block_rate: int) -> np.ndarray:
        nonlocal seconds
        seconds += block.shape[1] / block_rate
        limits.check_seconds(round(seconds, 6))
        return _to_mono(block)

    # Files that were joined end to end may change their rate on the way.
    for run_rate, run in itertools.groupby(blocks, lambda block: _whole_rate(block[1])):
        parts.append(_resample((checked(*block) for block in run), run_rate, rate))
    if not seconds:
        raise InvalidArgumentError("the audio has no samples")
    return np.concatenate(parts)


def _whole_rate(rate: Any) -> int:
    rate = int(rate) if isinstance(rate, float) and rate.is_integer() else rate
    return _checks.integer("the audio's sampling rate", rate, MIN_RATE, MAX_RATE)


def _channels_first(source: Any) -> np.ndarray:
    expected = "a file's bytes, an array of samples, or a pair of samples and their rate"
    if not isinstance(source, list) and not hasattr(source, "__array__"):
        _checks.refuse("audio", expected, source)
    try:
        samples = np.asarray(source)
    except (TypeError, ValueError, RuntimeError):  # ragged lists, or a tensor on a GPU
        _checks.refuse("audio", expected, source)
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and min(samples.shape) > MAX_CHANNELS):
        _checks.refuse(
            "audio's shape", f"[sample] with 1 to {MAX_CHANNELS} channels", samples.shape
        )
    if not samples.size:
        raise InvalidArgumentError("the audio has no samples")
    # Libraries differ on the order of the axes, so the shorter is taken for the channels.
    has_channels_last = samples.ndim == 2 and samples.shape[0] > samples.shape[1]
    return samples.T if has_channels_last else np.atleast_2d(samples)


def _to_mono(block: np.ndarray) -> np.ndarray:
    """`block` is `[channel, sample]`. Integers use the whole range of their type."""
    kind, half_range = block.dtype.kind, 2.0 ** (8 * block.itemsize - 1)
    if kind in "iu" and block.itemsize <= 4:
        mono = block.mean(axis=0, dtype=np.float32) / half_range
        return mono - 1 if kind == "u" else mono
    if kind != "f":
        _checks.refuse("audio samples", "floats, or integers of up to 32 bits", str(block.dtype))
    if not (peak := np.abs(block).max(initial=0)) <= MAX_AMPLITUDE:
        _checks.refuse("audio samples", "finite, with a full scale of -1 to 1", float(peak))
    return block.mean(axis=0, dtype=np.float32)


def _resample(blocks: Iterable[np.ndarray], source_rate: int, rate: int) -> np.ndarray:
    """The filter and the length are those of transformers' and librosa's loaders."""
    if source_rate == rate:
        return np.concatenate(list(blocks))
    require_libraries("audio")
    import soxr

    stream = soxr.ResampleStream(source_rate, rate, num_channels=1, quality="HQ")
    parts, num_samples = [], 0
    for block in blocks:
        parts.append(stream.resample_chunk(block))
        num_samples += len(block)
    parts.append(stream.resample_chunk(np.zeros(0, np.float32), last=True))
    parts.append(np.zeros(1, np.float32))  # soxr rounds the length, and the loaders round it up
    return np.concatenate(parts)[: math.ceil(num_samples * rate / source_rate)]
