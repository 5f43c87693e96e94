"""A layer that no kernel takes runs on its twin, in the kernels' layout, and the engine says so.

A CPU cannot run a kernel, so wherever `HOPPER` gives values without the interpreter, a twin did.
"""

import json
import logging

import jax
import numpy as np
import pytest

from jaxllm import LLM, SamplingParams
from jaxllm.cli import main
from jaxllm.engine import build
from jaxllm.engine.planning.cache import StateCosts, abstract_state
from jaxllm.engine.planning.costs import activation_bytes
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.step.compiler import gpu_options
from jaxllm.layers.batch import Batch, PageTable
from jaxllm.models.inspect import describe_fallbacks, kernel_obstacles
from jaxllm.weights.layout import WeightLayout
from pallas_kernels.window import NO_WINDOW
from tests.kernels import attention_cases, conv_cases, grouped_cases, packed_cases, recurrence_cases
from tests.kernels.common import (
    HOPPER,
    TWIN,
    abstract_model,
    assert_rows_close,
    needs_mosaic,
    normal,
)
from tests.support.exhaustive import in_ci
from tests.support.real_widths import cut_down_config, full_config

DECODE, MIXED = ((1, 1), (1, 130)), ((1, 70), (9, 9), (40, 150))
# No kernel takes any of its layers.
ODD_SIZES = {
    "hybrid_override_pattern": "ME*M",
    "hidden_size": 40,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 520,
    "mamba_num_heads": 4,
    "mamba_head_dim": 8,
    "n_groups": 2,
    "ssm_state_size": 12,
    "n_routed_experts": 8,
    "moe_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 24,
    "vocab_size": 100,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lengths", "fp8"), in_ci([(DECODE, False), (MIXED, True)], [(DECODE, True), (MIXED, False)])
)
def test_twin_reads_wide_heads_from_the_kernels_pages(lengths, fp8):
    problem = attention_cases.Problem(attention_cases.Case(lengths, dim=520, fp8=fp8), HOPPER)
    assert problem.pages.shape[3:] == (64, 520)
    assert_rows_close(problem.run(), problem.expected(), "bfloat16")


@pytest.mark.parametrize("lengths", [DECODE, MIXED], ids=["decode", "mixed"])
def test_twins_take_odd_recurrent_sizes(lengths):
    conv_cases.Problem(lengths, 100).check(HOPPER)
    problem = recurrence_cases.Problem(lengths, (1, 2, 256, 64, True))
    problem.assert_close(problem.run(HOPPER), problem.expected())


@pytest.mark.parametrize("num_tokens", [1, 20])
def test_twin_takes_odd_experts_in_the_kernels_tiles(num_tokens, routing_twins):
    plain = grouped_cases.Problem(num_tokens, (2, 96, 64, True))
    assert_rows_close(plain.run(HOPPER), plain.expected(), "bfloat16")
    packed = packed_cases.Grouped("mxfp4", num_tokens, 64, 96, 2)
    assert_rows_close(packed.run(HOPPER), packed.expected, "bfloat16")


@pytest.mark.slow
def test_an_engine_names_its_twins_once_and_gives_their_values(
    tmp_path, monkeypatch, caplog, routing_twins
):
    (tmp_path / "config.json").write_text(json.dumps(cut_down_config("nemotron_h") | ODD_SIZES))
    sizes = {"max_model_len": 128, "max_num_seqs": 1, "max_num_batched_tokens": 16}

    def run():
        caplog.clear()
        with LLM(
            tmp_path, load_format="dummy", dtype="float32", skip_tokenizer_init=True, **sizes
        ) as llm:
            params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
            [output] = llm.generate({"prompt_token_ids": list(range(60))}, params)[0].outputs
        warnings = [x.message for x in caplog.records if x.levelno >= logging.WARNING]
        return output.token_ids, output.cumulative_logprob, warnings

    token_ids, logprob, warnings = run()
    assert not warnings
    monkeypatch.setattr(build, "choose_backend", lambda *_: HOPPER)
    assert run() == (
        token_ids,
        pytest.approx(logprob, abs=1e-4),
        [
            "slower plain JAX runs in place of the kernels for "
            "model.layers.{0,3}.mixer.conv1d (no kernel takes a convolution of 4 taps over 80 "
            "channels); model.layers.{0,3}.mixer (no kernel takes a recurrent state of 8 x 12); "
            "model.layers.1.mixer.experts (no kernel takes experts of 24 x 40); "
            "model.layers.2.mixer (no kernel takes heads wider than 512)"
        ],
    )


