"""The scheduler, and the pages and slots that it hands out."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.engine.scheduling.scheduler import Scheduler
from tests.support.engine.parts import _idle_parts_of, _parts_of, capacity_of, wait_until_idle


def scheduler_of(llm):
    """As it is now, perhaps in the middle of a step."""
    return _parts_of(llm).engine.scheduler


def assert_all_free(scheduler):
    cache = scheduler.cache
    assert not scheduler.has_work
    assert sorted(cache.free_slots) == list(range(1, len(cache._table_ends)))
    for pool in (*cache.pools.values(), cache.snapshots, cache.media.blocks):
        assert pool.num_available == pool.size
    assert not cache.page_tables.any()
    if adapters := scheduler.adapters:
        assert adapters.slots.num_available == adapters.slots.size
        assert adapters._held == adapters._arrivals == adapters._last_to_pass == {}


def assert_nothing_held(llm):
    """Once it is idle, every page and slot is free."""
    assert_all_free(_idle_parts_of(llm).engine.scheduler)


@contextmanager
def scheduled_by(llm, scheduler):
    """The cache's pages are the other scheduler's meanwhile, so its own forgets their prefixes."""
    with mock.patch.object(_idle_parts_of(llm).engine, "scheduler", scheduler):
        yield
        wait_until_idle(llm)
    llm.reset_prefix_cache()


@contextmanager
def squeezed(llm, num_pages=7):
    """Leaves it few pages of 16 tokens in each pool: enough for one sequence, and not for four."""
    capacity = capacity_of(llm)
    few_pages = replace(capacity, num_pages=dict.fromkeys(capacity.num_pages, num_pages))
    scheduler = Scheduler(few_pages, True, draft_policy=scheduler_of(llm).draft_policy)
    with scheduled_by(llm, scheduler):
        yield
    assert scheduler.num_preemptions > 0
    assert_all_free(scheduler)


def cache_arrays(llm):
    """The pages and slots, or none if they are freed. A running step replaces them."""
    state = _parts_of(llm).runner.state
    return jax.tree.leaves(state.layers) if state else []


def buffer_addresses(llm):
    """Of all that a step writes on the device. Only for the engine's own thread."""
    runner = _parts_of(llm).runner
    return {x.unsafe_buffer_pointer() for x in jax.tree.leaves((runner.state, runner._buffers))}


def poison_state(llm):
    """Fills every page and slot of an idle engine with NaN."""
    llm.reset_prefix_cache()
    state = _idle_parts_of(llm).runner.state

    def poisoned(x):
        value = 10**9 if x.dtype == np.int32 else np.nan
        return jax.device_put(np.full(x.shape, value, x.dtype), x.sharding)

    state.layers = jax.tree.map(poisoned, state.layers)
    state.layers = jax.tree.map(jnp.copy, state.layers)
