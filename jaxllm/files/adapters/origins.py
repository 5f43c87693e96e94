"""Finds an adapter's tensors and config: in a folder, a PEFT model, or an NNX module or state."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from flax import nnx

import jaxllm._checks as check
from jaxllm.errors import CheckpointError, InvalidArgumentError
from jaxllm.files import safetensors_files
from jaxllm.files.adapters.config import AdapterConfig
from jaxllm.files.adapters.factors import Scaling
from jaxllm.files.adapters.names import PEFT_PREFIX, WRAPPED
from jaxllm.files.adapters.targets import HEAD_PATH
from jaxllm.files.folder import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, ModelFolder
from jaxllm.files.in_memory import TORCH_WRAPPERS, named_values
from jaxllm.files.local_files import check_name
from jaxllm.files.naming import Naming
from jaxllm.files.source import Stamps, stamp_files

ADAPTER_FILES = (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE)  # all that is read of a folder

_EXPECTED = (
    "a PEFT folder or hub id, a PEFT model, an NNX module or state, or a pair of tensors and "
    "their config"
)
_PICKLE = "adapter_model.bin"
_PEFT_ROLES = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector")
_NNX_FACTORS = (".lora_a", ".lora_b")
_QWIX_FACTORS = (".weight_lora_a", ".weight_lora_b")
_LIVE_FACTOR = re.compile(r"\.lora_(embedding_)?A\.(?!weight$)")  # it has the adapter's name


class Origin(NamedTuple):
    tensors: list[tuple[str, Any]]
    config: AdapterConfig
    scaling: Scaling
    stamps: Stamps | None = None  # of its files, if it has any
    holds_base: bool = False  # what is no factor is the model's own weight, and presumably frozen


def find_adapter_folder(name: str | os.PathLike[str]) -> ModelFolder:
    """A string may be a hub id, and may go on to a subfolder, as in `OWNER/NAME/checkpoint-10`."""
    check_name("an adapter's path", name)
    if not isinstance(name, str):
        name = Path(name).expanduser().absolute()
    elif not name:
        check.refuse("an adapter's path", "a folder or a hub id", name)
    if os.path.isfile(os.path.expanduser(name)):
        raise CheckpointError(f"{os.fspath(name)!r} is a file; give the adapter's folder")
    match = isinstance(name, str) and re.fullmatch(r"(\w[\w.-]*)/([\w.-]+)/([^/].*?)/?", name)
    if not match or os.path.exists(match[1]) or ".." in match[3].split("/"):
        return ModelFolder(name)
    repository = ModelFolder(f"{match[1]}/{match[2]}")
    if not (folder := repository.subfolder(match[3], ADAPTER_CONFIG_FILE)):
        raise repository.lacks(f"{match[3]}/{ADAPTER_CONFIG_FILE}", None)
    return folder


@contextmanager
def blaming(folder: ModelFolder) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except InvalidArgumentError as error:
        raise CheckpointError(f"the adapter {folder.name!r}: {error}") from None


def read_adapter_config(folder: ModelFolder) -> AdapterConfig:
    if not folder.has(ADAPTER_CONFIG_FILE):
        local = (f"{x.parent.name}/{x.name}" for x in folder.path.glob(f"*/{ADAPTER_CONFIG_FILE}"))
        inner = [x for x in (*local, *folder.file_names()) if x.endswith(f"/{ADAPTER_CONFIG_FILE}")]
        hint = f"Did you mean {Path(folder.name, min(inner)).parent}?" if inner else None
        raise folder.lacks(ADAPTER_CONFIG_FILE, hint)
    with blaming(folder):
        return AdapterConfig(folder.read_json(ADAPTER_CONFIG_FILE))


def from_folder(folder: ModelFolder) -> Origin:
    stamps = dict(stamp_files([folder.path / ADAPTER_CONFIG_FILE]))
    config = read_adapter_config(folder)  # first, so that a bad one costs no download
    folder.fetch([ADAPTER_WEIGHTS_FILE])
    if not folder.has(ADAPTER_WEIGHTS_FILE):
        hint = (
            f"Its {_PICKLE} is a pickle, and those are not read. Load it with PEFT, whose "
            "save_pretrained() writes safetensors"
        )
        raise folder.lacks(ADAPTER_WEIGHTS_FILE, hint * (_PICKLE in folder.file_names()))
    stamps |= stamp_files([path := folder.path / ADAPTER_WEIGHTS_FILE])
    tensors = [(x.name, x) for x in safetensors_files.list_tensors(path)]
    return _with_config(tensors, config)._replace(stamps=stamps)


def is_pair(source: Any) -> bool:
    """Of tensors and a config, and not two pairs of a name and an array."""
    is_two = isinstance(source, tuple | list) and len(source) == 2
    if not is_two or isinstance(source[0], str):
        return False
    return isinstance(source[1], Mapping) or hasattr(source[1], "peft_type")


def is_peft_model(source: Any) -> bool:
    """One whose adapter has been merged and unloaded may still have its config."""
    if not hasattr(getattr(source, "module", source), "peft_config"):  # under DDP, say
        return False
    return any(".lora_" in name for name, _ in source.named_parameters())


def has_nnx_factors(tensors: list[tuple[str, Any]]) -> bool:
    return any(name.endswith(_NNX_FACTORS + _QWIX_FACTORS) for name, _ in tensors)


def from_memory(source: Any, naming: Naming) -> Origin:
    if is_pair(source):
        fields = source[1] if isinstance(source[1], Mapping) else vars(source[1])
        origin = _with_config(_named(source[0]), AdapterConfig(fields))
    elif isinstance(source, nnx.Module | nnx.State | Mapping):
        origin = _from_nnx(source, naming)
    elif is_peft_model(source):
        origin = _from_peft(getattr(source, "module", source))
    else:
        check.refuse("the adapter", _EXPECTED, source)
    if misfit := next((pair for pair in origin.tensors if not hasattr(pair[1], "shape")), None):
        check.refuse(f"tensor {misfit[0]!r}", "an array from JAX, NumPy or torch", misfit[1])
    # Qwix adapts products, so on a tied embedding it reaches only the head.
    renamed = {naming.embedding + factor: HEAD_PATH + factor for factor in _QWIX_FACTORS}
    return origin._replace(tensors=[(renamed.get(name, name), x) for name, x in origin.tensors])


def _named(tensors: Any) -> list[tuple[str, Any]]:
    if not isinstance(tensors, nnx.Module | nnx.State):
        return list(named_values(tensors))
    found = list[tuple[str, Any]]()
    _collect(vars(tensors) if isinstance(tensors, nnx.Module) else tensors.raw_mapping, "", found)
    return found


def _collect(node: Mapping[Any, Any], prefix: str, found: list[tuple[str, Any]]) -> None:
    """Several times as fast as flattening it as a pytree."""
    for key, child in node.items():
        kinds = type(child).__mro__  # `isinstance` is slow for these
        if nnx.Variable in kinds:
            found.append((f"{prefix}{key}", child.get_raw_value()))
        elif nnx.Module in kinds or dict in kinds:
            _collect(child if dict in kinds else vars(child), f"{prefix}{key}.", found)
        elif hasattr(child, "nbytes"):
            found.append((f"{prefix}{key}", child))


def _with_config(tensors: list[tuple[str, Any]], config: AdapterConfig) -> Origin:
    first = next((name for name, _ in tensors if ".lora_" in name and "A" in name), "")
    if _LIVE_FACTOR.search(first):
        # A PEFT model's whole state, whose other tensors are frozen or even quantized.
        trained = (".lora_", ".modules_to_save.")
        tensors = [
            (name, x)
            for name, x in tensors
            if any(part in name for part in trained)
            or (config.trains_biases and name.endswith(".bias"))
        ]
    return Origin(tensors, config, config.scale, holds_base=has_nnx_factors(tensors))


def _from_peft(model: Any) -> Origin:
    """Whoever has such a model has imported PEFT."""
    peft, active = sys.modules["peft"], model.active_adapters
    names = active() if callable(active) else active
    if len(names) != 1:
        raise InvalidArgumentError(f"the PEFT model must have one active adapter, but has {names}")
    [active], fields = names, vars(model.peft_config[names[0]])
    config, tensors = AdapterConfig(fields), list[tuple[str, Any]]()
    scales = {}  # a layer's own, since they can be changed after the config was read
    for name, layer in model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer) and active in layer.scaling:
            name = TORCH_WRAPPERS.sub("", name).removeprefix(PEFT_PREFIX)
            parameter = f"{name.replace(WRAPPED, '')}.{vars(layer).get('parameter_name', 'weight')}"
            scales[parameter.removesuffix(".weight")] = float(layer.scaling[active])
            for role in _PEFT_ROLES:
                if active in (table := getattr(layer, role) or ()):
                    tensors.append(
                        (f"{name}.{role}", getattr(table[active], "weight", table[active]))
                    )
    if config.trains_biases or fields.get("modules_to_save"):  # PEFT finds those, but far slower
        options = {"unwrap_compiled": True, "save_embedding_layers": False}
        tensors = _named(peft.get_peft_model_state_dict(model, adapter_name=active, **options))
    return Origin(tensors, config, lambda name, _: scales[name])


def _from_nnx(source: Any, naming: Naming) -> Origin:
    """`nnx.LoRA` has no scale. Qwix keeps its own in the rules, which only a module has."""
    tensors = _named(source)
    if not has_nnx_factors(tensors) and any(".lora_" in name for name, _ in tensors):
        raise InvalidArgumentError("PEFT's tensors need their config; give (tensors, config)")
    rules = getattr(getattr(source, "_qwix_provider", None), "_rules", [])
    if any(rule.weight_qtype or rule.act_qtype for rule in rules):
        raise InvalidArgumentError("a module that Qwix quantizes, as in QLoRA, is not supported")
    scales = {}
    for name, _ in tensors:
        if name.endswith(_QWIX_FACTORS[0]):
            module = name.removesuffix(_QWIX_FACTORS[0])
            scales[HEAD_PATH if module == naming.embedding else module] = _qwix_scale(module, rules)
    unscaled = AdapterConfig({"lora_alpha": 1})
    return Origin(tensors, unscaled, lambda name, _: scales.get(name, 1.0), holds_base=True)


def _qwix_scale(module: str, rules: list[Any]) -> float:
    path = module.replace(".", "/")
    for rule in rules:
        if re.fullmatch(rule.module_path, path) and "dot_general" in (
            rule.op_names or ["dot_general"]
        ):
            return rule.alpha / rule.rank
    raise InvalidArgumentError(
        f"Qwix's scale for {module} is not in a state. Give the module itself, or "
        '(state, {"lora_alpha": alpha})'
    )
