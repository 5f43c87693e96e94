"""Whether a model fits a machine: the plan that an engine would make, from the config alone."""

import bisect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxllm._reporting import format_bytes
from jaxllm.cli.device_survey import Survey
from jaxllm.cli.findings import Finding
from jaxllm.cli.flags import as_flag
from jaxllm.engine.drafting import attach_draft
from jaxllm.engine.model_files import choose_pooling
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.planning.cache import USEFUL_LENGTH
from jaxllm.engine.planning.memory import MEMORY_OPTIONS, MemoryPlan, Planner, usable_bytes
from jaxllm.engine.planning.tower_choice import TowerChoice, choose_towers, tower_obstacle
from jaxllm.errors import JaxLLMError
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.files.contents.towers import open_towers
from jaxllm.media.processor import Modality
from jaxllm.models import find_family
from jaxllm.models.inspect import describe_fallbacks
from jaxllm.models.kernel_check import require_kernels
from jaxllm.models.splitting import split_model
from jaxllm.weights.layout import WeightLayout
from jaxllm.weights.towers import TowerLayouts
from pallas_kernels.backend import Backend

_GIB = 2**30
_CONTEXT_BYTES = 600 * 2**20  # what CUDA takes of a GPU before any array exists
_GPU_COUNTS = (2, 4, 8, 16)
_LARGEST_GPU_GIB = 288


@dataclass(frozen=True)
class Machine:
    """A GPU, or this host's CPU."""

    name: str
    is_gpu: bool = False
    has_kernels: bool = False
    free_bytes: int = 0
    total_bytes: int = 0
    kernel_obstacle: str = ""

    @classmethod
    def of_size(cls, size_gib: float) -> Self:
        total = int(size_gib * _GIB)
        name = f"an idle GPU of {size_gib:g} GiB"
        return cls(name, True, True, max(0, total - _CONTEXT_BYTES), total)

    @classmethod
    def of_survey(cls, survey: Survey) -> Self:
        if not survey.is_gpu:
            return cls("this CPU; --gpu-memory-gib plans for a GPU")
        return cls(
            "this GPU, as it is now",
            is_gpu=True,
            has_kernels=survey.has_kernels,
            free_bytes=survey.allocatable_bytes,
            total_bytes=survey.total_bytes,
            kernel_obstacle=survey.kernel_obstacle,
        )

    def backend(self, dtype: np.dtype) -> Backend:
        if not self.has_kernels:
            return Backend(reason=self.kernel_obstacle)
        if dtype.itemsize != 2:
            return Backend(reason="the kernels need bfloat16 or float16")
        return Backend(mosaic=True)

    def allocatable_bytes(self) -> int:
        return self.free_bytes

    def free_and_total_bytes(self) -> tuple[int, int]:
        return self.free_bytes, self.total_bytes


class _Planners(NamedTuple):
    for_text: Planner
    with_towers: Planner | None


