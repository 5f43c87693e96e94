"""Turns the scheduler's plan for a step into calls of every host's runner."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import numpy as np

from jaxllm.engine.requests.completion import Completion
from jaxllm.engine.requests.constraint import Constraint
from jaxllm.engine.sampling.logprobs import PROMPT_ROWS
from jaxllm.engine.sampling.settings import SETTINGS, choose_draw, choose_stages
from jaxllm.engine.sampling.stages import mask_width
from jaxllm.engine.scheduling.capacity import Capacity, pick_bucket
from jaxllm.engine.scheduling.scheduler import Chunk, Plan
from jaxllm.engine.scheduling.sequence import Sequence
from jaxllm.engine.step import pooling
from jaxllm.engine.step.adapters import AdapterFill
from jaxllm.engine.step.compiler import Compiler, Key
from jaxllm.engine.step.encoders import Encode, Encoders
from jaxllm.engine.step.inputs import HostBatch
from jaxllm.engine.step.programs import Programs
from jaxllm.engine.step.runner import Forward, Runner, Sample, SlotFill, StepResult
from jaxllm.engine.step.warm_up import Buckets
from jaxllm.runtime.hosts.team import Team
from jaxllm.sampling_params import MAX_LOGPROB_TOKEN_IDS

_T = TypeVar("_T")
_Call = TypeVar("_Call", AdapterFill, Encode, SlotFill, Forward, Sample)


class StepPacker:
    def __init__(
        self,
        runner: Runner,
        programs: Programs,
        compiler: Compiler,
        team: Team,
        capacity: Capacity,
        vocab_size: int,
        encoders: Encoders | None = None,
    ) -> None:
        self._runner, self._batch_layouts, self._compiler = runner, programs.batch_layouts, compiler
        self._team, self._vocab_size, self._encoders = team, vocab_size, encoders
        self._settings_by_slot = np.zeros(1 + capacity.max_num_seqs, SETTINGS)
        self.by_sequences = Buckets(programs.by_sequences, compiler)
        self.by_tokens = Buckets(programs.by_tokens, compiler)
        self._top_widths = [0, *programs.top_widths]
        self.is_masking = False

    def launch(
        self,
        plan: Plan,
        page_tables: np.ndarray,
        completions: Mapping[Sequence, Completion],
        read_previous: Callable[[], None],
    ) -> StepResult:
        """The result's arrays start their way to the host as soon as they are computed.

        They must be read before the launch after next, which writes over them. A mask may need the
        token before, so then `read_previous` is called while the forward pass runs.
        """
        chunks = plan.chunks
        for sequence, snapshot in plan.admitted:
            fill = self.slot_fill(completions[sequence], snapshot, page_tables)
            self._on_every_host(self._runner.fill_slot, fill)
        rows = [completions[chunk.sequence] for chunk in chunks]
        if adapters := self._runner.adapters:
            for missing in adapters.missing(rows):
                self._on_every_host(self._runner.fill_adapter, missing)
        for crop in plan.encoded:
            assert self._encoders is not None
            call = self._encoders.call(crop, plan.media_blocks[crop.key])
            self._on_every_host(self._runner.encode, call)
        scores_prompt = any(row.needs_prompt_logprobs for row in rows)
        pooled = next((row.request.pooling for row in rows if row.is_pooled), None)

        records = self._settings(plan, self.by_sequences.pick(len(chunks)))
        num_rows = len(records)
        kind = "mixed" if scores_prompt or pooled or plan.crops else self._kind(plan)
        num_tokens = self.by_tokens.pick(plan.num_tokens) if kind == "mixed" else num_rows
        logits, *stages, choice = self._after_forward(plan, records)
        others = ["buffers", *stages, choice] + ([logits] if kind == "mixed" else [])
        self._compiler.compile([(kind, num_tokens), *((name, num_rows) for name in others)])

        batch = HostBatch(chunks, page_tables, records.view(np.int32).reshape(num_rows, -1))
        if plan.has_media:
            batch.add_media(plan)
        self._on_every_host(self._runner.forward, self._forward(plan, (kind, num_tokens), batch))
        # First, since reading the step before may complete a prompt's scores.
        of_prompts = self._prompt_logprobs(rows, chunks, num_tokens) if scores_prompt else None
        allowed = self._allowed_tokens(rows, plan, num_rows, read_previous)
        if allowed is not None:
            # After the penalties, which would make its bans finite.
            stages = sorted(["mask", *stages], key=lambda name: not name.endswith("penalties"))
        to_pool = pooling.plan(pooled, chunks, num_tokens) if pooled else None
        logprobs = self._logprobs(rows, num_rows, plan.width)
        sample = Sample(stages, choice, allowed, logprobs, of_prompts, to_pool)
        result = self._on_every_host(self._runner.sample, sample)
        for array in jax.tree.leaves(result):
            if not isinstance(array, np.ndarray):
                array.copy_to_host_async()
        return result

    def slot_fill(
        self, completion: Completion, snapshot: int | None, page_tables: np.ndarray
    ) -> SlotFill:
        inputs, sequence, size = completion.sampler_inputs, completion.sequence, self._vocab_size
        settings = inputs.settings(sequence.slot, size, self._runner.reports_processed)
        self._settings_by_slot[sequence.slot] = settings
        values = inputs.slot_state(sequence.output_ids, size) if inputs.has_penalties else None
        # After a prefix hit, or a sleep.
        rows = page_tables[:, sequence.slot].copy() if sequence.num_computed else None
        return SlotFill(sequence.slot, values, rows, snapshot)

    def _kind(self, plan: Plan) -> str:
        return "decode" if plan.num_tokens == len(plan.chunks) else "mixed"

    def _after_forward(self, plan: Plan, records: np.ndarray) -> list[str]:
        """The names of the programs for a mixed step's logits, for the stages, and for the draw."""
        return ["logits", *choose_stages(records), choose_draw(records)]

    def _forward(self, plan: Plan, key: Key, batch: HostBatch) -> Forward:
        snapshots = [(x.sequence.slot, x.snapshot) for x in plan.chunks if x.snapshot is not None]
        layout = self._batch_layouts[key]
        step = Forward(*key, layout.pack(batch), batch.settings, snapshots)
        if not (self._runner.adapters and step.kind == "mixed"):
            return step
        by_row = np.zeros(len(batch.settings), np.int32)
        by_row.reshape(-1, plan.width)[: len(plan.chunks)] = [
            [chunk.sequence.adapter_slot] for chunk in plan.chunks
        ]
        return step._replace(adapter_ids=(by_row, layout.read(step.packed, "adapter_ids")))

    def _on_every_host(self, method: Callable[[_Call], _T], call: _Call) -> _T:
        self._team.tell(type(call).__name__, *call)
        return method(call)

    def _logprobs(
        self, rows: list[Completion], num_rows: int, width: int
    ) -> tuple[int, np.ndarray | None] | None:
        counts = {row.params.logprobs for row in rows}
        if not any(counts):
            return (0, None) if 0 in counts else None
        num_top, listed_ids = 0, None
        for index, row in enumerate(rows):
            if ids := row.params.logprob_token_ids:
                if listed_ids is None:
                    listed_ids = np.zeros((num_rows, MAX_LOGPROB_TOKEN_IDS), np.int32)
                listed_ids[index * width : (index + 1) * width, : len(ids)] = ids
            else:
                num_top = max(num_top, row.params.logprobs or 0)
        return pick_bucket(self._top_widths, num_top), listed_ids

    def _prompt_logprobs(
        self, rows: list[Completion], chunks: list[Chunk], num_tokens: int
    ) -> tuple[int, np.ndarray]:
        scored = [index for index, row in enumerate(rows) if row.needs_prompt_logprobs]
        num_top = max(rows[index].params.prompt_logprobs or 0 for index in scored)
        targets = _next_tokens(chunks[: scored[-1] + 1], min(num_tokens, PROMPT_ROWS))
        return pick_bucket(self._top_widths, num_top), targets

    def _allowed_tokens(
        self,
        rows: list[Completion],
        plan: Plan,
        num_rows: int,
        read_previous: Callable[[], None],
    ) -> np.ndarray | None:
        masked = {
            index: row.constraint
            for index, row in enumerate(rows)
            if row.constraint and plan.chunks[index].samples and row.constraint.needs_mask
        }
        if not masked:
            return None
        near_drafts = plan.width > 1 or any(plan.chunks[index].is_provisional for index in masked)
        if near_drafts or any(constraint.needs_previous_token for constraint in masked.values()):
            read_previous()
        fill = self._mask_filler(plan)
        allowed = np.full((num_rows, mask_width(self._vocab_size)), -1, np.int32)
        self.is_masking = True
        try:
            for index, constraint in masked.items():
                if not rows[index].is_finished:
                    fill(constraint, allowed, index)
        finally:
            self.is_masking = False
        return allowed

    def _mask_filler(self, plan: Plan) -> Callable[[Constraint, np.ndarray, int], None]:
        return lambda rules, allowed, index: rules.fill_mask(allowed[index], plan.chunks[index].end)

    def _settings(self, plan: Plan, num_seqs: int) -> np.ndarray:
        """A chunk in the middle of a prompt is sampled like padding, into slot 0."""
        settings, chunks = np.zeros(num_seqs, SETTINGS), plan.chunks
        slots = [chunk.sequence.slot if chunk.samples else 0 for chunk in chunks]
        settings[: len(chunks)] = self._settings_by_slot[slots]
        settings["position"][: len(chunks)] = [chunk.end for chunk in chunks]
        return settings


def _next_tokens(chunks: list[Chunk], block_size: int) -> np.ndarray:
    num_tokens = sum(chunk.end - chunk.start for chunk in chunks)
    targets, offset = np.zeros(num_tokens + -num_tokens % block_size, np.int32), 0
    for chunk in chunks:
        known = chunk.sequence.tokens(chunk.start + 1, chunk.end + 1)
        targets[offset : offset + len(known)] = known
        offset += chunk.end - chunk.start
    return targets.reshape(-1, block_size, 1)
