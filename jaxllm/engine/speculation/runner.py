"""Runs steps with drafts. The proposer's state and the ledger come after those of the layers."""

from typing import Any

import numpy as np

from jaxllm.engine.sampling.settings import SamplerState
from jaxllm.engine.step.arrays import StepOutputs
from jaxllm.engine.step.runner import Forward, Runner, SlotFill
from jaxllm.layers.ledger import Ledger
from jaxllm.runtime.memory.moves import delete_arrays


class SpeculativeRunner(Runner):
    _drafts: Any = None  # the next are written over them, for the reason that `StepBuffers` gives
    _other_buffers: Any = None  # of the same bucket, with drafts if this step has none

    def free(self) -> None:
        super().free()
        delete_arrays(self._other_buffers)
        self._drafts = self._other_buffers = None

    def fill_slot(self, fill: SlotFill) -> None:
        super().fill_slot(fill)
        if fill.history is not None:
            layers = self.state.layers
            inputs = {"slot": np.int32(fill.slot), "history": fill.history}
            layers[-2] = self._compiler.run("fill_history", rings=layers[-2], **inputs)

    def forward(self, step: Forward) -> None:
        state, width = self.state, self.state.layers[-1].tokens.shape[1]
        self._switch_buffers(len(step.settings), width)
        if step.for_drafts is not None:
            size, spare, self._drafts = len(step.settings) // width, self._drafts, None
            if spare is None or len(spare) != size:
                spare = np.zeros((size, width - 1), np.int32)
            layers, page_tables, self._drafts, packed = self._compiler.run(
                "draft",
                size,
                weights=self._weights,
                last_tokens=state.sampler.last_token,
                packed=step.for_drafts,
                drafts=spare,
                **vars(state),
            )
            self._keep_state(layers, page_tables)
            # A second transfer would find the first freed or not by chance, and so move buffers.
            step = step._replace(packed=packed) if step.kind == "verify" else step
        super().forward(step)

    def read_drafts(self) -> list[list[int]]:
        """The latest drafts, by chunk. It waits for them, but not for the target's pass."""
        return np.asarray(self._drafts).tolist()

    def _switch_buffers(self, num_rows: int, width: int) -> None:
        """Drafts go on and off often, and new buffers would have both graphs patched each time."""
        if (own := self._buffers) is None or (own_rows := own.logits.shape[0]) == num_rows:
            return
        is_same_bucket = min(own_rows, num_rows) * width == max(own_rows, num_rows)
        self._buffers, self._other_buffers = self._other_buffers, own if is_same_bucket else None

    def _logits(self, step: Forward, outputs: StepOutputs) -> tuple[Any, Any]:
        name, (rows, shifts) = "draft_logits", outputs.for_drafts
        if step.for_drafts is None:
            name, rows = "logits", outputs.last_hidden
        inputs = {"rows": rows, "shifts": shifts, "settings": step.settings}
        return self._compiler.run(name, len(step.settings), **self._head_inputs(), **inputs)

    def _keep_state(self, layers: list[Any], page_tables: Any) -> None:
        """A program gives None for the entries that it did not take."""
        pairs = zip(self.state.layers, layers, strict=True)
        super()._keep_state([old if new is None else new for old, new in pairs], page_tables)

    def _sampler_state(self) -> dict[str, Any]:
        return super()._sampler_state() | {"ledger": self.state.layers[-1]}

    def _keep_sampler_state(self, sampler: SamplerState, ledger: Ledger | None = None) -> None:
        super()._keep_sampler_state(sampler)
        if ledger is not None:
            self.state.layers[-1] = ledger
