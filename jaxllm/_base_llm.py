"""What `LLM` and `AsyncLLM` have in common."""

import os
import weakref
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import jaxllm._checks as check
from jaxllm._display import html_table
from jaxllm._metrics import Metric, engine_metrics
from jaxllm._reporting import format_bytes
from jaxllm._start import start_engine
from jaxllm.engine.handle import EngineHandle
from jaxllm.engine.requests.request import Request
from jaxllm.sampling_params import SamplingParams


class BaseLLM:
    def __init__(self, model: str | os.PathLike[str], **keywords: Any) -> None:
        self._engine = start_engine(model, keywords)
        # The engine does not refer to us, so dropping the last reference frees the device.
        weakref.finalize(self, self._engine.close).atexit = False

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings from `generation_config.json`, used when a request gives none."""
        return replace(self._engine.inputs.defaults.params)

    def get_metrics(self) -> list[Metric]:
        """The counts so far, under vLLM's names and summed over replicas.

        Each has `name` and `labels`, and `value`, `values`, or `count`, `sum` and `buckets`.
        """
        info, labels = self._engine.info, {"model_name": self._engine.info.name, "engine": "0"}
        return list(engine_metrics(info, self._engine.snapshot(), labels))

    def close(self) -> None:
        """Ends every request and frees the device. Repeating it is harmless."""
        self._engine.close()

    def __repr__(self) -> str:
        info, kind = self._engine.info, type(self).__name__
        return f"<{kind} {info.name!r}, {self._placement()}, {self._state()}>"

    def _repr_html_(self) -> str:
        info, version = self._engine.info, self._engine.snapshot().weight_version
        capacity, num_devices = info.capacity, info.num_devices * info.num_replicas
        each = " on each device" if num_devices > 1 else ""
        rows = {
            "state": self._state(),
            "runs in": self._placement(),
            "weights": f"{format_bytes(info.weight_bytes)}{each}, version {version}",
            "cache": format_bytes(info.cache_bytes) + each,
            "limits": f"{capacity.max_num_seqs} sequences; {capacity.max_model_len:,} tokens",
        }
        return html_table(f"{type(self).__name__}: {info.name}", rows.items())

    def _placement(self) -> str:
        info = self._engine.info
        replicas = f"{info.num_replicas} replicas of " if info.num_replicas > 1 else ""
        return f"{info.dtype} on {replicas}{info.devices}"

    def _state(self) -> str:
        now = self._engine.snapshot()
        if now.health != "running":
            return now.health
        return ("asleep" if now.is_sleeping else "awake") + " and paused" * now.is_paused

    def _add_lora(self, lora_request: Any, weights: Any) -> bool:
        adapters = self._engine.adapters
        adapters.load(adapters.check(lora_request), weights)
        return True

    def _with_adapters(self, requests: list[Request], lora_request: Any) -> list[Request]:
        if lora_request is None:
            return requests
        return self._engine.adapters.attach(requests, lora_request)

    def _reset_cache(self, reset_running_requests: bool) -> Future[None]:
        restarts = check.flag("reset_running_requests", reset_running_requests)
        return self._engine.clear_cache() if restarts else self._engine.reset_prefix_cache()


def handle_of(llm: BaseLLM) -> EngineHandle:
    """For our own commands and benchmarks."""
    return llm._engine
