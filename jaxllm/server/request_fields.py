"""The fields that every generating route takes. These check types; the engine checks ranges."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, SkipValidation

from jaxllm.server.transport.bodies import ForModel
from jaxllm.server.transport.replies import ApiError

# pydantic would build an error for every item of a long list, holding the GIL. So these stop at
# the first, and what has `SkipValidation` is checked later, in Python.
JsonObject = dict[str, Any]
JsonObjects = Annotated[list[JsonObject], Field(fail_fast=True)]

# For each field that we lack, the values beside null that ask for nothing.
Defaults = Mapping[str, tuple[Any, ...]]
OFF: tuple[Any, ...] = (False, "", [])  # {} and 0 ask for something
EMPTY: tuple[Any, ...] = (*OFF, {})


def _is_among(value: Any, values: tuple[Any, ...]) -> bool:
    return any(type(value) is type(other) and value == other for other in values)


_OFF_AS_NULL = BeforeValidator(lambda value: None if _is_among(value, OFF) else value)


class Queued(ForModel):
    cache_salt: Annotated[str | None, _OFF_AS_NULL] = None
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None


class Sampling(Queued):
    """All but `stream` have the names of `SamplingParams`. Null takes the model's default."""

    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: SkipValidation[str | list[str] | None] = None
    stop_token_ids: SkipValidation[list[int] | None] = None
    ignore_eos: bool | None = None
    logit_bias: SkipValidation[dict[str, float] | None] = None
    bad_words: Annotated[SkipValidation[list[str] | None], _OFF_AS_NULL] = None
    allowed_token_ids: Annotated[SkipValidation[list[int] | None], _OFF_AS_NULL] = None
    thinking_token_budget: Annotated[int | None, _OFF_AS_NULL] = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None

    def sampling(self) -> dict[str, Any]:
        given = {name: x for name in _SAMPLING_FIELDS if (x := getattr(self, name)) is not None}
        if given.get("stop") == "":
            del given["stop"]
        return given


_SAMPLING_FIELDS = Sampling.model_fields.keys() - {"stream", *Queued.model_fields}


def refuse_fields(body: BaseModel, fields: Defaults) -> None:
    """For fields that would change the reply, and that we lack."""
    extra = body.model_extra or {}
    for name, defaults in fields.items():
        if not _is_among(extra.get(name), (None, *defaults)):
            raise ApiError(400, f"{name} is not supported", name)
