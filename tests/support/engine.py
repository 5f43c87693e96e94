"""The one place where tests reach into a running engine.

Each function takes an `LLM`, an `AsyncLLM`, or the handle that a served model has.
"""

import itertools
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.engine.scheduling.scheduler import Scheduler
from tests.support.helpers import generate


def handle_of(llm):
    return getattr(llm, "_engine", llm)


def parts_of(llm):
    return handle_of(llm)._parts


def idle_parts_of(llm):
    engine_of(llm)
    return parts_of(llm)


def sleeper_of(llm):
    """For tests that watch its `sleep` and `wake_up`, or make them fail."""
    return handle_of(llm)._sleeper


def on_engine_thread(llm, function=lambda: None):
    """Runs it between two steps, and gives a future."""
    return handle_of(llm)._loop.call("a test's call", function)


def engine_of(llm):
    """The engine, once it has nothing left to do."""
    engine = parts_of(llm).engine
    for _ in range(100_000):
        on_engine_thread(llm).result()
        if not engine.has_work and engine._in_flight is None:
            return engine
    raise AssertionError("the engine never became idle")


def wait_until_idle(llm):
    engine_of(llm)


def capacity_of(llm):
    return handle_of(llm).info.capacity


def stats_of(llm):
    """These go on counting."""
    return handle_of(llm).snapshot().stats


def scheduler_of(llm):
    """As it is now, perhaps in the middle of a step."""
    return parts_of(llm).engine.scheduler


def is_draining(llm):
    """Whether a sleep is waiting for the requests to finish."""
    return parts_of(llm).engine.is_draining


def generated_counts(llm):
    """How many tokens each unfinished sample has. For the engine's own thread."""
    return [sample.num_generated for sample in parts_of(llm).engine._completions.values()]


def has_updates(llm):
    return parts_of(llm).weights.has_updates


def is_on_device(llm):
    """An update of a sleeping model passes through the device, one parameter at a time."""
    parts = parts_of(llm)
    return parts.runner.state is not None or all(x is not None for x in parts.weights.on_device)


def share_programs(llm, programs):
    """Engines of one shape that are given the same dict trace each program once."""
    parts_of(llm).compiler._compiled = programs


def set_weight_version(llm, version):
    parts_of(llm).engine.weight_version = version


def set_default_sleep_level(llm, level):
    handle = handle_of(llm)
    handle.info = handle.info._replace(sleep_level=level)


@contextmanager
def stepping_while(llm, condition):
    """At other times the engine takes commands, but its requests stand still."""
    engine = parts_of(llm).engine
    step = engine.step

    def gated_step():
        step() if condition() else time.sleep(0.001)

    with mock.patch.object(engine, "step", gated_step):
        yield


@contextmanager
def blocked(llm):
    """The engine takes no command until the block ends, or the yielded event is set."""
    may_go_on = threading.Event()
    on_engine_thread(llm, may_go_on.wait)
    try:
        yield may_go_on
    finally:
        may_go_on.set()


def assert_nothing_held(llm):
    """Once it is idle, every page and slot is free."""
    assert_all_free(engine_of(llm).scheduler)


def assert_all_free(scheduler):
    cache = scheduler.cache
    assert not scheduler.has_work
    assert sorted(cache.free_slots) == list(range(1, len(cache._table_ends)))
    for pool in (*cache.pools.values(), cache.snapshots):
        assert pool.num_available == pool.size
    assert not cache.page_tables.any()


@contextmanager
def squeezed(llm):
    """Leaves it 7 pages of 16 tokens in each pool: enough for one sequence, and not for four."""
    engine, capacity = engine_of(llm), handle_of(llm).info.capacity
    few_pages = replace(capacity, num_pages=dict.fromkeys(capacity.num_pages, 7))
    engine.scheduler = scheduler = Scheduler(few_pages, prefix_caching=True)
    yield
    assert engine_of(llm).scheduler.num_preemptions > 0
    assert_all_free(scheduler)
    engine.scheduler = Scheduler(capacity, prefix_caching=True)


def poison_state(llm):
    """Fills every page and slot of an idle engine with NaN."""
    llm.reset_prefix_cache()
    state = idle_parts_of(llm).runner.state
    state.layers = jax.tree.map(
        lambda x: jax.device_put(np.full(x.shape, np.nan, x.dtype), x.sharding), state.layers
    )
    state.layers = jax.tree.map(jnp.copy, state.layers)


@contextmanager
def interrupted(llm, prompts, params, num_steps, *start_changes):
    """Generates in the background, and has each change start after exactly `num_steps` steps.

    Yields the future of the outputs, and the futures of the changes.
    """
    engine, counter, started = engine_of(llm), itertools.count(1), queue.SimpleQueue()
    step = engine.step

    def counted_step():
        step()
        if next(counter) == num_steps:
            started.put([start() for start in start_changes])

    with mock.patch.object(engine, "step", counted_step), ThreadPoolExecutor(1) as thread:
        outputs = thread.submit(generate, llm, prompts, params)
        try:
            yield outputs, *started.get(timeout=200)
        except BaseException:
            llm.sleep(0)  # or the thread would never end
            raise


@contextmanager
def counted_tokens(llm):
    """Yields a list of how many tokens each step computes."""
    packer, counts = parts_of(llm).packer, []
    launch = packer.launch

    def counted_launch(plan, *arguments):
        counts.append(plan.num_tokens)
        return launch(plan, *arguments)

    with mock.patch.object(packer, "launch", counted_launch):
        yield counts
