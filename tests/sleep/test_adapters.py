"""Adapters through sleeps, pauses, updates and saves, against PEFT."""

from functools import partial

import jax
import pytest

from jaxllm import EngineError, LoRARequest
from tests.support.adapted import Adapted, remove_all, run
from tests.support.engine import (
    assert_nothing_held,
    failing_steps,
    handle_of,
    held_tensors,
    interrupted,
)
from tests.support.families import make_variant
from tests.support.helpers import assert_same_logits, greedy, live_bytes, random_prompts

pytestmark = pytest.mark.slow

PROMPTS = random_prompts(5, 9, 7, 4)
POLICY = LoRARequest("ends", 9)


@pytest.fixture(scope="module")
def engine(adapted):
    with adapted.engine() as llm:
        yield llm


@pytest.fixture
def llm(engine, adapted):
    yield engine
    assert_nothing_held(engine)
    remove_all(engine)
    engine.update_weights(adapted.folder)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The same adapters on another base."""
    return Adapted(tmp_path_factory.mktemp("trained"), make_variant("llama", seed=1))


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize("tags", [[None], ["weights", "kv_cache"], ["kv_cache", "weights"]])
def test_kept_requests_go_on_with_their_adapters(llm, adapted, level, tags):
    """Two have a slot, and one waits for it. Their ids are gone by the time of the wake."""
    handle = handle_of(llm)
    llm.add_lora(POLICY, adapted.on_device("ends"))
    requests = [None, POLICY, adapted.requests["dora"], adapted.requests["plain"]]
    sleep = partial(handle.sleep, level, "keep")
    with interrupted(llm, PROMPTS, greedy(8), 3, sleep, lora_request=requests) as (done, slept):
        assert slept.result().is_sleeping
        remove_all(llm)
        for tag in tags:
            llm.wake_up(tag)
    adapted.assert_right(done.result())


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("comes_asleep", [False, True])
def test_a_sleeping_engine_holds_no_device_memory_for_adapters(llm, adapted, level, comes_asleep):
    kind = jax.devices()[0].default_memory().kind
    llm.sleep(level)
    before = live_bytes(kind)
    if not comes_asleep:
        llm.wake_up()
    llm.add_lora(POLICY, adapted.on_device("ends"))
    if not comes_asleep:
        run(llm, PROMPTS[:2], [POLICY, adapted.requests["dora"]])
        llm.sleep(level)
    assert live_bytes(kind) == before
    llm.wake_up()
    adapted.assert_right(run(llm, PROMPTS[0], POLICY))


def test_only_two_adapters_from_a_device_keep_a_copy_there(llm, adapted):
    kind, sizes = jax.devices()[0].default_memory().kind, []
    requests = [LoRARequest("ends", x) for x in (11, 12, 13)]
    for request in requests:
        llm.add_lora(request, adapted.on_device("ends"))
        sizes.append(live_bytes(kind))
    assert sizes[0] < sizes[1] == sizes[2]
    adapted.assert_right(run(llm, PROMPTS[:3], requests))


@pytest.mark.parametrize("level", [None, 1, 2])
def test_adapters_apply_to_updated_weights(llm, adapted, trained, level):
    """DoRA's factors come from the base."""
    requests = [adapted.requests["dora"], adapted.requests["ends"]]
    adapted.assert_right(run(llm, PROMPTS[:2], requests))
    if level:
        llm.sleep(level)
    llm.update_weights(trained.base)
    llm.wake_up()
    trained.assert_right(run(llm, PROMPTS[:2], requests))


def test_a_running_dora_request_takes_its_factors_from_the_new_base(llm, adapted, trained):
    dora = adapted.requests["dora"]
    update = partial(handle_of(llm).update_weights, trained.base, None)
    with interrupted(llm, PROMPTS[0], greedy(8), 3, update, lora_request=dora) as (done, *_):
        [sample] = done.result()[0].outputs
    start = sample.weight_versions[1].start
    prompt = {"prompt_token_ids": PROMPTS[0]["prompt_token_ids"] + sample.token_ids[:start]}
    trained.assert_right(rest := run(llm, prompt, dora, greedy(8 - start)))
    assert rest[0].outputs[0].token_ids == sample.token_ids[start:]


def test_a_pause_that_keeps_state_keeps_adapters_through_an_update(llm, adapted):
    handle = handle_of(llm)
    changes = [
        partial(handle.pause, "keep", False),
        partial(handle.update_weights, adapted.base, None),
        handle.resume,
    ]
    with interrupted(llm, PROMPTS, greedy(8), 3, *changes, lora_request=adapted.every) as (
        done,
        *_,
    ):
        adapted.assert_right(outputs := done.result())
    assert outputs[1].outputs[0].weight_versions[-1].kept_from


def test_adapters_are_right_after_a_failed_step(llm, adapted):
    run(llm, PROMPTS, adapted.every)
    with failing_steps(llm, RuntimeError("injected")), pytest.raises(EngineError, match="injected"):
        run(llm, PROMPTS, adapted.every)
    assert handle_of(llm).snapshot().waiting_adapters == ()
    adapted.assert_right(run(llm, PROMPTS, adapted.every[::-1]))


def test_a_saved_checkpoint_has_the_base_alone(llm, adapted, tmp_path):
    run(llm, PROMPTS, adapted.every)
    llm.save_checkpoint(tmp_path / "saved")
    assert held_tensors(llm).keys() == adapted.base.state_dict().keys()
    assert_same_logits(tmp_path / "saved", adapted.base)
