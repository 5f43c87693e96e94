"""Random histories of concurrent calls to a server, against a simple model of what must hold.

The calls go through the real routes to real engines, without sockets, so that they arrive in the
order in which they were made. `JAXLLM_HISTORIES` sets how many histories there are.
"""

import asyncio
import os
import random
from contextlib import ExitStack
from dataclasses import dataclass, field
from unittest import mock

import pytest

from jaxllm.errors import DeviceMemoryError, EngineError
from jaxllm.server import fleet as fleet_module
from tests.support.engine import assert_nothing_held, is_on_device, sleeper_of
from tests.support.fleets import Bench, reference_tokens

pytestmark = pytest.mark.slow

NUM_HISTORIES = int(os.environ.get("JAXLLM_HISTORIES", 10))
PROMPTS = [[1, 2, 3], list(range(5, 45))]
LONGEST = 40


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("bench")) as bench:
        yield bench


@dataclass
class Expected:
    """Of one model, from its operator's calls alone."""

    calls: list = field(default_factory=list)  # each with what it asks for, in the order made
    seed: int = 0
    is_held: bool = False
    is_paused: bool = False


class History:
    def __init__(self, bench, seed):
        self.bench, self.rng = bench, random.Random(seed)
        self.names = "abc"[: 1 + seed % 3]
        self.max_awake = self.rng.randint(1, max(1, len(self.names) - 1))
        self.idle_seconds = self.rng.choice([None, 0.02])
        self.expected = {name: Expected() for name in self.names}
        self.requests, self.log, self.faults = [], [], []
        self.has_updates = seed % 2
        self.failure_rate = self.rng.choice([0, 0, 0.2])

    async def play(self, patience=60):
        timeout, level = self.rng.choice([0, 0.01, 0.05]), self.rng.choice([1, 2])
        options = self.max_awake, level, timeout, "updated" if self.has_updates else "plain"
        async with self.bench.serving(self.names, *options) as self.client:
            with ExitStack() as stack:
                for model in self.client.fleet.models:
                    stack.enter_context(self.watching(model))
                if self.idle_seconds:
                    idling = self.client.fleet.sleep_idle_models(self.idle_seconds)
                    stack.callback(asyncio.create_task(idling).cancel)
                async with asyncio.timeout(patience):  # or something hangs
                    for _ in range(4):
                        await self.burst()
                        await self.check_at_rest()
                    await self.finish()

    def watching(self, model):
        """Checks the budget where memory is taken, and makes some sleeps and wakes fail."""
        sleeper, rng = sleeper_of(model.engine), random.Random(self.rng.random())
        sleep, wake_up = sleeper.sleep, sleeper.wake_up

        def maybe_fail(kind):
            if rng.random() < self.failure_rate:
                raise kind("injected")

        def watched_sleep(*arguments):
            maybe_fail(EngineError)
            return sleep(*arguments)

        def watched_wake(tags):
            maybe_fail(rng.choice([EngineError, DeviceMemoryError]))
            engines = [x.engine for x in self.client.fleet.models if x is not model]
            others = list(filter(is_on_device, engines))
            if len(others) >= self.max_awake:
                self.faults.append(f"{model.names[0]} woke beside {len(others)} others")
            return wake_up(tags)

        return mock.patch.multiple(sleeper, sleep=watched_sleep, wake_up=watched_wake)

    async def burst(self):
        actions = [self.request] * 6 + [self.sleep, self.wake] * 2 + [self.update, self.leave]
        actions += [self.pause, self.resume]
        for _ in range(self.rng.randrange(2, 14)):
            self.rng.choice(actions)(self.rng.choice(self.names))
            await asyncio.sleep(self.rng.choice([0, 0, 0.002, 0.02]))

    def start(self, call, *description):
        self.log.append(description)
        return asyncio.create_task(call)

    def request(self, name):
        prompt, length = self.rng.choice(PROMPTS), self.rng.choice([1, 5, LONGEST])
        task = self.start(self.client.complete(name, prompt, length), "request", name, length)
        self.requests.append((task, prompt, length))

    def leave(self, _):
        if running := [task for task, *_ in self.requests if not task.done()]:
            self.log.append(("leave",))
            self.rng.choice(running).cancel()

    def sleep(self, name):
        # Level 2 may lose an update when it is asked for, which is for the engine's own histories.
        level, mode = self.rng.choice([0, 1, 1, 2]), self.rng.choice(["abort", "wait", "keep"])
        level = min(level, 1) if self.has_updates else level
        self.call("sleep", name, level=level, mode=mode)

    def wake(self, name):
        tags = self.rng.choice([None] * 4 + ["weights", "kv_cache"])
        self.call("wake_up", name, **{"tags": tags} if tags else {})

    def pause(self, name):
        self.call("pause", name, mode=self.rng.choice(["abort", "wait", "keep"]))

    def resume(self, name):
        self.call("resume", name)

    def call(self, route, name, **query):
        names = self.names if "tags" not in query and self.rng.random() < 0.2 else name
        query |= {"model": name} if names == name else {}
        task = self.start(self.client.http.post(f"/{route}", params=query), route, query)
        for each in names:
            self.expected[each].calls.append((task, route, query))

    def update(self, name):
        if not self.has_updates:
            return
        task = self.start(self.client.update(name, seed := self.rng.randrange(2)), "update", name)
        self.expected[name].calls.append((task, "update", {"seed": seed}))

    async def check_at_rest(self):
        """Once the operator's calls have been answered, while requests may still run."""
        calls = [task for expected in self.expected.values() for task, *_ in expected.calls]
        await asyncio.gather(*calls)
        for name, expected in self.expected.items():
            possible = {expected.is_held}
            for task, route, query in expected.calls:
                reply = task.result()
                assert reply.is_success or "injected" in reply.text, reply.text
                if route == "update":
                    expected.seed = query["seed"]
                elif route in ("pause", "resume"):
                    expected.is_paused = route == "pause"
                elif not reply.is_success:  # a call to all may have failed for another model
                    possible |= set() if "model" in query else {route == "sleep"}
                elif "tags" in query:  # it depends on the tags that came before
                    possible = {True, False}
                else:
                    possible = {route == "sleep"}
            expected.calls.clear()
            expected.is_held = await self.client.is_sleeping(name)
            assert expected.is_held in possible, f"the last call to {name} did not win"
            paused = await self.client.http.get("/is_paused", params={"model": name})
            assert paused.json() == {"is_paused": expected.is_paused}
            if expected.is_paused:
                self.request(name)
                await asyncio.sleep(0.02)
                assert not self.requests[-1][0].done(), f"a request to {name} did not wait"
            elif expected.is_held:
                await asyncio.sleep(0.02)  # for a wake that is still to come
                assert self.client.fleet.find(name).is_sleeping, f"{name} is awake"
                assert (await self.client.complete(name, PROMPTS[0], 1)).status_code == 503
                assert not self.client.fleet.find(name).queued
            elif len(self.names) == 1 and not self.idle_seconds:
                assert not self.client.fleet.find(name).is_sleeping
            elif self.rng.random() < 0.3:
                reply = await self.client.complete(name, PROMPTS[0], 1)
                assert reply.is_success or "injected" in reply.text, reply.text
        assert not self.faults

    async def finish(self):
        self.failure_rate = 0
        assert (await self.client.http.post("/resume")).is_success
        for name, expected in self.expected.items():
            if expected.is_held:
                assert (await self.client.http.post("/wake_up", json={"model": name})).is_success
        await asyncio.gather(*(task for task, *_ in self.requests), return_exceptions=True)
        for task, prompt, length in self.requests:
            if not task.cancelled():
                self.check_reply(task.result(), prompt, length)
        for name, expected in self.expected.items():
            reply = await self.client.complete(name, PROMPTS[1], 5)
            assert reply.is_success, reply.text
            tokens = reference_tokens(self.bench.references[expected.seed], PROMPTS[1], 5)
            assert reply.json()["choices"][0]["token_ids"] == tokens
        for model in self.client.fleet.models:
            assert not any((model.num_samples, model.queued, model.entering, model.sleeps))
            assert_nothing_held(model.engine)
        assert not self.faults

    def check_reply(self, reply, prompt, length):
        has_slept = any(entry[0] in ("sleep", "wake_up") for entry in self.log)
        if not reply.is_success:
            is_refused = reply.status_code == 503 and has_slept and "lacks" not in reply.text
            assert is_refused or "injected" in reply.text, reply.text
            return
        [choice] = reply.json()["choices"]
        tokens = choice["token_ids"]
        if choice["finish_reason"] == "abort":
            assert any(x[0] in ("sleep", "pause") and x[1]["mode"] == "abort" for x in self.log)
        else:
            assert len(tokens) == length
        for span in choice["weight_versions"]:
            reference = self.bench.references[int(span["version"])]
            start, end = span["start"], span["end"]
            expected = reference_tokens(reference, prompt + tokens[:start], end - start)
            assert tokens[start:end] == expected


def play(bench, seed, **options):
    history = History(bench, seed)
    try:
        with mock.patch.object(fleet_module, "_RESUME_PAUSE_S", 0.01):
            asyncio.run(history.play(**options))
    except BaseException as error:
        error.add_note("\n".join(map(str, [f"history {seed}:", *history.log])))
        raise


@pytest.mark.parametrize("seed", range(2 * NUM_HISTORIES))
def test_the_last_call_wins_and_nothing_hangs_or_is_lost(bench, seed):
    play(bench, seed)
