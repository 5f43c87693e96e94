"""Runs the prompts of one HTTP request through a model, whatever its protocol."""

import asyncio
import itertools
import operator
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar, get_args

import numpy as np

from jaxllm._reporting import logger
from jaxllm.engine.requests.logprobs import PackedLogprobs
from jaxllm.engine.requests.request import Request, SampleDelta
from jaxllm.media.processor import Modality
from jaxllm.outputs import CompletionOutput
from jaxllm.pooling_params import PoolingParams
from jaxllm.sampling_params import SamplingParams
from jaxllm.server.attachments import Attachments
from jaxllm.server.fleet import Fleet
from jaxllm.server.inbox import BYTES_PER_LOGPROB, Inbox
from jaxllm.server.media_reader import MediaReader
from jaxllm.server.request_fields import Queued
from jaxllm.server.served_model import Model
from jaxllm.server.settings import BODY_BYTES, BODY_BYTES_WITH_MEDIA, MAX_UNSENT_BYTES, Settings
from jaxllm.server.transport.budget import Budget, Share
from jaxllm.server.transport.encoding import BLOCK_BYTES, Repeated
from jaxllm.server.transport.guard import Upload
from jaxllm.server.transport.lanes import Lanes
from jaxllm.server.transport.replies import MAX_QUICK_COST, ApiError, cost_of_text

_T = TypeVar("_T")
_Prepared = tuple[list[Any], SamplingParams | PoolingParams]

_BODY_BYTES_PER_TOKEN = 16  # above what ordinary text and token ids take


class InTwoSteps(NamedTuple):
    """How a request that may have media is prepared. They are downloaded between the steps."""

    read: Callable[[Attachments], Any]
    use: Callable[[Any], _Prepared]


Prepare = Callable[[], _Prepared] | InTwoSteps


@dataclass
class Service:
    fleet: Fleet
    settings: Settings
    readers: Lanes = field(default_factory=Lanes)
    writers: Lanes = field(default_factory=lambda: Lanes(max_threads=4))
    # Their own, so that slow grammars or disks hold up only each other.
    compilers: Lanes = field(default_factory=lambda: Lanes(max_threads=4))
    adapter_readers: Lanes = field(default_factory=lambda: Lanes(max_threads=4))
    unsent: Budget = field(default_factory=lambda: Budget("unsent output", MAX_UNSENT_BYTES))

    def __post_init__(self) -> None:
        self.media = MediaReader(self.readers)
        each = (model.engine.inputs.media for model in self.fleet.models)
        takes_media = any(not x.obstacle(modality) for x in each for modality in get_args(Modality))
        usual = BODY_BYTES_WITH_MEDIA if takes_media else BODY_BYTES
        self.max_body_bytes = self.settings.max_body_bytes or usual


@dataclass(eq=False)
class PromptView:
    """What the samples of one prompt have in common."""

    index: int
    text: str | None
    token_ids: list[int]
    repeated_ids: Repeated  # the same, for a reply that holds them many times
    logprobs: PackedLogprobs | None = None  # from the second token on
    started: set[int] = field(default_factory=set)  # the samples that have had a part
    num_cached_tokens: int = 0


@dataclass(slots=True)
class Part:
    """A sample, or what is new in it."""

    prompt: PromptView
    sample: CompletionOutput
    logprobs: PackedLogprobs | None
    is_first: bool  # of its sample
    cost: int  # of writing it, in logprobs
    embedding: np.ndarray | None = None


