"""Tries the kernels that a model needs, on a GPU that they have not been tested on.

Batch invariance cannot do without them on a GPU, where XLA tunes each program's sums anew.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
from flax import nnx

from jaxllm._reporting import logger
from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.attention import Attention
from jaxllm.layers.deltanet import GatedDeltaNet
from jaxllm.layers.experts import Experts
from jaxllm.layers.mamba2 import Mamba2
from jaxllm.layers.quantized.formats import UNUSED_ROLE
from jaxllm.layers.recurrent import CausalConv
from jaxllm.models.decoder import CausalLM
from jaxllm.models.inspect import describe_fallbacks, kernel_obstacles, name_of, quantized_formats
from jaxllm.runtime.compile_cache import enable_disk_cache
from jaxllm.runtime.hosts.team import Team
from pallas_kernels import probes
from pallas_kernels.backend import Backend, Operation


def without_failing_kernels(
    backend: Backend,
    model: CausalLM,
    device: jax.Device,
    team: Team | None = None,
    page_dtype: str | None = None,
    has_spans: bool = False,
) -> Backend:
    """Gives each operation whose kernel fails, on any host, to its twin, and logs why."""
    failures = {}
    if backend.portable:
        enable_disk_cache()
        needed = dict.fromkeys(_needed_probes(backend, model, page_dtype or model.dtype, has_spans))
        failures = probes.failures((make(*sizes) for make, *sizes in needed), backend, device)
    by_host = (team or Team()).gather("kernels", failures)
    failures = {name: why for own in by_host for name, why in own.items()}
    if backend.invariant and device.platform != "cpu":
        require_kernels(backend, model, failures)
    for name, why in failures.items():
        logger.warning(
            "the %s kernel failed its check on %s, so slower plain JAX runs instead: %s",
            *(name, device.device_kind, why),
        )
    return replace(backend, twins=tuple(sorted(failures)))


def require_kernels(backend: Backend, model: CausalLM, failures: dict[Operation, str]) -> None:
    """Refuses batch invariance on a GPU if a twin would run in a kernel's place.

    A proposer may do without kernels, since it only guesses. So may the norm, whose twin adds in
    one order everywhere.
    """
    causes = [
        f"the {x} kernel failed its check: {why}" for x, why in failures.items() if x != "rms_norm"
    ]
    if not backend.mosaic:
        causes.append(backend.reason)
    elif fallbacks := describe_fallbacks(model, with_proposer=False):
        causes.append(f"plain JAX would run {fallbacks}")
    if causes:
        raise InvalidArgumentError(f"batch_invariant needs the GPU kernels, but {causes[0]}")


def _needed_probes(
    backend: Backend, model: CausalLM, page_dtype: Any, has_spans: bool
) -> Iterator[tuple[Callable[..., probes.Probe], *tuple[Any, ...]]]:
    """Each as a function and its arguments, which are equal for layers that are alike."""
    dtype, on_twins = model.dtype, kernel_obstacles(model)
    if backend.invariant:
        yield probes.norm_probe, dtype, model.hidden_size
        yield probes.experts_probe, dtype  # dense matrices then take that kernel too
    for path, layer in nnx.iter_modules(model):
        if isinstance(layer, Experts):  # whatever the size of an expert
            yield probes.routing_probe, layer.whole.num_experts, layer.config.num_choices
        if name_of(path) in on_twins:
            continue
        if isinstance(layer, Attention):
            config = layer.config
            form = config.num_heads // config.num_kv_heads, config.head_dim, bool(config.window)
            extras = config.sinks, has_spans and config.sees_spans
            yield probes.attention_probe, backend, dtype, page_dtype, *form, *extras
        elif isinstance(layer, GatedDeltaNet | Mamba2):
            delta_rule = isinstance(layer, GatedDeltaNet)
            yield probes.recurrence_probe, dtype, layer.config.key_dim, delta_rule
            if width := layer.config.num_tentative:
                yield probes.tentative_probe, dtype, layer.config.key_dim, delta_rule, width
        elif isinstance(layer, CausalConv):
            yield probes.convolution_probe, dtype, layer.weight.shape[-1]
        elif isinstance(layer, Experts):
            yield probes.experts_probe, dtype
    for format_ in (own for name, own in quantized_formats(model) if name not in on_twins):
        shapes = format_.device_shapes().items()
        dtypes = tuple((role, x.dtype) for role, x in shapes if role not in ("order", UNUSED_ROLE))
        yield probes.packed_probe, dtype, replace(format_.encoding, in_size=0), dtypes
