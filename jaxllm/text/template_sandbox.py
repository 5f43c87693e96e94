"""Runs Jinja templates as transformers does, within limits of time and size."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxllm.errors import InvalidArgumentError

# Some published templates are quadratic in the messages, and some repeat a variable for each.
_MAX_SECONDS = 10.0
_MAX_CHARACTERS = 2**26
_STEPS_PER_CHECK = 64
_DICT_ATTRIBUTES = frozenset(dir(dict))


class TemplateRefusedError(InvalidArgumentError):
    """Unlike a limit, this may not hold for the same conversation in another shape."""


@dataclass
class _Clock:
    deadline: float
    num_steps: int = 0


_clock: ContextVar[_Clock] = ContextVar("template clock")


@contextmanager
def time_limit() -> Iterator[None]:
    """All templates that run inside the outermost of these share one allowance of CPU time."""
    token = _clock.set(_clock.get(_Clock(time.thread_time() + _MAX_SECONDS)))
    try:
        yield
    finally:
        _clock.reset(token)


def run_template(template: str, context: Mapping[str, Any]) -> str:
    compiled = compile_template(template)
    try:
        with time_limit():
            return _join(compiled.generate(context))
    except InvalidArgumentError:
        raise
    except Exception as error:  # a template can raise anything that Python can
        message = f"the chat template refused the messages: {error!s:.1000}"
        raise TemplateRefusedError(message) from error


@lru_cache(maxsize=32)
def compile_template(template: str) -> jinja2.Template:
    """The environment offers what templates written for transformers rely on."""
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters.update(tojson=_to_json, _count_step=_count_step)
    environment.globals.update(raise_exception=_raise, strftime_now=_format_now)
    try:
        tree = environment.parse(template)
        for loop in list(tree.find_all(nodes.For)):
            _end_search_early(loop)
            step = nodes.Filter(nodes.Const(None), "_count_step", [], [], None, None)
            loop.body.insert(0, nodes.ExprStmt(step))
        tree.set_lineno(1).set_environment(environment)
        return environment.from_string(tree)
    except Exception as error:  # Python compiles it in the end, with limits of its own
        line = getattr(error, "lineno", "?")
        raise InvalidArgumentError(
            f"the chat template is invalid at line {line}: {error}"
        ) from None


def _end_search_early(loop: nodes.For) -> None:
    """Templates do without `break`, so a search runs on over all later messages with a flag set.

    Once a turn of such a loop can have no effect, neither can the remaining ones.
    """
    match loop:
        case nodes.For(body=[nodes.If() as branch], else_=[]):
            pass
        case _:
            return
    match branch:
        case nodes.If(test=nodes.Not(node=flag), elif_=[], else_=[]) if _is_flag(flag, loop):
            branch.else_ = [nodes.Break()]
        case nodes.If(test=flag, body=[]) if _is_flag(flag, loop):
            branch.body = [nodes.Break()]
        case nodes.If(
            body=[nodes.Assign(target=nodes.NSRef(), node=nodes.Const())], elif_=[], else_=[]
        ):
            branch.body.append(nodes.Break())


def _is_flag(test: nodes.Node, loop: nodes.For) -> bool:
    match test:
        case nodes.Getattr(node=nodes.Name(name=name)):
            own = [loop.target, *loop.target.find_all(nodes.Name)]
            return name not in ("loop", *(x.name for x in own if isinstance(x, nodes.Name)))
    return False


@jinja2.pass_context  # which keeps Jinja from evaluating it once, as it compiles
def _count_step(*_: Any) -> None:
    clock = _clock.get()
    clock.num_steps += 1
    if not clock.num_steps % _STEPS_PER_CHECK and time.thread_time() > clock.deadline:
        raise InvalidArgumentError(
            f"the chat template takes over {_MAX_SECONDS:g} s; send fewer messages or tools"
        )


def _join(pieces: Iterable[str]) -> str:
    kept, length = [], 0
    for piece in pieces:
        _count_step()
        kept.append(piece)
        if (length := length + len(piece)) > _MAX_CHARACTERS:
            raise InvalidArgumentError(
                f"the chat template writes over {_MAX_CHARACTERS:,} characters"
            )
    return "".join(kept)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` is most of a template's work, and Jinja finds it by way of an exception.
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


class _GenerationTag(Extension):
    """`{% generation %}` marks assistant text for trainers, and changes nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, **options)
    # Indentation multiplies a value's size by its depth.
    return encoder.encode(value) if encoder.indent is None else _join(encoder.iterencode(value))


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
