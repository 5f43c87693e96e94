"""What the scheduler shares, keeps and evicts, on a pretend device."""

import itertools

import pytest

from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.scheduling.scheduler import Scheduler
from jaxllm.engine.scheduling.sequence import Sequence, SharedPrompt
from pallas_kernels.window import NO_WINDOW, Window
from tests.support.pretend_device import KINDS, PAGE, Simulation


@pytest.mark.parametrize("kind", KINDS)
def test_samples_of_one_prompt_prefill_once_without_holding_up_others(kind):
    simulation = Simulation(Capacity(64, 8, 64, PAGE, **KINDS[kind]))
    prompt = SharedPrompt([1] * 41)
    samples = [simulation.add(prompt, 42) for _ in range(5)]
    other = simulation.add([0] * 3, 4)
    simulation.step()
    assert other.slot
    simulation.drain()
    shared = 36 if kind == "recurrent" else 40
    assert [sample.num_cached_tokens for sample in samples] == [0] + 4 * [shared]
    assert simulation.num_computed == 41 + 4 * (41 - shared) + 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_turn_is_cached_to_within_two_pages_of_what_it_shares(kind):
    for prompt_len, kept in itertools.product(range(13, 18), range(-PAGE, 20)):
        simulation = Simulation(Capacity(64, 2, 7, PAGE, **KINDS[kind]))
        first = simulation.add([1] * prompt_len, prompt_len + 20)
        simulation.drain()
        second = simulation.add(first.tokens(0, prompt_len + kept) + [2] * 9, 60)
        simulation.drain()
        assert 0 <= prompt_len + kept - second.num_cached_tokens <= 2 * PAGE


def test_a_long_answer_does_not_push_out_the_snapshots_of_prompts():
    simulation = Simulation(Capacity(400, 1, 64, PAGE, {NO_WINDOW: 200}, True, num_snapshots=5))
    for prompt, max_length in (([0] * 21, 22), ([1] * 21, 400)):
        simulation.add(prompt, max_length)
        simulation.drain()
    turns = [simulation.add([token] * 21 + [2], 23) for token in (0, 1)]
    simulation.drain()
    assert [turn.num_cached_tokens for turn in turns] == [16, 16]


def test_a_long_request_does_not_flush_other_conversations_from_a_windows_pool():
    simulation = Simulation(Capacity(400, 1, 8, PAGE, {NO_WINDOW: 300, Window(6): 24}))
    first = simulation.add([0] * 21, 100)
    simulation.add([1] * 200, 400)
    simulation.drain()
    turns = [simulation.add([*stem, 2], 120) for stem in (first.tokens(0, 100), [0] * 19)]
    simulation.drain()
    assert [turn.num_cached_tokens for turn in turns] == [96, 16]


def test_recurrent_requests_that_arrive_together_share_their_system_message():
    simulation = Simulation(Capacity(64, 8, 64, PAGE, **KINDS["recurrent"]))
    requests = [simulation.add([1] * 21 + [2 + index] * 20, 42) for index in range(5)]
    simulation.drain()
    assert [request.num_cached_tokens for request in requests] == [0, 0, 20, 20, 20]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_window_holds_the_same_pages_however_long_the_sequence_grows(chunked):
    simulation = Simulation(Capacity(2000, 1, 8, PAGE, {Window(10, chunked): 6}))
    sequence = simulation.add([0, 1, 1] * 300, 2000)
    simulation.drain()
    assert (sequence.length, simulation.scheduler.num_preemptions) == (2000, 0)


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    simulation = Simulation(Capacity(20, 1, 32, PAGE, {NO_WINDOW: 8}))

    def cached_tokens(prompt):
        sequence = simulation.add(prompt, len(prompt) + 1)
        simulation.drain()
        return sequence.num_cached_tokens

    old, recent = [0] * 13, [1] * 13
    assert [cached_tokens(p) for p in (old, recent, [2] * 9, recent, old)] == [0, 0, 0, 12, 8]


def test_a_prefill_leaves_a_token_for_a_newer_sequence_that_decodes():
    simulation = Simulation(Capacity(200, 4, 16, PAGE, **KINDS["recurrent"]))
    simulation.add([1] * 9 + [2] * 20, 30)
    simulation.drain()
    # It pauses where it parts from the first prompt, which lets the short one in.
    long, short = simulation.add([1] * 150, 151), simulation.add([0] * 3, 100)
    while long.length == 150:
        simulation.step()
        assert short in [chunk.sequence for chunk, _ in simulation.in_flight]
    simulation.drain()


@pytest.mark.parametrize("num_decodes", [0, 32])
def test_chunks_shrink_deep_in_a_prompt_if_others_would_wait(num_decodes):
    scheduler = Scheduler(Capacity(40_000, 64, 8192, 64, {NO_WINDOW: 3000}), False, 16_000)
    for length in [10] * num_decodes + [32_000] * (3 if num_decodes else 1):
        scheduler.add(Sequence(SharedPrompt([0] * length), 40_000))
    sizes = []
    while (plan := scheduler.schedule()).num_tokens > len(plan.chunks):
        sizes.append(plan.num_tokens)
        cost = sum((x.end - x.start) * (1 + (x.start + x.end) / 32_000) for x in plan.chunks)
        assert not num_decodes or cost < 1.3 * 8192 * (1 + 8192 / 32_000)
        for chunk in plan.chunks:
            scheduler.complete(chunk, [0])
    assert set(sizes[:-1]) == ({8192, 6144, 4096} if num_decodes else {8192})


def test_sequences_are_admitted_by_priority_and_then_by_arrival():
    simulation = Simulation(Capacity(20, 1, 32, PAGE, {NO_WINDOW: 8}))
    priorities = [0, 5, -(2**63), 0, 5, -1]
    sequences = [simulation.add([1], 4, priority=x) for x in priorities]
    simulation.scheduler.finish(sequences[5])
    order = {}
    while simulation.scheduler.has_work:
        simulation.step()
        order |= dict.fromkeys(map(sequences.index, simulation.scheduler.running))
    assert list(order) == [2, 0, 3, 1, 4]


@pytest.mark.parametrize(("priority", "victim"), [(0, 1), (1, 1), (-1, 0)])
def test_preemption_takes_the_least_urgent_and_then_the_newest(priority, victim):
    simulation = Simulation(Capacity(20, 2, 32, PAGE, {NO_WINDOW: 5}))
    sequences = [simulation.add([0] * 3, 20)]
    simulation.step()
    sequences.append(simulation.add([1] * 3, 20, priority=priority))
    while not simulation.scheduler.num_preemptions:
        simulation.step()
    assert simulation.scheduler.running == [sequences[1 - victim]]
    simulation.drain()
