"""Tunix's interface to a rollout engine."""

import os
from collections.abc import Sequence
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.generate.utils import left_pad_prompt_tokens
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jaxllm._policy import Policy, describe, logprobs_of
from jaxllm.errors import InvalidArgumentError
from jaxllm.sampling_params import SamplingParams
from jaxllm.tunix.actor import Actor


class Rollout(BaseRollout):
    """Give Tunix `rollout_engine=functools.partial(Rollout, model=..., **keywords)`.

    `model` is the hub id or folder that the actor came from, and the keywords are those of `LLM`.
    Tunix supplies the other arguments. The engine is the attribute `llm`.
    """

    def __init__(
        self,
        *,
        model: str | os.PathLike[str],
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: jax.sharding.Mesh,
        rollout_config: RolloutConfig,
        **keywords: Any,
    ) -> None:
        self._actor = Actor(rollout_actor, describe(model, keywords))
        self._tokenizer, self._versions = tokenizer, count()
        keywords = _engine_keywords(rollout_config, mesh) | keywords
        self._policy = Policy(model, keywords, self._actor.adapter(nnx.State({})))
        self.llm = self._policy.llm
        try:
            self.update_params(nnx.state(rollout_actor, nnx.Param))
            self.restore_after_training()
        except BaseException:
            self.close()
            raise

    def generate(
        self,
        prompts: Sequence[str] | None,
        rollout_config: RolloutConfig,
        *,
        prompt_token_ids: Sequence[Sequence[int]] | None = None,
    ) -> RolloutOutput:
        if prompt_token_ids is None:
            prompt_token_ids = [self._encode(prompt) for prompt in prompts or ()]
        samples = self._policy.sample(prompt_token_ids, self._sampling_params(rollout_config))
        padded, lengths, _ = left_pad_prompt_tokens(
            prompt_token_ids, rollout_config.max_prompt_length, self.pad_id()
        )
        # As with Tunix's own sampler, rewards see the text without the token that ended it.
        spoken = (x.token_ids[:-1] if x.finish_reason == "stop" else x.token_ids for x in samples)
        logprobs = (np.array(logprobs_of(x), np.float32) for x in samples)
        return RolloutOutput(
            text=list(map(self._tokenizer.decode, spoken)),
            logits=None,
            tokens=[np.array(x.token_ids, np.int32) for x in samples],
            left_padded_prompt_tokens=padded,
            logprobs=list(logprobs) if rollout_config.return_logprobs else None,
            prompt_lengths=lengths,
        )

    def get_per_token_logps(
        self, prompt_tokens: jax.Array, completion_tokens: jax.Array
    ) -> jax.Array:
        """At temperature 1, as Tunix's own sampler gives them to PPO. Padding gets 0."""
        tokens = np.concatenate([prompt_tokens, completion_tokens], axis=1)
        is_real = tokens != self.pad_id()
        requests: list[Any] = [{"prompt_token_ids": x[x != self.pad_id()].tolist()} for x in tokens]
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        logprobs = np.zeros(tokens.shape, np.float32)
        for index, output in enumerate(self.llm.generate(requests, params, use_tqdm=False)):
            rows = zip(output.prompt_logprobs or (), output.prompt_token_ids, strict=True)
            logprobs[index, is_real[index]] = [row[x].logprob if row else 0 for row, x in rows]
        return jnp.asarray(logprobs[:, prompt_tokens.shape[1] :])

    def update_params(self, params: nnx.State, filter_types: Any = None) -> None:
        """With LoRA, `params` holds only the adapters. The base is read from the actor itself."""
        if jax.tree.leaves(params):
            groups = self._actor.tensors(params, with_unchanged=self._policy.lacks_weights)
            self._policy.load(groups, next(self._versions), self._actor.adapter(params))

    def release_for_training(self, free_weights: bool = True, src_state: Any = None) -> None:
        self.llm.sleep(None if free_weights else 1, "wait")

    def restore_after_training(self) -> None:
        self.llm.wake_up()

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """The engine shares no module with the trainer."""

    def close(self) -> None:
        self.llm.close()

    def _encode(self, prompt: str) -> list[int]:
        """As Tunix's own samplers do."""
        bos = self._tokenizer.bos_id()
        return self._tokenizer.dedup_bos_ids([bos] * bool(bos) + self._tokenizer.encode(prompt))

    def _sampling_params(self, config: RolloutConfig) -> SamplingParams:
        if config.beam_size:
            raise InvalidArgumentError("beam_size is not supported: jaxllm has no beam search")
        return SamplingParams(
            max_tokens=config.max_tokens_to_generate,
            temperature=config.temperature,
            top_p=1.0 if config.top_p is None else config.top_p,
            top_k=config.top_k or 0,
            stop_token_ids=[*(config.eos_tokens or ()), self.eos_id()],
            logprobs=0 if config.return_logprobs else None,
        )


def _engine_keywords(config: RolloutConfig, mesh: jax.sharding.Mesh) -> dict[str, Any]:
    seed = config.seed
    if isinstance(seed, jax.Array):
        is_key = seed.ndim or jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
        seed = int(jax.random.bits(seed, dtype=jnp.uint32) >> 1 if is_key else seed)
    length = config.max_prompt_length + config.max_tokens_to_generate
    sizes = {x: getattr(config, x) for x in ("tensor_parallel_size", "data_parallel_size")}
    return {
        "mesh": None if mesh.empty else mesh,
        "dtype": config.data_type,
        "seed": seed,  # the engine's, since a request's would make a group's samples equal
        "max_model_len": max(length, config.kv_cache_size),
    } | {name: size for name, size in sizes.items() if size > 0}
