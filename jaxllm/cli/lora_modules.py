"""Reads --lora-modules, and gives each adapter to its model."""

from collections.abc import Sequence
from dataclasses import replace

import jaxllm._checks as check
from jaxllm.cli.flags import json_or_text
from jaxllm.errors import InvalidArgumentError
from jaxllm.server.settings import MAX_ADAPTERS, AdapterSpec, ModelSpec, check_adapter_name

_FLAG = "--lora-modules"
_FORMS = """NAME=PATH, or JSON like {"name": ..., "path": ..., "base_model_name": ...}"""
_FIELDS = {"name", "path", "base_model_name", "is_3d_lora_weight"}  # the files tell the last


def with_adapters(
    models: list[ModelSpec], shared: Sequence[str], own: Sequence[Sequence[str]]
) -> list[ModelSpec]:
    """`own` has the words of each model's entry. Any model may be the base of a `shared` one."""
    listed = [(x, models) for x in shared]
    listed += [(x, [model]) for model, words in zip(models, own, strict=True) for x in words]
    if len(listed := [x for x in listed if x[0]]) > MAX_ADAPTERS:
        raise InvalidArgumentError(f"{_FLAG}: a server takes {MAX_ADAPTERS:,} adapters")
    taken = {name for model in models for name in model.names}
    by_model: dict[str, list[AdapterSpec]] = {model.names[0]: [] for model in models}
    for word, candidates in listed:
        name, path, base = _parse(word)
        if name in taken:
            raise InvalidArgumentError(f"{_FLAG}: {name!r} is the name of another adapter or model")
        taken.add(name)
        names = _base_of(name, base, candidates).names
        by_model[names[0]].append(AdapterSpec(name, path, base if base in names else names[0]))
    return [replace(model, adapters=by_model[model.names[0]]) for model in models]


def _parse(word: str) -> tuple[str, str, str]:
    name, _, path = word.partition("=")
    given = json_or_text(word) if word.lstrip().startswith("{") else {"name": name, "path": path}
    match given:
        case {"name": str(name), "path": str(path)} if path and given.keys() <= _FIELDS:
            if isinstance(base := given.get("base_model_name") or "", str):
                return check_adapter_name(f"a name in {_FLAG}", name), path, base
    check.refuse(f"each of {_FLAG}", _FORMS, word)


def _base_of(name: str, base: str, models: list[ModelSpec]) -> ModelSpec:
    """As in vLLM, a lone model takes an adapter whatever `base_model_name` says."""
    if len(models) > 1 and base:
        models = [x for x in models if base in x.names] or [x for x in models if x.source == base]
        if not models:
            raise InvalidArgumentError(f"{_FLAG}: {name!r} names {base!r}, which is not served")
    if not (able := [x for x in models if x.engine_keywords.get("enable_lora")]):
        raise InvalidArgumentError(f"{_FLAG}: {name!r} needs a model with --enable-lora")
    if len(able) > 1:
        raise InvalidArgumentError(
            f"{_FLAG}: several models could take {name!r}. Give it a base_model_name, or list it "
            "in its model's entry of a config file"
        )
    return able[0]
