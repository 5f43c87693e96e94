"""What HTTP costs against the offline engine, and how long a switch between two models takes.

Other arguments go to the engine: `python benchmarks/server.py MODEL --load-format dummy`.
"""

import argparse
import asyncio
import json
import multiprocessing
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from threading import Thread

import numpy as np

import jaxllm
from jaxllm.cli.flags import add_engine_flags, engine_keywords

RUNS = 3


def make_prompts(arguments, run):
    shape = arguments.streams, arguments.input_len
    return np.random.default_rng(run).integers(256, size=shape).tolist()


def offline_rates(arguments):
    params = jaxllm.SamplingParams(temperature=0, max_tokens=arguments.output_len, ignore_eos=True)
    keywords = engine_keywords(arguments) | {"skip_tokenizer_init": not arguments.tokenizer}
    with jaxllm.LLM(arguments.model, use_tqdm_on_load=False, **keywords) as llm:
        llm.warm_up()
        for run in range(1 + RUNS):
            prompts = [{"prompt_token_ids": ids} for ids in make_prompts(arguments, run)]
            start = time.perf_counter()
            llm.generate(prompts, params, use_tqdm=False)
            yield len(prompts) * arguments.output_len / (time.perf_counter() - start)


def measure_offline(arguments):
    return list(offline_rates(arguments))[1:]


@contextmanager
def server(arguments, engine_flags):
    names = "ab" if arguments.switches else "a"
    command = [sys.executable, "-m", "jaxllm", "serve", *["--model", arguments.model] * len(names)]
    command += ["--served-model-name", *names, "--max-awake-models", "1", "--port", "0"]
    command += ["--warm-up", "--no-use-tqdm-on-load", *engine_flags]
    command += [] if arguments.tokenizer else ["--skip-tokenizer-init"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        log = Thread(target=sys.stderr.writelines, args=(process.stderr,))
        try:
            for line in process.stderr:
                if found := re.search(r"serving on \S+:(\d+)", line):
                    break
            else:
                sys.exit(f"the server did not start: {line}")
            log.start()
            yield int(found[1])
        finally:
            process.terminate()
            if log.is_alive():
                log.join()


async def stream(port, model, prompt, max_tokens):
    """On a bare socket, so that the client costs next to nothing. Returns the tokens generated."""
    body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    body |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
    content = json.dumps(body | {"stream_options": {"include_usage": True}})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = "POST /v1/completions HTTP/1.1\r\nHost: bench\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
    writer.write((head + content).encode())
    reply = (await reader.read()).decode()
    writer.close()
    if not (usage := re.search(r'"completion_tokens":(\d+)', reply)):
        sys.exit(f"a request failed: {reply[-500:]}")
    return int(usage[1])


async def measure_server(arguments, port):
    rates, switches = [], []
    for run in range(1 + RUNS):
        prompts, start = make_prompts(arguments, run), time.perf_counter()
        counts = await asyncio.gather(
            *(stream(port, "a", x, arguments.output_len) for x in prompts)
        )
        rates.append(sum(counts) / (time.perf_counter() - start))
    for switch in range(arguments.switches and 2 + arguments.switches):
        start = time.perf_counter()
        await stream(port, "ba"[switch % 2], list(range(8)), 1)
        switches.append(time.perf_counter() - start)
    return rates[1:], switches[2:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    for name, default in (("--streams", 128), ("--input-len", 128), ("--output-len", 512)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--switches", type=int, default=10, help="0 starts only one model")
    _, engine_flags = parser.parse_known_args()
    add_engine_flags(parser)
    arguments = parser.parse_args()
    # In a process of its own, which then leaves the whole GPU to the server.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        offline = statistics.median(process.submit(measure_offline, arguments).result())
    with server(arguments, engine_flags) as port:
        rates, switches = asyncio.run(measure_server(arguments, port))
    served = statistics.median(rates)
    print(f"offline {offline:,.0f} tokens/s; served {served:,.0f}, or {served / offline:.1%}")
    if switches:
        spread = f"{min(switches):.2f} to {max(switches):.2f}"
        print(f"first token after a switch: {statistics.median(switches):.2f} s ({spread})")


if __name__ == "__main__":
    main()
