"""The towers and processors of Idefics 3, Qwen3.5 and Gemma 3, against transformers'."""

from functools import cache

import pytest

from tests.support.pictures import picture_file
from tests.support.seeing import SEEING
from tests.support.towers import assert_tower_matches, save_media_model

FILES = [picture_file(61, 45), picture_file(19, 70, format="JPEG"), picture_file(9, 9)]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda name: save_media_model(SEEING[name], tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize("name", SEEING)
def test_rows_match_transformers(model_of, name):
    assert_tower_matches(model_of(name), FILES)
