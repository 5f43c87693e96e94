"""What goes into an engine and what comes out. It is already checked."""

import math
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from jaxllm.engine.requests.logprobs import PackedLogprobs
from jaxllm.outputs import CompletionOutput
from jaxllm.sampling_params import SamplingParams
from jaxllm.text.grammar import Grammar
from jaxllm.text.parsers import AnswerStart
from jaxllm.text.stop_strings import StopStrings


@dataclass(kw_only=True)
class ReasoningParams(SamplingParams):
    """For a model that reasons first: stop strings end only its answer."""

    find_answer: Callable[[], AnswerStart]


class Lookups:
    """The fields of a `SamplingParams` that may be large, in the forms that the engine reads.

    They are made on the caller's thread, once for all prompts and samples.
    """

    __slots__ = ("bias_ids", "biases", "stop_id_array", "stop_ids", "stop_strings")

    def __init__(self, params: SamplingParams, suppressed_ids: Iterable[int] = ()) -> None:
        self.stop_strings = StopStrings(params.stop) if params.stop else None
        self.stop_ids = frozenset(params.stop_token_ids or ())
        self.stop_id_array = array("i", self.stop_ids)
        bias = dict.fromkeys(suppressed_ids, -math.inf) | (params.logit_bias or {})
        self.bias_ids, self.biases = array("i", bias), array("f", bias.values())


@dataclass(frozen=True)
class Request:
    id: int  # never reused, whatever the caller named the request
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    lookups: Lookups
    streams: bool
    grammar: Grammar | None = None
    is_paced: bool = False  # among many streams, an update may hold several tokens


@dataclass(slots=True)
class SampleDelta:
    """What is new in one sample. Unless its request streams, it gets one, at its end."""

    request_id: int
    delta: CompletionOutput  # without its `logprobs`
    logprobs: PackedLogprobs | None
    num_cached_tokens: int
    prompt_logprobs: PackedLogprobs | None  # from the second token on; only sample 0 has them
