"""Serve models over HTTP, with the routes of OpenAI, Anthropic and vLLM."""

import argparse
import math
import os
import sys
from dataclasses import fields
from typing import Any

import jaxllm._checks as check
from jaxllm.cli.config_file import MODELS, FlagReader, Given, read_config
from jaxllm.cli.flags import (
    ENGINE_FLAGS,
    LISTED,
    Kind,
    add_engine_flags,
    add_flag,
    as_flag,
    json_value,
    size,
)
from jaxllm.cli.lora_modules import with_adapters
from jaxllm.cli.vllm_flags import (
    add_vllm_flags,
    own_model_flags,
    with_optional_draft,
    with_replica_layout,
    without_vllm_flags,
)
from jaxllm.errors import InvalidArgumentError, JaxLLMError
from jaxllm.files.storage.hub import hub_settings
from jaxllm.server.logs import about_model, set_up_logging
from jaxllm.server.settings import ModelSettings, ModelSpec, Settings
from jaxllm.text.parsers.choice import REASONING_NAMES, TOOL_NAMES

INSTALL_SERVER = 'pip install fastapi prometheus-client "uvicorn[standard]"'

_LEVELS = ("critical", "error", "warning", "info", "debug")
_AUTO = "default: auto, but for chat completions only with a bare --enable-auto-tool-choice"
_MODEL_FLAGS: dict[str, tuple[Kind, str]] = {
    "served_model_name": (str, "names for one model, or one for each (default: MODEL)"),
    "lora_modules": (str, "adapters to serve, each as NAME=PATH or as a JSON object"),
    "enable_auto_tool_choice": (bool, "let the model choose tools in chat completions too"),
    "reasoning_parser": (str, f"splits reasoning off ({_AUTO})"),
    "tool_call_parser": (str, f"finds calls of tools ({_AUTO})"),
    "exclude_tools_when_tool_choice_none": (bool, "show no tools to a model that may call none"),
    "default_chat_template_kwargs": (json_value, "a JSON object of the chat template's variables"),
    "enable_force_include_usage": (bool, "put the usage into each event of a completion"),
    "return_tokens_as_token_ids": (bool, "name tokens by their ids in logprobs"),
    "routed_experts_format": (str, "whose encoding of routed experts replies have"),
    "warm_up": (bool, "compile ahead, so that no request waits for it (default: on a GPU)"),
    "skip_tokenizer_init": (bool, "work with token ids only (default: off)"),
    "use_tqdm_on_load": (bool, "progress bars for loading and compiling (default: on a terminal)"),
}
_SERVER_FLAGS: dict[str, dict[str, tuple[Kind, str]]] = {
    "network": {
        "host": (str, "the address to listen on"),
        "port": (int, "0 picks a free one"),
        "root_path": (str, "the prefix under which a proxy offers this server"),
        "api_key": (str, "keys that clients must use (default: JAXLLM_API_KEY, or else no key)"),
        "metrics_without_key": (bool, "let anyone read /metrics and /ping"),
        "ssl_certfile": (str, "serve HTTPS with this certificate, in PEM"),
        "ssl_keyfile": (str, "the certificate's private key, if it is in another file"),
        "ssl_ca_certs": (str, "the authorities that sign clients' certificates"),
        "ssl_cert_reqs": (int, "2 requires a client's certificate, and 1 checks one if it comes"),
        "ssl_ciphers": (str, "a list of ciphers, as OpenSSL spells it"),
        "allowed_origins": (
            json_value,
            "a JSON list of origins whose pages may call (default: none)",
        ),
        "allowed_methods": (json_value, "a JSON list of the methods that they may use"),
        "allowed_headers": (json_value, "a JSON list of the headers that they may send"),
        "allow_credentials": (bool, "let them send cookies"),
    },
    "files": {
        "download_dir": (str, "where models from the hub are kept (default: HF_HUB_CACHE)"),
        "hf_token": (str, "for a gated or private model (default: HF_TOKEN)"),
        "weights_dir": (str, "the folder under which updates and adapters may be read"),
    },
    "log": {
        "log_level": (str.lower, "the least that is logged"),
        "uvicorn_log_level": (str.lower, "the same for HTTP; warning turns the access log off"),
        "disable_uvicorn_access_log": (bool, "log no line for each request"),
        "disable_access_log_for_endpoints": (str, "paths to leave out, such as /health,/metrics"),
        "disable_log_stats": (bool, "log no throughput"),
        "enable_log_requests": (bool, "log each prompt"),
        "max_log_len": (int, "the most characters or token ids of a prompt to log"),
    },
    "limits": {
        "max_body_bytes": (size, "the largest request body (default: 32M, or 128M with media)"),
        "max_stored_response_bytes": (size, "the memory for previous_response_id; 0 keeps none"),
        "max_queued_samples": (int, "the most samples running or waiting, over all requests"),
        "max_awake_models": (int, "the most models awake at once (default: all that fit)"),
        "idle_sleep_seconds": (float, "a model sleeps once this long unused (default: never)"),
        "switch_timeout": (float, "seconds that requests get before another model's turn"),
        "shutdown_timeout": (float, "seconds that requests get to finish after SIGTERM"),
    },
}
_PARSING: dict[str, dict[str, Any]] = {
    "host": {"default": Settings.host},
    "port": {"default": Settings.port},
    "api_key": LISTED,
    "served_model_name": LISTED,
    "lora_modules": LISTED,
    "hf_token": {"nargs": "?"},  # alone, vLLM's flag asks for what is the default here
    "reasoning_parser": {"choices": list(REASONING_NAMES)},
    "tool_call_parser": {"choices": list(TOOL_NAMES)},
    "routed_experts_format": {"choices": ("vllm", "prime-rl")},
    "log_level": {"choices": _LEVELS},
    "uvicorn_log_level": {"choices": (*_LEVELS, "trace")},
    "ssl_cert_reqs": {"choices": (0, 1, 2)},
}
_ENGINE_KEYWORDS = {*ENGINE_FLAGS, "skip_tokenizer_init", "use_tqdm_on_load", "_needs_draft"}
_PER_MODEL = {"model", *_MODEL_FLAGS, *ENGINE_FLAGS, *own_model_flags()} - {"enable_sleep_mode"}
_GREEDY = (
    *("served_model_name", "api_key", "lora_modules", "lora_target_modules"),
    "allowed_media_domains",
)
_MAY_BE_ZERO = ("max_log_len", "max_stored_response_bytes", "switch_timeout", "shutdown_timeout")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "jaxllm serve [MODEL] [flags]"
    parser.epilog = "Most other flags of `vllm serve` work too; see docs/moving-from-vllm.md."
    parser.add_argument(
        "first_model", metavar="MODEL", nargs="?", help="a hub id, folder or GGUF file"
    )
    add_flag(parser, "model", str, "in place of MODEL; repeat it for several", action="append")
    add_flag(parser, "config", str, f"a YAML file of flags; under `{MODELS}`, of each model's own")
    defaults = vars(Settings()) | vars(ModelSettings())
    for title, flags in ({"model": _MODEL_FLAGS} | _SERVER_FLAGS).items():
        group = parser.add_argument_group(title)
        for name, (kind, text) in flags.items():
            add_flag(group, name, kind, text, defaults.get(name), **_PARSING.get(name, {}))
    add_engine_flags(parser)
    add_vllm_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    shared, entries = _read(arguments.words)
    set_up_logging(shared.get("log_level", Settings.log_level))
    specs, settings = _plan(shared, entries)
    try:
        from jaxllm.server.process import serve
    except ModuleNotFoundError as error:
        advice = f"Install the server extra: {INSTALL_SERVER}"
        raise JaxLLMError(f"{error.name} is missing. {advice}") from None
    shows_progress = specs[0].engine_keywords["use_tqdm_on_load"]
    with hub_settings(shared.get("download_dir"), shared.get("hf_token"), shows_progress):
        serve(specs, settings)


