"""The sample of an embedding request: it gathers hidden rows, and ends with its prompt."""

import numpy as np

from jaxllm.engine.requests.completion import PromptOnly
from jaxllm.engine.requests.request import Request, SampleDelta
from jaxllm.engine.sampling.settings import Logprobs
from jaxllm.engine.scheduling.scheduler import Chunk
from jaxllm.engine.scheduling.sequence import SharedPrompt
from jaxllm.files.contents.pooling_files import Pooling

_MIN_NORM = 1e-12


class Embedding(PromptOnly):
    is_pooled = True

    def __init__(self, request: Request, pooling: Pooling) -> None:
        # Under causal attention, no later token changes the first.
        token_ids = request.prompt_token_ids[: 1 if pooling.kind == "CLS" else None]
        prompt = SharedPrompt(token_ids, request.salts, request.media)
        super().__init__(request, prompt, 0, 0, len(token_ids) + 1, frozenset(), None)
        self._pooling, self._total = pooling, np.zeros(0)
        self._embedding: np.ndarray | None = None
        self.sequence.reads_cache = pooling.kind != "MEAN"  # the cache holds no hidden rows

    def add_pooled(self, row: np.ndarray, chunk: Chunk) -> bool:
        """Takes what was pooled from the chunk. False if that is not finite."""
        # After a preemption or an update, a mean starts again at 0.
        is_sum = self._pooling.kind == "MEAN" and chunk.start > 0
        self._total = self._total + row if is_sum else row.astype(np.float64)
        return bool(np.isfinite(row).all())

    def add_token(self, token_id: int, logprobs: Logprobs | None, row: int, version: str) -> None:
        pooling = self._pooling
        vector = self._total[: pooling.dimensions]
        if pooling.kind == "MEAN":
            vector = vector / len(self.sequence.prompt.token_ids)
        if pooling.normalizes:
            vector = vector / max(float(np.linalg.norm(vector)), _MIN_NORM)
        self._embedding = vector.astype(np.float32)
        self.finish("stop")

    def take_delta(self) -> SampleDelta:
        delta = super().take_delta()
        delta.embedding = self._embedding
        return delta
