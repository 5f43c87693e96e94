"""What the two generating routes share: running prompts, and the common parts of replies."""

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from jaxllm._reporting import logger
from jaxllm.engine.requests.logprobs import PackedLogprobs
from jaxllm.engine.requests.request import Request, SampleDelta
from jaxllm.outputs import CompletionOutput, Logprob
from jaxllm.sampling_params import SamplingParams
from jaxllm.server.fleet import Fleet
from jaxllm.server.inbox import BYTES_PER_LOGPROB, Inbox
from jaxllm.server.openai import protocol
from jaxllm.server.settings import MAX_UNSENT_BYTES, Settings
from jaxllm.server.transport.budget import Budget, Share
from jaxllm.server.transport.encoding import BLOCK_BYTES, Repeated
from jaxllm.server.transport.guard import Upload
from jaxllm.server.transport.lanes import Lanes
from jaxllm.server.transport.replies import MAX_QUICK_COST

_T = TypeVar("_T")
Prepare = Callable[[], tuple[list[Any], SamplingParams]]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_BODY_BYTES_PER_TOKEN = 16  # above what ordinary text and token ids take


@dataclass
class Service:
    fleet: Fleet
    settings: Settings
    readers: Lanes = field(default_factory=Lanes)
    writers: Lanes = field(default_factory=lambda: Lanes(max_threads=4))
    # Their own, so that slow grammars hold up only each other.
    compilers: Lanes = field(default_factory=lambda: Lanes(max_threads=4))
    unsent: Budget = field(default_factory=lambda: Budget("unsent output", MAX_UNSENT_BYTES))


@dataclass(eq=False)
class PromptView:
    """What the choices for one prompt have in common."""

    index: int
    text: str | None
    token_ids: list[int]
    logprobs: PackedLogprobs | None = None  # from the second token on
    is_counted: bool = False
    num_cached_tokens: int = 0

    @cached_property
    def token_ids_body(self) -> Repeated:
        return Repeated(self.token_ids)

    def logprobs_body(self) -> Iterator[Any]:
        yield None
        for row in self.logprobs or ():
            yield {id_: vars(x) | {"logprob": finite(x.logprob)} for id_, x in row.items()}


@dataclass(slots=True)
class Part:
    """A sample, or what is new in it."""

    prompt: PromptView
    sample: CompletionOutput
    logprobs: PackedLogprobs | None
    cost: int  # of writing it, in logprobs


