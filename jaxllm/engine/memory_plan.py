"""Divides the device's memory among pages, slots and snapshots."""

import bisect
from collections import Counter
from dataclasses import replace

import jax

from jaxllm._reporting import format_bytes, logger
from jaxllm.engine import sampler
from jaxllm.engine.capacity import Capacity
from jaxllm.engine.options import EngineOptions
from jaxllm.errors import EngineError, InvalidArgumentError
from jaxllm.layers.state import PageSpec, SlotSpec, StateTree
from jaxllm.models.decoder import CausalLM
from jaxllm.sleep.device_memory import GpuMemory
from jaxllm.sleep.host_memory import available_host_bytes
from jaxllm.weights.layout import named_shapes, total_bytes
from pallas_kernels.backend import Backend

_MIN_CPU_CACHE_BYTES = 2**29
_CPU_STEP = (32, 512)  # default sequences and tokens
_GPU_STEP = (256, 8192)
_GPU_RUNTIME_BYTES = 2**30  # compiled programs, CUDA graphs and cuBLAS


def abstract_state(specs: StateTree, capacity: Capacity, backend: Backend) -> StateTree:
    def array(spec: PageSpec | SlotSpec) -> jax.ShapeDtypeStruct:
        if isinstance(spec, PageSpec):
            return spec.array(1 + capacity.num_pages[spec.window], backend)
        return spec.array(1 + capacity.max_num_seqs + capacity.num_snapshots)

    return jax.tree.map(array, specs)


