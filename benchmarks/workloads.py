"""Workloads beyond `jaxllm bench`, each against its floor or reference, on one engine.

python benchmarks/workloads.py checkpoints/llama-3.1-8b-shape --rows sampling prefill burst
python benchmarks/workloads.py checkpoints/qwen3-8b-shape --rows throughput

Weights are random. The floors suit a dense, unquantized model on one device.
"""

import argparse
import statistics
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from timing import normal, seconds_of

from jaxllm import LLM, RequestOutput, SamplingParams
from jaxllm._base_llm import handle_of
from jaxllm.cli.bench import add_model, measure_copy_rate, open_dummy, step_bytes
from jaxllm.cli.flags import add_engine_flags, engine_keywords
from jaxllm.engine.handle import EngineHandle
from jaxllm.engine.scheduling.capacity import pick_bucket

ROWS = ("sampling", "prefill", "burst", "throughput")
SAMPLED = {"temperature": 0.7, "top_p": 0.9, "top_k": 50}
_SETTLING_STEPS, _TIMED_STEPS = 8, 64
_NUM_BURST_PROMPTS, _NUM_BURST_DECODES = 2, 32

Prompts = list[dict[str, list[int]]]


def params(max_tokens: int | None, **fields: Any) -> SamplingParams:
    return SamplingParams(**{"temperature": 0} | fields, max_tokens=max_tokens, ignore_eos=True)


def check(outputs: Iterable[RequestOutput]) -> None:
    for output in outputs:
        if output.outputs[0].finish_reason == "error":
            raise SystemExit(output.outputs[0].stop_reason)


def matmul_seconds(fields: dict[str, Any], num_tokens: int) -> float:
    """Every layer's four matmuls, back to back, with nothing between them."""
    hidden, width = fields["hidden_size"], fields["intermediate_size"]
    heads, kv_heads = fields["num_attention_heads"], fields["num_key_value_heads"]
    dim = fields.get("head_dim") or hidden // heads
    shapes = [((heads + 2 * kv_heads) * dim, hidden), (hidden, heads * dim)]
    shapes += [(2 * width, hidden), (hidden, width)]
    pairs = [(normal(num_tokens, size), normal(rows, size, scale=0.02)) for rows, size in shapes]
    options = {"xla_gpu_enable_triton_gemm": False}  # cuBLAS is faster
    layer = jax.jit(lambda pairs: [x @ weight.T for x, weight in pairs], compiler_options=options)

    def forward() -> None:
        for _ in range(fields["num_hidden_layers"]):
            results = layer(pairs)
        jax.block_until_ready(results)

    return statistics.median([seconds_of(forward) for _ in range(6)][1:])


