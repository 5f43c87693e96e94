import io
import json
import re
from dataclasses import fields
from unittest import mock

import pytest

from jaxllm.cli import flags, main
from jaxllm.cli.bench import measure_copy_rate, step_bytes
from jaxllm.engine.options import EngineOptions
from jaxllm.models import build_model
from jaxllm.models.hf_config.config import HFConfig
from tests.support.real_widths import full_config
from tests.support.scripted import byte_ids, ids, save_scripted
from tests.support.servers import SMALL


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    answer = ids("]", "hello") + byte_ids("\x1b") + ids(" time", "</s>")
    save_scripted(folder, [answer], nan_token=ids("~")[0])
    return ["chat", str(folder), "--temperature", "0", *SMALL]


@pytest.fixture(autouse=True)
def short_copies(monkeypatch):
    """A benchmark would spend seconds on timing the host's memory."""
    monkeypatch.setattr("jaxllm.cli.bench.measure_copy_rate", lambda _: measure_copy_rate(2**16))


def test_chat_answers_sleeps_and_answers_again(chat, capsys):
    assert main([*chat, "--prompt", "hi", "--sleep-level", "2"]) == 0
    printed = capsys.readouterr()
    assert printed.out == "hello time\n" * 2
    assert re.search(r"Asleep at level 2.*Awake.*The same answer", printed.err, re.DOTALL)


def test_a_conversation_survives_errors_and_remembers_its_turns(chat, capsys, monkeypatch):
    lines = ["x" * 300, "", "/sleep 2", "y" * 300, "~", "/clear", "y" * 300, "/what", "/exit", "z"]
    terminal = io.StringIO("\n".join(lines))
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", terminal)
    assert main(chat) == 0
    printed = capsys.readouterr()
    assert printed.out.replace("> ", "") == "hello time\n\nhello time\n"
    assert re.search(r"Asleep.*Awake.*no room.*non-finite.*Commands", printed.err, re.DOTALL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chat", "./nowhere"], "there is no folder './nowhere'"),
        (["chat", "./nowhere", "--temperature", "9"], "temperature must be"),
        (["bench", "./nowhere", "--runs", "0"], "--runs must be"),
    ],
)
def test_an_error_is_one_line(arguments, message, capsys):
    assert main(arguments) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"jaxllm: error: {message}")


