"""The flags of `vllm serve` that jaxllm has no setting for: noted, translated, or refused."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import jaxllm._checks as check
from jaxllm._reporting import logger
from jaxllm.cli.config_file import Given
from jaxllm.cli.flags import as_flag, json_or_text, json_value, spellings
from jaxllm.engine.speculative_config import read_speculative_config
from jaxllm.errors import InvalidArgumentError
from jaxllm.text.parsers.thinking import THOUGHT_TAGS

# In these lists, = follows a flag that takes a value, and + one that takes several.
_NO_EFFECT = {
    "it picks among vLLM's kernels and compilers": """
        additional-config= all2all-backend= attention-backend= attention-config= compilation-config=
        cuda-graph-sizes+ cudagraph-capture-sizes+ disable-cascade-attn disable-custom-all-reduce
        enable-flashinfer-autotune gdn-prefill-backend= guided-decoding-backend= ir-op-priority=
        kda-decode-backend= kda-prefill-backend= kernel-config= linear-backend= mamba-backend=
        mamba-prefill-backend= mamba-ssu-algorithm= max-cudagraph-capture-size=
        max-seq-len-to-capture= moe-backend= optimization-level= performance-mode= use-fp64-gumbel
    """,
    "it tunes vLLM's scheduler": """
        async-scheduling-depth= enable-dbo long-prefill-token-threshold= max-long-partial-prefills=
        max-num-partial-prefills= max-num-scheduled-tokens= num-scheduler-steps= preemption-mode=
        scheduler-reserve-full-isl stream-interval= ubatch-size= use-v2-block-manager watermark=
    """,
    "it tunes vLLM's cache": """
        block-size= calculate-kv-scales disable-hybrid-kv-cache-manager
        enable-mamba-cache-stochastic-rounding kv-offloading-backend= kv-offloading-size=
        kv-sharing-fast-prefill mamba-block-size= mamba-cache-dtype= mamba-cache-mode=
        mamba-cache-philox-rounds= mamba-ssm-cache-dtype= num-gpu-blocks-override=
        prefix-caching-hash-algo= swap-space=
    """,
    "it arranges vLLM's processes": """
        api-server-count= disable-frontend-multiprocessing distributed-timeout-seconds=
        enable-cumem-allocator headless numa-bind renderer-num-workers= sleep-mode-backend=
    """,
    "the model's files decide how they are read": """
        allow-deprecated-quantization code-revision= config-format= ignore-patterns+
        max-parallel-loading-workers= model-loader-extra-config= safetensors-load-strategy=
        tokenizer-mode=
    """,
    "--tensor-parallel-size splits the experts too": """
        enable-ep-weight-filter enable-eplb enable-expert-parallel eplb-config=
        expert-placement-strategy=
    """,
    "it tunes how vLLM handles images and audio": """
        disable-chunked-mm-input mm-encoder-attn-backend= mm-encoder-attn-dtype=
        mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-path=
        mm-hasher-algorithm= mm-ipc-gpu-memory-gb= mm-processor-cache-type= mm-processor-device=
        mm-shm-cache-max-object-size-mb= mm-tensor-ipc= skip-mm-profiling
    """,
    "a message's parts always keep their order": "interleave-mm-strings",
    "a request with video is refused": "video-pruning-rate=",
    "jaxllm lacks this report": """
        aggregate-engine-logging collect-detailed-traces= cudagraph-metrics enable-log-deltas
        enable-log-outputs enable-logging-iteration-details enable-mfu-metrics
        enable-tokenizer-info-endpoint kv-cache-metrics kv-events-config= log-config-file=
        log-error-stack otlp-traces-endpoint= profiler-config= show-hidden-metrics-for-version=
    """,
    "jaxllm always does this": """
        disable-fastapi-docs enable-prompt-tokens-details enable-request-id-headers
        enable-server-load-tracking
    """,
    "it tunes vLLM's kernels for adapters": "fully-sharded-loras specialize-active-lora",
    "each adapter's files tell the layout of its experts": "enable-mixed-moe-lora-format",
    "long prompts are always computed in chunks": "enable-chunked-prefill",
    "a request's priority always applies": "scheduling-policy=",
    "a template is always given text": "chat-template-content-format=",
    "a request with its own template is refused": "trust-request-chat-template",
    "prompts are logged only with --enable-log-requests": "disable-log-requests",
    "--reasoning-parser is enough": "enable-reasoning",
    "the parsers are built in": "reasoning-parser-plugin= tool-parser-plugin=",
}
_USE_RAY = "for replicas on several hosts, use --distributed-executor-backend ray"
_REPLICA_LAYOUT = "data-parallel-backend= data-parallel-size-local="
_TRANSLATED = "max-num-queued-reqs= override-pooler-config= rope-scaling= rope-theta="
_NO_MEDIA_CACHE = "disable-mm-preprocessor-cache"
# Each stands for a field of --speculative-config.
_DRAFT_FIELDS = {
    "spec-method=": "method",
    "spec-model= speculative-model=": "model",
    "spec-tokens= num-speculative-tokens=": "num_speculative_tokens",
}
_SHORT = {
    "-O": "optimization-level",
    "-ac": "attention-config",
    "-asc": "api-server-count",
    "-cc": "compilation-config",
    "-dcp": "decode-context-parallel-size",
    "-dpb": "data-parallel-backend",
    "-dpl": "data-parallel-size-local",
    "-ep": "enable-expert-parallel",
    "-pcp": "prefill-context-parallel-size",
    "-pp": "pipeline-parallel-size",
}
# They read the same tensors as "auto", each in its own way.
_LOADERS = "fastsafetensors gguf hf instanttensor mistral runai_streamer safetensors".split()  # noqa: SIM905


class _Refusal(NamedTuple):
    flags: str
    is_harmless: Callable[[Any], bool] = lambda value: value is False


def _names_usual_tags(text: str) -> bool:
    match _object("--reasoning-config", text):
        case {"reasoning_start_str": opening, "reasoning_end_str": closing}:
            return (opening, closing) in THOUGHT_TAGS.values()
    return False


_REFUSED = {
    _USE_RAY: _Refusal(
        """data-parallel-address= data-parallel-rank= data-parallel-rpc-port=
        data-parallel-start-rank= data-parallel-external-lb data-parallel-hybrid-lb""",
        lambda value: value in ("1", False),
    ),
    "use --tensor-parallel-size": _Refusal(
        "pipeline-parallel-size= decode-context-parallel-size= prefill-context-parallel-size=",
        lambda value: value == "1",
    ),
    "a request names its own adapter": _Refusal("default-mm-loras="),
    "adapters apply only to the language model": _Refusal("enable-tower-connector-lora"),
    "a tower always runs beside its language model": _Refusal("mm-encoder-only"),
    "images and audio are always decoded in the same way": _Refusal(
        "media-io-kwargs=", lambda text: _object("--media-io-kwargs", text).keys() <= {"video"}
    ),
    "each expert needs factors of its own": _Refusal("enable-moe-shared-loras"),
    "an adapter cannot add tokens": _Refusal("lora-extra-vocab-size=", lambda x: x == "0"),
    "an adapter cannot change the rope": _Refusal("long-lora-scaling-factors+"),
    "an adapter cannot change biases": _Refusal("enable-lora-bias"),
    "all weights stay on the GPU": _Refusal("cpu-offload-gb=", lambda x: not x.strip("0.")),
    "the model's own windows apply": _Refusal("disable-sliding-window"),
    "the server runs no tools": _Refusal("tool-server="),
    "the server runs no code of yours": _Refusal(
        "logits-processors+ middleware= scheduler-cls= worker-cls= worker-extension-cls="
    ),
    "servers do not share their caches": _Refusal("kv-transfer-config="),
    "a prompt cannot hold embeddings": _Refusal("enable-mm-embeds enable-prompt-embeds"),
    "use --hf-overrides": _Refusal("hf-config-path="),
    "give --tokenizer a folder with that revision": _Refusal("tokenizer-revision="),
    "set CUDA_VISIBLE_DEVICES": _Refusal("device-ids="),
    "set JAX_PLATFORMS": _Refusal("device=", lambda value: value in ("auto", "cuda")),
    "use --host and --port": _Refusal("uds= grpc"),
    "restart the server for a new certificate": _Refusal("enable-ssl-refresh"),
    "replies are the assistant's": _Refusal("response-role=", lambda x: x == "assistant"),
    "a thought ends with the model's own tag": _Refusal("reasoning-config=", _names_usual_tags),
    "it may only pick a backend": _Refusal(
        "structured-outputs-config=",
        lambda text: "reasoning" not in str(list(_object("--structured-outputs-config", text))),
    ),
}


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    listed = [
        *_NO_EFFECT.values(),
        *(x.flags for x in _REFUSED.values()),
        _TRANSLATED,
        _NO_MEDIA_CACHE,
        _REPLICA_LAYOUT,
        *_DRAFT_FIELDS,
    ]
    for entry in " ".join(listed).split():
        parsing: Any = {"=": {}, "+": {"nargs": "+"}}.get(
            entry[-1], {"action": argparse.BooleanOptionalAction}
        )
        short = [flag for flag, name in _SHORT.items() if name == entry.rstrip("=+")]
        parser.add_argument(*spellings(*_names(entry)), *short, help=argparse.SUPPRESS, **parsing)


def without_vllm_flags(given: Given) -> Given:
    """Logs a line for each flag that has no effect, but not its value, which may be a secret."""
    given = dict(given)
    for advice, (flags, is_harmless) in _REFUSED.items():
        for name in filter(given.__contains__, _names(flags)):
            if not is_harmless(given.pop(name)):
                raise InvalidArgumentError(f"{as_flag(name)} is not supported: {advice}")
            logger.warning("%s has no effect with this value", as_flag(name))
    for reason, flags in _NO_EFFECT.items():
        for name in filter(given.__contains__, _names(flags)):
            flag = as_flag(f"no_{name}" if given.pop(name) is False else name)
            logger.warning("%s has no effect: %s", flag, reason)
    if given.get("load_format") in _LOADERS:
        logger.warning("--load-format %s has no effect: one loader reads all", given["load_format"])
        given["load_format"] = "auto"
    return _translated(given)


def with_replica_layout(given: Given) -> Given:
    """Call it once a model's own flags have joined the shared ones."""
    given, count = dict(given), given.get("data_parallel_size", 1)
    backend, local = (given.pop(name, None) for name in _names(_REPLICA_LAYOUT))
    if backend and check.choice("--data-parallel-backend", backend, ("mp", "ray")) == "ray":
        given["distributed_executor_backend"] = backend
    if count == 1 and given.pop("distributed_executor_backend", None):  # as used with -tp
        logger.warning("--distributed-executor-backend has no effect without -dp")
    if local and (local == str(count) or given.get("distributed_executor_backend") == "ray"):
        logger.warning("--data-parallel-size-local has no effect with this value")
    elif local:
        raise InvalidArgumentError(f"--data-parallel-size-local is not supported: {_USE_RAY}")
    return given


