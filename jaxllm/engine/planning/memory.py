"""Fits an engine into a device: how much of it to take, the size of steps, and the context.

What the user did not set gives way in this order: the size of a step, the default share of the
GPU, and then the context.
"""

import bisect
import os
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple, Protocol

from jaxllm._reporting import format_bytes, logger
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.planning.cache import USEFUL_LENGTH, StateCosts, divide_cache
from jaxllm.engine.planning.costs import activation_bytes, adapter_bytes
from jaxllm.engine.planning.towers import TowerCosts
from jaxllm.engine.sampling import logprobs, stages
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.errors import EngineError, InvalidArgumentError
from jaxllm.models.decoder import CausalLM
from jaxllm.runtime.devices import total_bytes
from jaxllm.runtime.memory.host_memory import available_host_bytes
from jaxllm.weights.adapter_slots.layout import AdapterLayout
from jaxllm.weights.layout import WeightLayout
from jaxllm.weights.towers import TowerLayouts
from pallas_kernels.backend import Backend


class _Step(NamedTuple):
    num_seqs: int
    num_tokens: int


MEMORY_OPTIONS = (
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_num_seqs",
    "max_num_batched_tokens",
)

_CPU_STEPS = [_Step(32, 512)]
_GPU_STEPS = [_Step(256 >> halvings, 8192 >> halvings) for halvings in range(6)]
_NUM_FAST_STEPS = 4  # below 1,024 tokens, a prompt waits for the weights
_USEFUL_SEQS = 4
_AMPLE_LENGTH, _AMPLE_SEQS = 32_768, 16  # steps do not shrink for more, unless the user asks
_NEARLY = 0.9  # nor for a tenth more
_DEFAULT_UTILIZATION = 0.92
_LEFT_FREE_BYTES = 2**28  # when the default share is not enough
_MIN_CPU_CACHE_BYTES = 2**29
_GPU_RUNTIME_BYTES = 2**30  # compiled programs, CUDA graphs and cuBLAS
_TUNING_COPIES = 3  # of its largest matrix, that XLA has held while it tuned a model's matmuls
_COLLECTIVES_BYTES = 2**30  # for NCCL's buffers: an allowance, not a measurement


class Card(Protocol):
    """A GPU's memory: a real one's, or one that the user has described."""

    def allocatable_bytes(self) -> int: ...

    def free_and_total_bytes(self) -> tuple[int, int]: ...


class Usable(NamedTuple):
    """What an engine may take of one device."""

    share: int
    most: int  # if its share would not hold a useful context
    free: int


@dataclass(frozen=True)
class MemoryPlan:
    """For one device."""

    capacity: Capacity
    weight_bytes: int  # with towers, and the slots for adapters
    working_bytes: int
    cache_bytes: int
    is_tight: bool  # a GPU with no room for copies of whole matrices
    can_tune_beside_steps: bool  # it has room for those copies even while steps run
    changes: list[str] = field(default_factory=list)  # defaults that gave way
    shortening: str | None = None

    def log_notices(self) -> None:
        for change in self.changes:
            logger.info("%s", change)
        if self.shortening:
            logger.warning("%s", self.shortening)


