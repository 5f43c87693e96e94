"""The audio towers of Gemma 4, and both towers of Nemotron Omni, against transformers'."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from jaxllm.errors import InvalidArgumentError
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.inspect import named_shapes
from jaxllm.models.towers import gemma4_audio, parakeet, radio
from jaxllm.models.towers.patches import pixel_values
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.hearing import (
    HEARING,
    NEMOTRON_OMNI,
    PUBLISHED,
    omni_image_processor,
    three_sounds,
)
from tests.support.pictures import picture, picture_file
from tests.support.sounds import make_sound, sound_file
from tests.support.towers import assert_tower_matches, encode, load_tower, save_media_model

pytestmark = pytest.mark.slow

PICTURES = [picture_file(61, 45), picture_file(19, 70, format="JPEG"), picture_file(9, 9)]
SOUNDS = three_sounds()[:2]
OMNI, GEMMA = HFConfig(PUBLISHED["nemotron_omni"]), HFConfig(PUBLISHED["gemma4"])
_NO_SETTINGS = HFConfig({})


def sound(seconds):
    return make_sound(seconds, noise=0.01)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda name: save_media_model(HEARING[name], tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize("name", HEARING)
def test_sounds_match_transformers(model_of, name):
    assert_tower_matches(model_of(name), SOUNDS, modality="audio")
    # Alone, for in a batch the row that Omni adds to such a length hears the others' padding.
    for seconds in (0.8, 30) if IS_EXHAUSTIVE else (0.8,):
        assert_tower_matches(model_of(name), [sound_file(sound(seconds))], modality="audio")


def test_omni_s_pictures_match_transformers(model_of):
    assert_tower_matches(model_of("nemotron_omni"), PICTURES)
    options = {"min_num_patches": 50, "max_num_patches": 70}
    assert_tower_matches(model_of("nemotron_omni"), PICTURES, options)


def test_omni_as_nvidia_publishes_it(tmp_path):
    """With other names and fewer settings, no gains or biases, and tensors that go unused."""
    fields = json.loads(json.dumps(NEMOTRON_OMNI.fields))
    fields["audio_config"] |= {"convolution_bias": False, "projection_bias": False}
    family = replace(NEMOTRON_OMNI, fields=fields, text_fields={"num_nextn_predict_layers": 1})
    model = save_media_model(family, tmp_path)
    for name, parameter in model.reference.named_parameters():
        if name.endswith("lambda1"):
            parameter.data.fill_(1)
    tensors = load_file(file := tmp_path / "model.safetensors")
    tensors = {name: x for name, x in tensors.items() if not name.endswith("lambda1")}
    tensors["sound_encoder.encoder.feature_extractor.featurizer.window"] = torch.ones(400)
    tensors["vision_model.radio_model.input_conditioner.norm_mean"] = torch.ones(3, 1, 1)
    assert "vision_projector.vision_final_layernorm.weight" in tensors
    save_file(tensors, file)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    fields["sound_config"] = fields.pop("audio_config")
    (tmp_path / "config.json").write_text(json.dumps(OMNI.fields | fields | {"llm_config": text}))
    images = model.processor.image_processor
    settings = {"norm_mean": images.image_mean, "norm_std": images.image_std}
    settings |= {"min_num_patches": 24, "max_num_patches": 160}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    (tmp_path / "processor_config.json").unlink()
    assert_tower_matches(model, PICTURES[:1])
    assert_tower_matches(model, SOUNDS[:1], modality="audio")


def test_omni_s_published_sizes():
    images, sounds = (named_shapes(x.TOWER.build(OMNI, "bfloat16")) for x in (radio, parakeet))
    assert images["blocks.31.attn.qkv.weight"].shape == (3840, 1280)
    assert images["patch_generator.pos_embed"].shape == (1, 128 * 128, 1280)
    assert images["patch_generator.cls_token.token"].shape == (10, 1280)
    assert images["projector.linear1.weight"].shape == (20480, 5120)
    assert sounds["subsampling.linear.weight"].shape == (1024, 4096)
    assert sounds["layers.23.conv.depthwise_conv.weight"].shape == (1024, 1, 9)
    assert "layers.0.conv.depthwise_conv.bias" not in sounds


@pytest.mark.parametrize(
    ("name", "modality"), [("gemma4", "audio"), *(("nemotron_omni", x) for x in ("audio", "image"))]
)
def test_padding_does_not_reach_real_rows(model_of, name, modality):
    tower, processor = load_tower(model_of(name).folder, modality)
    prepared = processor.prepare(sound(0.8) if modality == "audio" else picture(30, 20))
    [crop], key = prepared.crops, "frames" if modality == "audio" else "patches"
    shape = tower.input_shapes(tower.buckets[IS_EXHAUSTIVE])[key]
    noisy = np.random.default_rng(0).uniform(-999, 999, shape.shape).astype(shape.dtype)
    noisy[: crop.size] = crop.arrays[key]
    expected = encode(tower, prepared)
    if IS_EXHAUSTIVE:  # another bucket costs another compilation
        tower.buckets = tower.buckets[1:]
    padded = prepared._replace(crops=(crop._replace(arrays=crop.arrays | {key: noisy}),))
    np.testing.assert_allclose(encode(tower, padded), expected, atol=1e-4)


@pytest.mark.parametrize("num_samples", [1600, 1601, 1759, 1760, 1761, 12_800, 480_000])
def test_frames_at_the_published_settings(num_samples):
    samples = sound(num_samples / 16_000)
    gemma = transformers.Gemma4AudioFeatureExtractor()([samples], return_tensors="np")
    omni = transformers.ParakeetFeatureExtractor(128)(samples, sampling_rate=16_000)
    for spec, config, (frames, is_real) in (
        (gemma4_audio.TOWER, GEMMA, gemma.values()),
        (parakeet.TOWER, OMNI, omni.values()),
    ):
        [crop] = spec.build_processor(config, _NO_SETTINGS).prepare(samples).crops
        np.testing.assert_allclose(crop.arrays["frames"], frames[is_real], atol=1e-3)


def test_omni_hears_a_long_sound_in_clips():
    processor, samples = parakeet.TOWER.build_processor(OMNI, _NO_SETTINGS), sound(60.01)
    kept, prepared = samples.copy(), processor.prepare(samples)
    assert [(x.size, x.num_rows) for x in prepared.crops] == [(3000, 375), (3000, 375), (10, 2)]
    [alone] = processor.prepare(samples[480_000:960_000]).crops
    np.testing.assert_array_equal(prepared.crops[1].arrays["frames"], alone.arrays["frames"])
    np.testing.assert_array_equal(samples, kept)
    [silence] = processor.prepare(np.zeros(1, np.float32)).crops
    np.testing.assert_allclose(silence.arrays["frames"], 0, atol=1e-6)


def test_gemma_s_shortest_and_longest_sounds():
    processor = gemma4_audio.TOWER.build_processor(GEMMA, _NO_SETTINGS)
    rows = [processor.prepare(np.zeros(count, np.float32)).num_rows for count in (161, 480_900)]
    assert rows == [1, 750]
    for count, message in ((160, "too short"), (496_000, r"31\.0 seconds long.* at most 30")):
        with pytest.raises(InvalidArgumentError, match=message):
            processor.prepare(np.zeros(count, np.float32))


def test_omni_s_grids_at_the_published_settings():
    ours, theirs = radio.TOWER.build_processor(OMNI, _NO_SETTINGS), omni_image_processor()
    sides = np.exp(np.random.default_rng(0).uniform(0, 9, (2000, 2))).astype(int).tolist()
    for height, width in [*sides, (512, 512), (480, 640), (1080, 1920)]:
        assert np.prod(ours.grid(height, width)) == theirs.get_number_of_image_patches(
            height, width
        )
    with pytest.raises(InvalidArgumentError, match="300,000 x 1 pixels"):
        ours.prepare(picture(300_000, 1))
    with pytest.raises(InvalidArgumentError, match="max_num_patches must be an integer from 1"):
        ours.with_options({"max_num_patches": 10**6})


def test_omni_s_pixels_match_torchvision_s():
    pytest.importorskip("torchvision")
    theirs = transformers.NemotronH_Omni_Reasoning_V3ImageProcessor()
    ours = radio.TOWER.build_processor(OMNI, _NO_SETTINGS)
    for image in (picture(640, 480), picture(33, 90), picture(3000, 2000)):
        expected, [crop] = theirs(image, return_tensors="np"), ours.prepare(image).crops
        [(_, columns)], (y, x) = expected["image_grid_hw"], crop.arrays["places"].T
        patches = expected["pixel_values"][y * columns + x].reshape(len(y), 3, -1).swapaxes(1, 2)
        np.testing.assert_allclose(
            pixel_values(crop.arrays), patches.reshape(len(y), -1), atol=1e-3
        )


@pytest.mark.parametrize(
    ("spec", "config", "section", "fields"),
    [
        (gemma4_audio.TOWER, GEMMA, "audio_config", {"attention_context_right": 2}),
        (gemma4_audio.TOWER, GEMMA, "audio_config", {"subsampling_conv_channels": [128]}),
        (parakeet.TOWER, OMNI, "sound_config", {"subsampling_factor": 4}),
        (parakeet.TOWER, OMNI, "sound_config", {"conv_kernel_size": 8}),
        (radio.TOWER, OMNI, "vision_config", {"use_swiglu_ffn": True}),
    ],
)
def test_other_designs_are_refused_by_name(spec, config, section, fields):
    with pytest.raises(InvalidArgumentError, match=next(iter(fields))):
        spec.build(config.with_fields(**{section: config.get(section) | fields}), "float32")
