"""POST /inference/v1/generate: vLLM's route for trainers, with token ids in and out."""

from collections.abc import AsyncGenerator, Iterator
from functools import partial
from typing import Any

from jaxllm.engine.requests.logprobs import PackedLogprobs
from jaxllm.outputs import Logprob
from jaxllm.sampling_params import SamplingParams
from jaxllm.server.generation import Part, Service
from jaxllm.server.openai import unsupported_fields as unsupported
from jaxllm.server.openai.job import OpenAIJob, finite
from jaxllm.server.openai.protocol import TokenSampling, TokensRequest
from jaxllm.server.openai.sampling import requested_structure, sampling_fields
from jaxllm.server.request_fields import refuse_fields
from jaxllm.server.transport.guard import Upload
from jaxllm.server.transport.replies import ApiError, Reply

# As in vLLM, generation_config.json sets none of these. A trainer would not know of its top-k.
_NEUTRAL = {
    name: getattr(SamplingParams, name)
    for name in (
        *("temperature", "top_p", "top_k", "min_p"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    )
}
_OUTER_FIELDS = TokensRequest.model_fields.keys() - {"token_ids", "sampling_params"}


def generate_tokens(
    service: Service, body: TokensRequest, upload: Upload
) -> AsyncGenerator[Reply, None]:
    outer = {name: x for name in _OUTER_FIELDS if (x := getattr(body, name)) is not None}
    # Clients pass on OpenAI's fields inside `sampling_params`, where they mean nothing.
    unset = {"stream": None, "return_token_ids": None, "echo": None}
    flat = body.sampling_params.model_copy(update=unset | outer | {"return_weight_versions": True})
    job = OpenAIJob(service, flat, upload, "generate-tokens", None)
    prepare = partial(_prepare, job, body, flat)
    return job.replies(flat.n or 1, prepare, partial(_choice, job), tells_prompt=True)


def _prepare(
    job: OpenAIJob, body: TokensRequest, flat: TokenSampling
) -> tuple[list[Any], SamplingParams]:
    refuse_fields(body, unsupported.FOR_TOKENS)
    if flat.truncate_prompt_tokens:
        raise ApiError(400, "truncate_prompt_tokens is not supported here", "sampling_params")
    if not isinstance(body.token_ids, list):
        raise ApiError(400, "token_ids must be a list of token ids", "token_ids")
    given = _NEUTRAL | sampling_fields(flat, flat.logprobs) | {"max_tokens": flat.max_tokens}
    given["structured_outputs"] = requested_structure(flat)
    given["detokenize"] = bool(given.get("stop"))  # the reply has no text
    return [{"prompt_token_ids": body.token_ids}], job.model.sampling_params(given)


def _choice(job: OpenAIJob, part: Part) -> dict[str, Any]:
    logprobs = None if part.logprobs is None else {"content": _logprobs(part.logprobs)}
    own = {"index": part.sample.index, "token_ids": part.sample.token_ids, "logprobs": logprobs}
    return own | job.choice_extras(part.sample)


def _logprobs(rows: PackedLogprobs) -> Iterator[dict[str, Any]]:
    for row in rows:
        entries = [_entry(*item) for item in row.items()]
        yield entries[0] | {"top_logprobs": entries}


def _entry(token_id: int, entry: Logprob) -> dict[str, Any]:
    """prime-rl checks `token`, which newer versions of vLLM replace with `token_id`."""
    names = {"token": f"token_id:{token_id}", "token_id": token_id}
    return names | {"logprob": finite(entry.logprob), "rank": entry.rank}
