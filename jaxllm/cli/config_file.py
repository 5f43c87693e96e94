"""Reads a YAML file whose keys are the flags of a command, as `vllm serve --config` does."""

import argparse
import json
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import yaml

from jaxllm.cli.flags import as_flag, join_dotted, json_value
from jaxllm.errors import InvalidArgumentError

Given = dict[str, Any]  # the values of the flags that were given, by their names

MODELS = "models"
_MAX_BYTES = 2**22
_MAX_JSON_PARTS = 2**16  # of one value. Aliases can make a small file stand for a huge one
_MAX_MODELS = 256
_REPEATED = ("model", "allowed_local_media_path")


class FlagReader(argparse.ArgumentParser):
    """It raises where a command line's parser exits."""

    def __init__(self, add_arguments: Callable[[argparse.ArgumentParser], None]) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        add_arguments(self)
        self.set_defaults(**dict.fromkeys(vars(self.parse_args([]))))
        self.actions = {flag: x for x in self._actions for flag in x.option_strings}

    def error(self, message: str) -> NoReturn:
        raise InvalidArgumentError(message)

    def read(self, words: list[str]) -> Given:
        values = vars(self.parse_args(join_dotted(words)))
        return {name: value for name, value in values.items() if value is not None}


def read_config(path: str, flags: FlagReader) -> tuple[Given, list[Given]]:
    """The flags at the top of the file, and those of each entry under `models`."""
    try:
        with Path(path).expanduser().open("rb") as file:
            if len(data := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
                raise ValueError(f"it is larger than {_MAX_BYTES:,} bytes")
        return _File(data, flags).read()
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        problem = f"{line}{error.problem}"
    except RecursionError:
        problem = "it is nested too deeply"
    except (OSError, RuntimeError, ValueError, yaml.YAMLError) as error:
        problem = " ".join(str(error).split())
    raise InvalidArgumentError(f"--config {path}: {problem}")


class _File:
    """It works on YAML's nodes, whose text is as written: a name such as 3.10 is not a number."""

    def __init__(self, data: bytes, flags: FlagReader) -> None:
        self._loader, self._flags = yaml.SafeLoader(data), flags

    def read(self) -> tuple[Given, list[Given]]:
        if (root := self._loader.get_single_node()) is None:
            return {}, []
        entries = self._entries(root)
        models = entries.pop(MODELS, None)
        if models is None:
            return self._given(entries), []
        if not (isinstance(models, yaml.SequenceNode) and 0 < len(models.value) <= _MAX_MODELS):
            _refuse(models, f"{MODELS} must be a list of 1 to {_MAX_MODELS} models")
        own = [{"model": x} if x.id == "scalar" else self._entries(x) for x in models.value]
        return self._given(entries), list(map(self._given, own))

    def _entries(self, node: yaml.Node) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode):
            _refuse(node, "expected flags with their values, such as `port: 8000`")
        seen = set()
        for key, _ in node.value:  # as where an entry lacks its dash, and would replace the last
            if (name := _text(key).lstrip("-").replace("_", "-")) in seen:
                _refuse(key, f"{name:.100} is given twice")
            seen.add(name)
        self._loader.flatten_mapping(node)  # which applies `<<`
        entries = {_text(key).lstrip("-"): value for key, value in node.value}
        # A template's unset variable leaves a null, which must not leave the server open.
        kept = ("api-key", "api_key")
        return {key: x for key, x in entries.items() if key in kept or not x.tag.endswith(":null")}

    def _given(self, entries: dict[str, yaml.Node]) -> Given:
        words = []
        for key, node in entries.items():
            try:
                self._flags.read(own := list(self._words(key, node)))
            except (InvalidArgumentError, TypeError) as error:
                _refuse(node, f"{key}: {error}")
            words += own
        return self._flags.read(words)

    def _words(self, key: str, node: yaml.Node) -> Iterator[str]:
        name, dot, inner = key.partition(".")
        actions, flag = self._flags.actions, as_flag(name)
        if not (action := actions.get(flag) or actions.get(flag := f"-{name}")):
            close = get_close_matches(f"--{name}", [*actions, f"--{MODELS}"], n=1)
            hint = "".join(f"; did you mean {x.lstrip('-')}?" for x in close)
            raise InvalidArgumentError(f"there is no such flag{hint}")
        if action.nargs == 0:
            if (is_on := self._loader.bool_values.get(str(node.value).lower())) is None:
                raise InvalidArgumentError("it must be true or false")
            yield flag if is_on else action.option_strings[flag == action.option_strings[0]]
        elif isinstance(node, yaml.ScalarNode):
            yield f"{flag}{dot}{inner}={_text(node)}"
        elif isinstance(node, yaml.MappingNode) or dot or action.type is json_value:
            yield f"{flag}{dot}{inner}={self._json(node)}"
        elif action.nargs == "+" or action.dest in _REPEATED:
            if not node.value and action.dest == "api_key":
                raise InvalidArgumentError("it needs at least one key")
            for item in node.value:
                is_object = action.dest == "lora_modules" and isinstance(item, yaml.MappingNode)
                yield f"{flag}={json.dumps(self._texts(item)) if is_object else _text(item)}"
        else:
            raise InvalidArgumentError("it takes one value, not a list")

    def _texts(self, node: yaml.MappingNode) -> dict[str, str]:
        self._loader.flatten_mapping(node)
        return {_text(key): _text(value) for key, value in node.value}

    def _json(self, node: yaml.Node) -> str:
        value = self._loader.construct_document(node)
        parts = list(islice(json.JSONEncoder(default=str).iterencode(value), _MAX_JSON_PARTS))
        if len(parts) == _MAX_JSON_PARTS or sum(map(len, parts)) > _MAX_BYTES:
            raise InvalidArgumentError("its value is too large")
        return "".join(parts)


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        _refuse(node, "expected a word or a number")
    return "" if node.tag.endswith(":null") else node.value


def _refuse(node: yaml.Node, problem: str) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
