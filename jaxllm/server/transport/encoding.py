"""Encodes JSON whole or a block at a time, so that a large reply never exists all at once.

An iterator stands for an array of small items, which are made only as they are encoded.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

BLOCK_BYTES = 2**18
_BATCH_ITEMS = 64  # of an iterator's, each of which may be a token's 21 logprobs
_BATCH_SCALARS = 4096


@dataclass
class Each:
    """An array whose items may be large."""

    items: Iterable[Any]


@dataclass
class Text:
    """A string, from its parts."""

    parts: Iterable[str]


@dataclass
class Repeated:
    """A value that a reply holds many times, and that is encoded once."""

    value: Any

    @cached_property
    def pieces(self) -> list[str]:
        return list(_pieces(self.value))


def _plain(value: Any) -> Any:
    if isinstance(value, Text):
        return "".join(value.parts)
    if isinstance(value, Repeated):
        return value.value
    return list(value.items if isinstance(value, Each) else value)


# ASCII only, since a client's text may hold half of a surrogate pair.
encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_plain).encode


def encode_in_blocks(value: Any) -> Iterator[str]:
    """The first is all of it, if it is shorter than `BLOCK_BYTES`."""
    block, size = [], 0
    for piece in _pieces(value):
        block.append(piece)
        if (size := size + len(piece)) >= BLOCK_BYTES:
            yield "".join(block)
            block, size = [], 0
    if block:
        yield "".join(block)


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{encode(str(key))}:"
            yield from _pieces(item)
        yield "}"
    elif isinstance(value, str | Text):
        yield '"'
        for part in [value] if isinstance(value, str) else value.parts:
            for start in range(0, len(part), BLOCK_BYTES):
                yield encode(part[start : start + BLOCK_BYTES])[1:-1]
        yield '"'
    elif isinstance(value, Repeated):
        yield from value.pieces
    elif isinstance(value, Each | Iterator | list):
        yield "["
        for index, pieces in enumerate(_array_parts(value)):
            yield "," if index else ""
            yield from pieces
        yield "]"
    else:
        yield encode(value)


def _array_parts(array: Each | Iterator[Any] | list[Any]) -> Iterator[Iterable[str]]:
    if isinstance(array, Each):
        yield from map(_pieces, array.items)
        return
    if isinstance(array, list) and array and isinstance(array[0], dict):
        yield from map(_pieces, array)
        return
    items, count = iter(array), 1
    while batch := list(islice(items, count)):
        yield [encode(batch)[1:-1]]
        count = _BATCH_SCALARS if isinstance(batch[-1], int | float) else _BATCH_ITEMS
