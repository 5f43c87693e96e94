"""The arrays that the programs of a step take and give, and that the runner holds."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxllm.engine.sampling.settings import SamplerState
from jaxllm.layers.state import StateTree

Weights = list[Array]


@jax.tree_util.register_dataclass
@dataclass
class DeviceState:
    """All that lasts from step to step, beside the weights. Sleep frees it."""

    layers: StateTree  # pages and slots, of which each device has its part
    page_tables: Any
    sampler: SamplerState
    media: Any = None  # `[block, row, hidden]`: encoder outputs, in an engine with towers


class StepOutputs(NamedTuple):
    """What a forward pass gives. The first five are written over the inputs of the same names."""

    layers: StateTree
    page_tables: Any
    logits: Any = None  # of a decode step, like the next two
    settings: Any = None
    taps: Any = None  # by name, `[layer, token, ...]`: what the layers were asked to report
    last_hidden: Any = None  # of a mixed step: a row for each sequence
    hidden: Any = None  # and one for each token
    for_drafts: Any = None  # what its logits also need, in an engine that speculates
    routes: Any = None  # `[token, layer, choice]`, in an engine that returns routed experts


@jax.tree_util.register_dataclass
@dataclass
class StepBuffers:
    """What one bucket's steps write their results over, in place of allocating.

    XLA runs a step as a CUDA graph, and patches every kernel whose buffers have moved. Results
    that outlive a step could move the next step's temporaries, which all of its kernels use.
    """

    logits: Any
    settings: Any
    taps: dict[str, Any]
    token_ids: list[Any]  # two: the host reads one while the next step writes the other
    own_logprobs: list[Any]  # two as well
    spare_routes: list[Any]  # two as well, or none
