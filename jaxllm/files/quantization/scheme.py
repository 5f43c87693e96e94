"""What a checkpoint's config declares about quantization."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jaxllm._checks as check
from jaxllm.errors import CheckpointError, InvalidArgumentError
from jaxllm.files.folder import MODELOPT_FILE
from jaxllm.models.hf_config.config import HFConfig

# vLLM's names, and the methods that each may stand for.
_METHODS_OF = {
    **dict.fromkeys(("compressed-tensors", "compressed_tensors"), ("compressed-tensors",)),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), ("modelopt",)),
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), ("mxfp4",)),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq"), ("gptq",)),
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq"), ("awq",)),
    "moe_wna16": ("gptq", "awq"),
    "fp8": ("fp8",),
    "gguf": ("gguf",),
}
_WRAPPED = ("model.", "model.language_model.", "model.text_model.", "backbone.")
# What `quantization="fp8"` makes of an unquantized checkpoint, and declares when it is saved. A
# scale for each row suits every shape and every split among devices.
_FP8_ARGUMENTS = {"num_bits": 8, "type": "float", "symmetric": True}
ONLINE_FP8_CONFIG: dict[str, Any] = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": _FP8_ARGUMENTS | {"strategy": "channel", "dynamic": False},
            "input_activations": _FP8_ARGUMENTS | {"strategy": "token", "dynamic": True},
        }
    },
    "ignore": [
        "lm_head",
        r"re:.*\.(gate|router|router\.proj|shared_expert_gate)$",
        r"re:.*\.in_proj_(a|b|ba)$",  # DeltaNet's gates
        r"re:.*\.(fc|eh_proj|per_layer_\w+)$",  # they bring in embeddings
    ],
}


class Rule(NamedTuple):
    """One way in which modules may be stored."""

    layout: str  # a key of `published.LAYOUTS`
    targets: tuple[str, ...] = ("Linear",)
    bits: int = 4
    group_size: int = 0  # columns with one scale; 0 for all
    block_rows: int = 1  # rows with one scale; 0 for all
    has_zeros: bool = False  # other than the middle code
    zero_offset: int = 0
    scale_name: str = "weight_scale"
    input_scale_name: str | None = None
    has_fp8_inputs: bool = False


_FP8_RULE = Rule("fp8", bits=8, block_rows=0, input_scale_name="input_scale", has_fp8_inputs=True)


@dataclass(frozen=True)
class Scheme:
    method: str
    rules: tuple[Rule, ...]
    ignored: tuple[str, ...] = ()
    is_online: bool = False  # the files are unquantized, and loading quantizes them

    def rule_for(self, module: str, class_name: str) -> Rule | None:
        """Dummy weights go by this. Real files say for themselves what is quantized."""
        names = {
            outer + (inner + module.removeprefix("model.") if module != "lm_head" else module)
            for outer in ("", "language_model.")
            for inner in _WRAPPED
        } | {module}
        if any(_matches(pattern, names) for pattern in self.ignored):
            return None
        named = (x for x in self.rules if any(_matches(pattern, names) for pattern in x.targets))
        return next(named, None) or next((x for x in self.rules if class_name in x.targets), None)


def read_scheme(config: HFConfig, modelopt_file: HFConfig) -> Scheme | None:
    """`modelopt_file` is hf_quant_config.json."""
    origin = "quantization_config"
    try:
        own = config.section("quantization_config").fields
        fields = HFConfig(own or config.language_model().section("quantization_config").fields)
        if modelopt_file.fields or fields.get("quant_algo"):
            if fields.get("quant_algo") is None:
                origin = MODELOPT_FILE
                fields = HFConfig(
                    modelopt_file.section("quantization").fields or modelopt_file.fields
                )
            return _modelopt(fields)
        if not fields.fields:
            return None
        method = str(fields.get("quant_method")).lower().replace("compressed_", "compressed-")
        return _READERS[check.choice("quant_method", method, _READERS)](fields)
    except InvalidArgumentError as error:
        raise CheckpointError(f"the model's {origin} is not supported: {error}") from None


def check_requested(name: object, scheme: Scheme | None) -> None:
    """`name` is the `quantization` argument. Only "fp8" can be made of an unquantized model."""
    lowered = name.lower() if isinstance(name, str) else name
    methods = _METHODS_OF[check.choice("quantization", lowered, _METHODS_OF)]
    if lowered == "fp8" and (scheme is None or {x.layout for x in scheme.rules} == {"fp8"}):
        return
    if scheme is None:
        raise InvalidArgumentError(
            f"quantization={name!r}, but the checkpoint is not quantized, and only 'fp8' quantizes "
            "as it loads. Use that, leave it unset, or use a quantized checkpoint"
        )
    lacks_fp4 = lowered == "modelopt_fp4" and all(rule.bits != 4 for rule in scheme.rules)
    if scheme.method not in methods or lacks_fp4:
        raise InvalidArgumentError(
            f"quantization={name!r}, but the checkpoint's is {scheme.method!r}"
            f"{' in FP8' if scheme.method in methods else ''}. Leave it unset, and it is detected"
        )


def zero_offset(scheme: Scheme | None) -> int:
    """What to add to a stored zero point. GPTQ's two versions differ only in this."""
    return max((rule.zero_offset for rule in scheme.rules), default=0) if scheme else 0