class ModelFit:
    """It raises for settings that start-up would refuse, whatever the memory."""

    def __init__(self, name: str, keywords: dict[str, Any], machine: Machine) -> None:
        jax.config.update("jax_platforms", "cpu")  # shapes need no GPU, and it may be full
        self._name, self._machine = name, machine
        self._options = options = EngineOptions.from_keywords(keywords)
        opened = cache(self._open)
        checkpoint = opened(options.quantization)
        self._model, self._is_quantized = checkpoint.model, bool(checkpoint.scheme)
        choose_pooling(checkpoint, options)  # for what it refuses
        backend = machine.backend(self._model.dtype)
        self._backend = replace(backend, invariant=options.batch_invariant)
        self._split = cache(lambda count, scheme: split_model(opened(scheme).model, count))
        self._with_towers = cache(lambda scheme: self._open_towers(opened(scheme)))
        self._planners = self._make_planners(options)
        self._planner, self._length_with_towers = self._planners.for_text, 0
        self._plan: MemoryPlan | None = None
        self.refusal: str | None = None
        try:
            choice = _plan_on(machine, self._planners, options)
        except JaxLLMError as error:
            self.refusal = str(error).partition(". ")[0]  # `_remedies` has better advice
        else:
            self._planner, self._plan = choice.planner, choice.plan
            self._length_with_towers = choice.length_with_towers

    def _open(self, quantization: str | None) -> Checkpoint:
        options = self._options
        checkpoint = Checkpoint(
            self._name,
            dtype="bfloat16" if self._machine.is_gpu and options.dtype == "auto" else options.dtype,
            revision=options.revision,
            hf_overrides=options.hf_overrides,
            load_format="dummy",
            quantization=quantization,
            only_embeds=options.only_embeds,
        )
        return attach_draft(checkpoint, replace(options, load_format="dummy"), None, 1)[0]

    def _open_towers(self, checkpoint: Checkpoint) -> tuple[Checkpoint, dict[Modality, str]]:
        """And why any other tower of its config would be off."""
        config = checkpoint.config
        own = [x.modality for x in find_family(config).towers if config.get(x.section)]
        off = {x: tower_obstacle(x, config, self._options) for x in own}
        checkpoint, unusable = open_towers(checkpoint, [x for x in own if not off[x]])
        return checkpoint, {name: x for name, x in off.items() if x} | unusable

    def findings(self) -> Iterator[Finding]:
        count, plan = self._options.tensor_parallel_size or 1, self._plan
        each = f" on each of {count}" if count > 1 else ""
        yield Finding("Model", f"{self._name}, {self._model.dtype}")
        yield Finding("Planned for", self._machine.name)
        if self._backend.mosaic:
            part = self._split(count, self._options.quantization).model
            yield Finding("Plain JAX for", describe_fallbacks(part))
        yield Finding("Weights", format_bytes(self._planner.weight_bytes) + each)
        yield from self._towers()
        if plan:
            capacity = plan.capacity
            yield Finding("Working memory", format_bytes(plan.working_bytes) * self._machine.is_gpu)
            held = self._planner.costs.describe(capacity)
            yield Finding("Cache", f"{format_bytes(plan.cache_bytes)}: {held}")
            tokens, seqs = capacity.max_num_batched_tokens, capacity.max_num_seqs
            yield Finding("Steps", f"max_num_batched_tokens={tokens}, max_num_seqs={seqs}")
            yield Finding("max_model_len:", str(capacity.max_model_len))
        else:
            yield Finding("Does not fit", str(self.refusal))
        if not (plan and plan.capacity.max_model_len >= self._wanted_length()):
            yield from (Finding("", "", remedy) for remedy in self._remedies())

    def _towers(self) -> Iterator[Finding]:
        checkpoint, obstacles = self._with_towers(self._options.quantization)
        if names := " and ".join(checkpoint.towers):
            if size := self._planner.weight_bytes - self._planners.for_text.weight_bytes:
                yield Finding("Towers", f"{names}, {format_bytes(size)} of those weights")
            else:
                length = self._length_with_towers
                unless = f", unless --max-model-len is {length}" if length else ""
                yield Finding("Towers", f"no room for {names}, so it takes only text{unless}")
        for modality, obstacle in obstacles.items():
            yield Finding("Tower off", f"{modality}: {obstacle}")

    def _wanted_length(self) -> int:
        return self._options.max_model_len or min(USEFUL_LENGTH, self._model.max_length)

    def _remedies(self) -> Iterator[str]:
        """Each is planned, so that only those that would help are named."""
        options, now = self._options, self._plan.capacity.max_model_len if self._plan else 0
        given = {
            name: None for name in (*MEMORY_OPTIONS, "max_model_len") if getattr(options, name)
        }
        trials: dict[str, dict[str, Any]] = {f"Without {as_flag(x)}": {x: None} for x in given}
        if len(given) > 1:
            trials[f"Without {', '.join(map(as_flag, given))}"] = given
        trials["With --kv-cache-dtype fp8"] = {"kv_cache_dtype": "fp8"}
        if self._machine.is_gpu and not self._is_quantized:
            trials["With --quantization fp8"] = {"quantization": "fp8"}
        for words, changes in trials.items():
            if (length := self._length_with(**changes)) > now:
                yield f"{words}, it has a context of {length} tokens."
        if self._machine.is_gpu:
            yield from self._larger_machines()
        elif self._plan:
            yield "For a longer context, give it a larger cache with --kv-cache-memory-bytes."
        if self._model.dtype.itemsize > 2:
            yield "With --dtype bfloat16, it needs half as much."
        if not self._is_quantized:
            yield "A quantized checkpoint needs less: about half in FP8, and a third in 4 bits."

    def _larger_machines(self) -> Iterator[str]:
        wanted, planners, options = self._wanted_length(), self._planners, self._options
        for count in (x for x in _GPU_COUNTS if x > (options.tensor_parallel_size or 1)):
            if (length := self._length_with(tensor_parallel_size=count)) >= wanted:
                flag = f"--tensor-parallel-size {count}"
                yield f"On {count} such GPUs, with {flag}, it has a context of {length} tokens."
                break

        def is_enough(size_gib: int) -> bool:
            with suppress(JaxLLMError):
                plan = _plan_on(Machine.of_size(size_gib), planners, options).plan
                return plan.capacity.max_model_len >= wanted
            return False

        size = bisect.bisect_left(range(_LARGEST_GPU_GIB + 1), True, lo=1, key=is_enough)
        if size <= _LARGEST_GPU_GIB:
            yield f"An idle GPU of {size} GiB gives it at least {wanted} tokens."

    def _length_with(self, **changes: Any) -> int:
        with suppress(JaxLLMError):
            options = replace(self._options, **changes)
            choice = _plan_on(self._machine, self._make_planners(options), options)
            return choice.plan.capacity.max_model_len
        return 0

    def _make_planners(self, options: EngineOptions) -> _Planners:
        count, backend = options.tensor_parallel_size or 1, self._backend
        part, splits = self._split(count, options.quantization)
        if backend.invariant and self._machine.is_gpu:
            require_kernels(backend, part, failures={})
        layout = WeightLayout(part, backend)
        make = partial(Planner, part, options, backend, self._machine.is_gpu, layout)
        if not (towers := self._with_towers(options.quantization)[0].towers):
            return _Planners(make(), None)
        layouts = TowerLayouts(towers, layout, splits, backend, options.num_tower_shards(count))
        return _Planners(make(), make(towers=layouts))


def _plan_on(machine: Machine, planners: _Planners, options: EngineOptions) -> TowerChoice:
    gpu = machine if machine.is_gpu else None
    return choose_towers(*planners, usable_bytes(options, gpu, options.tensor_parallel_size or 1))
