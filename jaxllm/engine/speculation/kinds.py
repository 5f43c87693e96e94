"""Chooses the parts that make an engine's steps, with drafts or without."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jaxllm._reporting import logger
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.scheduling.scheduler import DraftPolicy
from jaxllm.engine.speculation.costs import StepCosts
from jaxllm.engine.speculation.governor import Governor
from jaxllm.engine.speculation.packing import SpeculativePacker
from jaxllm.engine.speculation.programs import SpeculativePrograms
from jaxllm.engine.speculation.runner import SpeculativeRunner
from jaxllm.engine.speculative_config import DraftRules
from jaxllm.engine.step.packing import StepPacker
from jaxllm.engine.step.programs import Programs
from jaxllm.engine.step.runner import Runner
from jaxllm.engine.step.warm_up import Buckets
from jaxllm.models.decoder import CausalLM
from jaxllm.weights.store import WeightStore
from pallas_kernels.backend import Backend


class StepKinds(NamedTuple):
    programs: Callable[..., Programs] = Programs
    runner: Callable[..., Runner] = Runner
    packer: Callable[..., StepPacker] = StepPacker
    draft_policy: Callable[[Buckets], DraftPolicy | None] = lambda _: None


def speculating(
    model: CausalLM, rules: DraftRules, capacity: Capacity, backend: Backend, weights: WeightStore
) -> StepKinds:
    assert model.proposer is not None
    if capacity.draft_buckets:
        message = "steps of up to %d sequences may have %d drafts for each"
        logger.info(message, capacity.draft_buckets[-1], capacity.num_drafts)
    else:
        message = "no step can have drafts, since max_num_batched_tokens is not above %d"
        logger.warning(message, capacity.num_drafts)
    is_gpu = weights.loader.devices.local[0].platform == "gpu"
    costs = StepCosts(model, capacity, backend, is_gpu)
    return StepKinds(
        partial(SpeculativePrograms, rules),
        SpeculativeRunner,
        partial(SpeculativePacker, model.proposer, rules),
        lambda ready: Governor(rules, capacity, costs, ready.pick, lambda: weights.has_draft),
    )