def with_optional_draft(given: Given) -> Given:
    """Speculation changes only the speed, so a server that cannot have it starts without it.

    Call it once a model's own flags have joined the shared ones.
    """
    given, fields = dict(given), dict[str, Any]()
    for flags, field in _DRAFT_FIELDS.items():
        for name in filter(given.__contains__, _names(flags)):
            text = given.pop(name)
            fields[field] = json_or_text(text) if field == "num_speculative_tokens" else text
    if (config := given.pop("speculative_config", {} if fields else None)) is None:
        return given
    config = config | fields if isinstance(config, dict) else config
    try:
        read_speculative_config(config)
    except InvalidArgumentError as error:
        logger.warning("speculative decoding is off: %s", error)
        return given
    return given | {"speculative_config": config, "_needs_draft": False}


def _translated(given: Given) -> Given:
    if given.pop(_names(_NO_MEDIA_CACHE)[0], False):
        given["mm_processor_cache_gb"] = 0
    for name in filter(given.__contains__, _names(_TRANSLATED)):
        value = _json(as_flag(name), given.pop(name))
        if name == "max_num_queued_reqs":
            given["max_queued_samples"] = value
        elif name == "override_pooler_config":
            given["pooler_config"] = value
        elif isinstance(overrides := given.get("hf_overrides", {}), dict):
            given["hf_overrides"] = overrides | {name: value}
    return given


def own_model_flags() -> list[str]:
    """The names of those flags here that each of a server's models may have for itself."""
    return _names(" ".join([_REPLICA_LAYOUT, *_DRAFT_FIELDS]))


def _names(flags: str) -> list[str]:
    return [entry.rstrip("=+").replace("-", "_") for entry in flags.split()]


def _json(flag: str, text: str) -> Any:
    try:
        return json_value(text)
    except argparse.ArgumentTypeError as error:
        raise InvalidArgumentError(f"{flag} is {error}") from None


def _object(flag: str, text: str) -> dict[str, Any]:
    if not isinstance(value := _json(flag, text), dict):
        raise InvalidArgumentError(f"{flag} must be a JSON object")
    return value