def _fp8(fields: HFConfig) -> Scheme:
    check.choice("fmt", fields.get("fmt", "e4m3"), ("e4m3",))
    is_static = fields.get("activation_scheme") == "static"
    rule = _FP8_RULE if is_static else _FP8_RULE._replace(input_scale_name=None)
    if fields.get("weight_block_size") is not None:
        rule = _in_blocks(rule, fields, "weight_block_size")._replace(scale_name="weight_scale_inv")
    elif "weight_block_size" in fields.fields:  # transformers writes a null, and has its own names
        name = rule.input_scale_name and "activation_scale"
        rule = rule._replace(scale_name="weight_scale_inv", input_scale_name=name)
    return Scheme("fp8", (rule,), _ignored(fields, "modules_to_not_convert", "ignored_layers"))


def _compressed_tensors(fields: HFConfig) -> Scheme:
    if fields.section("transform_config").fields:
        check.refuse("transform_config", "empty, since no rotation is applied", "a transform")
    sparsity = fields.section("sparsity_config").get("format", "dense")
    check.choice("sparsity_config.format", sparsity, ("dense",))
    groups = fields.section("config_groups")
    rules = (_compressed_group(groups.section(name), fields) for name in groups.fields)
    return Scheme("compressed-tensors", tuple(filter(None, rules)), _patterns(fields, "ignore"))


def _compressed_group(group: HFConfig, fields: HFConfig) -> Rule | None:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if not weights.fields:
        return None
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
    check.choice("the weights' type", kind, ("float8", "float4", "int4", "int8"))
    formats = {
        "float8": ("float-quantized", "naive-quantized"),
        "float4": ("nvfp4-pack-quantized",),
    }.get(kind, ("pack-quantized",))
    if (stored_as := group.get("format", fields.get("format"))) not in (None, "mixed-precision"):
        check.choice(f"the format of {kind} weights", stored_as, formats)
    rule = Rule(
        "fp8" if kind == "float8" else "packed-int", _patterns(group, "targets"), int(kind[-1])
    )
    if inputs.fields and inputs.get("dynamic") is not True:
        rule = rule._replace(input_scale_name="input_scale")
    if kind == "float8" and (inputs.get("type"), inputs.get("num_bits")) == ("float", 8):
        rule = rule._replace(has_fp8_inputs=True)
    if kind == "float4":
        check.integer("the group_size of NVFP4", weights.get("group_size"), 16, 16)
        name = rule.input_scale_name and "input_global_scale"
        return rule._replace(layout="nvfp4", group_size=16, input_scale_name=name)
    rule = rule._replace(has_zeros=not weights.flag("symmetric", True))
    implied = "group" if weights.get("group_size", -1) != -1 else "channel"
    strategies = ("channel", "group", *(("tensor", "block") if kind == "float8" else ()))
    strategy = check.choice("strategy", weights.get("strategy", implied), strategies)
    if strategy == "block":
        return _in_blocks(rule, weights, "block_structure")
    group_size = _group_size(weights.get("group_size")) if strategy == "group" else 0
    return rule._replace(group_size=group_size, block_rows=int(strategy != "tensor"))


def _modelopt(fields: HFConfig) -> Scheme:
    fp4 = Rule("modelopt-nvfp4", group_size=16, input_scale_name="input_scale")
    rules = {
        "FP8": _FP8_RULE,
        "FP8_PER_CHANNEL_PER_TOKEN": _FP8_RULE._replace(block_rows=1, input_scale_name=None),
        "NVFP4": fp4,
        "W4A16_NVFP4": fp4._replace(input_scale_name=None),
    }
    layers, targets = fields.section("quantized_layers"), dict[str, list[str]]()
    by_target = {"Linear": fields} if fields.get("quant_algo") else {}
    if fields.get("quant_algo") == "MIXED_PRECISION":
        by_target = {name: layers.section(name) for name in layers.fields}
    for name, own in by_target.items():
        algorithm = check.choice("quant_algo", own.get("quant_algo"), rules)
        if "NVFP4" in algorithm:
            check.integer("the group_size of NVFP4", own.get("group_size", 16), 16, 16)
        targets.setdefault(algorithm, []).append(name)
    used = tuple(rules[name]._replace(targets=tuple(own)) for name, own in targets.items())
    return Scheme("modelopt", used, _patterns(fields, "exclude_modules", "ignore"))


