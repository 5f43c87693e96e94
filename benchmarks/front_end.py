"""What the front end of several replicas spends on a token, behind scripted steps.

python benchmarks/front_end.py [--replicas 1 2 8] [--step-ms 8] [--sequences 64]

Each replica is a real process, whose model is replaced by a wait of a GPU's step. The cost is this
process's CPU time, so it needs no GPU. The rate shows it only while the machine has cores to spare.
"""

import argparse
import asyncio
import json
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from jaxllm import LLM, AsyncLLM, RequestOutputKind, SamplingParams
from jaxllm._base_llm import handle_of
from jaxllm._reporting import logger
from jaxllm.engine.options import EngineOptions

_MODEL = Path(__file__).parents[1] / "checkpoints/format-1"
_PROMPT_TOKENS, _OUTPUT_TOKENS, _NUM_RUNS = 512, 512, 3
# It reads the replies and no more, in a process of its own.
_CLIENT = """
import asyncio, json, sys
async def read(body):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(sys.argv[1]))
    head = "POST /v1/completions HTTP/1.1\\r\\nHost: localhost\\r\\nConnection: close\\r\\n"
    head += f"Content-Type: application/json\\r\\nContent-Length: {len(body)}\\r\\n\\r\\n"
    writer.write((head + body).encode())
    assert b"[DONE]" in await reader.read()
async def main():
    await asyncio.gather(*map(read, json.load(sys.stdin)))
asyncio.run(main())
"""


def script_steps(replica: Any, step_s: float) -> Future[None]:
    """Runs in a replica. Its requests, their text and their pacing stay real."""
    core, result = replica._parts.engine, SimpleNamespace(logprobs=None)
    letter = replica.inputs.tokenizer.encode("a", add_special_tokens=False)[:1]

    def step() -> None:
        now = time.monotonic()
        for sample in list(islice(core._completions.values(), replica.info.capacity.max_num_seqs)):
            sample.times.scheduled = sample.times.scheduled or now
            core._add_tokens(sample, letter, result, 0, now)
        core._deltas += [sample.take_delta() for sample in core._pacer.take_due(now)]
        time.sleep(max(0, now + step_s - time.monotonic()))

    return replica._loop.call("scripting", lambda: setattr(core, "step", step))


def start(kind: type, num_replicas: int, arguments: argparse.Namespace) -> Any:
    from front_end import script_steps  # by a name that the replicas can import

    with mock.patch.object(EngineOptions, "has_replicas", True):  # even for one
        llm = kind(
            _MODEL,
            data_parallel_size=num_replicas,
            hf_overrides={"max_position_embeddings": 2048},
            max_num_seqs=arguments.sequences,
            use_tqdm_on_load=False,
        )
    for member in handle_of(llm)._front.members.all:
        member.replica.call(script_steps, arguments.step_ms / 1e3).result()
    return llm


def run_whole(llm: LLM, prompts: list[list[int]]) -> None:
    params = SamplingParams(max_tokens=_OUTPUT_TOKENS, ignore_eos=True)
    llm.generate([{"prompt_token_ids": x} for x in prompts], params, use_tqdm=False)


def run_streams(llm: AsyncLLM, prompts: list[list[int]]) -> None:
    kind = RequestOutputKind.DELTA
    params = SamplingParams(max_tokens=_OUTPUT_TOKENS, ignore_eos=True, output_kind=kind)

    async def read(prompt: list[int]) -> None:
        async for _ in llm.generate({"prompt_token_ids": prompt}, params):
            pass

    async def read_all() -> None:
        await asyncio.gather(*map(read, prompts))

    asyncio.run(read_all())


def run_http(llm: AsyncLLM, prompts: list[list[int]]) -> None:
    fields = {"max_tokens": _OUTPUT_TOKENS, "ignore_eos": True, "stream": True}
    bodies = json.dumps([json.dumps({"prompt": x} | fields) for x in prompts])
    with serving(llm) as port:
        subprocess.run(
            [sys.executable, "-c", _CLIENT, str(port)], input=bodies.encode(), check=True
        )


@contextmanager
def serving(llm: AsyncLLM) -> Iterator[int]:
    from jaxllm.server.fleet import Fleet
    from jaxllm.server.process import _Server
    from jaxllm.server.served_model import Model
    from jaxllm.server.settings import Settings

    settings = Settings(disable_uvicorn_access_log=True, disable_log_stats=True)
    server = _Server(Fleet([Model(["m"], handle_of(llm))], 0, settings), settings)
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def measure(llm: Any, run: Any, num_requests: int) -> tuple[float, float]:
    """Microseconds of CPU time for a token, and tokens a second. The first run warms up."""
    costs, rates, rng = [], [], np.random.default_rng(0)
    for _ in range(1 + _NUM_RUNS):
        prompts = rng.integers(200, size=(num_requests, _PROMPT_TOKENS)).tolist()
        before = handle_of(llm).snapshot().stats.generated_tokens
        cpu_s, wall_s = time.process_time(), time.perf_counter()
        run(llm, prompts)
        cpu_s, wall_s = time.process_time() - cpu_s, time.perf_counter() - wall_s
        num_tokens = handle_of(llm).snapshot().stats.generated_tokens - before
        assert num_tokens == num_requests * _OUTPUT_TOKENS
        costs.append(1e6 * cpu_s / num_tokens)
        rates.append(num_tokens / wall_s)
    return statistics.median(costs[1:]), statistics.median(rates[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 2, 8])
    parser.add_argument("--step-ms", type=float, default=8.0)
    parser.add_argument("--sequences", type=int, default=64, help="in each replica")
    arguments = parser.parse_args()
    logger.setLevel("WARNING")
    cases = {
        LLM: {"LLM.generate": run_whole},
        AsyncLLM: {"AsyncLLM, deltas": run_streams, "HTTP streams": run_http},
    }
    print(f"{'':17} replicas  us a token  tokens/s  of the scripted rate")
    for count in arguments.replicas:
        scripted = count * arguments.sequences * 1e3 / arguments.step_ms
        for kind, runs in cases.items():
            llm = start(kind, count, arguments)
            for name, run in runs.items():
                cost, rate = measure(llm, run, count * arguments.sequences)
                print(f"{name:17} {count:8} {cost:11.1f} {rate:9,.0f} {rate / scripted:21.0%}")
            llm.close()


if __name__ == "__main__":
    main()
