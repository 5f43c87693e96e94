"""Counts of what an engine has done. Its thread writes them, and any thread may read."""

import bisect
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, cast

from jaxllm.engine.scheduling.sequence import Sequence

_SECONDS = tuple(round(m * 10.0**e, 3) for e in range(-3, 4) for m in (1, 2.5, 5, 7.5))
_TOKENS = tuple(m * 10**e for e in range(6) for m in (1, 2, 5))


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds, self.total = bounds, 0.0
        self.counts = [0] * (len(bounds) + 1)  # the last is for what exceeds every bound

    def add(self, value: float, times: int = 1) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += times
        self.total += value * times

    @staticmethod
    def sum(parts: "list[Histogram]") -> "Histogram":
        whole = Histogram(parts[0].bounds)
        whole.counts = list(map(sum, zip(*(part.counts for part in parts), strict=True)))
        whole.total = sum(part.total for part in parts)
        return whole


@dataclass
class Timeline:
    """One sample's times, by `time.monotonic`. 0 means that it has not happened yet."""

    arrived: float
    scheduled: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0


def _histograms() -> dict[str, Histogram]:
    times = ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
    phases = (f"request_{phase}_time" for phase in ("queue", "prefill", "decode", "inference"))
    sizes = ("request_prompt_tokens", "request_generation_tokens", "iteration_tokens_total")
    in_seconds = (*times, *phases, "request_time_per_output_token")
    return {f"{name}_seconds": Histogram(_SECONDS) for name in in_seconds} | {
        name: Histogram(_TOKENS) for name in sizes
    }


@dataclass
class Stats:
    """Histograms have vLLM's names. Each of a request's `n` samples counts as a request."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    num_preemptions: int = 0
    num_drafts: int = 0  # as in vLLM: the times that a sequence had any drafts in a step
    num_draft_tokens: int = 0
    accepted_by_position: Counter[int] = field(default_factory=Counter)  # from 0
    finished: Counter[str] = field(
        default_factory=lambda: Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
    )
    histograms: dict[str, Histogram] = field(default_factory=_histograms)

    def note_token(self, times: Timeline, now: float, sequence: Sequence) -> None:
        if times.first_token:
            self.histograms["inter_token_latency_seconds"].add(now - times.last_token)
        else:
            times.first_token = now
            self.histograms["time_to_first_token_seconds"].add(now - times.arrived)
            self.prompt_tokens += len(sequence.prompt.token_ids)
            self.cached_tokens += sequence.num_cached_tokens or 0
        times.last_token = now

    def note_end(self, times: Timeline, reason: str, num_prompt: int, num_generated: int) -> None:
        self.finished[reason] += 1
        if not times.first_token:
            return
        decoding = times.last_token - times.first_token
        values = {
            "e2e_request_latency_seconds": times.last_token - times.arrived,
            "request_queue_time_seconds": times.scheduled - times.arrived,
            "request_prefill_time_seconds": times.first_token - times.scheduled,
            "request_decode_time_seconds": decoding,
            "request_inference_time_seconds": times.last_token - times.scheduled,
            "request_time_per_output_token_seconds": decoding / max(1, num_generated - 1),
            "request_prompt_tokens": num_prompt,
            "request_generation_tokens": num_generated,
        }
        for name, value in values.items():
            self.histograms[name].add(value)


def live_sum(parts: list[Stats]) -> Stats:
    """A read-only view that adds up each field when it is read, so making it costs nothing."""
    return cast(Stats, _LiveSum(parts))


@dataclass
class _LiveSum:
    parts: list[Stats]

    def __getattr__(self, name: str) -> Any:
        values = [getattr(part, name) for part in self.parts]
        if name == "histograms":
            return {key: Histogram.sum([x[key] for x in values]) for key in values[0]}
        if name == "finished":  # adding counters would drop their zeros
            return Counter({key: sum(x[key] for x in values) for key in values[0]})
        if name == "accepted_by_position":  # copied, since an engine's thread may add a key
            return sum((x.copy() for x in values), Counter())
        return sum(values)
