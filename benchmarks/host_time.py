"""The host's time for a step of 256 sequences, and its memory, behind queues of different lengths.

python benchmarks/host_time.py

The model is tiny, and times are threads' CPU times, so it needs no GPU and no quiet machine.
"""

import argparse
import asyncio
import gc
import threading
import time
import tracemalloc
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm import LLM, AsyncLLM, RequestOutputKind, SamplingParams
from jaxllm._base_llm import handle_of

_CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"
_TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 300}
_TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1}
_NUM_RUNNING, _PROMPT_TOKENS, _SHARED_TOKENS = 256, 128, 112
_OUTPUT_TOKENS = (32, 96)  # so that requests end, and others start, in every step
_TIMED = (128, 640)  # by the number of requests that have ended

Requests = list[tuple[dict[str, list[int]], SamplingParams]]
OnEnd = Callable[[], bool]  # true once it has seen enough


def start(interface: type) -> Any:
    return interface(
        _CHECKPOINTS / "llama-3.1-8b-shape",
        tokenizer=_CHECKPOINTS / "format-1",
        hf_overrides=_TINY,
        load_format="dummy",
        dtype="float32",
        max_model_len=256,
        max_num_seqs=_NUM_RUNNING,
        max_num_batched_tokens=1024,
        kv_cache_memory_bytes=2**24,
        use_tqdm_on_load=False,
    )


def make_requests(count: int, is_shared: bool, kind: RequestOutputKind) -> Requests:
    rng = np.random.default_rng()
    rows = rng.integers(256, size=(count, _PROMPT_TOKENS))
    if is_shared:
        rows[:, :_SHARED_TOKENS] = rows[0, :_SHARED_TOKENS]
    lengths = rng.integers(*_OUTPUT_TOKENS, size=count).tolist()
    return [
        ({"prompt_token_ids": row}, SamplingParams(max_tokens=n, ignore_eos=True, output_kind=kind))
        for row, n in zip(rows.tolist(), lengths, strict=True)
    ]


def run_blocking(llm: LLM, requests: Requests, on_end: OnEnd) -> None:
    with closing(llm.stream(*map(list, zip(*requests, strict=True)))) as stream:
        any(output.finished and on_end() for output in stream)
    llm.reset_prefix_cache()  # returns after the aborts


def run_async(llm: AsyncLLM, requests: Requests, on_end: OnEnd) -> None:
    async def run() -> None:
        enough = asyncio.Event()

        async def read(prompt: Any, params: SamplingParams) -> None:
            async for _ in llm.generate(prompt, params):
                pass
            if on_end():
                enough.set()

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(read(*request)) for request in requests]
            await enough.wait()
            for task in tasks:
                task.cancel()
        await llm.reset_prefix_cache()

    asyncio.run(run())


def measure_time(llm: Any, run: Callable[..., None], requests: Requests) -> np.ndarray:
    """The milliseconds that the engine's thread and the caller's spend on a step."""
    [thread] = [x for x in threading.enumerate() if x.name == "jaxllm-engine"]
    clock, stats = time.pthread_getcpuclockid(thread.ident or 0), handle_of(llm).snapshot().stats
    marks = []

    def on_end() -> bool:
        marks.append((time.clock_gettime(clock), time.thread_time(), stats.generated_tokens))
        return len(marks) > _TIMED[1]

    run(llm, requests, on_end)
    *seconds, num_tokens = np.subtract(marks[_TIMED[1]], marks[_TIMED[0]])
    return np.array(seconds) * 1e3 * _NUM_RUNNING / num_tokens


def measure_memory(llm: Any, run: Callable[..., None], requests: Requests) -> tuple[int, int]:
    """The most bytes that Python held for them, and what it still holds after their abort."""
    gc.collect()
    tracemalloc.start()
    run(llm, requests, lambda: True)
    gc.collect()
    left, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak, left


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--queued", type=int, nargs="+", default=[1000, 10_000])
    counts = parser.parse_args().queued
    if min(counts) <= _TIMED[1] + _NUM_RUNNING:
        parser.error(f"a full batch needs more than {_TIMED[1] + _NUM_RUNNING} requests")
    cases = {
        "LLM.stream": (LLM, run_blocking, RequestOutputKind.DELTA),
        "AsyncLLM, deltas": (AsyncLLM, run_async, RequestOutputKind.DELTA),
        "AsyncLLM, final only": (AsyncLLM, run_async, RequestOutputKind.FINAL_ONLY),
    }
    print(f"{'':21} prefixes  queued  engine ms  caller ms  KiB a request  KiB left")
    for name, (interface, run, kind) in cases.items():
        with closing(start(interface)) as llm:
            for is_shared in (False, True):
                measure_time(llm, run, make_requests(min(counts), is_shared, kind))  # compiles
                for count in counts:
                    requests = make_requests(count, is_shared, kind)
                    engine_ms, caller_ms = measure_time(llm, run, requests)
                    peak, left = measure_memory(llm, run, requests)
                    print(
                        f"{name:21} {'shared' if is_shared else 'distinct':8} {count:7,} "
                        f"{engine_ms:10.2f} {caller_ms:10.2f} {peak / count / 1024:14.1f} "
                        f"{left / 1024:9,.0f}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