def _mxfp4(fields: HFConfig) -> Scheme:
    rule = Rule("mxfp4", ("experts",), group_size=32)
    return Scheme("mxfp4", (rule,), _ignored(fields, "modules_to_not_convert"))


def _gptq(fields: HFConfig) -> Scheme:
    version = fields.get("checkpoint_format", fields.get("format", "gptq"))
    check.choice("checkpoint_format", version, ("gptq", "gptq_v2"))
    check.choice("pack_dtype", fields.get("pack_dtype", "int32"), ("int32",))
    if fields.get("is_marlin_format"):
        check.refuse("is_marlin_format", "false", True)
    changes = fields.section("dynamic")
    overridden = [fields.with_fields(**changes.section(name).fields) for name in changes.fields]
    rule = Rule("gptq", zero_offset=int(version == "gptq"))
    rules = tuple(
        rule._replace(
            bits=_bits(own, 4, 8),
            group_size=_group_size(own.get("group_size", 128)),
            has_zeros=not own.get("sym", True),
        )
        for own in (fields, *overridden)
    )
    ignored = [f"re:{name[2:]}" for name in changes.fields if name.startswith("-:")]
    return Scheme("gptq", rules, (*ignored, *([] if fields.get("lm_head") else ["lm_head"])))


def _awq(fields: HFConfig) -> Scheme:
    check.choice("version", str(fields.get("version", "gemm")).lower(), ("gemm",))
    if not fields.flag("zero_point", True):
        check.refuse("zero_point", "true", False)
    group_size = _group_size(fields.get("group_size", fields.get("q_group_size", 128)))
    rule = Rule("awq", bits=_bits(fields, 4), group_size=group_size, has_zeros=True)
    return Scheme("awq", (rule,), _ignored(fields, "modules_to_not_convert"))


def _gguf(_: HFConfig) -> Scheme:
    return Scheme("gguf", (Rule("gguf", ()),))


_READERS = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": lambda fields: _modelopt(HFConfig(fields.section("quantization").fields)),
    "mxfp4": _mxfp4,
    "gptq": _gptq,
    "awq": _awq,
    "gguf": _gguf,
}


def _bits(fields: HFConfig, *supported: int) -> int:
    if (bits := fields.get("bits", fields.get("w_bit", 4))) not in supported:
        check.refuse("bits", " or ".join(map(str, supported)), bits)
    return int(bits)


def _group_size(size: object, name: str = "group_size") -> int:
    if size not in (-1, *(2**power for power in range(4, 21))):
        check.refuse(name, "-1, or a power of two from 16", size)
    return max(0, int(size))  # type: ignore[call-overload]


def _in_blocks(rule: Rule, fields: HFConfig, name: str) -> Rule:
    if len(block := fields.integers(name)) != 2 or not 0 < block[0] <= 2**20:
        check.refuse(name, "two sizes", block)
    return rule._replace(
        block_rows=block[0], group_size=_group_size(block[1], f"the width in {name}")
    )


def _patterns(fields: HFConfig, *names: str) -> tuple[str, ...]:
    for name in names:
        own = fields.get(name, [])
        if not isinstance(own, list | tuple) or not all(isinstance(x, str) for x in own):
            check.refuse(name, "a list of strings", own)
    return tuple(pattern for name in names for pattern in fields.get(name, []))


def _ignored(fields: HFConfig, *names: str) -> tuple[str, ...]:
    return ("lm_head", *_patterns(fields, *names))


def _matches(pattern: str, names: Iterable[str]) -> bool:
    """Other than as a regular expression, a pattern may name any run of a module's ancestors."""
    if not pattern.startswith("re:"):
        pattern = pattern.strip(".")
        if "*" in pattern:
            return any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in names)
        return any(f".{pattern}." in f".{name}." for name in names)
    try:
        return any(re.match(pattern[3:], name) for name in names)
    except (re.error, OverflowError, RecursionError) as error:
        raise CheckpointError(
            f"the quantization config has a bad pattern {pattern!r:.200}: {error}"
        ) from None
