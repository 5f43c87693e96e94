"""Which tokens a structured output allows next, by llguidance, imported on first use."""

import json
import re
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from jaxllm._reporting import logger
from jaxllm.errors import InvalidArgumentError
from jaxllm.sampling_params import StructuredOutputsParams
from jaxllm.text import grammar_trial
from jaxllm.text.json_schema import enforceable
from jaxllm.text.tokenizer import Tokenizer

_FAILED = "the structured output cannot go on"

# With free whitespace, a model that has lost its way prints nothing else until `max_tokens`.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_JSON_RULE = "%json "
_SCHEMA_ERROR = re.compile(r"at (\d+)\(\d+\): failed to compile JSON schema: ")
_SPECIAL_TOKEN = re.compile(r"<\[\d+\]>")
_IRREVERSIBLE = re.compile(r"[\[,]\s*(stop|max_tokens)\s*=")  # llguidance cannot roll these back
_TRIAL_TIMEOUT_S = 60
_NUM_KEPT_MATCHERS = 8
_SPARE_SECONDS = 2.0
# A step's first masks may be slow ones. Were all, a step could take seconds with a large `n`.
_SECONDS_PER_MASK, _NUM_SLOW_MASKS, _SECONDS_PER_FURTHER_MASK = 0.02, 8, 0.005


def lark_rule(params: StructuredOutputsParams) -> str:
    """The right-hand side of a rule in llguidance's Lark dialect, and what it refers to."""
    import llguidance

    if params.choice is not None:  # a terminal takes far more alternatives than a rule does
        choices = (json.dumps(text, ensure_ascii=False) for text in params.choice)
        return f"CHOICE\nCHOICE: {' | '.join(choices)}"
    with _as_invalid_argument():
        if params.regex is not None:
            return f"/{llguidance.regex_to_lark(params.regex, '')}/"
        return json_rule({"type": "object"}) if params.json_object else _relaxed(str(params.json))


def json_rule(schema: dict[str, Any]) -> str:
    # Leniency covers what `enforceable` cannot tell, such as whether a oneOf's options overlap.
    own = schema.get("x-guidance", _JSON_LAYOUT)
    options = {"lenient": True} | own if isinstance(own, dict) else own
    return _JSON_RULE + json.dumps(schema | {"x-guidance": options})


@lru_cache(maxsize=32)
def _relaxed(text: str) -> str:
    if not isinstance(schema := {} if (given := json.loads(text)) is True else given, dict):
        raise ValueError("a JSON schema must be an object")
    return json_rule(enforceable(schema))


@lru_cache(maxsize=_NUM_KEPT_MATCHERS)
def _is_reversible(lark: str) -> bool:
    return not _IRREVERSIBLE.search(lark)


@dataclass
class _Allowance:
    """The CPU time left for the masks of one request's samples, for which all others wait."""

    seconds: float = _SPARE_SECONDS
    num_masks_in_step: int = 0


class Grammar:
    """One sample's place in its grammar."""

    def __init__(self, lark: str, matcher: Any, allowance: _Allowance) -> None:
        self.lark, self._matcher, self._is_shared, self._allowance = lark, matcher, True, allowance

    def fork(self) -> "Grammar":
        """The copy is made when it first moves, so that samples in the queue cost nothing."""
        return Grammar(self.lark, self._matcher, self._allowance)

    @property
    def error(self) -> str | None:
        if self._allowance.seconds < 0:
            return (
                f"{_FAILED}: it takes over {_SECONDS_PER_MASK * 1e3:g} ms a token, or "
                f"{_SECONDS_PER_FURTHER_MASK * 1e3:g} ms with many samples"
            )
        if self._matcher.is_error():
            return f"{_FAILED}: {_summary(self._matcher.get_error())}"
        return None

    def fill_mask(self, row: np.ndarray) -> None:
        """Sets one bit of `row`, which is int32, for each token that may come next."""
        if not self.error:
            self._allowance.num_masks_in_step += 1
            may_be_slow = self._allowance.num_masks_in_step <= _NUM_SLOW_MASKS
            credit = _SECONDS_PER_MASK if may_be_slow else _SECONDS_PER_FURTHER_MASK
            with self._charged(credit) as matcher:
                matcher.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)

    def accepts(self, token_ids: list[int]) -> bool:
        """Whether all of them may come next."""
        if self.error:
            return False
        with self._charged(_SECONDS_PER_FURTHER_MASK) as matcher:
            return matcher.validate_tokens(token_ids) == len(token_ids)

    @property
    def can_look_ahead(self) -> bool:
        return _is_reversible(self.lark)

    @contextmanager
    def looking_ahead(self) -> Iterator[Callable[[int], bool]]:
        """Yields a function like `advance`, for allowed tokens. The block's end takes them back.

        A copy of the matcher would cost more than the masks, and lose what its lexer learns.
        """
        count = 0

        def advance(token_id: int) -> bool:
            nonlocal count
            if self.error:
                return False
            with self._charged() as matcher:
                count += matcher.consume_token(token_id)
                return not matcher.is_stopped()

        yield advance
        if count:
            self._matcher.rollback(count)

    def advance(self, token_id: int) -> bool:
        """False once nothing more can follow."""
        self._allowance.num_masks_in_step = 0
        if self.error:
            return False
        with self._charged() as matcher:
            return matcher.consume_token(token_id) and not matcher.is_stopped()

    @contextmanager
    def _charged(self, credit: float = 0) -> Iterator[Any]:
        start = time.thread_time()
        if self._is_shared:
            self._matcher, self._is_shared = self._matcher.deep_copy(), False
        yield self._matcher
        left = self._allowance.seconds + credit - (time.thread_time() - start)
        self._allowance.seconds = min(left, _SPARE_SECONDS)


