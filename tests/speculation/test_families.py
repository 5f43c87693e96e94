"""Every kind of state gives transformers' text and log-probabilities, whatever is drafted."""

from functools import partial

import pytest

from tests.support.engine import (
    assert_nothing_held,
    capacity_of,
    handle_of,
    interrupted,
    poison_state,
    squeezed,
    use_one_bucket_in_ci,
    without_drafts,
)
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import VARIANTS, make_variant
from tests.support.helpers import (
    assert_matches,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    small_engine,
    tokens_of,
)
from tests.support.proposers import ALWAYS, PROPOSERS, proposing

pytestmark = pytest.mark.slow

# DeltaNet, Mamba-2, windows with borrowed pages, and chunked attention.
KINDS = ("qwen3_5_moe", "nemotron_h", "gemma4-small", "llama4")
FAMILIES = VARIANTS if IS_EXHAUSTIVE else KINDS


@pytest.fixture(scope="module", params=FAMILIES)
def started(request, tmp_path_factory):
    reference, folder = make_variant(request.param), tmp_path_factory.mktemp("model")
    reference.save_pretrained(folder)
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 13}
    with small_engine(folder, speculative_config=ALWAYS, **sizes) as llm:
        use_one_bucket_in_ci(llm)
        yield llm, partial(reference_logprobs, reference)


@pytest.fixture
def llm(started):
    yield started[0]
    assert_nothing_held(started[0])


@pytest.fixture
def oracle(started):
    return started[1]


def undrafted(llm, prompts, params):
    with without_drafts(llm):
        outputs = generate(llm, prompts, params)
    poison_state(llm)
    return outputs


@pytest.mark.parametrize("proposer", PROPOSERS)
def test_beside_prompts_that_are_being_read(llm, oracle, proposer):
    prompts = random_prompts(1, 17, 60, 16, 2)
    params = [greedy(45 - 9 * i, prompt_logprobs=2 if i % 2 else None) for i in range(5)]
    expected = undrafted(llm, prompts, params)
    with proposing(llm, proposer, expected) as counts:
        outputs = generate(llm, prompts, params)
    assert tokens_of(outputs) == tokens_of(expected)
    assert_matches(outputs, oracle)
    assert (counts.accepted == counts.drafted) == (proposer == "right")


def test_a_later_turn_resumes_from_what_steps_with_drafts_have_cached(llm, oracle):
    prompts, params = random_prompts(50), greedy(40)
    with proposing(llm, "random", undrafted(llm, prompts, params)):
        [first] = generate(llm, prompts, params)
    turn = first.prompt_token_ids + first.outputs[0].token_ids
    outputs = [generate(llm, {"prompt_token_ids": x})[0] for x in (turn, turn[:81], turn[:33])]
    assert all(output.num_cached_tokens >= 32 for output in outputs)
    assert_matches(outputs, oracle)


def test_preemption(llm, oracle):
    prompts, params = random_prompts(14, 30), greedy(60)
    capacity = capacity_of(llm)
    for_one = max(capacity.pages_held(window, 90) for window in capacity.num_pages)
    with proposing(llm, "random", undrafted(llm, prompts, params)), squeezed(llm, for_one):
        outputs = generate(llm, prompts, params)
    assert_matches(outputs, oracle)


@pytest.mark.parametrize("num_steps", [5, 6, 7])
def test_a_sleep_between_a_step_with_drafts_and_the_one_that_settles_them(llm, oracle, num_steps):
    prompts, params = random_prompts(20, 3), greedy(30)
    sleep = partial(handle_of(llm).sleep, 1, "keep")
    with (
        proposing(llm, "random", undrafted(llm, prompts, params)),
        interrupted(llm, prompts, params, num_steps, sleep) as (outputs, asleep),
    ):
        asleep.result()
        llm.wake_up()
        assert_matches(outputs.result(), oracle)
