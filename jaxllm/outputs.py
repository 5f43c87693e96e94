"""What a request returns, with vLLM's names."""

from dataclasses import dataclass


@dataclass
class Logprob:
    """One token's log-probability under the model, before penalties and temperature."""

    logprob: float
    rank: int
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    """One of a request's `n` samples, or in a stream of deltas what is new in it.

    `finish_reason` is None until the end, then "stop", "length", "abort" or "error".
    `stop_reason` is the stop string or stop token id that matched, or the error's message.
    """

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """A prompt and its samples. The first entry of `prompt_logprobs` is None."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