class Workloads:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self._rng = arguments, np.random.default_rng(0)
        shape = open_dummy(arguments)
        self._model, device = shape.model, shape.device
        # Before the engine takes the memory.
        self._copy_rate = measure_copy_rate(2**31 if device.platform == "gpu" else 2**24)
        if {"prefill", "throughput"} & {*arguments.rows}:
            self._matmuls_s = matmul_seconds(dict(shape.config.fields), arguments.prefill_tokens)
        print(f"{arguments.model}, {device.device_kind}, JAX {jax.__version__}, ", end="")
        print(f"copy rate {self._copy_rate / 1e9:,.0f} GB/s")

    @cached_property
    def llm(self) -> LLM:
        keywords = {"load_format": "dummy", "max_num_seqs": self._arguments.sequences}
        keywords |= {"skip_tokenizer_init": True, "use_tqdm_on_load": False}
        return LLM(self._arguments.model, **keywords | engine_keywords(self._arguments))

    def sampling(self) -> None:
        """After one prefill, the prefix cache lets every run start with all sequences decoding."""
        count, context = self._arguments.sequences, self._arguments.context
        page_size = self._engine.info.capacity.page_size
        length = max(1, (context - _TIMED_STEPS // 2) // page_size) * page_size + 1
        prompts = self._prompts(count, length)
        full = self._engine.info.capacity.max_num_batched_tokens
        self._compile(mixed=[full, count * length % full or full], decode=[count])
        self._generate(prompts, 1)
        runs = [
            [self._step_seconds(prompts, fields) for fields in ({}, SAMPLED)]
            for _ in range(self._arguments.runs)
        ]
        greedy, sampled = map(statistics.median, zip(*runs, strict=True))
        context = length + _SETTLING_STEPS + _TIMED_STEPS // 2
        floor = self._floor_seconds(count, context)
        print(
            f"decode, {count} x {context}: greedy {greedy * 1e3:.2f} ms, {floor / greedy:.1%} of "
            f"floor speed; with {SAMPLED} {sampled * 1e3:.2f} ms, {sampled / greedy - 1:+.1%}"
        )

    def prefill(self) -> None:
        length = self._arguments.prefill_tokens
        seconds = self._first_token_seconds(length)
        print(
            f"first token of {length:,}: {seconds * 1e3:.1f} ms, {seconds / self._matmuls_s:.2f} x "
            f"its matmuls alone ({self._matmuls_s * 1e3:.1f} ms)"
        )

    def burst(self) -> None:
        """The reference is a prompt that fills one step: the cheapest of full chunks."""
        full, length = (
            self._engine.info.capacity.max_num_batched_tokens,
            self._arguments.burst_tokens,
        )
        count = min(_NUM_BURST_DECODES, self._arguments.sequences // 2)
        self._compile(mixed=[full, full * 3 // 4, full // 2], decode=[count])
        chunk_s = self._first_token_seconds(full)
        self._gaps_in_burst(count, length)  # compiles what is left
        gaps = self._gaps_in_burst(count, length)
        print(
            f"{_NUM_BURST_PROMPTS} prompts of {length:,} beside {count} decodes, in "
            f"{sum(gaps):.2f} s: the longest gap is {max(gaps) * 1e3:.0f} ms, "
            f"{max(gaps) / chunk_s:.2f} x a chunk of {full:,} ({chunk_s * 1e3:.0f} ms)"
        )
        print("  every gap, in ms:", *(round(gap * 1e3) for gap in gaps))

    def throughput(self) -> None:
        count, length = self._arguments.sequences, self._arguments.request_tokens
        capacity = self._engine.info.capacity
        full = capacity.max_num_batched_tokens
        # Sequences end as they began, a few in each step, so the batch shrinks through all sizes.
        self._compile([full], [x for x in capacity.sequence_buckets if x >= full // length // 2])
        # It goes through the same buckets, once the first sequence outlasts the last one's prefill.
        self._generate(self._prompts(count, length), min(length, 2 * count * length // full + 2))
        prompts, before = (
            self._prompts(count, length),
            self._engine.snapshot().stats.num_preemptions,
        )
        seconds = seconds_of(self._generate, prompts, length)
        prefill_s = self._matmuls_s * count * length / self._arguments.prefill_tokens
        floor = prefill_s + length * self._floor_seconds(count, 1.5 * length)
        print(
            f"{count} requests of {length:,} in and {length:,} out: {seconds:.2f} s, "
            f"{count * length / seconds:,.0f} output tokens/s, {floor / seconds:.1%} of the speed "
            f"of the prompts' matmuls plus the decode floor; "
            f"{self._engine.snapshot().stats.num_preemptions - before} preemptions"
        )

    @property
    def _engine(self) -> EngineHandle:
        return handle_of(self.llm)

    def _compile(self, mixed: list[int], decode: list[int]) -> None:
        """Side by side. They would compile one by one, and `warm_up` would compile far more."""
        capacity = self._engine.info.capacity
        keys = {("mixed", pick_bucket(capacity.token_buckets, size)) for size in mixed}
        keys |= {("decode", pick_bucket(capacity.sequence_buckets, size)) for size in decode}
        self._engine.warm_up(keys)

    def _prompts(self, count: int, length: int) -> Prompts:
        rows = self._rng.integers(self._model.vocab_size, size=(count, length)).tolist()
        return [{"prompt_token_ids": row} for row in rows]

    def _generate(self, prompts: Prompts, max_tokens: int) -> None:
        check(self.llm.generate(prompts, params(max_tokens), use_tqdm=False))

    def _floor_seconds(self, num_seqs: int, context: float) -> float:
        page_dtype = self._engine.info.capacity.page_dtype
        return step_bytes(self._model, num_seqs, context, page_dtype=page_dtype) / self._copy_rate

    def _first_token_seconds(self, length: int) -> float:
        runs = range(1 + self._arguments.runs)
        times = [seconds_of(self._generate, self._prompts(1, length), 1) for _ in runs]
        return statistics.median(times[1:])

    def _step_seconds(self, prompts: Prompts, fields: dict[str, Any]) -> float:
        marks, started = [], set()
        settings = params(_SETTLING_STEPS + _TIMED_STEPS + 1, **fields)
        for index, output in enumerate(self.llm.stream(prompts, settings), start=1):
            check([output])
            started.add(output.request_id)
            if index % len(prompts) == 0:
                marks.append(time.perf_counter())
            if index == len(prompts) and len(started) < len(prompts):
                raise SystemExit("the sequences did not start together; the cache is too small")
        return (marks[-1] - marks[_SETTLING_STEPS]) / _TIMED_STEPS

    def _gaps_in_burst(self, num_decodes: int, length: int) -> list[float]:
        """Between the tokens of one stream. All get theirs from the same steps."""
        short = self._engine.info.capacity.max_num_batched_tokens // 2 // num_decodes
        long_prompts, marks, burst = self._prompts(_NUM_BURST_PROMPTS, length), [], None
        stream = self.llm.stream(self._prompts(num_decodes, short), params(None))
        with closing(stream), ThreadPoolExecutor(1) as thread:
            watched = next(stream).request_id
            for output in stream:
                if output.finished:
                    raise SystemExit(f"a decode ended before the burst did: {output.outputs[0]}")
                if output.request_id != watched:
                    continue
                marks.append(time.perf_counter())
                if len(marks) == _SETTLING_STEPS:
                    burst = thread.submit(self._generate, long_prompts, 1)
                elif burst and burst.done():
                    burst.result()
                    break
        return [after - before for before, after in pairwise(marks[_SETTLING_STEPS - 1 :])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_model(parser)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS[:3])
    sizes = {"sequences": 256, "context": 1000, "prefill-tokens": 4096, "burst-tokens": 32_000}
    for name, default in (sizes | {"request-tokens": 1024, "runs": 3}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    add_engine_flags(parser)
    arguments = parser.parse_args()
    workloads = Workloads(arguments)
    with workloads.llm:
        for row in arguments.rows:
            seconds = seconds_of(getattr(workloads, row))
            print(f"  ({seconds:.0f} s with compiling)", flush=True)


if __name__ == "__main__":
    main()
