"""What the generating routes share: a job from their body, and all of a reply but choices."""

import base64
import io
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, closing
from typing import Any

import numpy as np

from jaxllm.outputs import CompletionOutput, Logprob
from jaxllm.server.generation import Job, Part, Prepare, PromptView, Service
from jaxllm.server.openai.protocol import Generation, StreamOptions
from jaxllm.server.transport.encoding import BLOCK_BYTES, Each, Text
from jaxllm.server.transport.exchange import request_id
from jaxllm.server.transport.guard import Upload
from jaxllm.server.transport.replies import Reply

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class OpenAIJob(Job):
    def __init__(
        self, service: Service, body: Generation, upload: Upload, id_prefix: str, kind: str | None
    ) -> None:
        """Without a `kind` of object, replies have the head of vLLM's own route."""
        id_, created = f"{id_prefix}-{body.request_id or request_id()}", int(time.time())
        model, repeats = service.fleet.find(body.model), bool(body.echo or body.return_token_ids)
        super().__init__(service, upload, model, id_, bool(body.stream), body, repeats)
        self._names_by_id = body.return_tokens_as_token_ids
        if self._names_by_id is None:
            self._names_by_id = model.settings.return_tokens_as_token_ids
        names = {"id": id_, "object": kind} if kind else {"request_id": id_}
        self._head = names | {"created": created, "model": self.model_name}
        self._body = body

    async def replies(
        self, num_samples: int, prepare: Prepare, write: Callable[[Part], Any], tells_prompt: bool
    ) -> AsyncGenerator[Reply, None]:
        """`write` gives a part's choice. If `tells_prompt`, the first reply has `prompt_extras`."""
        options = self._body.stream_options or StreamOptions()
        counts, always_counts = options.include_usage, options.continuous_usage_stats
        if self.model.settings.enable_force_include_usage:
            counts = always_counts = True
        with closing(self):
            async with aclosing(self.run(num_samples, prepare)) as parts:
                if not self.streams:
                    whole = [part async for part in parts]
                    body = {"choices": Each(map(write, whole)), "usage": self._usage()}
                    extras = self.prompt_extras(whole[0].prompt) if tells_prompt else {}
                    yield Reply(self._head | body | extras, sum(part.cost for part in whole))
                    return
                async for part in parts:
                    if choice := await self.build(write, part):
                        body = {**self._head, "choices": [choice]}
                        if counts:
                            body["usage"] = self._usage() if always_counts else None
                        if tells_prompt:
                            body, tells_prompt = body | self.prompt_extras(part.prompt), False
                        yield Reply(body, part.cost)
            if counts:
                yield Reply({**self._head, "choices": [], "usage": self._usage()})

    def prompt_extras(self, prompt: PromptView) -> dict[str, Any]:
        extras: dict[str, Any] = {}
        if self._body.prompt_logprobs is not None:
            extras["prompt_logprobs"] = _prompt_logprobs(prompt)
        if self._body.return_token_ids:
            is_repeated = (self._body.n or 1) > 1
            extras["prompt_token_ids"] = prompt.repeated_ids if is_repeated else prompt.token_ids
        return extras

    def choice_extras(self, sample: CompletionOutput) -> dict[str, Any]:
        extras: dict[str, Any] = {"finish_reason": sample.finish_reason}
        extras["stop_reason"] = sample.stop_reason
        if self._body.return_token_ids:
            extras["token_ids"] = sample.token_ids
        if self._body.return_weight_versions and sample.finished():
            version = self.adapter and self.adapter.spec.version
            own = {"version": version} if version else {}
            extras["weight_versions"] = [
                {name: x for name, x in vars(span).items() if x is not None} | own
                for span in sample.weight_versions
            ]
        if sample.routed_experts is not None:
            extras["routed_experts"] = self._encoded_routes(sample.routed_experts)
        return extras

    def token_name(self, token_id: int, entry: Logprob | None = None) -> str:
        if self._names_by_id:
            return f"token_id:{token_id}"
        if entry and entry.decoded_token is not None:
            return entry.decoded_token
        return self.model.engine.inputs.require_tokenizer("logprobs").decode([token_id])

    def _encoded_routes(self, routes: np.ndarray) -> Text | dict[str, Any]:
        if self.model.settings.routed_experts_format == "vllm":
            np.save(file := io.BytesIO(), routes)
            return _base64(file.getbuffer())
        # prime-rl's client looks for `data` as the first key.
        layout = {"shape": list(routes.shape), "dtype": routes.dtype.name}
        start = self._body.routed_experts_prompt_start or 0
        return {"data": _base64(routes.reshape(-1).view(np.uint8).data), **layout, "start": start}

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.num_prompt_tokens,
            "completion_tokens": self.num_generated,
            "total_tokens": self.num_prompt_tokens + self.num_generated,
            "prompt_tokens_details": {"cached_tokens": self.num_cached_tokens},
        }


def _prompt_logprobs(prompt: PromptView) -> Iterator[Any]:
    yield None
    for row in prompt.logprobs or ():
        yield {id_: vars(x) | {"logprob": finite(x.logprob)} for id_, x in row.items()}


def _base64(data: memoryview) -> Text:
    """In blocks, since encoding holds the GIL."""
    size = BLOCK_BYTES // 4 * 3
    return Text(base64.b64encode(data[x : x + size]).decode() for x in range(0, len(data), size))


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)
