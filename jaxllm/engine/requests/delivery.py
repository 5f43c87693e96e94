"""Takes what is new in each sample from the engine's thread to its caller."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import islice

from jaxllm.engine.requests.completion import Completion
from jaxllm.engine.requests.request import Request, SampleDelta, Sink
from jaxllm.errors import EngineError, JaxLLMError
from jaxllm.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestOutput,
)

_MIN_TURNS_IN_STEP = 8
_ROUND_S = 0.1

PromptLogprobs = list[dict[int, Logprob] | None]


class Pacer:
    """Lets many streams take turns, each sending several tokens at once.

    Sending a delta holds the GIL, which the next step needs in order to start on time.
    """

    def __init__(self) -> None:
        self._waiting: dict[Completion, None] = {}  # in the order in which they came
        self._last_step = 0.0

    def hold(self, completion: Completion) -> None:
        self._waiting[completion] = None

    def forget(self, completion: Completion) -> None:
        self._waiting.pop(completion, None)

    def take_due(self, now: float) -> list[Completion]:
        """Call it once a step."""
        share, self._last_step = min(1, (now - self._last_step) / _ROUND_S), now
        count = max(_MIN_TURNS_IN_STEP, math.ceil(share * len(self._waiting)))
        due = list(islice(self._waiting, count))
        for completion in due:
            del self._waiting[completion]
        return due

    def take_all(self) -> list[Completion]:
        due, self._waiting = list(self._waiting), {}
        return due


class Mailbox:
    """Carries deltas to an event loop, waking it once for all of a step's."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._letters: deque[tuple[Sink, list[SampleDelta] | JaxLLMError]] = deque()
        self._is_announced = False

    def post(self, receive: Sink, letter: list[SampleDelta] | JaxLLMError) -> None:
        """`receive` is called on the loop."""
        self._letters.append((receive, letter))
        if not self._is_announced:
            self._is_announced = True
            with suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_announced = False  # first, so that a letter posted meanwhile is not missed
        while self._letters:
            receive, letter = self._letters.popleft()
            receive(letter)


class AsyncSubmitter:
    """Submits requests from whichever event loop is running."""

    def __init__(self, submit: Callable[[list[Request], Sink], Future[None]]) -> None:
        self._submit = submit
        self._mailbox: Mailbox | None = None

    def __call__(self, requests: list[Request], receive: Sink) -> Awaitable[None]:
        """Queues all of the requests now, or none. `receive` is called on the loop."""
        loop = asyncio.get_running_loop()
        if self._mailbox is None or self._mailbox.loop is not loop:
            self._mailbox = Mailbox(loop)
        return asyncio.wrap_future(self._submit(requests, partial(self._mailbox.post, receive)))


def embedding_output(request: Request, delta: SampleDelta, name: str) -> EmbeddingRequestOutput:
    """Raises if the request ended without a vector."""
    if delta.embedding is None:
        raise delta.error or EngineError("an embedding request was ended by abort() or sleep()")
    output = EmbeddingOutput(delta.embedding.tolist())
    return EmbeddingRequestOutput(name, output, request.prompt_token_ids, delta.num_cached_tokens)


class OutputCollector:
    """Assembles deltas into a request's outputs."""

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

    def count_logprobs(self, delta: SampleDelta) -> int:
        """How many `Logprob` objects `add` would make for this delta."""
        count = delta.logprobs.num_entries if delta.logprobs else 0
        if delta.prompt_logprobs and self._prompt_logprobs is None:
            count += delta.prompt_logprobs.num_entries
        return count

    def add(self, delta: SampleDelta) -> None:
        sample = delta.output
        if delta.logprobs is not None:
            sample.logprobs = list(delta.logprobs)
        if sample.index == 0:
            self._num_cached_tokens = delta.num_cached_tokens
            if self._prompt_logprobs is None and delta.prompt_logprobs is not None:
                self._prompt_logprobs = [None, *delta.prompt_logprobs]
        if earlier := self._samples.get(sample.index):
            token_ids, logprobs = earlier.token_ids, earlier.logprobs
            if sample.index in self._given_out:
                self._given_out.remove(sample.index)
                token_ids, logprobs = token_ids.copy(), logprobs and logprobs.copy()
            token_ids += sample.token_ids
            if logprobs:
                logprobs += sample.logprobs or ()
            sample.text = earlier.text + sample.text
            sample.token_ids, sample.logprobs = token_ids, logprobs
        self._samples[sample.index] = sample
        self._num_unfinished -= sample.finished()

    def output(self) -> RequestOutput:
        """Everything since the last `take_delta`. Later deltas leave it as it is."""
        self._given_out = set(self._samples)
        return RequestOutput(
            request_id=self._name,
            prompt=self._request.prompt,
            prompt_token_ids=self._request.prompt_token_ids,
            prompt_logprobs=self._prompt_logprobs,
            outputs=[self._samples[index] for index in sorted(self._samples)],
            finished=self.is_finished,
            num_cached_tokens=self._num_cached_tokens,
            lora_request=self._request.lora_request,
        )

    def take_delta(self) -> RequestOutput:
        output = self.output()
        self._samples.clear()
        self._given_out.clear()
        return output
