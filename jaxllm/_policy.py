"""An engine whose weights belong to a trainer: what the rollouts of Tunix and TRL share."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxllm._base_llm import handle_of
from jaxllm.engine.requests.request import Request
from jaxllm.errors import EngineError, InvalidArgumentError
from jaxllm.files.adapters.adapter import Adapter
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.files.tensors import some_of
from jaxllm.llm import LLM
from jaxllm.lora_request import LoRARequest
from jaxllm.outputs import CompletionOutput
from jaxllm.sampling_params import SamplingParams
from jaxllm.weights.adapter_slots.limits import names_of

Tensors = Mapping[str, Any]

_DEFAULTS = {
    # The trainer's weights and optimizer stay while the engine samples, and may not exist yet.
    "gpu_memory_utilization": 0.3,
    "logprobs_mode": "processed_logprobs",  # trainers divide their logits by the temperature
    "language_model_only": True,  # rollouts are text, and a tower would take the trainer's memory
    "skip_tokenizer_init": True,
    "sleep_level": 2,
}
_UPDATE_BYTES = 2**29
_ADAPTER = LoRARequest("policy", 2**31 - 1)  # an id that a user's own adapter is unlikely to have


def describe(model: str | os.PathLike[str], keywords: Mapping[str, Any]) -> Checkpoint:
    """The config and the names of an engine with these keywords. It reads no weights."""
    own: dict[str, Any] = {name: keywords.get(name) for name in ("revision", "hf_overrides")}
    return Checkpoint(model, dtype="auto", load_format="dummy", **own)


class _PolicyLLM(LLM):
    """To its user, the trainer's adapter is part of the weights."""

    adapter: Adapter | None = None
    adapter_version = ""
    is_merged = False  # so its weights are no longer the trainer's base

    def restart(self, model: str | os.PathLike[str], **keywords: Any) -> None:
        """Starts a new engine in this same object, which a user may hold."""
        self.close()
        super().__init__(model, **keywords)

    def get_weight_version(self) -> str:
        return self.adapter_version if self.adapter else super().get_weight_version()

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        if self.adapter:
            if is_awake := not self.is_sleeping():
                self.sleep(0, "wait")  # or requests under way would get the adapter twice
            try:
                self.update_weights(self.adapter, weight_version=self.adapter_version)
                self.adapter, self.is_merged = None, True
            finally:
                if is_awake:
                    self.wake_up()
        super().save_checkpoint(path)

    def _with_adapters(self, requests: list[Request], lora_request: Any) -> list[Request]:
        is_policy = self.adapter and lora_request is None
        return super()._with_adapters(requests, _ADAPTER if is_policy else lora_request)


class Policy:
    def __init__(
        self,
        model: str | os.PathLike[str],
        keywords: Mapping[str, Any],
        adapter: Adapter | None = None,
    ) -> None:
        """The engine gets room for adapters like `adapter`."""
        self._model, self._given = model, keywords
        self.naming = describe(model, keywords).naming
        self._keywords = self._keywords_for(adapter)
        self.llm = _PolicyLLM(model, **self._keywords)
        self.forget_weights()

    @property
    def lacks_weights(self) -> bool:
        """Whether the next `load` must cover the whole model."""
        has_all = handle_of(self.llm).snapshot().has_all_weights
        return bool(self._never_given) or self.llm.is_merged or not has_all

    def forget_weights(self) -> None:
        plain = set(self.naming.parameters()) - self.naming.fields.keys()
        # A trainer has no scales, whether of quantized weights or of an FP8 cache.
        self._never_given = self.naming.units(x for x in plain if not x.endswith("_scale"))

    def make_room(self, adapter: Adapter) -> None:
        """Starts the engine anew, unless it has room for adapters like this one."""
        if (keywords := self._keywords_for(adapter)) != self._keywords:
            self.forget_weights()
            self.llm.restart(self._model, **keywords)
            self._keywords = keywords

    def load(self, groups: Iterable[Tensors], version: int, adapter: Adapter | None = None) -> None:
        """Takes groups as they are made, so that no second copy of the model ever exists.

        Follow it with a wake.
        """
        if not self.llm.is_sleeping():
            self.llm.sleep(0, "keep")  # or a token could come from half an update
        for tensors in _joined(groups):
            self.llm.update_weights(tensors, weight_version=version)
            if self._never_given:
                names = filter(None, map(self.naming.plain_name, tensors))
                self._never_given -= self.naming.units(self.naming.tied.get(x, x) for x in names)
            tensors.clear()
        if self._never_given:
            raise InvalidArgumentError(
                f"the trainer's model lacks {some_of(self.naming.summarise(self._never_given))}. "
                "Is it the model that the rollout was given?"
            )
        if adapter:
            self.llm.wake_up(["weights"])  # or the adapter would wait on the host
            self.llm.add_lora(_ADAPTER, adapter)
        self.llm.adapter, self.llm.adapter_version = adapter, str(version)
        self.llm.is_merged = False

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

    def _keywords_for(self, adapter: Adapter | None) -> dict[str, Any]:
        # The base never changes, so it waits on the host, and is sent only once.
        own = {"sleep_level": 1, **_room_for(adapter)} if adapter else {}
        return {**_DEFAULTS, **own, **self._given}


def logprobs_of(sample: CompletionOutput) -> list[float]:
    rows = zip(sample.logprobs or (), sample.token_ids, strict=True)
    return [row[token].logprob for row, token in rows]


def _room_for(adapter: Adapter) -> dict[str, Any]:
    """A step pays for every matrix that has slots, so the others get none."""
    names = {x for path in adapter.matrices for x in names_of(path) if x in path.split(".")}
    return {
        "enable_lora": True,
        "max_lora_rank": adapter.rank,
        "lora_target_modules": sorted(names),
        "enable_lora_embedding_modules": True,  # as far as they are among those
    }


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
