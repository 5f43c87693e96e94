"""An engine's compiled programs."""

from contextlib import contextmanager
from unittest import mock

import jax

from jaxllm.runtime.fingerprint import Fingerprints
from tests.support.engine.parts import _idle_parts_of, _parts_of


def share_programs(llm, programs):
    """Engines of one shape that are given the same dict trace each program once.

    Closing an engine empties its dict.
    """
    _parts_of(llm).compiler._compiled = programs


def before_lowering(llm, action):
    """A context in which `action()` runs as a part of each program's compilation."""
    compiler = _parts_of(llm).compiler
    lower = compiler.lower

    def act_and_lower(key):
        action()
        return lower(key)

    return mock.patch.object(compiler, "lower", act_and_lower)


def program_names(llm):
    """Of all that warm-up compiles."""
    return {name for name, _ in _parts_of(llm).compiler._programs}


def program_digests(llm):
    """It raises for a program that could not be kept on disk."""
    return set(map(Fingerprints().of, _parts_of(llm).compiler._programs.values()))


def missing_programs(llm):
    return _parts_of(llm).compiler.missing()


def program_runner(llm):
    """The owner and name of the method through which every program runs, for patching."""
    return _parts_of(llm).compiler, "run"


def lowered_decode_step(llm):
    return _parts_of(llm).compiler.lower(("decode", 1))


def compiled_decode_step(llm):
    return _idle_parts_of(llm).compiler._compiled["decode", 1]


def num_arrays_taken(llm, name, bucket):
    """By one launch of a program."""
    return len(jax.tree.leaves(_parts_of(llm).compiler.lower((name, bucket)).args_info))


@contextmanager
def recorded_runs(llm):
    """Gives a list that gets each launched program's name, and the inputs that it was offered."""
    compiler, runs = _parts_of(llm).compiler, []
    run = compiler.run

    def record(name, *bucket, **inputs):
        runs.append((name, inputs))
        return run(name, *bucket, **inputs)

    with mock.patch.object(compiler, "run", record):
        yield runs
