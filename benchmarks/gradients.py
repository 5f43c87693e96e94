"""Time and peak memory of a gradient of `load_model`'s module, and of transformers' on that card.

python benchmarks/gradients.py                     # every row, each in a process of its own
python benchmarks/gradients.py 8b transformers     # some of them

Weights are random, and bfloat16. The loss is the mean log-probability of one row of tokens.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_SHAPES = Path(__file__).parents[1] / "checkpoints"
_RUNS, _RANK = 3, 16


class Row(NamedTuple):
    shape: str
    num_tokens: int
    num_segments: int = 0  # of random lengths
    has_lora: bool = False  # on the projections of attention, DeltaNet and dense MLPs
    attention: str = "auto"
    batch_invariant: bool = False


ROWS = {
    "8b": Row("qwen3-8b", 8192),
    "transformers": Row("qwen3-8b", 8192),
    "8b-long": Row("qwen3-8b", 32_768),
    "27b-lora": Row("qwen3.6-27b", 8192, has_lora=True),
    "30b-a3b-lora": Row("qwen3-30b-a3b", 8192, has_lora=True),
    "8b-packed": Row("qwen3-8b", 8192, num_segments=8),
    "8b-blockwise": Row("qwen3-8b", 8192, attention="blockwise"),
    "8b-invariant": Row("qwen3-8b", 8192, batch_invariant=True),
}


def describe(step: Callable[[], float], num_tokens: int, peak_bytes: Callable[[], int]) -> str:
    """`step` waits for the gradients, drops them, and returns the loss."""
    times = []
    for _ in range(1 + _RUNS):
        start, loss = time.perf_counter(), step()
        times.append(time.perf_counter() - start)
    seconds = statistics.median(times[1:])
    return (
        f"{seconds:.3f} s, {num_tokens / seconds:,.0f} tokens/s, peak {peak_bytes() / 2**30:.1f} "
        f"GiB, loss {loss:.2f}, first call {times[0]:.0f} s"
    )


def run_jaxllm(row: Row, folder: Path) -> str:
    import jax
    from flax import nnx

    import jaxllm

    options: dict[str, Any] = {"dtype": "bfloat16", "use_tqdm_on_load": False}
    options |= {"attention": row.attention, "batch_invariant": row.batch_invariant}
    model = jaxllm.load_model(folder, load_format="dummy", **options)
    rng, rngs, segment_ids = np.random.default_rng(0), nnx.Rngs(0), None
    for _, layer in list(nnx.iter_modules(model)) if row.has_lora else ():
        for name, base in list(vars(layer).items()):
            if "_proj" in name and isinstance(base, nnx.Module):
                sizes = base.in_size, _RANK, base.out_size
                setattr(
                    layer, name, nnx.LoRA(*sizes, base_module=base, dtype=model.dtype, rngs=rngs)
                )
    tokens = rng.integers(model.vocab_size, size=(1, row.num_tokens))
    if row.num_segments:
        starts = rng.choice(row.num_tokens, row.num_segments - 1, replace=False)
        segment_ids = 1 + np.searchsorted(np.sort(starts), np.arange(row.num_tokens))[None]
    graph, trained, frozen = nnx.split(model, nnx.LoRAParam if row.has_lora else nnx.Param, ...)

    @jax.jit
    @jax.value_and_grad
    def gradient(trained: Any, frozen: Any, tokens: Any, segment_ids: Any) -> jax.Array:
        model = nnx.merge(graph, trained, frozen)
        return -model.token_logprobs(tokens, segment_ids=segment_ids).mean()

    def step() -> float:
        return float(jax.block_until_ready(gradient(trained, frozen, tokens, segment_ids))[0])

    device = jax.local_devices()[0]
    result = describe(
        step, tokens.size, lambda: (device.memory_stats() or {}).get("peak_bytes_in_use", 0)
    )
    return f"{result} ({device.device_kind}, JAX {jax.__version__})"


def run_transformers(row: Row, folder: Path) -> str:
    import torch
    import transformers
    from transformers_peer import random_model

    model, has_gpu = random_model(str(folder)).train(), torch.cuda.is_available()
    model.gradient_checkpointing_enable()
    tokens = torch.randint(model.config.vocab_size, (1, row.num_tokens), device=model.device)

    def step() -> float:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        model.zero_grad()
        return loss.item()  # the copy is queued behind the backward pass

    result = describe(step, row.num_tokens, torch.cuda.max_memory_allocated if has_gpu else int)
    return (
        f"{result} (transformers {transformers.__version__}, {model.config._attn_implementation})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--model", type=Path, help="a folder with a config.json, for every row")
    parser.add_argument("--tokens", type=int, help="for every row")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - ROWS.keys():
        parser.error(f"unknown rows: {', '.join(unknown)}")
    if len(arguments.rows) != 1:
        options = [
            f"--{x}={value}" for x in ("model", "tokens") if (value := getattr(arguments, x))
        ]
        runs = [
            subprocess.run([sys.executable, __file__, x, *options]) for x in arguments.rows or ROWS
        ]
        sys.exit(any(run.returncode for run in runs))
    [name] = arguments.rows
    row = ROWS[name]._replace(num_tokens=arguments.tokens or ROWS[name].num_tokens)
    print(f"{name}, {row.num_tokens:,} tokens: ", end="", flush=True)
    run = run_transformers if name == "transformers" else run_jaxllm
    print(run(row, arguments.model or _SHAPES / f"{row.shape}-shape"))


if __name__ == "__main__":
    main()
