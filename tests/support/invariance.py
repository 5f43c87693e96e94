"""Runs the same requests under random schedules, and says where their bits differ.

Scripts in subprocesses import this too, so it must not import torch.
"""

import os
import pickle
import random
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from jaxllm import LLM, SamplingParams
from jaxllm.layers.attention import Attention
from jaxllm.layers.experts import Experts
from jaxllm.layers.linear import Matrix
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.proposer import NO_DRAFT
from jaxllm.layers.recurrent import CausalConv
from pallas_kernels import paged_attention, recurrence
from tests.support.engine import (
    after_each_step,
    capacity_of,
    cutting_chunks_at,
    handle_of,
    interrupted,
    only_buckets,
    poison_state,
    preempt_within_step,
    recorded_operations,
    scripted_drafts,
    stats_of,
    wait_until_idle,
)

NUM_DRAFTS = 3
DRAFTS = {"method": "ngram", "num_speculative_tokens": NUM_DRAFTS}
DRAFTS |= {"num_speculative_tokens_per_batch_size": [[1, 512, NUM_DRAFTS]]}
SCHEDULES = ("together", "chunked", "prefix hits", "preempted", "slept", "scored")
_OPERATIONS = (
    *((RMSNorm, "__call__"), (Matrix, "_multiply"), (Attention, "__call__")),
    *((paged_attention, "paged_attention"), (CausalConv, "__call__"), (recurrence, "recur")),
    (Experts, "__call__"),
)