class Job:
    """One HTTP request's prompts, on their way through a model."""

    def __init__(
        self, service: Service, body: protocol.Generation, upload: Upload, id_prefix: str
    ) -> None:
        self._service, self._body, self._upload = service, body, upload
        self.model = service.fleet.find(body.model)
        self.id = f"{id_prefix}-{body.request_id or uuid.uuid4().hex}"
        self._created = int(time.time())
        self._num_prompt_tokens = self._num_cached_tokens = self.num_generated = 0
        self._started: set[tuple[int, int]] = set()
        self._unsent = Share(service.unsent)
        self._release = ExitStack()

    def close(self) -> None:
        """Call it once the reply is sent, or never will be."""
        self._release.close()
        self._unsent.resize(0)

    async def run(self, num_prompts: int, prepare: Prepare) -> AsyncGenerator[Part, None]:
        """`prepare` runs on a worker thread. Whole samples come in order, after the last ends."""
        fleet = self._service.fleet
        self._release.enter_context(fleet.counting(self.model, num_prompts * (self._body.n or 1)))
        requests = await self._prepare(prepare)
        inbox, inside = Inbox(requests, self._unsent, self._release.close), asyncio.Event()
        prompts = {
            x.id: PromptView(index, x.prompt, x.prompt_token_ids)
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
            if not self._body.stream:
                deltas.sort(key=lambda delta: (delta.request_id, delta.output.index))
            for delta in deltas:
                prompt = prompts[delta.request_id]
                prompt.logprobs = inbox.prompt_logprobs.get(delta.request_id)
                yield self._account(prompt, delta)
                if len(deltas) > 1 and next(turns) % 8 == 0:
                    await asyncio.sleep(0)  # sending does not wait unless the client does

    def envelope(self, kind: str, choices: Any, is_last: bool) -> dict[str, Any]:
        name, options = self.model.names[0], self._body.stream_options
        body: dict[str, Any] = {
            "id": self.id,
            "object": kind,
            "created": self._created,
            "model": name,
        }
        body["choices"] = choices
        if is_last:
            body["usage"] = self._usage()
        elif options and options.include_usage:
            body["usage"] = self._usage() if options.continuous_usage_stats else None
        return body

    @property
    def wants_usage_chunk(self) -> bool:
        return bool(self._body.stream_options and self._body.stream_options.include_usage)

    def choice_extras(self, sample: CompletionOutput) -> dict[str, Any]:
        extras: dict[str, Any] = {"finish_reason": sample.finish_reason}
        extras["stop_reason"] = sample.stop_reason
        if self._body.return_token_ids:
            extras["token_ids"] = sample.token_ids
        if self._body.return_weight_versions and sample.finished():
            extras["weight_versions"] = list(map(asdict, sample.weight_versions))
        return extras

    async def build(self, write: Callable[[Part], _T], part: Part) -> _T:
        if part.cost <= MAX_QUICK_COST:
            return write(part)
        return await self._service.writers.run(BLOCK_BYTES, write, part)

    def token_name(self, token_id: int, entry: Logprob | None = None) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        if entry and entry.decoded_token is not None:
            return entry.decoded_token
        return self.model.engine.inputs.require_tokenizer("logprobs").decode([token_id])

    async def _prepare(self, prepare: Prepare) -> list[Request]:
        service, upload, inputs = self._service, self._upload, self.model.engine.inputs
        streams = bool(self._body.stream)

        def check() -> list[Request]:
            prompts, params = prepare()
            prompts = [prompt | {"cache_salt": self._body.cache_salt} for prompt in prompts]
            requests = inputs.requests(prompts, params, streams, compiles=False)
            self._log(requests)
            return [replace(x, is_paced=True) for x in requests] if streams else requests

        requests = await service.readers.run(upload.num_bytes, check)
        num_tokens, params = sum(len(x.prompt_token_ids) for x in requests), requests[0].params
        if params.prompt_logprobs is not None:
            self._unsent.check_alone(num_tokens * (1 + params.prompt_logprobs) * BYTES_PER_LOGPROB)
        if form := params.structured_outputs:
            requests = await service.compilers.run(form._length(), inputs.compiled, requests)
        # From here the limit on samples bounds the prompts. The rest of the body is still held.
        upload.hold(max(0, upload.num_bytes - _BODY_BYTES_PER_TOKEN * num_tokens))
        return requests

    def _account(self, prompt: PromptView, delta: SampleDelta) -> Part:
        sample, body = delta.output, self._body
        self.num_generated += len(sample.token_ids)
        if not prompt.is_counted:
            prompt.is_counted = True
            self._num_prompt_tokens += len(prompt.token_ids)
        if sample.index == 0:
            self._num_cached_tokens += delta.num_cached_tokens - prompt.num_cached_tokens
            prompt.num_cached_tokens = delta.num_cached_tokens
        cost = 8 + len(sample.text) // 32 + len(sample.token_ids) // 32
        cost += delta.logprobs.num_entries if delta.logprobs else 0
        if (prompt.index, sample.index) not in self._started:
            self._started.add((prompt.index, sample.index))
            cost += prompt.logprobs.num_entries if prompt.logprobs else 0
            if body.echo or body.return_token_ids:
                cost += len(prompt.token_ids) // 8 + len(prompt.text or "") // 256
        return Part(prompt, sample, delta.logprobs, cost)

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self.num_generated,
            "total_tokens": self._num_prompt_tokens + self.num_generated,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
        }

    def _log(self, requests: list[Request]) -> None:
        settings = self._service.settings
        for request in requests if settings.enable_log_requests else ():
            shown = (request.prompt or request.prompt_token_ids)[: settings.max_log_len]
            # As reprs, so that no text can pass for another line of the log.
            logger.info("request %r: n=%d, prompt %r", self.id, request.params.n, shown)


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)
