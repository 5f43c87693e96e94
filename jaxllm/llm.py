"""The blocking interface."""

import os
import queue
import threading
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, Self

from jaxllm._base_llm import BaseLLM
from jaxllm._reporting import logger, progress_bar
from jaxllm.engine.requests.adapter_library import LoRARequests
from jaxllm.engine.requests.delivery import OutputCollector, embedding_output
from jaxllm.engine.requests.inputs import Params, PoolingSettings, Priorities
from jaxllm.engine.requests.prompts import Prompt
from jaxllm.engine.requests.request import Request, SampleDelta
from jaxllm.errors import JaxLLMError
from jaxllm.lora_request import LoRARequest
from jaxllm.outputs import EmbeddingRequestOutput, RequestOutput, SleepReport
from jaxllm.runtime.garbage import FewerCollections
from jaxllm.runtime.threads import result_or_withdraw
from jaxllm.text.chat_template import Conversation

_Stream = Generator[RequestOutput, None, None]


class LLM(BaseLLM):
    """An engine for one model: a Hugging Face hub id, a folder or a GGUF file.

    The keywords are vLLM's, described in `docs/python-api.md`: `tokenizer`,
    `skip_tokenizer_init`, `revision`, `dtype`, `quantization`, `seed`, `max_model_len`,
    `max_num_seqs`, `max_num_batched_tokens`, `gpu_memory_utilization`, `kv_cache_memory_bytes`,
    `kv_cache_dtype`, `enable_prefix_caching`, `enable_sleep_mode`, `sleep_level`, `logprobs_mode`,
    `max_logprobs`, `step_timeout`, `chat_template`, `hf_overrides`, `load_format` and
    `use_tqdm_on_load`. For embeddings, see `docs/embeddings.md`: `runner`, `convert`, `task` and
    `pooler_config`. For several GPUs, see `docs/scaling.md`: `tensor_parallel_size`, `mesh`,
    `data_parallel_size`, `distributed_executor_backend`, `nnodes`, `node_rank`, `master_addr` and
    `master_port`. For `speculative_config`, see `docs/speculative-settings.md`. For `enable_lora`,
    `max_loras`, `max_lora_rank` and their like, see `docs/adapters.md`. For
    `limit_mm_per_prompt`, `mm_processor_kwargs` and their like, see `docs/media.md`. For
    `batch_invariant`, see `docs/batch-invariance.md`. Any thread may call any method.
    """

    # The threads that last put the engine to sleep and paused it. If one of them then waits for
    # tokens, nobody may be left to start the engine again.
    _put_to_sleep_by: int | None = None
    _paused_by: int | None = None

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        priority: Priorities = None,
    ) -> list[RequestOutput]:
        """Completes text or `{"prompt_token_ids": ...}` prompts; the outputs are in their order.

        A prompt that is a dict may have a `"cache_salt"`. It then shares cached prefixes only with
        prompts that have the same one. `priority` is one number or one for each prompt, and
        lower is sooner. `lora_request` too is one for all, or one or None for each. Images and
        audio go in a prompt's `"multi_modal_data"`, with one placeholder for each.
        """
        requests = self._engine.inputs.requests(
            prompts, sampling_params, streams=False, priority=priority
        )
        requests = self._with_adapters(requests, lora_request)
        outputs, num_tokens, start = {}, 0, time.perf_counter()
        bar = progress_bar("Generating", len(requests), "prompt", show=bool(use_tqdm))
        with bar, FewerCollections(), closing(self._run(requests)) as finished:
            for output in finished:
                outputs[output.request_id] = output
                num_tokens += sum(len(sample.token_ids) for sample in output.outputs)
                rate = num_tokens / (time.perf_counter() - start)
                bar.set_postfix_str(f"{rate:.1f} tokens/s", refresh=False)
                bar.update()
        return [outputs[str(request.id)] for request in requests]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        priority: Priorities = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them."""
        prompts = self._engine.inputs.chat_prompts(
            messages,
            chat_template,
            add_generation_prompt,
            continue_final_message,
            tools,
            chat_template_kwargs,
            mm_processor_kwargs,
        )
        return self.generate(
            prompts,
            sampling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            priority=priority,
        )

    def stream(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        lora_request: LoRARequests = None,
        priority: Priorities = None,
    ) -> _Stream:
        """Like `generate`, but yields each new token as an output that holds only what is new.

        Closing or dropping the iterator aborts its requests.
        """
        inputs = self._engine.inputs
        requests = inputs.requests(prompts, sampling_params, streams=True, priority=priority)
        return self._run(self._with_adapters(requests, lora_request))

    def stream_chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        lora_request: LoRARequests = None,
        priority: Priorities = None,
        **template_options: Any,
    ) -> _Stream:
        """`stream` for conversations. Takes the template keywords of `chat`."""
        prompts = self._engine.inputs.chat_prompts(messages, **template_options)
        return self.stream(prompts, sampling_params, lora_request=lora_request, priority=priority)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        pooling_params: PoolingSettings = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
    ) -> list[EmbeddingRequestOutput]:
        """One vector for each prompt, in their order. If one of them fails, the call raises."""
        listed = self._engine.inputs.embedding_requests(prompts, pooling_params)
        requests = {x.id: x for x in self._with_adapters(listed, lora_request)}
        outputs = {}
        bar = progress_bar("Embedding", len(requests), "prompt", show=bool(use_tqdm))
        with bar, closing(self._deltas(list(requests.values()))) as deltas:
            for delta in deltas:
                id_ = delta.request_id
                outputs[id_] = embedding_output(requests[id_], delta, str(id_))
                bar.update()
        return [outputs[id_] for id_ in requests]

    def add_lora(self, lora_request: LoRARequest, weights: Any = None) -> bool:
        """Loads an adapter before its first request, awake or asleep.

        `weights` take the place of its files: a PEFT model, an NNX module or state with LoRA or
        Qwix parameters, or a pair of tensors and their config. They are copied, and replace what
        the id had. Requests that were made earlier keep the adapter that they began with.
        """
        return self._add_lora(lora_request, weights)

    def remove_lora(self, lora_id: int) -> bool:
        """False if it was not loaded. Requests that use it still finish."""
        return self._engine.adapters.remove(lora_id)

    def list_loras(self) -> set[int]:
        return self._engine.adapters.ids()

    @property
    def llm_engine(self) -> Self:
        """This object, for programs that look for the three methods above where vLLM has them."""
        return self

    def sleep(self, level: int | None = None, mode: str = "abort") -> SleepReport:
        """Level 0 stops. Level 1 frees the device and keeps the weights on the host; 2 drops them.

        The default is `sleep_level`. Running requests are ended (`mode="abort"`), finished first
        ("wait"), or continued after waking ("keep").
        """
        report = self._engine.sleep(level, mode).result()
        self._put_to_sleep_by = threading.get_ident()
        return report

    def wake_up(self, tags: str | Iterable[str] | None = None) -> SleepReport:
        """Brings back "weights", "kv_cache", or both. If that fails, nothing changes."""
        return self._engine.wake_up(tags).result()

    def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        """Generates nothing until `resume_generation`. New requests wait, even through a sleep.

        `mode` is as in `sleep`. With `clear_cache=False`, kept requests go on from their present
        state, even if the weights are updated during the pause.
        """
        self._engine.pause(mode, clear_cache).result()
        self._paused_by = threading.get_ident()

    def resume_generation(self) -> None:
        """Ends a pause, and not a sleep."""
        self._engine.resume().result()

    def is_paused(self) -> bool:
        return self._engine.snapshot().is_paused

    def update_weights(self, weights: Any, *, weight_version: str | int | None = None) -> str:
        """Replaces some or all weights, awake or asleep, and returns their version.

        Takes Hugging Face names with JAX, NumPy or torch arrays, as a mapping or as pairs; a
        torch module; the module from `load_model`, or its state; or a checkpoint's path. A LoRA
        adapter is merged into the weights.
        """
        return result_or_withdraw(self._engine.update_weights(weights, weight_version))

    def get_weight_version(self) -> str:
        return self._engine.snapshot().weight_version

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Writes the weights, config and tokenizer as an orbax checkpoint that `LLM` opens."""
        self._engine.save_checkpoint(path).result()

    def is_sleeping(self) -> bool:
        return self._engine.snapshot().is_sleeping

    def warm_up(self) -> None:
        """Compiles every program now. Otherwise each compiles when it is first needed."""
        self._engine.warm_up()

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """With `reset_running_requests`, those compute their state again too."""
        self._reset_cache(reset_running_requests).result()
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, requests: list[Request]) -> _Stream:
        unfinished = {request.id: OutputCollector(request) for request in requests}
        streaming = {request.id for request in requests if request.streams}
        with closing(self._deltas(requests)) as deltas:
            for delta in deltas:
                collector = unfinished[delta.request_id]
                collector.add(delta)
                if collector.is_finished:
                    del unfinished[delta.request_id]
                if collector.is_finished or delta.request_id in streaming:
                    yield collector.take_delta()

    def _warn_of_own_stop(self) -> None:
        if self._paused_by == threading.get_ident() and self.is_paused():
            logger.warning("this call waits until another thread calls resume_generation()")
        if self._put_to_sleep_by == threading.get_ident() and self.is_sleeping():
            logger.warning("this stream waits until another thread calls wake_up()")

    def _deltas(self, requests: list[Request]) -> Generator[SampleDelta, None, None]:
        inbox: queue.SimpleQueue[list[SampleDelta] | JaxLLMError] = queue.SimpleQueue()
        num_unfinished = {request.id: request.params.n for request in requests}
        try:
            self._engine.submit(requests, inbox.put).result()
            while num_unfinished:
                if inbox.empty():
                    self._warn_of_own_stop()
                deltas = inbox.get()
                if isinstance(deltas, JaxLLMError):
                    raise deltas
                for delta in deltas:
                    num_unfinished[delta.request_id] -= delta.output.finished()
                    if not num_unfinished[delta.request_id]:
                        del num_unfinished[delta.request_id]
                    yield delta
        finally:
            if num_unfinished:  # Ctrl-C, or a stream that was left
                self._engine.abort(list(num_unfinished))
