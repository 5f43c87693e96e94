"""A draft's weights sleep, wake, save and update with their model, and are never required."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm import InvalidArgumentError
from tests.support import engine
from tests.support.drafts import make_head
from tests.support.engine import draft_tensors, has_draft
from tests.support.families import make_reference
from tests.support.folders import open_checkpoint, open_with_draft, read_draft
from tests.support.helpers import (
    assert_matches,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    small_engine,
)

pytestmark = pytest.mark.slow

OLD_CHECKPOINT = Path(__file__).parents[2] / "checkpoints/format-1"
OFF, ON = "speculative decoding is off", "speculative decoding is back on"


def assert_same(tensors, expected):
    assert expected
    assert tensors.keys() == expected.keys()
    for name, values in tensors.items():
        np.testing.assert_array_equal(values, expected[name], name)


def changed(tensors):
    return {name: x + 1 for name, x in tensors.items()}


def notices(caplog):
    found = [x for line in caplog.messages for x in (OFF, ON) if line.startswith(x)]
    caplog.clear()
    return found


def language_model(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name: x for name, x in tensors.items() if not name.startswith("mtp.")}


@pytest.fixture(scope="module", params=["mtp-qwen3_5", "eagle3", "draft_model"])
def started(request, tmp_path_factory):
    """An engine, its folder, its config and its first draft. EAGLE-3 is split over two devices."""
    folder, keywords = tmp_path_factory.mktemp("target"), {}
    if request.param == "draft_model":
        make_reference("llama").save_pretrained(folder)
        make_reference("qwen3", tie_word_embeddings=True).save_pretrained(folder / "small")
        config = {"method": "draft_model", "model": folder / "small", "num_speculative_tokens": 2}
    else:
        config = make_head(request.param).save(folder)
        keywords = {"tensor_parallel_size": 2} if request.param == "eagle3" else {}
    with small_engine(folder, speculative_config=config, **keywords) as llm:
        yield llm, folder, config, read_draft(open_with_draft(folder, config)[0])


@pytest.fixture
def llm(started, caplog):
    llm, folder, _, first = started
    llm.wake_up()
    llm.update_weights(first)
    llm.update_weights(folder)
    caplog.clear()
    return llm


def test_it_comes_back_from_both_levels_and_outlasts_updates_without_it(started, caplog):
    llm, folder, _, first = started  # as it started, so that its own files still count
    engine.sleep_as_on(llm, "discrete")
    for level in (1, 2):
        llm.sleep(level)
        assert not engine.weights_on_device(llm)
        llm.wake_up(["weights"])
        llm.update_weights(language_model(folder))
        assert not llm.wake_up().missing_weights
        assert has_draft(llm)
        assert_same(draft_tensors(llm), first)
    assert notices(caplog) == []


def test_an_updated_draft_that_level_2_drops_is_off_until_it_is_sent_again(started, llm, caplog):
    new = changed(started[3])
    llm.sleep(1)
    llm.update_weights(new)
    llm.wake_up()
    assert_same(draft_tensors(llm), new)
    num_arrays = len(engine.weights_on_device(llm))
    llm.sleep(2)
    assert not llm.wake_up().missing_weights
    assert (has_draft(llm), notices(caplog)) == (False, [OFF])
    assert len(engine.weights_on_device(llm)) == num_arrays
    one, *rest = new.items()
    llm.update_weights([one])
    assert (has_draft(llm), notices(caplog)) == (False, [])
    llm.update_weights(rest)
    assert (has_draft(llm), notices(caplog)) == (True, [ON])
    assert_same(draft_tensors(llm), new)


def test_it_is_saved_with_the_model_and_read_only_when_asked_for(started, llm, tmp_path):
    _, folder, config, first = started
    llm.update_weights(new := changed(first))
    llm.save_checkpoint(tmp_path)
    llm.sleep(2)
    llm.wake_up()
    assert_same(draft_tensors(llm), new)
    config = config | {"model": None}
    assert_same(read_draft(open_with_draft(tmp_path, config)[0]), new)
    plain = open_checkpoint(tmp_path).open_tensors(seed=0)
    assert plain.tensors.keys() == open_checkpoint(folder).naming.shapes.keys()
    llm.update_weights(first)
    llm.update_weights(tmp_path)
    assert_same(draft_tensors(llm), new)

    # Saved over while the draft is lost, the checkpoint must not keep the outdated one.
    llm.update_weights(first)
    llm.sleep(2)
    llm.save_checkpoint(tmp_path)
    assert not (tmp_path / config["method"]).exists()
    assert read_draft(open_with_draft(tmp_path, config)[0]) == {}


def test_a_bad_tensor_of_the_draft_changes_nothing(started, llm):
    name, values = next((k, x) for k, x in started[3].items() if x.ndim == 2)
    with pytest.raises(InvalidArgumentError, match=f"{name}.* has shape"):
        llm.update_weights({name: values[1:]})
    assert has_draft(llm)


def test_a_draft_whose_files_are_gone_stops_no_sleep_wake_or_update(
    tiny_folder, own_folder, caplog
):
    config = {"model": own_folder, "num_speculative_tokens": 2}
    with small_engine(tiny_folder, speculative_config=config) as llm:
        first, saved = draft_tensors(llm), shutil.copytree(tiny_folder, own_folder.parent / "step")
        make_reference("qwen3").save_pretrained(saved / "draft_model")
        llm.update_weights(saved)
        assert "is passed over" in caplog.text
        assert_same(draft_tensors(llm), first)
        shutil.rmtree(own_folder)
        llm.sleep(2)
        assert not llm.wake_up().missing_weights
        assert "was changed or removed" in caplog.text
        assert (has_draft(llm), notices(caplog)) == (False, [OFF])


def test_a_checkpoint_without_its_head_gives_the_same_text_and_can_get_one(tmp_path, caplog):
    config = (head := make_head("mtp-qwen3_5")).save(tmp_path)
    save_file(language_model(tmp_path), tmp_path / "model.safetensors")
    with small_engine(tmp_path, speculative_config=config, max_num_seqs=1) as llm:
        assert "The checkpoint does not have them" in caplog.text
        assert (has_draft(llm), notices(caplog)) == (False, [OFF])
        outputs = generate(llm, random_prompts(20), greedy(6, logprobs=0))
        assert_matches(outputs, partial(reference_logprobs, head.target))
        assert engine.stats_of(llm).num_drafts == 0
        llm.update_weights(head.tensors())
        assert (has_draft(llm), notices(caplog)) == (True, [ON])


@pytest.mark.parametrize("method", ["mtp", "eagle3"])
def test_a_checkpoint_from_before_drafts_opens_with_a_notice(method, caplog):
    config = {"method": method, "num_speculative_tokens": 2}
    with small_engine(OLD_CHECKPOINT, speculative_config=config, max_model_len=64) as llm:
        assert (draft_tensors(llm), notices(caplog)) == ({}, [OFF])