class GrammarCompiler:
    """Compiles structured outputs for one vocabulary. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._eos_ids = sorted(id_ for id_ in eos_ids if id_ < vocab_size)
        self._vocabulary: Any = None
        self._lock, self._matchers_lock = threading.Lock(), threading.Lock()
        self._matchers = OrderedDict[str, Any]()  # the latest; they never move, only their copies

    def compile(self, params: StructuredOutputsParams) -> Grammar:
        return self.compile_lark(params.grammar or f"start: {lark_rule(params)}")

    def compile_lark(self, lark: str, is_checked: bool = False) -> Grammar:
        """`is_checked` if another process has compiled it, and has given its warnings."""
        matcher = self._matchers.get(lark) or self._new_matcher(lark, is_checked)
        with self._matchers_lock:
            self._matchers[lark] = matcher
            self._matchers.move_to_end(lark)
            if len(self._matchers) > _NUM_KEPT_MATCHERS:
                self._matchers.popitem(last=False)
        return Grammar(lark, matcher, _Allowance())

    def _new_matcher(self, lark: str, is_checked: bool) -> Any:
        import llguidance

        with _as_invalid_argument():
            if re.search(r"^\s*root\s*::=", lark, re.MULTILINE):
                raise ValueError("the grammar is GBNF; convert it with llguidance.gbnf_to_lark")
            if not (is_checked or _survives_trial(lark)):
                raise ValueError("it is too large or too deeply nested to compile")
            limits = llguidance.LLParserLimits(max_items_in_row=grammar_trial.MAX_ITEMS_IN_ROW)
            matcher = llguidance.LLMatcher(
                self._read_vocabulary(), lark, log_level=0, limits=limits
            )
            if matcher.is_error():
                raise ValueError(_located(matcher.get_error(), lark))
        if not is_checked and (warnings := matcher.get_grammar_warnings()):
            logger.warning("a structured output is relaxed: %.500r", "; ".join(warnings))
        return matcher

    def warm_up(self) -> None:
        with suppress(ValueError):  # the first structured output gets that error
            self._read_vocabulary()

    def _read_vocabulary(self) -> Any:
        """Holds the GIL for about a second, so it waits until someone needs it."""
        import llguidance

        if not self._eos_ids:
            raise ValueError("the model has no EOS token to end with")
        with self._lock:
            if self._vocabulary is None:
                definition, size = self._tokenizer.to_json(), self._vocab_size
                if self._tokenizer.has_token(size):
                    definition = _first_tokens(definition, size)
                self._vocabulary = llguidance.LLTokenizer(definition, size, self._eos_ids)
        return self._vocabulary


@lru_cache(maxsize=256)
def _survives_trial(lark: str) -> bool:
    text = _SPECIAL_TOKEN.sub("<[0]>", lark).encode()  # the trial's vocabulary is only the bytes
    return _run_trial(text).returncode == 0


def _run_trial(text: bytes, *flags: str) -> subprocess.CompletedProcess[bytes]:
    command = [sys.executable, "-P", grammar_trial.__file__, *flags]
    try:
        return subprocess.run(command, input=text, capture_output=True, timeout=_TRIAL_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise ValueError("it did not compile in time") from None


def _located(error: str, lark: str) -> str:
    """Names the tool and the field, if the error is in a JSON schema."""
    if not (match := _SCHEMA_ERROR.match(error)):
        return error
    number = int(match[1])
    _, found, schema = "".join(lark.split("\n")[number - 1 : number]).partition(_JSON_RULE)
    places = _run_trial(schema.encode(), "--locate").stdout.splitlines() if found else []
    place = places[-1].decode(errors="replace") if places else "the schema"
    return f"{place}: {error[match.end() :]}"


def _first_tokens(definition: str, count: int) -> str:
    """A tokenizer may have tokens that the model has no rows for, and so can never write."""
    fields = json.loads(definition)
    fields["added_tokens"] = [x for x in fields["added_tokens"] if x["id"] < count]
    model = fields["model"]
    if isinstance(model["vocab"], list):
        del model["vocab"][count:]
    elif extra := {token for token, id_ in model["vocab"].items() if id_ >= count}:
        model["vocab"] = {token: id_ for token, id_ in model["vocab"].items() if id_ < count}
        model["merges"] = [x for x in model.get("merges", ()) if extra.isdisjoint([*x, "".join(x)])]
    return json.dumps(fields)


@contextmanager
def _as_invalid_argument() -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"structured_outputs: {_summary(str(error))}") from None


def _summary(message: str) -> str:
    """llguidance goes on to print the whole grammar. A regex's fault comes after the regex."""
    first, _, rest = message.strip().partition("\n")
    cause = first.endswith("regex parse error:") and re.search(r"^error:( .*)", rest, re.MULTILINE)
    first = first if len(first) <= 500 else f"{first[:400]} ... {first[-100:]}"
    return first + (cause[1][:200] if cause else "")
