"""Reads audio files with the FFmpeg libraries that PyAV carries."""

import io
import re
from collections.abc import Iterator
from typing import Any, NoReturn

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
# PyAV 18, the last for Python 3.11, fails on tags that are not UTF-8. Later ones lack this keyword.
_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
_PADDING_SECONDS = 0.5  # what an encoder may add to a clip, and its decoder drops
_UNKNOWN_SIZE = 0x7F000000  # programs that write WAV to a pipe declare about 2 GiB, or more
_MP3_SIZE = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)", re.DOTALL)
_MAX_MP3_GAPS = 16


def read_blocks(data: bytes, limits: MediaLimits) -> Iterator[tuple[np.ndarray, int]]:
    """Gives `[channel, sample]` arrays, each with its rate."""
    limits.check_file("audio", data)
    try:
        with _open(data) as container:
            if _is_cut_short(container, data, _measure(container, limits)):
                _damaged("it is shorter than its header says")
        with _open(data) as container:
            for frame in _frames(container):
                yield _samples(frame), frame.sample_rate
    except av.FFmpegError as error:
        _damaged(error.strerror)


def _open(data: bytes) -> InputContainer:
    try:
        return av.open(io.BytesIO(data), "r", container_options=_OPTIONS, **_TAGS)
    except (av.FFmpegError, OSError, ValueError, OverflowError):  # the last from seeks in `data`
        is_avi = data[8:12] == b"AVI "
        what = "video is not supported" if is_avi else "this file is damaged or has another format"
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


def _measure(container: InputContainer, limits: MediaLimits) -> float:
    """When the packets end. None is decoded, and the header, which may lie, is not asked."""
    stream, seconds, end = _audio_stream(container), 0.0, 0.0
    tick = float(stream.time_base or 0)
    for packet in container.demux(stream):
        # In an Ogg file of one page, the last duration can wrap around from below zero.
        duration = packet.duration if packet.duration and packet.duration < 2**31 else 0
        seconds += duration * tick
        end = max(end, seconds, ((packet.pts or 0) + duration) * tick)
        limits.check_seconds(seconds - _PADDING_SECONDS)
    return end


def _is_cut_short(container: InputContainer, data: bytes, seconds: float) -> bool:
    """FFmpeg reads what is left of such a file without complaint."""
    if data.startswith(b"RIFF"):
        return len(data) + 8 < int.from_bytes(data[4:8], "little") < _UNKNOWN_SIZE
    if container.format.name == "ogg":  # a page has 27 bytes, a table of sizes, and the packets
        page = data[data.rfind(b"OggS\0") :]
        return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    if container.format.name in ("mp3", "aac"):  # FFmpeg may guess their length from the bit rate
        size = _MP3_SIZE.search(data)
        return size is not None and len(data) < 0.98 * int.from_bytes(size[1], "big")
    return seconds < 0.98 * (container.duration or 0) / av.time_base - 0.1


def _frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    # Where MP3 files were joined or tagged, the tags reach the decoder, and players skip them.
    num_spare = _MAX_MP3_GAPS if container.format.name == "mp3" else 0
    for packet in container.demux(_audio_stream(container)):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if (num_spare := num_spare - 1) < 0:
                raise


def _samples(frame: av.AudioFrame) -> np.ndarray:
    samples = frame.to_ndarray()
    return samples if frame.format.is_planar else samples.reshape(frame.samples, -1).T


def _damaged(reason: str | None) -> NoReturn:
    raise InvalidArgumentError(f"the audio file is damaged: {reason}") from None