def run_step(model, backend, tokens_per_sequence, num_tokens):
    """The last layer's output for one new sequence, with random weights, and the step's jaxpr."""
    layout, rng = WeightLayout(model, backend), np.random.default_rng(0)
    weights = [normal(rng, x.dtype, *x.shape, scale=0.3) for x in layout.shapes]
    capacity = Capacity(64, 1, 16, backend.page_size, {NO_WINDOW: 1})
    shapes = abstract_state(model.state_specs(), capacity, backend)
    state = jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), shapes)
    token, ones = np.arange(num_tokens, dtype=np.int32), np.ones(num_tokens, np.int32)
    batch = Batch(
        token_ids=token,
        positions=token,
        rope_positions=token,
        token_slots=ones,
        query_starts=np.int32([0, num_tokens]),
        kv_lens=np.int32([num_tokens]),
        slots=ones[:1],
        page_tables={NO_WINDOW: PageTable(ones[None, :1], ones)},
        tokens_per_sequence=tokens_per_sequence,
        backend=backend,
    )

    def step(weights, state, batch):
        decoder = layout.bind(weights).model
        return decoder.run_layers(decoder.embed(batch.token_ids), state, batch)[0]

    traced = jax.jit(step).trace(weights, state, batch)
    options = gpu_options(("mixed", num_tokens)) if jax.default_backend() == "gpu" else None
    return traced.lower().compile(options)(weights, state, batch), str(traced.jaxpr)


def check_kernels_beside_twins(tokens_per_sequence, num_tokens, tmp_path):
    sizes = ODD_SIZES | {"head_dim": 64, "mamba_head_dim": 20}
    model = abstract_model(cut_down_config("nemotron_h") | sizes, tmp_path, "float16")
    assert set(kernel_obstacles(model)) == {
        f"model.layers.{name}" for name in ("0.mixer", "1.mixer.experts", "3.mixer")
    }
    actual, jaxpr = run_step(model, HOPPER, tokens_per_sequence, num_tokens)
    assert "paged_attention" in jaxpr
    assert "causal_conv" in jaxpr
    expected, _ = run_step(model, TWIN, tokens_per_sequence, num_tokens)
    assert_rows_close(actual, expected, "float16", rounds=len(model.model.layers))


both_steps = pytest.mark.parametrize("step", [(1, 1), (None, 9)], ids=["decode", "mixed"])


@needs_mosaic
@both_steps
def test_interpreted_kernels_work_beside_layers_that_have_none(step, tmp_path, interpreter):
    check_kernels_beside_twins(*step, tmp_path)


@pytest.mark.gpu
@both_steps
def test_kernels_work_beside_layers_that_have_none(step, tmp_path):
    check_kernels_beside_twins(*step, tmp_path)


def test_runs_of_layers_are_named_by_their_ends(tmp_path):
    config = full_config("qwen3.6-27b") | {"num_hidden_layers": 13, "linear_key_head_dim": 256}
    assert describe_fallbacks(abstract_model(config, tmp_path)) == (
        "model.layers.{0-2,4-6,8-10,12}.linear_attn "
        "(no kernel takes a recurrent state of 128 x 256)"
    )


def test_the_plan_has_the_kernels_pages_and_room_for_the_twins_copy_of_an_expert(tmp_path):
    def model(**changes):
        return abstract_model(cut_down_config("nemotron_h") | changes, tmp_path)

    [page_bytes] = StateCosts(model(head_dim=520), HOPPER).page_bytes.values()
    assert page_bytes == 2 * 2 * 64 * 520 * 2  # KV heads, keys and values, tokens, channels, bytes
    kernel, twin = (
        activation_bytes(model(moe_intermediate_size=width), 1, 1, HOPPER) for width in (1856, 1855)
    )
    assert twin - kernel >= 2 * 1855 * 2688 * 2


def test_the_doctor_names_the_layers_only_where_others_have_kernels(tmp_path, capsys):
    def report(head_dim, *flags):
        config = cut_down_config("gemma4") | {"global_head_dim": head_dim}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert main(["doctor", str(tmp_path), "--gpu-memory-gib", "80", *flags]) == 0
        return capsys.readouterr().out

    line = "Plain JAX for  model.layers.1.self_attn (no kernel takes heads wider than 512)"
    assert line in report(576).splitlines()
    assert "Plain JAX" not in report(512) + report(576, "--dtype", "float32")
