"""Who gets a slot for an adapter, and when, on a pretend device."""

import itertools
from unittest import mock

import pytest

from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.scheduling.waiting import WaitingQueue
from tests.support.pretend_device import KINDS, PAGE, Simulation


def simulate(max_loras, max_num_seqs=16):
    return Simulation(Capacity(64, max_num_seqs, 64, PAGE, **KINDS["global"], max_loras=max_loras))


def test_adapters_and_the_base_share_a_step_and_pass_one_that_has_no_slot():
    simulation = simulate(2)
    sequences = [simulation.add([1], 9, adapter=x) for x in (b"a", b"b", b"c", b"", b"a")]
    simulation.step()
    assert [bool(x.slot) for x in sequences] == [True, True, False, True, True]
    simulation.drain()


def test_a_batch_that_alternates_still_fills_its_steps():
    simulation = simulate(1, max_num_seqs=4)
    for adapter in [b"a", b"b"] * 20:
        simulation.add([1], 9, adapter=adapter)
    simulation.drain()
    assert simulation.num_adapter_writes == 40 / 4


def test_the_least_recently_used_adapter_is_evicted():
    simulation = simulate(2)
    for adapter in (b"a", b"b", b"a", b"c", b"a"):
        simulation.add([1], 3, adapter=adapter)
        simulation.drain()
    assert simulation.num_adapter_writes == 3
    assert set(simulation.adapter_in.values()) == {b"", b"a", b"c"}


@pytest.mark.parametrize("max_loras", [1, 2, 3])
def test_busy_adapters_starve_neither_another_nor_the_base(max_loras):
    simulation, length = simulate(max_loras), 10
    busy = itertools.cycle([bytes([x]) for x in range(max_loras)])

    def step():
        simulation.add([1], length, adapter=next(busy))
        simulation.step()

    for _ in range(2 * length):
        step()
    late, base = simulation.add([1], 3, adapter=b"late"), simulation.add([1], 3)
    step()
    assert base.slot
    assert not late.slot
    for _ in range(length + 4):
        step()
    assert late.is_finished
    simulation.drain()


def test_only_one_adapter_is_emptied_for_a_sequence_that_waits():
    simulation = simulate(2)
    for adapter in (b"a", b"b", b"c"):
        simulation.add([1], 20, adapter=adapter)
    simulation.step()
    later = [simulation.add([1], 20, adapter=x) for x in (b"a", b"b")]
    simulation.step()
    assert [bool(x.slot) for x in later] == [False, True]
    simulation.drain()


def test_less_urgent_sequences_do_not_keep_a_slot_from_an_urgent_one():
    simulation = simulate(1, max_num_seqs=2)
    idlers = [simulation.add([1], 5 + 3 * index, priority=1, adapter=b"a") for index in range(6)]
    simulation.step()
    urgent = simulation.add([1], 3, adapter=b"b")
    while not urgent.is_finished:
        simulation.step()
    assert [x.is_finished for x in idlers] == [True] * 2 + [False] * 4


def test_an_abort_of_the_sequence_that_waits_lets_those_behind_it_in():
    simulation = simulate(1)
    _, blocked = (simulation.add([1], 40, adapter=x) for x in (b"a", b"b"))
    simulation.step()
    behind = simulation.add([1], 40, adapter=b"a")
    simulation.step()
    assert not behind.slot
    simulation.scheduler.finish(blocked)
    simulation.step()
    assert behind.slot


def test_a_queue_that_cannot_move_is_not_walked_in_each_step():
    simulation = simulate(1)
    for adapter in [b"a", *[b"b"] * 50]:
        simulation.add([1], 40, adapter=adapter)
    walk = WaitingQueue.__iter__
    with mock.patch.object(WaitingQueue, "__iter__", autospec=True, side_effect=walk) as walks:
        for _ in range(20):
            simulation.step()
    assert walks.call_count == 2


def test_prefixes_are_shared_within_an_adapter_only():
    simulation = simulate(1)
    sequences = [simulation.add([1] * 13, 14, adapter=x) for x in (b"a", b"b", b"", b"a", b"b")]
    simulation.drain()
    assert [x.num_cached_tokens for x in sequences] == [0, 0, 0, 12, 12]
