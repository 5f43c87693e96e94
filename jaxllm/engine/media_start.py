"""Start-up for images and audio: opens the towers, and says what a caller may send them."""

from typing import get_args

from jaxllm._reporting import logger
from jaxllm.engine.model_files import ModelFiles
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.planning.costs import weights_per_token
from jaxllm.engine.planning.tower_choice import tower_obstacle
from jaxllm.engine.planning.towers import tower_buckets
from jaxllm.engine.requests.media.inputs import MediaInputs, with_options
from jaxllm.engine.requests.media.items import ItemCache
from jaxllm.engine.requests.media.placing import TowerInfo
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.files.checkpoint import OpenTower
from jaxllm.media.fetching import Fetcher
from jaxllm.media.processor import Modality, Processor
from jaxllm.models import find_family
from jaxllm.models.inspect import named_shapes


class MediaStart:
    """Text runs whatever is wrong with a tower. Only a prompt with media is then told the cause."""

    def __init__(self, files: ModelFiles, options: EngineOptions) -> None:
        self._files, self._options = files, options
        self._fetcher = Fetcher(options.allowed_local_media_path, options.allowed_media_domains)
        found = {x: tower_obstacle(x, files.checkpoint.config, options) for x in get_args(Modality)}
        self._obstacles = {name: x for name, x in found.items() if x}
        self._obstacles |= files.open_towers([name for name, x in found.items() if not x])
        checkpoint = files.checkpoint
        for spec in find_family(checkpoint.config).towers:
            if spec.modality in self._obstacles and checkpoint.config.get(spec.section):
                logger.info(
                    "the %s tower is off: %s", spec.modality, self._obstacles[spec.modality]
                )
        own = {str(name): x.processor for name, x in checkpoint.towers.items()}
        self._processors = with_options(own, options.mm_processor_kwargs) if own else {}

    def drop_towers(self, obstacle: str) -> None:
        logger.warning("the engine takes only text, since %s", obstacle)
        self._obstacles |= dict.fromkeys(self._files.checkpoint.towers, obstacle)
        self._files.open_towers([])

    def inputs(self, capacity: Capacity) -> MediaInputs:
        options, checkpoint = self._options, self._files.checkpoint
        towers = {
            str(name): self._describe(own, self._processors[name], capacity)
            for name, own in checkpoint.towers.items()
        }
        limits = {name: options.media_limit(name) for name in towers}
        cache = ItemCache(int(options.mm_processor_cache_gb * 2**30))
        return MediaInputs(towers, self._obstacles, limits, self._fetcher, cache)

    def _describe(self, own: OpenTower, processor: Processor, capacity: Capacity) -> TowerInfo:
        tower, max_tokens = own.tower, capacity.max_num_batched_tokens
        num_weights = sum(x.size for x in named_shapes(tower).values())
        return TowerInfo(
            processor,
            tower_buckets(tower, capacity.max_model_len)[-1],
            max_tokens if tower.is_bidirectional else None,
            num_weights / weights_per_token(self._files.checkpoint.model),
        )