def plan_memory(
    model: CausalLM, options: EngineOptions, backend: Backend, gpu: GpuMemory | None
) -> Capacity:
    """Runs before the weights are loaded, so that what cannot fit is refused at once."""
    default_seqs, default_tokens = _GPU_STEP if gpu else _CPU_STEP
    max_tokens = options.max_num_batched_tokens or max(default_tokens, options.max_num_seqs or 0)
    max_seqs = min(options.max_num_seqs or default_seqs, max_tokens)
    max_len = options.max_model_len or model.max_length
    if max_len > model.max_length:
        raise InvalidArgumentError(
            f"max_model_len={max_len} is beyond the {model.max_length} positions that the model "
            "supports. To go further, change its rope scaling or max_position_embeddings "
            "through hf_overrides"
        )
    max_tokens = min(max_tokens, max_seqs * max_len)
    capacity = Capacity(max_len, max_seqs, max_tokens, backend.page_size, num_pages={})
    budget = _cache_budget(model, options, capacity, gpu)

    page_bytes: Counter[int] = Counter()
    slot_bytes = 0
    for spec in jax.tree.leaves(model.state_specs()):
        if isinstance(spec, PageSpec):
            page_bytes[spec.window] += total_bytes(spec.array(1, backend))
        else:
            slot_bytes += total_bytes(spec.array(1))
    if slot_bytes:
        capacity = _plan_slots(capacity, options, affordable=budget // 2 // slot_bytes - 1)
    page_budget = budget - slot_bytes * (1 + capacity.max_num_seqs + capacity.num_snapshots)
    capacity = _plan_pages(capacity, options, page_bytes, page_budget)

    longest = _longest_sequence(capacity) if page_budget >= 0 else 0
    if longest >= max_len:
        return capacity
    shortfall = f"a cache of {format_bytes(budget)} holds a sequence of {longest} tokens"
    is_cpu_default = gpu is None and options.kv_cache_memory_bytes is None
    knob = "gpu_memory_utilization or " if gpu and not options.kv_cache_memory_bytes else ""
    if longest < 2:
        raise InvalidArgumentError(
            f"{shortfall}. Raise {knob}kv_cache_memory_bytes, or lower max_num_seqs"
        )
    if options.max_model_len and not is_cpu_default:
        raise InvalidArgumentError(
            f"max_model_len={max_len} does not fit: {shortfall}. Lower max_model_len to that, "
            f"or raise {knob}kv_cache_memory_bytes"
        )
    logger.warning(
        "max_model_len is %d, not %d: %s. For more, raise %skv_cache_memory_bytes",
        *(longest, max_len, shortfall, knob),
    )
    return replace(capacity, max_model_len=longest)


def _cache_budget(
    model: CausalLM, options: EngineOptions, capacity: Capacity, gpu: GpuMemory | None
) -> int:
    weight_bytes = total_bytes(named_shapes(model))
    requested = options.kv_cache_memory_bytes
    if gpu is None:
        usable, working = available_host_bytes(), 0
    else:
        usable, working = gpu.allocatable_bytes(), _working_bytes(model, capacity)
        if requested is None:
            share = options.gpu_memory_utilization * gpu.free_and_total_bytes()[1]
            usable = min(usable, int(share))
    spare = usable - weight_bytes - working
    if spare < (requested or 1):
        needs = f"{format_bytes(weight_bytes)} for weights"
        needs += f", {format_bytes(working)} to work in" if working else ""
        needs += f" and {format_bytes(requested)} for the cache" if requested else " and a cache"
        advice = ". See gpu_memory_utilization, max_num_batched_tokens and max_num_seqs"
        raise EngineError(
            f"the engine needs {needs}, but can have only {format_bytes(usable)}"
            + (advice if gpu else "")
        )
    # A CPU's cache is memory that the user's other programs lose, so it follows the model's size
    # and not `max_model_len`.
    return requested or (spare if gpu else min(spare, max(_MIN_CPU_CACHE_BYTES, weight_bytes)))


def _working_bytes(model: CausalLM, capacity: Capacity) -> int:
    """A generous estimate of what two steps in flight need besides weights and cache."""
    shapes = [shape.shape for shape in named_shapes(model).values()]
    widest = max(size for shape in shapes for size in shape if size != model.vocab_size)
    per_token = (8 * widest + 16 * model.hidden_size) * model.dtype.itemsize
    logit_rows = 6 * capacity.max_num_seqs + 2 * sampler.SCORE_ROWS
    sampler_state = sampler.abstract_state(capacity.max_num_seqs, model.vocab_size)
    return (
        _GPU_RUNTIME_BYTES
        + capacity.max_num_batched_tokens * per_token
        + logit_rows * model.vocab_size * 4
        + total_bytes(sampler_state)
    )


def _plan_slots(capacity: Capacity, options: EngineOptions, affordable: int) -> Capacity:
    """Slots get half of the cache, and snapshots a third of that, unless the user needs more."""
    max_seqs = capacity.max_num_seqs
    if options.max_num_seqs is None:
        share = affordable * 2 // 3 if options.enable_prefix_caching else affordable
        max_seqs = max(1, min(max_seqs, share))
    spare = max(0, affordable - max_seqs) if options.enable_prefix_caching else 0
    snapshots = min(spare, 4 * max_seqs)
    return replace(capacity, max_num_seqs=max_seqs, is_recurrent=True, num_snapshots=snapshots)


def _plan_pages(
    capacity: Capacity, options: EngineOptions, page_bytes: Counter[int], budget: int
) -> Capacity:
    """Pools grow together. Each stops at twice what running sequences can hold in it."""

    def ceiling(window: int) -> int:
        if not window and options.kv_cache_memory_bytes:
            return budget
        held = capacity.pages_for(min(window or capacity.max_model_len, capacity.max_model_len))
        in_flight = capacity.pages_for(capacity.max_num_batched_tokens)
        return 2 * (capacity.max_num_seqs * (held + 1) + in_flight)

    def pools(count: int) -> dict[int, int]:
        return {window: min(count, ceiling(window)) for window in sorted(page_bytes)}

    def cost(count: int) -> int:
        return sum((1 + size) * page_bytes[window] for window, size in pools(count).items())

    count = max(0, bisect.bisect_right(range(2**31), budget, key=cost) - 1)
    if options.kv_cache_memory_bytes is None:
        # A pool's size is part of the compile cache's key, and free memory varies a little.
        dropped_bits = max(0, count.bit_length() - 6)
        count = count >> dropped_bits << dropped_bits
    return replace(capacity, num_pages=pools(count))


def _longest_sequence(capacity: Capacity) -> int:
    """A windowed pool is no limit once it holds the window and one chunk."""
    chunk = capacity.max_num_batched_tokens
    limits = [
        num_pages * capacity.page_size
        for window, num_pages in capacity.num_pages.items()
        if not window or num_pages <= capacity.pages_for(window + chunk)
    ]
    return min(limits, default=capacity.max_model_len)
