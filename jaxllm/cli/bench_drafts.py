"""The table of `jaxllm bench` for an engine that speculates, whose steps give several tokens."""

import statistics
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from jaxllm._base_llm import handle_of
from jaxllm.cli.bench_cases import Case, format_spread, num_spare_steps
from jaxllm.errors import EngineError
from jaxllm.llm import LLM
from jaxllm.sampling_params import SamplingParams

_WARM_UP_TOKENS = 16


class _Mark(NamedTuple):
    """Totals over all sequences, as a client sees them."""

    seconds: float
    num_tokens: int
    num_drafts: int
    num_accepted: int
    num_preemptions: int


class _Run(NamedTuple):
    seconds_per_token: float  # of one sequence
    context: float
    num_drafts: int
    num_accepted: int


def print_table(
    llm: LLM, cases: Iterable[Case], num_tokens: int, num_runs: int, is_synthetic: bool
) -> None:
    """Each sequence makes `num_tokens` while it is timed."""
    rng, label = np.random.default_rng(0), "synthetic" if is_synthetic else "on random prompts"
    print(f"up to {handle_of(llm).info.capacity.num_drafts} drafts a step; acceptance is {label}")
    print("sequences  context  ms per token  (min to max)  tokens/s  acceptance length")
    for case in cases:
        runs = [_time(llm, case, num_tokens, rng) for _ in range(1 + num_runs)][1:]
        times = [run.seconds_per_token for run in runs]
        median, spread = statistics.median(times), format_spread(times)
        drafts, accepted = sum(x.num_drafts for x in runs), sum(x.num_accepted for x in runs)
        length = (
            f"{1 + accepted / drafts:.2f}{' synthetic' * is_synthetic}" if drafts else "no drafts"
        )
        print(
            f"{case.num_seqs:9} {runs[0].context:8.0f} {median * 1e3:10.2f} {spread:>16} "
            f"{case.num_seqs / median:9,.0f}  {length}",
            flush=True,
        )


def _time(llm: LLM, case: Case, num_tokens: int, rng: np.random.Generator) -> _Run:
    engine, num_seqs = handle_of(llm), case.num_seqs
    prompt_len = max(1, case.context - num_tokens // 2 - _WARM_UP_TOKENS)
    prompts = rng.integers(engine.inputs.vocab_size, size=(num_seqs, prompt_len))
    spare_steps = num_spare_steps(prompts.size)
    max_tokens = _WARM_UP_TOKENS + num_tokens + spare_steps * (engine.info.capacity.num_drafts + 1)
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    counts, marks, goal = Counter[str](), list[_Mark](), _WARM_UP_TOKENS
    with closing(llm.stream([{"prompt_token_ids": ids} for ids in prompts], params)) as stream:
        for output in stream:
            if (sample := output.outputs[0]).finish_reason == "error":
                raise EngineError(sample.stop_reason)
            counts[output.request_id] += len(sample.token_ids)
            is_last = len(counts) == num_seqs and output.request_id == next(reversed(counts))
            if is_last and counts[output.request_id] >= goal:
                marks.append(_mark(llm, counts.total()))
                goal = counts[output.request_id] + num_tokens
            if output.finished or len(marks) == 2:
                break
    if len(marks) < 2 or marks[0].num_preemptions != marks[1].num_preemptions:
        raise case.too_large_error()
    start, end = marks
    return _Run(
        (end.seconds - start.seconds) * num_seqs / (end.num_tokens - start.num_tokens),
        prompt_len + (start.num_tokens + end.num_tokens) / 2 / num_seqs,
        end.num_drafts - start.num_drafts,
        end.num_accepted - start.num_accepted,
    )


def _mark(llm: LLM, num_tokens: int) -> _Mark:
    now, stats = time.perf_counter(), handle_of(llm).snapshot().stats
    accepted = stats.accepted_by_position.total()
    return _Mark(now, num_tokens, stats.num_drafts, accepted, stats.num_preemptions)
