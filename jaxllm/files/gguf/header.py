"""Parses a GGUF header: the metadata, and where each tensor lies.

The `gguf` package takes 16 s over a vocabulary of 131,072 tokens, and maps the file into memory.
"""

import os
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from jaxllm.errors import CheckpointError
from jaxllm.files.storage.local_files import open_regular, refuse_lfs_pointer, unreadable

MAGIC = b"GGUF"
PART_SUFFIX = re.compile(r"-\d{5}-of-(?!00000)(\d{5})\.gguf$")

_VERSIONS = (2, 3)  # alike, except that 3 may be big-endian
_MAX_HEADER_BYTES = 256 * 2**20
_MAX_AXES = 4
_STRING, _ARRAY = 8, 9
# By the id of a value's type, its code for `struct`.
_NUMBER_CODES = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_REQUIRED: Any = object()

_Value = TypeVar("_Value")
_Opener = Callable[[Path], BinaryIO]


@dataclass(frozen=True)
class TensorEntry:
    name: str
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of the file's
    type_id: int
    path: Path
    offset: int  # from the start of the file
    bytes_to_end: int


@dataclass(frozen=True)
class Header:
    paths: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]
    open_file: _Opener = open_regular

    def get(self, key: str, kind: type[_Value], default: Any = _REQUIRED) -> _Value:
        if key not in self.metadata:
            if default is _REQUIRED:
                raise self.error(f"lacks the metadata {key}")
            return default
        value = self.metadata[key]
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise self.error(f"has {key} = {value!r:.80}, which is not one {kind.__name__}")
        return value

    def get_list(self, key: str, kind: type[_Value], default: Any = _REQUIRED) -> list[_Value]:
        values = self.get(key, list, default)
        if values and type(values[0]) is not kind:  # an array has one type
            raise self.error(f"has a {key} that is not a list of {kind.__name__}")
        return values

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.paths[0]} {problem}")


def part_names(name: str) -> list[str]:
    """The names of all of a model's files, from the name of any one."""
    if not (suffix := PART_SUFFIX.search(name)):
        return [name]
    stem, count = name[: suffix.start()], suffix[1]
    return [f"{stem}-{index + 1:05}-of-{count}.gguf" for index in range(int(count))]


def read_header(path: Path, open_file: _Opener = open_regular) -> Header:
    """The header of a whole model. If that is in several files, `path` may be any of them."""
    given = _read_file(path, open_file)
    num_parts = given.get("split.count", int, 1)
    if num_parts <= 1:
        return given
    if len(names := part_names(path.name)) != num_parts:
        raise given.error(
            f"is one of {num_parts} parts, and the others can be found only if its name ends "
            f"like -00001-of-{num_parts:05}.gguf"
        )
    parts = []
    for index, name in enumerate(names):
        parts.append(given if name == path.name else _read_file(path.with_name(name), open_file))
        if parts[-1].get("split.no", int) != index:
            raise parts[-1].error(f"is not part {index + 1}, as its name says")
    tensors = {name: entry for part in parts for name, entry in part.tensors.items()}
    num_entries = sum(len(part.tensors) for part in parts)
    if not len(tensors) == num_entries == parts[0].get("split.tensors.count", int):
        raise given.error("and the parts beside it are not from one split")
    return Header([part.paths[0] for part in parts], parts[0].metadata, tensors, open_file)


def _read_file(path: Path, open_file: _Opener) -> Header:
    try:
        with open_file(path) as file:
            return _parse(Header([path], {}, {}, open_file), file)
    except OSError as error:
        raise unreadable(path, error) from error


def _parse(header: Header, file: BinaryIO) -> Header:
    [path], size = header.paths, file.seek(0, os.SEEK_END)
    file.seek(0)
    if (start := file.read(len(MAGIC))) != MAGIC:
        refuse_lfs_pointer(path, start + file.read(40))
        raise header.error("is not a GGUF file")
    cursor = _Cursor(header, file, size)
    if (version := cursor.number("I")) not in _VERSIONS:
        if version and not version & 0xFFFF:
            raise header.error("is big-endian; only little-endian GGUF files are supported")
        raise header.error(f"has GGUF version {version}; only versions 2 and 3 are supported")
    num_tensors, num_keys = cursor.numbers("Q", 2)
    for _ in range(num_keys):
        key = cursor.string()
        if key in header.metadata:
            raise header.error(f"is damaged: it has the metadata {key!r:.80} twice")
        header.metadata[key] = cursor.value()
    listed = {}
    for _ in range(num_tensors):
        name, num_axes = cursor.string(), cursor.number("I")
        if name in listed or not 1 <= num_axes <= _MAX_AXES:
            raise header.error(f"is damaged at the entry of tensor {name!r:.80}")
        listed[name] = cursor.numbers("Q", num_axes)[::-1], cursor.number("I"), cursor.number("Q")
    if (alignment := header.get("general.alignment", int, 32)) < 1:
        raise header.error(f"is damaged: its alignment is {alignment}")
    data_start = file.tell() + -file.tell() % alignment
    for name, (shape, type_id, relative) in listed.items():
        offset = data_start + relative
        header.tensors[name] = TensorEntry(name, shape, type_id, path, offset, size - offset)
    return header


class _Cursor:
    """Checks every length before using it, since a damaged one may be astronomical."""

    def __init__(self, header: Header, file: BinaryIO, size: int) -> None:
        self._header, self._file = header, file
        self._bytes_left = min(size, _MAX_HEADER_BYTES) - file.tell()

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self._take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def value(self) -> Any:
        if (type_id := self.number("I")) == _ARRAY:
            return self._values(self.number("I"), self.number("Q"))
        return self._values(type_id, 1)[0]

    def _values(self, type_id: int, count: int) -> list[Any]:
        if type_id == _STRING:
            return [self.string() for _ in range(count)]
        if type_id not in _NUMBER_CODES:
            raise self._header.error(f"is damaged, or has metadata of the unknown type {type_id}")
        return list(self.numbers(_NUMBER_CODES[type_id], count))

    def _take(self, num_bytes: int) -> bytes:
        self._bytes_left -= num_bytes
        if self._bytes_left < 0 or len(data := self._file.read(num_bytes)) < num_bytes:
            raise self._header.error("is incomplete or damaged: its header does not end")
        return data
