"""Start-up: plans the memory, and makes an engine's parts."""

import importlib
from dataclasses import dataclass, replace
from functools import partial

import jax

from jaxllm._reporting import format_bytes, logger
from jaxllm.engine.core import Engine
from jaxllm.engine.handle import EngineInfo
from jaxllm.engine.media_start import MediaStart
from jaxllm.engine.model_files import ModelFiles
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.planning.cache import StateCosts
from jaxllm.engine.planning.costs import pairs_per_token
from jaxllm.engine.planning.memory import Planner, Usable, usable_bytes
from jaxllm.engine.planning.tower_choice import choose_towers
from jaxllm.engine.requests.factory import CompletionFactory
from jaxllm.engine.requests.inputs import InputProcessor
from jaxllm.engine.requests.routed_experts import RouteRecorder, route_spec
from jaxllm.engine.scheduling.scheduler import Scheduler
from jaxllm.engine.speculation.kinds import StepKinds, speculating
from jaxllm.engine.step import pooling
from jaxllm.engine.step.adapters import AdapterWriter
from jaxllm.engine.step.compiler import Compiler
from jaxllm.engine.step.encoders import Encoders
from jaxllm.engine.step.packing import StepPacker
from jaxllm.engine.step.programs import Programs, without_generation
from jaxllm.engine.step.runner import Runner
from jaxllm.engine.step.warm_up import BackgroundWarmUp
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.models import find_family
from jaxllm.models.decoder import CausalLM
from jaxllm.models.inspect import describe_fallbacks
from jaxllm.models.kernel_check import without_failing_kernels
from jaxllm.models.splitting import split_model
from jaxllm.runtime.devices import Devices, total_bytes
from jaxllm.runtime.hosts.team import Team
from jaxllm.runtime.memory.device_memory import GpuMemory
from jaxllm.runtime.program_store import ProgramStore
from jaxllm.weights.adapter_slots.layout import AdapterLayout
from jaxllm.weights.adapter_slots.slots import AdapterSlots
from jaxllm.weights.layout import WeightLayout
from jaxllm.weights.loader import WeightLoader
from jaxllm.weights.store import WeightStore
from jaxllm.weights.towers import TowerLayouts
from pallas_kernels.backend import Backend, choose_backend


@dataclass(frozen=True)
class Parts:
    """The parts of one engine in this process."""

    info: EngineInfo
    inputs: InputProcessor
    engine: Engine
    weights: WeightStore
    programs: Programs
    compiler: Compiler
    packer: StepPacker
    runner: Runner
    backend: Backend
    team: Team
    gpu: GpuMemory | None
    background: BackgroundWarmUp


