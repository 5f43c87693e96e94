"""Runs those of transformers' image processors that have no variant for Pillow.

Their own code runs, and the few functions that it takes from torchvision are replaced.
"""

import importlib.util
import sys
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from PIL import Image


def _resize(images, size, interpolation, antialias=True):
    """Pillow's, which is a level or two from torchvision's in one byte of 200."""
    height, width = map(int, size)
    pictures = images.reshape(-1, *images.shape[-3:]).permute(0, 2, 3, 1).numpy()
    resized = np.stack(
        [Image.fromarray(x).resize((width, height), interpolation) for x in pictures]
    )
    return torch.from_numpy(resized).permute(0, 3, 1, 2).reshape(*images.shape[:-2], height, width)


def _pad(images, padding, fill):
    left, top, right, bottom = map(int, padding)
    return torch.nn.functional.pad(images, (left, right, top, bottom), value=max(fill))


def _normalize(images, mean, std, **_):
    mean, std = (torch.as_tensor(x, dtype=images.dtype)[:, None, None] for x in (mean, std))
    return ((images - mean) / std).float()  # Llama 4's are bfloat16, and its oracle is float32


def _import_privately(name, standing_in):
    """`standing_in` are modules that only this copy sees."""
    spec = importlib.util.find_spec(f"transformers.models.{name}")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, standing_in | {spec.name: module}):
        spec.loader.exec_module(module)
    return module


@cache
def _image_module(model_type):
    functional = SimpleNamespace(resize=_resize, pad=_pad, InterpolationMode=Image.Resampling)
    standing_in = {"torchvision.transforms.v2": SimpleNamespace(functional=functional)}
    return _import_privately(f"{model_type}.image_processing_{model_type}", standing_in)


def image_processor(model_type, class_name):
    processor = getattr(_image_module(model_type), class_name)
    processor.resize = lambda _, x, size, resample: _resize(x, (size.height, size.width), resample)
    processor.process_image = lambda _, x, **__: torch.tensor(np.array(x)).permute(2, 0, 1)
    processor.normalize = staticmethod(_normalize)
    return processor


@cache
def whole_processor(model_type, class_name):
    """Some import the variant for torchvision, even if they are given that for Pillow."""
    images = _image_module(model_type)
    module = _import_privately(f"{model_type}.processing_{model_type}", {images.__name__: images})
    return getattr(module, class_name)