def _read(words: list[str]) -> tuple[Given, list[Given]]:
    """The flags for all models, and each model's own. The command line wins over the file's top."""
    flags = FlagReader(add_arguments)
    if not (path := (given := flags.read(words)).pop("config", None)):
        return given, []
    shared, entries = read_config(path, flags)
    if "config" in shared:
        raise InvalidArgumentError(f"--config {path}: it may not name another file")
    if "first_model" in given:
        shared.pop("model", None)
    return shared | given, entries


def _plan(shared: Given, entries: list[Given]) -> tuple[list[ModelSpec], Settings]:
    shared = without_vllm_flags(shared)
    entries = _checked_entries(shared, entries) if entries else _entries_from_flags(shared)
    specs = [_spec(with_optional_draft(with_replica_layout(shared | entry))) for entry in entries]
    names = [name for spec in specs for name in spec.names]
    if len(set(names)) < len(names):
        check.refuse("--served-model-name", "a different name for each model", names)
    own = [entry.get("lora_modules", ()) for entry in entries]
    specs = with_adapters(specs, shared.get("lora_modules", ()), own)
    return specs, _settings(shared, any(x.engine_keywords.get("enable_lora") for x in specs))


def _checked_entries(shared: Given, entries: list[Given]) -> list[Given]:
    if shared.keys() & {"first_model", "model", "served_model_name"}:
        raise InvalidArgumentError(f"the config file has `{MODELS}`, so name every model there")
    checked = []
    for number, entry in enumerate(entries, 1):
        if len(entry.get("model", ())) != 1:
            raise InvalidArgumentError(f"entry {number} of `{MODELS}` needs one `model`")
        with about_model((entry.get("served_model_name") or entry["model"])[0]):
            checked.append(own := without_vllm_flags(entry))
            for name in own.keys() - _PER_MODEL:
                problem = f"is for the whole server, so it cannot stand under `{MODELS}`"
                raise InvalidArgumentError(f"{as_flag(name)} {problem}")
    return checked