class Case(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    adapter: Any = None


def random_cases(lengths, max_tokens, vocab_size, settings=({},), adapters=(None,), seed=0):
    rng = random.Random(seed)
    return [
        Case(
            rng.choices(range(vocab_size), k=length),
            SamplingParams(
                **{"max_tokens": max_tokens, "ignore_eos": True, "seed": index, "logprobs": 5}
                | {"temperature": 1.0, **settings[index % len(settings)]}
            ),
            adapters[index % len(adapters)],
        )
        for index, length in enumerate(lengths)
    ]


def run(llm, cases):
    prompts, params, keywords = _arguments(cases)
    return llm.generate(prompts, params, use_tqdm=False, **keywords)


def bits_of(output):
    """For each generated token, its id and all that was reported with it."""
    sample = output.outputs[0]
    return list(zip(sample.token_ids, map(_exactly, sample.logprobs), strict=True))


class Trial:
    """Each case runs alone at first. `buckets` are the sizes of steps, by sequences and tokens."""

    def __init__(self, llm, cases, buckets):
        self.llm, self.cases, self.buckets = llm, cases, buckets
        poison_state(llm)
        self.alone = self.one_by_one()

    def one_by_one(self):
        self.llm.reset_prefix_cache()
        with only_buckets(self.llm, *self.buckets):
            return [bits_of(run(self.llm, [case])[0]) for case in self.cases]

    def differences(self, schedules=SCHEDULES, seed=0):
        """A line for each schedule under which some case gave other bits than alone."""
        rng, found = random.Random(seed), {}
        for name in schedules:
            self.llm.reset_prefix_cache()
            order = rng.sample(range(len(self.cases)), len(self.cases))
            # Without the smaller buckets, as while they are compiling.
            buckets = [sizes[rng.randrange(len(sizes)) :] for sizes in self.buckets]
            with only_buckets(self.llm, *buckets):
                results = self._score(order) if name == "scored" else self._play(name, order, rng)
            found[f"{name} in {buckets}"] = self._compare(dict(zip(order, results, strict=True)))
        return [f"{name}: {text}" for name, text in found.items() if text]

    def differences_in(self, other, buckets):
        """Those of another engine, which runs all the cases at once."""
        with only_buckets(other, *buckets):
            return self._compare(dict(enumerate(map(bits_of, run(other, self.cases)))))

    def differences_in_another_process(self, model, **keywords):
        """It compiles for itself, and gets the option from vLLM's variable."""
        settings = {"VLLM_BATCH_INVARIANT": "1", "JAX_ENABLE_COMPILATION_CACHE": "false"}
        with tempfile.NamedTemporaryFile() as results:
            job = pickle.dumps((model, keywords, self.cases, results.name))
            command = [sys.executable, "-m", __name__]
            subprocess.run(command, input=job, env=os.environ | settings, check=True, timeout=280)
            return self._compare(dict(enumerate(pickle.load(results))))

    def differences_with_drafts(self, other, buckets, seed=0):
        """Those of an engine that has `DRAFTS`. A quarter of its drafts are wrong or missing."""
        rng, pairs = random.Random(seed), zip(self.cases, self.alone, strict=True)
        texts = {tuple(case.prompt): [id_ for id_, _ in bits] for case, bits in pairs}

        def script(prompt, _, output_ids, num_unread):
            right = [*texts[tuple(prompt)][len(output_ids) + num_unread :], *[0] * NUM_DRAFTS]
            return [rng.choices([x, 1, NO_DRAFT], [6, 1, 1])[0] for x in right[:NUM_DRAFTS]]

        with scripted_drafts(other, script):
            found = self.differences_in(other, buckets)
        stats = stats_of(other)
        assert found or 0 < stats.accepted_by_position.total() < stats.num_draft_tokens
        return found

    def first_operation_that_differs(self):
        """Results then leave the device, which may hide a fault that needs XLA's fusion."""
        with recorded_operations(self.llm, _OPERATIONS) as seen:
            self.one_by_one()
            self.llm.reset_prefix_cache()
            with only_buckets(self.llm, *(sizes[-1:] for sizes in self.buckets)):
                run(self.llm, self.cases)
                self._score(range(len(self.cases)))
        for label, hashes in seen.items():
            if places := sorted(key for key, own in hashes.items() if len(own) > 1):
                return f"{label}, for {len(places)} of {len(hashes)} (case, position): {places[:8]}"
        return None

    def _play(self, name, order, rng):
        llm, cases = self.llm, [self.cases[index] for index in order]
        max_tokens, longest = cases[0].params.max_tokens, max(len(x.prompt) for x in cases)
        step = rng.randrange(max_tokens // 2, max_tokens)
        if name == "slept":
            prompts, params, keywords = _arguments(cases)
            sleep = partial(handle_of(llm).sleep, rng.choice([1, 2]), "keep")
            with interrupted(llm, prompts, params, step, sleep, **keywords) as (outputs, asleep):
                asleep.result()
                llm.wake_up()
                return list(map(bits_of, outputs.result()))
        with ExitStack() as during:
            if name == "chunked":
                during.enter_context(cutting_chunks_at(llm, rng.sample(range(longest), 6)))
            elif name == "preempted":
                preempt = partial(preempt_within_step, llm)
                during.enter_context(after_each_step(llm, lambda n: n == step and preempt()))
            elif name == "prefix hits":
                run(llm, [x._replace(params=replace(x.params, max_tokens=1)) for x in cases])
            outputs = run(llm, cases)
            wait_until_idle(llm)
        if name == "prefix hits" and longest > 2 * capacity_of(llm).page_size:
            assert any(output.num_cached_tokens for output in outputs)
        return list(map(bits_of, outputs))

    def _score(self, order):
        """Each case's whole text is a prompt. Only for raw log-probabilities of the likeliest."""
        texts = [[id_ for id_, _ in self.alone[index]] for index in order]
        cases = [self.cases[index] for index in order]
        scored = [
            x._replace(
                prompt=x.prompt + text,
                params=replace(x.params, max_tokens=1, prompt_logprobs=x.params.logprobs),
            )
            for x, text in zip(cases, texts, strict=True)
        ]
        return [
            list(zip(text, map(_exactly, output.prompt_logprobs[-len(text) :]), strict=True))
            for text, output in zip(texts, run(self.llm, scored), strict=True)
        ]

    def _compare(self, by_case):
        lines = []
        for index, bits in sorted(by_case.items()):
            pairs = enumerate(zip(self.alone[index], bits, strict=True))
            if wrong := [number for number, (expected, actual) in pairs if expected != actual]:
                length = len(self.cases[index].prompt)
                lines.append(f"{len(wrong)} tokens from {length}+{wrong[0]} in case {index}")
        return "; ".join(lines[:6] + [f"and {len(lines) - 6} more cases"] * (len(lines) > 6))


def _arguments(cases):
    prompts, params, adapters = map(list, zip(*cases, strict=True))
    keywords = {"lora_request": adapters} if any(adapters) else {}
    return [{"prompt_token_ids": x} for x in prompts], params, keywords


def _exactly(entries):
    return {id_: (entry.logprob.hex(), entry.rank) for id_, entry in entries.items()}


def _main():
    model, keywords, cases, path = pickle.load(sys.stdin.buffer)
    with LLM(model, skip_tokenizer_init=True, use_tqdm_on_load=False, **keywords) as llm:
        own = capacity_of(llm)
        with only_buckets(llm, [own.max_num_seqs], [own.max_num_batched_tokens]):
            Path(path).write_bytes(pickle.dumps(list(map(bits_of, run(llm, cases)))))


if __name__ == "__main__":
    _main()
