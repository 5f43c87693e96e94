import gc
import weakref

import pytest

from jaxllm.runtime.garbage import FewerCollections
from tests.support.engine import after_each_step, wait_until_idle
from tests.support.helpers import generate, greedy

USERS = (701, 9, 8)


@pytest.fixture(autouse=True)
def users_thresholds():
    before = gc.get_threshold()
    gc.set_threshold(*USERS)
    yield
    gc.set_threshold(*before)


def count_full_collections(num_objects):
    before = gc.get_stats()[2]["collections"]
    kept = [[] for _ in range(num_objects)]
    del kept
    return gc.get_stats()[2]["collections"] - before


def test_full_collections_become_rare_and_young_garbage_still_goes():
    class Cycle:
        pass

    with FewerCollections():
        cycle = Cycle()
        cycle.own, reference = cycle, weakref.ref(cycle)
        del cycle
        assert count_full_collections(1_000_000) == 0
        assert reference() is None
    assert count_full_collections(1_000_000) > 0


def test_the_last_to_finish_puts_the_thresholds_back_unless_the_user_has_changed_them():
    first, second = FewerCollections(), FewerCollections()
    for holder, is_on in [(first, True), (second, True), (second, True), (first, False)]:
        holder.switch(is_on)
        assert gc.get_threshold() != USERS
    second.switch(False)
    assert gc.get_threshold() == USERS
    with first:
        gc.set_threshold(0)
    with first:
        assert gc.get_threshold()[0] == 0


@pytest.mark.slow
def test_only_a_busy_engine_changes_the_thresholds(shared_llm):
    seen = []
    with after_each_step(shared_llm, lambda _: seen.append(gc.get_threshold())):
        list(shared_llm.stream("a", greedy(5)))
    generate(shared_llm, "a")
    wait_until_idle(shared_llm)
    wait_until_idle(shared_llm)
    assert seen
    assert USERS not in seen[1:]
    assert gc.get_threshold() == USERS
