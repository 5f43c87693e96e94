"""The host's side of sampling: the arrays that the device takes and gives, and their making."""

import hashlib
import math
from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxllm.sampling_params import SamplingParams
from jaxllm.text.stop_strings import StopStrings

_FLOAT32_RANGE = (1e-30, 1e30)
# In place of a token: its logits held NaN or infinity, or the row has fewer tokens than others.
# `REJECTED` is like `NO_TOKEN`, for a place that had a draft.
NOT_FINITE, NO_TOKEN, REJECTED = -1, -2, -3
DRAWS = ("greedy", "random", "nucleus")
MAX_SMALL_TOP_K = 64  # up to this top_k, the candidates are sorted
MIN_DRAWN_TOP_P = 0.7  # from here, all 15 draws miss the nucleus less than once in 2 ** 26


SETTINGS = np.dtype(
    [
        ("slot", np.int32),
        ("position", np.int32),  # of the token to be sampled
        ("has_penalties", np.int32),  # the slot's counts and bias are valid and apply
        ("min_position", np.int32),  # stop tokens are banned before it
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("repetition_penalty", np.float32),
        ("temperature", np.float32),  # 0 is greedy
        ("min_p", np.float32),
        ("top_k", np.int32),  # 0 is off
        ("top_p", np.float32),  # 0 is off
        ("drawn_top_p", np.float32),  # in its place, where the draw applies it and no stage does
        ("key_high", np.uint32),
        ("key_low", np.uint32),
    ]
)
NUM_SETTINGS = SETTINGS.itemsize // 4


class SamplerState(NamedTuple):
    """One row for each slot."""

    last_token: Any
    output_counts: Any
    in_prompt: Any
    is_stop: Any
    bias: Any


class Logprobs(NamedTuple):
    """Each has a row for each token. The last three are None unless some row asked for them."""

    own: Any  # the token's log-probability, its rank, and the log of the softmax's divisor
    top_logprobs: Any = None
    top_ids: Any = None
    listed: Any = None  # of `logprob_token_ids`


def choose_stages(settings: np.ndarray) -> list[str]:
    """The stages that an array of `SETTINGS` needs, in their order."""
    needs = {"penalties": settings["has_penalties"]}
    if np.count_nonzero(settings["temperature"]):  # greedy rows have no cut-offs
        top_k, top_p = settings["top_k"], settings["top_p"]
        are_small = top_k.max() <= MAX_SMALL_TOP_K and not np.count_nonzero(top_p[top_k == 0])
        needs["temperature"] = settings["temperature"]
        needs |= {"small_top_k": top_k} if are_small else {"top_k": top_k, "top_p": top_p}
    return [name for name, values in needs.items() if np.count_nonzero(values)]


def choose_draw(settings: np.ndarray) -> str:
    if np.count_nonzero(settings["drawn_top_p"]):
        return "nucleus"
    return "random" if np.count_nonzero(settings["temperature"]) else "greedy"


class Lookups:
    """The fields of a `SamplingParams` that may be large, in the forms that the engine reads.

    They are made on the caller's thread, once for all prompts and samples.
    """

    __slots__ = ("bias_ids", "biases", "stop_id_array", "stop_ids", "stop_strings")

    def __init__(self, params: SamplingParams, suppressed_ids: Iterable[int] = ()) -> None:
        self.stop_strings = StopStrings(params.stop) if params.stop else None
        self.stop_ids = frozenset(params.stop_token_ids or ())
        self.stop_id_array = array("i", self.stop_ids)
        bias = dict.fromkeys(suppressed_ids, -math.inf) | (params.logit_bias or {})
        self.bias_ids, self.biases = array("i", bias), array("f", bias.values())


@dataclass(slots=True)
class SamplerInputs:
    params: SamplingParams
    lookups: Lookups
    prompt: Sequence[int]
    eos_ids: Collection[int]  # banned until `min_tokens`, like the stop ids
    seed: int
    index: int

    @property
    def has_penalties(self) -> bool:
        params = self.params
        penalised = params.presence_penalty or params.frequency_penalty
        penalised = penalised or params.repetition_penalty != 1
        return bool(penalised or self.lookups.bias_ids or params.min_tokens)

    def settings(self, slot: int, vocab_size: int, needs_cut_logits: bool) -> np.ndarray:
        """Only a request's own fields say how it is drawn, so that its seed has one meaning."""
        params, record = self.params, np.zeros((), SETTINGS)
        record["slot"] = slot
        record["has_penalties"] = self.has_penalties
        record["min_position"] = min(len(self.prompt) + params.min_tokens, 2**31 - 1)
        record["presence_penalty"] = params.presence_penalty
        record["frequency_penalty"] = params.frequency_penalty
        record["repetition_penalty"] = np.clip(params.repetition_penalty, *_FLOAT32_RANGE)
        if params.temperature:
            record["temperature"], record["min_p"] = params.temperature, params.min_p
            record["top_k"] = params.top_k if 0 < params.top_k < vocab_size else 0
            if params.top_p < 1:
                is_cut = needs_cut_logits or record["top_k"] or params.top_p < MIN_DRAWN_TOP_P
                record["top_p" if is_cut else "drawn_top_p"] = max(params.top_p, _FLOAT32_RANGE[0])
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
