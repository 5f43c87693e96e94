"""POST /v1/embeddings."""

import base64
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from functools import partial
from typing import Any

import jaxllm._checks as check
from jaxllm.engine.requests.request import Request
from jaxllm.pooling_params import PoolingParams
from jaxllm.server.generation import Job, Part, Service
from jaxllm.server.openai import unsupported_fields as unsupported
from jaxllm.server.openai.completions import prompts_of
from jaxllm.server.openai.protocol import EmbeddingRequest
from jaxllm.server.request_fields import refuse_fields
from jaxllm.server.settings import MAX_SAMPLES
from jaxllm.server.transport.encoding import Each
from jaxllm.server.transport.guard import Upload
from jaxllm.server.transport.replies import ApiError, Reply


async def embed(
    service: Service, body: EmbeddingRequest, upload: Upload
) -> AsyncGenerator[Reply, None]:
    model, id_ = service.fleet.find(body.model), f"embd-{uuid.uuid4().hex}"
    refuse_fields(body, unsupported.FOR_EMBEDDINGS)
    if len(given := prompts_of("input", body.input)) > MAX_SAMPLES:
        raise ApiError(400, f"input may have at most {MAX_SAMPLES:,} items", "input")
    with closing(_EmbeddingJob(service, upload, model, id_, False, body)) as job:
        async with aclosing(job.run(len(given), partial(_prepare, body, given))) as running:
            parts = [part async for part in running]
        if any(part.embedding is None for part in parts):
            raise job.aborted()
        data = Each(_entry(part, body.encoding_format == "base64") for part in parts)
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), job.num_prompt_tokens)
        head = {"id": id_, "object": "list", "model": job.model_name}
        yield Reply(head | {"data": data, "usage": usage}, sum(part.cost for part in parts))


class _EmbeddingJob(Job):
    def _requests(self, prompts: list[Any], params: Any) -> list[Request]:
        return self.model.engine.inputs.embedding_requests(prompts, params)


def _prepare(body: EmbeddingRequest, given: list[Any]) -> tuple[list[Any], PoolingParams]:
    for item in given:
        if not isinstance(item, str | list):
            check.refuse("each input", "text or a list of token ids", item)
    params = PoolingParams(
        dimensions=body.dimensions,
        use_activation=body.normalize if body.use_activation is None else body.use_activation,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
    )
    return [{"prompt" if isinstance(x, str) else "prompt_token_ids": x} for x in given], params


def _entry(part: Part, is_packed: bool) -> dict[str, Any]:
    assert part.embedding is not None
    vector = part.embedding.astype("<f4")
    written = base64.b64encode(vector.tobytes()).decode() if is_packed else vector.tolist()
    return {"object": "embedding", "index": part.prompt.index, "embedding": written}
