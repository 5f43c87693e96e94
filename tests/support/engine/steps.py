"""Watches, holds up and breaks an engine's steps, and chooses their buckets."""

import itertools
import queue
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np

from jaxllm.engine.step.packing import StepPacker
from jaxllm.models import decoder
from tests.support.engine.parts import _idle_parts_of, _parts_of, on_engine_thread, wait_until_idle
from tests.support.exhaustive import IS_EXHAUSTIVE


@contextmanager
def blocked(llm):
    """The engine takes no command until the block ends, or the yielded event is set."""
    may_go_on = threading.Event()
    on_engine_thread(llm, may_go_on.wait)
    try:
        yield may_go_on
    finally:
        may_go_on.set()


def around_steps(llm, wrapper):
    """A context in which the engine's thread calls `wrapper(step)` in place of each `step()`."""
    engine = _parts_of(llm).engine
    step = engine.step
    return mock.patch.object(engine, "step", partial(wrapper, step))


def stepping_while(llm, condition):
    """At other times the engine takes commands, but its requests stand still."""
    return around_steps(llm, lambda step: step() if condition() else time.sleep(0.001))


def after_each_step(llm, action):
    """`action(count)` runs on the engine's thread, with that step in flight. It counts from 1."""
    wait_until_idle(llm)
    counter = itertools.count(1)

    def step_and_act(step):
        step()
        action(next(counter))

    return around_steps(llm, step_and_act)


@contextmanager
def interrupted(llm, prompts, params, num_steps, *start_changes, **keywords):
    """Generates in the background, and has each change start after exactly `num_steps` steps.

    Yields the future of the outputs, and the futures of the changes.
    """
    started = queue.SimpleQueue()

    def interrupt(count):
        if count == num_steps:
            started.put([start() for start in start_changes])

    with after_each_step(llm, interrupt), ThreadPoolExecutor(1) as thread:
        outputs = thread.submit(llm.generate, prompts, params, use_tqdm=False, **keywords)
        try:
            yield outputs, *started.get(timeout=200)
        except BaseException:
            llm.sleep(0)  # or the thread would never end
            raise


@contextmanager
def _recording_launches(llm, record):
    packer, records = _parts_of(llm).packer, []
    launch = packer.launch

    def recorded_launch(plan, *arguments):
        result = launch(plan, *arguments)
        records.append(record(plan, result))
        return result

    with mock.patch.object(packer, "launch", recorded_launch):
        yield records


def counted_tokens(llm):
    """Yields a list of how many tokens each step computes."""
    return _recording_launches(llm, lambda plan, _: plan.num_tokens)


def adapters_in_steps(llm):
    """Yields a list of how many adapters each step has. The base counts as one."""
    return _recording_launches(llm, lambda plan, _: len({x.sequence.adapter for x in plan.chunks}))


def shapes_sent_to_host(llm):
    """Yields a list with, for each step, the shapes of the arrays that the host reads."""
    return _recording_launches(llm, lambda _, result: [x.shape for x in jax.tree.leaves(result)])


def failing_steps(llm, error):
    """A context in which each step fails once it has been scheduled."""
    return mock.patch.object(_parts_of(llm).packer, "launch", side_effect=error)


def hang_steps_at(position):
    """For the rest of the process, a step that reaches it runs a real program that never ends."""
    spin = jax.jit(lambda n: jax.lax.while_loop(lambda x: x > 0, lambda x: x | 1, n))
    spin(0)
    launch = StepPacker.launch

    def hanging(packer, plan, *arguments):
        result = launch(packer, plan, *arguments)
        return result._replace(token_ids=spin(1)) if plan.chunks[0].end == position else result

    StepPacker.launch = hanging


@contextmanager
def only_buckets(llm, of_sequences, of_tokens):
    """Steps are padded to the least of these that fits, as while the others are compiling."""
    packer = _idle_parts_of(llm).packer
    with (
        mock.patch.object(packer.by_sequences, "sizes", of_sequences),
        mock.patch.object(packer.by_tokens, "sizes", of_tokens),
    ):
        yield
        wait_until_idle(llm)


def use_one_bucket_in_ci(llm):
    """Every step is padded to the largest bucket of its kind, so no other is compiled."""
    packer = _idle_parts_of(llm).packer
    for buckets in () if IS_EXHAUSTIVE else (packer.by_sequences, packer.by_tokens):
        buckets.sizes = buckets.sizes[-1:]


@contextmanager
def recorded_operations(llm, operations):
    """Compiles the steps anew, with the result of each `(owner, name)` sent to the host.

    Yields a dict by operation, in their order. Each entry has a set of the hashes that were seen
    for a request's seed and a position. Only for an engine on one device, without drafts.
    """
    parts, seen, arrived, tracing = _idle_parts_of(llm), {}, [], SimpleNamespace(num_tokens=None)
    launch = parts.packer.launch

    def layer_runner(batch):
        tracing.num_tokens, tracing.layer = len(batch.token_ids), -1

        def run(layer, x, state):
            tracing.layer, tracing.counts = tracing.layer + 1, Counter()
            return layer(x, state, batch)

        return run

    def recording(name, function):
        def call(*arguments, **keywords):
            result = function(*arguments, **keywords)
            for x in jax.tree.leaves(result)[:1] if tracing.num_tokens else ():
                if getattr(x, "shape", ())[:1] == (tracing.num_tokens,):
                    tracing.counts[name] += 1
                    label = f"layer {tracing.layer}, call {tracing.counts[name]} of {name}"
                    seen.setdefault(label, defaultdict(set))
                    jax.debug.callback(lambda x, label=label: arrived.append((label, x)), x)
            return result

        return call

    def run_layers(*arguments):
        try:
            return plain_run_layers(*arguments)
        finally:
            tracing.num_tokens = None

    def recorded_launch(plan, page_tables, completions, *others):
        seeds = [completions[chunk.sequence].params.seed for chunk in plan.chunks]
        keys = [
            (s, n) for s, x in zip(seeds, plan.chunks, strict=True) for n in range(x.start, x.end)
        ]
        result = jax.block_until_ready(launch(plan, page_tables, completions, *others))
        jax.effects_barrier()
        while arrived:
            label, rows = arrived.pop()
            for key, row in zip(keys, np.asarray(rows), strict=False):
                seen[label][key].add(hash(row.tobytes()))
        return result

    plain_run_layers = decoder.Decoder.run_layers
    forwards = ("mixed", "decode")
    others = {key: x for key, x in parts.compiler._compiled.items() if key[0] not in forwards}
    with ExitStack() as patches:
        for owner, name, value in [
            *(
                (x, name, recording(f"{x.__name__}.{name}", getattr(x, name)))
                for x, name in operations
            ),
            (decoder, "layer_runner", layer_runner),
            (decoder.Decoder, "run_layers", run_layers),
            (parts.compiler, "_compiled", others),
            (parts.packer, "launch", recorded_launch),
        ]:
            patches.enter_context(mock.patch.object(owner, name, value))
        yield seen
        wait_until_idle(llm)
