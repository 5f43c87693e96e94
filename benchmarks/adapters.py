"""What LoRA adapters on every projection cost, on random weights.

    python benchmarks/adapters.py [MODEL] [--max-loras 0 1 8] [--rank 16] [--case 1x128 64x1000]

Each count of slots has an engine, and 0 is one without `enable_lora`. Sequences take the adapters
in turn. A replacement is `add_lora` from device arrays, plus what that adds to the next request.
"""

import argparse
import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from timing import seconds_of

from jaxllm import LLM, LoRARequest, SamplingParams
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.layers.linear import Linear
from jaxllm.models.inspect import name_of

MODEL = Path(__file__).parents[1] / "checkpoints/qwen3-8b-shape"
NUM_STEPS, NUM_WARM_UP_STEPS, SPARE_TOKENS = 64, 4, 160
ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)


def random_adapter(model: str, rank: int) -> tuple[dict[str, jax.Array], dict[str, Any]]:
    """In float32 on the device, as a trainer has it."""
    shapes = Checkpoint(model, dtype="auto", revision=None, hf_overrides=None, load_format="dummy")
    rng, tensors = np.random.default_rng(0), {}
    for path, layer in nnx.iter_modules(shapes.model.model):
        if isinstance(layer, Linear):
            for name, shape in {"A": (rank, layer.in_size), "B": (layer.out_size, rank)}.items():
                values = 0.01 * rng.standard_normal(shape, np.float32)
                tensors[f"model.{name_of(path)}.lora_{name}.weight"] = jax.device_put(values)
    return jax.block_until_ready(tensors), {"r": rank, "lora_alpha": rank}


def prompts_of(num_seqs: int, length: int) -> list[dict[str, Any]]:
    token_ids = np.random.default_rng(0).integers(256, size=(num_seqs, length))
    return [{"prompt_token_ids": own} for own in token_ids.tolist()]


def time_step(llm: LLM, requests: list[Any], num_seqs: int, context: int) -> float:
    """As a client sees it while every sequence decodes."""
    params = SamplingParams(temperature=0, max_tokens=SPARE_TOKENS, ignore_eos=True)
    prompts = prompts_of(num_seqs, max(1, context - NUM_STEPS // 2))
    own, counts, marks = list(itertools.islice(itertools.cycle(requests), num_seqs)), Counter(), []
    with closing(llm.stream(prompts, params, lora_request=own)) as stream:
        for output in stream:
            counts[output.request_id] += 1
            if len(counts) == num_seqs and output.request_id == next(reversed(counts)):
                marks.append(time.perf_counter())
            if output.finished:
                raise SystemExit(f"the sequences did not all run at once: {output.outputs[0]}")
            if len(marks) > NUM_WARM_UP_STEPS + NUM_STEPS:
                break
    return (marks[-1] - marks[NUM_WARM_UP_STEPS]) / NUM_STEPS


def median(measure: Callable[[], float], num_runs: int) -> float:
    """After a run that compiles."""
    return statistics.median([measure() for _ in range(1 + num_runs)][1:])


def measure(llm: LLM, num_slots: int, options: argparse.Namespace) -> dict[str, float]:
    requests: list[Any] = [LoRARequest(f"adapter-{n}", 1 + n) for n in range(num_slots)] or [None]
    adapter = random_adapter(options.model, options.rank) if num_slots else None
    for request in filter(None, requests):
        llm.add_lora(request, weights=adapter)
    times = {
        f"step of {n} x {context}": median(
            partial(time_step, llm, requests, n, context), options.runs
        )
        for n, context in options.case
    }

    def answer(length: int) -> float:
        keywords = {"lora_request": requests[0], "use_tqdm": False}
        return seconds_of(llm.generate, prompts_of(1, length), ONE_TOKEN, **keywords)

    times[f"prompt of {options.prompt}"] = median(partial(answer, options.prompt), options.runs)
    if adapter:
        load = partial(seconds_of, llm.add_lora, requests[0], weights=adapter)
        times["add_lora"] = median(load, 9)
        times["replacement"] = median(lambda: load() + answer(1), 9) - median(lambda: answer(1), 9)
    return times


def main() -> None:
    def case(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split("x")))

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=str(MODEL))
    parser.add_argument("--max-loras", type=int, nargs="+", default=[0, 1, 8])
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--case", type=case, nargs="+", default=[(1, 128), (64, 1000)])
    parser.add_argument("--prompt", type=int, default=2048, help="tokens, computed in one step")
    parser.add_argument("--runs", type=int, default=3)
    options, plain = parser.parse_args(), dict[str, float]()
    longest = max(options.prompt, *(context for _, context in options.case))
    keywords = {
        "max_num_seqs": max(num_seqs for num_seqs, _ in options.case),
        "max_num_batched_tokens": options.prompt,
        "max_model_len": longest + SPARE_TOKENS,
        **{"load_format": "dummy", "skip_tokenizer_init": True, "use_tqdm_on_load": False},
    }
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, rank {options.rank}")
    for count in options.max_loras:
        slots = {"enable_lora": True, "max_loras": count, "max_lora_rank": options.rank}
        with LLM(
            options.model, enable_prefix_caching=False, **keywords | (slots if count else {})
        ) as llm:
            times = measure(llm, count, options)
        plain = plain if count else times
        for name, own in times.items():
            cost = f"{own / plain[name] - 1:+7.1%}" if count and name in plain else ""
            print(f"{count:3} adapters  {name:20} {own * 1e3:8.2f} ms {cost}", flush=True)


if __name__ == "__main__":
    main()
