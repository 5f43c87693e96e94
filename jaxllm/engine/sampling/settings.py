"""Translates a request's `SamplingParams` into the arrays that the sampler takes."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from jaxllm.engine.requests.request import Lookups
from jaxllm.engine.sampling.stages import SETTINGS, SamplerState
from jaxllm.sampling_params import SamplingParams

_FLOAT32_RANGE = (1e-30, 1e30)


@dataclass(slots=True)
class SamplerInputs:
    params: SamplingParams
    lookups: Lookups
    prompt: Sequence[int]
    eos_ids: Collection[int]  # banned until `min_tokens`, like the stop ids
    seed: int
    index: int

    @property
    def is_adjusted(self) -> bool:
        params = self.params
        penalised = params.presence_penalty or params.frequency_penalty
        penalised = penalised or params.repetition_penalty != 1
        return bool(penalised or self.lookups.bias_ids or params.min_tokens)

    def settings(self, slot: int, vocab_size: int) -> np.ndarray:
        params, record = self.params, np.zeros((), SETTINGS)
        record["slot"] = slot
        record["is_adjusted"] = self.is_adjusted
        record["min_position"] = min(len(self.prompt) + params.min_tokens, 2**31 - 1)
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

    def slot_state(self, output_ids: list[int], vocab_size: int) -> SamplerState:
        """Built from the tokens so far, which also restores it after a preemption."""
        in_prompt, is_stop = np.zeros((2, vocab_size), np.bool_)
        in_prompt[np.asarray(self.prompt)] = True
        is_stop[list(self.eos_ids)] = is_stop[np.asarray(self.lookups.stop_id_array)] = True
        counts = np.bincount(np.array(output_ids, np.int32), minlength=vocab_size)
        bias = np.zeros(vocab_size, np.float32)
        bias[np.asarray(self.lookups.bias_ids)] = self.lookups.biases
        last_token = np.int32((output_ids or self.prompt)[-1])
        return SamplerState(last_token, counts.astype(np.int32), in_prompt, is_stop, bias)
