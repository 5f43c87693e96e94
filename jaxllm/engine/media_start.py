"""Start-up for images and audio: chooses the towers, and says what a caller may send them."""

from collections.abc import Callable
from typing import get_args

from jaxllm._reporting import format_bytes, logger
from jaxllm.engine.model_files import ModelFiles
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.planning.costs import weights_per_token
from jaxllm.engine.planning.memory import MemoryPlan
from jaxllm.engine.planning.towers import tower_buckets
from jaxllm.engine.requests.media_inputs import MediaInputs, with_options
from jaxllm.engine.requests.media_items import ItemCache
from jaxllm.engine.requests.media_placing import TowerInfo
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.errors import JaxLLMError
from jaxllm.files.checkpoint import OpenTower
from jaxllm.media.decoding import missing_library
from jaxllm.media.fetching import Fetcher
from jaxllm.media.processor import Modality, Processor
from jaxllm.models import find_family
from jaxllm.models.inspect import named_shapes
from jaxllm.weights.towers import TowerLayouts


class MediaStart:
    """Text runs whatever is wrong with a tower. Only a prompt with media is then told the cause."""

    def __init__(self, files: ModelFiles, options: EngineOptions) -> None:
        self._files, self._options = files, options
        self._fetcher = Fetcher(options.allowed_local_media_path, options.allowed_media_domains)
        found = {x: self._obstacle(x) for x in get_args(Modality)}
        self._obstacles = {name: x for name, x in found.items() if x}
        unusable = files.open_towers([name for name, x in found.items() if not x])
        self._obstacles |= unusable
        checkpoint = files.checkpoint
        for spec in find_family(checkpoint.config).towers:
            if spec.modality in self._obstacles and checkpoint.config.get(spec.section):
                logger.info(
                    "the %s tower is off: %s", spec.modality, self._obstacles[spec.modality]
                )
        own = {str(name): x.processor for name, x in checkpoint.towers.items()}
        self._processors = with_options(own, options.mm_processor_kwargs) if own else {}

    def plan(
        self, towers: TowerLayouts, plan_with: Callable[[TowerLayouts | None], MemoryPlan]
    ) -> tuple[TowerLayouts | None, MemoryPlan]:
        """Without the towers, if they would cost text any of its context or the cache asked for."""
        plain = plan_with(None)
        if not towers.parts:
            return None, plain
        try:
            memory = plan_with(towers)
            length, longest = memory.capacity.max_model_len, plain.capacity.max_model_len
            if length >= longest:
                return towers, memory
            cause = (
                f"they would shorten the context of {longest} tokens. To load them, set "
                f"max_model_len to {length} or less"
            )
        except JaxLLMError as error:
            cause = str(error)
        reason = f"there is no room for {format_bytes(towers.num_bytes)} of towers: {cause}"
        logger.warning("the engine takes only text, since %s", reason)
        self._obstacles |= dict.fromkeys(towers.parts, reason)
        self._files.open_towers([])
        return None, plain

    def inputs(self, capacity: Capacity) -> MediaInputs:
        options, checkpoint = self._options, self._files.checkpoint
        towers = {
            str(name): self._describe(own, self._processors[name], capacity)
            for name, own in checkpoint.towers.items()
        }
        limits = {name: options.media_limit(name) for name in towers}
        cache = ItemCache(int(options.mm_processor_cache_gb * 2**30))
        return MediaInputs(towers, self._obstacles, limits, self._fetcher, cache)

    def _obstacle(self, modality: Modality) -> str | None:
        options = self._options
        if options.language_model_only:
            return "it was started with language_model_only"
        if not options.media_limit(modality):
            return f"limit_mm_per_prompt allows no {modality}"
        if all(x.modality != modality for x in find_family(self._files.checkpoint.config).towers):
            return None  # which `open_towers` words
        if options.skip_tokenizer_init:
            return "placeholders need a tokenizer, but skip_tokenizer_init=True"
        return missing_library(modality)

    def _describe(self, own: OpenTower, processor: Processor, capacity: Capacity) -> TowerInfo:
        tower, max_tokens = own.tower, capacity.max_num_batched_tokens
        num_weights = sum(x.size for x in named_shapes(tower).values())
        return TowerInfo(
            processor,
            tower_buckets(tower, capacity.max_model_len)[-1],
            max_tokens if tower.is_bidirectional else None,
            num_weights / weights_per_token(self._files.checkpoint.model),
        )
