"""The host's time for a step of 256 sequences, and its memory, behind queues of different lengths.

python benchmarks/host_time.py [--rollouts]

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
_NUM_ROLLOUTS, _ROLLOUT_TOKENS = 128, 256

Requests = list[tuple[dict[str, list[int]], SamplingParams]]
OnEnd = Callable[[], bool]  # true once it has seen enough


def start(interface: type) -> Any:
    return interface(
        _CHECKPOINTS / "llama-3.1-8b-shape",
        tokenizer=_CHECKPOINTS / "format-1",
        hf_overrides=_TINY,
        load_format="dummy",
        dtype="float32",
        max_model_len=320,
        max_num_seqs=_NUM_RUNNING,
        max_num_batched_tokens=1024,
        kv_cache_memory_bytes=2**25,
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


def engine_clock() -> int:
    [thread] = [x for x in threading.enumerate() if x.name == "jaxllm-engine"]
    return time.pthread_getcpuclockid(thread.ident or 0)


def measure_time(llm: Any, run: Callable[..., None], requests: Requests) -> np.ndarray:
    """The milliseconds that the engine's thread and the caller's spend on a step."""
    clock, stats, marks = engine_clock(), handle_of(llm).snapshot().stats, []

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


def measure_rollouts(llm: LLM, logprobs: int | None) -> np.ndarray:
    """As `measure_time`, and then the longest pause for garbage collection."""
    params = SamplingParams(
        max_tokens=_ROLLOUT_TOKENS, top_p=0.95, logprobs=logprobs, detokenize=False, ignore_eos=True
    )
    rows = np.random.default_rng().integers(256, size=(_NUM_ROLLOUTS, 64)).tolist()
    prompts, clock, marks = [{"prompt_token_ids": row} for row in rows], engine_clock(), []
    gc.callbacks.append(lambda *_: marks.append(time.thread_time()))
    start = time.clock_gettime(clock), time.thread_time()
    llm.generate(prompts, params, use_tqdm=False)
    seconds = np.subtract((time.clock_gettime(clock), time.thread_time()), start)
    gc.callbacks.pop()
    return 1e3 * np.array([*seconds / _ROLLOUT_TOKENS, max(np.diff(marks)[::2], default=0)])


def report_rollouts() -> None:
    print(f"{_NUM_ROLLOUTS} rollouts   engine ms  caller ms  longest collection ms")
    with closing(start(LLM)) as llm:
        # In turns, so that a busy machine slows both. The first round compiles.
        rounds = np.array([[measure_rollouts(llm, x) for x in (None, 0)] for _ in range(8)])[1:]
    for logprobs, runs in zip((None, 0), rounds.swapaxes(0, 1), strict=True):
        (engine_ms, caller_ms, _), pause_ms = np.median(runs, axis=0), runs[:, 2].max()
        print(f"logprobs={logprobs!s:4} {engine_ms:10.2f} {caller_ms:10.2f} {pause_ms:22.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--queued", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--rollouts", action="store_true", help="with and without logprobs=0")
    arguments = parser.parse_args()
    if arguments.rollouts:
        report_rollouts()
        return
    counts = arguments.queued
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
