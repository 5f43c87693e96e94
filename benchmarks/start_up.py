"""From the start of a process to its first answer, with an empty compile cache and then a warm one.

python benchmarks/start_up.py checkpoints/qwen3-8b-shape

It starts an engine as `jaxllm serve` does on a GPU, without the HTTP server, and then waits until
all buckets are ready. Weights are random. `--keywords` is JSON for the engine, and `--lazy` starts
it as `LLM` does. This process stays off the device.
"""

import argparse
import json
import os
import queue
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any

_PROMPT = {"prompt_token_ids": list(range(128))}
_EVENTS = {
    "/jax/core/compile/jaxpr_trace_duration": "tracing",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lowering",
    "/jax/core/compile/backend_compile_duration": "XLA or its cache",
}
_NUM_SLOWEST, _ANSWER_TOKENS, _TIMED_TOKENS = 5, 16, 64


def covered_seconds(spans: list[tuple[float, float, str]], start: float, end: float) -> float:
    """Spans nest, and those of different threads overlap."""
    total = 0.0
    for first, last, _ in sorted(spans):
        first, last = max(first, start), min(last, end)
        if first < last:
            total, start = total + last - first, last
    return total


def answer(engine: Any, num_tokens: int) -> list[tuple[float, int]]:
    """Each token, after the time at which it came."""
    from jaxllm import SamplingParams

    params, inbox = (
        SamplingParams(max_tokens=num_tokens, ignore_eos=True, seed=0),
        queue.SimpleQueue(),
    )
    engine.reset_prefix_cache()
    engine.submit(engine.inputs.requests(_PROMPT, params, streams=True), inbox.put).result()
    tokens: list[tuple[float, int]] = []
    while len(tokens) < num_tokens:
        deltas = inbox.get()
        assert isinstance(deltas, list), deltas
        for delta in deltas:
            assert not delta.error, delta.error
            tokens += [(time.time(), id_) for id_ in delta.output.token_ids]
    return tokens


def describe_steps(engine: Any) -> str:
    times, token_ids = zip(*answer(engine, _TIMED_TOKENS), strict=True)
    gaps = [1e3 * (later - earlier) for earlier, later in pairwise(times)]
    usual, longest = statistics.median(gaps), max(gaps)
    return f"{usual:.2f} ms, at most {longest:.0f}; the last tokens were {token_ids[-3:]}"


def measure(model: str, keywords: str, is_lazy: bool, started: float) -> None:
    ends = {"Python": time.time()}
    import jax

    ends["import jax"] = time.time()
    from jaxllm._local_engine import start_engine

    ends["import jaxllm"] = time.time()
    spans = defaultdict(list)
    jax.monitoring.register_event_time_span_listener(
        lambda event, start, end, fun_name="", **_: spans[event].append((start, end, fun_name))
    )
    kind = jax.devices()[0].device_kind
    ends["JAX's backend"] = time.time()
    defaults = {"load_format": "dummy", "skip_tokenizer_init": True, "use_tqdm_on_load": False}
    engine = start_engine(model, defaults | json.loads(keywords), not is_lazy, in_background=True)
    try:
        ends["engine"] = time.time()
        ends["first answer"], steps = answer(engine, _ANSWER_TOKENS)[-1][0], {}
        if engine.background_warm_up:
            steps["at first"] = describe_steps(engine)
            engine.background_warm_up.result()
            ends["all buckets"] = time.time()
        steps["in the end"] = describe_steps(engine)  # alike, whether compiled or loaded
    finally:
        engine.close()

    totals = [f"{x} after {ends[x] - started:.1f} s" for x in list(ends)[-2:] if x != "engine"]
    print(f"  {', '.join(totals)}, on {kind} with JAX {jax.__version__}")
    for moment, text in steps.items():
        print(f"  a step of one sequence {moment}: {text}")
    for (phase, end), start in zip(ends.items(), [started, *ends.values()], strict=False):
        parts = {name: covered_seconds(spans[x], start, end) for x, name in _EVENTS.items()}
        detail = ", ".join(f"{name} {seconds:.2f}" for name, seconds in parts.items() if seconds)
        print(f"  {end - start:6.2f} s  {phase:14} {detail}".rstrip())
    compiles = sorted(((end - start, name) for start, end, name in spans[[*_EVENTS][-1]]))[::-1]
    slowest = ", ".join(f"{name} {seconds:.2f}" for seconds, name in compiles[:_NUM_SLOWEST])
    print(f"  {len(compiles)} programs were lowered; the slowest in XLA: {slowest}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--keywords", default="{}")
    parser.add_argument("--lazy", action="store_true")
    parser.add_argument("--warm-runs", type=int, default=1)
    parser.add_argument("--started", type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.started:
        measure(arguments.model, arguments.keywords, arguments.lazy, arguments.started)
        return
    with tempfile.TemporaryDirectory() as folder:
        # jaxllm's own cache, as a user who has set nothing gets it.
        prefixes = ("JAX_COMPILATION_CACHE", "JAX_PERSISTENT_CACHE")
        environment = {name: x for name, x in os.environ.items() if not name.startswith(prefixes)}
        for label in ["cold", *["warm"] * arguments.warm_runs]:
            print(label, flush=True)
            command = [sys.executable, *sys.argv, "--started", str(time.time())]
            subprocess.run(command, env=environment | {"XDG_CACHE_HOME": folder}, check=True)
        size = sum(path.stat().st_size for path in Path(folder).rglob("*"))
        print(f"the cache holds {size / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
