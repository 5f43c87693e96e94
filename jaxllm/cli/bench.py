"""Measure decode speed against the memory-bandwidth floor."""

import argparse
import statistics
import time
from collections import Counter
from contextlib import closing
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxllm._checks as check
from jaxllm._base_llm import handle_of
from jaxllm.cli import bench_drafts
from jaxllm.cli.bench_cases import Case, format_spread, num_spare_steps
from jaxllm.cli.flags import add_engine_flags, add_flag, engine_keywords
from jaxllm.engine.speculative_config import read_speculative_config
from jaxllm.errors import EngineError, InvalidArgumentError
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.layers.embedding import Embedding
from jaxllm.layers.experts import EXPERTS_TAP, Experts
from jaxllm.layers.state import PageSpec
from jaxllm.llm import LLM
from jaxllm.models.decoder import CausalLM
from jaxllm.models.inspect import expert_layers
from jaxllm.models.splitting import split_model
from jaxllm.runtime.devices import total_bytes
from jaxllm.runtime.topology import start_jax
from jaxllm.sampling_params import SamplingParams

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WARM_UP_STEPS = 4
_NUM_COPIES = 20  # in each timing of the copy rate


class _Run(NamedTuple):
    seconds_per_step: float
    context: float
    experts_read: float  # by one step in one layer, on average


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", default=_DEFAULT_MODEL, help="a hub id or folder (default: %(default)s)"
    )


def open_dummy(arguments: argparse.Namespace) -> Checkpoint:
    """The model, with dummy weights."""
    if (arguments.nnodes or 1) > 1:
        check.refuse("--nnodes", "1 in a benchmark", arguments.nnodes)
    if (arguments.data_parallel_size or 1) > 1 or arguments.distributed_executor_backend == "ray":
        raise InvalidArgumentError("a benchmark times one engine, so it takes no -dp and no Ray")
    start_jax()
    return Checkpoint(
        arguments.model,
        dtype=arguments.dtype or "auto",
        revision=arguments.revision,
        hf_overrides=arguments.hf_overrides,
        load_format="dummy",
        quantization=arguments.quantization,
    )


def start_engine(arguments: argparse.Namespace, dummy: Checkpoint, **keywords: Any) -> LLM:
    has_tokenizer = arguments.tokenizer or dummy.folder.vocabulary_file()
    keywords |= engine_keywords(arguments)
    llm = LLM(arguments.model, skip_tokenizer_init=not has_tokenizer, **keywords)
    devices = handle_of(llm).info.devices
    print(f"{arguments.model}, {dummy.dtype}, {devices}, JAX {jax.__version__}")
    return llm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    text = "SEQUENCESxCONTEXT; repeatable (default: 1x128, and on a GPU also 64x1000)"
    add_flag(parser, "case", Case.parse, text, action="append")
    text = "decode steps to time in a run, or with drafts tokens of a sequence (default: 128)"
    add_flag(parser, "steps", int, text, default=128)
    add_flag(parser, "runs", int, "runs after the one that compiles (default: 3)", default=3)
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    num_steps = check.integer("--steps", arguments.steps, 1)
    num_runs = check.integer("--runs", arguments.runs, 1)
    dummy = open_dummy(arguments)
    # Devices work side by side, so the floor is that of one, with its part.
    model = split_model(dummy.model, max(1, arguments.tensor_parallel_size or 1)).model
    is_gpu = dummy.device.platform == "gpu"
    cases = arguments.case or [Case(1, 128), *([Case(64, 1000)] if is_gpu else [])]
    if (given := arguments.speculative_config) is not None:
        is_synthetic = read_speculative_config(given).synthetic is not None
        with start_engine(arguments, dummy) as llm:
            bench_drafts.print_table(llm, cases, num_steps, num_runs, is_synthetic)
        return
    copy_rate = measure_copy_rate(2**31 if is_gpu else 2**28)
    rng = np.random.default_rng(0)

    with start_engine(arguments, dummy, _taps=(EXPERTS_TAP,)) as llm:
        print(f"device copy rate: {copy_rate / 1e9:,.1f} GB/s, read plus written")
        print("sequences  context  step ms  (min to max)  floor ms  of floor speed  tokens/s")
        page_dtype = handle_of(llm).info.capacity.page_dtype
        for case in cases:
            runs = [_time_decode(llm, case, num_steps, model, rng) for _ in range(1 + num_runs)][1:]
            times, context = [run.seconds_per_step for run in runs], runs[0].context
            step, experts = statistics.median(times), statistics.mean(r.experts_read for r in runs)
            floor = step_bytes(model, case.num_seqs, context, experts, page_dtype) / copy_rate
            print(
                f"{case.num_seqs:9} {context:8.0f} {step * 1e3:8.2f} {format_spread(times):>16} "
                f"{floor * 1e3:7.2f} {floor / step:15.1%} {case.num_seqs / step:9,.0f}",
                flush=True,
            )
            _report_experts(model, case.num_seqs, experts)


