"""Models that take turns on one device, and the server's own sleeps."""

import asyncio
import re
import shutil
import time
from contextlib import contextmanager
from unittest import mock

import pytest

from jaxllm.errors import DeviceMemoryError
from jaxllm.runtime.memory import moves
from jaxllm.server import admin, time_slice
from jaxllm.server import fleet as fleet_module
from jaxllm.server.operator_calls import OperatorCalls
from tests.support.engine import blocked, sleeper_of, stats_of, stepping_while
from tests.support.fleets import Bench, reference_tokens, until
from tests.support.servers import num_sequences

PROMPT, LONG = [1, 2, 3], 60


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("bench")) as bench:
        yield bench


@pytest.fixture
def run(bench):
    """Calls `scenario(client, *models)`. The last model is awake."""

    def run(scenario, names="ba", **options):
        async def main():
            async with bench.serving(names, **options) as client, asyncio.timeout(150):
                await scenario(client, *sorted(client.fleet.models, key=lambda x: x.names))

        asyncio.run(main())

    return run


def expected(client, length=LONG, seed=0, prompt=PROMPT):
    return reference_tokens(client.bench.references[seed], prompt, length)


@contextmanager
def long_request(client, model):
    """After each wake it makes one more step, and it ends only once the block has."""
    engine, start = model.engine, stats_of(model.engine).generated_tokens
    last = [model.time_slice.began, time_slice._num_tokens(engine) - 1]

    def may_step():
        if last[0] != model.time_slice.began:
            last[:] = model.time_slice.began, time_slice._num_tokens(engine)
        return (
            stats_of(engine).generated_tokens < start + 3
            or time_slice._num_tokens(engine) == last[1]
        )

    with stepping_while(engine, may_step):
        yield asyncio.create_task(client.complete(model.names[0], PROMPT, LONG))


def tokens_of(reply):
    assert reply.is_success, reply.text
    return reply.json()["choices"][0]["token_ids"]


def level_of(model):
    return model.engine.snapshot().sleep_level


async def until_running(model):
    await until(lambda: max(model.engine.progress().values(), default=0) > len(PROMPT))


@pytest.mark.parametrize("level", [1, 2])
def test_a_request_that_outlasts_a_switch_is_kept_and_resumes_by_itself(run, level):
    async def scenario(client, a, b):
        with long_request(client, a) as long:
            await until_running(a)
            assert await client.tokens("b", PROMPT, 1) == expected(client, 1)
            assert not long.done()
        assert tokens_of(await long) == expected(client)
        assert (level_of(a), level_of(b)) == (0, level)

    run(scenario, level=level, switch_timeout=0.05)


def test_a_switch_that_nobody_waits_for_is_dropped(run):
    async def scenario(client, a, b):
        began = a.time_slice.began
        with long_request(client, a) as long:
            await until_running(a)
            leaver = asyncio.create_task(client.complete("b", PROMPT, 1))
            await until(lambda: a.is_leaving)
            new = asyncio.create_task(client.tokens("a", PROMPT, 1))
            await until(lambda: a.queued)
            leaver.cancel()
            await until(lambda: num_sequences(a.engine) == 2)
        assert (await new, tokens_of(await long)) == (expected(client, 1), expected(client))
        assert (a.time_slice.began, a.holds_memory, b.holds_memory) == (began, True, False)

    run(scenario, switch_timeout=1000)


@pytest.mark.slow
@pytest.mark.parametrize("level", [1, 2])
def test_every_turn_makes_progress_even_without_a_time_limit(run, level):
    """At level 2, each turn first computes the long prompt again."""
    prompt = [index % 50 for index in range(300)]

    async def scenario(client, *models):
        replies = await asyncio.gather(*(client.tokens(name, prompt, 20) for name in "abc"))
        assert replies == [expected(client, 20, prompt=prompt)] * 3

    with mock.patch.object(time_slice, "_WORK_PER_COST", 0):
        run(scenario, "abc", level=level, switch_timeout=0)


def test_a_turn_lasts_twice_what_its_switch_cost(run):
    async def scenario(client, a, b):
        with long_request(client, a) as long:
            await until_running(a)
            a.time_slice.begin(wake_s=1000)
            other = asyncio.create_task(client.tokens("b", PROMPT, 1))
            await until(lambda: b.queued)
            new = asyncio.create_task(client.tokens("a", PROMPT, 1))
            await until(lambda: num_sequences(a.engine) == 2)
            a.time_slice.began = time.monotonic() - 1500
            await asyncio.sleep(0.1)
            assert not a.is_leaving
            assert not other.done()
            a.time_slice.began -= 501
            await other
        await asyncio.gather(long, new)

    run(scenario, switch_timeout=0)


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
def test_a_sleep_or_a_shutdown_ends_the_requests_that_a_switch_keeps(run, mode, reason):
    async def scenario(client, a, b):
        with long_request(client, a) as long:
            await until_running(a)
            with stepping_while(b.engine, lambda: False):
                other = asyncio.create_task(client.tokens("b", PROMPT, 1))
                await until(lambda: b.is_working)
                assert a.has_kept_requests
                slept = OperatorCalls(client.fleet).start_sleep(a, 0, mode)
                await (until(lambda: a.sleeps) if mode == "wait" else slept)
        await slept
        assert not a.engine.snapshot().has_requests
        assert (await long).json()["choices"][0]["finish_reason"] == reason
        assert await other == expected(client, 1)
        assert await client.is_sleeping("a")

    run(scenario, switch_timeout=0)


