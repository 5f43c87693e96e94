"""What the two generating routes share: running prompts, and the common parts of replies."""

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from jaxllm._frontend.collector import PromptLogprobs
from jaxllm._reporting import logger
from jaxllm.outputs import CompletionOutput, Logprob, RequestOutput
from jaxllm.sampling_params import SamplingParams
from jaxllm.server import protocol
from jaxllm.server.fleet import Fleet
from jaxllm.server.replies import ApiError
from jaxllm.server.settings import Settings
from jaxllm.text.grammar import GRAMMAR_FAILED

_T = TypeVar("_T")

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass
class Service:
    fleet: Fleet
    settings: Settings
    # Their own, so that slow grammars hold up only each other.
    grammar_threads: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(4))


class Job:
    """One HTTP request's prompts, on their way through a model."""

    def __init__(self, service: Service, body: protocol.Generation, id_prefix: str) -> None:
        self._service, self._body = service, body
        self.model = service.fleet.find(body.model)
        self.id = f"{id_prefix}-{body.request_id or uuid.uuid4().hex}"
        self._created = int(time.time())
        self._prompts_seen: dict[int, tuple[int, int]] = {}  # tokens, and those that were cached
        self.num_generated, self._has_logprobs = 0, False

    async def run(
        self, num_prompts: int, prepare: Callable[[], tuple[list[Any], SamplingParams]]
    ) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """Yields outputs with their prompt's index. `prepare` runs on a worker thread."""
        fleet, llm = self._service.fleet, self.model.llm

        inside, num_sent = asyncio.Event(), itertools.count(1)

        def on_sent() -> None:
            if next(num_sent) == num_prompts:
                inside.set()

        with fleet.counting(self.model, num_prompts * (self._body.n or 1)):
            prompts, params = await asyncio.to_thread(prepare)
            self._log(prompts, params)
            self._has_logprobs = params.logprobs is not None
            threads = self._service.grammar_threads if params.structured_outputs else None
            streams = await asyncio.get_running_loop().run_in_executor(
                threads, lambda: llm._generate_all(prompts, params, self.id, on_sent, merges=True)
            )
            async with aclosing(_merge(streams)) as outputs:
                async with fleet.entering(self.model, inside):
                    first = await anext(outputs)
                yield self._account(*first)
                async for index, output in outputs:
                    yield self._account(index, output)

    def envelope(self, kind: str, choices: list[dict[str, Any]], is_last: bool) -> dict[str, Any]:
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

    async def build(self, write: Callable[..., _T], *arguments: Any) -> _T:
        """A whole sample's log-probabilities take long enough to hold up other requests."""
        is_large = self._body.echo or (not self._body.stream and self._has_logprobs)
        return await asyncio.to_thread(write, *arguments) if is_large else write(*arguments)

    def token_name(self, token_id: int, entry: Logprob | None) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        if entry and entry.decoded_token is not None:
            return entry.decoded_token
        return self.model.llm._inputs.require_tokenizer("logprobs").decode([token_id])

    def _account(self, index: int, output: RequestOutput) -> tuple[int, RequestOutput]:
        self._prompts_seen[index] = len(output.prompt_token_ids), output.num_cached_tokens
        for sample in output.outputs:
            self.num_generated += len(sample.token_ids)
            if sample.finish_reason == "error":
                is_own_fault = str(sample.stop_reason).startswith(GRAMMAR_FAILED)
                raise ApiError(400 if is_own_fault else 500, str(sample.stop_reason))
        return index, output

    def _usage(self) -> dict[str, Any]:
        prompt, cached = map(sum, zip(*self._prompts_seen.values(), strict=True))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self.num_generated,
            "total_tokens": prompt + self.num_generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _log(self, prompts: list[Any], params: SamplingParams) -> None:
        settings = self._service.settings
        for prompt in prompts if settings.enable_log_requests else ():
            shown = (prompt.get("prompt") or prompt["prompt_token_ids"])[: settings.max_log_len]
            # As reprs, so that no text can pass for another line of the log.
            logger.info("request %r: n=%d, prompt %r", self.id, params.n, shown)


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def prompt_logprobs_body(rows: PromptLogprobs | None) -> list[Any] | None:
    return rows and [
        row and {id_: asdict(x) | {"logprob": finite(x.logprob)} for id_, x in row.items()}
        for row in rows
    ]


async def _merge(
    streams: list[AsyncGenerator[RequestOutput, None]],
) -> AsyncGenerator[tuple[int, RequestOutput], None]:
    if len(streams) == 1:
        async with aclosing(streams[0]) as stream:
            async for output in stream:
                yield 0, output
        return
    arrivals: asyncio.Queue[tuple[int, RequestOutput | Exception]] = asyncio.Queue()

    async def forward(index: int) -> None:
        try:
            async for output in streams[index]:
                arrivals.put_nowait((index, output))
        except Exception as error:
            arrivals.put_nowait((index, error))

    tasks = [asyncio.create_task(forward(index)) for index in range(len(streams))]
    try:
        for _ in streams:
            is_finished = False
            while not is_finished:
                index, arrival = await arrivals.get()
                if isinstance(arrival, Exception):
                    raise arrival
                is_finished = arrival.finished
                yield index, arrival
    finally:
        for task in tasks:
            task.cancel()
