"""Lists jaxllm's public interface, one fact to a line.

To record a release, check it out, start `jaxllm serve checkpoints/format-1 --enable-sleep-mode`,
and run `python tests/support/interface.py http://127.0.0.1:8000 > tests/api/released/COMMIT.txt`.
"""

import argparse
import dataclasses
import enum
import inspect
import json
import re
import sys
from contextlib import suppress
from unittest import mock

import httpx2

import jaxllm
from jaxllm import cli
from jaxllm.engine import options
from jaxllm.engine.options.other_keywords import IGNORED
from jaxllm.engine.planning import memory

_PROTOCOLS = ("__call__", "__enter__", "__exit__", "__aenter__", "__aexit__")
_GENERATION = {"max_tokens": 2, "temperature": 0, "ignore_eos": True, "prompt_logprobs": 1}
_GENERATION |= {"return_token_ids": True, "return_weight_versions": True}
_CHAT = _GENERATION | {"messages": [{"role": "user", "content": "a"}]}
_CHAT |= {"logprobs": True, "top_logprobs": 1}
_COMPLETION = _GENERATION | {"prompt": "ab", "logprobs": 1}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_CALLS = [
    *(("POST /v1/chat/completions", _CHAT | more) for more in ({}, _STREAM, {"n": 0})),
    *(("POST /v1/completions", _COMPLETION | more) for more in ({}, _STREAM)),
    ("POST /tokenize", {"prompt": "a", "return_token_strs": True}),
    ("POST /detokenize", {"tokens": [1]}),
    *((f"GET /{x}", None) for x in ("v1/models", "version", "load", "is_sleeping", "weight_info")),
    *((f"POST /{x}", None) for x in ("reset_prefix_cache", "sleep", "wake_up")),
]
_KEYED_BY_DATA = ("top_logprobs[]", "prompt_logprobs[]", "reports")


def python_facts():
    for name in jaxllm.__all__:
        value = getattr(jaxllm, name)
        yield f"jaxllm.{name}"
        if not inspect.isclass(value):
            yield from _signature(name, value)
        elif issubclass(value, enum.Enum):
            yield from (f"{name}.{member.name} = {member.value!r}" for member in value)
        elif issubclass(value, Exception):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
        else:
            yield from _members(name, value)
    keywords = {x.name: x.default for x in dataclasses.fields(options.EngineOptions)}
    keywords["gpu_memory_utilization"] = memory._DEFAULT_UTILIZATION  # what its None stands for
    keywords |= {name: default for name, (default, _) in IGNORED.items()}
    yield from (f"LLM takes {x}={default!r}" for x, default in keywords.items() if x[0] != "_")


def command_facts():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", lambda parser, _: parser):
        parser = cli.parse([])
    return _flags("jaxllm", parser)


def http_facts(http):
    """`http` is a client of a server with one model, and with the routes of sleep."""
    schema = http.get("/openapi.json").json()
    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            yield (route := f"{method.upper()} {path}")
            yield from (f"{route} takes ?{x['name']}" for x in operation.get("parameters", ()))
            with suppress(KeyError):  # it takes no body
                body = operation["requestBody"]["content"]["application/json"]["schema"]
                if "$ref" in body:
                    body = schema["components"]["schemas"][body["$ref"].rpartition("/")[2]]
                yield f"{route} requires ({', '.join(sorted(body.get('required', ())))})"
                yield from (f"{route} takes {name}" for name in body["properties"])
    for route, body in _CALLS:
        reply = http.request(*route.split(), json=body)
        events = re.findall(r"^data: (\{.*)", reply.text, re.MULTILINE)
        verb = "streams" if events else f"replies {reply.status_code}"
        for text in events or [reply.text]:
            yield from (f"{route} {verb} {field}" for field in _fields("", json.loads(text)))
    series = re.findall(r"^# TYPE (vllm:.*)", http.get("/metrics").text, re.MULTILINE)
    yield from (f"GET /metrics has {name_and_type}" for name_and_type in series)


def _members(name, kind):
    yield from _signature(name, kind)
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{x.name}" for x in dataclasses.fields(kind) if x.name[0] != "_")
    for member, value in inspect.getmembers(kind):
        if member[0] != "_" or member in _PROTOCOLS:
            yield f"{name}.{member}"
            if inspect.isfunction(value):
                yield from _signature(f"{name}.{member}", value)


def _signature(name, function):
    parameters = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    yield f"{name} is {'async' if inspect.iscoroutinefunction(function) else 'plain'}"
    yield f"{name} requires ({', '.join(x.name for x in named if x.default is x.empty)})"
    for index, parameter in enumerate(named):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name} takes {parameter.name}{default}"
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at position {index}"


def _flags(command, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _flags(f"{command} {name}", subparser)
            continue
        values = {None: " VALUE", 0: "", "?": " [VALUE]", "+": " VALUE..."}[action.nargs]
        for flag in action.option_strings:
            yield f"{command} {flag}{values}"
            yield from (f"{command} {flag} {choice}" for choice in action.choices or ())
        if not action.option_strings:
            yield f"{command} takes {(action.metavar or action.dest).upper()}"
        elif action.default not in (None, argparse.SUPPRESS):
            yield f"{command} {action.option_strings[0]} is {action.default!r} by default"


def _fields(path, value):
    if isinstance(value, dict):
        is_data = path.endswith(_KEYED_BY_DATA) and "token" not in value
        for key, item in value.items():
            yield from _fields(f"{path}.{'*' if is_data else key}", item)
    elif isinstance(value, list) and value:
        for item in value:
            yield from _fields(f"{path}[]", item)
    else:  # whether a streamed field is ever null depends on how tokens fall into events
        yield from [path] if value is None else [path, f"{path}: {type(value).__name__}"]


if __name__ == "__main__":
    with httpx2.Client(base_url=sys.argv[1], timeout=600, trust_env=False) as client:
        print(*sorted({*python_facts(), *command_facts(), *http_facts(client)}), sep="\n")
