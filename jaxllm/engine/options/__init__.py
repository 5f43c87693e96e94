"""The keywords of `LLM` and `AsyncLLM`."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from jax.sharding import Mesh

import jaxllm._checks as check
from jaxllm.engine.options.embedding import PURPOSES, read_pooler_config
from jaxllm.engine.options.other_keywords import check_other_keyword
from jaxllm.engine.speculative_config import (
    MAX_NUM_SEQS,
    SpeculativeConfig,
    read_speculative_config,
)
from jaxllm.errors import InvalidArgumentError
from jaxllm.runtime.devices import Devices
from jaxllm.runtime.topology import choose_devices
from jaxllm.weights.adapter_slots.limits import SlotLimits

_INVARIANT_VARIABLE = "VLLM_BATCH_INVARIANT"
_FP8_NAMES = ("fp8", "fp8_e4m3")
_MIN_STEP_TIMEOUT_S = 0.1
_BACKENDS = ("mp", "ray", "uni")
_MAX_LORA_RANK = 512
_USUAL_CPU_LORAS = 8
_USUAL_MEDIA_LIMIT = 999
_INTEGER_RANGES = {
    "max_model_len": (2, None),
    "max_num_seqs": (1, MAX_NUM_SEQS),
    "max_num_batched_tokens": (1, 2**20),
    "kv_cache_memory_bytes": (1, None),
    "max_logprobs": (-1, None),
    "sleep_level": (1, 2),
    "seed": (0, 2**64 - 1),
    "max_loras": (1, 256),
    "max_lora_rank": (1, _MAX_LORA_RANK),
    "max_expert_lora_rank": (1, _MAX_LORA_RANK),
    "max_cpu_loras": (1, None),
    "tensor_parallel_size": (1, None),
    "data_parallel_size": (1, 256),
    "nnodes": (1, 64),
    "master_port": (1, 65535),
}


@dataclass(kw_only=True)
class EngineOptions:
    """`Checkpoint` checks the fields that it is given; the rest are checked here."""

    tokenizer: str | os.PathLike[str] | None = None
    skip_tokenizer_init: bool = False
    revision: str | None = None
    dtype: Any = "auto"
    quantization: str | None = None
    fp8_activations: bool = True
    batch_invariant: bool = False
    seed: int = 0
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None
    kv_cache_dtype: str = "auto"
    enable_prefix_caching: bool = True
    enable_sleep_mode: bool = False
    sleep_level: int = 1
    enable_return_routed_experts: bool = False
    logprobs_mode: str = "raw_logprobs"
    max_logprobs: int = 20
    step_timeout: float = 60.0
    chat_template: str | os.PathLike[str] | None = None
    hf_overrides: Mapping[str, Any] | None = None
    generation_config: str | os.PathLike[str] = "auto"
    override_generation_config: Mapping[str, Any] | None = None
    load_format: str = "auto"
    runner: str = "auto"
    convert: str = "auto"
    task: str = "auto"
    pooler_config: Mapping[str, Any] | None = None
    speculative_config: Mapping[str, Any] | None = None
    enable_lora: bool = False
    max_loras: int = 1
    max_lora_rank: int = 16
    max_expert_lora_rank: int | None = None
    max_cpu_loras: int | None = None
    lora_dtype: Any = "auto"
    lora_target_modules: Sequence[str] | None = None
    enable_lora_embedding_modules: bool = False
    language_model_only: bool = False
    limit_mm_per_prompt: Mapping[str, Any] | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    mm_processor_cache_gb: float = 1.0
    mm_encoder_tp_mode: str | None = None  # which means "weights"
    allowed_local_media_path: str | os.PathLike[str] | Sequence[str] | None = None
    allowed_media_domains: Sequence[str] | None = None
    use_tqdm_on_load: bool = True
    tensor_parallel_size: int | None = None
    data_parallel_size: int = 1
    distributed_executor_backend: str | None = None
    mesh: Mesh | None = None
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int = 29501
    _taps: tuple[str, ...] = ()  # private: what the layers report in each decode step
    _needs_draft: bool = True  # private: if false, only a draft for another target is an error

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], warns: bool = True) -> "EngineOptions":
        known = [field.name for field in fields(cls)]
        for name, value in keywords.items():
            if name not in known:
                check_other_keyword(name, value, known, warns)
        # vLLM users pass None for "the default".
        given = {name: keywords[name] for name in known if keywords.get(name) is not None}
        if "batch_invariant" not in given:
            text = os.environ.get(_INVARIANT_VARIABLE, "").strip() or "0"
            given["batch_invariant"] = check.choice(_INVARIANT_VARIABLE, text, ("0", "1")) == "1"
        return cls(**given)

    def __post_init__(self) -> None:
        if isinstance(self.max_model_len, int) and self.max_model_len == -1:  # vLLM's "auto"
            self.max_model_len = None
        for name, (low, high) in _INTEGER_RANGES.items():
            if (value := getattr(self, name)) is not None:
                setattr(self, name, check.integer(name, value, low, high))
        for field in fields(self):
            if field.type is bool:
                check.flag(field.name, getattr(self, field.name))
        if self.gpu_memory_utilization is not None:
            check.positive("gpu_memory_utilization", self.gpu_memory_utilization, 1)
        self.step_timeout = check.number("step_timeout", self.step_timeout, 0, math.inf)
        if 0 < self.step_timeout < _MIN_STEP_TIMEOUT_S:
            check.refuse("step_timeout", f"0 or at least {_MIN_STEP_TIMEOUT_S}", self.step_timeout)
        check.choice("logprobs_mode", self.logprobs_mode, ("raw_logprobs", "processed_logprobs"))
        if not isinstance(self.tokenizer, str | os.PathLike | None):
            check.refuse("tokenizer", "a hub id or a folder", self.tokenizer)
        self._check_generation()
        self._check_adapters()
        self._check_media()
        self._check_topology()
        self._check_replicas()
        self._check_purpose()
        if self.batch_invariant and (drafts := self.speculation()) and drafts.synthetic is not None:
            raise InvalidArgumentError(
                "batch_invariant cannot be combined with rejection_sample_method='synthetic', "
                "which accepts drafts by chance"
            )

    def speculation(self) -> SpeculativeConfig | None:
        given = self.speculative_config
        return None if given is None else read_speculative_config(given)

    def slot_limits(self) -> SlotLimits | None:
        if not self.enable_lora:
            return None
        ranks, names = (self.max_lora_rank, self.max_expert_lora_rank), self.lora_target_modules
        targets = None if names is None else tuple(names)
        return SlotLimits(self.max_loras, *ranks, targets, self.enable_lora_embedding_modules)

    def media_limit(self, modality: str) -> int:
        """The most items in one prompt. At 0, the engine has no tower for them."""
        limit = (self.limit_mm_per_prompt or {}).get(modality, _USUAL_MEDIA_LIMIT)
        return 0 if self.language_model_only else limit

    def num_tower_shards(self, num_devices: int) -> int:
        return 1 if self.mm_encoder_tp_mode == "data" else num_devices

    def check_lora_dtype(self, model_dtype: str) -> None:
        """`lora_dtype` may be a name, or a dtype of NumPy, JAX or torch."""
        name = getattr(self.lora_dtype, "__name__", str(self.lora_dtype)).removeprefix("torch.")
        check.choice("lora_dtype", name, ("auto", model_dtype))

    @property
    def adapters_on_host(self) -> int:
        return self.max_cpu_loras or max(self.max_loras, _USUAL_CPU_LORAS)

    @property
    def has_replicas(self) -> bool:
        """On Ray, even a single engine is a replica."""
        return self.data_parallel_size > 1 or self.distributed_executor_backend == "ray"

    @property
    def only_embeds(self) -> bool:
        return True in self._purposes()

    @property
    def only_generates(self) -> bool:
        return False in self._purposes()

    def pooling_overrides(self) -> dict[str, Any]:
        return read_pooler_config(self.pooler_config)

    def choose_devices(self) -> Devices:
        return choose_devices(self.tensor_parallel_size, self.mesh, self.nnodes)

    def page_dtype(self, model_dtype: str) -> str | None:
        """What the cache holds keys and values in, if not in the model's dtype."""
        check.choice("kv_cache_dtype", self.kv_cache_dtype, ("auto", *_FP8_NAMES, model_dtype))
        return "float8_e4m3fn" if self.kv_cache_dtype in _FP8_NAMES else None

    def _purposes(self) -> set[bool | None]:
        return {
            meanings[check.choice(name, getattr(self, name), meanings)]
            for name, meanings in PURPOSES.items()
        } - {None}

    def _check_purpose(self) -> None:
        embeds, generates = self.only_embeds, self.only_generates
        if (embeds and generates) or (self.pooling_overrides() and generates):
            given = [f"{name}={getattr(self, name)!r}" for name in (*PURPOSES, "pooler_config")]
            raise InvalidArgumentError(
                f"these ask both to generate and to embed: {', '.join(given)}"
            )
        if self.speculation() and embeds and self._needs_draft:
            raise InvalidArgumentError(
                "speculative_config is for generation, but the engine was asked only to embed"
            )

    def _check_generation(self) -> None:
        if not isinstance(self.generation_config, str | os.PathLike):
            check.refuse("generation_config", "auto, vllm or a folder", self.generation_config)
        if not isinstance(given := self.override_generation_config or {}, Mapping):
            check.refuse("override_generation_config", "a dict", given)
        # vLLM takes this setting of Llama 4's attention from here.
        if (name := "attn_temperature_tuning") in given and isinstance(
            self.hf_overrides, Mapping | None
        ):
            self.hf_overrides = {**(self.hf_overrides or {}), name: given[name]}
            self.override_generation_config = {key: given[key] for key in given.keys() - {name}}

    def _check_adapters(self) -> None:
        if self.adapters_on_host < self.max_loras:
            limit = f"at least max_loras ({self.max_loras})"
            check.refuse("max_cpu_loras", limit, self.max_cpu_loras)
        if (names := self.lora_target_modules) is not None:
            is_list = isinstance(names, list | tuple | set | frozenset)
            if not (is_list and names and all(isinstance(x, str) and x for x in names)):
                check.refuse("lora_target_modules", "a list of names like 'q_proj'", names)
            self.lora_target_modules = tuple(sorted(set(names)))

    def _check_media(self) -> None:
        if self.mm_encoder_tp_mode is not None:
            check.choice("mm_encoder_tp_mode", self.mm_encoder_tp_mode, ("weights", "data"))
        check.number("mm_processor_cache_gb", self.mm_processor_cache_gb, 0, 2**20)
        for name in ("limit_mm_per_prompt", "mm_processor_kwargs"):
            if not isinstance(getattr(self, name), Mapping | None):
                check.refuse(name, "a dict", getattr(self, name))
        limits = {}
        for modality, given in (self.limit_mm_per_prompt or {}).items():
            check.choice("each key of limit_mm_per_prompt", modality, ("image", "audio", "video"))
            # Beside a count, vLLM takes the sizes of the items with which it measures memory.
            count = given.get("count", _USUAL_MEDIA_LIMIT) if isinstance(given, Mapping) else given
            limits[modality] = check.integer(f"limit_mm_per_prompt[{modality!r}]", count, 0)
        self.limit_mm_per_prompt = dict(sorted(limits.items())) or None

    def _check_topology(self) -> None:
        self.node_rank = check.integer("node_rank", self.node_rank, 0, self.nnodes - 1)
        if not (isinstance(self.master_addr, str) and self.master_addr):
            check.refuse("master_addr", "the name or address of process 0's host", self.master_addr)
        if not isinstance(self.mesh, Mesh | None):
            check.refuse("mesh", "a jax.sharding.Mesh", self.mesh)
        if self.mesh is not None and self.nnodes > 1:
            raise InvalidArgumentError("give either mesh or nnodes")
        if (size := self.tensor_parallel_size or 1) % self.nnodes:
            check.refuse("tensor_parallel_size", f"a multiple of nnodes={self.nnodes}", size)

    def _check_replicas(self) -> None:
        if (backend := self.distributed_executor_backend) is not None:
            check.choice("distributed_executor_backend", backend, _BACKENDS)
        if not self.has_replicas:
            return
        if self.nnodes > 1:
            raise InvalidArgumentError(
                "nnodes splits one model over hosts, and cannot be combined with replicas. For "
                "replicas on several hosts, use distributed_executor_backend='ray' without nnodes"
            )
        if self.mesh is not None and backend not in (None, "uni"):
            raise InvalidArgumentError(
                f"replicas on a mesh run in this process, so give either mesh or "
                f"distributed_executor_backend={backend!r}"
            )
