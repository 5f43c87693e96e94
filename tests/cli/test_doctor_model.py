"""`jaxllm doctor MODEL`: will it fit?"""

import json
import re
from dataclasses import replace

import pytest
from safetensors.numpy import load_file

from jaxllm import LLM
from jaxllm._reporting import format_bytes
from jaxllm.cli import doctor, main
from jaxllm.cli.device_survey import Survey
from tests.support.configs import write_config_files
from tests.support.engine import capacity_of
from tests.support.exhaustive import in_ci
from tests.support.real_widths import SHAPES
from tests.support.seeing import IDEFICS3
from tests.support.towers import save_media_model

GIB = 2**30
LLAMA = str(SHAPES / "llama-3.1-8b-shape")
ONE_LAYER = ["--hf-overrides", '{"num_hidden_layers": 1}']  # which is planned sooner


@pytest.fixture
def ask(capsys):
    def ask(*words, status=0):
        assert main(["doctor", *map(str, words)]) == status
        return "".join(capsys.readouterr())

    return ask


def length_in(report):
    [length] = re.findall(r"^max_model_len: (\d+)$", report, re.MULTILINE)
    return int(length)


@pytest.mark.slow
def test_it_plans_for_a_gpu_that_is_not_there(ask):
    report = ask(SHAPES / "gemma-3-27b-w4a16-shape", "--gpu-memory-gib", 23.5)
    assert length_in(report) >= 16_384
    parts = r"bfloat16.*Weights +14\.92 GiB.*Working memory.*Cache.*max_num_batched_tokens=1024"
    assert re.search(parts + r".*Nothing to change", report, re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    in_ci(
        [f"nvidia--{x}-NVFP4" for x in ("Gemma-4-26B-A4B", "Qwen3.6-27B", "Qwen3.6-35B-A3B")],
        ["like-qwen3.6-moe-nvfp4"],
    ),
)
def test_published_models_in_4_bits_fit_an_rtx_4090(ask, name, tmp_path):
    write_config_files(name, tmp_path)
    assert length_in(ask(tmp_path, "--gpu-memory-gib", 23.5)) >= 16_384


@pytest.mark.slow
def test_each_remedy_makes_the_model_fit(ask):
    asked = [LLAMA, "--hf-overrides", '{"num_hidden_layers": 8}']
    asked += ["--max-model-len", 60_000, "--gpu-memory-gib", 8.5]
    report = ask(*asked, status=1)
    assert "max_model_len: " not in report
    assert "Without --max-model-len" in report
    changes = re.findall(r"[Ww]ith (--[\w-]+) (\w+), it has", report)
    changes.append(("--gpu-memory-gib", re.search(r"GPU of (\d+) GiB gives", report)[1]))
    assert len(changes) == 4
    for change in changes:
        assert length_in(ask(*asked, *change)) == 60_000


@pytest.mark.slow
def test_weights_beyond_the_card_are_named(ask):
    report = ask(LLAMA, "--gpu-memory-gib", 12, status=1)
    assert re.search(r"Does not fit +the engine needs 14\.96 GiB for weights", report)
    assert "--tensor-parallel-size 2" in report
    assert "--kv-cache-dtype fp8" not in report
    assert "With --quantization fp8, it has" in report
    # A byte for each of the layers' 6.98e9 weights, and two for the embedding's and the head's.
    assert re.search(r"Weights +8\.46 GiB", ask(LLAMA, "--gpu-memory-gib", 12, "-q", "fp8"))


def test_it_plans_for_what_is_free_of_this_gpu(ask, monkeypatch):
    idle = Survey(["H100"], is_gpu=True, has_kernels=True, total_bytes=79 * GIB)
    lengths = []
    for free in (78 * GIB, 22 * GIB):
        survey = replace(idle, allocatable_bytes=free, free_bytes=free)
        monkeypatch.setattr(doctor, "survey_in_subprocess", lambda survey=survey: survey)
        lengths.append(length_in(ask(LLAMA)))
    assert lengths[0] == 131_072 > lengths[1] >= 16_384


