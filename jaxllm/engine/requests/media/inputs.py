"""Checks, fetches and prepares a prompt's images and audio, on the caller's thread."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import jaxllm._checks as check
from jaxllm.engine.requests.media.items import ItemCache, MediaItem
from jaxllm.engine.requests.media.placing import TowerInfo
from jaxllm.errors import InvalidArgumentError
from jaxllm.media.fetching import Fetcher
from jaxllm.media.processor import Processor
from jaxllm.text.media_parts import MediaPart

PROMPT_KEYS = frozenset({"multi_modal_data", "mm_processor_kwargs", "multi_modal_uuids"})
NOUNS = {"image": "images", "audio": "audio"}


@dataclass
class MediaInputs:
    towers: dict[str, TowerInfo] = field(default_factory=dict)  # by modality, like the next two
    obstacles: dict[str, str] = field(default_factory=dict)
    limits: dict[str, int] = field(default_factory=dict)
    fetcher: Fetcher = field(default_factory=Fetcher)
    cache: ItemCache = field(default_factory=lambda: ItemCache(0))

    def obstacle(self, modality: str) -> str | None:
        """Why no prompt may hold such items."""
        if modality in self.towers:
            return None
        reason = self.obstacles.get(modality, f"the model has no {modality} tower")
        return f"this engine takes no {NOUNS[modality]}: {reason}"

    def limit(self, modality: str) -> int:
        return self.limits[modality] if modality in self.towers else 0

    def check_counts(self, counts: Mapping[str, int]) -> None:
        for modality, count in counts.items():
            if count and (obstacle := self.obstacle(modality)):
                raise InvalidArgumentError(obstacle)
            if count > (limit := self.limit(modality)):
                raise InvalidArgumentError(
                    f"a prompt may hold at most {limit} {modality} item(s), and this one has "
                    f"{count}; raise limit_mm_per_prompt (--limit-mm-per-prompt) for more"
                )

    def clear_cache(self) -> None:
        self.cache.clear()

    def processors_for(self, parts: list[MediaPart], options: Any) -> list[Processor]:
        """A processor for each part, with the request's `mm_processor_kwargs`."""
        self.check_counts(Counter(part.modality for part in parts))
        own = with_options({name: x.processor for name, x in self.towers.items()}, options)
        return [own[part.modality] for part in parts]

    def prepare(
        self, parts: list[MediaPart], processors: list[Processor], check_rows: Callable[[int], None]
    ) -> list[MediaItem]:
        """`check_rows` gets the count so far, so that little is prepared of a prompt too long."""
        fetched = iter(self.fetcher.fetch_all([x for _, x in parts if isinstance(x, str)]))
        items, num_rows, counts = [], 0, Counter[str]()
        for (modality, source), processor in zip(parts, processors, strict=True):
            counts[modality] += 1
            try:
                item = self.cache.prepare(
                    processor, next(fetched) if isinstance(source, str) else source
                )
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"{modality} {counts[modality]}: {error}") from None
            check_rows(num_rows := num_rows + item.prepared.num_rows)
            items.append(item)
        return items


def with_options(processors: Mapping[str, Processor], options: Any) -> dict[str, Processor]:
    if not isinstance(options, Mapping | None):
        check.refuse("mm_processor_kwargs", "a dict", options)
    given = {name: value for name, value in (options or {}).items() if value is not None}
    known = [name for processor in processors.values() for name in processor.option_names]
    for name in given:
        if name not in known:
            raise InvalidArgumentError(
                f"{name!r:.100} in mm_processor_kwargs is not supported; this model takes "
                f"{', '.join(known) or 'none'}"
            )
    return {name: x.with_options(given) if given else x for name, x in processors.items()}


def has_media_data(prompt: Any) -> bool:
    data = prompt.get("multi_modal_data") if isinstance(prompt, Mapping) else None
    return isinstance(data, Mapping) and bool(data)


def read_parts(prompt: Mapping[str, Any]) -> list[MediaPart]:
    """The items of `multi_modal_data`. Each is known by its content, so uuids are not read."""
    for name in sorted(PROMPT_KEYS):
        if not isinstance(prompt.get(name), Mapping | None):
            raise InvalidArgumentError(f"{name} must be a dict, got {type(prompt[name]).__name__}")
    parts = []
    for modality, given in (prompt.get("multi_modal_data") or {}).items():
        for source in _listed(modality, given):
            if modality == "video":
                raise InvalidArgumentError("video is not supported; only images and audio are")
            check.choice("each key of multi_modal_data", modality, NOUNS)
            if source is None:
                raise InvalidArgumentError(f"an {modality} is None; a uuid cannot stand for it")
            if isinstance(source, Mapping):
                raise InvalidArgumentError(f"{modality}_embeds is not supported")
            parts.append(MediaPart(modality, source))
    return parts


def _listed(modality: str, given: Any) -> Sequence[Any]:
    if modality == "image" and getattr(given, "ndim", 0) == 4:
        return list(given)
    if not isinstance(given, list | tuple):
        return [] if given is None else [given]
    is_one_clip = modality == "audio" and given and isinstance(given[-1], Real)  # a rate or sample
    return [given] if is_one_clip else given