def usable_bytes(options: EngineOptions, gpu: Card | None, num_local_devices: int) -> Usable:
    if gpu is None:
        return Usable(*[available_host_bytes() // num_local_devices] * 3)
    free = gpu.allocatable_bytes()
    if options.kv_cache_memory_bytes:
        return Usable(free, free, free)
    utilization = options.gpu_memory_utilization or _DEFAULT_UTILIZATION
    share = min(free, int(utilization * gpu.free_and_total_bytes()[1]))
    most = share if options.gpu_memory_utilization else max(share, free - _LEFT_FREE_BYTES)
    return Usable(share, most, free)


def _working_bytes(
    model: CausalLM,
    capacity: Capacity,
    backend: Backend,
    max_logprobs: int,
    adapters: AdapterLayout | None,
    towers: TowerCosts | None,
) -> int:
    """A generous estimate of what two steps in flight need besides weights and cache."""
    logit_rows = 6 * capacity.max_logit_rows + 2 * logprobs.PROMPT_ROWS
    sampler_state = stages.abstract_state(capacity.max_num_seqs, model.vocab_size)
    num_tokens = capacity.max_num_batched_tokens
    of_layers = activation_bytes(model, num_tokens, capacity.max_num_seqs, backend)
    if towers:  # they run before the layers, and so never beside them
        of_layers = max(of_layers, towers.working_bytes) + towers.cache_bytes(num_tokens)
    return (
        _GPU_RUNTIME_BYTES
        + _COLLECTIVES_BYTES * (model.num_shards > 1)
        + of_layers
        + (adapter_bytes(model, adapters, num_tokens) if adapters else 0)
        + logit_rows * model.vocab_size * 4
        + total_bytes(sampler_state)
        + logprobs.wide_bytes(max_logprobs, model.vocab_size, capacity.max_logit_rows, num_tokens)
    )


class Planner:
    """For one device and its part of the model.

    It needs no weights, so what cannot fit is refused before they are loaded.
    """

    def __init__(
        self,
        model: CausalLM,
        options: EngineOptions,
        backend: Backend,
        is_gpu: bool,
        layout: WeightLayout | None = None,
        adapters: AdapterLayout | None = None,
        towers: TowerLayouts | None = None,
    ) -> None:
        self._options, self._is_gpu, self._page_size = options, is_gpu, backend.page_size
        self._max_len = options.max_model_len or model.max_length
        is_allowed = os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() in ("1", "true")
        if self._max_len > model.max_length and not is_allowed:
            raise InvalidArgumentError(
                f"max_model_len={self._max_len} is beyond the {model.max_length} positions that "
                "the model supports. To go further, change its rope scaling or "
                "max_position_embeddings through hf_overrides, or set "
                "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1"
            )
        self._page_dtype = options.page_dtype(model.dtype.name)
        self._num_drafts = model.proposer.num_drafts if model.proposer else 0
        self._steps = list(map(self._with_users_sizes, _GPU_STEPS if is_gpu else _CPU_STEPS))
        layout = layout or WeightLayout(model, backend)
        if limits := options.slot_limits():
            options.check_lora_dtype(model.dtype.name)
            adapters = adapters or AdapterLayout(layout, {}, limits)
        self._max_loras, shapes = limits.num_slots if limits else 0, layout.shapes
        self.weight_bytes = total_bytes(shapes) + (adapters.num_bytes if adapters else 0)
        self._towers = own = TowerCosts(towers, model, self._max_len) if towers else None
        self.weight_bytes += towers.num_bytes if towers else 0
        self._tuning_bytes = _GPU_RUNTIME_BYTES + _TUNING_COPIES * max(map(total_bytes, shapes))
        self.costs = StateCosts(model, backend, self._page_dtype)
        self._working_bytes = cache(
            lambda step: (
                _working_bytes(
                    model, self._undivided(step), backend, options.max_logprobs, adapters, own
                )
                if is_gpu
                else 0
            )
        )

    def plan(self, usable: Usable) -> MemoryPlan:
        taken, changes = self._bytes_to_take(usable), []
        step = self._choose_step(taken)
        budget = self._require_budget(step, taken)
        length = self._longest(step, taken, self._max_len)
        shortening = self._explain_length(length, budget) if length < self._max_len else None
        capacity = divide_cache(self._undivided(step), self._options, self.costs, budget, length)
        assert capacity is not None
        if step != self._steps[0]:
            changes.append(
                f"to leave room for the cache, steps have at most {step.num_tokens} tokens "
                f"(max_num_batched_tokens) and {capacity.max_num_seqs} sequences (max_num_seqs)"
            )
        if taken > usable.share:
            changes.append(
                f"for a useful cache, the engine takes {format_bytes(taken)} of the GPU, where "
                f"gpu_memory_utilization={_DEFAULT_UTILIZATION} would give it "
                f"{format_bytes(usable.share)}"
            )
        cache_bytes = self.costs.of_pages(capacity.num_pages) + self.costs.of_slots(capacity)
        sizes = self.weight_bytes, self._working_bytes(step), cache_bytes
        spare = usable.free - self.weight_bytes - cache_bytes - self._tuning_bytes
        is_tight = self._is_gpu and spare < 0
        can_tune = not self._is_gpu or spare >= self._working_bytes(step) - _GPU_RUNTIME_BYTES
        return MemoryPlan(capacity, *sizes, is_tight, can_tune, changes, shortening)

    def _with_users_sizes(self, default: _Step) -> _Step:
        given_seqs, given_tokens = self._options.max_num_seqs, self._options.max_num_batched_tokens
        num_tokens = given_tokens or max(default.num_tokens, given_seqs or 0)
        num_seqs = min(given_seqs or default.num_seqs, num_tokens)
        return _Step(num_seqs, min(num_tokens, num_seqs * self._max_len))

    def _undivided(self, step: _Step) -> Capacity:
        sizes = Capacity(self._max_len, *step, self._page_size, {}, max_loras=self._max_loras)
        media = self._towers.capacity(step.num_tokens) if self._towers else None
        return replace(sizes, page_dtype=self._page_dtype, num_drafts=self._num_drafts, media=media)

    def _bytes_to_take(self, usable: Usable) -> int:
        """The engine's share of the GPU, or as little more as makes the cache useful."""
        if usable.most == usable.share:
            return usable.share
        step, length = self._steps[_NUM_FAST_STEPS - 1], min(USEFUL_LENGTH, self._max_len)
        return usable.share + bisect.bisect_left(
            range(usable.share, usable.most),
            True,
            key=lambda size: self._holds(step, size, length, _USEFUL_SEQS),
        )

    def _choose_step(self, taken: int) -> _Step:
        """The largest that leaves the cache ample, or nearly as large as a smaller step would."""
        asked, fast = self._options.max_model_len or 0, self._steps[:_NUM_FAST_STEPS]
        ample = max(asked, min(_AMPLE_LENGTH, self._max_len * fast[0].num_seqs))
        for step in fast:
            if self._holds(step, taken, ample, _AMPLE_SEQS):
                return step
        needed = asked or min(USEFUL_LENGTH, self._max_len)
        if holding := [step for step in self._steps if self._holds(step, taken, needed)]:
            rivals = [step for step in holding if step in fast] or holding[:1]
            return _first_near_best({step: self._cache_budget(step, taken) for step in rivals})
        lengths = {step: self._longest(step, taken, needed) for step in self._steps}
        if asked or max(lengths.values()) < 2:  # the error then offers the most that can be had
            return max(reversed(self._steps), key=lengths.__getitem__)
        return _first_near_best(lengths)

    def _longest(self, step: _Step, taken: int, limit: int) -> int:
        if self._holds(step, taken, limit):
            return limit
        return bisect.bisect_left(
            range(1, limit), True, key=lambda length: not self._holds(step, taken, length)
        )

    def _holds(self, step: _Step, taken: int, length: int, num_seqs: int = 1) -> bool:
        """Whether the cache fits `length` tokens, and the recurrent state of `num_seqs`."""
        budget = self._cache_budget(step, taken)
        capacity = divide_cache(self._undivided(step), self._options, self.costs, budget, length)
        return capacity is not None and capacity.max_num_seqs >= min(num_seqs, step.num_seqs)

    def _cache_budget(self, step: _Step, taken: int) -> int:
        """0 if there is no room for the cache."""
        requested = self._options.kv_cache_memory_bytes
        spare = taken - self.weight_bytes - self._working_bytes(step)
        if spare < (requested or 1):
            return 0
        # A CPU's cache is memory that the user's other programs lose, so it follows the model's
        # size and not `max_model_len`.
        on_cpu = min(spare, max(_MIN_CPU_CACHE_BYTES, self.weight_bytes))
        return requested or (spare if self._is_gpu else on_cpu)

    def _require_budget(self, step: _Step, taken: int) -> int:
        if not (budget := self._cache_budget(step, taken)):
            working, requested = self._working_bytes(step), self._options.kv_cache_memory_bytes
            needs = f"{format_bytes(self.weight_bytes)} for weights"
            needs += f", {format_bytes(working)} to work in" if working else ""
            needs += (
                f" and {format_bytes(requested)} for the cache" if requested else " and a cache"
            )
            raise EngineError(
                f"the engine needs {needs}, but can have only {format_bytes(taken)}. "
                + self._advice()
            )
        slot_bytes = self.costs.of_slots(self._undivided(step))
        if self._options.max_num_seqs and slot_bytes > budget:
            raise InvalidArgumentError(
                f"max_num_seqs={step.num_seqs} needs {format_bytes(slot_bytes)} of recurrent "
                f"state, but the cache has {format_bytes(budget)}. Lower it, or leave it unset"
            )
        return budget

    def _explain_length(self, longest: int, budget: int) -> str:
        """Why the context is short. If the user asked for a longer one, it raises instead."""
        options, costs = self._options, self.costs
        shortfall = f"a cache of {format_bytes(budget)} holds a sequence of {longest} tokens"
        if longest < 2:
            raise InvalidArgumentError(f"{shortfall}. {self._advice()}")
        is_cpu_default = not self._is_gpu and options.kv_cache_memory_bytes is None
        is_by_share = self._is_gpu and not options.kv_cache_memory_bytes
        knobs = "gpu_memory_utilization or " * is_by_share + "kv_cache_memory_bytes"
        if options.max_model_len and not is_cpu_default:
            raise InvalidArgumentError(
                f"max_model_len={self._max_len} does not fit: {shortfall}. Lower max_model_len to "
                f"that, or raise {knobs}"
            )
        if not options.max_model_len and len(costs.page_bytes) + costs.is_recurrent > 1:
            shortfall, knobs = f"{shortfall} beside others", f"max_model_len, {knobs}"
        return (
            f"max_model_len is {longest}, not {self._max_len}: {shortfall}. For more, raise {knobs}"
        )

    def _advice(self) -> str:
        """The plan has already given up all that the user left to it."""
        given = [name for name in MEMORY_OPTIONS if getattr(self._options, name)]
        change = f"Change or unset {', '.join(given)}. " if given else ""
        return f"{change}`jaxllm doctor MODEL` says what would fit"


def _first_near_best(sizes: dict[_Step, int]) -> _Step:
    return next(step for step, size in sizes.items() if size >= _NEARLY * max(sizes.values()))
