"""Serve models over HTTP, with the routes of OpenAI and vLLM."""

import argparse
import math
import os
from dataclasses import fields
from typing import Any

import jaxllm._checks as check
from jaxllm.cli.flags import add_engine_flags, add_flag, engine_keywords
from jaxllm.errors import InvalidArgumentError, JaxLLMError
from jaxllm.server.settings import Settings
from jaxllm.text.parsers.parser import REASONING_PARSERS, TOOL_PARSERS

INSTALL_SERVER = 'pip install fastapi prometheus-client "uvicorn[standard]"'

_FLAGS: dict[str, tuple[Any, str]] = {
    "weights_dir": (str, "the folder under which /update_weights may read"),
    "enable_auto_tool_choice": (bool, "let the model choose tools; needs --tool-call-parser"),
    "enable_log_requests": (bool, "log each prompt"),
    "max_log_len": (int, "the most characters or token ids of a prompt to log"),
    "max_body_bytes": (int, "the largest request body"),
    "max_queued_samples": (int, "the most samples running or waiting, over all requests"),
    "max_awake_models": (int, "the most models awake at once, if fewer than memory allows"),
    "idle_sleep_seconds": (float, "put a model to sleep after this long without requests"),
    "switch_timeout": (float, "seconds that requests get to finish before another model's turn"),
    "shutdown_timeout": (float, "seconds that requests get to finish after SIGTERM"),
    "warm_up": (bool, "compile everything before serving (default: on a GPU)"),
    "skip_tokenizer_init": (bool, "work with token ids only"),
    "use_tqdm_on_load": (bool, "progress bars for loading and compiling"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "first_model", metavar="MODEL", nargs="?", help="a hub id, folder or GGUF file"
    )
    add_flag(parser, "model", str, "in place of MODEL; repeat it for several", action="append")
    add_flag(parser, "host", str, "the address to listen on", default="127.0.0.1")
    add_flag(parser, "port", int, "0 picks a free one (default: 8000)", default=8000)
    listed: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add_flag(parser, "api_key", str, "keys that clients may use; or set JAXLLM_API_KEY", **listed)
    add_flag(parser, "served_model_name", str, "names for one model, or one for each", **listed)
    add_flag(parser, "reasoning_parser", str, "splits reasoning off", choices=REASONING_PARSERS)
    add_flag(parser, "tool_call_parser", str, "finds calls of tools", choices=TOOL_PARSERS)
    for name, (kind, text) in _FLAGS.items():
        add_flag(parser, name, kind, text)
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    names_of, settings = _names_of_models(arguments), _settings(arguments)
    address = arguments.host, check.integer("--port", arguments.port, 0, 65535)
    keywords = engine_keywords(arguments)
    keywords["skip_tokenizer_init"] = arguments.skip_tokenizer_init
    keywords["use_tqdm_on_load"] = arguments.use_tqdm_on_load
    try:
        from jaxllm.server.process import serve
    except ModuleNotFoundError as error:
        advice = f"Install the server extra: {INSTALL_SERVER}"
        raise JaxLLMError(f"{error.name} is missing. {advice}") from None
    serve(names_of, address, keywords, settings, arguments.warm_up)


def _names_of_models(arguments: argparse.Namespace) -> list[tuple[str, list[str]]]:
    if arguments.first_model and arguments.model:
        # As in `--model M --trust-remote-code true`, where it would pass for a second model.
        raise InvalidArgumentError(
            f"unexpected word {arguments.first_model!r}; with --model, name every model by --model"
        )
    sources = arguments.model or [arguments.first_model]
    if sources == [None]:
        greedy = "--served-model-name" if arguments.served_model_name else "--api-key"
        hint = f". Put it before {greedy}, which takes every word that follows"
        has_list = bool(arguments.served_model_name or arguments.api_key)
        raise InvalidArgumentError("name a model: jaxllm serve MODEL" + hint * has_list)
    names = arguments.served_model_name or sources
    if len(set(names)) < len(names) or len(sources) not in (1, len(names)):
        check.refuse("--served-model-name", "a different name for each model", names)
    if len(sources) == 1:
        return [(sources[0], names)]
    return [(source, [name]) for source, name in zip(sources, names, strict=True)]


def _settings(arguments: argparse.Namespace) -> Settings:
    values = {field.name: getattr(arguments, field.name, None) for field in fields(Settings)}
    given = {name: value for name, value in values.items() if value is not None}
    for name, value in given.items():
        flag = "--" + name.replace("_", "-")
        if name in ("max_log_len", "switch_timeout", "shutdown_timeout"):
            check.number(flag, value, 0, 2**31)
        elif name.startswith(("max_", "idle_")):
            check.positive(flag, value, math.inf)
    if arguments.enable_auto_tool_choice and not arguments.tool_call_parser:
        raise InvalidArgumentError("--enable-auto-tool-choice needs --tool-call-parser")
    if arguments.weights_dir is not None:
        given["weights_dir"] = check.path("--weights-dir", arguments.weights_dir)
        if not (arguments.enable_sleep_mode and os.path.isdir(given["weights_dir"])):
            raise InvalidArgumentError("--weights-dir needs a folder, and --enable-sleep-mode")
    from_environment = os.environ.get("JAXLLM_API_KEY") or os.environ.get("VLLM_API_KEY")
    keys = arguments.api_key or ([from_environment] if from_environment else [])
    if not all(key.strip() for key in keys):  # an unset variable must not leave the server open
        raise InvalidArgumentError("--api-key is empty")
    return Settings(**given, api_keys=tuple(key.strip() for key in keys))
