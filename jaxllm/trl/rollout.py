"""The `rollout_func` of TRL's `GRPOTrainer`."""

import os
import sys
import weakref
from typing import Any

from jaxllm._policy import Policy, logprobs_of
from jaxllm.errors import InvalidArgumentError
from jaxllm.sampling_params import SamplingParams
from jaxllm.trl.weights import base_tensors, merged_tensors, separate_adapter

_SETTINGS = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"


class Rollout:
    """Give `GRPOTrainer` `rollout_func=Rollout(model, **keywords)`.

    `model` is the hub id or folder of the trainer's model, and the keywords are those of `LLM`.
    The engine is the attribute `llm`. It sleeps, except while it samples.
    """

    def __init__(self, model: str | os.PathLike[str], **keywords: Any) -> None:
        self._policy = Policy(model, keywords)
        self.llm = self._policy.llm
        self._may_separate = keywords.get("enable_lora", True)
        self._base_of: weakref.ref[Any] | None = None  # the model whose base the engine was sent
        self.llm.sleep()

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """`prompts` holds each prompt once for every sample of its group."""
        prompt_ids, images, *_ = trainer._tokenize_prompts(prompts)
        _refuse_unsupported(trainer, images)
        params, torch = _sampling_params(trainer), sys.modules["torch"]
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        torch.cuda.empty_cache()  # torch holds on to the memory of the last training step
        try:
            with torch.no_grad():
                self._load(model, trainer.state.global_step)
            self.llm.wake_up()
            samples = self._policy.sample(prompt_ids, params)
        finally:
            self.llm.sleep()
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [sample.token_ids for sample in samples],
            "logprobs": [logprobs_of(sample) for sample in samples],
        }

    def _load(self, model: Any, version: int) -> None:
        policy = self._policy
        has_base, self._base_of = bool(self._base_of and self._base_of() is model), None
        if not (adapter := self._may_separate and separate_adapter(model, policy.naming)):
            policy.load(merged_tensors(model), version)
            return
        policy.make_room(adapter)
        base = base_tensors(model) if policy.lacks_weights or not has_base else ()
        policy.load(base, version, adapter)
        self._base_of = weakref.ref(model)


def _refuse_unsupported(trainer: Any, images: Any) -> None:
    features = {
        "use_vllm=True": trainer.use_vllm,
        "more than one training process": trainer.accelerator.num_processes > 1,
        "tools or environments": trainer.tools,  # TRL would sample the later turns itself
        "images": images,
        "a quantized model in the trainer": getattr(trainer.model, "is_quantized", False),
    }
    for name, is_used in features.items():
        if is_used:
            raise InvalidArgumentError(f"jaxllm's rollout does not support {name}")


def _sampling_params(trainer: Any) -> SamplingParams:
    """As TRL makes them for vLLM."""
    settings = {name: getattr(trainer, name) for name in _SETTINGS}
    settings |= {
        "max_tokens": trainer.max_completion_length,
        "logprobs": 0,
        "stop_token_ids": trainer.eos_token_ids,
        **(trainer.args.generation_kwargs or {}),
    }
    given = {name: x for name, x in settings.items() if x is not None or name == "max_tokens"}
    return SamplingParams(**given)
