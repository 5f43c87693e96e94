"""Schemas of the kinds that agents send: made by pydantic, and written as zod writes them."""

import datetime
import enum
import pathlib
import re
import uuid
from typing import Annotated, Literal

import pydantic


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    is_green: bool


class Fork(pydantic.BaseModel):
    kind: Literal["fork"] = "fork"
    left: Annotated["Leaf | Fork", pydantic.Field(discriminator="kind")] | None = None


class Chain(pydantic.BaseModel):
    rest: "Chain | None"


_FIELDS = {
    "set": (set[bool], ...),
    "enum_keys": (dict[Colour, bool], ...),
    "int_enum_keys": (dict[Level, bool], ...),
    "literal_keys": (dict[Literal["a", "b"], Colour], ...),
    "uuid_keys": (dict[uuid.UUID, bool], ...),
    "uuid4": (pydantic.UUID4, ...),
    "path": (pathlib.Path, ...),
    "bytes": (bytes, ...),
    "base64": (pydantic.Base64Bytes, ...),
    "secret": (pydantic.SecretStr, ...),
    "address": (pydantic.IPvAnyAddress, ...),
    "duration": (datetime.timedelta, ...),
    "tuple": (tuple[bool, Colour], ...),
    "tagged": (Annotated[Leaf | Fork, pydantic.Field(discriminator="kind")], ...),
    "number_choice": (Literal[1, 2], 2),
    "null_choice": (Literal["a", None], None),
    "tagged_default": (
        Annotated[Leaf | Fork, pydantic.Field(discriminator="kind")],
        Leaf(is_green=True),
    ),
    "look_ahead": (Annotated[str, pydantic.Field(pattern=re.compile(r"^(?!-)"))], ...),
}
MODELS = {name: pydantic.create_model(name, field=field) for name, field in _FIELDS.items()}
MODELS["recursive"] = Chain

_FLAG = {"type": "boolean"}
_DRAFT_7 = "http://json-schema.org/draft-07/schema#"
_DRAFT_2020 = "https://json-schema.org/draft/2020-12/schema"


def _object(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


# Version 3, through zod-to-json-schema.
_ZOD_3 = {
    "tuple": {"type": "array", "minItems": 2, "maxItems": 2, "items": [_FLAG, {"type": "null"}]},
    "optional_items": {"type": "array", "items": {"anyOf": [{"not": {}}, _FLAG]}},
    "nullable": {"type": ["boolean", "null"], "default": None, "description": "A flag."},
    "any": {},
    "reused": _object(
        a={"type": "object", "additionalProperties": _FLAG, "propertyNames": {"enum": ["x"]}},
        b={"$ref": "#/properties/field/properties/a/additionalProperties"},
    ),
}
_ZOD_4 = {
    "record": {
        "type": "object",
        "propertyNames": {"type": "string"},
        "additionalProperties": _FLAG,
    },
    "enum_record": {
        "type": "object",
        "propertyNames": {"type": "string", "enum": ["a", "b"]},
        "additionalProperties": _FLAG,
        "required": ["a", "b"],
    },
    "tuple": {"type": "array", "prefixItems": [_FLAG], "items": False, "minItems": 1},
    "nanoid": {"type": "string", "format": "nanoid", "pattern": "^[a-zA-Z0-9_-]{21}$"},
    "duration": {"type": "string", "format": "duration", "pattern": r"^P(?=\d|T\d).+$"},
    "float32": {"type": "number", "minimum": -3.4028234663852886e38, "maximum": 3.4e38},
    "tagged": {
        "default": {"k": "a"},
        "oneOf": [_object(k={"type": "string", "const": x}) for x in "ab"],
    },
    "recursive": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
}
SCHEMAS = {
    **{name: model.model_json_schema() for name, model in MODELS.items()},
    **{f"zod3_{k}": _object(field=x) | {"$schema": _DRAFT_7} for k, x in _ZOD_3.items()},
    **{f"zod4_{k}": {"$schema": _DRAFT_2020} | _object(field=x) for k, x in _ZOD_4.items()},
    "true": _object(field=True),
    "keyword_names": _object(items=_FLAG, type=_FLAG, properties=_FLAG, format=_FLAG, pop=_FLAG),
}
