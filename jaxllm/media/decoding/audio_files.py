"""Reads audio files with the FFmpeg libraries that PyAV carries."""

import io
from collections.abc import Iterator
from typing import NoReturn

import av
import numpy as np
from av.container import InputContainer

from jaxllm.errors import InvalidArgumentError
from jaxllm.media.decoding.limits import MediaLimits

FORMATS = ("WAV", "AIFF", "FLAC", "MP3", "Ogg", "AAC", "M4A", "WebM")

# FFmpeg also knows playlists, which name other files and URLs, and hundreds of rare codecs.
_DEMUXERS = ("wav", "aiff", "flac", "mp3", "ogg", "aac", "mov", "matroska")
_PCM_TYPES = ("s16", "s24", "s32", "f32", "f64")
_DECODERS = (
    *("flac", "alac", "mp3float", "vorbis", "opus", "aac"),
    *("pcm_u8", "pcm_s8", "pcm_alaw", "pcm_mulaw", "adpcm_ima_wav", "adpcm_ms"),
    *(f"pcm_{kind}{order}" for kind in _PCM_TYPES for order in ("le", "be")),
)
_OPTIONS = {
    "format_whitelist": ",".join(_DEMUXERS),
    "codec_whitelist": ",".join(_DECODERS),  # opening a file decodes a little of every stream
    "protocol_whitelist": "none",
}
_PADDING_SECONDS = 0.5  # what an encoder may add to a clip, and its decoder drops
_UNKNOWN_SIZE = 0x7F000000  # programs that write WAV to a pipe declare about 2 GiB, or more


def read_blocks(data: bytes, limits: MediaLimits) -> Iterator[tuple[np.ndarray, int]]:
    """Gives `[channel, sample]` arrays, each with its rate."""
    limits.check_file("audio", data)
    try:
        with _open(data) as container:
            _check_length(container, data, limits)
        with _open(data) as container:
            for frame in container.decode(_audio_stream(container)):
                yield _samples(frame), frame.sample_rate
    except av.FFmpegError as error:
        _damaged(error.strerror)


def _open(data: bytes) -> InputContainer:
    try:
        return av.open(io.BytesIO(data), "r", container_options=_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError, OverflowError):  # the last from seeks in `data`
        what = (
            "video is not supported"
            if data[8:12] == b"AVI "
            else ("this file is damaged or has another format")
        )
        raise InvalidArgumentError(f"{what}; audio must be one of {', '.join(FORMATS)}") from None


def _audio_stream(container: InputContainer) -> av.AudioStream:
    if any(not s.disposition & s.disposition.attached_pic for s in container.streams.video):
        raise InvalidArgumentError("video is not supported; send its sound as an audio file")
    if not container.streams.audio:
        raise InvalidArgumentError("the file holds no audio")
    stream = container.streams.audio[0]
    name = stream.codec_context.name if stream.codec_context else "unknown"
    if name not in _DECODERS:
        raise InvalidArgumentError(f"the audio's codec ({name}) is not supported")
    stream.codec_context.thread_count = 1
    return stream


def _check_length(container: InputContainer, data: bytes, limits: MediaLimits) -> None:
    """Adds up the packets without decoding them, as a header may lack the length, or lie."""
    stream, seconds = _audio_stream(container), 0.0
    for packet in container.demux(stream):
        seconds += float((packet.duration or 0) * (stream.time_base or 0))
        limits.check_seconds(seconds - _PADDING_SECONDS)
    if data.startswith(b"RIFF"):  # FFmpeg would measure what is left of the file
        is_cut = len(data) + 8 < int.from_bytes(data[4:8], "little") < _UNKNOWN_SIZE
    elif container.format.name in ("mp3", "aac"):  # their length is a guess from the bit rate
        is_cut = False
    else:
        declared = (container.duration or 0) / av.time_base
        is_cut = seconds < 0.98 * declared - 0.1
    if is_cut:
        _damaged("it is shorter than its header says")


def _samples(frame: av.AudioFrame) -> np.ndarray:
    samples = frame.to_ndarray()
    return samples if frame.format.is_planar else samples.reshape(frame.samples, -1).T


def _damaged(reason: str | None) -> NoReturn:
    raise InvalidArgumentError(f"the audio file is damaged: {reason}") from None
