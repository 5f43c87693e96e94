"""What Tunix's own requirements change for jaxllm."""

import importlib.util
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from jaxllm import cli, load_model
from pallas_kernels.backend import MIN_MOSAIC_JAX
from tests.support.manual import ROOT

HAS_TUNIX = bool(importlib.util.find_spec("tunix"))
needs_tunix = pytest.mark.skipif(not HAS_TUNIX, reason="needs Tunix; see scripts/test-tunix")


@needs_tunix
def test_the_guides_command_installs_a_jax_that_has_the_kernels():
    assert jax.__version_info__ >= MIN_MOSAIC_JAX


@needs_tunix
@pytest.mark.slow
def test_its_safetensors_writes_and_reads_fp8(tmp_path):
    saved = ROOT / "checkpoints/format-1-quantized"
    assert cli.main(["convert", str(saved), str(tmp_path / "out")]) == 0
    before, after = (jax.tree.leaves(load_model(x)) for x in (saved, tmp_path / "out"))
    assert b'"F8_E4M3"' in (tmp_path / "out/model.safetensors").read_bytes()
    assert all(jnp.array_equal(*pair) for pair in zip(before, after, strict=True))


@pytest.mark.slow
def test_only_its_own_module_needs_a_framework():
    code = """
import sys, jaxllm, jaxllm.trl
assert not {"peft", "qwix", "torch", "transformers", "trl", "tunix"} & set(sys.modules)
import jaxllm.tunix
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 if HAS_TUNIX else "Tunix is missing" in done.stderr, done.stderr
