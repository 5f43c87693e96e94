"""POST /v1/completions."""

from array import array
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, closing
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import chain, repeat
from typing import Any

import jaxllm._checks as check
from jaxllm.engine.requests.logprobs import PackedLogprobs
from jaxllm.outputs import Logprob
from jaxllm.sampling_params import SamplingParams
from jaxllm.server.generation import Job, Part, PromptView, Service, finite
from jaxllm.server.openai.protocol import CompletionRequest
from jaxllm.server.openai.sampling import requested_structure, sampling_params, truncated
from jaxllm.server.settings import MAX_REPEATED_ENTRIES, MAX_SAMPLES
from jaxllm.server.transport.encoding import Each, Text
from jaxllm.server.transport.guard import Upload
from jaxllm.server.transport.replies import ApiError, Reply
from jaxllm.text.detokenizer import Detokenizer, decode_in_parts

_KIND = "text_completion"


async def complete(
    service: Service, body: CompletionRequest, upload: Upload
) -> AsyncGenerator[Reply, None]:
    job, prompts, n = Job(service, body, upload, "cmpl"), _prompts_of(body), body.n or 1
    if len(prompts) * n > MAX_SAMPLES:
        raise ApiError(400, f"prompts times n must be at most {MAX_SAMPLES:,}", "prompt")
    writers: dict[int, _ChoiceWriter] = {}
    echo_of = lru_cache(maxsize=1)(partial(_Echo, job))  # a prompt's samples come together

    def write(part: Part) -> dict[str, Any]:
        index = part.prompt.index * n + part.sample.index
        if not (writer := writers.pop(index, None)):
            writer = _ChoiceWriter(job, body, echo_of(part.prompt) if body.echo else None)
        if not part.sample.finished():
            writers[index] = writer
        return {"index": index} | writer.write(part)

    with closing(job):
        whole = []
        async with aclosing(job.run(len(prompts), lambda: _prepare(job, body, prompts))) as parts:
            async for part in parts:
                if _only_echoes(body):
                    job.num_generated -= len(part.sample.token_ids)
                    sample = replace(part.sample, text="", token_ids=[], finish_reason="length")
                    part = replace(part, sample=sample, logprobs=None)
                if body.stream:
                    choices = [await job.build(write, part)]
                    yield Reply(job.envelope(_KIND, choices, is_last=False), part.cost)
                else:
                    whole.append(part)
        if not body.stream or job.wants_usage_chunk:
            cost = sum(part.cost for part in whole)
            yield Reply(job.envelope(_KIND, Each(map(write, whole)), is_last=True), cost)


def _prompts_of(body: CompletionRequest) -> list[Any]:
    if not (isinstance(body.prompt, str) or (isinstance(body.prompt, list) and body.prompt)):
        raise ApiError(400, "prompt must be text, token ids, or a list of either", "prompt")
    is_single = isinstance(body.prompt, str) or not isinstance(body.prompt[0], str | list)
    return [body.prompt] if is_single else list(body.prompt[: MAX_SAMPLES + 1])


def _prepare(
    job: Job, body: CompletionRequest, given: list[Any]
) -> tuple[list[Any], SamplingParams]:
    overrides: dict[str, Any] = {"logprobs": body.logprobs, "max_tokens": body.max_tokens}
    if _only_echoes(body):
        overrides["max_tokens"] = 1
    if body.echo and body.prompt_logprobs is None:
        overrides["prompt_logprobs"] = body.logprobs
    structure = requested_structure(body)
    params = sampling_params(body, job.model, structured_outputs=structure, **overrides)
    prompts: list[Any] = []
    inputs = job.model.engine.inputs
    if body.echo or body.logprobs is not None:
        inputs.require_tokenizer("echo" if body.echo else "logprobs")
    for prompt in given:
        if not isinstance(prompt, str | list):
            check.refuse("prompt", "a list of token ids", prompt)
        is_text = isinstance(prompt, str)
        whole: Any = inputs.encode(prompt, body.add_special_tokens) if is_text else prompt
        inputs.require_room(token_ids := truncated(whole, body, job.model))
        token_ids = check.token_ids("prompt", token_ids, inputs.vocab_size)
        text = prompt if is_text and len(token_ids) == len(whole) else None
        prompts.append({"prompt": text, "prompt_token_ids": array("i", token_ids)})
    per_token = bool(body.echo) + (
        0 if params.prompt_logprobs is None else 1 + params.prompt_logprobs
    )
    num_tokens = sum(len(prompt["prompt_token_ids"]) for prompt in prompts)
    if (params.n - 1) * num_tokens * per_token > MAX_REPEATED_ENTRIES:
        raise ApiError(400, "the prompt's tokens and logprobs are too many to repeat n times", "n")
    return prompts, params


