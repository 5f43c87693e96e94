"""The engine: requests in, steps on the device, updates out. It is used from one thread."""

import random
import time
from collections.abc import Iterable
from contextlib import suppress

import jax
import numpy as np

from jaxllm._reporting import format_bytes, logger
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.planning.cache import StateCosts
from jaxllm.engine.planning.costs import pairs_per_token
from jaxllm.engine.planning.kernel_check import without_failing_kernels
from jaxllm.engine.planning.memory import Usable, plan_memory, usable_bytes
from jaxllm.engine.requests.completion import Completion
from jaxllm.engine.requests.pacer import Pacer
from jaxllm.engine.requests.request import Request, SampleDelta
from jaxllm.engine.sampling.stages import NOT_FINITE
from jaxllm.engine.scheduling.scheduler import Chunk, Plan, Scheduler
from jaxllm.engine.scheduling.sequence import Sequence, SharedPrompt
from jaxllm.engine.stats import Stats
from jaxllm.engine.step.compiler import Compiler
from jaxllm.engine.step.packing import Launcher
from jaxllm.engine.step.programs import Programs
from jaxllm.engine.step.runner import Runner, SlotFill, StepResult
from jaxllm.errors import EngineError, EngineSleepingError
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.models.inspect import kernel_obstacle
from jaxllm.models.splitting import split_model
from jaxllm.runtime.devices import Devices, total_bytes
from jaxllm.runtime.hosts.team import Team
from jaxllm.runtime.memory.device_memory import GpuMemory
from jaxllm.text.detokenizer import Detokenizer
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.weights.layout import WeightLayout
from jaxllm.weights.loader import WeightLoader
from jaxllm.weights.store import WeightStore
from pallas_kernels.backend import choose_backend

_MAX_DESCRIBED = 256


