"""An operator's sleeps, wakes, pauses and updates, and the order in which they take effect."""

import asyncio
import time
from asyncio import wrap_future
from collections.abc import Callable
from pathlib import Path

from jaxllm.engine.handle import check_pause, check_sleep, check_tags
from jaxllm.outputs import SleepReport
from jaxllm.server.fleet import POLL_S, Fleet
from jaxllm.server.served_model import Model


class OperatorCalls:
    """Each runs in a task of its own, so that it finishes even if its caller has gone."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def start_sleep(
        self, model: Model, level: int | None, mode: str
    ) -> asyncio.Future[SleepReport]:
        """From this call on, new requests are refused."""
        level, mode = check_sleep(level, mode, model.engine.info.sleep_level)
        number = model.number_call()
        model.sleeps[number] = self._fleet.start(self._sleep(model, number, level, mode))
        return asyncio.shield(model.sleeps[number])

    def start_wake(self, model: Model, tags: list[str] | None) -> asyncio.Future[SleepReport]:
        check_tags(tags)  # before another model has made room in vain
        return self._fleet.start_shielded(self._wake(model, model.number_call(), tags))

    def start_pause(self, model: Model, mode: str, clears_cache: bool) -> asyncio.Future[None]:
        pause = self._pause(model, model.number_call(), *check_pause(mode, clears_cache))
        return self._fleet.start_shielded(pause)

    def start_resume(self, model: Model) -> asyncio.Future[None]:
        return self._fleet.start_shielded(self._resume(model, model.number_call()))

    def start_update(
        self, model: Model, find_path: Callable[[], Path], version: str | int | None
    ) -> asyncio.Future[str]:
        """`find_path` runs on a worker thread, when the update's turn has come."""
        update = self._update(model, model.number_call(), find_path, version)
        return self._fleet.start_shielded(update)

    def release(self, model: Model) -> None:
        """Lets requests wake it."""
        model.note_success(model.number_call(), leaves_asleep=False)
        self._fleet.serve_queue(model)

    async def _sleep(self, model: Model, number: int, level: int, mode: str) -> SleepReport:
        """Mode "abort" goes ahead of the others, so that it can end a wait."""
        try:
            if mode != "abort":
                await model.until_sleeps_end(before=number)
            if mode == "wait":
                await _until_its_turn(model)
            model.num_sleeps_in_engine += 1
            try:
                report = await wrap_future(model.engine.sleep(level, mode))
            finally:
                model.num_sleeps_in_engine -= 1
            model.last_sleep = max(model.last_sleep, number)
            model.note_success(number, leaves_asleep=True)
            return report
        finally:
            del model.sleeps[number]
            self._fleet.serve_queue(model)

    async def _wake(self, model: Model, number: int, tags: list[str] | None) -> SleepReport:
        """It gives way to every sleep, and is dropped if a later one succeeds."""

        def is_due() -> bool:
            return not model.sleeps and model.last_sleep < number

        async with model.in_order:
            while model.last_sleep < number:
                await model.until_sleeps_end()
                async with self._fleet.switching:
                    if (report := await self._fleet.switch_to(model, tags, is_due)) is not None:
                        model.note_success(number, leaves_asleep=report.is_sleeping)
                        model.last_used = time.monotonic()
                        self._fleet.serve_queue(model)
                        return report
        return SleepReport(0.0, 0, 0, model.is_sleeping, ())

    async def _pause(self, model: Model, number: int, mode: str, clears_cache: bool) -> None:
        async with model.in_order:
            if mode != "abort":
                await model.until_sleeps_end(before=number)
            if mode == "wait":
                await _until_its_turn(model)
            paused = wrap_future(model.engine.pause(mode, clears_cache))
        await paused  # outside the lock, so that mode "abort" can end a wait
        self._fleet.serve_queue(model)

    async def _resume(self, model: Model, number: int) -> None:
        async with model.in_order:
            await model.until_sleeps_end(before=number)
            model.num_resumes += 1
            try:
                await model.until_inside()  # or a sleeping engine would refuse those let in
                await wrap_future(model.engine.resume())
            finally:
                model.num_resumes -= 1
                self._fleet.serve_queue(model)

    async def _update(
        self, model: Model, number: int, find_path: Callable[[], Path], version: str | int | None
    ) -> str:
        async with model.in_order:
            await model.until_sleeps_end(before=number)
            path = await asyncio.to_thread(find_path)
            version = await wrap_future(model.engine.update_weights(path, version))
            await self._fleet.look_for_weights(model)
            return version


async def _until_its_turn(model: Model) -> None:
    """Requests that a switch keeps need another turn before they can finish."""
    await model.until_inside()
    while model.is_leaving or model.has_kept_requests:
        await asyncio.sleep(POLL_S)
