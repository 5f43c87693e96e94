"""What can corrupt recurrent state, against transformers."""

import random
from functools import partial

import pytest

from jaxllm.engine.scheduling.scheduler import Scheduler
from tests.support.engine import (
    abort_within_step,
    after_each_step,
    assert_nothing_held,
    capacity_of,
    live_request_ids,
    poison_state,
    preempt_within_step,
    scheduled_by,
    squeezed,
)
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import make_variant
from tests.support.helpers import (
    assert_matches,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    small_engine,
)

# They share the code that these tests are about, and each takes seconds.
FAMILIES = ["qwen3_5", "nemotron_h"] if IS_EXHAUSTIVE else ["qwen3_5"]
BUDGET = 13  # tokens in a step, and so the only bucket for a prefill


@pytest.fixture(scope="module", params=FAMILIES)
def reference(request):
    return make_variant(request.param)


@pytest.fixture(scope="module")
def shared_llm(reference, tmp_path_factory):
    reference.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    with small_engine(folder, max_num_seqs=2, max_num_batched_tokens=BUDGET) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    poison_state(shared_llm)
    yield shared_llm
    assert_nothing_held(shared_llm)


@pytest.fixture
def oracle(reference):
    return partial(reference_logprobs, reference)


@pytest.mark.slow
def test_the_only_slot_keeps_nothing_of_an_earlier_prompt(llm, oracle):
    one_slot = Scheduler(capacity_of(llm), prefix_caching=False)
    del one_slot.cache.free_slots[1:]

    def preempt(count):
        if count in (2, 9, 21):
            preempt_within_step(llm)

    prompts = random_prompts(30, 20)
    with scheduled_by(llm, one_slot):
        assert_matches(generate(llm, prompts), oracle)
        with after_each_step(llm, preempt):
            assert_matches(generate(llm, prompts), oracle)
    assert one_slot.cache.free_slots == [2]


def test_padding_does_not_advance_the_state(llm, oracle):
    """The convolution is four tokens wide."""
    for prompt in random_prompts(1, 2, 3, BUDGET - 1, BUDGET, BUDGET + 1):
        assert_matches(generate(llm, prompt, greedy(4)), oracle)


def test_prefills_that_shared_an_odd_budget_resume_at_exact_boundaries(llm, oracle):
    prompts = random_prompts(70, 53)
    assert_matches(generate(llm, prompts, greedy(2)), oracle)
    again = [generate(llm, prompt, greedy(2))[0] for prompt in prompts]
    assert [output.num_cached_tokens for output in again] == [48, 32]
    assert_matches(again, oracle)


@pytest.mark.parametrize("num_steps", [3, 4, 5])
def test_a_retry_after_an_abort_hits_only_what_was_written(llm, oracle, num_steps):
    """The fourth step ends on the snapshot at 48 tokens. The retry is already waiting."""
    [prompt] = random_prompts(70)

    def abort_the_first(count):
        if count == num_steps:
            abort_within_step(llm, min(live_request_ids(llm)))

    with after_each_step(llm, abort_the_first):
        aborted, retry = generate(llm, [prompt, prompt], greedy(2))
    assert aborted.outputs[0].finish_reason == "abort"
    assert retry.num_cached_tokens == (48 if num_steps > 4 else 0)
    assert_matches([retry], oracle)


def test_200_aborts_at_random_phases_leak_nothing_from_a_tiny_pool(llm, oracle):
    rng = random.Random(0)

    def abort_some(count):
        while rng.random() < 0.5 and len(live_request_ids(llm)) > 2:
            abort_within_step(llm, rng.choice(live_request_ids(llm)[:-2][:3]))

    doomed = random_prompts(*(rng.randrange(1, 30) for _ in range(200)))
    with squeezed(llm), after_each_step(llm, abort_some):
        outputs = generate(llm, doomed + random_prompts(40, 41, seed=1), greedy(30))
    assert [output.outputs[0].finish_reason for output in outputs[:200]] == ["abort"] * 200
    assert_matches(outputs[200:], oracle)
