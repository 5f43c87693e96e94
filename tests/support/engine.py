"""The one place where tests reach into an engine, so that a change of its inside edits one file.

Each function takes an `LLM`, an `AsyncLLM`, or the handle that a served model has. Scripts in
subprocesses import this too, so it must not import torch.
"""

import itertools
import os
import queue
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.engine import build
from jaxllm.engine.requests import media_items
from jaxllm.engine.scheduling.scheduler import Scheduler
from jaxllm.engine.step.packing import StepPacker
from jaxllm.files.source import ALL_ROWS
from jaxllm.models import decoder
from jaxllm.runtime.fingerprint import Fingerprints
from jaxllm.sleep.sleeper import Sleeper
from pallas_kernels.backend import Backend
from tests.support.exhaustive import IS_EXHAUSTIVE


def handle_of(llm):
    """Its calls give futures, and do not wait for them."""
    return getattr(llm, "_engine", llm)


def _parts_of(llm):
    return handle_of(llm)._parts


def _idle_parts_of(llm):
    wait_until_idle(llm)
    return _parts_of(llm)


# What start-up settled.


def capacity_of(llm):
    return handle_of(llm).info.capacity


def backend_of(llm):
    return _parts_of(llm).backend


def gpu_of(llm):
    return _parts_of(llm).gpu


def model_part_of(llm):
    """One device's part of the model, without values."""
    return _parts_of(llm).programs._model


def is_quantized(llm):
    return bool(_parts_of(llm).weights.loader.naming.fields)


# The engine's thread and its steps.


def on_engine_thread(llm, function=lambda: None):
    """Runs it between two steps, and gives a future."""
    return handle_of(llm)._loop.call("a test's call", function)


def has_work(llm):
    return _parts_of(llm).engine.has_work


def is_draining(llm):
    """Whether a sleep or a pause is waiting for the requests to finish."""
    return bool(_parts_of(llm).engine.draining_for)


def wait_until_idle(llm):
    for _ in range(100_000):
        on_engine_thread(llm).result()
        if not has_work(llm) and _parts_of(llm).engine._in_flight is None:
            return
    raise AssertionError("the engine never became idle")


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


# Drafts.


@contextmanager
def scripted_drafts(llm, script):
    """`script(prompt, sample_index, output_ids, num_unread)` replaces each sequence's drafts.

    They are to follow the output, and then as many tokens as the host has yet to read.
    """
    parts = _parts_of(llm)
    run, engine = parts.compiler.run, parts.engine

    def run_with_script(name, *bucket, **inputs):
        if name != "draft":
            return run(name, *bucket, **inputs)
        (*layers, ledger), tables, drafts, packed = run(name, *bucket, **inputs)
        drafts, tokens = np.array(drafts), np.array(ledger.tokens)
        by_device = tokens.reshape(parts.compiler.devices.count, -1, tokens.shape[1])
        for chunk, row in zip(engine.latest_plan.chunks, drafts, strict=False):
            if chunk.num_drafts:
                sequence, counts = chunk.sequence, np.asarray(ledger.counts)
                length = chunk.start + 1 - chunk.is_provisional * counts[sequence.slot, 1]
                row[:] = by_device[:, sequence.slot, 1:] = script(
                    list(sequence.prompt.token_ids),
                    engine._completions[sequence].sampler_inputs.index,
                    sequence.output_ids,
                    length - sequence.length,
                )
        tokens = jnp.copy(jax.device_put(tokens, ledger.tokens.sharding))
        return [*layers, ledger._replace(tokens=tokens)], tables, drafts, packed

    with mock.patch.object(parts.compiler, "run", run_with_script):
        yield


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


def without_drafts(llm):
    """A context in which the governor allows none."""
    return mock.patch.object(scheduler_of(llm).draft_policy, "num_drafts", return_value=0)


# Buckets, and what happens inside a step.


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


# Images and audio.


def media_places(llm, prompt):
    """From the first to past the last row of each crop, and of each bidirectional span."""
    media = handle_of(llm).inputs.check_prompt(prompt).media
    return [(crop.start, crop.end) for crop in media.crops], media.whole_spans


@contextmanager
def cutting_chunks_at(llm, positions):
    """Prefills pause there as they do at anchors. Yields a list of where the chunks ended."""
    cache = scheduler_of(llm).cache
    chunk_end = cache.chunk_end

    def sooner(sequence, wanted):
        later = (x for x in positions if x > sequence.num_scheduled)
        return chunk_end(sequence, min([wanted, *later]))

    with (
        mock.patch.object(cache, "chunk_end", sooner),
        _recording_launches(llm, lambda plan, _: plan.chunks[0].end) as ends,
    ):
        yield ends


def with_media_blocks(llm, count):
    """A context in which the cache of encoder outputs has only so many blocks."""
    own = capacity_of(llm)
    return scheduled_by(
        llm, Scheduler(replace(own, media=replace(own.media, num_blocks=count)), True)
    )


def encoded_crops(llm):
    """Yields a list of how many crops each step encodes."""
    return _recording_launches(llm, lambda plan, _: len(plan.encoded))