def test_piped_input_stops_at_an_error(chat, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n" + "b" * 600 + "\nc\n"))
    assert main(chat) == 1
    assert capsys.readouterr().out == "hello time\n"


def test_piped_input_may_have_a_byte_order_mark_but_no_bad_bytes(chat, capsys, monkeypatch):
    piped = io.BytesIO(b"\xef\xbb\xbf/clear\r\nhi\r\ncaf\xe9\r\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(piped, "utf-8"))
    assert main(chat) == 1
    printed = capsys.readouterr()
    assert printed.out == "hello time\n"
    assert "not valid Unicode" in printed.err


def test_a_conversation_needs_standard_input(chat, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    assert main(chat) == 1
    assert "give --prompt" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["chat", "bench", "serve"])
@pytest.mark.parametrize("error", [RuntimeError("Unable to initialize backend"), AssertionError()])
def test_a_backend_that_cannot_start_is_one_line(command, error, tiny_folder, capsys):
    port = ["--port", "0"] if command == "serve" else []
    with mock.patch("jax.local_devices", side_effect=error):
        assert main([command, str(tiny_folder), *port]) == 1
    assert re.fullmatch(r"jaxllm: error: JAX could not start.*doctor`\n", capsys.readouterr().err)


def test_a_stray_word_is_refused_by_name(chat, capsys):
    with pytest.raises(SystemExit):
        main([*chat, "--trust-remote-code", "true"])
    assert "unrecognized arguments: true" in capsys.readouterr().err


def test_every_engine_option_has_a_flag():
    public = {field.name for field in fields(EngineOptions) if field.name[0] != "_"}
    without_flag = public - flags.ENGINE_FLAGS.keys()
    assert without_flag == {"mesh", "skip_tokenizer_init", "use_tqdm_on_load"}


@pytest.mark.slow
def test_bench_times_the_cases_that_it_is_given(tiny_folder, capsys):
    bench = ["bench", str(tiny_folder), "--steps", "8", "--runs", "1", *SMALL]
    assert main([*bench, "--case", "1x40", "--case", "3x100"]) == 0
    one, three = (line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    assert (one[0], three[0]) == ("1", "3")
    assert abs(int(one[1]) - 40) <= 1
    assert abs(int(three[1]) - 100) <= 5
    assert main([*bench, "--case", "5x40"]) == 1
    assert "did not all run at once" in capsys.readouterr().err


@pytest.mark.slow
def test_bench_times_tokens_at_a_synthetic_acceptance_length(tiny_folder, capsys):
    config = {"method": "draft_model", "model": str(tiny_folder), "num_speculative_tokens": 3}
    config |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3}
    config |= {"num_speculative_tokens_per_batch_size": [[1, 4, 3]]}
    bench = ["bench", str(tiny_folder), "--steps", "24", "--runs", "1", "--case", "2x40", *SMALL]
    assert main([*bench, "--speculative-config", json.dumps(config)]) == 0
    *_, heading, row = capsys.readouterr().out.splitlines()
    assert "ms per token" in heading
    count, context, milliseconds, *_, rate, length, label = row.replace(",", "").split()
    assert (count, label) == ("2", "synthetic")
    assert (float(context), float(length)) == (pytest.approx(40, abs=6), pytest.approx(3, abs=0.3))
    assert float(rate) == pytest.approx(2000 / float(milliseconds), rel=0.1)


@pytest.mark.slow
def test_bench_sleep_runs_every_stage(tiny_folder, capsys):
    assert main(["bench", "sleep", str(tiny_folder), "--cycles", "2", *SMALL]) == 0
    timed = re.findall(r"^(\S.*?) +\d+\.\d{3} s", capsys.readouterr().out, re.MULTILINE)
    assert {"wake to first token", "update from device arrays"} <= set(timed)
    assert len(timed) == 9


def test_the_floor_counts_what_llama_8b_must_read():
    model = build_model(HFConfig(full_config("llama-3.1-8b")), "bfloat16")
    weights = 2 * (8_030_261_248 - 128_256 * 4096)
    assert step_bytes(model, 64, 1000) == weights + 64 * 1000 * 128 * 1024


@pytest.mark.parametrize(
    ("shape", "experts", "billions"), [("gemma-4-26b-a4b", 8, 3.8), ("nemotron-3-nano", 6, 3.2)]
)
def test_the_floor_counts_only_active_experts(shape, experts, billions):
    model = build_model(HFConfig(full_config(shape)), "bfloat16")
    assert round(step_bytes(model, 0, 1, experts) / 2e9, 1) == billions


@pytest.mark.slow
def test_dummy_weights_route_near_uniformly(tmp_path, capsys):
    """Nemotron's ungated MLPs are the worst at sending all tokens one way."""
    widths = {"hidden_size": 512, "moe_shared_expert_intermediate_size": 64, "vocab_size": 20_000}
    widths |= {"mamba_num_heads": 8, "ssm_state_size": 8, "moe_intermediate_size": 16}
    config = full_config("nemotron-3-nano") | widths | {"hybrid_override_pattern": "ME*EE"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    bench = ["bench", str(tmp_path), "--load-format", "dummy", "--steps", "4", "--runs", "1"]
    assert main([*bench, "--case", "32x10", "--max-model-len", "128"]) == 0
    report = re.search(r"read (\S+) of 128 experts.* would read (\S+)", capsys.readouterr().out)
    assert float(report[1]) == pytest.approx(float(report[2]), rel=0.1)
