"""What the engine's methods return, with vLLM's names."""

import reprlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxllm._display import html_table, shorten
from jaxllm._reporting import format_bytes
from jaxllm.lora_request import LoRARequest

_BRIEF = 200  # characters of a text in a list of outputs


@dataclass
class Logprob:
    """One token's log-probability under the model; see `logprobs_mode`."""

    logprob: float
    rank: int
    decoded_token: str | None = None


@dataclass
class WeightVersionSpan:
    """The generated tokens from `start` up to, but without, `end` came from this version.

    If they were computed on state that was kept through updates, `kept_from` is the version that
    computed the oldest of that state.
    """

    version: str
    start: int
    end: int
    kept_from: str | None = None


@dataclass
class CompletionOutput:
    """One of a request's `n` samples, or in a stream of deltas what is new in it.

    `finish_reason` is None until the end, then "stop", "length", "abort" or "error".
    `stop_reason` is the stop string or stop token id that matched, or the error's message.
    `weight_versions` covers all of the sample's tokens so far, in a delta too.
    With `enable_return_routed_experts`, the last output has `routed_experts`: the experts
    `[position, layer, choice]` of the prompt, and of every generated token but the last.
    """

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    weight_versions: list[WeightVersionSpan] = field(default_factory=list)
    routed_experts: np.ndarray | None = field(default=None, compare=False)

    def finished(self) -> bool:
        return self.finish_reason is not None

    def _row(self) -> tuple[str, str]:
        ending = self.finish_reason or "running"
        label = f"sample {self.index} ({len(self.token_ids)} tokens, {ending})"
        content = self.text or reprlib.repr(self.token_ids)
        return label, f"{content}\n{self.stop_reason}" if ending == "error" else content

    def _repr_html_(self) -> str:
        return html_table("CompletionOutput", [self._row()])


@dataclass
class RequestOutput:
    """A prompt and its samples. The first entry of `prompt_logprobs` is None."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    lora_request: LoRARequest | None = None

    def _rows(self) -> list[tuple[str, str]]:
        label = f"prompt ({len(self.prompt_token_ids)} tokens)"
        prompt = self.prompt or reprlib.repr(self.prompt_token_ids)
        return [(label, prompt), *(sample._row() for sample in self.outputs)]

    def _repr_html_(self) -> str:
        return html_table(f"RequestOutput {self.request_id}", self._rows())

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        """IPython uses this for each item of the list that `generate` returns."""
        with printer.group(2, f"<RequestOutput {self.request_id}", ">"):
            for label, text in self._rows():
                printer.break_()
                printer.text(f"{label}: {shorten(text, _BRIEF)!r}")


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    def __repr__(self) -> str:
        return f"EmbeddingOutput(hidden_size={self.hidden_size})"


@dataclass
class EmbeddingRequestOutput:
    """An input's tokens, and its vector."""

    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


@dataclass(frozen=True)
class SleepReport:
    """What a sleep or a wake did. As in vLLM, it is true once the engine is fully awake.

    `freed_bytes` is the rise in the GPU's free memory by the driver's count, so a wake's is
    negative. On a CPU it is the fall in the process's resident memory.
    """

    seconds: float
    moved_bytes: int
    freed_bytes: int
    is_sleeping: bool
    missing_weights: tuple[str, ...]  # that a wake could not bring back

    def __bool__(self) -> bool:
        return not self.is_sleeping

    def __repr__(self) -> str:
        state = "asleep" if self.is_sleeping else "awake"
        parts = [f"{state} after {self.seconds:.2f} s", f"{format_bytes(self.moved_bytes)} moved"]
        verb = "taken" if self.freed_bytes < 0 else "freed"
        parts.append(f"{format_bytes(abs(self.freed_bytes))} {verb}")
        if self.missing_weights:
            parts.append(f"{len(self.missing_weights)} weights missing")
        return f"<SleepReport: {', '.join(parts)}>"
