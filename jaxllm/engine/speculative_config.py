"""The keyword `speculative_config`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import jaxllm._checks as check
from jaxllm._reporting import logger
from jaxllm.errors import InvalidArgumentError
from jaxllm.models.drafts.ngram import MAX_LOOKUP

MAX_DRAFTS = 16
MAX_NUM_SEQS = 2**16  # in any engine, so a schedule's last range reaches this far
METHODS = ("ngram", "mtp", "eagle3", "dflash", "draft_model")

_DEFAULT_LOOKUP = 5
_NGRAM_NAMES = ("ngram", "ngram_gpu", "[ngram]")
_SCHEDULE = "num_speculative_tokens_per_batch_size"
_RATES, _LENGTH = "synthetic_acceptance_rates", "synthetic_acceptance_length"
_HONOURED = (
    *("method", "model", "revision", "subfolder", "draft_load_config"),
    *("num_speculative_tokens", _SCHEDULE, "prompt_lookup_min", "prompt_lookup_max"),
    *("draft_sample_method", "rejection_sample_method", _RATES, _LENGTH),
)
# Fields of vLLM, old and new, that can change only the speed. By what happens instead.
_IGNORED = {
    "the draft is split over the same devices as its target": (
        *("draft_tensor_parallel_size", "draft_decode_context_parallel_size"),
        *("draft_enable_eplb", "use_local_argmax_reduction"),
    ),
    "the draft runs with its target's kernels, cache and context": (
        *("enforce_eager", "moe_backend", "attention_backend", "kv_cache_dtype", "max_model_len"),
        *("disable_padded_drafter_batch", "disable_mqa_scorer", "index_share_for_mtp_iteration"),
    ),
    "weights keep the format of their files": ("quantization", "draft_lm_head_quantization"),
    "a checkpoint's own code is never run": ("code_revision",),
    "the method decides how drafts are made": (
        *("parallel_drafting", "speculative_token_tree", "draft_temperature_scale"),
    ),
    f"the engine shortens its drafts by itself, or follows {_SCHEDULE}": (
        *("disable_by_batch_size", "enable_adaptive_verification"),
    ),
    "log-probabilities are always given": ("disable_logprobs",),
    "it belongs to another method": (
        *("suffix_decoding_max_tree_depth", "suffix_decoding_max_cached_requests"),
        *("suffix_decoding_corpus_tokens", "suffix_decoding_max_spec_factor"),
        *("suffix_decoding_min_token_prob", "dspark_draft_topk", "xpress_topc"),
    ),
}
_REFUSED = {
    "no lossy rule of acceptance exists here": (
        *("fly_window_size", "fly_entropy_threshold", "fly_entropy_top_k"),
        *("acceptance_method", "posterior_threshold", "posterior_alpha"),
    ),
    "prefill and decode share one engine": (
        *("prefill_skip_draft_verification", "prefill_context_kv_only"),
    ),
    "methods cannot be plugged in": ("speculator_options",),
    "the draft takes the engine's own tensor_parallel_size": ("tensor_parallel_size",),
}
_WHY_IGNORED = {name: why for why, names in _IGNORED.items() for name in names}
_WHY_REFUSED = {name: why for why, names in _REFUSED.items() for name in names}

Schedule = tuple[tuple[int, int, int], ...]


@dataclass(frozen=True)
class DraftRules:
    """How the engine uses its proposer."""

    # `(from, to, drafts)` by the number of sequences in a step. Without it, the engine decides.
    # The ranges are in order, and cover every number from 1.
    schedule: Schedule | None = None
    draws: bool = False  # drafts are sampled with the target's noise, and not greedy
    # For each draft, the chance that it and all before it are accepted, whatever the target gives.
    synthetic_rates: tuple[float, ...] | None = None


@dataclass(frozen=True)
class SpeculativeConfig:
    """Its repr has what several hosts must agree on. The draft's files settle what is None."""

    method: str | None
    model: str | None = field(repr=False)
    revision: str | None
    subfolder: str | None
    load_format: str | None
    num_drafts: int | None
    lookup: tuple[int, int]  # the shortest and the longest n-gram
    schedule: Schedule | None
    draws: bool
    synthetic: float | tuple[float, ...] | None  # a length, or rates
    ignored: tuple[str, ...] = field(repr=False)

    def log_ignored(self) -> None:
        for name in self.ignored:
            logger.warning("%s in speculative_config has no effect: %s", name, _WHY_IGNORED[name])

    def rules(self, num_drafts: int) -> DraftRules:
        schedule = self.schedule and tuple((a, b, min(n, num_drafts)) for a, b, n in self.schedule)
        rates = self.synthetic
        if isinstance(rates, float):  # as in vLLM, every step accepts about equally many
            length = check.number(_LENGTH, rates, 1, num_drafts + 1)
            rates = tuple(min(1.0, max(0.0, length - 1 - index)) for index in range(num_drafts))
        if rates is not None and len(rates) != num_drafts:
            check.refuse(_RATES, f"{num_drafts} numbers, one for each draft", list(rates))
        return DraftRules(schedule, self.draws, rates)