@pytest.mark.slow
def test_on_this_machine_it_says_what_an_engine_gets(ask, own_folder):
    overrides = {"max_position_embeddings": 2**24}
    flags = ["--hf-overrides", json.dumps(overrides), "--kv-cache-memory-bytes", 2**22]
    with LLM(own_folder, hf_overrides=overrides, kv_cache_memory_bytes=2**22) as llm:
        length = capacity_of(llm).max_model_len
    (own_folder / "model.safetensors").unlink()
    assert length_in(ask(own_folder, *flags)) == length < 2**24


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--gpu-memory-gib", 24], "need a model"),
        *(([LLAMA, "--gpu-memory-gib", x], "--gpu-memory-gib must") for x in (0, "nan", "inf")),
        ([LLAMA, "--gpu-memory-gib", 0.1, *ONE_LAYER], "does not fit"),
        (["/no/such/model", "--gpu-memory-gib", 24], "there is no folder"),
        ([LLAMA, "--gpu-memory-gib", 24, "--tensor-parallel-size", 7], "7"),
    ],
)
def test_bad_input_gets_one_line(ask, words, message):
    assert message in ask(*words, status=1).splitlines()[-1]


def test_it_refuses_what_batch_invariance_would(ask, tiny_folder, monkeypatch):
    def refusal(*words):
        return ask(*words, "--batch-invariant", status=1).splitlines()[-1]

    llama, gpu = [LLAMA, *ONE_LAYER], ["--gpu-memory-gib", 24]
    assert length_in(ask(*llama, *gpu, "--batch-invariant")) == 131_072
    assert "kernels need bfloat16 or float16" in refusal(*llama, *gpu, "--dtype", "float32")
    assert "MEAN pooling" in refusal(*llama, *gpu, "--pooler-config.pooling_type", "MEAN")
    wide = ["--hf-overrides", '{"head_dim": 576}']
    assert "self_attn (no kernel takes heads wider" in refusal(tiny_folder, *gpu, *wide)
    old_gpu = Survey(["T4"], is_gpu=True, kernel_obstacle="the kernels need NVIDIA Ampere")
    monkeypatch.setattr(doctor, "survey_in_subprocess", lambda: old_gpu)
    assert "needs the GPU kernels, but the kernels need NVIDIA Ampere" in refusal(tiny_folder)
    monkeypatch.setattr(doctor, "survey_in_subprocess", lambda: Survey(["cpu"]))
    assert length_in(ask(tiny_folder, "--batch-invariant"))


@pytest.mark.slow
def test_towers_count_unless_they_are_off_or_have_no_room(ask, tmp_path, monkeypatch):
    save_media_model(IDEFICS3, tmp_path)
    gpu = ["--gpu-memory-gib", 24, "--dtype", "float32"]
    tensors = load_file(tmp_path / "model.safetensors")
    size = sum(x.nbytes for name, x in tensors.items() if re.search("vision|connector", name))
    assert f"image, {format_bytes(size)} of those weights" in ask(tmp_path, *gpu)
    assert re.search("image: .*language_model_only", ask(tmp_path, *gpu, "--language-model-only"))
    tower = IDEFICS3.fields["vision_config"] | {"intermediate_size": 2**24, "hidden_size": 128}
    large = ["--hf-overrides", json.dumps({"vision_config": tower})]
    assert "no room for image" in ask(tmp_path, *gpu, *large)
    fields = {"vision_config": tower | {"intermediate_size": 2**21}}
    long = ["--hf-overrides", json.dumps(fields | {"max_position_embeddings": 2**30})]
    [length] = re.findall(r"unless --max-model-len is (\d+)", ask(tmp_path, *gpu, *long))
    assert "of those weights" in ask(tmp_path, *gpu, *long, "--max-model-len", length)
    monkeypatch.setattr("jaxllm.media.decoding.libraries.find_spec", lambda _: None)
    assert re.search(r"Tower off +image: .*jaxllm\[media\]", ask(tmp_path, *gpu))


@pytest.mark.slow
def test_a_draft_counts_among_the_weights(ask, tiny_folder):
    def kib(*flags):
        report = ask(tiny_folder, "--gpu-memory-gib", 24, *flags)
        return float(re.search(r"Weights +([\d.]+) KiB", report)[1])

    with_draft = kib("-sc.model", tiny_folder, "-sc.num_speculative_tokens", 2)
    assert with_draft == pytest.approx(2 * kib(), abs=0.2)
