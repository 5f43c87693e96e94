"""Finds each module's format, and makes the abstract model expect that format's tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import numpy as np
from flax import nnx

from jaxllm.errors import CheckpointError
from jaxllm.files.naming import Naming
from jaxllm.files.quantization.published import Builder, layout_of
from jaxllm.files.quantization.scheme import Rule, Scheme
from jaxllm.files.tensors import SCALE_TYPES, StoredTensor
from jaxllm.layers.attention import Attention
from jaxllm.layers.embedding import Embedding
from jaxllm.layers.experts import Experts
from jaxllm.layers.linear import Matrix
from jaxllm.layers.quantized.formats import Format, Stacking
from jaxllm.models.decoder import CausalLM
from jaxllm.models.inspect import name_of, quantized_formats

_Found = Mapping[str, StoredTensor]
_Built = tuple[Format, dict[str, np.ndarray]]  # with the tensors whose values are fixed
_Projection = tuple[str, tuple[str, ...], int, int]  # as `Experts.projections` gives it

# They are no `Linear` to the tools that quantize.
_ROUTERS = (".gate", ".router", ".router.proj", ".shared_expert_gate")


def quantize_model(
    model: CausalLM,
    scheme: Scheme,
    naming: Naming,
    stored: Sequence[StoredTensor] | None,
    prefix: str = "",
) -> dict[str, np.ndarray]:
    """Goes by `stored`, or else by the config. Returns the tensors whose values are fixed.

    Only modules whose names start with `prefix` are changed.
    """
    stored = None if scheme.is_online else stored
    detector = _Detector(scheme, naming, stored)
    for path, layer in list(nnx.iter_modules(model)):
        if not (name := name_of(path)).startswith(prefix):
            continue
        if isinstance(layer, Matrix):
            detector.visit_matrix(name, layer)
        elif isinstance(layer, Experts):
            for projection in layer.projections():
                detector.visit_experts(name, layer, projection)
        elif isinstance(layer, Attention):
            detector.visit_attention(name, layer)
    # Unknown tensors get a better error later.
    names = filter(None, (naming.plain_name(tensor.name) for tensor in stored or ()))
    is_plain = stored and all(naming.shape_of(name) is not None for name in names)
    if is_plain and scheme.rules and not any(quantized_formats(model)):
        raise CheckpointError(
            f"the config says that the weights are quantized with {scheme.method}, but none is "
            "stored so. If they are plain, remove that from the config"
        )
    return detector.constants


class _Detector:
    def __init__(
        self, scheme: Scheme, naming: Naming, stored: Sequence[StoredTensor] | None
    ) -> None:
        self._scheme, self._has_files = scheme, stored is not None
        self.constants: dict[str, np.ndarray] = {}
        self._by_module: dict[str, dict[str, StoredTensor]] = {}
        for tensor in stored or ():
            module, _, suffix = (naming.plain_name(tensor.name) or "").rpartition(".")
            self._by_module.setdefault(module, {})[suffix] = tensor

    def visit_matrix(self, name: str, layer: Matrix) -> None:
        if name.endswith(_ROUTERS) and not self._has_files:
            return
        found, shape = self._by_module.get(name, {}), (layer.out_size, layer.in_size)
        class_in_torch = "Embedding" if isinstance(layer, Embedding) else "Linear"
        if built := self._build(name, class_in_torch, shape, found):
            format_, constants = built
            if isinstance(layer, Embedding) and format_.order_field:
                raise CheckpointError(f"{name}: desc_act is not supported for an embedding")
            layer.quantize(format_)
            if getattr(layer, "bias", None) is None:
                constants |= _zero_bias(found, layer.out_size)
            self.constants |= {f"{name}.{suffix}": value for suffix, value in constants.items()}

    def visit_experts(self, prefix: str, layer: Experts, projection: _Projection) -> None:
        """Experts come as a module each, stacked by us for orbax, or joined by their publisher."""
        name, parts, rows, columns = projection
        config, first = layer.config, f"{prefix}.0.{parts[0]}"
        stacking = Stacking(config.num_experts, len(parts))
        stacked = {
            suffix.removeprefix(name).removeprefix("_"): tensor
            for suffix, tensor in self._by_module.get(prefix, {}).items()
            if suffix.startswith(name) and suffix != f"{name}_bias"
        }
        is_joined = not stacked.keys().isdisjoint(("", "blocks"))
        if not self._has_files:
            is_joined = config.input_first and self._scheme.method in ("mxfp4", "modelopt")
        if is_joined:
            self._visit_joined(first, layer, name, stacked, (len(parts) * rows, columns), stacking)
            return
        found = self._by_module.get(first) or {k: _one_of(x, 2) for k, x in stacked.items()}
        if built := self._build(first, "Linear", (rows, columns), found):
            format_, constants = built
            if format_.order_field:
                raise CheckpointError(f"{prefix}: desc_act is not supported for experts")
            constants |= {} if config.bias else _zero_bias(found, rows)
            names = {field.name: f"{name}_{field.name}" for field in format_.fields}
            layer.quantize(name, format_.stacked(names, stacking))
            modules = [f"{prefix}.{n}.{part}" for n in range(config.num_experts) for part in parts]
            self.constants |= {f"{x}.{k}": value for k, value in constants.items() for x in modules}

    def visit_attention(self, name: str, layer: Attention) -> None:
        found = self._by_module.get(name, {})
        names = ("kv_scale",) * 2 if "kv_scale" in found else ("k_scale", "v_scale")
        if tensor := next((found[suffix] for suffix in names if suffix in found), None):
            if tensor.shape not in ((), (1,)) or tensor.dtype not in SCALE_TYPES:
                raise CheckpointError(
                    f"{tensor.name!r} is {tensor.dtype} of shape {tensor.shape}; only one scale "
                    "for a layer's keys, and one for its values, is supported"
                )
            layer.declare_kv_scales(*names, jax.ShapeDtypeStruct(tensor.shape, tensor.dtype))

    def _visit_joined(
        self,
        module: str,
        layer: Experts,
        name: str,
        stacked: _Found,
        shape: tuple[int, int],
        stacking: Stacking,
    ) -> None:
        config = layer.config
        found = {suffix or "weight": _one_of(x, 1) for suffix, x in stacked.items()}
        flipped = config.input_first and self._scheme.method != "mxfp4"
        if not (built := self._build(module, "Linear", shape, found, flipped)):
            return
        stacking, fields = replace(stacking, joined=True, interleaved=config.interleaved), []
        for field in built[0].fields:
            own = stacked.get(field.name)
            is_shared = own.shape in ((), (1,)) if own else not field.matrix_shape
            fields.append(
                replace(
                    field,
                    name=name if field.name == "weight" else f"{name}_{field.name}",
                    matrix_shape=own.shape if own and is_shared else field.matrix_shape,
                    stacking=replace(stacking, shared=is_shared),
                )
            )
        layer.quantize(name, replace(built[0], fields=tuple(fields)))

    def _build(
        self,
        module: str,
        class_name: str,
        shape: tuple[int, int],
        found: _Found,
        flipped: bool = False,
    ) -> _Built | None:
        options = []
        for rule in self._rules(module, class_name, found):
            builder = Builder(rule, shape, found, flipped)
            options.append((builder.build(), builder.constants))

        def num_misfits(built: _Built) -> int:
            expected = {field.name: field.matrix_shape for field in built[0].fields}
            return len(expected.items() ^ {name: x.shape for name, x in found.items()}.items())

        # If none fits, the check of the tensors will say how the nearest differs.
        return min(options, key=num_misfits, default=None)

    def _rules(self, module: str, class_name: str, found: _Found) -> list[Rule]:
        scheme = self._scheme
        if not self._has_files:
            return [rule] if (rule := scheme.rule_for(module, class_name)) else []
        if not (layout := layout_of(found, scheme.method)):
            return []
        if not (rules := [rule for rule in scheme.rules if rule.layout == layout]):
            raise CheckpointError(
                f"{module} is stored as {layout}, which the config's {scheme.method} quantization "
                "does not declare"
            )
        if len({rule.has_fp8_inputs for rule in rules}) > 1:  # which the tensors may not tell
            named = scheme.rule_for(module, class_name)
            rules.sort(key=lambda rule: rule is not named)
        return rules


def _zero_bias(found: _Found, size: int) -> dict[str, np.ndarray]:
    """AutoGPTQ gave zeros to layers that have no bias."""
    return {"bias": np.zeros(size, np.float16)} if "bias" in found else {}


def _one_of(stacked: StoredTensor, num_axes: int) -> StoredTensor:
    return replace(stacked, shape=stacked.shape[num_axes:])