@dataclass(eq=False)
class Job:
    """One HTTP request's prompts, on their way through a model."""

    _service: Service
    _upload: Upload
    model: Model
    id: str
    streams: bool
    _queued: Queued = field(repr=False)
    repeats_prompt: bool = False  # in each sample's first part, which adds to its cost

    def __post_init__(self) -> None:
        # As it is now, whatever becomes of its name while the request is read or waits.
        self.adapter = self.model.adapters.get(self._queued.model or "")
        self._loaded = self.adapter.find() if self.adapter else None
        self.model_name = self.adapter.spec.name if self.adapter else self.model.names[0]
        # The usage so far, of the parts that `run` has given.
        self.num_prompt_tokens = self.num_cached_tokens = self.num_generated = 0
        self._unsent, self._release = Share(self._service.unsent), ExitStack()

    def close(self) -> None:
        """Call it once the reply is sent, or never will be."""
        self._release.close()
        self._unsent.resize(0)

    async def run(self, num_samples: int, prepare: Prepare) -> AsyncGenerator[Part, None]:
        """`prepare` runs on a worker thread. Whole samples come in order, after the last ends."""
        fleet, adapter = self._service.fleet, self.model_name if self.adapter else None
        self._release.enter_context(fleet.counting(self.model, num_samples, adapter))
        requests = await self._prepare(prepare)
        inbox, inside = Inbox(requests, self._unsent, self._release.close), asyncio.Event()
        prompts = {
            x.id: PromptView(index, x.prompt, x.prompt_token_ids, Repeated(x.prompt_token_ids))
            for index, x in enumerate(requests)
        }

        def abort_the_rest() -> None:
            if inbox.num_unfinished:
                self.model.engine.abort(list(prompts))

        async with fleet.entering(self.model, inside):
            added = self.model.submit(requests, inbox.receive)
            self._release.callback(abort_the_rest)
            inside.set()
            await added
        turns = itertools.count(1)
        while deltas := await inbox.take():
            if not self.streams:
                deltas.sort(key=lambda delta: (delta.request_id, delta.output.index))
            for delta in deltas:
                prompt = prompts[delta.request_id]
                prompt.logprobs = inbox.prompt_logprobs.get(delta.request_id)
                yield self._account(prompt, delta)
                if len(deltas) > 1 and next(turns) % 8 == 0:
                    await asyncio.sleep(0)  # sending does not wait unless the client does

    async def build(self, write: Callable[[Part], _T], part: Part) -> _T:
        if part.cost <= MAX_QUICK_COST:
            return write(part)
        return await self._service.writers.run(BLOCK_BYTES, write, part)

    def aborted(self) -> ApiError:
        """For protocols that have no word for such an end."""
        return ApiError(503, "the request was aborted, since the model sleeps or the server stops")

    async def _prepare(self, prepare: Prepare) -> list[Request]:
        service, upload, inputs = self._service, self._upload, self.model.engine.inputs
        if not isinstance(steps := prepare, InTwoSteps):
            steps = InTwoSteps(lambda _: prepare, operator.call)

        def check(value: Any) -> list[Request]:
            prompts, params = steps.use(value)
            prompts = [prompt | {"cache_salt": self._queued.cache_salt} for prompt in prompts]
            requests = self._requests(prompts, params)
            self._log(requests)
            priority = self._queued.priority or 0
            return [replace(x, is_paced=self.streams, priority=priority) for x in requests]

        requests = await service.media.run(inputs, upload.num_bytes, steps.read, check)
        if crops := [placed.crop for x in requests if x.media for placed in x.media.crops]:
            share = Share(service.media.budget)
            share.resize(sum(x.nbytes for crop in crops for x in crop.arrays.values()))
            self._release.callback(share.resize, 0)
        num_tokens, params = sum(len(x.prompt_token_ids) for x in requests), requests[0].params
        if params.prompt_logprobs is not None:
            self._unsent.check_alone(num_tokens * (1 + params.prompt_logprobs) * BYTES_PER_LOGPROB)
        if form := params.structured_outputs:
            requests = await service.compilers.run(form._length(), inputs.compiled, requests)
        if adapter := self.adapter:
            loaded = self._loaded or await service.adapter_readers.run(BLOCK_BYTES, adapter.fetch)
            requests = [x.with_adapter(loaded, adapter.request) for x in requests]
        # From here the limit on samples bounds the prompts. The rest of the body is still held.
        upload.hold(max(0, upload.num_bytes - _BODY_BYTES_PER_TOKEN * num_tokens))
        return requests

    def _requests(self, prompts: list[Any], params: Any) -> list[Request]:
        return self.model.engine.inputs.requests(prompts, params, self.streams, compiles=False)

    def _account(self, prompt: PromptView, delta: SampleDelta) -> Part:
        sample = delta.output
        self.num_generated += len(sample.token_ids)
        if not prompt.started:
            self.num_prompt_tokens += len(prompt.token_ids)
        if sample.index == 0:
            self.num_cached_tokens += delta.num_cached_tokens - prompt.num_cached_tokens
            prompt.num_cached_tokens = delta.num_cached_tokens
        cost = 8 + cost_of_text(len(sample.text)) + len(sample.token_ids) // 32
        cost += delta.logprobs.num_entries if delta.logprobs else 0
        cost += 0 if delta.embedding is None else delta.embedding.size // 8
        cost += 0 if sample.routed_experts is None else sample.routed_experts.nbytes // 512
        if is_first := sample.index not in prompt.started:
            prompt.started.add(sample.index)
            cost += prompt.logprobs.num_entries if prompt.logprobs else 0
            if self.repeats_prompt:
                cost += len(prompt.token_ids) // 8 + len(prompt.text or "") // 256
        return Part(prompt, sample, delta.logprobs, is_first, cost, delta.embedding)

    def _log(self, requests: list[Request]) -> None:
        settings = self._service.settings
        for request in requests if settings.enable_log_requests else ():
            shown = (request.prompt or request.prompt_token_ids)[: settings.max_log_len]
            # As reprs, so that no text can pass for another line of the log.
            logger.info("request %r: n=%d, prompt %r", self.id, request.params.n, shown)
