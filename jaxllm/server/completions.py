"""POST /v1/completions."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from jaxllm import _checks as check
from jaxllm.outputs import CompletionOutput, Logprob, RequestOutput
from jaxllm.sampling_params import SamplingParams
from jaxllm.server.generation import Job, Service, finite, prompt_logprobs_body
from jaxllm.server.protocol import CompletionRequest
from jaxllm.server.replies import ApiError
from jaxllm.server.sampling import requested_structure, sampling_params, truncated
from jaxllm.server.settings import MAX_REPEATED_ENTRIES, MAX_SAMPLES
from jaxllm.text.detokenizer import Detokenizer
from jaxllm.text.tokenizer import Tokenizer

_KIND = "text_completion"


async def complete(service: Service, body: CompletionRequest) -> AsyncGenerator[Any, None]:
    job, prompts, n = Job(service, body, "cmpl"), _prompts_of(body), body.n or 1
    if len(prompts) * n > MAX_SAMPLES:
        raise ApiError(400, f"prompts times n must be at most {MAX_SAMPLES:,}", "prompt")
    choices: dict[int, dict[str, Any]] = {}
    writers: dict[int, _ChoiceWriter] = {}
    async with aclosing(job.run(len(prompts), lambda: _prepare(job, body, prompts))) as outputs:
        async for prompt_index, output in outputs:
            for sample in output.outputs:
                index = prompt_index * n + sample.index
                writer = writers.setdefault(index, _ChoiceWriter(job, body))
                choices[index] = {"index": index} | await job.build(writer.write, output, sample)
                if body.stream:
                    yield job.envelope(_KIND, [choices.pop(index)], is_last=False)
    if not body.stream or job.wants_usage_chunk:
        yield job.envelope(_KIND, [choices[index] for index in sorted(choices)], is_last=True)


def _prompts_of(body: CompletionRequest) -> list[Any]:
    if not (isinstance(body.prompt, str) or (isinstance(body.prompt, list) and body.prompt)):
        raise ApiError(400, "prompt must be text, token ids, or a list of either", "prompt")
    is_single = isinstance(body.prompt, str) or not isinstance(body.prompt[0], str | list)
    return [body.prompt] if is_single else list(body.prompt)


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
    inputs = job.model.llm._inputs
    for prompt in given:
        is_text = isinstance(prompt, str)
        whole = inputs.encode(prompt, body.add_special_tokens) if is_text else prompt
        whole = check.token_ids("prompt", whole, inputs.vocab_size)
        token_ids = truncated(whole, body, job.model)
        text = prompt if is_text and len(token_ids) == len(whole) else None
        prompts.append({"prompt": text, "prompt_token_ids": token_ids})
    per_token = bool(body.echo) + (
        0 if params.prompt_logprobs is None else 1 + params.prompt_logprobs
    )
    num_tokens = sum(len(prompt["prompt_token_ids"]) for prompt in prompts)
    if (params.n - 1) * num_tokens * per_token > MAX_REPEATED_ENTRIES:
        raise ApiError(400, "the prompt's tokens and logprobs are too many to repeat n times", "n")
    return prompts, params


def _only_echoes(body: CompletionRequest) -> bool:
    return bool(body.echo) and body.max_tokens == 0


class _ChoiceWriter:
    """Turns one sample, whole or piece by piece, into choices."""

    def __init__(self, job: Job, body: CompletionRequest) -> None:
        self._job, self._body = job, body
        self._is_first = True
        self._offsets: _Offsets | None = None

    def write(self, output: RequestOutput, sample: CompletionOutput) -> dict[str, Any]:
        body, inputs = self._body, self._job.model.llm._inputs
        if _only_echoes(body):
            self._job.num_generated -= len(sample.token_ids)
            sample = replace(sample, text="", token_ids=[], logprobs=[], finish_reason="length")
        text, token_ids, rows = sample.text, sample.token_ids, list[Any](sample.logprobs or ())
        choice, echoed, prompt_ids = self._job.choice_extras(sample), None, output.prompt_token_ids
        if self._is_first:
            self._is_first = False
            if body.echo:
                echoed = output.prompt or inputs.require_tokenizer("echo").decode(prompt_ids)
                scored = output.prompt_logprobs or []  # short of the prompt, if it was aborted
                rows = [*scored, *[None] * (len(prompt_ids) - len(scored)), *rows]
                text, token_ids = echoed + text, prompt_ids + token_ids
            if body.prompt_logprobs is not None:
                choice["prompt_logprobs"] = prompt_logprobs_body(output.prompt_logprobs)
            if body.return_token_ids:
                choice["prompt_token_ids"] = prompt_ids
        logprobs = None
        if body.logprobs is not None:
            offsets = self._text_offsets(prompt_ids, echoed, sample.token_ids)
            logprobs = self._logprobs(token_ids, rows) | {"text_offset": offsets}
        return {"text": text, "logprobs": logprobs} | choice

    def _text_offsets(
        self, prompt_ids: list[int], echoed: str | None, new_ids: list[int]
    ) -> list[int]:
        tokenizer = self._job.model.llm._inputs.require_tokenizer("logprobs")
        if self._offsets is None:
            skips = self._body.skip_special_tokens is not False
            self._offsets = _Offsets(Detokenizer(tokenizer, prompt_ids, skips), len(echoed or ""))
        in_prompt = [] if echoed is None else _prompt_offsets(tokenizer, prompt_ids, echoed)
        return in_prompt + self._offsets.of(new_ids)

    def _logprobs(
        self, token_ids: list[int], rows: list[dict[int, Logprob] | None]
    ) -> dict[str, list[Any]]:
        name = self._job.token_name
        tokens, logprobs, tops = [], [], []
        for token_id, row in zip(token_ids, rows, strict=True):
            entry = row[token_id] if row else None
            tokens.append(name(token_id, entry))
            logprobs.append(finite(row[token_id].logprob) if row else None)
            # Several tokens may print alike, and then the likeliest must be the one that stays.
            ranked = sorted((row or {}).items(), key=lambda item: item[1].logprob)
            tops.append({name(id_, x): finite(x.logprob) for id_, x in ranked} or None)
        return {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops}


@dataclass
class _Offsets:
    """Where tokens start in a text. Those that share a character all start at it."""

    detokenizer: Detokenizer
    length: int = 0

    def of(self, token_ids: list[int]) -> list[int]:
        starts = []
        for token_id in token_ids:
            starts.append(self.length)
            self.length += len(self.detokenizer.push(token_id))
        return starts


def _prompt_offsets(tokenizer: Tokenizer, token_ids: list[int], text: str) -> list[int]:
    """What the tokenizer added to the text, such as BOS, takes no room in it."""
    num_added = max(0, tokenizer.decode(token_ids).rfind(text))
    starts = _Offsets(Detokenizer(tokenizer, [], skip_special=False)).of(token_ids)
    return [min(max(0, start - num_added), len(text)) for start in starts]
