"""Pictures that the tests make."""

import io

import numpy as np
from PIL import Image


def picture(width, height, seed=0):
    """Blobs of colour under noise, so that neither a shift nor another filter would pass."""
    rng = np.random.default_rng([seed, width, height])
    blobs = Image.fromarray(rng.integers(224, size=(5, 5, 3), dtype=np.uint8))
    smooth = np.asarray(blobs.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + rng.integers(32, size=smooth.shape, dtype=np.uint8))


def picture_file(width, height, seed=0, format="PNG"):
    picture(width, height, seed).save(file := io.BytesIO(), format)
    return file.getvalue()


def open_picture(file):
    return Image.open(io.BytesIO(file)).convert("RGB")
