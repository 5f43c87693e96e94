"""Makes a request's samples, on the engine's thread."""

import random

from jaxllm.engine.requests.completion import Completion, PromptOnly
from jaxllm.engine.requests.embedding import Embedding
from jaxllm.engine.requests.request import Request
from jaxllm.engine.scheduling.sequence import SharedPrompt
from jaxllm.text.detokenizer import Detokenizer
from jaxllm.text.tokenizer import Tokenizer


class CompletionFactory:
    def __init__(
        self, tokenizer: Tokenizer | None, eos_ids: frozenset[int], max_model_len: int, seed: int
    ) -> None:
        self._tokenizer, self._eos_ids, self._max_model_len = tokenizer, eos_ids, max_model_len
        self._seeds = random.Random(seed)

    def __call__(self, request: Request) -> list[Completion]:
        """A completion for each of the request's `n` samples."""
        if request.pooling:
            return [Embedding(request, request.pooling)]
        params, detokenizer = request.params, None
        seed = request.seed if params.seed is None else params.seed
        seed = self._seeds.getrandbits(64) if seed is None else seed
        prompt = SharedPrompt(request.prompt_token_ids, request.salts, request.media)
        if self._tokenizer and params.detokenize:
            detokenizer = Detokenizer(self._tokenizer, prompt.token_ids, params.skip_special_tokens)
        kind = PromptOnly if params.max_tokens == 0 else Completion
        return [
            kind(request, prompt, i, seed, self._max_model_len, self._eos_ids, detokenizer)
            for i in range(params.n)
        ]
