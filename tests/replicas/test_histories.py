"""Random histories of requests, changes, injected failures and deaths, against transformers."""

import os
import queue
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial

import pytest

from jaxllm import EngineError, EngineSleepingError, EngineStalledError, WeightsMissingError
from tests.support import engine
from tests.support.engine import on_replica
from tests.support.families import make_reference
from tests.support.helpers import (
    assert_matches,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    small_engine,
)
from tests.support.replicas import (
    PAIR,
    apart,
    assert_each_has,
    reference,
    states,
    wait_for_all,
    weights,
)

pytestmark = pytest.mark.slow

HALVES = (True, False)  # whether a tensor is in the layers
NUM_STEPS = 40


def half(seed, which):
    return {name: x for name, x in weights(seed).items() if (".layers." in name) in which}


@cache
def mixed(seeds):
    model = make_reference("llama")
    model.load_state_dict(half(seeds[0], [True]) | half(seeds[1], [False]))
    return model


class History:
    """It knows the latest weights, and which of them the engine has an excuse to lack."""

    def __init__(self, llm, folder, seed):
        self.llm, self.folder, self.rng = llm, folder, random.Random(seed)
        self.seeds, self.only_in_memory, self.may_lack = dict.fromkeys(HALVES, 0), set(), set()
        self.has_files_for_all, self.is_paused = True, False
        self.threads, self.background = ThreadPoolExecutor(NUM_STEPS), []

    def play(self):
        moves = {self.check: 5, self.load: 3, self.sleep: 2, self.wake: 4, self.update: 3}
        moves |= {self.save: 1, self.kill: 1, self.pause: 2, self.resume: 3}
        for move in self.rng.choices(list(moves), list(moves.values()), k=NUM_STEPS):
            print(move.__name__, self.seeds, self.may_lack)  # shown if it fails
            move()
            assert self.llm.is_paused() == self.is_paused

    def inject(self, *places):
        if self.rng.random() < 0.25:
            self.on_any(self.rng.randrange(2), engine.fail_once, self.rng.choice(places))

    def on_any(self, index, *call):
        with suppress(AttributeError, EngineStalledError):  # it is down
            return on_replica(self.llm, index, *call)

    def attempt(self, change):
        try:
            change()
        except EngineError as error:
            if "injected" not in str(error):
                raise
            return False
        finally:
            for index in (0, 1):
                self.on_any(index, engine.fail_never)
        return True

    def check(self):
        if self.is_paused:  # a request must then wait, whatever else has happened
            return self.check_paused()
        is_sleeping, prompts = self.llm.is_sleeping(), random_prompts(20, 20, 9)
        try:
            outputs = generate(self.llm, apart(prompts), greedy(3))
        except EngineSleepingError:
            assert is_sleeping
        except WeightsMissingError:
            assert self.may_lack
        else:
            assert not is_sleeping
            assert_matches(outputs, partial(reference_logprobs, mixed(tuple(self.seeds.values()))))

    def check_paused(self):
        handle, deltas = engine.handle_of(self.llm), queue.SimpleQueue()
        requests = handle.inputs.requests(random_prompts(9), greedy(1), streams=False)
        handle.submit(requests, deltas.put).result()
        assert all(x.is_paused for x in states(self.llm) if x.health == "running")
        handle.abort([requests[0].id]).result()
        assert deltas.get(timeout=200)[0].output.finish_reason == "abort"

    def pause(self):
        mode = self.rng.choice(["abort", "wait", "keep"])
        self.llm.pause_generation(mode=mode, clear_cache=self.rng.random() < 0.5)
        self.is_paused = True

    def resume(self):
        self.llm.resume_generation()
        self.is_paused = False

    def load(self):
        prompts = apart(random_prompts(30, 5, 17))
        self.background.append(
            self.threads.submit(
                generate, self.llm, prompts, greedy(60, n=2, temperature=1, ignore_eos=True)
            )
        )

    def sleep(self):
        level, mode = self.rng.randrange(3), self.rng.choice(["abort", "wait", "keep"])
        self.inject("sleep")
        was_sleeping = self.llm.is_sleeping()
        has_slept = self.attempt(partial(self.llm.sleep, level, mode))
        assert self.llm.is_sleeping() == (has_slept or was_sleeping)
        if level == 2 and (has_slept or was_sleeping):
            self.may_lack |= self.only_in_memory

    def wake(self):
        tags = self.rng.choice([None, None, ["weights"], ["kv_cache"]])
        self.inject("wake")
        if self.attempt(partial(self.llm.wake_up, tags)) and tags is None:
            assert not self.llm.is_sleeping()

    def update(self):
        seed, which = self.rng.randrange(3), self.rng.choice([HALVES, HALVES, [True], [False]])
        is_path = which == HALVES and self.rng.random() < 0.5
        given = self.folder / f"seed{seed}" if is_path else half(seed, which)
        self.inject("check", "write")
        version = self.llm.get_weight_version()
        if not self.attempt(partial(self.llm.update_weights, given)):
            assert self.llm.get_weight_version() == version
            self.may_lack |= set(which)
            self.has_files_for_all = False
            return
        self.seeds |= dict.fromkeys(which, seed)
        self.may_lack -= set(which)
        self.only_in_memory = set() if is_path else self.only_in_memory | set(which)
        self.has_files_for_all = is_path

    def save(self):
        try:
            self.llm.save_checkpoint(self.folder / "saved")
        except WeightsMissingError:
            assert self.may_lack
        else:
            self.only_in_memory, self.has_files_for_all = set(), True

    def kill(self):
        index = self.rng.randrange(2)
        if (process_id := self.on_any(index, engine.process_id)) is None:
            return
        other = self.on_any(1 - index, engine.has_every_weight)
        if not other and not self.has_files_for_all:
            self.may_lack = set(HALVES)
        os.kill(process_id, signal.SIGKILL)

    def finish(self):
        self.llm.wake_up()
        self.resume()
        self.check()
        self.llm.update_weights(self.folder / "seed0")
        for request in self.background:
            with suppress(EngineSleepingError, WeightsMissingError):
                for sample in (x for output in request.result(200) for x in output.outputs):
                    assert (sample.finish_reason == "length") == (len(sample.token_ids) == 60)
        wait_for_all(self.llm)
        assert_each_has(self.llm, 0)
        engine.assert_no_request_is_tracked(self.llm)


def test_no_token_comes_from_old_weights_and_every_request_ends(tiny_folder, tmp_path):
    for seed in range(3):
        reference(seed).save_pretrained(tmp_path / f"seed{seed}")
    with small_engine(tiny_folder, **PAIR) as llm:
        for seed in range(max(1, int(os.environ.get("JAXLLM_HISTORIES", 10)) // 3)):
            print("history", seed)
            history = History(llm, tmp_path, seed)
            history.play()
            history.finish()
