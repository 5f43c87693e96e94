"""Decides which towers an engine loads. `jaxllm doctor` predicts it by the same rules."""

from typing import NamedTuple

from jaxllm._reporting import format_bytes
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.planning.memory import MemoryPlan, Planner, Usable
from jaxllm.errors import JaxLLMError
from jaxllm.media.decoding import missing_library
from jaxllm.media.processor import Modality
from jaxllm.models import find_family
from jaxllm.models.hf_config.config import HFConfig


class TowerChoice(NamedTuple):
    planner: Planner  # the one that made the plan
    plan: MemoryPlan
    obstacle: str | None = None  # why the towers are left out
    length_with_towers: int = 0  # the context that they would then have left, if they fit at all


def tower_obstacle(modality: Modality, config: HFConfig, options: EngineOptions) -> str | None:
    """Why this tower is off whatever its files hold, and however much memory there is."""
    if options.language_model_only:
        return "it was started with language_model_only"
    if not options.media_limit(modality):
        return f"limit_mm_per_prompt allows no {modality}"
    if all(spec.modality != modality for spec in find_family(config).towers):
        return None  # `open_towers` says that the model has none
    if options.skip_tokenizer_init:
        return "placeholders need a tokenizer, but skip_tokenizer_init=True"
    return missing_library(modality)


def choose_towers(for_text: Planner, with_towers: Planner | None, usable: Usable) -> TowerChoice:
    """Leaves them out if they would cost text any of its context, or the cache that was asked for.

    It raises only if the model does not fit even without them.
    """
    plain = for_text.plan(usable)
    if with_towers is None:
        return TowerChoice(for_text, plain)
    longest, length = plain.capacity.max_model_len, 0
    try:
        plan = with_towers.plan(usable)
    except JaxLLMError as error:
        cause = str(error)
    else:
        if (length := plan.capacity.max_model_len) >= longest:
            return TowerChoice(with_towers, plan)
        cause = (
            f"they would shorten the context of {longest} tokens. To load them, set "
            f"max_model_len to {length} or less"
        )
    size = format_bytes(with_towers.weight_bytes - for_text.weight_bytes)
    return TowerChoice(for_text, plain, f"there is no room for {size} of towers: {cause}", length)
