"""What goes into an engine and what comes out. It is already checked."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxllm.engine.requests.logprobs import PackedLogprobs
from jaxllm.engine.requests.token_rules import TokenRules
from jaxllm.engine.sampling.settings import Lookups
from jaxllm.engine.scheduling.media import PromptMedia
from jaxllm.engine.scheduling.sequence import Salts
from jaxllm.errors import JaxLLMError
from jaxllm.files.contents.pooling_files import Pooling
from jaxllm.lora_request import LoRARequest
from jaxllm.outputs import CompletionOutput
from jaxllm.sampling_params import SamplingParams
from jaxllm.text.grammar import Grammar
from jaxllm.text.parsers.answer_start import AnswerStart
from jaxllm.text.thinking_budget import ThinkingBudget

_ADAPTER_SALT = b"\xff"  # no `cache_salt` begins so, since it is UTF-8


@dataclass(kw_only=True)
class ReasoningParams(SamplingParams):
    """For a model that reasons first: stop strings end only its answer."""

    find_answer: Callable[[], AnswerStart]
    reasoning_format: str  # in which `thinking_token_budget` finds and closes a thought


@dataclass(eq=False)
class LoadedAdapter:
    """One version of an adapter. Its arrays may move, but their values never change."""

    digest: bytes
    content: Any  # an `Adapter` on the host, or an engine's own form of it


@dataclass(frozen=True)
class Request:
    id: int  # never reused, whatever the caller named the request
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    lookups: Lookups
    streams: bool
    salts: Salts = ()
    grammar: Grammar | None = None
    is_paced: bool = False  # among many streams, a delta may hold several tokens
    priority: int = 0  # lower is sooner
    token_rules: TokenRules | None = None
    thinking_budget: ThinkingBudget | None = None
    pooling: Pooling | None = None  # if it asks for an embedding, and not for tokens
    seed: int | None = None  # drawn for it before it reached an engine, if `params` has none
    adapter: LoadedAdapter | None = None
    lora_request: LoRARequest | None = None  # only to name the adapter in outputs and metrics
    media: PromptMedia | None = None  # each of its items also has a salt, at its first row

    def with_adapter(self, adapter: LoadedAdapter, lora_request: LoRARequest) -> "Request":
        salts = (*self.salts, (0, _ADAPTER_SALT + adapter.digest))
        return replace(self, salts=salts, adapter=adapter, lora_request=lora_request)


@dataclass(slots=True)
class SampleDelta:
    """What is new in one sample. Unless its request streams, it gets one, at its end."""

    request_id: int
    output: CompletionOutput  # without its `logprobs`
    logprobs: PackedLogprobs | None
    num_cached_tokens: int
    prompt_logprobs: PackedLogprobs | None  # from the second token on; only sample 0 has them
    error: JaxLLMError | None = None  # if the finish reason is "error"
    embedding: np.ndarray | None = None  # float32, if one was asked for and the reason is "stop"


# Called on the engine's thread, once a step at most. An error ends all of the sink's requests.
Sink = Callable[[list[SampleDelta] | JaxLLMError], None]
