"""Holds the state on the devices, and runs steps without waiting for them.

Each call takes one tuple of plain data, so that other hosts can be sent the same calls.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllm.engine.sampling.logprobs import MAX_NARROW_WIDTH
from jaxllm.engine.sampling.settings import Logprobs, SamplerState
from jaxllm.engine.step.adapters import AdapterFill, AdapterWriter
from jaxllm.engine.step.arrays import DeviceState, StepBuffers, StepOutputs, Weights
from jaxllm.engine.step.compiler import Compiler
from jaxllm.engine.step.encoders import Encode
from jaxllm.runtime.memory.moves import delete_arrays


class SlotFill(NamedTuple):
    """What a sequence needs on the device before its next step. Each part may be None."""

    slot: int
    sampler_values: Any
    table_rows: np.ndarray | None
    snapshot: int | None
    history: np.ndarray | None = None  # for n-gram drafts


class Forward(NamedTuple):
    kind: str  # "decode", "mixed" or "verify"
    num_tokens: int  # the bucket
    packed: np.ndarray
    settings: np.ndarray  # for each row of logits
    snapshots: Sequence[tuple[int, int]]  # each a slot, and the one that it is then copied to
    for_drafts: np.ndarray | None = None  # the packed inputs of the program that makes them
    # For the head after a mixed step: the adapter of each row of logits, and of each token.
    adapter_ids: tuple[np.ndarray, np.ndarray] | None = None


class Sample(NamedTuple):
    stages: list[str]
    choice: str  # as `choose_draw` gives it
    allowed: np.ndarray | None  # for the stage "mask"
    # If some row needs them: the bucket for the likeliest tokens or 0, and any `logprob_token_ids`.
    logprobs: tuple[int, np.ndarray | None] | None
    # Such a bucket, and the token after each of the step's first tokens: `[block, row, 1]`.
    prompt_logprobs: tuple[int, np.ndarray] | None
    pooling: tuple[int, np.ndarray | None] | None = None  # for embeddings; see `pooling.plan`


class StepResult(NamedTuple):
    token_ids: Any  # [chunk * width, 1]; a chunk with fewer ends in `NO_TOKEN` or `REJECTED`
    logprobs: Logprobs | None  # a row for each entry of `token_ids`
    prompt_logprobs: list[Logprobs] | None  # in blocks, from the batch's first token on
    pooled: Any = None  # a row for each chunk
    routes: Any = None  # a row for each of the batch's tokens


class Runner:
    def __init__(
        self,
        allocation: DeviceState,
        compiler: Compiler,
        weights: Weights,
        logprobs_mode: str,
        adapters: AdapterWriter | None = None,
    ) -> None:
        """The entries of `weights` are replaced between steps."""
        self._allocation, self._compiler, self._weights = allocation, compiler, weights
        self.adapters, self._stacks = adapters, adapters and adapters.slots.stacks
        self.reports_processed = logprobs_mode == "processed_logprobs"
        self.state: Any = None  # a `DeviceState` unless it is freed
        self._buffers: Any = None
        self._unsampled: Any = None
        self._routes: Any = None
        self._adapter_ids: Any = None

    def allocate(self) -> None:
        numbers, tree = jax.tree.flatten(self._allocation)
        self._compiler.compile({("allocate", number) for number in numbers})
        arrays = []
        try:
            for number in numbers:
                arrays.append(self._compiler.run("allocate", number))
            jax.block_until_ready(arrays)
            if self.adapters:
                self.adapters.slots.allocate()
        except BaseException:
            delete_arrays(arrays)
            raise
        self.state = jax.tree.unflatten(tree, arrays)

    def free(self) -> None:
        delete_arrays((self.state, self._buffers))
        self.state = self._buffers = self._unsampled = self._routes = None
        if self.adapters:
            self.adapters.free()

    def read_taps(self) -> dict[str, np.ndarray]:
        """What the layers reported in the latest decode step."""
        return jax.tree.map(np.array, self._buffers.taps) if self._buffers else {}

    def fill_slot(self, fill: SlotFill) -> None:
        state, run, slot = self.state, self._compiler.run, np.int32(fill.slot)
        if fill.sampler_values is not None:
            values = SamplerState(*fill.sampler_values)
            state.sampler = run("fill_slot", sampler=state.sampler, slot=slot, values=values)
        if (rows := fill.table_rows) is not None:
            tables = state.page_tables
            state.page_tables = run("fill_tables", page_tables=tables, slot=slot, rows=rows)
        if fill.snapshot is not None:
            self._copy_slot(fill.snapshot, fill.slot)

    def fill_adapter(self, fill: AdapterFill) -> None:
        assert self.adapters is not None
        self.adapters.write(fill)

    def encode(self, call: Encode) -> None:
        inputs = {"arrays": call.arrays, "size": np.int32(call.size), "blocks": call.blocks}
        self.state.media = self._compiler.run(
            call.program, call.bucket, weights=self._weights, media=self.state.media, **inputs
        )

    def forward(self, step: Forward) -> None:
        """Runs the step as far as its logits."""
        state, run, num_rows = self.state, self._compiler.run, len(step.settings)
        if self._buffers is None or self._buffers.logits.shape[0] != num_rows:
            self._buffers = run("buffers", num_rows)
        buffers: StepBuffers = self._buffers
        spare = buffers.spare_routes
        outputs: StepOutputs = run(
            step.kind,
            step.num_tokens,
            weights=self._weights,
            last_tokens=state.sampler.last_token,
            packed=step.packed,
            stacks=self._stacks,
            routes=spare and spare[0],
            **vars(state),
            **vars(buffers),
        )
        self._keep_state(outputs.layers, outputs.page_tables)
        self._routes, self._adapter_ids = outputs.routes, step.adapter_ids
        if outputs.logits is None:
            self._unsampled = *self._logits(step, outputs), outputs.hidden, outputs.last_hidden
        else:
            buffers.logits, buffers.settings = outputs.logits, outputs.settings
            buffers.taps = outputs.taps or buffers.taps
            buffers.spare_routes = spare and [spare[1], outputs.routes]
            self._unsampled = outputs.logits, outputs.settings, None, None
        for source, target in step.snapshots:
            self._copy_slot(source, target)

    def sample(self, step: Sample) -> StepResult:
        """Ends the step that `forward` began. The step after next writes over the tokens."""
        (raw, settings, hidden, last_hidden), self._unsampled = self._unsampled, None
        run, num_rows, spare = self._compiler.run, raw.shape[0], self._buffers.token_ids
        inputs = {"settings": settings, "allowed": step.allowed} | self._sampler_state()
        logits, logprobs, of_prompts, pooled = raw, None, None, None
        for name in step.stages:
            logits = run(name, num_rows, logits=logits, **inputs)
        *kept, token_ids = run(
            step.choice, num_rows, logits=logits, raw_logits=raw, token_ids=spare.pop(0), **inputs
        )
        self._keep_sampler_state(*kept)
        spare.append(token_ids)
        if step.logprobs is not None:
            logits, spare = logits if self.reports_processed else raw, self._buffers.own_logprobs
            logprobs = self._logprobs(logits, token_ids, spare.pop(0), *step.logprobs)
            spare.append(logprobs.own)
        if step.prompt_logprobs is not None:
            of_prompts = self._prompt_logprobs(hidden, *step.prompt_logprobs)
        if step.pooling is not None:
            bucket, token_rows = step.pooling
            inputs = {"hidden": hidden, "last_hidden": last_hidden, "token_rows": token_rows}
            pooled = run("pool", bucket, weights=self._weights, **inputs)
        return StepResult(token_ids, logprobs, of_prompts, pooled, self._routes)

    def _logits(self, step: Forward, outputs: StepOutputs) -> tuple[Any, Any]:
        """A mixed step's logits, and their rows' settings."""
        inputs = self._head_inputs() | {"last_hidden": outputs.last_hidden}
        return self._compiler.run("logits", len(step.settings), **inputs), step.settings

    def _head_inputs(self, by_token: bool = False) -> dict[str, Any]:
        ids = self._adapter_ids and self._adapter_ids[by_token]
        return {"weights": self._weights, "stacks": self._stacks, "adapter_ids": ids}

    def _keep_state(self, layers: list[Any], page_tables: Any) -> None:
        self.state.layers, self.state.page_tables = layers, page_tables

    def _sampler_state(self) -> dict[str, Any]:
        return {"sampler": self.state.sampler}

    def _keep_sampler_state(self, sampler: SamplerState) -> None:
        self.state.sampler = sampler

    def _logprobs(
        self, logits: Any, token_ids: Any, own: Any, width: int, listed_ids: Any = None
    ) -> Logprobs:
        """It writes over `own`."""
        run, num_rows, top, listed = self._compiler.run, len(logits), (None, None), None
        own = run("logprobs", num_rows, logits=logits, token_ids=token_ids, own=own)
        if listed_ids is not None:
            listed = run("listed_logprobs", num_rows, logits=logits, own=own, listed_ids=listed_ids)
        if width:
            top = run(f"top_{width}_logprobs", num_rows, logits=logits, own=own)
        if width > MAX_NARROW_WIDTH:
            top = jax.device_get(top)
        return Logprobs(own, *top, listed)

    def _prompt_logprobs(self, hidden: Any, width: int, targets: np.ndarray) -> list[Logprobs]:
        blocks, size = [], targets.shape[1]
        inputs = self._head_inputs(by_token=True) | {"hidden": hidden}
        for index, token_ids in enumerate(targets):
            first_row = np.int32(index * size)
            logits = self._compiler.run("prompt_logits", len(hidden), first_row=first_row, **inputs)
            blocks.append(self._logprobs(logits, token_ids, np.zeros((size, 3), "f4"), width))
            if index:  # a launch takes its memory at once, so only two may be under way
                blocks[index - 1].own.block_until_ready()
            del logits
        return blocks

    def _copy_slot(self, source: int, target: int) -> None:
        state, slots = self.state, np.array([source, target], np.int32)
        state.layers = self._compiler.run("copy_slot", layers=state.layers, source_and_target=slots)