def read_speculative_config(given: Any) -> SpeculativeConfig:
    """Checks all that needs no file."""
    if not isinstance(given, Mapping):
        check.refuse("speculative_config", "a dict, or as a flag a JSON object", given)
    fields = {str(k).replace("-", "_"): value for k, value in given.items() if value is not None}
    _check_names(fields)
    method, model = _read_method(fields)
    if (num_drafts := fields.get("num_speculative_tokens")) is not None:
        num_drafts = check.integer("num_speculative_tokens", num_drafts, 1, MAX_DRAFTS)
    sampling = fields.get("draft_sample_method", "greedy")
    check.choice("draft_sample_method", sampling, ("greedy", "probabilistic"))
    config = SpeculativeConfig(
        method,
        model,
        _read_text(fields, "revision"),
        _read_subfolder(fields),
        _read_load_format(fields.get("draft_load_config", {})),
        num_drafts,
        _read_lookup(fields),
        _read_schedule(fields[_SCHEDULE]) if _SCHEDULE in fields else None,
        sampling == "probabilistic",
        _read_synthetic(fields),
        tuple(name for name, x in fields.items() if name in _WHY_IGNORED and x is not False),
    )
    if num_drafts:
        config.rules(num_drafts)
    return config


def _check_names(fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        if name in _WHY_REFUSED and value is not False:
            raise InvalidArgumentError(
                f"{name} in speculative_config is not supported: {_WHY_REFUSED[name]}"
            )
        if name not in (*_HONOURED, *_WHY_IGNORED, *_WHY_REFUSED):
            hint = check.did_you_mean(name, _HONOURED)
            raise InvalidArgumentError(f"speculative_config has no field {name!r:.80}{hint}")


def _read_method(fields: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """The method and the model. vLLM also takes the name of a method in the model's place."""
    method, model = _read_text(fields, "method"), _read_text(fields, "model")
    if model in (*_NGRAM_NAMES, "mtp"):
        method, model = method or model, None
    if method is None:
        if model is None and "subfolder" not in fields:
            raise InvalidArgumentError("speculative_config needs a method or a model")
        return None, model
    method = "ngram" if method in _NGRAM_NAMES else "mtp" if method.endswith("_mtp") else method
    check.choice("the method in speculative_config", method, METHODS)
    if method == "ngram" and (model or "subfolder" in fields):
        raise InvalidArgumentError("the method ngram in speculative_config takes no model")
    return method, model


def _read_text(fields: Mapping[str, Any], name: str) -> str | None:
    if (value := fields.get(name)) is None:
        return None
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not (isinstance(text, str) and text):
        check.refuse(f"the {name} in speculative_config", "a name", value)
    return text


def _read_subfolder(fields: Mapping[str, Any]) -> str | None:
    if (name := _read_text(fields, "subfolder")) is None:
        return None
    if "model" in fields:
        raise InvalidArgumentError(
            "give either model or subfolder in speculative_config; a subfolder is the target's"
        )
    if not name.isprintable() or {"", ".", ".."} & set(name.removesuffix("/").split("/")):
        check.refuse("the subfolder in speculative_config", "a folder inside the target's", name)
    return name.removesuffix("/")


def _read_load_format(given: Any) -> str | None:
    if not isinstance(given, Mapping) or given.keys() - {"load_format"}:
        raise InvalidArgumentError("draft_load_config must be a dict that has only load_format")
    if (name := given.get("load_format")) is None:
        return None
    return check.choice("the load_format in draft_load_config", name, ("auto", "dummy"))


def _read_lookup(fields: Mapping[str, Any]) -> tuple[int, int]:
    low, high = (
        check.integer(name, fields[name], 1, MAX_LOOKUP) if name in fields else None
        for name in ("prompt_lookup_min", "prompt_lookup_max")
    )
    low = low or high or _DEFAULT_LOOKUP
    return low, check.integer("prompt_lookup_max", high or low, low, MAX_LOOKUP)


def _read_schedule(given: Any) -> Schedule:
    """As in vLLM, a range lasts until the next one starts."""
    entries = given if isinstance(given, list | tuple) else ()
    if not entries or not all(isinstance(x, list | tuple) and len(x) == 3 for x in entries):
        check.refuse(_SCHEDULE, "a list of [from, to, drafts]", given)
    ranges = sorted([check.integer(f"each of {_SCHEDULE}", n, 0) for n in x] for x in entries)
    overlaps = any(first[1] >= second[0] for first, second in pairwise(ranges))
    if ranges[0][0] != 1 or overlaps or any(start > stop for start, stop, _ in ranges):
        check.refuse(_SCHEDULE, "ranges that start at 1 and do not overlap", given)
    stops = [*(start - 1 for start, _, _ in ranges[1:]), max(MAX_NUM_SEQS, ranges[-1][1])]
    return tuple((x[0], stop, x[2]) for x, stop in zip(ranges, stops, strict=True))


def _read_synthetic(fields: Mapping[str, Any]) -> float | tuple[float, ...] | None:
    """The length or rates of synthetic acceptance, or None under any other rule.

    Those rules are all alike here, since a draft is kept only if the target draws it too.
    """
    rule = fields.get("rejection_sample_method", "standard")
    if rule not in ("strict", "probabilistic"):  # older names
        check.choice("rejection_sample_method", rule, ("standard", "block", "synthetic"))
    if len(fields.keys() & {_RATES, _LENGTH}) != (rule == "synthetic"):
        raise InvalidArgumentError(
            f"rejection_sample_method='synthetic' goes with exactly one of {_LENGTH} and {_RATES}"
        )
    if _LENGTH in fields:
        return check.number(_LENGTH, fields[_LENGTH], 1, MAX_DRAFTS + 1)
    if (given := fields.get(_RATES)) is None:
        return None
    if not isinstance(given, list | tuple):
        check.refuse(_RATES, "a list of numbers", given)
    rates = tuple(check.number(f"each of {_RATES}", rate, 0, 1) for rate in given)
    if any(first < second for first, second in pairwise(rates)):
        check.refuse(_RATES, "numbers that never rise", given)
    return rates
