"""Translates a request's `SamplingParams` into the arrays that the sampler takes."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from jaxllm.engine.sampler import SETTINGS, SamplerState
from jaxllm.sampling_params import SamplingParams

_FLOAT32_RANGE = (1e-30, 1e30)


@dataclass(frozen=True)
class SamplerInputs:
    params: SamplingParams
    num_prompt_tokens: int
    stop_ids: Collection[int]  # banned until `min_tokens`
    seed: int
    index: int

    @property
    def is_adjusted(self) -> bool:
        params = self.params
        penalised = params.presence_penalty or params.frequency_penalty
        penalised = penalised or params.repetition_penalty != 1
        return bool(penalised or params.logit_bias or params.min_tokens)

    def settings(self, slot: int, vocab_size: int) -> np.ndarray:
        params, record = self.params, np.zeros((), SETTINGS)
        record["slot"] = slot
        record["is_adjusted"] = self.is_adjusted
        record["min_position"] = min(self.num_prompt_tokens + params.min_tokens, 2**31 - 1)
        record["presence_penalty"] = params.presence_penalty
        record["frequency_penalty"] = params.frequency_penalty
        record["repetition_penalty"] = np.clip(params.repetition_penalty, *_FLOAT32_RANGE)
        if params.temperature:
            record["temperature"], record["min_p"] = params.temperature, params.min_p
            record["top_k"] = params.top_k if 0 < params.top_k < vocab_size else 0
            record["top_p"] = np.clip(params.top_p, *_FLOAT32_RANGE) if params.top_p < 1 else 0
            # `jax.random.key` would drop the seed's high bits.
            digest = hashlib.sha256(f"{self.seed} {self.index}".encode()).digest()
            record["key_high"], record["key_low"] = np.frombuffer(digest, "<u4", 2)
        return record

    def slot_state(self, token_ids: list[int], vocab_size: int) -> SamplerState:
        """Built from the tokens so far, which also restores it after a preemption."""
        tokens = np.array(token_ids)
        in_prompt, is_stop = np.zeros((2, vocab_size), np.bool_)
        in_prompt[tokens[: self.num_prompt_tokens]] = True
        is_stop[list(self.stop_ids)] = True
        counts = np.bincount(tokens[self.num_prompt_tokens :], minlength=vocab_size)
        bias, biases = np.zeros(vocab_size, np.float32), self.params.logit_bias or {}
        bias[list(biases)] = list(biases.values())
        return SamplerState(np.int32(tokens[-1]), counts.astype(np.int32), in_prompt, is_stop, bias)
