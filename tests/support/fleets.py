"""Servers that are called without a socket, over engines that outlast them."""

import asyncio
import itertools
import shutil
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import cache

import httpx2

from jaxllm import AsyncLLM
from jaxllm.server.app import make_app
from jaxllm.server.fleet import Fleet
from jaxllm.server.served_model import Model
from jaxllm.server.settings import Settings
from tests.support.engine import (
    handle_of,
    has_updates,
    set_default_sleep_level,
    set_weight_version,
    share_programs,
)
from tests.support.families import make_reference
from tests.support.helpers import reference_logits, small_engine


def reference_tokens(reference, prompt, length):
    tokens = tuple(prompt)
    for _ in range(length):
        tokens += (_next_token(reference, tokens),)
    return list(tokens[len(prompt) :])


@cache
def _next_token(reference, tokens):
    return int(reference_logits(reference, list(tokens))[-1].argmax())


@dataclass
class Client:
    bench: "Bench"
    fleet: Fleet
    http: httpx2.AsyncClient

    async def complete(self, name, prompt, length):
        body = {"model": name, "prompt": prompt, "max_tokens": length, "temperature": 0}
        body |= dict.fromkeys(["ignore_eos", "return_token_ids", "return_weight_versions"], True)
        return await self.http.post("/v1/completions", json=body)

    async def tokens(self, name, prompt, length):
        reply = await self.complete(name, prompt, length)
        assert reply.is_success, reply.text
        return reply.json()["choices"][0]["token_ids"]

    async def update(self, name, seed):
        """From a folder that is deleted afterwards, as trainers do."""
        folder = self.bench.root / f"step{next(self.bench.steps)}"
        shutil.copytree(self.bench.root / f"seed{seed}", folder)
        body = {"model": name, "path": folder.name, "weight_version": seed}
        reply = await self.http.post("/update_weights", json=body)
        shutil.rmtree(folder)
        return reply

    async def is_sleeping(self, name):
        return (await self.http.get("/is_sleeping", params={"model": name})).json()["is_sleeping"]


class Bench(ExitStack):
    """A weight version is the seed of one of its `references`."""

    def __init__(self, root):
        super().__init__()
        self.root, self.steps, self._engines, self._programs = root, itertools.count(), {}, {}
        self.references = [make_reference("llama", seed=seed) for seed in (0, 1)]
        for seed, reference in enumerate(self.references):
            reference.save_pretrained(root / f"seed{seed}")

    @asynccontextmanager
    async def serving(self, names, max_awake=1, level=1, switch_timeout=5, pool="plain"):
        """The last of `names` is awake. A test that changes weights or files needs a `pool`."""
        settings = Settings(
            enable_sleep_mode=True,
            weights_dir=self.root,
            max_awake_models=max_awake,
            switch_timeout=switch_timeout,
        )
        fleet = Fleet([], 2**60, settings)
        for name in names:
            if fleet.models:
                await fleet.evict(fleet.models[-1])
            fleet.models.append(Model([name], await self._engine(f"{pool}-{name}", level)))
        transport = httpx2.ASGITransport(make_app(fleet, settings))
        async with httpx2.AsyncClient(transport=transport, base_url="http://test") as http:
            yield Client(self, fleet, http)

    async def _engine(self, key, level):
        if key not in self._engines:
            llm = small_engine(shutil.copytree(self.root / "seed0", self.root / key), AsyncLLM)
            self.callback(llm.close)
            share_programs(llm, self._programs)
            set_weight_version(llm, "0")
            self._engines[key] = llm
        llm = self._engines[key]
        await llm.sleep(0)
        await llm.resume_generation()
        if has_updates(llm):
            await llm.update_weights(self.root / "seed0", weight_version=0)
        await llm.wake_up()
        set_default_sleep_level(llm, level)
        return handle_of(llm)


async def until(condition):
    async with asyncio.timeout(100):
        while not condition():
            await asyncio.sleep(0.002)
