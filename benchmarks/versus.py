"""The workloads that compare jaxllm with vLLM, through the Python API that both have.

python benchmarks/versus.py jaxllm checkpoints/qwen3-8b-shape
python benchmarks/versus.py vllm Qwen/Qwen3-8B

Weights are random and there is no tokenizer, so only a config is read. An engine that compiles as
it goes needs `--passes 2`, of which the last is reported. `--keywords` is JSON for the engine.
"""

import argparse
import importlib
import json
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

KEYWORDS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "use_tqdm_on_load": False,
    "max_model_len": 32_768,
    "max_num_batched_tokens": 8192,
    "max_num_seqs": 256,
    "gpu_memory_utilization": 0.85,
}
_SHORT, _LONG = 16, 144  # answers, whose difference in time is that of the steps between
_NUM_CHATS, _NUM_ROLLOUTS = 1000, 128


def measure(llm: Any, engine: Any, seed: int) -> Iterator[tuple[str, float]]:
    """Each row's name and figure. No two runs share a prompt, so none hits the prefix cache."""
    rng = np.random.default_rng(seed)

    def seconds(inputs: Sequence[int], outputs: Sequence[int], **sampling: Any) -> float:
        prompts = [{"prompt_token_ids": rng.integers(1000, 100_000, n).tolist()} for n in inputs]
        sampling = {"temperature": 1.0, "ignore_eos": True, "detokenize": False} | sampling
        params = [engine.SamplingParams(max_tokens=n, **sampling) for n in outputs]
        start = time.perf_counter()
        results = llm.generate(prompts, params, use_tqdm=False)
        elapsed = time.perf_counter() - start
        if [len(result.outputs[0].token_ids) for result in results] != list(outputs):
            raise RuntimeError("a request ended early")
        return elapsed

    for count, context, runs in ((1, 128, 3), (8, 128, 2), (64, 1000, 1)):
        inputs, sampling = [context] * count, {"temperature": float(count > 1)}
        seconds(inputs, [4] * count, **sampling)
        short, long = (
            min(seconds(inputs, [length] * count, **sampling) for _ in range(runs))
            for length in (_SHORT, _LONG)
        )
        yield f"step of {count} x {context}, ms", (long - short) / (_LONG - _SHORT) * 1e3
    for length, runs in ((128, 7), (4096, 3), (30_000, 1)):
        times = [seconds([length], [1]) for _ in range(runs)]
        yield f"first token of {length}, ms", statistics.median(times) * 1e3
    rollouts = [64] * _NUM_ROLLOUTS, [256] * _NUM_ROLLOUTS
    seconds(rollouts[0], [4] * _NUM_ROLLOUTS, top_p=0.95, logprobs=0)
    yield "rollouts, tokens/s", sum(rollouts[1]) / seconds(*rollouts, top_p=0.95, logprobs=0)
    yield "plain rollouts, tokens/s", sum(rollouts[1]) / seconds(*rollouts)
    lengths = np.random.default_rng(1)
    inputs, outputs = (
        lengths.lognormal(mean, 1, _NUM_CHATS).clip(4, 1024).astype(int).tolist()
        for mean in (5, 4.9)
    )
    yield "chat, tokens/s", sum(outputs) / seconds(inputs, outputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=("jaxllm", "vllm"))
    parser.add_argument("model")
    parser.add_argument("--keywords", type=json.loads, default={})
    parser.add_argument("--passes", type=int, default=1)
    arguments = parser.parse_args()
    engine = importlib.import_module(arguments.engine)
    llm = engine.LLM(arguments.model, **KEYWORDS | arguments.keywords)
    if arguments.engine == "jaxllm":
        llm.warm_up()
    for seed in range(1, arguments.passes):
        list(measure(llm, engine, seed))
    for name, figure in measure(llm, engine, 0):
        print(f"{name}: {figure:,.2f}", flush=True)


if __name__ == "__main__":
    main()
