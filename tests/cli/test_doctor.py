import os
import re
from dataclasses import replace

import jax
import pytest

from jaxllm.cli import device_survey, doctor, main
from jaxllm.cli.device_survey import Survey, survey_here
from jaxllm.runtime.memory.allocator import select_allocator

GIB = 2**30
CPU = Survey(["cpu"], kernels="plain JAX (no GPU)")
GPU = Survey(
    ["H100"],
    is_gpu=True,
    kernels="Mosaic GPU kernels",
    has_kernels=True,
    can_release=True,
    usable_bytes=73 * GIB,
    free_bytes=78 * GIB,
    total_bytes=79 * GIB,
)
HEALTHY = {
    "survey": GPU,
    "driver": (13, 0),
    "plugins": {13: jax.__version__},
    "host_bytes": 200 * GIB,
    "limit_bytes": None,
    "variables": {},
}


@pytest.fixture
def advice_for(monkeypatch, capsys):
    """On a machine that is healthy, but for the keywords."""

    def advice_for(**changes):
        machine = HEALTHY | changes
        monkeypatch.setattr(os, "environ", dict(machine["variables"]))
        select_allocator()
        monkeypatch.setattr(doctor, "survey_in_subprocess", lambda: machine["survey"])
        monkeypatch.setattr(doctor.cuda_driver, "newest_cuda", lambda: machine["driver"])
        monkeypatch.setattr(doctor, "_cuda_plugins", lambda: machine["plugins"])
        monkeypatch.setattr(doctor, "available_host_bytes", lambda: machine["host_bytes"])
        monkeypatch.setattr(doctor, "cgroup_limit_bytes", lambda: machine["limit_bytes"])
        assert main(["doctor"]) == 0
        return re.findall(r"^- (.*)", capsys.readouterr().out, re.MULTILINE)

    return advice_for


@pytest.fixture
def set_cache():
    before = jax.config.jax_compilation_cache_dir
    yield lambda folder: jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_compilation_cache_dir", before)


@pytest.mark.parametrize("machine", [{}, {"survey": CPU, "driver": None, "plugins": {}}])
def test_a_healthy_machine_needs_no_change(advice_for, machine):
    assert advice_for(**machine) == []


@pytest.mark.parametrize(
    ("machine", "advice"),
    [
        ({"survey": CPU, "plugins": {}, "driver": (12, 8)}, r"no CUDA plugin.*jax\[cuda12\]"),
        ({"survey": CPU, "plugins": {}, "driver": (14, 0)}, r"no CUDA plugin.*jax\[cuda13\]"),
        ({"survey": CPU, "driver": (12, 8)}, r"uninstall jax-cuda13-plugin.*jax\[cuda12\]"),
        ({"survey": CPU, "driver": (11, 8)}, "Update NVIDIA's driver"),
        ({"survey": CPU, "driver": None}, "--gpus all"),
        ({"survey": CPU, "plugins": {13: "0.9.0"}}, "another version of JAX"),
        ({"survey": CPU, "variables": {"CUDA_VISIBLE_DEVICES": ""}}, "CUDA_VISIBLE_DEVICES=''"),
        ({"variables": {"XLA_PYTHON_CLIENT_ALLOCATOR": "bfc"}}, "Unset .*_ALLOCATOR: bfc keeps"),
        ({"variables": {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}}, "slower"),
        ({"variables": {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}}, "Unset .*_PREALLOCATE"),
        ({"survey": replace(GPU, can_release=False)}, "no memory pool"),
        ({"survey": replace(GPU, usable_bytes=9 * GIB)}, "JAX limits.*_MEM_FRACTION=0.95"),
        ({"survey": replace(GPU, usable_bytes=GIB, free_bytes=GIB)}, "Other .* 1.00 GiB of 79"),
        ({"host_bytes": 7 * GIB, "limit_bytes": 8 * GIB}, "7.00 GiB.*container's"),
    ],
)
def test_each_problem_gets_its_remedy(advice_for, machine, advice):
    [line] = advice_for(**machine)
    assert re.search(advice, line)


def test_the_default_allocators_limit_is_not_blamed_on_other_processes(advice_for):
    survey = replace(GPU, usable_bytes=59 * GIB, can_release=False)
    limit, _ = advice_for(survey=survey, variables={"XLA_PYTHON_CLIENT_ALLOCATOR": "bfc"})
    assert re.fullmatch(r"JAX limits .* Set XLA_PYTHON_CLIENT_MEM_FRACTION=0.95.", limit)


def test_an_old_jax_is_named_as_the_cause_of_slow_kernels(advice_for, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    [line] = advice_for(survey=replace(GPU, has_kernels=False))
    assert "Before JAX 0.11.2" in line


@pytest.mark.parametrize("is_own_choice", [True, False])
def test_an_unwritable_cache_is_reported(advice_for, set_cache, tmp_path, is_own_choice):
    (file := tmp_path / "file").touch()
    set_cache(str(file / "cache") if is_own_choice else None)
    [line] = advice_for(variables={"XDG_CACHE_HOME": str(file)})
    assert "Set JAX_COMPILATION_CACHE_DIR" in line


@pytest.mark.slow
def test_a_backend_that_aborts_is_reported(monkeypatch, capsys):
    monkeypatch.setenv("XLA_FLAGS", "--xla_misspelt")
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert re.search(r"JAX said .*xla_misspelt.*Compile cache.*Check XLA_FLAGS", printed, re.DOTALL)


def test_a_backend_that_hangs_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(device_survey, "_TIMEOUT_S", 0.01)
    assert main(["doctor"]) == 1
    assert "did not answer" in capsys.readouterr().out


def test_the_survey_describes_every_device():
    survey = survey_here()
    assert len(survey.devices) == jax.local_device_count()
    assert survey.is_gpu or survey.kernels == "plain JAX (no GPU)"


@pytest.mark.gpu
def test_on_a_gpu_it_finds_the_kernels_and_the_pool(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"plugin .* free of .*gives memory back.*Mosaic", printed, re.DOTALL)
