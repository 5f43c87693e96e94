"""What goes into an engine and what comes out. It is already checked."""

from dataclasses import dataclass

from jaxllm.outputs import CompletionOutput, Logprob
from jaxllm.sampling_params import SamplingParams
from jaxllm.text.grammar import Grammar

PromptLogprobs = list[dict[int, Logprob] | None]


@dataclass(frozen=True)
class Request:
    id: int  # never reused, whatever the caller named the request
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    streams: bool
    grammar: Grammar | None = None
    is_paced: bool = False  # among many streams, an update may hold several tokens


@dataclass(slots=True)
class Update:
    """What is new in one sample. Unless its request streams, it gets one, at its end."""

    request_id: int
    delta: CompletionOutput
    num_cached_tokens: int
    prompt_logprobs: PromptLogprobs | None
