"""Holds the state on the devices, and runs steps without waiting for them.

Its arguments are plain data, so that other hosts can be sent the same calls.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllm.engine.sampling.stages import SamplerState, Scores
from jaxllm.engine.step.compiler import Compiler
from jaxllm.engine.step.programs import Programs, StepBuffers, Weights
from jaxllm.runtime.memory.moves import delete_arrays


class StepResult(NamedTuple):
    """A row for each chunk, except `prompt_scores`, which has one for each token."""

    token_ids: Any
    scores: Scores | None
    prompt_scores: Scores | None


class SlotFill(NamedTuple):
    """What a sequence needs on the device before its next step. Each part may be None."""

    slot: int
    sampler_values: Any
    table_rows: np.ndarray | None
    snapshot: int | None


class _Forward(NamedTuple):
    logits: jax.Array
    settings: Any
    hidden: Any  # of every token; None in a decode step


class Runner:
    def __init__(
        self, programs: Programs, compiler: Compiler, weights: Weights, scores_processed: bool
    ) -> None:
        """The entries of `weights` are replaced between steps."""
        self._allocation, self._scores_processed = programs.allocation, scores_processed
        self._compiler, self._weights = compiler, weights
        self.state: Any = None
        self._page_tables: Any = None
        self.sampler_state: Any = None
        self._buffers: Any = None
        self._unsampled: Any = None

    def allocate(self) -> None:
        numbers, tree = jax.tree.flatten(self._allocation)
        self._compiler.compile({("allocate", number) for number in numbers})
        arrays = []
        try:
            for number in numbers:
                arrays.append(self._compiler.run("allocate", number))
            jax.block_until_ready(arrays)
        except BaseException:
            delete_arrays(arrays)
            raise
        self.state, self._page_tables, self.sampler_state = jax.tree.unflatten(tree, arrays)

    def free(self) -> None:
        delete_arrays((self.state, self._page_tables, self.sampler_state, self._buffers))
        self.state = self._page_tables = self.sampler_state = self._buffers = self._unsampled = None

    def last_routes(self) -> np.ndarray | None:
        routes = self._buffers and self._buffers.routes
        return None if routes is None else np.array(routes)

    def fill_slot(self, *fill: Any) -> None:
        """Takes the fields of a `SlotFill`."""
        (slot, values, rows, snapshot), run = fill, self._compiler.run
        if values is not None:
            values = SamplerState(*values)
            self.sampler_state = run("fill_slot", 0, self.sampler_state, np.int32(slot), values)
        if rows is not None:
            self._page_tables = run("fill_tables", 0, self._page_tables, np.int32(slot), rows)
        if snapshot is not None:
            self._copy_slot(snapshot, slot)

    def forward(
        self,
        kind: str,
        num_tokens: int,
        packed: np.ndarray,
        settings: np.ndarray,
        snapshots: Sequence[tuple[int, int]],
    ) -> None:
        """Up to the logits. Each of `snapshots` is a slot, and the one that it is copied to."""
        run, num_rows = self._compiler.run, len(settings)
        if self._buffers is None or self._buffers.logits.shape[0] != num_rows:
            self._buffers = run("buffers", num_rows)
        buffers: StepBuffers = self._buffers
        inputs = self._weights, self.state, self._page_tables, self.sampler_state.last_token, packed
        if kind == "decode":
            results = buffers.logits, buffers.settings, buffers.routes
            self.state, self._page_tables, results = run(kind, num_tokens, *inputs, results)
            buffers.logits, buffers.settings, buffers.routes = results
            self._unsampled = _Forward(buffers.logits, buffers.settings, None)
        else:
            self.state, self._page_tables, last_hidden, hidden = run(kind, num_tokens, *inputs)
            logits = run("logits", num_rows, self._weights, last_hidden)
            self._unsampled = _Forward(logits, settings, hidden)
        for source, target in snapshots:
            self._copy_slot(source, target)

    def sample(
        self,
        stages: list[str],
        choice: str,
        allowed: np.ndarray | None,
        scores_tokens: bool,
        prompt_targets: np.ndarray | None,
    ) -> StepResult:
        """Ends the step that `forward` began. The step after next writes over the tokens."""
        (logits, settings, hidden), self._unsampled = self._unsampled, None
        run, num_rows, outputs = self._compiler.run, logits.shape[0], self._buffers.token_ids
        shaped = logits
        for name in stages:
            inputs = (allowed,) if name == "mask" else (settings, self.sampler_state)
            shaped = run(name, num_rows, shaped, *inputs)
        self.sampler_state, token_ids = run(
            choice, num_rows, shaped, settings, self.sampler_state, logits, outputs.pop(0)
        )
        outputs.append(token_ids)

        scored = shaped if self._scores_processed else logits
        scores = run("score", num_rows, scored, token_ids) if scores_tokens else None
        if prompt_targets is None:
            return StepResult(token_ids, scores, None)
        prompt_scores = run("score_prompt", len(hidden), self._weights, hidden, prompt_targets)
        return StepResult(token_ids, scores, prompt_scores)

    def _copy_slot(self, source: int, target: int) -> None:
        slots = np.array([source, target], np.int32)
        self.state = self._compiler.run("copy_slot", 0, self.state, slots)
