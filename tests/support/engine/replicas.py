"""Reaches replicas, and makes them fail.

A function that `on_replica` runs must be importable, since it may be pickled.
"""

import itertools
import os
import signal
import threading
import time
from contextlib import contextmanager
from functools import partial

from tests.support.engine.parts import _parts_of, handle_of, on_engine_thread
from tests.support.engine.weights import sleeper_of


def replicas_of(llm):
    """None stands for one that is down."""
    return [member.replica for member in handle_of(llm)._front.members.all]


def starting_replicas(llm):
    return handle_of(llm)._front.restarter.starting


def on_replica(llm, index, function, *arguments):
    """Runs `function(engine, *arguments)` on that replica's engine thread, wherever that is."""
    return replicas_of(llm)[index].call(_between_steps, function, arguments).result()


def _between_steps(engine, function, arguments):
    return on_engine_thread(engine, partial(function, engine, *arguments))


def process_id(engine):
    return os.getpid()


def device_ids(engine):
    return [device.id for device in _parts_of(engine).weights.loader.devices.local]


def limit_steps(engine, count):
    """After so many more steps its requests stand still, until this is called with None."""
    core = _parts_of(engine).engine
    vars(core).pop("step", None)
    if count is not None:
        step, numbers = core.step, itertools.count()
        core.step = lambda: step() if next(numbers) < count else time.sleep(0.001)


def hang_next_step(engine, until=None):
    _parts_of(engine).engine.step = (until or threading.Event()).wait


@contextmanager
def hanging_steps():
    """Yields `hang_next_step` for replicas in this process, whose threads must end afterwards."""
    until = threading.Event()
    try:
        yield partial(hang_next_step, until=until)
    finally:
        until.set()


def forget_files(engine):
    _parts_of(engine).weights.forget_files()


def fail_once(engine, where):
    """The next update, sleep or wake fails before it changes anything, or in its "write"."""
    weights, sleeper = _parts_of(engine).weights, sleeper_of(engine)
    owner, name = {
        "check": (weights, "check_update"),
        "write": (weights.loader, "write"),
        "sleep": (sleeper, "_sleep"),
        "wake": (sleeper, "_wake_up"),
    }[where]

    def fail(*_):
        delattr(owner, name)
        raise RuntimeError(f"an injected failure in {where}")

    setattr(owner, name, fail)


def fail_never(engine):
    """Takes back what `fail_once` has left."""
    weights, sleeper = _parts_of(engine).weights, sleeper_of(engine)
    for owner in (weights, weights.loader, sleeper):
        for name in ("check_update", "write", "_sleep", "_wake_up"):
            vars(owner).pop(name, None)


def redirect_next_update(engine, path):
    updater = handle_of(engine)._updater

    def update(_, version):
        del updater.update_weights
        return updater.update_weights(path, version)

    updater.update_weights = update


def die_in_next_update(engine):
    _parts_of(engine).weights.loader.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def has_every_weight(engine):
    return sleeper_of(engine).can_restore_weights()


def holds_device(engine):
    parts = _parts_of(engine)
    return parts.runner.state is not None or any(x is not None for x in parts.weights.on_device)


def assert_no_request_is_tracked(llm):
    dispatcher = handle_of(llm)._front.dispatcher
    handle_of(llm).abort([]).result()
    assert not dispatcher.has_requests
    assert not any(dispatcher.router.loads)
