"""Estimates how long steps take with drafts and without, from the bytes and arithmetic in them.

A clock would fit each card better. But steps with drafts round differently, so a seeded run would
then not repeat. Only ratios of these times are used, and they are alike on most cards.
"""

from collections import defaultdict
from typing import NamedTuple

from flax import nnx

from jaxllm.engine.planning.cache import StateCosts
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.layers.attention import Attention
from jaxllm.layers.experts import Experts
from jaxllm.layers.linear import Linear, Matrix
from jaxllm.layers.recurrent import CausalConv
from jaxllm.models.decoder import CausalLM
from jaxllm.models.drafts.gemma_assistant import GemmaAssistant
from jaxllm.models.drafts.small_model import SmallModel
from jaxllm.runtime.devices import total_bytes
from pallas_kernels.backend import Backend


class _Machine(NamedTuple):
    bytes_per_second: float
    rereading: float  # how much longer the weights take once a matmul has several rows
    products_per_second: float
    seconds_per_layer: float  # for its small kernels
    seconds_per_draft_step: float  # for the further programs
    # The host works beside a GPU, and sets the pace of a small model.
    host_seconds: float = 0
    host_seconds_per_layer: float = 0
    host_seconds_per_draft_step: float = 0


_GPU = _Machine(2.9e12, 1.0, 325e12, 25e-6, 150e-6, 900e-6, 35e-6, 800e-6)  # an H100
_CPU = _Machine(32e9, 1.9, 60e9, 100e-6, 500e-6)  # two cores
_OVERLAP = 0.5  # of the shorter of reading and arithmetic, which hides behind the longer
_RAGGED_LOSS = 0.05  # an allowance, since the kernels for one token a sequence are the best tuned


class _Pass:
    """What some layers and a head read and multiply."""

    def __init__(self, module: nnx.Module) -> None:
        self._dense_bytes = self._products = self.num_layers = 0.0
        self._expert_bytes = defaultdict[float, int](int)  # by the share that one token uses
        for _, layer in nnx.iter_modules(module):
            self.num_layers += isinstance(layer, Attention | CausalConv)
            if isinstance(layer, Linear):
                self.add_matrix(layer)
            elif isinstance(layer, Experts):
                own, share = layer.config, layer.config.num_choices / layer.whole.num_experts
                self._expert_bytes[share] += total_bytes(nnx.state(layer))
                each = (2 + own.gated) * own.hidden_size * own.width
                self._products += share * own.num_experts * each

    def add_head(self, model: CausalLM) -> "_Pass":
        head = model.lm_head or model.model.embedding
        return self.add_matrix(head)

    def add_matrix(self, matrix: Matrix) -> "_Pass":
        self._dense_bytes += total_bytes(nnx.state(matrix))
        self._products += matrix.in_size * matrix.out_size
        return self

    def seconds(self, machine: _Machine, num_tokens: int, state_bytes: float = 0) -> float:
        of_experts = sum(n * (1 - (1 - x) ** num_tokens) for x, n in self._expert_bytes.items())
        of_weights = (self._dense_bytes + of_experts) * (machine.rereading if num_tokens > 1 else 1)
        reading = (of_weights + state_bytes) / machine.bytes_per_second
        arithmetic = self._products * num_tokens / machine.products_per_second
        hidden = _OVERLAP * min(reading, arithmetic)
        return reading + arithmetic - hidden + self.num_layers * machine.seconds_per_layer


class StepCosts:
    def __init__(self, model: CausalLM, capacity: Capacity, backend: Backend, is_gpu: bool) -> None:
        proposer = model.proposer
        assert proposer is not None
        self._machine, self._capacity = _GPU if is_gpu else _CPU, capacity
        self._state = StateCosts(model, backend, capacity.page_dtype)
        self._target, self._draft = _Pass(model.model).add_head(model), _Pass(proposer)
        if proposer.uses_target_head:
            self._draft.add_head(model)
        elif isinstance(proposer, SmallModel):
            self._draft = _Pass(proposer.lm.model).add_head(proposer.lm)
        elif isinstance(proposer, GemmaAssistant) and proposer.masked_embedding is None:
            self._draft.add_matrix(proposer.model.embed_tokens)
        self._is_parallel, self._follows_dearly = proposer.is_parallel, not proposer.always_follows
        machine, num_passes = self._machine, 1 if self._is_parallel else capacity.num_drafts
        self._host = machine.host_seconds + machine.host_seconds_per_layer * self._target.num_layers
        self._host_with_drafts = (
            self._host
            + machine.host_seconds_per_draft_step
            + machine.host_seconds_per_layer * self._draft.num_layers * (1 + num_passes)
        )

    def step(self, num_tokens: int, num_seqs: int, length: int) -> float:
        """The seconds of a step without drafts, for sequences of that mean length."""
        return max(self._host, self._on_device(num_tokens, num_seqs, length))

    def drafts(self, num_tokens: int, num_seqs: int, length: int) -> float:
        """The seconds that drafts add to such a step."""
        seconds = max(self._host_with_drafts, self._with_drafts(num_tokens, num_seqs, length))
        return seconds - self.step(num_tokens, num_seqs, length)

    def _on_device(self, num_tokens: int, num_seqs: int, length: int) -> float:
        capacity, state = self._capacity, self._state
        state_bytes = 2 * state.slot_bytes * state.is_recurrent + sum(
            size * min(window.size or length, length) / capacity.page_size
            for window, size in state.page_bytes.items()
        )
        return self._target.seconds(self._machine, num_tokens, num_seqs * state_bytes)

    def _with_drafts(self, num_tokens: int, num_seqs: int, length: int) -> float:
        machine, count = self._machine, self._capacity.num_drafts
        seconds = self._on_device(num_tokens + num_seqs * count, num_seqs, length)
        seconds += _RAGGED_LOSS * self._on_device(num_seqs, num_seqs, length)
        seconds += machine.seconds_per_draft_step
        whole = self._draft.seconds(machine, num_seqs * (1 + count))
        passes = whole if self._is_parallel else count * self._draft.seconds(machine, num_seqs)
        return seconds + passes + whole * self._follows_dearly
