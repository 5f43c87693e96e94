"""Sounds for tests, and the files that hold them."""

import io

import numpy as np


def make_sound(seconds, rate=16_000, seed=0, noise=0.0):
    """Tones below 3 kHz that swell and fade. Without noise, it is the same sound at any rate."""
    rng = np.random.default_rng(seed)
    time = np.arange(round(seconds * rate))[:, None] / rate
    pitches, phases, beats = rng.uniform(100, 3000, 8), rng.uniform(0, 6, 8), rng.uniform(1, 9, 8)
    tones = np.sin(2 * np.pi * pitches * time + phases) * np.sin(np.pi * beats * time) ** 2
    sound = tones.mean(axis=1) * np.sin(np.pi * time[:, 0] / seconds)
    return (sound + noise * rng.standard_normal(len(sound))).astype(np.float32)


def sound_file(samples, rate=16_000, format="WAV", subtype=None):
    """Written by libsndfile, which jaxllm does not use. `samples` is `[sample, channel]`."""
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format)
    return file.getvalue()


def ffmpeg_file(samples, rate, container, codec, options=None, picture=None):
    """For what libsndfile lacks. `picture` adds a stream of one frame: "video" or "cover"."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", container, options=options) as output:
        stream = output.add_stream(codec, rate, layout="mono")
        if picture:
            is_cover = picture == "cover"
            video = output.add_stream("png" if is_cover else "mpeg4", width=16, height=16)
            if is_cover:
                video.pix_fmt, video.disposition = "rgb24", video.disposition.attached_pic
            frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            output.mux([*video.encode(frame), *video.encode()])
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()