@contextmanager
def decoded_images():
    """Yields a list that gets, for each image that is decoded, the thread that did it."""
    threads, decode = [], media_items.decode_image

    def recorded_decode(source):
        threads.append(threading.current_thread())
        return decode(source)

    with mock.patch.object(media_items, "decode_image", recorded_decode):
        yield threads


# Requests.


def stats_of(llm):
    """These go on counting."""
    return handle_of(llm).snapshot().stats


def generated_counts(llm):
    """How many tokens each unfinished sample has."""
    return [sample.num_generated for sample in _parts_of(llm).engine._completions.values()]


def live_request_ids(llm):
    """The oldest first."""
    return list(_parts_of(llm).engine._live_samples)


def abort_within_step(llm, request_id):
    """Only for the engine's own thread."""
    _parts_of(llm).engine.abort([request_id])


def preempt_within_step(llm):
    """Every running request starts again. Only for the engine's own thread."""
    engine = _parts_of(llm).engine
    engine.complete_step()
    engine.restart_requests()


def make_samples(llm, request):
    """As the engine does before it queues them."""
    return _parts_of(llm).engine._make_completions(request)


def stream_request(async_llm, request):
    """For a request with settings that only the server gives."""
    return async_llm._run(request, None)


def tracks_requests(async_llm):
    """Whether it still holds anything for `abort` to find a request by."""
    return bool(async_llm._ids_by_name or async_llm._is_aborted_early)


# The scheduler and the cache.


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


# Weights.


def weights_on_device(llm):
    """In the layout that the programs take, without those that are freed."""
    return jax.tree.leaves(_idle_parts_of(llm).weights.on_device)


def weights_on_host(llm):
    return jax.tree.leaves(_idle_parts_of(llm).weights._on_host)


def held_bytes(llm):
    return [np.asarray(array).tobytes() for array in weights_on_device(llm)]


def held_tensors(llm, is_wanted=lambda name: True):
    """As a checkpoint has them, by name."""
    tensors = _idle_parts_of(llm).weights.logical_tensors()
    return {x.name: np.asarray(x.read(ALL_ROWS)) for x in tensors if is_wanted(x.name)}


def has_updates(llm):
    return _parts_of(llm).weights.has_updates


def set_weight_version(llm, version):
    _parts_of(llm).engine.weight_version = version


# Compiled programs.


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


# Sleep.


def sleeper_of(llm):
    """For tests that watch its `sleep` and `wake_up`, or make them fail."""
    return handle_of(llm)._sleeper


def sleep_level_of(llm):
    return handle_of(llm).snapshot().sleep_level


def set_default_sleep_level(llm, level):
    handle = handle_of(llm)
    handle.info = handle.info._replace(sleep_level=level)


def is_on_device(llm):
    """An update of a sleeping model passes through the device, one parameter at a time."""
    parts = _parts_of(llm)
    return parts.runner.state is not None or all(x is not None for x in parts.weights.on_device)


def sleep_as_on(llm, device):
    """The rules of a "cpu", or of a "discrete" or "integrated" GPU, without its driver."""
    sleeper = sleeper_of(llm)
    sleeper.keeps_host_copy = device == "discrete"
    sleeper.memory.is_integrated = device == "integrated"


# For engines that start inside the context.


def keeping_host_copies():
    """As on a discrete GPU."""
    start = Sleeper.start

    def start_keeping(sleeper, makes_host_copy):
        sleeper.keeps_host_copy = True
        start(sleeper, makes_host_copy)

    return mock.patch.object(Sleeper, "start", start_keeping)


def sleeping_through(gpu):
    """`gpu` stands in for the driver's `GpuMemory`, but has no say in the memory plan."""
    init = Sleeper.__init__

    def init_with_gpu(sleeper, parts):
        object.__setattr__(parts, "gpu", gpu)
        init(sleeper, parts)

    return mock.patch.object(Sleeper, "__init__", init_with_gpu)


@contextmanager
def as_first_shard_of(num_devices):
    """One device runs its part of the model alone, so its sums lack the others' shares."""
    split = build.split_model
    with (
        mock.patch.object(build, "split_model", lambda model, _: split(model, num_devices)),
        mock.patch.object(jax.lax, "all_gather", lambda x, *_, **__: jnp.tile(x, num_devices)),
    ):
        yield


def without_kernels():
    return mock.patch.object(build, "choose_backend", return_value=Backend())


def with_fp8_activations():
    """On the twins, which otherwise never quantize them."""
    return mock.patch.object(build, "choose_backend", return_value=Backend(fp8_activations=True))


# Replicas. A function that `on_replica` runs must be importable, since it may be pickled.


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


# Drafts.


def has_draft(llm):
    return _parts_of(llm).weights.has_draft


def draft_tensors(llm):
    """By name, or none if it lacks any. For an idle engine, or for `on_replica`."""
    weights = _parts_of(llm).weights
    own = (x for x in weights.logical_tensors() if weights.loader.naming.is_draft(x.name))
    return {x.name: np.asarray(x.read(ALL_ROWS)) for x in own}
