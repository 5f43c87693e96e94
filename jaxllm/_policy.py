"""An engine whose weights belong to a trainer: what the rollouts of Tunix and TRL share."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxllm._base_llm import handle_of
from jaxllm.errors import EngineError, InvalidArgumentError
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.files.source import some_of
from jaxllm.llm import LLM
from jaxllm.outputs import CompletionOutput
from jaxllm.sampling_params import SamplingParams

Tensors = Mapping[str, Any]

_DEFAULTS = {
    # The trainer's weights and optimizer stay while the engine samples, and may not exist yet.
    "gpu_memory_utilization": 0.3,
    "logprobs_mode": "processed_logprobs",  # trainers divide their logits by the temperature
    "skip_tokenizer_init": True,
    "sleep_level": 2,
}
_UPDATE_BYTES = 2**29


def describe(model: str | os.PathLike[str], keywords: Mapping[str, Any]) -> Checkpoint:
    """The config and the names of an engine with these keywords. It reads no weights."""
    own: dict[str, Any] = {name: keywords.get(name) for name in ("revision", "hf_overrides")}
    return Checkpoint(model, dtype="auto", load_format="dummy", **own)


class Policy:
    def __init__(self, model: str | os.PathLike[str], keywords: Mapping[str, Any]) -> None:
        self._naming = describe(model, keywords).naming
        self.llm = LLM(model, **{**_DEFAULTS, **keywords})
        plain = set(self._naming.parameters()) - self._naming.fields.keys()
        # A trainer has no scales, whether of quantized weights or of an FP8 cache.
        self._never_given = self._naming.units(x for x in plain if not x.endswith("_scale"))

    def load(self, groups: Iterable[Tensors], version: int) -> None:
        """Takes groups as they are made, so that no second copy of the model ever exists.

        The engine is left asleep. The first load must cover the whole model.
        """
        if not self.llm.is_sleeping():
            self.llm.sleep(0, "keep")  # or a token could come from half an update
        for tensors in _joined(groups):
            self.llm.update_weights(tensors, weight_version=version)
            if self._never_given:
                names = filter(None, map(self._naming.plain_name, tensors))
                self._never_given -= self._naming.units(self._naming.tied.get(x, x) for x in names)
            tensors.clear()
        if self._never_given:
            raise InvalidArgumentError(
                f"the trainer's model lacks {some_of(self._naming.summarise(self._never_given))}. "
                "Is it the model that the rollout was given?"
            )

    def sample(
        self, prompts: Sequence[Sequence[int]], params: SamplingParams
    ) -> list[CompletionOutput]:
        """One sample for each prompt. Equal prompts get different draws."""
        if params.seed is not None or params.n != 1:
            raise InvalidArgumentError(
                "the trainer repeats each prompt, so a request takes neither n nor a seed. "
                "Give the seed to the rollout"
            )
        limit = handle_of(self.llm).info.capacity.max_model_len
        if (longest := max(map(len, prompts))) + (params.max_tokens or 1) > limit:
            raise InvalidArgumentError(
                f"a prompt of {longest} tokens and {params.max_tokens} new tokens do not fit in "
                f"{limit}. Give the rollout a larger max_model_len"
            )
        requests: list[Any] = [{"prompt_token_ids": list(map(int, ids))} for ids in prompts]
        samples = [x.outputs[0] for x in self.llm.generate(requests, params, use_tqdm=False)]
        for sample in samples:
            if sample.finish_reason not in ("stop", "length"):  # it must not be trained on
                raise EngineError(f"a sample failed: {sample.stop_reason or sample.finish_reason}")
        return samples


def logprobs_of(sample: CompletionOutput) -> list[float]:
    rows = zip(sample.logprobs or (), sample.token_ids, strict=True)
    return [row[token].logprob for row, token in rows]


def _joined(groups: Iterable[Tensors]) -> Iterator[dict[str, Any]]:
    """Every update has a fixed cost, so small groups go together."""
    tensors: dict[str, Any] = {}
    num_bytes = 0
    for group in groups:
        tensors |= group
        num_bytes += sum(x.nbytes for x in group.values())
        del group
        if num_bytes >= _UPDATE_BYTES:
            yield tensors
            tensors, num_bytes = {}, 0
    if tensors:
        yield tensors
