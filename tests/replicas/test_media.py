"""Replicas take pictures."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from jaxllm.replicas.backends.crops import CropSender
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.replica_media import (
    assert_chats_stay_on_their_replicas,
    assert_each_sees,
    seeing_pair,
)
from tests.support.replicas import kill, wait_for_all


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mp", "uni"] if IS_EXHAUSTIVE else ["mp"])
def test_chats_with_pictures_stay_on_their_replicas(backend, tmp_path):
    model, llm = seeing_pair(tmp_path, distributed_executor_backend=backend)
    with llm:
        assert_chats_stay_on_their_replicas(llm, model)


@pytest.mark.slow
@pytest.mark.skipif(not IS_EXHAUSTIVE, reason="starts three processes")
def test_a_restarted_replica_gets_an_updated_tower_and_its_pictures_again(tmp_path):
    model, llm = seeing_pair(tmp_path)
    with llm:
        assert_each_sees(llm, model)
        name = "model.connector.modality_projection.proj.weight"
        llm.update_weights({name: model.reference.state_dict()[name].neg_()})
        llm.update_weights({"lm_head.weight": model.reference.state_dict()["lm_head.weight"]})
        kill(llm, 1)
        wait_for_all(llm, 1)
        assert_each_sees(llm, model)


@pytest.mark.parametrize("max_bytes", [0, 25, 1000])
def test_a_replica_always_has_a_requests_crops_and_is_sent_none_that_it_has(max_bytes):
    rng, sender, held = random.Random(0), CropSender(max_bytes), set()
    crop = SimpleNamespace(arrays={"pixels": np.zeros(10, np.uint8)})
    for _ in range(200):
        keys = rng.choices(range(8), k=rng.randrange(1, 6))
        media = SimpleNamespace(crops=[SimpleNamespace(key=key, crop=crop) for key in keys])
        sent = [change.key for change in sender.introduce([SimpleNamespace(media=media)])]
        assert sorted(sent) == sorted(set(keys) - held)
        held.update(sent)
        for change in sender.trim():
            held.remove(change.key)
        assert 10 * len(held) <= max_bytes
        assert keys[-1] in held or not max_bytes
