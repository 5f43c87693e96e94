"""Measure decode speed against the memory-bandwidth floor, and what sleep gives back."""

import argparse
import re
import statistics
import time
from collections import Counter
from contextlib import closing
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm import LLM, EngineError, SamplingParams
from jaxllm import _checks as check
from jaxllm._reporting import format_bytes
from jaxllm.cli.flags import add_engine_flags, add_flag, engine_keywords
from jaxllm.layers.state import PageSpec
from jaxllm.models.decoder import CausalLM
from jaxllm.sleep.device_memory import GpuMemory
from jaxllm.weights.checkpoint import Checkpoint
from jaxllm.weights.layout import named_shapes, total_bytes

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SETTLING_STEPS = 4
_MIN_PREFILL_TOKENS = 16  # in a step


class _Case(NamedTuple):
    num_seqs: int
    context: int


def _parse_case(text: str) -> _Case:
    if not (match := re.fullmatch(r"([1-9]\d{0,4})x([1-9]\d{0,7})", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not SEQUENCESxCONTEXT, such as 64x1000")
    return _Case(int(match[1]), int(match[2]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", default=_DEFAULT_MODEL, help="a hub id or folder (default: %(default)s)"
    )
    text = "SEQUENCESxCONTEXT; repeatable (default: 1x128, and on a GPU also 64x1000)"
    add_flag(parser, "case", _parse_case, text, action="append")
    add_flag(parser, "steps", int, "decode steps to time in a run (default: 128)", default=128)
    add_flag(parser, "runs", int, "runs after the one that compiles (default: 3)", default=3)
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    num_steps = check.integer("--steps", arguments.steps, 1)
    num_runs = check.integer("--runs", arguments.runs, 1)
    checkpoint = Checkpoint(
        arguments.model,
        dtype=arguments.dtype or "auto",
        revision=arguments.revision,
        hf_overrides=arguments.hf_overrides,
        load_format="dummy",
    )
    model, device = checkpoint.model, checkpoint.device
    gpu = GpuMemory(device) if device.platform == "gpu" else None
    cases = arguments.case or [_Case(1, 128), *([_Case(64, 1000)] if gpu else [])]
    copy_rate = _measure_copy_rate(2**31 if gpu else 2**28)
    has_tokenizer = arguments.tokenizer or (checkpoint.folder.path / "tokenizer.json").exists()
    rng = np.random.default_rng(0)

    with LLM(
        arguments.model, skip_tokenizer_init=not has_tokenizer, **engine_keywords(arguments)
    ) as llm:
        print(f"{arguments.model}, {checkpoint.dtype}, {device.device_kind}, JAX {jax.__version__}")
        print(f"device copy rate: {copy_rate / 1e9:,.1f} GB/s, read plus written")
        print("sequences  context  step ms  (min to max)  floor ms  of floor speed  tokens/s")
        for case in cases:
            runs = [_time_decode(llm, case, num_steps, model, rng) for _ in range(1 + num_runs)][1:]
            times, context = [seconds for seconds, _ in runs], runs[0][1]
            step = statistics.median(times)
            floor = step_bytes(model, case.num_seqs, context) / copy_rate
            spread = f"({min(times) * 1e3:.2f} to {max(times) * 1e3:.2f})"
            print(
                f"{case.num_seqs:9} {context:8.0f} {step * 1e3:8.2f} {spread:>16} "
                f"{floor * 1e3:7.2f} {floor / step:15.1%} {case.num_seqs / step:9,.0f}",
                flush=True,
            )
        if gpu:
            _report_sleep(llm, gpu)


def step_bytes(model: CausalLM, num_seqs: int, context: float) -> float:
    """What a decode step must read: the weights, less the embeddings it skips, and the state."""
    shapes = named_shapes(model)
    if not model.tied_weights():
        del shapes["model.embed_tokens.weight"]
    per_sequence = 0.0
    for spec in jax.tree.leaves(model.state_specs()):
        if isinstance(spec, PageSpec):
            token_bytes = 2 * spec.num_kv_heads * spec.head_dim * jnp.dtype(spec.dtype).itemsize
            per_sequence += token_bytes * min(context, spec.window or context)
        else:
            per_sequence += total_bytes(spec.array(1))
    return total_bytes(shapes) + num_seqs * per_sequence


def _measure_copy_rate(num_bytes: int, num_copies: int = 20) -> float:
    """The best of five, as bytes read plus bytes written per second."""
    copy = jax.jit(lambda source, target: jnp.copy(source), donate_argnums=1, keep_unused=True)
    source, target = (jnp.arange(num_bytes // 4, dtype=jnp.uint32) for _ in range(2))
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(num_copies):
            target = copy(source, target)
        target.block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * num_bytes * num_copies / min(times)


def _time_decode(
    llm: LLM, case: _Case, num_steps: int, model: CausalLM, rng: np.random.Generator
) -> tuple[float, float]:
    """Seconds a step and the mean context, as a client sees them while every sequence decodes."""
    prompt_len = max(1, case.context - num_steps // 2 - _SETTLING_STEPS)
    prompts = rng.integers(model.vocab_size, size=(case.num_seqs, prompt_len))
    # The first sequences decode while the last still prefill.
    max_tokens = num_steps + 2 * _SETTLING_STEPS + prompts.size // _MIN_PREFILL_TOKENS
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    counts: Counter[str] = Counter()
    marks = []  # the time and the tokens so far, at each token of the last sequence to start
    with closing(llm.stream([{"prompt_token_ids": ids} for ids in prompts], params)) as stream:
        for output in stream:
            counts[output.request_id] += 1
            if len(counts) == case.num_seqs and output.request_id == next(reversed(counts)):
                marks.append((time.perf_counter(), counts.total()))
            if output.finished or len(marks) > _SETTLING_STEPS + num_steps:
                break
    timed = marks[_SETTLING_STEPS:]
    if output.outputs[0].finish_reason == "error":
        raise EngineError(output.outputs[0].stop_reason)
    if len(timed) <= num_steps or timed[-1][1] - timed[0][1] != num_steps * case.num_seqs:
        raise EngineError(
            f"{case.num_seqs} sequences of {case.context} tokens did not all run at once; "
            "raise --max-num-seqs, --max-model-len or the size of the cache"
        )
    (start, tokens_before), (end, tokens_after) = timed[0], timed[-1]
    context = prompt_len + (tokens_before + tokens_after) / 2 / case.num_seqs
    return (end - start) / num_steps, context


def _report_sleep(llm: LLM, gpu: GpuMemory) -> None:
    def held() -> str:
        free, total = gpu.free_and_total_bytes()
        return format_bytes(total - free)

    print(f"GPU memory in use, by the driver's count: {held()} awake")
    for level in (1, 2):
        llm.sleep(level)
        asleep, start = held(), time.perf_counter()
        llm.wake_up()
        llm.generate(
            {"prompt_token_ids": [0]}, SamplingParams(max_tokens=1, temperature=0), use_tqdm=False
        )
        seconds = time.perf_counter() - start
        print(
            f"level {level}: {asleep} asleep; {seconds:.2f} s from wake_up() to a token", flush=True
        )
