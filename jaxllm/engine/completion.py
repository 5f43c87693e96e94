"""One sample of a request: turns its tokens into output, and decides when it ends."""

import time

import numpy as np

from jaxllm.engine.request import PromptLogprobs, Request, Update
from jaxllm.engine.sampler import Scores
from jaxllm.engine.sampler_inputs import SamplerInputs
from jaxllm.engine.scheduler import Chunk
from jaxllm.engine.sequence import Sequence
from jaxllm.engine.stats import Timeline
from jaxllm.outputs import CompletionOutput, Logprob, WeightVersionSpan
from jaxllm.text.detokenizer import Detokenizer
from jaxllm.text.stop_strings import StopStrings
from jaxllm.text.tokenizer import Tokenizer

_MAX_SILENT_TOKENS = 256


class Completion:
    def __init__(
        self,
        request: Request,
        index: int,
        seed: int,
        max_model_len: int,
        eos_ids: frozenset[int],
        tokenizer: Tokenizer | None,
    ) -> None:
        params, prompt = request.params, request.prompt_token_ids
        self.request, self.params, self._index = request, params, index
        # The samples share a prompt, so the first scores it for all.
        self.is_scoring_prompt = params.prompt_logprobs is not None and index == 0
        self._prompt_logprobs: PromptLogprobs | None = [None] if self.is_scoring_prompt else None
        max_length = min(len(prompt) + (params.max_tokens or max_model_len), max_model_len)
        self.sequence = Sequence(list(prompt), max_length, reads_cache=not self.is_scoring_prompt)

        self._eos_ids = frozenset() if params.ignore_eos else eos_ids
        self._stop_ids = frozenset(params.stop_token_ids or ())
        self.sampler_inputs = SamplerInputs(
            params, len(prompt), eos_ids | self._stop_ids, seed, index
        )
        self._detokenizer = None
        if tokenizer and params.detokenize:
            self._detokenizer = Detokenizer(tokenizer, prompt, params.skip_special_tokens)
        self._stop_strings = StopStrings(params.stop or (), params.include_stop_str_in_output)
        self.grammar = request.grammar and request.grammar.fork()
        self.times = Timeline(arrived=time.monotonic())
        self.num_generated = self._num_silent_tokens = 0
        self._version_starts: list[tuple[str, int]] = []
        self._delta = self._empty_delta(cumulative_logprob=0.0)

    @property
    def is_finished(self) -> bool:
        return self._delta.finish_reason is not None

    def add_token(self, token_id: int, scores: Scores | None, row: int, version: str) -> None:
        """Call once the sequence holds the token."""
        delta, params = self._delta, self.params
        delta.token_ids.append(token_id)
        self.num_generated += 1
        if not self._version_starts or self._version_starts[-1][0] != version:
            self._version_starts.append((version, self.num_generated - 1))
        if scores and delta.logprobs is not None:
            logprobs = self._logprobs(token_id, scores, row, params.logprobs or 0)
            delta.logprobs.append(logprobs)
            delta.cumulative_logprob = (delta.cumulative_logprob or 0) + logprobs[token_id].logprob

        is_complete = self.grammar is not None and not self.grammar.advance(token_id)
        if self.grammar and (problem := self.grammar.error):
            self.finish("error", problem)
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
            self.finish(
                "error",
                f"{_MAX_SILENT_TOKENS} tokens in a row decoded to no text (the last was id "
                f"{token_id}); the weights, dtype or tokenizer are probably wrong",
            )
        elif len(self.sequence.token_ids) == self.sequence.max_length:
            self.finish("length")

    def add_prompt_scores(self, scores: Scores, first_row: int, chunk: Chunk) -> bool:
        """Takes the chunk's rows. False if one of them is not finite."""
        prompt, entries = self.request.prompt_token_ids, self._prompt_logprobs
        assert entries is not None
        # Position p scores token p + 1. After a preemption, some are here already.
        for position in range(len(entries) - 1, min(chunk.end, len(prompt) - 1)):
            row = first_row + position - chunk.start
            if not np.isfinite(scores.logprob[row]):
                return False
            count = self.params.prompt_logprobs or 0
            entries.append(self._logprobs(prompt[position + 1], scores, row, count))
        if len(entries) == len(prompt):
            self.is_scoring_prompt, self.sequence.reads_cache = False, True
        return True

    def rescore_prompt(self) -> None:
        """After an update, so that one version of the weights scores all of a prompt."""
        if self.is_scoring_prompt:
            self._prompt_logprobs = [None]

    def finish(self, reason: str, detail: int | str | None = None) -> None:
        if self._detokenizer and self._add_text(self._detokenizer.flush()):
            return
        self._delta.text += self._stop_strings.flush()
        self._delta.finish_reason, self._delta.stop_reason = reason, detail

    def take_update(self) -> Update:
        delta = self._delta
        if delta.finish_reason is None:
            self._delta = self._empty_delta(delta.cumulative_logprob)
        end = self.num_generated
        for version, start in reversed(self._version_starts):
            delta.weight_versions.insert(0, WeightVersionSpan(version, start, end))
            end = start
        num_cached = self.sequence.num_cached_tokens or 0
        return Update(self.request.id, delta, num_cached, self._prompt_logprobs)

    def _add_text(self, piece: str) -> bool:
        """True if it completed a stop string."""
        if not self.params.stop:
            self._delta.text += piece
            return False
        text, matched = self._stop_strings.push(piece, self.num_generated > self.params.min_tokens)
        self._delta.text += text
        if matched:
            self._delta.finish_reason, self._delta.stop_reason = "stop", matched
        return matched is not None

    def _empty_delta(self, cumulative_logprob: float | None) -> CompletionOutput:
        if self.params.logprobs is None:
            return CompletionOutput(self._index, "", [])
        return CompletionOutput(self._index, "", [], cumulative_logprob, logprobs=[])

    def _logprobs(self, token_id: int, scores: Scores, row: int, count: int) -> dict[int, Logprob]:
        entries = {token_id: Logprob(float(scores.logprob[row]), int(scores.rank[row]))}
        top_ids, top_logprobs = scores.top_ids[row, :count], scores.top_logprobs[row, :count]
        for rank, top_id in enumerate(top_ids.tolist()):
            if top_logprobs[rank] > -np.inf:  # or the sampling settings ruled it out
                entries[top_id] = Logprob(float(top_logprobs[rank]), rank + 1)
        if self._detokenizer:
            for id_, entry in entries.items():
                entry.decoded_token = self._detokenizer.text_of(id_)
        return entries
