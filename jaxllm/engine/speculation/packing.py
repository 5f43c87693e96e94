"""Packs the steps of an engine that speculates."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxllm.engine.requests.completion import Completion
from jaxllm.engine.requests.constraint import Constraint
from jaxllm.engine.scheduling.scheduler import Plan
from jaxllm.engine.scheduling.sequence import Sequence
from jaxllm.engine.speculation.runner import SpeculativeRunner
from jaxllm.engine.speculative_config import DraftRules
from jaxllm.engine.step.compiler import Key
from jaxllm.engine.step.inputs import HostBatch
from jaxllm.engine.step.packing import StepPacker
from jaxllm.engine.step.runner import Forward, SlotFill, StepResult
from jaxllm.layers.proposer import Proposer
from jaxllm.models.drafts.ngram import NGram


class SpeculativePacker(StepPacker):
    _runner: SpeculativeRunner

    def __init__(self, proposer: Proposer, rules: DraftRules, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._proposer, self._is_synthetic = proposer, rules.synthetic_rates is not None

    def launch(
        self,
        plan: Plan,
        page_tables: np.ndarray,
        completions: Mapping[Sequence, Completion],
        read_previous: Callable[[], None],
    ) -> StepResult:
        for sequence, _ in plan.admitted:
            rules = completions[sequence].constraint
            sequence.may_draft = not rules or (rules.can_look_ahead and not self._is_synthetic)
        return super().launch(plan, page_tables, completions, read_previous)

    def slot_fill(
        self, completion: Completion, snapshot: int | None, page_tables: np.ndarray
    ) -> SlotFill:
        fill, sequence = super().slot_fill(completion, snapshot, page_tables), completion.sequence
        if not (sequence.num_computed and isinstance(self._proposer, NGram)):
            return fill
        skipped = sequence.tokens(0, sequence.num_computed)
        return fill._replace(history=self._proposer.state_after(skipped))

    def _kind(self, plan: Plan) -> str:
        if not plan.chunks[-1].is_decoding:
            return "mixed"
        return "verify" if plan.width > 1 else "decode"

    def _settings(self, plan: Plan, num_seqs: int) -> np.ndarray:
        settings = super()._settings(plan, num_seqs)
        if plan.width == 1:
            return settings
        settings["position"][: len(plan.chunks)] -= [chunk.num_drafts for chunk in plan.chunks]
        settings = settings.repeat(plan.width)
        settings["position"] += np.arange(len(settings)) % plan.width
        return settings

    def _after_forward(self, plan: Plan, records: np.ndarray) -> list[str]:
        logits, *_, choice = names = super()._after_forward(plan, records)
        own = (logits, "penalties", choice) if plan.width > 1 else ()
        return [f"draft_{name}" if name in own else name for name in names]

    def _forward(self, plan: Plan, key: Key, batch: HostBatch) -> Forward:
        step = super()._forward(plan, key, batch)
        if step.kind == "decode" and not self._proposer.always_follows:
            for chunk in plan.chunks:
                chunk.sequence.may_draft = False
        if plan.width == 1:
            return step
        if step.kind == "verify":
            return step._replace(for_drafts=step.packed)
        decoding = [chunk for chunk in plan.chunks if chunk.is_decoding]
        layout = self._batch_layouts["verify", len(batch.settings)]
        packed = layout.pack(HostBatch(decoding, batch.page_tables, batch.settings))
        return step._replace(for_drafts=packed)

    def _mask_filler(self, plan: Plan) -> Callable[[Constraint, np.ndarray, int], None]:
        drafts = self._runner.read_drafts() if plan.width > 1 else []

        def fill(rules: Constraint, allowed: np.ndarray, index: int) -> None:
            chunk, masks = plan.chunks[index], allowed[index * plan.width :]
            # The step before has been read if this one is provisional.
            position = (
                chunk.sequence.length if chunk.is_provisional else chunk.end - chunk.num_drafts
            )
            rules.fill_mask(masks[0], position)
            if chunk.num_drafts:
                rules.fill_ahead(masks, position, drafts[index][: chunk.num_drafts])

        return fill
