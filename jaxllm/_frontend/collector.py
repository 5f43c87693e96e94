"""Assembles the engine's updates into a request's outputs."""

from dataclasses import replace

from jaxllm.engine.request import PromptLogprobs, Request, Update
from jaxllm.outputs import CompletionOutput, RequestOutput


class OutputCollector:
    def __init__(self, request: Request, name: str | None = None) -> None:
        self._request, self._name = request, str(request.id) if name is None else name
        self._samples: dict[int, CompletionOutput] = {}
        self._num_unfinished = request.params.n
        self._num_cached_tokens = 0
        self._prompt_logprobs: PromptLogprobs | None = None

    @property
    def is_finished(self) -> bool:
        return not self._num_unfinished

    def add(self, update: Update) -> None:
        delta = update.delta
        self._num_unfinished -= delta.finished()
        if delta.index == 0:
            self._num_cached_tokens = update.num_cached_tokens
            self._prompt_logprobs = update.prompt_logprobs
        if earlier := self._samples.get(delta.index):
            # A new object, since the caller may hold the earlier one.
            delta = replace(
                delta,
                text=earlier.text + delta.text,
                token_ids=earlier.token_ids + delta.token_ids,
                logprobs=earlier.logprobs and earlier.logprobs + (delta.logprobs or []),
            )
        self._samples[delta.index] = delta

    def output(self) -> RequestOutput:
        """Everything since the last `take_delta`."""
        return RequestOutput(
            request_id=self._name,
            prompt=self._request.prompt,
            prompt_token_ids=self._request.prompt_token_ids,
            prompt_logprobs=self._prompt_logprobs,
            outputs=[self._samples[index] for index in sorted(self._samples)],
            finished=self.is_finished,
            num_cached_tokens=self._num_cached_tokens,
        )

    def take_delta(self) -> RequestOutput:
        output = self.output()
        self._samples.clear()
        return output
