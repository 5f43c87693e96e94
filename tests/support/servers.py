"""Real servers on loopback: in a process of their own, or on a thread of this one."""

import asyncio
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from typing import Any
from unittest import mock

import httpx2
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from jaxllm import AsyncLLM
from jaxllm.cli import main
from jaxllm.server.app import make_app
from jaxllm.server.fleet import Fleet
from jaxllm.server.served_model import Model
from jaxllm.server.settings import ModelSettings, Settings
from jaxllm.server.transport.connection import Connection
from tests.support.engine import handle_of
from tests.support.helpers import small_engine

SMALL = ["--max-model-len", "512", "--max_num_seqs", "4", "--max-num-batched-tokens", "32"]
KEY = "secret"
HEADERS = {"Authorization": f"Bearer {KEY}"}


@dataclass
class Server:
    url: str
    fleet: Any = None
    process: Any = None
    log: Any = None

    def __post_init__(self):
        options = {"base_url": self.url, "headers": HEADERS, "timeout": 200, "trust_env": False}
        self.http = httpx2.Client(**options)
        self.async_http = lambda: httpx2.AsyncClient(**options)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=KEY,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def connect(self):
        return socket.create_connection(("127.0.0.1", int(self.url.rpartition(":")[2])), 100)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        found = [
            sample.value
            for sample in samples
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        ]
        assert found, name
        return sum(found)


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def num_sequences(engine):
    now = engine.snapshot()
    return now.num_running + now.num_waiting


@contextmanager
def server_process(log, *arguments, preamble=""):
    script = f"{preamble}\nimport sys, jaxllm.cli\nsys.exit(jaxllm.cli.main())"
    command = [sys.executable, "-c", script, "serve", *map(str, arguments), "--port", "0"]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"serving on (\S+)\n", log.read_text())

        try:
            yield Server(wait_until(address, 500)[1], process=process, log=log)
        finally:
            process.kill()


@contextmanager
def server_thread(folders, budget_bytes=2**60, engine_options=None, **settings):
    """`folders` is by served name."""
    own = {x.name: settings.pop(x.name) for x in fields(ModelSettings) if x.name in settings}
    settings = Settings(**{"api_keys": (KEY,), "enable_sleep_mode": True} | settings)
    with ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as listener:
        fleet = Fleet([], budget_bytes, settings)
        for name, folder in folders.items():
            if fleet.models:
                asyncio.run(fleet.evict(fleet.models[-1]))
            llm = small_engine(folder, AsyncLLM, **engine_options or {})
            stack.callback(llm.close)
            fleet.models.append(Model([name], handle_of(llm), ModelSettings(**own)))
        config = uvicorn.Config(
            make_app(fleet, settings),
            log_config=None,
            http=Connection,
            ws="none",
            timeout_graceful_shutdown=5,
        )
        with _running(uvicorn.Server(config), listener) as url:
            yield Server(url, fleet)


def run_serve_command(arguments, use):
    """`jaxllm serve` without a process's seconds of imports. It ends once `use(server)` has."""
    used = []

    def run(server, sockets):
        with _running(server, *sockets) as url:
            used.append(use(Server(url)))

    with (
        mock.patch("jaxllm.server.process._Server.run", run),
        mock.patch("jaxllm.server.process.signal"),  # both would outlast the test
        mock.patch("jaxllm.server.process.gc"),
    ):
        assert main(["serve", *arguments, "--port", "0"]) == 0
    assert used


@contextmanager
def _running(server, listener):
    thread = threading.Thread(target=uvicorn.Server.run, args=(server, [listener]))
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()
