"""An engine's counts under vLLM's names, in the shapes that its `LLM.get_metrics` gives."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass

from jaxllm.engine.handle import EngineInfo, EngineSnapshot
from jaxllm.engine.stats import Stats


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    """A counter for each position."""

    values: list[int]


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]  # by upper bound, each including those below


def engine_metrics(
    info: EngineInfo, now: EngineSnapshot, labels: dict[str, str]
) -> Iterator[Metric]:
    """Each metric has `labels`, and some have further ones."""
    stats, usage = now.stats, now.cache_usage

    def named(name: str, **more: str) -> tuple[str, dict[str, str]]:
        return f"vllm:{name}", labels | more

    gauges = {
        "num_requests_running": now.num_running,
        "num_requests_waiting": now.num_waiting,
        "kv_cache_usage_perc": usage,
        # Routers still read the names that vLLM had before.
        "gpu_cache_usage_perc": usage,
        "gpu_prefix_cache_hit_rate": stats.cached_tokens / max(1, stats.prompt_tokens),
    }
    yield from (Gauge(*named(name), value) for name, value in gauges.items())
    yield from (Counter(*named(name), value) for name, value in _counts(stats).items())
    if info.capacity.num_drafts:
        by_position = stats.accepted_by_position
        accepted = [by_position[index] for index in range(info.capacity.num_drafts)]
        yield Counter(*named("spec_decode_num_drafts"), stats.num_drafts)
        yield Counter(*named("spec_decode_num_draft_tokens"), stats.num_draft_tokens)
        yield Counter(*named("spec_decode_num_accepted_tokens"), sum(accepted))
        yield Vector(*named("spec_decode_num_accepted_tokens_per_pos"), accepted)
    for reason, count in stats.finished.items():
        yield Counter(*named("request_success", finished_reason=reason), count)
    level = now.sleep_level
    states = {"awake": not now.is_sleeping, "weights_offloaded": level == 1}
    for state, is_so in (states | {"discard_all": level == 2}).items():
        yield Gauge(*named("engine_sleep_state", sleep_state=state), int(is_so))
    cache = {
        "block_size": str(info.capacity.page_size),
        "num_gpu_blocks": str(max(info.capacity.num_pages.values(), default=0)),
        "enable_prefix_caching": str(info.has_prefix_caching),
    }
    yield Gauge(*named("cache_config_info", **cache), 1)
    if info.max_loras and labels["engine"] == "0":  # routers read one series, which has them all
        adapters = {
            "max_lora": str(info.max_loras),
            "running_lora_adapters": ",".join(sorted(now.running_adapters)),
            "waiting_lora_adapters": ",".join(sorted(now.waiting_adapters)),
        }
        yield Gauge(*named("lora_requests_info", **adapters), time.time())
    # Each sample counts as a request, so the longest of a request's is that one.
    longest = {"request_max_num_generation_tokens": stats.histograms["request_generation_tokens"]}
    for name, histogram in (stats.histograms | longest).items():
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        buckets = dict(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
        yield Histogram(*named(name), buckets["+Inf"], histogram.total, buckets)


def _counts(stats: Stats) -> dict[str, int]:
    counts = {
        "prompt_tokens": stats.prompt_tokens,
        "prompt_tokens_cached": stats.cached_tokens,
        "generation_tokens": stats.generated_tokens,
        "num_preemptions": stats.num_preemptions,
        "corrupted_requests": stats.finished["error"],
    }
    for prefix in ("", "gpu_"):
        counts[f"{prefix}prefix_cache_queries"] = stats.prompt_tokens
        counts[f"{prefix}prefix_cache_hits"] = stats.cached_tokens
    return counts