def _only_echoes(body: CompletionRequest) -> bool:
    return bool(body.echo) and body.max_tokens == 0


class _Echo:
    """A prompt as its choices repeat it."""

    def __init__(self, job: Job, prompt: PromptView) -> None:
        self._tokenizer = job.model.engine.inputs.require_tokenizer("echo")
        self._token_ids = prompt.token_ids
        self.text = prompt.text or self._decoded

    @cached_property
    def _decoded(self) -> str:
        return "".join(decode_in_parts(self._tokenizer, self._token_ids))

    @cached_property
    def offsets(self) -> list[int]:
        """What the tokenizer added to the text, such as BOS, takes no room in it."""
        # Not `rfind`, which can take the square of the length.
        start = self._decoded[::-1].find(self.text[::-1])
        num_added = 0 if start < 0 else len(self._decoded) - start - len(self.text)
        starts = _Offsets(Detokenizer(self._tokenizer, [], skip_special=False)).of(self._token_ids)
        return [min(max(0, start - num_added), len(self.text)) for start in starts]


class _ChoiceWriter:
    """Turns one sample, whole or piece by piece, into choices. Their arrays are iterators."""

    def __init__(self, job: Job, body: CompletionRequest, echo: _Echo | None) -> None:
        self._job, self._body, self._echo = job, body, echo
        self._is_first = True
        self._offsets: _Offsets | None = None

    def write(self, part: Part) -> dict[str, Any]:
        body, prompt, choice = self._body, part.prompt, self._job.choice_extras(part.sample)
        echo, self._echo = self._echo, None
        if self._is_first:
            self._is_first = False
            if body.prompt_logprobs is not None:
                choice["prompt_logprobs"] = prompt.logprobs_body()
            if body.return_token_ids:
                is_repeated = (body.n or 1) > 1
                choice["prompt_token_ids"] = (
                    prompt.token_ids_body if is_repeated else prompt.token_ids
                )
        text = Text([echo.text, part.sample.text]) if echo else part.sample.text
        logprobs = None if body.logprobs is None else self._logprobs(part, echo)
        return {"text": text, "logprobs": logprobs} | choice

    def _logprobs(self, part: Part, echo: _Echo | None) -> dict[str, Iterator[Any]]:
        tokenizer, prompt = self._job.model.engine.inputs.require_tokenizer("logprobs"), part.prompt
        if self._offsets is None:
            skips = self._body.skip_special_tokens is not False
            detokenizer = Detokenizer(tokenizer, prompt.token_ids, skips)
            self._offsets = _Offsets(detokenizer, len(echo.text) if echo else 0)
        columns, offsets = self._columns(part.logprobs), self._offsets.of(part.sample.token_ids)
        if echo:
            scored = self._columns(prompt.logprobs)
            first = self._unscored(prompt.token_ids[:1])
            # Some are left if the request was aborted.
            rest = self._unscored(prompt.token_ids[1 + len(prompt.logprobs or ()) :])
            columns = list(map(chain, first, scored, rest, columns))
            offsets = chain(echo.offsets, offsets)
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return dict(zip(names, [*columns, offsets], strict=True))

    def _columns(self, rows: PackedLogprobs | None) -> list[Iterator[Any]]:
        if not rows:
            return [iter(())] * 3
        return [
            (self._job.token_name(*entry) for entry in rows.own_entries()),
            (finite(entry.logprob) for _, entry in rows.own_entries()),
            map(self._top_logprobs, rows),
        ]

    def _unscored(self, token_ids: list[int]) -> list[Iterator[Any]]:
        names = map(self._job.token_name, token_ids)
        return [names, repeat(None, len(token_ids)), repeat(None, len(token_ids))]

    def _top_logprobs(self, row: dict[int, Logprob]) -> dict[str, float]:
        # Several tokens may print alike, and then the likeliest must be the one that stays.
        ranked = sorted(row.items(), key=lambda item: item[1].logprob)
        return {self._job.token_name(id_, x): finite(x.logprob) for id_, x in ranked}


@dataclass
class _Offsets:
    """Where tokens start in a text. Those that share a character all start at it."""

    detokenizer: Detokenizer
    length: int = 0

    def of(self, token_ids: list[int]) -> Iterator[int]:
        for token_id in token_ids:
            start = self.length
            self.length += len(self.detokenizer.push(token_id))
            yield start
