"""POST /v1/completions."""

from array import array
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain, repeat
from typing import Any

import jaxllm._checks as check
from jaxllm.engine.requests.logprobs import PackedLogprobs
from jaxllm.outputs import Logprob
from jaxllm.sampling_params import SamplingParams
from jaxllm.server.generation import Part, PromptView, Service
from jaxllm.server.openai.job import OpenAIJob, finite
from jaxllm.server.openai.protocol import CompletionRequest
from jaxllm.server.openai.sampling import kept_tokens, requested_structure, sampling_fields
from jaxllm.server.settings import MAX_REPEATED_ENTRIES, MAX_SAMPLES
from jaxllm.server.transport.encoding import Text
from jaxllm.server.transport.guard import Upload
from jaxllm.server.transport.replies import ApiError, Reply
from jaxllm.text.detokenizer import Detokenizer, decode_in_parts


def complete(
    service: Service, body: CompletionRequest, upload: Upload
) -> AsyncGenerator[Reply, None]:
    job = OpenAIJob(service, body, upload, "cmpl", "text_completion")
    prompts = prompts_of("prompt", body.prompt)
    if (num_samples := len(prompts) * (body.n or 1)) > MAX_SAMPLES:
        raise ApiError(400, f"prompts times n must be at most {MAX_SAMPLES:,}", "prompt")
    prepare, writer = partial(_prepare, job, body, prompts), _ChoiceWriter(job, body)
    return job.replies(num_samples, prepare, writer.write, tells_prompt=False)


def prompts_of(name: str, given: Any) -> list[Any]:
    """Unchecked. Of too many, it gives one more than a request may have."""
    if not (isinstance(given, str) or (isinstance(given, list) and given)):
        raise ApiError(400, f"{name} must be text, token ids, or a list of either", name)
    is_single = isinstance(given, str) or not isinstance(given[0], str | list)
    return [given] if is_single else list(given[: MAX_SAMPLES + 1])


def _prepare(
    job: OpenAIJob, body: CompletionRequest, given: list[Any]
) -> tuple[list[Any], SamplingParams]:
    overrides: dict[str, Any] = {"max_tokens": body.max_tokens}
    if body.max_tokens == 0 and body.logprob_token_ids:
        raise ApiError(400, "logprob_token_ids needs max_tokens above 0", "logprob_token_ids")
    if body.echo and body.prompt_logprobs is None:
        overrides["prompt_logprobs"] = body.logprobs
    overrides["structured_outputs"] = requested_structure(body)
    params = job.model.sampling_params(sampling_fields(body, body.logprobs) | overrides)
    prompts: list[Any] = []
    inputs = job.model.engine.inputs
    if body.echo or body.logprobs is not None:
        inputs.require_tokenizer("echo" if body.echo else "logprobs")
    for prompt in given:
        if not isinstance(prompt, str | list):
            check.refuse("prompt", "a list of token ids", prompt)
        is_text = isinstance(prompt, str)
        whole: Any = inputs.encode(prompt, body.add_special_tokens) if is_text else prompt
        kept = kept_tokens(body, job.model)
        inputs.require_room(token_ids := whole[kept] if kept else whole, body.max_tokens != 0)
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


class _Echo:
    """A prompt as its choices repeat it."""

    def __init__(self, job: OpenAIJob, prompt: PromptView) -> None:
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
    """Turns samples, whole or piece by piece, into choices. Their arrays are iterators."""

    def __init__(self, job: OpenAIJob, body: CompletionRequest) -> None:
        self._job, self._body = job, body
        self._echo_of = lru_cache(maxsize=1)(partial(_Echo, job))  # its samples come together
        self._offsets: dict[int, _Offsets] = {}  # of the choices under way

    def write(self, part: Part) -> dict[str, Any]:
        job, body = self._job, self._body
        index = part.prompt.index * (body.n or 1) + part.sample.index
        echo = self._echo_of(part.prompt) if body.echo and part.is_first else None
        text = Text([echo.text, part.sample.text]) if echo else part.sample.text
        logprobs = None if body.logprobs is None else self._logprobs(index, part, echo)
        choice = {"index": index, "text": text, "logprobs": logprobs}
        choice |= job.choice_extras(part.sample)
        return choice | job.prompt_extras(part.prompt) if part.is_first else choice

    def _logprobs(self, index: int, part: Part, echo: _Echo | None) -> dict[str, Iterator[Any]]:
        tokenizer, prompt = self._job.model.engine.inputs.require_tokenizer("logprobs"), part.prompt
        if not (counter := self._offsets.pop(index, None)):
            skips = self._body.skip_special_tokens is not False
            detokenizer = Detokenizer(tokenizer, prompt.token_ids, skips)
            counter = _Offsets(detokenizer, len(echo.text) if echo else 0)
        if not part.sample.finished():
            self._offsets[index] = counter
        columns, offsets = self._columns(part.logprobs), counter.of(part.sample.token_ids)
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
