"""Assembles the engine's updates into a request's outputs."""

from jaxllm.engine.requests.request import Request, SampleDelta
from jaxllm.outputs import CompletionOutput, Logprob, RequestOutput

PromptLogprobs = list[dict[int, Logprob] | None]


class OutputCollector:
    def __init__(self, request: Request, name: str | None = None) -> None:
        self._request, self._name = request, str(request.id) if name is None else name
        self._samples: dict[int, CompletionOutput] = {}
        self._given_out: set[int] = set()  # samples whose lists the caller may hold
        self._num_unfinished = request.params.n
        self._num_cached_tokens = 0
        self._prompt_logprobs: PromptLogprobs | None = None

    @property
    def is_finished(self) -> bool:
        return not self._num_unfinished

    def count_logprobs(self, update: SampleDelta) -> int:
        """That `add` would make objects of."""
        count = update.logprobs.num_entries if update.logprobs else 0
        if update.prompt_logprobs and self._prompt_logprobs is None:
            count += update.prompt_logprobs.num_entries
        return count

    def add(self, update: SampleDelta) -> None:
        delta = update.delta
        if update.logprobs is not None:
            delta.logprobs = list(update.logprobs)
        if delta.index == 0:
            self._num_cached_tokens = update.num_cached_tokens
            if self._prompt_logprobs is None and update.prompt_logprobs is not None:
                self._prompt_logprobs = [None, *update.prompt_logprobs]
        if earlier := self._samples.get(delta.index):
            token_ids, logprobs = earlier.token_ids, earlier.logprobs
            if delta.index in self._given_out:
                self._given_out.remove(delta.index)
                token_ids, logprobs = token_ids.copy(), logprobs and logprobs.copy()
            token_ids += delta.token_ids
            if logprobs:
                logprobs += delta.logprobs or ()
            delta.text = earlier.text + delta.text
            delta.token_ids, delta.logprobs = token_ids, logprobs
        self._samples[delta.index] = delta
        self._num_unfinished -= delta.finished()

    def output(self) -> RequestOutput:
        """Everything since the last `take_delta`. Later updates leave it as it is."""
        self._given_out = set(self._samples)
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
        self._given_out.clear()
        return output
