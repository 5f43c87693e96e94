"""Command lines and config files as people write them for `vllm serve`."""

import re
import shlex
from unittest import mock

import pytest

from jaxllm.cli import main, parse
from jaxllm.engine.options import EngineOptions
from jaxllm.server.settings import AdapterSpec, ModelSettings
from tests.support.published import PUBLISHED_COMMAND_LINES


@pytest.fixture
def read(capsys, monkeypatch):
    """The models and settings that would be served, or the error."""
    monkeypatch.delenv("VLLM_API_KEY", raising=False)

    def read(line, *more):
        with mock.patch("jaxllm.server.process.serve") as serve:
            if main(["serve", *shlex.split(line), *map(str, more)]):
                return capsys.readouterr().err
        specs, settings = serve.call_args.args
        for spec in specs:
            assert not spec.engine_keywords.pop("use_tqdm_on_load")  # this is no terminal
            EngineOptions.from_keywords(spec.engine_keywords, warns=False)
        return specs, settings

    return read


@pytest.fixture
def read_file(read, tmp_path):
    def read_file(text, line="", encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return read(line, "--config", tmp_path / "c.yaml")

    return read_file


@pytest.mark.parametrize(
    ("line", "keywords"),
    [
        ("-tp 2 -q fp8", {"tensor_parallel_size": 2, "quantization": "fp8"}),
        ("-tp=4 -n 2 -r 1", {"tensor_parallel_size": 4, "nnodes": 2, "node_rank": 1}),
        ("-dp 4 -tp 2 -dpl 4", {"data_parallel_size": 4, "tensor_parallel_size": 2}),
        ("-dp 2 -dpb ray", {"data_parallel_size": 2, "distributed_executor_backend": "ray"}),
        ("--max-model-len 32k", {"max_model_len": 32_000}),
        ("--max_model_len=32K", {"max_model_len": 32_768}),
        ("--max-model-len 1.01m", {"max_model_len": 1_010_000}),
        ("--max-model-len auto", {"max_model_len": -1}),
        ("--max-model-len -1", {"max_model_len": -1}),
        (
            "--enable-lora --max-loras 4 --lora-target-modules o_proj qkv_proj",
            {"enable_lora": True, "max_loras": 4, "lora_target_modules": ["o_proj", "qkv_proj"]},
        ),
        ("--hf-token --seed 1", {"seed": 1}),
        ("--kv-cache-memory 4G", {"kv_cache_memory_bytes": 2**32}),
        ("--load-format fastsafetensors", {"load_format": "auto"}),
        (
            "--hf-overrides.a.b_c 8k --hf_overrides.a.d=False --hf-overrides.e+ x,y "
            "--hf-overrides.f 1.x",
            {"hf_overrides": {"a": {"b_c": 8000, "d": False}, "e": ["x", "y"], "f": "1.x"}},
        ),
        (
            """--rope-scaling '{"factor": 4}' --rope-theta 1e6 --hf-overrides '{"a": 1}'""",
            {"hf_overrides": {"a": 1, "rope_scaling": {"factor": 4}, "rope_theta": 1e6}},
        ),
        ("--override-generation-config.top_k 5", {"override_generation_config": {"top_k": 5}}),
        ("--limit-mm-per-prompt.image 4", {"limit_mm_per_prompt": {"image": 4}}),
        ("--language-model-only", {"language_model_only": True}),
        ("--disable-mm-preprocessor-cache", {"mm_processor_cache_gb": 0}),
        (
            "--allowed-media-domains a b:80 --allowed-local-media-path c "
            "--allowed_local_media_path d",
            {"allowed_media_domains": ["a", "b:80"], "allowed_local_media_path": ["c", "d"]},
        ),
    ],
)
def test_short_dotted_and_older_spellings(read, line, keywords):
    [spec], _ = read(f"Qwen/Qwen2.5-7B {line}")
    assert (spec.source, spec.engine_keywords) == ("Qwen/Qwen2.5-7B", keywords)


@pytest.mark.parametrize(
    "flag",
    [
        *("--block-size 256", "--attention_backend flashinfer", "--no-enable-chunked-prefill"),
        *(
            "-ep",
            "--distributed-executor-backend ray",
            "-dpl 1",
            "--fully-sharded-loras",
            "-O3",
            "-cc.mode=3",
            "--cudagraph-capture-sizes 1 2 4",
            "--cpu-offload-gb 0",
        ),
        *("--media-io-kwargs.video.fps 1", "--tokenizer-mode mistral", "--disable-log-requests"),
        """--kv-events-config '{"publisher": "zmq", "token": "secret"}'""",
        "--reasoning-parser-plugin nowhere.py",
        "--structured-outputs-config.backend xgrammar",
        "--reasoning-config.reasoning_start_str '<think>' "
        "--reasoning-config.reasoning_end_str '</think>'",
    ],
)
def test_a_flag_for_vllms_internals_changes_nothing_and_gets_one_line(read, caplog, flag):
    assert read(f"m {flag}") == read("m")
    [line] = caplog.messages
    assert re.fullmatch(r"--[a-z-]+ has no effect[^{\n]+", line)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("-dp 4 -dpl 2", "--data-parallel-size-local is not supported: for replicas on several"),
        ("-dp 2 --data-parallel-rank 0", "--data-parallel-rank is not supported"),
        ("-dp 2 --data-parallel-hybrid-lb", "--data-parallel-hybrid-lb is not supported"),
        ("-dp 2 -dpb slurm", "--data-parallel-backend must be"),
        ("-pp 2", "--pipeline-parallel-size is not supported"),
        ("--enable-lora --default-mm-loras {}", "--default-mm-loras is not supported"),
        ("--enable-lora --lora-extra-vocab-size 256", "cannot add tokens"),
        ("--lora-modules a=x", "'a' needs a model with --enable-lora"),
        ("--enable-lora --lora-modules a", "must be NAME=PATH, or JSON"),
        ("""--enable-lora --lora-modules '{"name": "a", "path": "x", "rank": 4}'""", "NAME=PATH"),
        ("--enable-lora --lora-modules a,b=x", "without a comma"),
        ("--enable-lora --lora-modules a=x a=y", "'a' is the name of another adapter or model"),
        ("--enable-lora --lora-modules m=x", "'m' is the name of another adapter or model"),
        ("--cpu-offload-gb 10", "--cpu-offload-gb is not supported"),
        ("--disable-sliding-window", "--disable-sliding-window is not supported"),
        ("--media-io-kwargs.image.rgba_background_color+ 0,0,0", "decoded in the same way"),
        ("--mm-encoder-only", "--mm-encoder-only is not supported"),
        ("--tool-server demo", "--tool-server is not supported"),
        ("--structured-outputs-config.reasoning_parser qwen3", "may only pick a backend"),
        ("--reasoning-config.reasoning_end_str Done", "the model's own tag"),
        ("--allowed-origins '\"*\"'", "a JSON list of strings"),
        ("--default-chat-template-kwargs 1", "a JSON object"),
        ("--rope-scaling yarn", "--rope-scaling is not JSON"),
    ],
)
def test_a_flag_that_would_change_answers_is_refused_by_name(read, flag, message):
    assert message in read(f"m {flag}")


