"""A sound gives the same samples however it is stored, or a clear error."""

import os
import struct
import sys

import numpy as np
import pytest

from jaxllm.errors import InvalidArgumentError
from jaxllm.media.decoding import MediaLimits, audio_files, decode_audio
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.sounds import ffmpeg_file, make_sound, sound_file

RATE = 16_000
SOUND = make_sound(2)
_AT_48K = make_sound(2, 48_000)
FILES = {
    **{x: sound_file(_AT_48K, 48_000, x) for x in ("WAV", "AIFF", "FLAC", "MP3", "OGG")},
    "Opus": sound_file(_AT_48K, 48_000, "OGG", "OPUS"),
    "M4A": ffmpeg_file(_AT_48K, 48_000, "ipod", "aac"),
    "ALAC": ffmpeg_file(_AT_48K, 48_000, "ipod", "alac"),
    "WebM": ffmpeg_file(_AT_48K, 48_000, "webm", "libopus"),
}
# As a browser records it, with no length in its header.
RECORDING = ffmpeg_file(_AT_48K, 48_000, "webm", "libopus", {"live": "1"})


def assert_decodes_to(source, expected, tolerance):
    """`tolerance` is relative to the sound's loudness. A codec may add silence at the end."""
    samples = decode_audio(source, RATE)
    assert samples.dtype == np.float32
    assert 0 <= len(samples) - len(expected) <= (0.05 * RATE if tolerance > 0.01 else 0)
    error = samples[: len(expected)] - expected
    assert np.linalg.norm(error) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("name", FILES)
def test_formats(name):
    is_lossless = name in ("WAV", "AIFF", "FLAC", "ALAC")
    assert_decodes_to(FILES[name], SOUND, 1e-3 if is_lossless else 0.1)


@pytest.mark.parametrize("rate", [8000, 11_025, 16_000, 22_050, 44_100, 96_000, 192_000])
def test_rates(rate):
    sound = make_sound(2, rate)
    assert_decodes_to(sound_file(sound, rate, subtype="FLOAT"), SOUND, 1e-4)
    assert_decodes_to((sound, float(rate)), SOUND, 1e-4)


def test_what_the_model_s_rate_cannot_hold_is_filtered_out():
    whistle = np.sin(2 * np.pi * 8500 * np.arange(96_000) / 48_000) * np.hanning(96_000)
    assert_decodes_to((_AT_48K + whistle, 48_000), SOUND, 1e-4)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_24", "PCM_32", "DOUBLE", "ULAW", "IMA_ADPCM"])
def test_sample_types(subtype):
    tolerance = 0.1 if subtype in ("PCM_U8", "ULAW", "IMA_ADPCM") else 1e-5
    assert_decodes_to(sound_file(SOUND, subtype=subtype), SOUND, tolerance)


