"""Quantized models on the GPU at real widths: the kernels against the twins, and sleep."""

import json
from functools import partial

import jax
import numpy as np
import pytest

from jaxllm import load_model
from tests.support.engine import backend_of, handle_of, held_bytes, held_tensors, interrupted
from tests.support.families import make_reference
from tests.support.formats import ROUNDED, save_in_format, wide_reference
from tests.support.fp8_oracle import prompt_logprobs, save_fp8
from tests.support.helpers import generate, greedy, random_prompts, small_engine
from tests.support.real_widths import QUANTIZED, cut_down_config

pytestmark = pytest.mark.gpu

PROMPT, PARAMS = random_prompts(100), greedy(60, logprobs=20, prompt_logprobs=20)
ONE_SEQUENCE = {"dtype": "auto", "max_num_seqs": 1, "max_num_batched_tokens": 128}


def run_through_sleep(llm, saved):
    assert backend_of(llm).mosaic
    before, [output] = held_bytes(llm), generate(llm, PROMPT, PARAMS)
    with interrupted(llm, PROMPT, PARAMS, 20, partial(handle_of(llm).sleep, 1, "keep")) as (
        kept,
        _,
    ):
        llm.wake_up()
        assert kept.result()[0].outputs[0].logprobs == output.outputs[0].logprobs
    assert held_bytes(llm) == before
    llm.save_checkpoint(saved)
    llm.sleep(2)
    llm.update_weights(saved)
    llm.wake_up()
    assert held_bytes(llm) == before
    return output


def assert_as_close_to_float32_as_the_twins(output, folder):
    token_ids = output.prompt_token_ids + output.outputs[0].token_ids
    run = jax.jit(lambda model: jax.nn.log_softmax(model(token_ids)))
    truth, twins = (np.asarray(run(load_model(folder, dtype=x))) for x in ("float32", "bfloat16"))
    phases = (
        (0, output.prompt_logprobs[1:]),
        (len(output.prompt_token_ids) - 1, output.outputs[0].logprobs),
    )
    for first_row, rows in phases:
        errors = [
            (entry.logprob - truth[row, id_], twins[row, id_] - truth[row, id_])
            for row, entries in enumerate(rows, first_row)
            for id_, entry in entries.items()
        ]
        # A mean would be decided by the few tokens that rounding sends to another expert.
        ours, theirs = np.median(np.abs(errors), axis=0)
        print(f"median error {ours:.4f}, the twins' {theirs:.4f}")
        assert ours <= 1.5 * theirs


@pytest.mark.parametrize("family", QUANTIZED)
def test_dummy_weights(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(cut_down_config(f"{family}-quantized")))
    with small_engine(tmp_path, load_format="dummy", fp8_activations=False, **ONE_SEQUENCE) as llm:
        output = run_through_sleep(llm, tmp_path / "saved")
    assert_as_close_to_float32_as_the_twins(output, tmp_path / "saved")


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q4_1", "Q5_1", "Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS"])
def test_gguf(kind, tmp_path):
    from tests.support.gguf_files import Type, write_gguf

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "head_dim": 128}
    make_reference("llama", **sizes, num_attention_heads=8).save_pretrained(tmp_path)
    types = {"attn_v": "Q6_K", "down": "Q5_K", "attn_output": "Q5_0", "output": "Q8_0", "": "Q4_K"}
    types = types if kind == "Q4_K_M" else {"": kind}

    def type_of(name):
        return Type[next(own for part, own in types.items() if part in name)]

    write_gguf(tmp_path, tmp_path / "model.gguf", type_of)
    with small_engine(tmp_path / "model.gguf", **ONE_SEQUENCE) as llm:
        output = run_through_sleep(llm, tmp_path / "saved")
    assert_as_close_to_float32_as_the_twins(output, tmp_path / "model.gguf")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_fp8_activations_are_as_close_to_float32_as_their_oracle(family, tmp_path):
    model = save_fp8(tmp_path, family)
    with small_engine(tmp_path, **ONE_SEQUENCE | {"dtype": "bfloat16"}) as llm:
        assert backend_of(llm).fp8_activations
        ours, rounded, plain = prompt_logprobs(run_through_sleep(llm, tmp_path / "saved"), model)
    ours, theirs = (np.median(np.abs(x - plain)) for x in (ours, rounded))
    print(f"median error {ours:.4f}, the oracle's {theirs:.4f}")
    assert ours <= 1.5 * theirs


@pytest.mark.parametrize("family", [*(f"{x}-quantized" for x in QUANTIZED), "llama", "qwen3_moe"])
def test_unquantized_updates_never_leave_the_gpu(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(cut_down_config(family)))
    plain = load_model(tmp_path, load_format="dummy", hf_overrides={"quantization_config": None})
    keywords = {"quantization": None if "quantized" in family else "fp8", "fp8_activations": False}
    with small_engine(tmp_path, load_format="dummy", **ONE_SEQUENCE | keywords) as llm:
        before = held_bytes(llm)
        with jax.transfer_guard_device_to_host("disallow"):
            llm.update_weights(plain)
        assert held_bytes(llm) != before
        output = run_through_sleep(llm, tmp_path / "saved")
    assert_as_close_to_float32_as_the_twins(output, tmp_path / "saved")


@pytest.mark.parametrize("name", ROUNDED)
def test_the_gpu_rounds_as_the_libraries_do(name, tmp_path):
    """Its division is not exact, so a scale may differ in its last bits, and a rare code by one."""
    save_in_format(tmp_path, *ROUNDED[name])
    with small_engine(tmp_path) as llm:
        theirs = held_tensors(llm)
    with small_engine(tmp_path, load_format="dummy") as llm:
        llm.update_weights(wide_reference(ROUNDED[name][0]))
        ours = held_tensors(llm, lambda x: not x.endswith(("input_scale", "input_global_scale")))
    for key, values in ours.items():
        if values.dtype == np.float32:
            np.testing.assert_allclose(values, theirs[key], rtol=1e-6, err_msg=key)
        else:
            assert (values != theirs[key]).sum() <= 1 + values.size // 100, key


def test_mamba_with_time_step_limits(tmp_path):
    config = cut_down_config("nemotron_h") | {"time_step_limit": [0.4, 0.9]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with small_engine(tmp_path, load_format="dummy", **ONE_SEQUENCE) as llm:
        output = run_through_sleep(llm, tmp_path / "saved")
    assert_as_close_to_float32_as_the_twins(output, tmp_path / "saved")


def test_fp8_pages_are_kept_through_sleep(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(cut_down_config("llama")))
    with small_engine(tmp_path, load_format="dummy", kv_cache_dtype="fp8", **ONE_SEQUENCE) as llm:
        assert run_through_sleep(llm, tmp_path / "saved").outputs[0].finish_reason == "length"