def _entries_from_flags(given: Given) -> list[Given]:
    if "first_model" in given and "model" in given:
        # As in `--model M --trust-remote-code true`, where it would pass for a second model.
        raise InvalidArgumentError(
            f"unexpected word {given['first_model']!r}; with --model, name every model by --model"
        )
    sources = given.get("model") or [given.get("first_model")]
    names = given.get("served_model_name")
    if sources == [None]:
        greedy = [as_flag(name) for name in _GREEDY if name in given]
        hint = "".join(
            f". Put it before {x}, which takes every word that follows" for x in greedy[:1]
        )
        raise InvalidArgumentError(f"name a model: jaxllm serve MODEL{hint}")
    if len(sources) == 1:
        return [{"model": sources}]
    if names and len(names) != len(sources):
        check.refuse("--served-model-name", "a different name for each model", names)
    pairs = zip(sources, names or sources, strict=True)
    return [{"model": [source], "served_model_name": [name]} for source, name in pairs]


def _spec(given: Given) -> ModelSpec:
    [source] = given["model"]
    if not isinstance(variables := given.get("default_chat_template_kwargs", {}), dict):
        check.refuse("--default-chat-template-kwargs", "a JSON object", variables)
    keywords = {name: value for name, value in given.items() if name in _ENGINE_KEYWORDS}
    keywords.setdefault("use_tqdm_on_load", sys.stderr.isatty())
    names = given.get("served_model_name", [source])
    return ModelSpec(source, names, keywords, ModelSettings(**_fields(ModelSettings, given)))


def _fields(kind: type, given: Given) -> Given:
    return {field.name: given[field.name] for field in fields(kind) if field.name in given}


def _settings(flags: Given, takes_adapters: bool) -> Settings:
    given = _fields(Settings, flags)
    for name, value in given.items():
        flag = as_flag(name)
        if name in _MAY_BE_ZERO:
            check.number(flag, value, 0, 2**31 if "timeout" in name else math.inf)
        elif name.startswith(("max_", "idle_")):
            check.positive(flag, value, math.inf)
        elif name.startswith("allowed_"):
            if not (isinstance(value, list) and all(isinstance(x, str) for x in value)):
                check.refuse(flag, """a JSON list of strings, such as '["*"]'""", value)
            given[name] = tuple(value)
    check.integer("--port", given.get("port", 0), 0, 65535)
    if root := given.pop("root_path", "").strip("/"):
        given["root_path"] = f"/{root}"
    if "weights_dir" in given:
        given["weights_dir"] = check.path("--weights-dir", given["weights_dir"])
        is_used = given.get("enable_sleep_mode") or takes_adapters
        if not (is_used and os.path.isdir(given["weights_dir"])):
            raise InvalidArgumentError(
                "--weights-dir needs a folder, and --enable-sleep-mode or --enable-lora"
            )
    from_environment = os.environ.get("JAXLLM_API_KEY") or os.environ.get("VLLM_API_KEY")
    keys = flags.get("api_key") or ([from_environment] if from_environment else [])
    if not all(key.strip() for key in keys):  # an unset variable must not leave the server open
        raise InvalidArgumentError("--api-key is empty")
    return Settings(**given, api_keys=tuple(key.strip() for key in keys))