def step_bytes(
    model: CausalLM,
    num_seqs: int,
    context: float,
    experts_read: float = 0,
    page_dtype: str | None = None,
) -> float:
    """What a decode step must read: the state, and the weights that its tokens use."""
    weights: float = total_bytes(nnx.state(model))
    head = model.model.embedding if model.tied_weights() else None
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, Embedding) and layer is not head:
            weights -= total_bytes(nnx.state(layer))
        elif isinstance(layer, Experts):
            weights -= total_bytes(nnx.state(layer)) * (1 - experts_read / layer.whole.num_experts)
    per_sequence = 0.0
    for spec in jax.tree.leaves(model.state_specs()):
        if isinstance(spec, PageSpec):
            itemsize = jnp.dtype(page_dtype or spec.dtype).itemsize
            token_bytes = 2 * spec.num_kv_heads * spec.head_dim * itemsize
            per_sequence += token_bytes * (context - spec.window.first_visible(context - 1))
        else:
            per_sequence += total_bytes(spec.array(1))
    return weights + num_seqs * per_sequence


def measure_copy_rate(num_bytes: int) -> float:
    """The best of five, as bytes read plus bytes written per second."""
    copy = jax.jit(lambda source, target: jnp.copy(source), donate_argnums=1, keep_unused=True)
    source, target = (jnp.arange(num_bytes // 4, dtype=jnp.uint32) for _ in range(2))
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(_NUM_COPIES):
            target = copy(source, target)
        target.block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * num_bytes * _NUM_COPIES / min(times)


def _time_decode(
    llm: LLM, case: Case, num_steps: int, model: CausalLM, rng: np.random.Generator
) -> _Run:
    """Times a step as a client sees it while every sequence decodes."""
    prompt_len = max(1, case.context - num_steps // 2 - _WARM_UP_STEPS)
    prompts = rng.integers(model.vocab_size, size=(case.num_seqs, prompt_len))
    max_tokens = num_steps + num_spare_steps(prompts.size)
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    counts: Counter[str] = Counter()
    marks = []  # the time and the tokens so far, at each token of the last sequence to start
    with closing(llm.stream([{"prompt_token_ids": ids} for ids in prompts], params)) as stream:
        for output in stream:
            counts[output.request_id] += 1
            if len(counts) == case.num_seqs and output.request_id == next(reversed(counts)):
                marks.append((time.perf_counter(), counts.total()))
            if output.finished or len(marks) > _WARM_UP_STEPS + num_steps:
                break
        routes = handle_of(llm).read_taps().result().get(EXPERTS_TAP)
    timed = marks[_WARM_UP_STEPS:]
    if output.outputs[0].finish_reason == "error":
        raise EngineError(output.outputs[0].stop_reason)
    if len(timed) <= num_steps or timed[-1][1] - timed[0][1] != num_steps * case.num_seqs:
        raise case.too_large_error()
    (start, tokens_before), (end, tokens_after) = timed[0], timed[-1]
    context = prompt_len + (tokens_before + tokens_after) / 2 / case.num_seqs
    counts_read = [0] if routes is None else [np.unique(x[: case.num_seqs]).size for x in routes]
    return _Run((end - start) / num_steps, context, statistics.mean(counts_read))


def _report_experts(model: CausalLM, num_seqs: int, experts_read: float) -> None:
    if layer := next(iter(expert_layers(model).values()), None):
        total, chosen = layer.whole.num_experts, layer.whole.num_choices
        uniform = total * (1 - (1 - chosen / total) ** num_seqs)
        print(
            f"{'':9} a step read {experts_read:.1f} of {total} experts a layer; "
            f"uniform routing would read {uniform:.1f}"
        )
