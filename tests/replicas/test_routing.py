"""The choice of a replica, and of each replica's devices."""

import random
from collections import Counter

import pytest

from jaxllm import InvalidArgumentError
from jaxllm.engine.options import EngineOptions
from jaxllm.replicas.backends.placement import share_out
from jaxllm.replicas.routing import Router

PAGE = 16


class Traffic:
    def __init__(self, num_replicas=8, num_pages=10_000, max_num_seqs=256, seed=0):
        self.router, self.rng = (
            Router(num_replicas, PAGE, num_pages, max_num_seqs),
            random.Random(seed),
        )
        self.all = range(num_replicas)

    def tokens(self, count):
        return self.rng.choices(range(1000), k=count)

    def send(self, tokens, n=1, salts=(), among=None):
        index = self.router.route(tokens, salts, among or self.all)
        self.router.loads[index] += n
        return index

    def finish_all(self):
        self.router.loads[:] = [0] * len(self.all)


@pytest.mark.parametrize("seed", range(5))
def test_groups_of_equal_prompts_stay_together_and_the_load_is_even(seed):
    traffic = Traffic(seed=seed)
    system = traffic.tokens(100)
    for _ in range(64):
        prompt = system + traffic.tokens(traffic.rng.randrange(200, 400))
        assert len({traffic.send(prompt) for _ in range(8)}) == 1
    assert max(traffic.router.loads) - min(traffic.router.loads) <= 16


@pytest.mark.parametrize("seed", range(5))
def test_agents_return_to_their_replicas_in_any_order(seed):
    traffic = Traffic(seed=seed)
    histories = [traffic.tokens(300) for _ in range(64)]
    homes = list(map(traffic.send, histories))
    assert set(Counter(homes).values()) == {8}
    for _ in range(5):
        traffic.finish_all()
        for agent in traffic.rng.sample(range(64), 64):
            histories[agent] += traffic.tokens(traffic.rng.randrange(1, 100))
            assert traffic.send(histories[agent]) == homes[agent]


def test_agents_are_told_apart_by_their_pictures_and_stay_when_they_add_one():
    traffic = Traffic()
    tokens, histories = traffic.tokens(1500), [[] for _ in range(16)]
    homes = {}
    for turn in range(5):
        traffic.finish_all()
        for agent in traffic.rng.sample(range(16), 16):
            histories[agent].append((300 * turn + 20, traffic.rng.randbytes(32)))
            index = traffic.send(tokens[: 300 * (turn + 1)], salts=tuple(histories[agent]))
            assert index == homes.setdefault(agent, index)
    assert len(set(homes.values())) == 8


def test_a_templates_first_page_does_not_draw_every_prompt():
    traffic = Traffic()
    template = traffic.tokens(20)
    assert set(Counter(traffic.send(template + traffic.tokens(500)) for _ in range(64))) == {
        *range(8)
    }
    assert max(traffic.router.loads) - min(traffic.router.loads) <= 1


def test_one_prompt_many_times_over_spreads_to_all():
    traffic = Traffic()
    prompt = traffic.tokens(500)
    counts = Counter(traffic.send(prompt) for _ in range(800))
    assert set(counts.values()) == {100}


def test_a_full_replica_is_passed_over_while_another_has_room():
    traffic = Traffic(2, max_num_seqs=4)
    prompt = traffic.tokens(500)
    assert [traffic.send(prompt) for _ in range(8)] == [0] * 4 + [1] * 4


@pytest.mark.parametrize("change", ["none", "salt", "forget", "evicted", "down", "no cache"])
def test_a_prefix_counts_only_where_it_can_be_reused(change):
    traffic = Traffic(2, num_pages=0 if change == "no cache" else 40)
    prompt = traffic.tokens(10 * PAGE + 1)
    assert traffic.send(prompt) == 0
    if change == "forget":
        traffic.router.forget(0)
    if change == "evicted":
        traffic.send(traffic.tokens(40 * PAGE + 1), among=[0])
    salts, among = ((0, b"x"),) * (change == "salt"), [1] * (change == "down")
    assert traffic.send(prompt, salts=salts, among=among) == (change != "none")


def test_idle_replicas_take_turns():
    traffic = Traffic(3)
    assert [traffic.send(traffic.tokens(5), n=0) for _ in range(6)] == [0, 1, 2] * 2


def groups(devices, size, **keywords):
    return share_out(devices, size, EngineOptions(**keywords), "this machine", "Advice")


def test_each_replica_gets_neighbouring_devices_of_its_own():
    assert groups("abcde", 2, data_parallel_size=2) == [["a", "b"], ["c", "d"]]


def test_replicas_share_a_device_only_if_their_shares_fit():
    assert groups("ab", 1, data_parallel_size=3, gpu_memory_utilization=0.5) == [
        ["a"],
        ["b"],
        ["a"],
    ]
    for share in (None, 0.51):
        with pytest.raises(
            InvalidArgumentError, match="needs 3 devices of this machine, which has 2"
        ):
            groups("ab", 1, data_parallel_size=3, gpu_memory_utilization=share)