class Engine:
    def __init__(
        self,
        checkpoint: Checkpoint,
        options: EngineOptions,
        devices: Devices,
        team: Team,
        tokenizer: Tokenizer | None,
        eos_ids: frozenset[int],
    ) -> None:
        self.team, device = team, checkpoint.device
        model, splits = split_model(checkpoint.model, devices.count)  # one device's part
        self._options, self._tokenizer, self._eos_ids = options, tokenizer, eos_ids
        self._dtype = checkpoint.dtype
        self._seeds = random.Random(options.seed)
        self.backend = choose_backend(device, checkpoint.dtype, kernel_obstacle(model))
        self.backend = without_failing_kernels(self.backend, model, options, device, team)
        self.gpu = GpuMemory(*devices.local) if device.platform == "gpu" else None
        if self.gpu:
            self.gpu.keep_until_released()
        by_host = team.gather("memory", list(usable_bytes(options, self.gpu, len(devices.local))))
        usable = Usable(*map(min, zip(*by_host, strict=True)))
        memory = plan_memory(model, options, self.backend, usable, bool(self.gpu))
        memory.log_notices()
        self.capacity = capacity = memory.capacity

        layout, show_progress = WeightLayout(model, self.backend), options.use_tqdm_on_load
        loader = WeightLoader(layout, checkpoint.naming, devices, splits, memory.is_tight)
        self.weights = WeightStore(
            loader, checkpoint.open_tensors(options.seed), team, show_progress
        )
        self.weight_version = "default"
        self.programs = programs = Programs(model, layout, capacity, self.backend)
        self.compiler = compiler = Compiler(programs.table, devices, team, show_progress)
        if memory.is_tight:
            compiler.finish_tuning()
        processed = options.logprobs_mode == "processed_logprobs"
        self.runner = Runner(programs, compiler, self.weights.on_device, processed)
        self.launcher = Launcher(self.runner, programs, compiler, team, capacity, model.vocab_size)
        self._updates: list[SampleDelta] = []
        self._in_flight: tuple[Plan, StepResult] | None = None
        self._latest_plan, self.stats = Plan(), Stats()
        self._pairs_per_token = pairs_per_token(model)
        self.forget_requests()
        self.is_sleeping = True  # a `Sleeper` loads the weights and makes the cache
        self.is_draining = False
        held = total_bytes((layout.shapes, programs.state_shapes))
        # Of each GPU. A CPU's devices share one memory.
        self.device_bytes = held + memory.working_bytes if self.gpu else held * len(devices.local)
        costs = StateCosts(model, self.backend, capacity.page_dtype)
        self._report_start(devices, total_bytes(layout.shapes), costs)

    @property
    def has_work(self) -> bool:
        """Requests that were kept through a sleep wait for the end of it."""
        return self.scheduler.has_work and not self.is_sleeping

    def add(self, requests: list[Request]) -> None:
        if self.is_sleeping:
            raise EngineSleepingError("the engine is asleep; call wake_up() first")
        if self.is_draining:
            raise EngineSleepingError("the engine is finishing its requests in order to sleep")
        self.weights.require_complete()
        # All are built before any is queued, so that a failure leaves nothing behind.
        for completion in [sample for request in requests for sample in self._samples(request)]:
            sequence = completion.sequence
            self._completions[sequence] = completion
            self._live_samples.setdefault(completion.request.id, {})[sequence] = completion
            self.scheduler.add(sequence)

    def abort(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            for completion in list(self._live_samples.get(request_id, {}).values()):
                completion.finish("abort")
                self._retire(completion)

    def abort_all(self) -> None:
        self.abort(list(self._live_samples))

    def step(self) -> None:
        """Launches the next step before it reads the last, so that the device never waits."""
        self.weights.require_complete()
        num_preemptions = self.scheduler.num_preemptions
        if not (plan := self.scheduler.schedule()):
            if self._in_flight is None:
                raise EngineError("requests are waiting, but none of them can be scheduled")
            self.settle()
            return
        self._latest_plan = plan
        self.stats.num_preemptions += self.scheduler.num_preemptions - num_preemptions
        self.stats.histograms["iteration_tokens_total"].add(plan.num_tokens)
        for sequence, _ in plan.admitted:
            times = self._completions[sequence].times
            times.scheduled = times.scheduled or time.monotonic()
        tables = self.scheduler.cache.page_tables
        result = self.launcher.launch(plan, tables, self._completions, self.settle)
        self.settle()
        self._in_flight = plan, result

    def settle(self) -> None:
        """Reads the step in flight without launching another."""
        previous, self._in_flight = self._in_flight, None
        if previous:
            self._complete(*previous)

    def pause(self) -> None:
        """Reads the step in flight, and holds back no token."""
        self.settle()
        self._updates += map(Completion.take_update, self._pacer.take_all())

    def describe_batch(self) -> str:
        """The latest step's, without what users wrote."""
        plan = self._latest_plan
        spans = ", ".join(f"{chunk.start}-{chunk.end}" for chunk in plan.chunks[:_MAX_DESCRIBED])
        return f"{plan.num_tokens} tokens of {len(plan.chunks)} sequences, at positions {spans}"

    def take_updates(self) -> list[SampleDelta]:
        updates, self._updates = self._updates, []
        return updates

    def last_routes(self) -> np.ndarray | None:
        """The experts `[layer, sequence, choice]` that the latest step read, if it only decoded."""
        return self.runner.last_routes()

    def reset_prefix_cache(self) -> None:
        self.scheduler.cache.forget_prefixes()

    def restart_requests(self) -> None:
        """Their tokens stay, and their state is computed again. No step may be in flight."""
        self.scheduler.preempt_all()
        for completion in self._completions.values():
            completion.rescore_prompt()

    def running_slots(self) -> list[SlotFill]:
        """The page tables and sampler state that a new cache needs."""
        tables, running = self.scheduler.cache.page_tables, self.scheduler.running
        return [self.launcher.admit(self._completions[x], None, tables) for x in running]

    def forget_requests(self) -> None:
        """Without a word to their callers."""
        if self._in_flight:  # until it ends, the step keeps its arguments alive
            with suppress(RuntimeError):
                jax.block_until_ready((self._in_flight[1], self.runner.state))
        prefix_caching = self._options.enable_prefix_caching
        self.scheduler = Scheduler(self.capacity, prefix_caching, self._pairs_per_token)
        self._completions: dict[Sequence, Completion] = {}
        self._live_samples: dict[int, dict[Sequence, Completion]] = {}
        self._updates.clear()
        self._pacer = Pacer()
        self._in_flight = None

    def _samples(self, request: Request) -> list[Completion]:
        seed, max_len = request.params.seed, self.capacity.max_model_len
        if seed is None:
            seed = self._seeds.getrandbits(64)
        prompt, detokenizer = SharedPrompt(request.prompt_token_ids), None
        if self._tokenizer and request.params.detokenize:
            skips = request.params.skip_special_tokens
            detokenizer = Detokenizer(self._tokenizer, prompt.token_ids, skips)
        return [
            Completion(request, prompt, index, seed, max_len, self._eos_ids, detokenizer)
            for index in range(request.params.n)
        ]

    def _report_start(self, devices: Devices, weight_bytes: int, costs: StateCosts) -> None:
        capacity, cache_bytes = self.capacity, total_bytes(self.programs.state_shapes)
        logger.info(
            f"{self._dtype} on {devices} with {self.backend}: "
            f"{format_bytes(weight_bytes)} of weights, {format_bytes(cache_bytes)} of cache"
            f"{' on each' if devices.count > 1 else ''}; "
            f"up to {capacity.max_num_seqs} sequences, and {capacity.max_model_len} tokens in one"
        )
        logger.info("the cache holds %s", costs.describe(capacity))
        if self._options.enable_prefix_caching and not self.scheduler.cache.prefix_caching:
            logger.warning("prefix caching is off, since the cache has no room for a snapshot")
        # XLA assumes that it has 80% of the GPU, and JAX has no way to tell it otherwise.
        if self.gpu and weight_bytes + cache_bytes > 0.8 * self.gpu.free_and_total_bytes()[1]:
            logger.info("XLA will log that arguments exceed its 'base limit'; that is harmless")

    def _complete(self, plan: Plan, on_device: StepResult) -> None:
        result: StepResult = jax.tree.map(np.asarray, on_device)
        token_ids, first_token, now = result.token_ids.tolist(), 0, time.monotonic()
        for row, chunk in enumerate(plan.chunks):
            # It is gone if it was aborted, or stopped while this step was in flight.
            completion = self._completions.get(chunk.sequence)
            is_finite = token_ids[row] != NOT_FINITE
            if completion and completion.is_scoring_prompt and result.prompt_scores and is_finite:
                is_finite = completion.add_prompt_scores(result.prompt_scores, first_token, chunk)
            if completion and not is_finite:
                self._fail_non_finite(completion, chunk)
                completion = None
            self.scheduler.complete(chunk, token_ids[row])
            first_token += chunk.end - chunk.start
            if completion and chunk.samples:
                completion.add_token(token_ids[row], result.scores, row, self.weight_version)
                num_prompt = len(chunk.sequence.prompt.token_ids)
                num_cached = chunk.sequence.num_cached_tokens or 0
                self.stats.note_token(completion.times, now, num_prompt, num_cached)
                if completion.is_finished:
                    self._retire(completion)
                elif completion.request.is_paced and completion.num_generated > 1:
                    self._pacer.hold(completion)
                elif completion.request.streams:
                    self._updates.append(completion.take_update())
        self._updates += map(Completion.take_update, self._pacer.take_due(now))

    def _fail_non_finite(self, completion: Completion, chunk: Chunk) -> None:
        advice = "try bfloat16" if self._dtype == "float16" else "check the weights"
        problem = f"the model gave non-finite logits (NaN or infinity) by token {chunk.end}"
        completion.finish("error", f"{problem} in {self._dtype}; {advice}")
        self._retire(completion)

    def _retire(self, completion: Completion) -> None:
        sequence, request_id = completion.sequence, completion.request.id
        self.scheduler.finish(sequence)
        self._pacer.forget(completion)
        del self._completions[sequence], self._live_samples[request_id][sequence]
        if not self._live_samples[request_id]:
            del self._live_samples[request_id]
        update = completion.take_update()
        sizes = len(sequence.prompt.token_ids), completion.num_generated
        self.stats.note_end(completion.times, str(update.delta.finish_reason), *sizes)
        if update.delta.finish_reason == "error":
            logger.warning("a request ended with an error: %s", update.delta.stop_reason)
        self._updates.append(update)