@pytest.mark.parametrize(("format", "tolerance"), [("WAV", 1e-3), ("FLAC", 1e-3), ("OGG", 0.2)])
@pytest.mark.parametrize("num_channels", [2, 6, 8])
def test_channels_are_averaged(format, tolerance, num_channels):
    channels = np.stack([make_sound(2, seed=seed) for seed in range(num_channels)], axis=1)
    assert_decodes_to(sound_file(channels, RATE, format), channels.mean(axis=1), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("num_samples", [441, 30_001, 30_002])
def test_a_file_gives_what_transformers_loads(num_samples, tmp_path):
    from transformers.audio_utils import load_audio

    channels = np.random.default_rng(0).uniform(-1, 1, (num_samples, 2))
    (file := tmp_path / "noise.wav").write_bytes(sound_file(channels, 44_100))
    expected = load_audio(str(file), RATE)
    np.testing.assert_allclose(decode_audio(file.read_bytes(), RATE), expected, atol=1e-6)


def test_arrays():
    stereo = np.stack([0.5 * SOUND, 1.5 * SOUND])
    pcm = np.rint(SOUND * 2**15).astype(np.int16)
    for source in (SOUND, SOUND.tolist(), (stereo, RATE), [stereo.T, RATE], pcm):
        assert_decodes_to(source, SOUND, 1e-3)
    assert not np.shares_memory(decode_audio(SOUND, RATE), SOUND)


def test_files_as_programs_leave_them():
    piped = bytearray(FILES["WAV"])
    piped[4:8] = piped[40:44] = b"\xff" * 4
    with_cover = ffmpeg_file(_AT_48K, 48_000, "mp3", "libmp3lame", picture="cover")
    for source in (piped, RECORDING, with_cover, FILES["MP3"] + b"TAG" + bytes(125)):
        assert_decodes_to(source, SOUND, 0.1)
    one_page = sound_file(make_sound(1, 8000), 8000, "OGG")
    assert len(decode_audio(one_page, RATE)) == pytest.approx(RATE, rel=0.05)
    joined = with_cover + ffmpeg_file(make_sound(2, 44_100), 44_100, "mp3", "libmp3lame")
    assert len(decode_audio(joined, RATE)) == pytest.approx(4 * RATE, rel=0.05)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "file is empty"),
        (b"hello", "another format; audio must be one of WAV"),
        (sound_file(SOUND, format="AU"), "another format"),
        (sound_file(SOUND, 8000, subtype="GSM610"), r"codec \(gsm_ms\) is not supported"),
        (ffmpeg_file(SOUND, RATE, "mp4", "aac", picture="video"), "video is not supported"),
        (ffmpeg_file(SOUND, RATE, "avi", "aac", picture="video"), "video is not supported"),
        (sound_file(SOUND[:0]), "no samples"),
        (sound_file(SOUND, 500), "sampling rate must be an integer from 1000 to 384000"),
        (sound_file(SOUND * np.nan, subtype="FLOAT"), "must be finite"),
        ("sound.wav", "must be a file's bytes, an array of samples, or a pair"),
        ([[0.0], [0.0, 0.0], []], "must be a file's bytes"),
        (SOUND[:0], "no samples"),
        (SOUND * 2**15, "full scale of -1 to 1"),
        (np.zeros(9, np.int64), "integers of up to 32 bits"),
        (np.zeros((99, 99)), "1 to 64 channels"),
        ((SOUND, 0), "sampling rate"),
        ((SOUND, None), "sampling rate"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_refusals(source, message):
    with pytest.raises(InvalidArgumentError, match=message):
        decode_audio(source, RATE)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile sound.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nfile:{}\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_cannot_name_another_file(playlist, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "sound.wav").write_bytes(FILES["WAV"])
    with pytest.raises(InvalidArgumentError, match="another format"):
        decode_audio(playlist.format(os.fspath(file)).encode(), RATE)


def test_limits_are_checked_before_decoding(monkeypatch):
    assert len(decode_audio(FILES["WAV"], RATE, MediaLimits(max_seconds=2))) == 2 * RATE
    with pytest.raises(InvalidArgumentError, match=r"longer than the limit of 1\.99 seconds"):
        decode_audio(FILES["WAV"], RATE, MediaLimits(max_seconds=1.99))
    monkeypatch.setattr(audio_files, "_frames", None)
    for source in (*FILES.values(), RECORDING, SOUND):
        with pytest.raises(InvalidArgumentError, match="longer than the limit of 1 second"):
            decode_audio(source, RATE, MediaLimits(max_seconds=1))
    with pytest.raises(InvalidArgumentError, match="bytes, and the limit is 99"):
        decode_audio(RECORDING, RATE, MediaLimits(max_bytes=99))


@pytest.mark.parametrize("name", FILES)
def test_damage_is_refused_or_harmless(name):
    rng, data = np.random.default_rng(0), FILES[name]
    count = 100 if IS_EXHAUSTIVE else 6
    for place in rng.integers(0.9 * len(data), size=count):
        if name not in ("OGG", "Opus") or b"OggS\0" not in data[place - 4 : place + 5]:
            with pytest.raises(InvalidArgumentError):
                decode_audio(data[:place], RATE)
    # Headers are at the ends.
    for place in rng.integers(-600, 600, size=count) % len(data):
        try:
            samples = decode_audio(data[:place] + rng.bytes(2) + data[place + 2 :], RATE)
        except InvalidArgumentError:
            continue
        assert np.isfinite(samples).all()


def test_only_files_and_other_rates_need_the_libraries(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert_decodes_to((SOUND, RATE), SOUND, 0)
    for source in (FILES["WAV"], (SOUND, 8000)):
        with pytest.raises(InvalidArgumentError, match=r"pip install 'jaxllm\[media\]'"):
            decode_audio(source, RATE)


def test_tags_need_not_be_utf_8():
    wav, title = sound_file(make_sound(0.2), 16_000, "WAV"), "Café!\0".encode("latin-1")
    info = b"INFOINAM" + struct.pack("<I", len(title)) + title
    chunks = wav[8:] + b"LIST" + struct.pack("<I", len(info)) + info
    tagged = b"RIFF" + struct.pack("<I", len(chunks)) + chunks
    np.testing.assert_array_equal(decode_audio(tagged, 16_000), decode_audio(wav, 16_000))
