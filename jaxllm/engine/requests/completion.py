"""One sample of a request: turns its tokens into output, and decides when it ends."""

import time

import numpy as np

from jaxllm.engine.requests.constraint import Constraint
from jaxllm.engine.requests.logprobs import PackedLogprobs
from jaxllm.engine.requests.request import ReasoningParams, Request, SampleDelta
from jaxllm.engine.sampling.settings import Logprobs, SamplerInputs
from jaxllm.engine.scheduling.scheduler import Chunk
from jaxllm.engine.scheduling.sequence import Sequence, SharedPrompt
from jaxllm.engine.stats import Timeline
from jaxllm.errors import EngineError, GrammarError, JaxLLMError
from jaxllm.outputs import CompletionOutput, WeightVersionSpan
from jaxllm.text.detokenizer import Detokenizer
from jaxllm.text.stop_strings import StopFinder

_MAX_SILENT_TOKENS = 256


class Completion:
    is_pooled = False  # whether it takes hidden rows, and gives no tokens
    gives_tokens = True
    routes: bytearray  # only a `RouteRecorder` sets it

    def __init__(
        self,
        request: Request,
        prompt: SharedPrompt,
        index: int,
        seed: int,
        max_model_len: int,
        eos_ids: frozenset[int],
        detokenizer: Detokenizer | None,
    ) -> None:
        """Thousands may be made between two steps, so nothing here grows with the request."""
        params, lookups, num_prompt = request.params, request.lookups, len(prompt.token_ids)
        self.request, self.params, self._index = request, params, index
        self._detokenizer = detokenizer and detokenizer.fork()
        # The samples share a prompt, so the first scores it for all.
        self.needs_prompt_logprobs = params.prompt_logprobs is not None and index == 0
        self._prompt_logprobs = self._no_logprobs(params.prompt_logprobs if index == 0 else None)
        max_length = min(num_prompt + (params.max_tokens or max_model_len), max_model_len)
        max_length = max_length if self.gives_tokens else num_prompt + 1
        self._max_tokens = max_length - num_prompt
        adapter = request.adapter.digest if request.adapter else b""
        self.sequence = Sequence(
            prompt, max_length, not self.needs_prompt_logprobs, request.priority, adapter
        )

        self._eos_ids = frozenset() if params.ignore_eos else eos_ids
        self._stop_ids = lookups.stop_ids
        self.sampler_inputs = SamplerInputs(params, lookups, prompt.token_ids, eos_ids, seed, index)
        self._stop_finder = None
        if lookups.stop_strings:
            self._stop_finder = StopFinder(lookups.stop_strings, params.include_stop_str_in_output)
        self._answer_start = params.find_answer() if isinstance(params, ReasoningParams) else None
        self.constraint = Constraint.of(request, self.sequence)
        self._error: JaxLLMError | None = None
        self.times = Timeline(arrived=time.monotonic())
        self.num_generated = self._num_silent_tokens = 0
        self._version: str | None = None  # of its latest token, like `_kept_from`
        self._kept_from: str | None = None
        self._version_starts: list[tuple[str, str | None, int]] = []
        self._start_output(cumulative_logprob=None if params.logprobs is None else 0.0)

    @property
    def is_finished(self) -> bool:
        return self._output.finish_reason is not None

    def add_token(self, token_id: int, logprobs: Logprobs | None, row: int, version: str) -> None:
        output, params, constraint = self._output, self.params, self.constraint
        if constraint and constraint.dead_end:
            self.fail(GrammarError(constraint.dead_end))
            return
        output.token_ids.append(token_id)
        self.num_generated += 1
        if version != self._version or self.sequence.kept_from != self._kept_from:
            self._version, self._kept_from = version, self.sequence.kept_from
            self._version_starts.append((version, self._kept_from, self.num_generated - 1))
        if logprobs and self._logprobs is not None:
            logprob = self._logprobs.add_row(token_id, logprobs, row)
            output.cumulative_logprob = (output.cumulative_logprob or 0) + logprob

        is_complete = constraint is not None and not constraint.advance(token_id)
        if constraint and (problem := constraint.error):
            self.fail(GrammarError(problem))
            return
        is_eos = token_id in self._eos_ids
        is_stop = is_eos or token_id in self._stop_ids
        if self._detokenizer and (params.include_stop_str_in_output or not is_stop):
            piece = self._detokenizer.push(token_id)
            self._num_silent_tokens = 0 if piece else self._num_silent_tokens + 1
            if self._add_text(piece):
                return
        if is_stop:
            self.finish("stop", None if is_eos else token_id)
        elif is_complete:
            self.finish("stop")
        elif self._num_silent_tokens >= _MAX_SILENT_TOKENS and not params.ignore_eos:
            problem = f"{_MAX_SILENT_TOKENS} tokens in a row decoded to no text"
            advice = "the weights, dtype or tokenizer are probably wrong"
            self.fail(EngineError(f"{problem} (the last was id {token_id}); {advice}"))
        elif self.num_generated == self._max_tokens:
            self.finish("length")

    def add_prompt_logprobs(self, logprobs: Logprobs, first_row: int, chunk: Chunk) -> bool:
        """Takes the chunk's rows. False if one of them is not finite."""
        scored, num_rows = self._prompt_logprobs, len(self.sequence.prompt.token_ids) - 1
        assert scored is not None
        # Position p scores token p + 1. After a preemption, some are here already.
        start, end = len(scored), min(chunk.end, num_rows)
        if start < end:
            rows = slice(first_row + start - chunk.start, first_row + end - chunk.start)
            if not np.isfinite(logprobs.own[rows, 0]).all():
                return False
            scored.add_rows(self.sequence.tokens(start + 1, end + 1), logprobs, rows)
        if len(scored) == num_rows:
            self.needs_prompt_logprobs, self.sequence.reads_cache = False, True
        return True

    def forget_prompt_logprobs(self) -> None:
        """After an update, so that one version of the weights scores all of a prompt."""
        if self.needs_prompt_logprobs:
            self._prompt_logprobs = self._no_logprobs(self.params.prompt_logprobs)

    def finish(self, reason: str, detail: int | str | None = None) -> None:
        if self._detokenizer and self._add_text(self._detokenizer.flush(), is_last=True):
            return
        if self._stop_finder:
            self._output.text += self._stop_finder.flush()
        self._output.finish_reason, self._output.stop_reason = reason, detail

    def fail(self, error: JaxLLMError) -> None:
        self._error = error
        self.finish("error", str(error))

    def take_delta(self) -> SampleDelta:
        output, logprobs = self._output, self._logprobs
        if output.finish_reason is None:
            self._start_output(output.cumulative_logprob)
        end = self.num_generated
        for version, kept_from, start in reversed(self._version_starts):
            output.weight_versions.insert(0, WeightVersionSpan(version, start, end, kept_from))
            end = start
        num_cached = self.sequence.num_cached_tokens or 0
        return SampleDelta(
            self.request.id, output, logprobs, num_cached, self._prompt_logprobs, self._error
        )

    def _add_text(self, piece: str, is_last: bool = False) -> bool:
        """True if the piece completed a stop string."""
        if not self._stop_finder:
            self._output.text += piece
            return False
        if self._answer_start:
            reasoning, piece = self._answer_start.split(piece, is_last)
            self._output.text += reasoning
        text, matched = self._stop_finder.push(piece, self.num_generated > self.params.min_tokens)
        self._output.text += text
        if matched:
            self._output.finish_reason, self._output.stop_reason = "stop", matched
        return matched is not None

    def _start_output(self, cumulative_logprob: float | None) -> None:
        self._output = CompletionOutput(self._index, "", [], cumulative_logprob)
        self._logprobs = self._no_logprobs(self.params.logprobs, self.params.logprob_token_ids)

    def _no_logprobs(
        self, num_top: int | None, listed_ids: list[int] | None = None
    ) -> PackedLogprobs | None:
        if num_top is None:
            return None
        text_of = self._detokenizer.tokenizer.text_of if self._detokenizer else None
        return PackedLogprobs(num_top, text_of, listed_ids)


class PromptOnly(Completion):
    """For `max_tokens=0`. To the scheduler it is a sample of one token, which is dropped."""

    gives_tokens = False

    def add_token(self, token_id: int, logprobs: Logprobs | None, row: int, version: str) -> None:
        self.finish("length")
