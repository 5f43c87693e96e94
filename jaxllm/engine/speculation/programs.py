"""The programs of an engine that speculates. Most of the added ones go by their rows of logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.engine.sampling.settings import DRAWS
from jaxllm.engine.speculation import acceptance, passes
from jaxllm.engine.speculation.batches import flags_input
from jaxllm.engine.speculative_config import DraftRules
from jaxllm.engine.step.arrays import StepOutputs
from jaxllm.engine.step.inputs import BatchLayout, StepInput
from jaxllm.engine.step.programs import Programs, Table
from jaxllm.models.drafts.ngram import NGram
from jaxllm.runtime.devices import Input, Program

_TOKEN_MULTIPLE = 8  # as in the other buckets, for the kernels' tiles


class SpeculativePrograms(Programs):
    def __init__(self, rules: DraftRules, *arguments: Any) -> None:
        self._rules = rules
        super().__init__(*arguments)

    def _state_programs(self) -> Table:
        yield from super()._state_programs()
        if isinstance(self._model.proposer, NGram):
            rings = self.state_shapes.layers[-2]
            inputs = {"rings": Input(rings, is_sharded=True, is_donated=True)}
            inputs |= {"slot": _ints(), "history": _ints(rings.shape[1])}
            yield ("fill_history", 0), Program(_fill_history, inputs, sharded_outputs=True)

    def _sequence_programs(self, size: int) -> Table:
        yield from super()._sequence_programs(size)
        if size not in self._capacity.draft_buckets:
            return
        width, rules = 1 + self._capacity.num_drafts, self._rules
        num_rows = size * width
        num_tokens = num_rows + (-num_rows % _TOKEN_MULTIPLE if num_rows > _TOKEN_MULTIPLE else 0)
        own, declared = self._buffers(num_rows), self._step_inputs(num_tokens, size, num_rows)
        key = "verify", num_rows
        yield self._forward_program(key, declared, width, **self._results(own))
        layout = self.batch_layouts[key]
        draft = partial(passes.draft, self._layout, layout, rules.draws)
        only_layers = True, False, False, False
        yield ("draft", size), Program(draft, self._draft_inputs(layout, size), only_layers)
        yield ("draft_logits", num_rows), self._logits_program(size, width)

        yield from self._row_programs(num_rows)
        ledger = Input(self.state_shapes.layers[-1], is_sharded=True)
        inputs = self._stage_inputs(num_rows) | {"ledger": ledger}
        yield ("draft_penalties", num_rows), self._sampling(acceptance.penalties, inputs)
        inputs = self._draw_inputs(num_rows)
        inputs |= {"ledger": ledger._replace(is_donated=True), "token_ids": inputs.pop("token_ids")}
        only_ledger = False, True, False
        for name in DRAWS:
            accept = partial(acceptance.accept, name, rules.synthetic_rates)
            yield (f"draft_{name}", num_rows), self._sampling(accept, inputs, only_ledger)

    def _pass_inputs(self, layout: BatchLayout) -> dict[str, Input]:
        inputs, proposer = super()._pass_inputs(layout), self._model.proposer
        assert proposer is not None
        if proposer.always_follows or layout.tokens_per_sequence != 1:
            return inputs
        is_own = [name.startswith(f"{proposer.prefix}.") for name in self._layout.names]
        of_target = [True] * len(self._model.model.layers)
        return inputs | {
            "weights": self._weights.only(not x for x in is_own),
            "layers": self._layers.only([*of_target, False, True]),
        }

    def _draft_inputs(self, layout: BatchLayout, size: int) -> dict[str, Input]:
        """Of the target's layers, it takes only the proposer's donors."""
        proposer, numbers = self._model.proposer, range(len(self._model.model.layers))
        assert proposer is not None
        others = tuple(f"model.layers.{n}." for n in numbers if n not in proposer.donors)
        inputs = self._pass_inputs(layout)
        return inputs | {
            "packed": inputs["packed"]._replace(is_donated=True),
            "weights": self._weights.only(not x.startswith(others) for x in self._layout.names),
            "layers": self._layers.only([*(n in proposer.donors for n in numbers), True, True]),
            "drafts": _ints(size, proposer.num_drafts)._replace(is_donated=True),
        }

    def _logits_program(self, size: int, width: int = 1) -> Program:
        capacity = self._capacity
        num_rows = capacity.max_num_seqs if width == 1 else capacity.draft_buckets[-1] * width
        inputs = {
            "weights": self._weights,
            "rows": Input(self._hidden(num_rows)),
            "shifts": _ints(capacity.max_num_seqs),
            "settings": Input(self._buffers(size * width).settings),
        }
        return self._head_program(partial(passes.logits, self._layout, size), inputs, size * width)

    def _step_inputs(self, num_tokens: int, num_seqs: int, num_rows: int) -> dict[str, StepInput]:
        inputs = super()._step_inputs(num_tokens, num_seqs, num_rows)
        return inputs | {"flags": flags_input(num_seqs)}

    def _forward_function(self, layout: BatchLayout) -> Callable[..., StepOutputs]:
        sizes = self._capacity.max_num_seqs, max(self._capacity.draft_buckets, default=0)
        return partial(passes.forward, self._layout, layout, *sizes)


def _ints(*shape: int) -> Input:
    return Input(jax.ShapeDtypeStruct(shape, jnp.int32))


def _fill_history(rings: jax.Array, slot: jax.Array, history: jax.Array) -> jax.Array:
    return rings.at[slot].set(history)