def build_parts(files: ModelFiles, options: EngineOptions, devices: Devices, team: Team) -> Parts:
    """The engine is asleep: nothing is loaded or allocated yet."""
    media = MediaStart(files, options)
    checkpoint, device, show_progress = files.checkpoint, devices.local[0], options.use_tqdm_on_load
    model, splits = split_model(checkpoint.model, devices.count)  # one device's part
    route = route_spec(model) if options.enable_return_routed_experts else None
    backend = _tested_backend(checkpoint, model, options, device, team)
    gpu = GpuMemory(*devices.local) if device.platform == "gpu" else None
    if gpu:
        gpu.keep_until_released()
    usable = _usable_on_every_host(options, gpu, devices, team)
    layout = WeightLayout(model, backend)
    slot_limits, towers = options.slot_limits(), None
    adapters = AdapterLayout(layout, splits, slot_limits) if slot_limits else None
    if checkpoint.towers:
        num_shards = options.num_tower_shards(devices.count)
        towers = TowerLayouts(checkpoint.towers, layout, splits, backend, num_shards)
    planner = partial(Planner, model, options, backend, bool(gpu), layout, adapters)
    choice = choose_towers(planner(), planner(towers) if towers else None, usable)
    if choice.obstacle:
        media.drop_towers(choice.obstacle)
        towers = None
    memory = choice.plan
    memory.log_notices()
    checkpoint, capacity = files.checkpoint, memory.capacity  # it may have lost its towers

    if backend.mosaic:  # the import tells XLA where the libraries are that a stored kernel needs
        importlib.import_module("jax.experimental.pallas.mosaic_gpu")
    store = ProgramStore(devices)
    whole, splits = (towers.whole, towers.splits) if towers else (layout, splits)
    loader = WeightLoader(whole, checkpoint.naming, devices, splits, memory.is_tight, store)
    weights = WeightStore(loader, checkpoint.open_tensors(options.seed), team, show_progress)
    steps = StepKinds()
    if model.proposer:
        steps = speculating(model, files.draft_rules, capacity, backend, weights)
    programs = steps.programs(
        model, layout, capacity, backend, options._taps, options.max_logprobs, route, adapters
    )
    table = without_generation(programs.table) if files.generation_obstacle else programs.table
    compiler = Compiler(table, devices, store, team, show_progress, backend.invariant)
    if not files.pooling.obstacle:
        compiler.add(pooling.programs(files.pooling, model, layout, capacity))
    cache, length = programs.state_shapes.media, capacity.max_model_len
    encoders = Encoders(towers, cache, length, backend, compiler) if towers else None
    if memory.is_tight:
        compiler.finish_tuning()
    writer = None
    if adapters:
        writer = AdapterWriter(AdapterSlots(adapters, devices, store), weights.on_device)
        writer.slots.warm_up()  # so that no step ever waits for an adapter's programs
    runner = steps.runner(
        programs.allocation, compiler, weights.on_device, options.logprobs_mode, writer
    )
    packer = steps.packer(runner, programs, compiler, team, capacity, model.vocab_size, encoders)
    background = BackgroundWarmUp(
        compiler,
        packer.by_sequences,
        packer.by_tokens,
        loader.warm_up,
        memory.can_tune_beside_steps,
        encoders.buckets.values() if encoders else (),
    )
    scheduler = partial(Scheduler, capacity, options.enable_prefix_caching, pairs_per_token(model))
    if encoders:
        scheduler = partial(scheduler, can_encode=encoders.is_ready)
    engine = Engine(
        weights,
        packer,
        runner,
        partial(scheduler, steps.draft_policy(packer.by_sequences)),
        CompletionFactory(files.tokenizer, files.eos_ids, capacity.max_model_len, options.seed),
        checkpoint.dtype,
        None if route is None else RouteRecorder(route, capacity, options.enable_prefix_caching),
    )
    cache_bytes = total_bytes(programs.state_shapes.layers)
    held_bytes = memory.weight_bytes + cache_bytes
    info = EngineInfo(
        name=checkpoint.folder.name,
        family=find_family(checkpoint.config).model_types[0],
        dtype=checkpoint.dtype,
        devices=str(devices),
        num_devices=devices.count,
        capacity=capacity,
        has_prefix_caching=engine.scheduler.cache.prefix_caching,
        sleep_level=options.sleep_level,
        weight_bytes=memory.weight_bytes,
        cache_bytes=cache_bytes,
        device_bytes=held_bytes + memory.working_bytes if gpu else held_bytes * len(devices.local),
        max_loras=capacity.max_loras,
    )
    _report_start(info, options, backend, choice.planner.costs, gpu)
    inputs = files.input_processor(
        media.inputs(capacity), capacity.max_model_len, options.max_logprobs
    )
    return Parts(
        info,
        inputs,
        engine,
        weights,
        programs,
        compiler,
        packer,
        runner,
        backend,
        team,
        gpu,
        background,
    )


def _tested_backend(
    checkpoint: Checkpoint, model: CausalLM, options: EngineOptions, device: jax.Device, team: Team
) -> Backend:
    """The device's kernels, without any that fails its check on one device's part of the model."""
    backend = choose_backend(device, checkpoint.dtype, options.batch_invariant)
    backend = replace(backend, fp8_activations=backend.fp8_activations and options.fp8_activations)
    has_spans = any(own.tower.is_bidirectional for own in checkpoint.towers.values())
    page_dtype = options.page_dtype(model.dtype.name)
    backend = without_failing_kernels(backend, model, device, team, page_dtype, has_spans)
    if backend.mosaic and (fallbacks := describe_fallbacks(model)):
        logger.warning("slower plain JAX runs in place of the kernels for %s", fallbacks)
    return backend


def _usable_on_every_host(
    options: EngineOptions, gpu: GpuMemory | None, devices: Devices, team: Team
) -> Usable:
    """All hosts must make the same plan, so each takes the least that any has."""
    by_host = team.gather("memory", list(usable_bytes(options, gpu, len(devices.local))))
    return Usable(*map(min, zip(*by_host, strict=True)))


def _report_start(
    info: EngineInfo,
    options: EngineOptions,
    backend: Backend,
    costs: StateCosts,
    gpu: GpuMemory | None,
) -> None:
    capacity = info.capacity
    logger.info(
        f"{info.dtype} on {info.devices} with {backend}: "
        f"{format_bytes(info.weight_bytes)} of weights, {format_bytes(info.cache_bytes)} of cache"
        f"{' on each' if info.num_devices > 1 else ''}; "
        f"up to {capacity.max_num_seqs} sequences, and {capacity.max_model_len} tokens in one"
    )
    if backend.invariant:
        logger.info("batch invariance is on: a token's logits do not depend on its batch")
    logger.info("the cache holds %s", costs.describe(capacity))
    if options.enable_prefix_caching and not info.has_prefix_caching:
        logger.warning("prefix caching is off, since the cache has no room for a snapshot")
    # XLA assumes that it has 80% of the GPU, and JAX has no way to tell it otherwise.
    if gpu and info.weight_bytes + info.cache_bytes > 0.8 * gpu.free_and_total_bytes()[1]:
        logger.info("XLA will log that arguments exceed its 'base limit'; that is harmless")
