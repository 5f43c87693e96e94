"""The engines' counts, as Prometheus series under vLLM's names and as a line in the log."""

import asyncio
import itertools
import time
from collections.abc import Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from jaxllm._reporting import logger
from jaxllm.engine.handle import EngineInfo, EngineSnapshot
from jaxllm.server.fleet import Fleet
from jaxllm.server.served_model import Model

_LOG_INTERVAL_S = 10.0
_Series = Iterator[tuple[type[Metric], str, dict[str, str], tuple[object, ...]]]


class FleetCollector(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> list[Metric]:
        families: dict[str, Metric] = {}
        for model in self._fleet.models:
            for kind, name, own_labels, values in _series(model):
                labels = {"model_name": model.names[0]} | own_labels
                if name not in families:
                    text = name.replace("_", " ")
                    families[name] = kind(f"vllm:{name}", text, labels=list(labels))  # type: ignore[call-arg]
                families[name].add_metric(list(labels.values()), *values)  # type: ignore[attr-defined]
        return list(families.values())


def _series(model: Model) -> _Series:
    """As in vLLM, `engine` numbers the replicas. A request that has none counts for the first."""
    whole = model.engine.snapshot()
    replicas = whole.replicas or (whole,)
    num_outside = len(model.queued) + whole.num_waiting - sum(x.num_waiting for x in replicas)
    for index, now in enumerate(replicas):
        extra = (0, 0) if index else (num_outside, model.num_rejected)
        label = {"engine": str(index)}
        for kind, name, labels, values in _engine_series(model.engine.info, now, *extra):
            yield kind, name, label | labels, values
        if whole.replicas:
            yield GaugeMetricFamily, "replica_up", label, (int(now.health == "running"),)
            yield CounterMetricFamily, "replica_restarts", label, (now.num_restarts,)


def _engine_series(
    info: EngineInfo, now: EngineSnapshot, num_outside: int, num_rejected: int
) -> _Series:
    stats, usage = now.stats, now.cache_usage
    gauges = {
        "num_requests_running": now.num_running,
        "num_requests_waiting": now.num_waiting + num_outside,
        "kv_cache_usage_perc": usage,
        # Routers still read the names that vLLM had before.
        "gpu_cache_usage_perc": usage,
        "gpu_prefix_cache_hit_rate": stats.cached_tokens / max(1, stats.prompt_tokens),
    }
    counters = {
        "prompt_tokens": stats.prompt_tokens,
        "prompt_tokens_cached": stats.cached_tokens,
        "generation_tokens": stats.generated_tokens,
        "num_preemptions": stats.num_preemptions,
        "corrupted_requests": stats.finished["error"],
        "admission_rejections": num_rejected,
    }
    for prefix in ("", "gpu_"):
        counters[f"{prefix}prefix_cache_queries"] = stats.prompt_tokens
        counters[f"{prefix}prefix_cache_hits"] = stats.cached_tokens
    yield from ((GaugeMetricFamily, name, {}, (value,)) for name, value in gauges.items())
    yield from ((CounterMetricFamily, name, {}, (value,)) for name, value in counters.items())
    for reason, count in stats.finished.items():
        yield CounterMetricFamily, "request_success", {"finished_reason": reason}, (count,)
    level = now.sleep_level
    states = {"awake": not now.is_sleeping, "weights_offloaded": level == 1}
    for state, is_so in (states | {"discard_all": level == 2}).items():
        yield GaugeMetricFamily, "engine_sleep_state", {"sleep_state": state}, (int(is_so),)
    cache = {
        "block_size": str(info.capacity.page_size),
        "num_gpu_blocks": str(max(info.capacity.num_pages.values(), default=0)),
        "enable_prefix_caching": str(info.has_prefix_caching),
    }
    yield GaugeMetricFamily, "cache_config_info", cache, (1,)
    # Each sample counts as a request, so the longest of a request's is that one.
    longest = {"request_max_num_generation_tokens": stats.histograms["request_generation_tokens"]}
    for name, histogram in (stats.histograms | longest).items():
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
        yield HistogramMetricFamily, name, {}, (buckets, histogram.total)


async def log_periodically(fleet: Fleet) -> None:
    """A line for each model that has had work."""
    before, start = dict.fromkeys(fleet.models, (0, 0)), time.monotonic()
    while True:
        await asyncio.sleep(_LOG_INTERVAL_S)
        seconds, start = time.monotonic() - start, time.monotonic()
        for model, (prompt, generated) in before.items():
            state = model.engine.snapshot()
            stats, running, waiting = state.stats, state.num_running, state.num_waiting
            before[model] = now = stats.prompt_tokens, stats.generated_tokens
            if now != (prompt, generated) or running or waiting:
                logger.info(
                    f"{model.names[0]}: {(now[0] - prompt) / seconds:.1f} prompt and "
                    f"{(now[1] - generated) / seconds:.1f} generated tokens/s; {running} running, "
                    f"{waiting + len(model.queued)} waiting; cache {state.cache_usage:.1%} full"
                )
