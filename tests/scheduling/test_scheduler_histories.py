"""Random histories of arrivals, aborts and failures on tiny pools: all end, and nothing leaks."""

import os
import random
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from jaxllm.engine.scheduling import media
from jaxllm.engine.scheduling.capacity import Capacity, MediaCapacity
from pallas_kernels.window import Window
from tests.support.pretend_device import MAX_CROP_ROWS, PAGE, ROW, Simulation, salted, with_media


def random_capacity(rng):
    """Pools from the very smallest that the memory plan accepts."""
    max_len, max_tokens = rng.choice([9, 40, 41]), rng.choice([3, 7, 16, 64])
    windows = rng.choice([[0], [0], [0, 5], [9], [0, 1, 12], []])
    num_pages = {}
    for size in windows:
        window = Window(size, chunked=size > 0 and rng.random() < 0.4)
        least = Capacity(max_len, 1, max_tokens, PAGE, {}).pages_held(window, max_len)
        num_pages[window] = least + rng.choice([0, 0, 3, 40])
    is_recurrent = not windows or rng.random() < 0.4
    num_snapshots = rng.choice([0, 1, 8]) if is_recurrent else 0
    max_seqs = rng.randint(1, min(6, max_tokens))
    sizes = max_len, max_seqs, max_tokens, PAGE, num_pages, is_recurrent, num_snapshots
    return Capacity(*sizes, num_drafts=rng.choice([0, 0, 2, 5]), max_loras=rng.choice([0, 0, 1, 2]))


class Machine:
    def __init__(self, reached, rng):
        self.reached, self.aborted = reached, set()
        self.device = Simulation(self.capacity(rng), rng.random() < 0.9, rng)
        self.scheduler = self.device.scheduler
        self.priorities = rng.choice([[0], [0, 0, 1], range(-3, 4)])
        self.adapters = [b"", b"a", b"b", b"c"] if self.device.capacity.max_loras else [b""]

    def capacity(self, rng):
        return random_capacity(rng)

    def prompt(self, stem, ending, adapter, rng):
        return salted(stem + ending, adapter)

    def arrive(self, rng):
        """Most prompts go on from the start of an earlier sequence."""
        max_len = self.device.capacity.max_model_len
        earlier, _ = rng.choice([((), 0), *self.device.truth.values()][-5:])
        stem = list(earlier[: rng.randrange(max_len - 1)])
        prompt = stem + rng.choices([0, 1], k=rng.randint(1, min(12, max_len - 1 - len(stem))))
        max_length = rng.randint(len(prompt) + 1, max_len)
        priority, adapter = rng.choice(self.priorities), rng.choice(self.adapters)
        shared = self.prompt(stem, prompt[len(stem) :], adapter, rng)
        for _ in range(rng.choice([1, 1, 3])):
            stop_length = rng.choice([None, rng.randint(len(prompt) + 1, max_length)])
            self.device.add(shared, max_length, stop_length, rng.random() < 0.9, priority, adapter)

    def step(self, count):
        for _ in range(count):
            if self.scheduler.has_work:
                self.device.step()
                self.is_sound()

    def abort(self, rng):
        if live := [x for x in self.device.truth if not x.is_finished]:
            self.aborted.add(victim := rng.choice(live[:8]))
            self.reached["an abort in flight"] += victim.num_computed < victim.num_scheduled
            self.scheduler.finish(victim)

    def compute_nan_and_retry(self, rng):
        if running := self.scheduler.running:
            self.device.broken.add(victim := rng.choice(running))
            self.step(rng.randrange(4))
            retry = self.device.truth[victim][0][: victim.length + rng.randrange(4)]
            self.device.add(
                retry[: victim.max_length - 1], victim.max_length, adapter=victim.adapter
            )

    def reset_prefixes(self):
        self.scheduler.cache.forget_prefixes()

    def update_weights(self):
        self.device.complete_step()
        self.scheduler.preempt_all()
        self.reset_prefixes()
        self.device.version += 1

    def sleep_and_keep(self):
        """Only held pages and the slots in use come back."""
        device, cache = self.device, self.scheduler.cache
        device.complete_step()
        self.reset_prefixes()
        held = {(window, page) for window, pool in cache.pools.items() for page in pool.held_ids()}
        device.rows = {row: x for row, x in device.rows.items() if row[:2] in held}
        device.slots = {slot: device.slots[slot] for slot in cache.used_slots()}

    def traffic(self, rng):
        """Under the other actions alone, the cache would seldom live long enough to fill."""
        for _ in range(12):
            rng.choice([self.arrive] * 4 + [self.abort, self.compute_nan_and_retry])(rng)
            self.step(rng.randrange(8))

    def is_sound(self):
        self.device.assert_nothing_leaks()
        self.device.assert_only_good_state_is_cached()

    def play(self, rng):
        actions = [
            *(partial(x, rng) for x in (self.arrive, self.abort, self.compute_nan_and_retry)),
            *(partial(self.traffic, rng), lambda: self.step(rng.randint(1, 12))),
            *(self.reset_prefixes, self.update_weights, self.sleep_and_keep),
        ]
        for action in rng.choices(actions, k=rng.randint(1, 20)):
            action()
            self.is_sound()
        self.device.drain()
        self.is_sound()
        for sequence, (_, length) in self.device.truth.items():
            assert sequence.is_finished
            if sequence not in self.aborted and sequence not in self.device.broken:
                assert 0 <= sequence.length - length <= self.device.capacity.num_drafts
        capacity = self.device.capacity
        kind = (
            "slots" if capacity.is_recurrent else "windows" if any(capacity.num_pages) else "pages"
        )
        self.reached[f"a hit with {kind}"] += any(x.num_cached_tokens for x in self.device.truth)
        self.reached[f"a preemption with {kind}"] += self.scheduler.num_preemptions
        self.reached[f"a rejected draft with {kind}"] += self.device.num_rejected
        self.reached["an urgent sequence among others"] += self.device.num_overtaken
        self.reached["an evicted adapter"] += self.device.num_adapter_writes > capacity.max_loras
        self.reached += self.device.media_counts


class MachineWithMedia(Machine):
    def capacity(self, rng):
        """The cache of encoder outputs may hold only one crop."""
        size = media.num_blocks(MAX_CROP_ROWS) + rng.choice([0, 0, 2, 20])
        own = MediaCapacity(size, has_whole_spans=rng.random() < 0.5)
        return replace(random_capacity(rng), media=own)

    def prompt(self, stem, ending, adapter, rng):
        ending = [ROW if rng.random() < 0.75 else x for x in ending]
        return with_media(stem + ending, adapter, self.device.capacity, rng)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "share", "num_cases"), [(Machine, 10, 12), (MachineWithMedia, 5, 15)]
)
def test_every_request_ends_with_the_right_tokens_and_nothing_leaks(
    machine, share, num_cases, monkeypatch
):
    monkeypatch.setattr(media, "BLOCK_ROWS", 2)
    reached = Counter()
    # Not by Hypothesis, whose draws change with every constant in the source that it can see.
    for seed in range(share * int(os.environ.get("JAXLLM_HISTORIES", 10))):
        rng = random.Random(seed)
        machine(reached, rng).play(rng)
    assert len(+reached) == num_cases, reached
