"""Which GPUs get the portable kernels, and the check that they must pass at start-up."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm import InvalidArgumentError
from jaxllm.models import kernel_check
from pallas_kernels import probes
from pallas_kernels.backend import Backend, choose_backend
from tests.kernels.common import HOPPER, PORTABLE, abstract_model, needs_mosaic
from tests.support.real_widths import QUANTIZED, cut_down_config

ALONE = SimpleNamespace(gather=lambda subject, value: [value])


def backend_for(capability):
    gpu = SimpleNamespace(
        platform="gpu", compute_capability=capability, device_kind="a card", core_count=48
    )
    return choose_backend(gpu, jnp.bfloat16)


def check(family, folder, backend=PORTABLE, team=ALONE, changes=None, page_dtype=None):
    model = abstract_model(cut_down_config(family) | (changes or {}), folder)
    return kernel_check.without_failing_kernels(backend, model, jax.devices()[0], team, page_dtype)


@needs_mosaic
def test_every_recent_card_but_hopper_gets_the_portable_kernels(monkeypatch):
    for capability in ("8.0", "8.9", "10.0", "12.0", "12.1"):
        assert backend_for(capability) == Backend(mosaic=True, num_sms=48, portable=True)
    assert not backend_for("7.5").mosaic
    assert not backend_for("gfx942").mosaic
    assert not backend_for("9.0").portable
    monkeypatch.setenv("_JAXLLM_PORTABLE_KERNELS", "1")
    assert backend_for("9.0").portable


@pytest.mark.parametrize(
    ("factor", "reason"),
    [(1.01, None), (1.1, "it differs from its twin by 10%"), (np.nan, "it gives NaN")],
)
def test_one_wrong_row_fails_a_probe(factor, reason):
    def function(backend, x):
        return x, x.at[7].multiply(factor if backend.mosaic else 1)

    probe = probes.Probe("recurrence", function, (np.ones((100, 4), np.float32),))
    assert probes.failures([probe], PORTABLE, jax.devices()[0]).get("recurrence") == reason


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs kernels that cannot compile")
def test_a_kernel_that_cannot_compile_falls_back_with_one_line(tmp_path, caplog):
    backend = check("llama", tmp_path)
    assert backend.twins == ("paged_attention",)
    assert str(backend) == "portable Mosaic GPU kernels (plain JAX for paged_attention)"
    [line] = caplog.messages
    assert line.startswith("the paged_attention kernel failed its check on cpu")
    probe = probes.attention_probe(backend, "bfloat16", "bfloat16", 4, 80, False, False)
    assert "pallas" not in str(jax.make_jaxpr(probe.function, 0)(backend, *probe.arrays))


def test_hosts_agree_and_hopper_is_not_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(probes, "failures", None)
    team = SimpleNamespace(gather=lambda subject, own: [own, {"recurrence": "it gives NaN"}])
    assert check("llama", tmp_path, HOPPER, team).twins == ("recurrence",)


@pytest.mark.parametrize(
    ("family", "changes", "probed"),
    [
        ("nemotron_h", {}, "causal_conv grouped_matmul paged_attention recurrence routing"),
        (
            "nemotron_h",
            {"ssm_state_size": 256, "head_dim": 576},
            "causal_conv grouped_matmul routing",
        ),
        (
            "nemotron_h",
            {"conv_kernel": 9, "moe_intermediate_size": 96},
            "paged_attention recurrence routing",
        ),
        ("gpt_oss-quantized", {}, "grouped_matmul packed_matmul paged_attention routing"),
        ("gpt_oss-quantized", {"intermediate_size": 96}, "paged_attention routing"),
    ],
    ids=str,
)
def test_only_kernels_that_will_run_are_probed(family, changes, probed, tmp_path, monkeypatch):
    monkeypatch.setattr(probes, "failures", lambda made, *_: {x.operation: "" for x in made})
    assert check(family, tmp_path, changes=changes).twins == tuple(probed.split())


@pytest.mark.parametrize(
    ("backend", "changes", "cause"),
    [
        (Backend(reason="the kernels need bfloat16"), {}, "the kernels need bfloat16"),
        (HOPPER, {"head_dim": 576}, r"plain JAX would run model.layers.\{0-1\}.self_attn"),
        (PORTABLE, {}, "the grouped_matmul kernel failed its check: it gives NaN"),
    ],
    ids=["no kernels", "no kernel of this size", "a failed check"],
)
def test_batch_invariance_is_refused_without_a_kernel(
    backend, changes, cause, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        probes, "failures", lambda made, *_: {x.operation: "it gives NaN" for x in made}
    )
    model = abstract_model(cut_down_config("llama") | changes, tmp_path)
    gpu = SimpleNamespace(platform="gpu", device_kind="a card")
    with pytest.raises(
        InvalidArgumentError, match=f"batch_invariant needs the GPU kernels, but {cause}"
    ):
        kernel_check.without_failing_kernels(replace(backend, invariant=True), model, gpu)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "family", ["gemma4", "nemotron_h", *(f"{family}-quantized" for family in QUANTIZED)]
)
def test_the_kernels_pass_their_check(family, tmp_path):
    cache = "float8_e4m3fn" if family == "nemotron_h" else None
    assert check(family, tmp_path, page_dtype=cache) == PORTABLE
