"""Acceptance and speed of drafts on real weights: SmolLM2-360M with n-grams, or with the 135M.

    python benchmarks/speculation.py [--sizes 1 8] [--runs 3] [--model FOLDER --draft FOLDER]

Each set of prompts is answered greedily without drafts, with drafts in every step, and with drafts
where the engine chooses them. A time is that of whole calls, so it includes the prompts. The
engines take turns, because the host's speed drifts, and a speed-up is the median over those rounds.
"""

import argparse
import inspect
import itertools
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import jax

from jaxllm import LLM, SamplingParams

FUNCTIONS = [statistics.median, statistics.median_low, statistics.mean, statistics.multimode]
TOPICS = ["tides", "vaccines", "the printing press", "volcanoes"]
JOBS = ["merges two sorted lists", "checks for a prime", "counts words", "flattens a nested list"]
PROMPTS = {
    "editing": [
        f"Rename the argument `data` to `values`. Give the whole function again, with its "
        f"docstring, and change nothing else.\n\n```python\n{inspect.getsource(function)}```"
        for function in FUNCTIONS
    ],
    "code": [f"Write a Python function that {job}, and explain it." for job in JOBS],
    "chat": [f"Explain {topic} to a curious child, in three paragraphs." for topic in TOPICS],
}
PARAMS = SamplingParams(temperature=0, max_tokens=160)
KEYWORDS = {
    "max_model_len": 1024,
    "max_num_batched_tokens": 128,
    "kv_cache_memory_bytes": 2**29,
    "enable_prefix_caching": False,
    "use_tqdm_on_load": False,
}
COUNTERS = "vllm:spec_decode_num_drafts", "vllm:spec_decode_num_accepted_tokens"


class Run(NamedTuple):
    tokens_per_second: float
    texts: list[str]
    length: float  # the tokens that a step gave a sequence, when it had drafts


def measure(llm: LLM, prompts: list[str], size: int) -> Run:
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    calls = [[chat] for chat in chats] if size == 1 else [(chats * size)[:size]]

    def counts() -> list[float]:
        values = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
        return [values.get(name, 0) for name in COUNTERS]

    before, start = counts(), time.perf_counter()
    samples = [x.outputs[0] for call in calls for x in llm.chat(call, PARAMS, use_tqdm=False)]
    rate = sum(len(x.token_ids) for x in samples) / (time.perf_counter() - start)
    num_drafts, num_accepted = (new - old for new, old in zip(counts(), before, strict=True))
    return Run(rate, [sample.text for sample in samples], 1 + num_accepted / max(1, num_drafts))


def describe(runs: tuple[Run, ...], plain: tuple[Run, ...]) -> str:
    gains = [x.tokens_per_second / y.tokens_per_second for x, y in zip(runs, plain, strict=True)]
    rate = statistics.median(run.tokens_per_second for run in runs)
    num_same = sum(map(str.__eq__, runs[-1].texts, plain[-1].texts))
    return (
        f"{rate:9.1f} {statistics.median(gains):5.2f} ({min(gains):.2f} to {max(gains):.2f})"
        f" {runs[-1].length:7.2f}  {num_same} of {len(plain[-1].texts)}"
    )


def configs(draft: str) -> Iterator[tuple[str, dict[str, Any] | None]]:
    yield "no drafts", None
    yield "no drafts, again", None  # shows how much two equal engines differ
    ngram = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 5}
    for name, fields, count in ("ngram", ngram, 7), ("draft_model", {"model": draft}, 3):
        config = fields | {"num_speculative_tokens": count}
        always = {"num_speculative_tokens_per_batch_size": [[1, 256, count]]}
        yield f"{name}, always", config | always
        yield f"{name}, by choice", config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 8], help="sequences at once")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    keywords = KEYWORDS | {"max_num_seqs": max(options.sizes)}
    with ExitStack() as stack:
        engines = {
            title: stack.enter_context(LLM(options.model, speculative_config=config, **keywords))
            for title, config in configs(options.draft)
        }
        for llm in engines.values():
            llm.warm_up()
        print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
        print(f"{'drafts':23} prompts  sequences  tokens/s {'speed-up':21} length  same texts")
        for size, name in itertools.product(options.sizes, PROMPTS):
            rounds = [
                [measure(llm, PROMPTS[name], size) for llm in engines.values()]
                for _ in range(options.runs)
            ]
            by_engine = list(zip(*rounds, strict=True))
            for title, runs in zip(engines, by_engine, strict=True):
                print(f"{title:23} {name:8} {size:9} {describe(runs, by_engine[0])}", flush=True)


if __name__ == "__main__":
    main()