def test_a_paused_model_makes_way_at_once_and_wakes_only_when_it_is_resumed(run):
    async def scenario(client, a, b):
        with long_request(client, a) as long:
            await until_running(a)
            await client.http.post("/pause", params={"mode": "keep", "model": "a"})
        assert await client.tokens("b", PROMPT, 1) == expected(client, 1)
        late = asyncio.create_task(client.tokens("a", PROMPT, 1))
        await until(lambda: num_sequences(a.engine) == 2)
        assert (a.waking, a.holds_memory, long.done()) == (None, False, False)
        await client.http.post("/resume")
        assert (await late, tokens_of(await long)) == (expected(client, 1), expected(client))

    run(scenario, switch_timeout=1000)


def test_a_sleep_wins_over_a_wake_that_is_making_room(run):
    async def scenario(client, a, b):
        with long_request(client, a) as long:
            await until_running(a)
            woken = asyncio.create_task(client.http.post("/wake_up?model=b"))
            await until(lambda: a.is_leaving)
            assert (await client.http.post("/sleep?model=b")).is_success
            assert (await woken).json()["status"] == "sleeping"
        assert tokens_of(await long) == expected(client)
        assert await client.is_sleeping("b")
        assert (a.holds_memory, b.holds_memory) == (True, False)

    run(scenario, switch_timeout=1000)


def test_kept_requests_get_the_error_if_their_model_never_wakes_again(run):
    async def scenario(client, a, b):
        wake_up = mock.Mock(side_effect=DeviceMemoryError("the device is out of memory"))
        with (
            mock.patch.object(sleeper_of(a.engine), "wake_up", wake_up),
            long_request(client, a) as long,
        ):
            await until_running(a)
            await client.tokens("b", PROMPT, 1)
            assert "out of memory" in (await long).text
        assert wake_up.call_count == fleet_module._RESUME_ATTEMPTS
        assert await client.tokens("a", PROMPT, LONG) == expected(client)

    with mock.patch.object(fleet_module, "_RESUME_PAUSE_S", 0):
        run(scenario, switch_timeout=0)


def test_a_model_that_cannot_sleep_without_loss_stays_awake_and_another_makes_way(run):
    async def scenario(client, a, b, c):
        await client.tokens("a", PROMPT, 1)
        assert (await client.update("a", 1)).is_success
        with mock.patch.object(moves, "available_host_bytes", return_value=0):
            for name in "bcb":
                await client.tokens(name, PROMPT, 1)
            assert [level_of(x) for x in (a, b, c)] == [0, 0, 2]
            client.fleet._budget_bytes = a.engine.info.device_bytes
            refused = await client.complete("c", PROMPT, 1)
        assert refused.status_code == 503
        assert re.search("'c' cannot wake, since 'a'.*host memory.*lose an update", refused.text)
        assert await client.tokens("a", PROMPT, 5) == expected(client, 5, seed=1)
        assert await client.tokens("c", PROMPT, 5) == expected(client, 5)

    run(scenario, "abc", max_awake=2, level=2, pool="stuck")


@pytest.mark.parametrize("is_asleep", [False, True])
def test_an_idle_sleep_keeps_an_update_whose_folder_is_deleted(run, is_asleep):
    async def scenario(client, a):
        if is_asleep:
            await client.fleet.evict(a)
        assert (await client.update("a", 1)).is_success
        idling = asyncio.create_task(client.fleet.sleep_idle_models(0.01))
        for _ in range(2):
            await until(lambda: level_of(a))
            assert await client.tokens("a", PROMPT, 5) == expected(client, 5, seed=1)
        idling.cancel()

    run(scenario, "a", level=2, pool=f"idle{is_asleep}")


@pytest.mark.parametrize("remedy", ["the files return", "an update"])
def test_files_that_vanish_during_the_servers_sleep_are_reported_until_they_return(run, remedy):
    async def scenario(client, a):
        await client.fleet.evict(a)
        folder = client.bench.root / f"{remedy}-a"
        shutil.move(folder, elsewhere := folder.with_suffix(".moved"))
        for _ in range(2):
            reply = await client.complete("a", PROMPT, 5)
            assert (reply.status_code, "was changed or removed" in reply.text) == (503, True)
            assert (await client.http.get("/health")).status_code == 503
        if remedy == "an update":
            await client.update("a", 0)
        else:
            shutil.move(elsewhere, folder)
            await until(lambda: not client.fleet.has_lost_weights())
        assert (await client.http.get("/health")).status_code == 200
        assert await client.tokens("a", PROMPT, 5) == expected(client, 5)

    run(scenario, "a", level=2, pool=remedy)


def test_a_flood_of_wakes_is_refused_and_leaves_room_for_a_sleep(run):
    async def scenario(client, a):
        with blocked(a.engine) as may_go_on:
            calls = [client.http.post("/wake_up") for _ in range(admin.MAX_CALLS + 10)]
            tasks = list(map(asyncio.create_task, [*calls, client.http.post("/sleep")]))
            await until(lambda: a.sleeps and sum(task.done() for task in tasks) == 10)
            may_go_on.set()
            statuses = [reply.status_code for reply in await asyncio.gather(*tasks)]
        assert statuses == [200] * admin.MAX_CALLS + [429] * 10 + [200]
        assert a.is_sleeping
        assert (await client.http.post("/wake_up")).json()["status"] == "awake"

    run(scenario, "a")
