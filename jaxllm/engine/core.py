"""The engine: requests in, steps on the device, deltas out. It is used from one thread."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress

import jax
import numpy as np

from jaxllm._reporting import logger
from jaxllm.engine.requests.completion import Completion
from jaxllm.engine.requests.delivery import Pacer
from jaxllm.engine.requests.embedding import Embedding
from jaxllm.engine.requests.request import Request, SampleDelta
from jaxllm.engine.requests.routed_experts import RouteRecorder
from jaxllm.engine.sampling.settings import NO_TOKEN, NOT_FINITE, REJECTED
from jaxllm.engine.scheduling.media import PromptMedia
from jaxllm.engine.scheduling.scheduler import Chunk, Plan, Scheduler
from jaxllm.engine.scheduling.sequence import Sequence
from jaxllm.engine.stats import Stats
from jaxllm.engine.step.packing import StepPacker
from jaxllm.engine.step.runner import Runner, SlotFill, StepResult
from jaxllm.errors import EngineError, EngineSleepingError, InvalidArgumentError
from jaxllm.media.processor import Modality
from jaxllm.weights.store import WeightStore

_COMPILING_POLL_S = 0.005


class Engine:
    def __init__(
        self,
        weights: WeightStore,
        packer: StepPacker,
        runner: Runner,
        make_scheduler: Callable[[], Scheduler],
        make_completions: Callable[[Request], list[Completion]],
        dtype: np.dtype,
        routes: RouteRecorder | None = None,
    ) -> None:
        self._routes = routes
        self._weights, self._packer, self._runner, self._dtype = weights, packer, runner, dtype
        self._make_scheduler, self._make_completions = make_scheduler, make_completions
        self._deltas: list[SampleDelta] = []
        self._late: list[Sequence] = []  # came while a pause waits for the others to finish
        self._in_flight: tuple[Plan, StepResult] | None = None
        self.latest_plan, self.stats, self.weight_version = Plan(), Stats(), "default"
        self.encoder_cost = 0.0  # of the two steps that may be under way, in tokens
        self.is_sleeping = True  # a `Sleeper` loads the weights and makes the cache
        self.is_paused = False
        self.keeps_state = False  # running sequences keep it through an update; set by a pause
        self.draining_for: str | None = None  # a "sleep" or a "pause" that lets requests finish
        self.forget_requests()

    @property
    def has_work(self) -> bool:
        """Requests that were kept through a sleep or a pause wait for the end of it."""
        return self.scheduler.has_work and not (self.is_sleeping or self.is_paused)

    def add(self, requests: list[Request]) -> None:
        if not self.is_paused:
            if self.is_sleeping:
                raise EngineSleepingError("the engine is asleep; call wake_up() first")
            if self.draining_for == "sleep":
                raise EngineSleepingError("the engine is finishing its requests in order to sleep")
            self._weights.require_complete()
        for request in requests:
            if request.media:
                self._require_towers(request.media)
        queue = self._late.append if self.draining_for else self.scheduler.add
        # All are built before any is queued, so that a failure leaves nothing behind.
        for completion in [x for request in requests for x in self._make_completions(request)]:
            sequence = completion.sequence
            self._completions[sequence] = completion
            self._live_samples.setdefault(completion.request.id, {})[sequence] = completion
            if lora_request := completion.request.lora_request:
                self._num_by_adapter[lora_request.name] += 1
            if media := sequence.prompt.media:
                self._with_media[sequence] = media
            queue(sequence)

    def pause(self, aborts: bool, keeps_state: bool) -> None:
        """No step may be in flight."""
        if aborts:
            self.abort_all()
        late, self._late = self._late, []
        for sequence in late:
            if not sequence.is_finished:
                self.scheduler.add(sequence)
        self.is_paused, self.keeps_state = True, keeps_state

    def resume(self) -> None:
        self.is_paused = self.keeps_state = False

    def abort(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            for completion in list(self._live_samples.get(request_id, {}).values()):
                completion.finish("abort")
                self._retire(completion)

    def abort_all(self) -> None:
        self.abort(list(self._live_samples))

    def step(self) -> None:
        """Launches the next step before it reads the last, so that the device never waits."""
        self._weights.require_complete()
        can_encode = not self._with_media or self._check_media()
        num_preemptions = self.scheduler.num_preemptions
        if not (plan := self.scheduler.schedule()):
            if self._in_flight:
                self.complete_step()
            elif not can_encode:
                time.sleep(_COMPILING_POLL_S)
            elif self.scheduler.has_work:
                raise EngineError("requests are waiting, but none of them can be scheduled")
            return
        self.encoder_cost = self.latest_plan.encoder_cost + plan.encoder_cost
        self.latest_plan = plan
        self.stats.num_preemptions += self.scheduler.num_preemptions - num_preemptions
        self.stats.histograms["iteration_tokens_total"].add(plan.num_tokens)
        for sequence, _ in plan.admitted:
            times = self._completions[sequence].times
            times.scheduled = times.scheduled or time.monotonic()
        tables = self.scheduler.cache.page_tables
        result = self._packer.launch(plan, tables, self._completions, self.complete_step)
        self.complete_step()
        self._in_flight = plan, result

    def complete_step(self) -> None:
        """Reads the step in flight without launching another."""
        previous, self._in_flight = self._in_flight, None
        if previous:
            self._complete(*previous)

    def flush(self) -> None:
        """Reads the step in flight, and holds back no token."""
        self.complete_step()
        self._deltas += map(Completion.take_delta, self._pacer.take_all())

    def take_deltas(self) -> list[SampleDelta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def reset_prefix_cache(self) -> None:
        self.scheduler.cache.forget_prefixes()

    def restart_requests(self) -> None:
        """Requests keep their tokens, and compute their state again. No step may be in flight."""
        self.scheduler.preempt_all()
        self._forget_weights()

    def keep_state(self) -> None:
        """Lets running sequences keep their state through the update that follows.

        A prompt's scores and an embedding start again, so that each comes from one version.
        """
        for sequence in reversed(self.scheduler.running):
            completion = self._completions[sequence]
            if completion.needs_prompt_logprobs or completion.is_pooled:
                self.scheduler.preempt(sequence)
            else:
                sequence.kept_from = sequence.kept_from or self.weight_version
        self._forget_weights()

    def adapter_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names of running samples' adapters, and of waiting ones'. For any thread."""
        if not self._num_by_adapter:
            return (), ()
        counts = Counter(dict(self._num_by_adapter))
        live = filter(None, map(self._completions.get, self.scheduler.running))
        running = Counter(own.name for x in live if (own := x.request.lora_request))
        return tuple(sorted(running)), tuple(sorted(counts - running))

    def running_slots(self) -> list[SlotFill]:
        """The page tables and sampler state that a new cache needs."""
        tables, running = self.scheduler.cache.page_tables, self.scheduler.running
        return [self._packer.slot_fill(self._completions[x], None, tables) for x in running]

    def forget_requests(self) -> None:
        """Drops every request, and tells none of their callers."""
        if self._in_flight:  # until it ends, the step keeps its arguments alive
            with suppress(RuntimeError):
                jax.block_until_ready((self._in_flight[1], self._runner.state))
        self.scheduler = self._make_scheduler()
        self._completions: dict[Sequence, Completion] = {}
        self._live_samples: dict[int, dict[Sequence, Completion]] = {}
        self._num_by_adapter: Counter[str] = Counter()  # live samples, by their adapter's name
        self._with_media: dict[Sequence, PromptMedia] = {}
        self._late.clear()
        self._deltas.clear()
        self._pacer = Pacer()
        self._in_flight = None

    def _require_towers(self, media: PromptMedia) -> None:
        """During a pause, a tower's missing weights may yet come."""
        if not self.is_paused and (obstacle := self._tower_obstacle(media.modalities)):
            raise InvalidArgumentError(obstacle)
        if not self.scheduler.can_ever_run(media):  # it was checked against another replica
            raise InvalidArgumentError("an item has more tokens than max_num_batched_tokens")

    def _check_media(self) -> bool:
        """Ends the samples that need a tower which a sleep has lost. False while towers compile."""
        if self._tower_obstacle(self._weights.loader.naming.towers):
            for sequence, media in list(self._with_media.items()):
                needs_rows = sequence.num_scheduled < media.end
                if needs_rows and (obstacle := self._tower_obstacle(media.modalities)):
                    self._completions[sequence].fail(InvalidArgumentError(obstacle))
                    self._retire(self._completions[sequence])
        return self.scheduler.can_encode()

    def _tower_obstacle(self, modalities: Iterable[Modality]) -> str | None:
        return next(filter(None, map(self._weights.tower_obstacle, modalities)), None)

    def _forget_weights(self) -> None:
        """Drops what was computed from the weights outside the cache, since they may change."""
        for completion in self._completions.values():
            completion.forget_prompt_logprobs()
        if self._runner.adapters:
            self._runner.adapters.forget_base()

    def _complete(self, plan: Plan, on_device: StepResult) -> None:
        result: StepResult = jax.tree.map(np.asarray, on_device)
        rows, width = result.token_ids.reshape(-1, plan.width).tolist(), plan.width
        if width > 1:
            rows = list(map(self._count_drafts, plan.chunks, rows))
        if self._routes:
            self._routes.record(plan, rows, result.routes, self._completions, self.scheduler.cache)
        if result.logprobs:  # lists are quicker to read by the entry
            result = result._replace(
                logprobs=result.logprobs._replace(own=result.logprobs.own.tolist())
            )
        first_token, now, of_prompts = 0, time.monotonic(), None
        if result.prompt_logprobs:
            of_prompts = jax.tree.map(lambda *x: np.concatenate(x), *result.prompt_logprobs)
        for row, (chunk, token_ids) in enumerate(zip(plan.chunks, rows, strict=False)):
            # It is gone if it was aborted, or stopped while this step was in flight.
            completion = self._completions.get(chunk.sequence)
            is_finite = NOT_FINITE not in token_ids
            if of_prompts and completion and completion.needs_prompt_logprobs and is_finite:
                is_finite = completion.add_prompt_logprobs(of_prompts, first_token, chunk)
            if isinstance(completion, Embedding):  # whose logits may come from no real head
                is_finite = completion.add_pooled(result.pooled[row], chunk)
            if completion and not is_finite:
                self._fail_non_finite(completion, chunk)
                completion = None
            self.scheduler.complete(chunk, token_ids)
            first_token += chunk.end - chunk.start
            if completion and chunk.samples and token_ids:
                self._add_tokens(completion, token_ids, result, row * width, now)
        self._deltas += map(Completion.take_delta, self._pacer.take_due(now))

    def _count_drafts(self, chunk: Chunk, row: list[int]) -> list[int]:
        """Adds the row's drafts to the statistics, and gives the tokens that it kept."""
        token_ids = [x for x in row if x not in (NO_TOKEN, REJECTED)]
        num_accepted = max(0, len(token_ids) - 1)
        if (count := num_accepted + row.count(REJECTED)) and not chunk.sequence.is_finished:
            self.stats.num_drafts += 1
            self.stats.num_draft_tokens += count
            self.stats.accepted_by_position.update(range(num_accepted))
        return token_ids

    def _add_tokens(
        self, completion: Completion, token_ids: list[int], result: StepResult, row: int, now: float
    ) -> None:
        """Tokens after a stop are dropped."""
        for token_id in token_ids:
            completion.add_token(token_id, result.logprobs, row, self.weight_version)
            self.stats.note_token(completion.times, now, completion.sequence)
            self.stats.generated_tokens += completion.gives_tokens
            row += 1
            if completion.is_finished:
                self._retire(completion)
                return
        if completion.request.is_paced and completion.num_generated > len(token_ids):
            self._pacer.hold(completion)
        elif completion.request.streams:
            self._deltas.append(completion.take_delta())

    def _fail_non_finite(self, completion: Completion, chunk: Chunk) -> None:
        advice = "try bfloat16" if self._dtype == "float16" else "check the weights"
        values = "hidden states" if completion.is_pooled else "logits"
        end = chunk.sequence.length if chunk.is_decoding else chunk.end
        problem = f"the model gave non-finite {values} (NaN or infinity) by token {end}"
        completion.fail(EngineError(f"{problem} in {self._dtype}; {advice}"))
        if chunk.sequence.prompt.media:  # a tower's rows are kept before they are known
            self.scheduler.cache.media.blocks.forget_keys()
        self._retire(completion)

    def _retire(self, completion: Completion) -> None:
        sequence, request_id = completion.sequence, completion.request.id
        self.scheduler.finish(sequence)
        self._pacer.forget(completion)
        self._with_media.pop(sequence, None)
        del self._completions[sequence], self._live_samples[request_id][sequence]
        if not self._live_samples[request_id]:
            del self._live_samples[request_id]
        if lora_request := completion.request.lora_request:
            self._num_by_adapter[name := lora_request.name] -= 1
            if not self._num_by_adapter[name]:
                del self._num_by_adapter[name]
        delta = completion.take_delta()
        if self._routes:
            delta.output.routed_experts = self._routes.result(completion)
        sizes = len(sequence.prompt.token_ids), completion.num_generated
        self.stats.note_end(completion.times, str(delta.output.finish_reason), *sizes)
        if delta.output.finish_reason == "error":
            logger.warning("a request ended with an error: %s", delta.output.stop_reason)
        self._deltas.append(delta)
