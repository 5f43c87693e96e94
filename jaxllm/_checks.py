"""Checks of single values from users and config files. Each returns the value, normalised."""

import difflib
import math
import os
import reprlib
import sys
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from jaxllm.errors import InvalidArgumentError


class _BriefRepr(reprlib.Repr):
    """reprlib alone would sort all of a dict or set, and fail on a long integer."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 3

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, dict):
            x = dict(islice(x.items(), self.maxdict + 1))
        elif isinstance(x, set):
            x = set(islice(x, self.maxset + 1))
        elif isinstance(x, bytes):
            x = x[: self.maxother]
        elif isinstance(x, int) and x.bit_length() > 1024:
            return f"an integer of {x.bit_length():,} bits"
        return super().repr1(x, level)


def refuse(name: str, expected: str, value: object) -> NoReturn:
    raise InvalidArgumentError(f"{name} must be {expected}, got {_BriefRepr().repr(value)}")


def did_you_mean(name: str, known: Collection[str]) -> str:
    """The end of a message about an unknown name. It is empty if no known name is like it."""
    close = difflib.get_close_matches(name[:200], known, n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    if type(value) is int and low <= value and (high is None or value <= high):
        return value
    if getattr(value, "shape", None) == ():  # such as a trainer's step, from JAX or torch
        with suppress(TypeError, NotImplementedError):  # a tracer or a random key
            value = value.item()
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or value < low or (high is not None and value > high):
        limits = f"of at least {low}" if high is None else f"from {low} to {high}"
        refuse(name, f"an integer {limits}", value)
    return int(value)


def number(name: str, value: Any, low: float, high: float) -> float:
    if not _is_real(value) or not low <= value <= high:
        refuse(name, f"a number from {low} to {high}", value)
    value = float(value) if isinstance(value, np.floating) else value
    return float(max(-sys.float_info.max, min(value, sys.float_info.max)))


def positive(name: str, value: Any, high: float = math.inf) -> float:
    if not _is_real(value) or not 0 < value <= min(high, 1e300):
        limit = "" if high == math.inf else f" and at most {high}"
        refuse(name, f"a finite number above 0{limit}", value)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        refuse(name, "True or False", value)
    return bool(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        refuse(name, f"one of {', '.join(choices)}", value)
    return value


def path(name: str, value: Any) -> Path:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not text or not isinstance(text, str) or "\0" in text or "://" in text:
        refuse(name, "a local path", value)
    return Path(os.path.realpath(os.path.expanduser(text)))


def token_ids(name: str, values: Any, vocab_size: int = 2**31) -> list[int]:
    """Takes a list, or an array from NumPy, JAX or torch."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, list | tuple | range):
        refuse(name, "a list of token ids", values)
    if all(type(value) is int and 0 <= value < vocab_size for value in values):
        return list(values)
    return [integer(f"each of {name}", value, 0, vocab_size - 1) for value in values]


def _is_real(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