@pytest.mark.skipif(not PUBLISHED_COMMAND_LINES, reason="needs the copies of published lines")
def test_published_lines_are_understood(read):
    for line in PUBLISHED_COMMAND_LINES:
        assert isinstance(result := read(line.removeprefix("vllm serve ")), tuple), line
        if size := re.search(r"(?:-dp|--data-parallel-size) (\d+)", line):
            assert result[0][0].engine_keywords["data_parallel_size"] == int(size[1])


@pytest.mark.parametrize("flag", ["-c file.yaml", "-t 2", "-s 1", "-e", "--tensor 2"])
def test_no_flag_is_completed_to_another(capsys, flag):
    with pytest.raises(SystemExit):
        parse(["serve", "m", *flag.split()])
    assert f"unrecognized arguments: {flag}" in capsys.readouterr().err


def test_the_help_gives_the_defaults(capsys):
    with pytest.raises(SystemExit):
        parse(["serve", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    for flag, default in {
        "port": 8000,
        "step-timeout": 60.0,
        "enable-prefix-caching": "on",
    }.items():
        assert re.search(rf"--{flag}\b[^(]*\(default: {default}\)", text)


FILE = """\
# Qwen, für alle
model: org/name
served_model_name: [3.10, no]
port: 9000
max-model-len: 8K
tp: 2
enable-prefix-caching: false
trust_remote_code: yes
revision:
api-key: 0123
allowed-origins: ["*"]
hf-overrides: {rope_theta: 1.0e+6}
default-chat-template-kwargs.enable_thinking: false
limit-mm-per-prompt: {image: 0}
allowed-local-media-path: [a, b]
chat-template: |
  -{{ messages }}
"""
FLAGS = """org/name --served-model-name 3.10 no --port 9000 --max-model-len 8192 -tp 2
--api-key 0123 --no-enable-prefix-caching --trust-remote-code --allowed-origins '["*"]'
--hf-overrides.rope_theta 1e6 --limit-mm-per-prompt.image 0
--allowed-local-media-path a --allowed-local-media-path b
--default-chat-template-kwargs '{"enable_thinking": false}' '--chat-template=-{{ messages }}\n'"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_file_means_what_its_flags_do(read, read_file, encoding, newline):
    assert read_file(FILE.replace("\n", newline), encoding=encoding) == read(FLAGS)


def test_the_command_line_wins_over_the_file(read_file):
    [spec], settings = read_file(FILE, "other --port 8000 --api-key k --enable-prefix-caching")
    assert (spec.source, spec.engine_keywords["enable_prefix_caching"]) == ("other", True)
    assert (settings.port, settings.api_keys) == (8000, ("k",))
    assert read_file("# empty", "m")[0][0].source == "m"


def test_each_model_of_a_file_has_its_own_settings(read_file):
    text = """
        seed: 1
        models:
          - &first
            model: a
            seed: 2
            reasoning-parser: nemotron_v3
          - <<: *first
            served-model-name: [b, c]
            block-size: 16
          - d
    """
    specs, _ = read_file(text, "--seed 3 --dtype half")
    own = ModelSettings(reasoning_parser="nemotron_v3")
    assert [(x.source, x.names, x.engine_keywords, x.settings) for x in specs] == [
        ("a", ["a"], {"seed": 2, "dtype": "half"}, own),
        ("a", ["b", "c"], {"seed": 2, "dtype": "half"}, own),
        ("d", ["d"], {"seed": 3, "dtype": "half"}, ModelSettings()),
    ]


def test_adapters_come_in_both_forms(read):
    as_json = '{"name": "b", "path": "x,y", "base_model_name": "n", "is_3d_lora_weight": true}'
    line = "m --served-model-name o n --enable-lora --lora-modules a=./lr=1.5 ''"
    [spec], _ = read(line, as_json, '{"name": "c", "path": "z", "base_model_name": "unserved"}')
    expected = ("a", "./lr=1.5", "o"), ("b", "x,y", "n"), ("c", "z", "o")
    assert spec.adapters == [AdapterSpec(*x) for x in expected]
    assert "Put it before --lora-modules" in read("--lora-modules a=x m")


def test_a_config_file_gives_each_adapter_to_its_model(read_file):
    text = """
enable-lora: true
lora-modules: [{name: 3.10, path: x, base_model_name: org/b}]
models:
  - {model: a, lora-modules: [y=y]}
  - {model: org/b, served-model-name: b, lora-modules: z=z}
  - {model: c, enable-lora: false}
"""
    found = [[(x.name, x.parent) for x in spec.adapters] for spec in read_file(text)[0]]
    assert found == [[("y", "a")], [("3.10", "b"), ("z", "b")], []]
    assert "several models could take 'w'" in read_file(text, "--lora-modules w=w")
    assert "'d', which is not served" in read_file(text.replace("org/b}", "d}"))
    assert "needs a model with --enable-lora" in read_file(text.replace("org/b}", "c}"))


_BOMB = "hf-overrides:\n  a0: &a0 [1]\n" + "".join(
    f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: m\nmax-modle-len: 1", "line 2: max-modle-len: .*did you mean max-model-len"),
        ("model: m\nport: eighty", "line 2: port: .*invalid int value: 'eighty'"),
        ("port: [1, 2]", "one value, not a list"),
        ("warm-up: 2", "true or false"),
        ("model: m\n\tport: 1", "c.yaml: line 2: "),
        ("- m", "line 1: expected flags"),
        ("model: m\napi-key:", "--api-key is empty"),
        ("model: m\napi-key: []", "at least one"),
        ("model: m\nconfig: c.yaml", "another file"),
        ("hf-overrides: {a: !!python/name:os.system }", "constructor"),
        ("a: " + "[" * 5000, "nested too deeply"),
        (_BOMB, "too large"),
        ("models:\n  - model: a\n    model: b", "line 3: model is given twice"),
        ("max_num_seqs: 1\nmax-num-seqs: 2", "line 2: max-num-seqs is given twice"),
        ("models: {a: b}", "a list of 1 to 256"),
        ("models: [a, a]", "a different name for each"),
        ("models: [{seed: 1}]", "entry 1 of `models` needs one `model`"),
        ("model: m\nmodels: [a]", "name every model there"),
        ("models: [a, {model: b, port: 1}]", "model 'b': --port is for the whole server"),
        ("models: [a, {model: b, pp: 2}]", "model 'b': --pipeline-parallel-size is not supported"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_file_gets_one_line_that_says_where(read_file, text, message):
    assert re.fullmatch(f"jaxllm: error: .*{message}.*\n", read_file(text))


def test_a_missing_file_is_named(read):
    assert re.search("--config nowhere.yaml: .*No such file", read("m --config nowhere.yaml"))


def test_every_models_options_are_checked_before_any_loads(tmp_path, capsys):
    (tmp_path / "c.yaml").write_text("models: [{model: a, max-num-seqs: 0}, ./nowhere]")
    assert main(["serve", "--config", str(tmp_path / "c.yaml")]) == 1
    assert "model 'a': max_num_seqs must be" in capsys.readouterr().err


MTP = {"method": "mtp", "num_speculative_tokens": 3}
DRAFT = {"model": "1", "num_speculative_tokens": 3}


@pytest.mark.parametrize(
    ("line", "config"),
    [
        ("""--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'""", MTP),
        ("--speculative_config.method mtp --speculative-config.num_speculative_tokens=3", MTP),
        ("-sc.method mtp --spec-tokens 3", MTP),
        ("--spec-method mtp --spec-tokens 3", MTP),
        ("--speculative-model 1 --num-speculative-tokens 3", DRAFT),
    ],
)
def test_each_spelling_of_a_draft(read, caplog, line, config):
    [spec], _ = read(f"m {line}")
    assert (spec.engine_keywords["speculative_config"], caplog.messages) == (config, [])


def test_each_model_of_a_file_may_have_its_own_draft(read_file):
    specs, _ = read_file(
        "speculative-config: {method: mtp, num_speculative_tokens: 3}\n"
        "models: [a, {model: b, speculative-config.model: '\"1\"', spec-tokens: 3}]"
    )
    assert [spec.engine_keywords["speculative_config"] for spec in specs] == [MTP, DRAFT]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--speculative-config.method suffix", "the method in speculative_config must be"),
        ("""-sc '{"method": "mtp", "token": "secret"}'""", "has no field 'token'"),
        ("--speculative-config {method:mtp}", "a JSON object"),
        ("--num-speculative-tokens 3", "needs a method or a model"),
    ],
)
def test_a_server_starts_without_a_draft_that_it_cannot_use(read, caplog, flag, cause):
    assert read(f"m {flag}") == read("m")
    [line] = caplog.messages
    assert line.startswith("speculative decoding is off")
    assert cause in line
    assert "secret" not in line
