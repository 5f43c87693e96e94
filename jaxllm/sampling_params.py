"""How one request samples and stops."""

import enum
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError

MAX_LOGPROB_TOKEN_IDS = 256
_MAX_SAMPLES = 16_384
_MAX_STOP_STRINGS = 1024
_MAX_STOP_LENGTH = 4096
_MAX_ALLOWED_IDS = 2**20
_MAX_BAD_WORDS, _MAX_BAD_WORD_LENGTH, _MAX_BAD_WORDS_LENGTH = 4096, 256, 2**16
_MIN_TEMPERATURE = 0.01
_MAX_BIAS = 100.0
_MAX_GRAMMAR_LENGTH = 2**20
_FLAGS = ("ignore_eos", "detokenize", "skip_special_tokens", "include_stop_str_in_output")


class RequestOutputKind(enum.Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(kw_only=True, frozen=True)
class StructuredOutputsParams:
    """The form that an output must have. Give exactly one; `json` is a schema, kept as text."""

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None

    def __post_init__(self) -> None:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        given = {name: x for name, x in values.items() if x is not None and x is not False}
        if len(given) != 1:
            check.refuse("structured_outputs", f"exactly one of {', '.join(values)}", list(given))
        [(name, value)] = given.items()
        if name == "json_object":
            check.flag(name, value)
            return
        if name == "json" and isinstance(value, Mapping):
            try:
                value = json.dumps(dict(value), allow_nan=False)
            except (TypeError, ValueError, RecursionError) as error:
                raise InvalidArgumentError(f"the schema is not JSON: {error}") from None
        texts = value if name == "choice" else [value]
        if not (value and isinstance(texts, list | tuple) and all(type(x) is str for x in texts)):
            kinds = {"choice": "a list of strings", "json": "a JSON schema, as a dict or text"}
            check.refuse(name, kinds.get(name, "text"), value)
        if sum(map(len, texts)) > _MAX_GRAMMAR_LENGTH:
            check.refuse(name, f"at most {_MAX_GRAMMAR_LENGTH:,} characters", value)
        object.__setattr__(self, name, list(value) if name == "choice" else value)

    def _length(self) -> int:
        return sum(map(len, self.choice or [str(self.json or self.regex or self.grammar)]))


@dataclass(kw_only=True)
class SamplingParams:
    """Sampling settings, with vLLM's names and defaults. `docs/python-api.md` lists the rules."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    thinking_token_budget: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    routed_experts_prompt_start: int = 0
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        self._check_sampling()
        self._check_stopping()
        self._check_restrictions()
        self._check_logprobs()
        start = self.routed_experts_prompt_start
        self.routed_experts_prompt_start = check.integer("routed_experts_prompt_start", start, 0)
        for name in _FLAGS:
            setattr(self, name, check.flag(name, getattr(self, name)))
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            check.refuse("structured_outputs", "a StructuredOutputsParams", self.structured_outputs)
        if not isinstance(self.output_kind, RequestOutputKind):
            check.refuse("output_kind", "a RequestOutputKind", self.output_kind)

    def _check_sampling(self) -> None:
        self.n = check.integer("n", self.n, 1, _MAX_SAMPLES)
        self.temperature = check.number("temperature", self.temperature, 0, 2)
        if self.temperature:
            self.temperature = max(self.temperature, _MIN_TEMPERATURE)
        elif self.n > 1:
            raise InvalidArgumentError(f"n must be 1 when temperature is 0, got {self.n}")
        self.top_p = check.positive("top_p", self.top_p, 1)
        self.top_k = check.integer("top_k", self.top_k, -1)
        self.min_p = check.number("min_p", self.min_p, 0, 1)
        self.presence_penalty = check.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = check.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = check.positive("repetition_penalty", self.repetition_penalty)
        if self.seed is not None:
            seed = check.integer("seed", self.seed, -(2**63), 2**64 - 1)
            self.seed = None if seed == -1 else seed
        if self.logit_bias is not None:
            self.logit_bias = _check_logit_bias(self.logit_bias)

    def _check_stopping(self) -> None:
        if self.max_tokens is not None:
            self.max_tokens = check.integer("max_tokens", self.max_tokens, 0)
        self.min_tokens = check.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            check.refuse("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        ids = self.stop_token_ids
        ids = list(ids) if isinstance(ids, set | frozenset) else ids
        self.stop_token_ids = [] if ids is None else check.token_ids("stop_token_ids", ids)
        self.stop = _check_stop(self.stop)
        if self.stop and not self.detokenize:
            raise InvalidArgumentError("stop strings need detokenize=True")

    def _check_logprobs(self) -> None:
        """The engine checks the counts against its `max_logprobs`."""
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(self, name)) is not None:
                setattr(self, name, check.integer(name, count, -1))
        if self.logprob_token_ids is None:
            return
        ids = self.logprob_token_ids = check.token_ids("logprob_token_ids", self.logprob_token_ids)
        if len(ids) > MAX_LOGPROB_TOKEN_IDS:
            check.refuse("logprob_token_ids", f"at most {MAX_LOGPROB_TOKEN_IDS} token ids", ids)
        if ids and self.logprobs not in (None, len(ids)):
            check.refuse("logprobs", f"None or len(logprob_token_ids) ({len(ids)})", self.logprobs)

    def _check_restrictions(self) -> None:
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _check_allowed_ids(self.allowed_token_ids)
        self.bad_words = [] if self.bad_words is None else _check_bad_words(self.bad_words)
        if self.thinking_token_budget is not None:
            budget = check.integer("thinking_token_budget", self.thinking_token_budget, -1)
            self.thinking_token_budget = None if budget == -1 else budget


def _check_allowed_ids(ids: Any) -> list[int]:
    ids = list(ids) if isinstance(ids, set | frozenset) else ids
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(ids, list | tuple | range) or not ids or ids[_MAX_ALLOWED_IDS:]:
        check.refuse("allowed_token_ids", f"a list of 1 to {_MAX_ALLOWED_IDS:,} token ids", ids)
    return check.token_ids("allowed_token_ids", ids)


def _check_bad_words(words: Any) -> list[str]:
    if not isinstance(words, list | tuple) or len(words) > _MAX_BAD_WORDS:
        check.refuse("bad_words", f"a list of at most {_MAX_BAD_WORDS:,} strings", words)
    for word in words:
        is_text = isinstance(word, str) and 0 < len(word) <= _MAX_BAD_WORD_LENGTH
        if not is_text or word.encode(errors="replace").decode() != word:
            check.refuse(
                "each of bad_words", f"1 to {_MAX_BAD_WORD_LENGTH} characters of text", word
            )
    if sum(map(len, words)) > _MAX_BAD_WORDS_LENGTH:
        check.refuse("bad_words", f"at most {_MAX_BAD_WORDS_LENGTH:,} characters in all", words)
    return list(words)


def _check_stop(stop: Any) -> list[str]:
    strings = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or len(strings) > _MAX_STOP_STRINGS:
        check.refuse("stop", f"a string or a list of at most {_MAX_STOP_STRINGS}", stop)
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= _MAX_STOP_LENGTH:
            check.refuse("each stop", f"a string of 1 to {_MAX_STOP_LENGTH} characters", string)
    return list(strings)


def _check_logit_bias(logit_bias: Any) -> dict[int, float]:
    if not isinstance(logit_bias, Mapping):
        check.refuse("logit_bias", "a dict from token id to bias", logit_bias)
    checked = {}
    for key, value in logit_bias.items():
        if type(key) is int and key >= 0 and type(value) is float and abs(value) <= _MAX_BIAS:
            checked[key] = value  # as each is when a copy is checked
            continue
        # JSON has only string keys.
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        token = check.integer("each token id in logit_bias", token, 0)
        bias = check.number(f"logit_bias[{token}]", value, -math.inf, math.inf)
        checked[token] = max(-_MAX_BIAS, min(bias, _MAX_BIAS))
    return checked
