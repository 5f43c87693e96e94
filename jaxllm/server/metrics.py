"""The engines' counts, as Prometheus series under vLLM's names and as a line in the log."""

import asyncio
import time
from collections.abc import Iterator

from prometheus_client import core
from prometheus_client.registry import Collector

from jaxllm._metrics import Counter, Gauge, Histogram, Metric, Vector, engine_metrics
from jaxllm._reporting import logger
from jaxllm.engine.stats import Stats
from jaxllm.server.fleet import Fleet
from jaxllm.server.served_model import Model

_LOG_INTERVAL_S = 10.0
_Series = Iterator[tuple[type[core.Metric], dict[str, str], tuple[object, ...]]]


class FleetCollector(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> list[core.Metric]:
        families: dict[str, core.Metric] = {}
        for metric in (x for model in self._fleet.models for x in _metrics(model)):
            for kind, labels, values in _series(metric):
                if (name := metric.name) not in families:
                    text = name.removeprefix("vllm:").replace("_", " ")
                    families[name] = kind(name, text, labels=list(labels))  # type: ignore[call-arg]
                families[name].add_metric(list(labels.values()), *values)  # type: ignore[attr-defined]
        return list(families.values())


def _metrics(model: Model) -> Iterator[Metric]:
    """As in vLLM, `engine` numbers the replicas. A request that has none counts for the first."""
    whole = model.engine.snapshot()
    replicas = whole.replicas or (whole,)
    num_outside = len(model.queued) + whole.num_waiting - sum(x.num_waiting for x in replicas)
    running = whole.running_adapters
    waiting = {*whole.waiting_adapters, *model.samples_by_adapter.keys() - running}
    for index, now in enumerate(replicas):
        labels = {"model_name": model.names[0], "engine": str(index)}
        if not index:
            now = now._replace(num_waiting=now.num_waiting + num_outside)
            now = now._replace(running_adapters=running, waiting_adapters=tuple(waiting))
        yield from engine_metrics(model.engine.info, now, labels)
        yield Counter("vllm:admission_rejections", labels, 0 if index else model.num_rejected)
        if whole.replicas:
            yield Gauge("vllm:replica_up", labels, int(now.health == "running"))
            yield Counter("vllm:replica_restarts", labels, now.num_restarts)


def _series(metric: Metric) -> _Series:
    match metric:
        case Counter():
            yield core.CounterMetricFamily, metric.labels, (metric.value,)
        case Gauge():
            yield core.GaugeMetricFamily, metric.labels, (metric.value,)
        case Histogram():
            yield core.HistogramMetricFamily, metric.labels, ([*metric.buckets.items()], metric.sum)
        case Vector():
            for index, value in enumerate(metric.values):
                yield core.CounterMetricFamily, metric.labels | {"position": str(index)}, (value,)


async def log_periodically(fleet: Fleet) -> None:
    """A line for each model that has had work."""
    before, start = dict.fromkeys(fleet.models, (0, 0, 0, 0)), time.monotonic()
    while True:
        await asyncio.sleep(_LOG_INTERVAL_S)
        seconds, start = time.monotonic() - start, time.monotonic()
        for model, earlier in before.items():
            state = model.engine.snapshot()
            before[model] = now = _totals(state.stats)
            prompt, generated, drafts, accepted = (a - b for a, b in zip(now, earlier, strict=True))
            running, waiting = state.num_running, state.num_waiting
            if now != earlier or running or waiting:
                logger.info(
                    f"{model.names[0]}: {prompt / seconds:.1f} prompt and "
                    f"{generated / seconds:.1f} generated tokens/s; {running} running, "
                    f"{waiting + len(model.queued)} waiting; cache {state.cache_usage:.1%} full"
                    + (f"; acceptance length {1 + accepted / drafts:.2f}" if drafts else "")
                )


def _totals(stats: Stats) -> tuple[int, int, int, int]:
    accepted = stats.accepted_by_position.total()
    return stats.prompt_tokens, stats.generated_tokens, stats.num_drafts, accepted
