"""Random histories of sleeps, pauses, updates, adapters and failures, against fresh engines."""

import os
import queue
import random
import shutil
import zlib
from contextlib import ExitStack, nullcontext
from functools import cache, partial
from pathlib import Path
from tempfile import mkdtemp
from unittest import mock

import jax.numpy as jnp
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from safetensors.torch import save_file

from jaxllm import EngineError, EngineSleepingError, LoRARequest, WeightsMissingError
from jaxllm.engine.requests.delivery import OutputCollector
from jaxllm.runtime.memory import moves
from tests.support.adapted import FIELDS, LORA, run
from tests.support.engine import (
    assert_all_free,
    failing_steps,
    handle_of,
    has_work,
    is_draining,
    on_engine_thread,
    scheduler_of,
    scripted_drafts,
    share_programs,
    sleep_as_on,
    stepping_while,
)
from tests.support.exhaustive import IS_EXHAUSTIVE, in_ci
from tests.support.families import make_variant
from tests.support.helpers import (
    TOLERANCE,
    failing_transfer,
    generate,
    greedy,
    random_prompts,
    small_engine,
    tokens_of,
)
from tests.support.pictures import picture_file
from tests.support.proposers import ALWAYS, NUM_DRAFTS, PROPOSERS, spoil
from tests.support.published import split_experts
from tests.support.seeing import QWEN3_5
from tests.support.towers import save_media_model

pytestmark = pytest.mark.slow

GROUPS = frozenset(range(3))  # of tensors; they cut across fused and stacked arrays
MEMORY = frozenset({"weights", "kv_cache"})
PROMPTS = random_prompts(3, 37, 70)
FAILURES = st.sampled_from([None] * 9 + [0, 3, 11])
RANDOMS = st.integers(0, 2**32).map(random.Random)
FORMS = {"numpy": lambda x: x.numpy(), "jax": lambda x: jnp.asarray(x.numpy()), "file": None}


class World:
    """Two sets of weights, and a fresh engine for any mixture of them."""

    def __init__(self, variant, root, speculates, adapted=None):
        self.speculates, self.adapted, self._draft_programs = speculates, adapted, {}
        self.models, self.root = [make_variant(variant, seed) for seed in (0, 1)], root
        self.engines, self._programs = ExitStack(), {}
        self.fresh_engine = cache(self._fresh_engine)

    def tensors(self, seed_of_group):
        return {
            name: tensor.clone()
            for group, seed in seed_of_group.items()
            for name, tensor in split_experts(self.models[seed].state_dict()).items()
            if zlib.crc32(name.encode()) % len(GROUPS) == group
        }

    def start(self, tensors, speculates=False):
        folder = Path(mkdtemp(dir=self.root))
        self.save_small_files(folder)
        save_file(tensors, folder / "model.safetensors")
        keywords = {"speculative_config": ALWAYS if speculates else None}
        keywords |= LORA | {"max_loras": 1, "max_cpu_loras": 2} if self.adapted else {}
        llm = small_engine(folder, max_num_seqs=2, max_num_batched_tokens=16, **keywords)
        share_programs(llm, self._draft_programs if speculates else self._programs)
        return folder, llm

    def save_small_files(self, folder):
        self.models[0].config.save_pretrained(folder)

    def first_tokens(self, prompt):
        return prompt["prompt_token_ids"]

    def prompt_of(self, token_ids):
        """For tokens that go on from some `first_tokens`."""
        return {"prompt_token_ids": token_ids}

    def _fresh_engine(self, seeds):
        return self.engines.enter_context(self.start(self.tensors(dict(enumerate(seeds))))[1])


class SeeingWorld(World):
    """Two of the prompts have a picture. Each group of tensors has some of the tower's."""

    def __init__(self, root):
        super().__init__("llama", root, False)
        own = [save_media_model(QWEN3_5, root / str(seed), seed) for seed in (0, 1)]
        self.folder, self.models = own[0].folder, [x.reference for x in own]
        self.pad_id = own[0].processor.image_token_id
        for model in self.models:  # so that no answer ends early, or has a placeholder
            model.lm_head.weight.data[257:] = 0
        self.files = {6: picture_file(24, 16), 20: picture_file(32, 40)}  # by their tokens

    def save_small_files(self, folder):
        others = shutil.ignore_patterns("*.safetensors")
        shutil.copytree(self.folder, folder, ignore=others, dirs_exist_ok=True)

    def first_tokens(self, prompt):
        text = [x % 257 for x in prompt["prompt_token_ids"][:30]]
        count = {3: 6, 37: 20, 70: 0}[len(prompt["prompt_token_ids"])]
        return text[:2] + [self.pad_id] * count + text[2:]

    def prompt_of(self, token_ids):
        file = self.files.get(token_ids.count(self.pad_id))
        return {"prompt_token_ids": token_ids, "multi_modal_data": {"image": file}}


class Machine(RuleBasedStateMachine):
    """Steps happen only in `step` and `finish`, so every other rule meets requests in flight."""

    def __init__(self, world):
        super().__init__()
        self.world = world
        self.folder, self.llm = world.start(world.models[0].state_dict(), world.speculates)
        self.handle = handle_of(self.llm)
        self.seeds = [0] * len(GROUPS)
        self.seeds_of_version = {"default": tuple(self.seeds)}
        self.in_memory, self.in_origin, self.on_disk = set(GROUPS), set(GROUPS), set()
        self.asleep, self.is_spoilt = set(), False
        self.is_paused, self.keeps_state, self.kept_versions = False, False, set()
        self.requests, self.inbox = {}, queue.SimpleQueue()
        self.steps_left, self.is_integrated, self.patches = 0, False, ExitStack()
        self.patches.enter_context(stepping_while(self.llm, self.may_step))

    def may_step(self):
        may_step = self.steps_left or is_draining(self.llm) or self.in_memory != GROUPS
        if may_step:
            self.steps_left = max(0, self.steps_left - 1)
        return may_step

    @initialize(device=st.sampled_from(["cpu", "discrete", "integrated"]), rng=RANDOMS)
    def begin(self, device, rng):
        sleep_as_on(self.llm, device)
        self.is_integrated = device == "integrated"
        if self.world.speculates:
            self.patches.enter_context(scripted_drafts(self.llm, partial(self.drafts, rng)))
        for _ in range(4):
            self.training_round(rng)

    def drafts(self, rng, prompt, _, output_ids, num_unread):
        fresh = self.world.fresh_engine(self.seeds_of_version[self.llm.get_weight_version()])
        params = greedy(num_unread + NUM_DRAFTS, ignore_eos=True)
        [right] = tokens_of(generate(fresh, {"prompt_token_ids": prompt + output_ids}, params))
        return spoil(right[num_unread:], rng.choice(PROPOSERS), rng)

    @rule(prompt=st.sampled_from(PROMPTS), num_steps=st.integers(0, 6))
    def generate(self, prompt, num_steps):
        request = self.request(prompt)
        error = self.handle.submit([request], self.inbox.put).exception()
        if not self.is_paused and (self.asleep or self.in_memory != GROUPS):
            assert isinstance(error, EngineSleepingError if self.asleep else WeightsMissingError)
            return
        assert error is None
        self.requests[request.id] = OutputCollector(request), self.llm.get_weight_version()
        self.step(num_steps)

    def request(self, prompt):
        prompt = self.world.prompt_of(self.world.first_tokens(prompt))
        return self.handle.inputs.requests(prompt, greedy(8, logprobs=0), streams=False)[0]

    def adapter_of(self, output):
        return None

    @precondition(lambda self: self.requests)
    @rule(num_steps=st.sampled_from([1, 3, 1000]))
    def step(self, num_steps):
        self.steps_left = num_steps
        while self.steps_left and has_work(self.llm):
            on_engine_thread(self.llm).result()
        on_engine_thread(self.llm).result()
        self.steps_left = 0
        self.check_outputs()

    @precondition(lambda self: self.requests)
    @rule()
    def abort(self):
        self.handle.abort([min(self.requests)]).result()
        self.check_outputs(may_abort=True)

    @precondition(lambda self: self.requests and not (self.asleep or self.is_paused))
    @rule()
    def fail_a_step(self):
        with failing_steps(self.llm, RuntimeError("injected")):
            self.step(2)

    @rule(
        level=st.integers(0, 2),
        mode=st.sampled_from(["abort", "wait", "keep", "keep"]),
        is_host_full=st.sampled_from([False] * 5 + [True]),
    )
    def sleep(self, level, mode, is_host_full):
        at_risk = self.in_origin - self.on_disk if self.is_spoilt and level == 2 else set()
        with mock.patch.object(
            moves, "available_host_bytes", return_value=2**40 * (not is_host_full)
        ):
            error = self.handle.sleep(level, mode).exception()
        self.check_outputs(may_abort=mode == "abort" and not error)
        if error:
            assert (
                at_risk if isinstance(error, WeightsMissingError) else is_host_full and level == 1
            )
            return
        assert not at_risk & self.in_memory
        assert mode == "keep" or (mode == "wait" and self.is_stopped) or not self.requests
        self.asleep = set(MEMORY)
        self.in_memory = set() if level == 2 else self.in_memory

    @rule(mode=st.sampled_from(["abort", "wait", "keep", "keep"]), clears_cache=st.booleans())
    def pause(self, mode, clears_cache):
        self.handle.pause(mode, clears_cache).result()
        self.check_outputs(may_abort=mode == "abort")
        assert mode == "keep" or (mode == "wait" and self.is_stopped) or not self.requests
        self.is_paused, self.keeps_state = True, not clears_cache

    @rule()
    def resume(self):
        self.llm.resume_generation()
        self.is_paused = self.keeps_state = False

    @rule(tags=st.sampled_from([MEMORY] * 3 + [{"weights"}, {"kv_cache"}]), failure=FAILURES)
    def wake(self, tags, failure):
        if not self.attempt(partial(self.llm.wake_up, tags), failure):
            return
        self.asleep -= tags
        if "weights" in tags:
            self.in_memory |= self.readable()

    @rule(
        groups=st.one_of(st.just(GROUPS), st.sets(st.sampled_from(sorted(GROUPS)), min_size=1)),
        seed=st.integers(0, 1),
        form=st.sampled_from(list(FORMS)),
        failure=FAILURES,
    )
    def update(self, groups, seed, form, failure):
        tensors = self.world.tensors(dict.fromkeys(groups, seed))
        if form == "file":
            save_file(tensors, update := Path(mkdtemp(dir=self.folder)) / "update.safetensors")
        else:
            update = {name: FORMS[form](tensor) for name, tensor in tensors.items()}
        if self.keeps_state:
            self.kept_versions.add(self.llm.get_weight_version())
        succeeded = self.attempt(partial(self.llm.update_weights, update), failure)
        for place in (self.in_memory, self.in_origin, self.on_disk):
            place -= groups
        if succeeded:
            self.seeds = [seed if group in groups else old for group, old in enumerate(self.seeds)]
            self.seeds_of_version[self.llm.get_weight_version()] = tuple(self.seeds)
            self.in_memory |= groups
            self.on_disk |= groups if form == "file" else set()

    @precondition(lambda self: self.on_disk != GROUPS and self.in_origin != GROUPS)
    @rule()
    def save(self):
        error = self.handle.save_checkpoint(self.folder / "saved").exception()
        if self.in_memory | self.readable() == GROUPS:
            assert error is None
            self.on_disk = set(GROUPS)
        else:
            assert isinstance(error, WeightsMissingError)

    @precondition(lambda self: not self.is_spoilt and self.in_origin != GROUPS)
    @precondition(lambda self: not (self.asleep and self.is_integrated))
    @rule()
    def overwrite_the_first_checkpoint(self):
        save_file(self.world.models[1].state_dict(), self.folder / "other")
        os.replace(self.folder / "other", self.folder / "model.safetensors")
        self.is_spoilt = True

    @rule(rng=RANDOMS)
    def training_round(self, rng):
        """The other rules alone would seldom get a request through a whole sleep or update."""
        prompt = rng.choice(PROMPTS)
        self.make_usable()
        self.generate(prompt, rng.randrange(2, 8))
        actions = [
            partial(self.sleep, rng.choice([0, 1, 1, 2]), "keep", False),
            partial(
                self.update, {rng.choice([*GROUPS])}, rng.randrange(2), rng.choice([*FORMS]), None
            ),
        ]
        if rng.random() < 0.5:
            self.pause("keep", clears_cache=rng.random() < 0.2)
        for action in rng.sample(actions, rng.choice([1, 2])):
            action()
        self.make_usable()
        self.generate(prompt, 1000)

    @invariant()
    def agrees_on_being_asleep(self):
        assert self.llm.is_sleeping() == bool(self.asleep)
        assert self.llm.is_paused() == self.is_paused
        while not self.asleep and self.in_memory != GROUPS and has_work(self.llm):
            on_engine_thread(self.llm).result()
        on_engine_thread(self.llm).result()
        self.check_outputs()

    def teardown(self):
        try:
            self.make_usable()
            self.generate(PROMPTS[2], 1000)
            assert not self.requests
            assert_all_free(scheduler_of(self.llm))
        finally:
            share_programs(self.llm, {})  # closing would clear the shared ones
            self.llm.close()
            self.patches.close()
            shutil.rmtree(self.folder)

    def make_usable(self):
        self.wake(MEMORY, None)
        self.agrees_on_being_asleep()
        for group in GROUPS - self.in_memory:
            self.update({group}, self.seeds[group], "numpy", None)
        self.resume()

    @property
    def is_stopped(self):
        return self.asleep or self.is_paused

    def readable(self):
        return self.on_disk | (set() if self.is_spoilt else self.in_origin)

    def attempt(self, action, failure):
        try:
            with nullcontext() if failure is None else failing_transfer(failure):
                action()
        except EngineError as error:
            if "out of memory" not in str(error):
                raise
            return False
        return True

    def check_outputs(self, may_abort=False):
        while not self.inbox.empty():
            deltas = self.inbox.get()
            if isinstance(deltas, EngineError):
                is_missing = isinstance(deltas, WeightsMissingError) and self.in_memory != GROUPS
                assert is_missing or "injected" in str(deltas)
                self.requests.clear()
                continue
            for delta in deltas:
                collector, first_version = self.requests.pop(delta.request_id)
                collector.add(delta)
                self.check(collector.output(), first_version, may_abort)

    def check(self, output, first_version, may_abort):
        [sample], versions = output.outputs, list(self.seeds_of_version)
        assert sample.finish_reason == "length" or (may_abort and sample.finish_reason == "abort")
        order = [first_version, *(span.version for span in sample.weight_versions)]
        assert order == sorted(order, key=versions.index)
        whole, checked = self.world.prompt_of(output.prompt_token_ids + sample.token_ids), []
        for span in sample.weight_versions:
            if span.kept_from:  # no fresh engine has such state; test_pause.py has an oracle
                assert span.kept_from in self.kept_versions
                assert versions.index(span.kept_from) < versions.index(span.version)
                checked += range(span.start, span.end)
                continue
            fresh = self.world.fresh_engine(self.seeds_of_version[span.version])
            [scored] = run(fresh, whole, self.adapter_of(output), greedy(1, prompt_logprobs=1))
            for index in range(span.start, span.end):
                token_id = sample.token_ids[index]
                expected = scored.prompt_logprobs[len(output.prompt_token_ids) + index]
                best = max(entry.logprob for entry in expected.values())
                assert expected[token_id].logprob == pytest.approx(best, abs=TOLERANCE)
                assert sample.logprobs[index][token_id].logprob == pytest.approx(
                    best, abs=TOLERANCE
                )
                checked.append(index)
        assert checked == list(range(len(sample.token_ids)))


class MachineWithAdapters(Machine):
    """Two ids take turns in one slot, and their contents change under running requests."""

    def __init__(self, world):
        super().__init__(world)
        self.contents, self.content_of_request, self.rng = {}, {}, random.Random(0)

    @rule(id_=st.integers(1, 2), name=st.sampled_from(list(FIELDS)), form=st.integers(0, 2))
    def load(self, id_, name, form):
        adapted = self.world.adapted
        if form:
            weights = adapted.on_device(name) if form == 1 else adapted.oracles[name]
            self.llm.add_lora(LoRARequest("own", id_), weights)
            for array in weights[0].values() if form == 1 else ():
                array.delete()
        else:
            self.llm.add_lora(LoRARequest("own", id_, adapted.requests[name].path, True))
        self.contents[id_] = name

    @rule(id_=st.integers(1, 2))
    def remove(self, id_):
        assert self.llm.remove_lora(id_) == bool(self.contents.pop(id_, None))

    @invariant()
    def agrees_on_its_adapters(self):
        assert self.llm.list_loras() == self.contents.keys()

    def request(self, prompt):
        rng, request = self.rng, super().request(prompt)
        if rng.random() < 0.4:
            self.load(rng.randint(1, 2), rng.choice([*FIELDS]), rng.randrange(3))
        id_ = rng.choice([None, *self.contents, *self.contents])
        self.content_of_request[str(request.id)] = self.contents.get(id_)
        return self.handle.adapters.attach([request], id_ and LoRARequest("own", id_))[0]

    def adapter_of(self, output):
        return self.world.adapted.requests[self.content_of_request[output.request_id]]


def play(machine, world, num_histories):
    options = settings(
        max_examples=int(os.environ.get("JAXLLM_HISTORIES", num_histories)),
        stateful_step_count=30,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    with world.engines:
        run_state_machine_as_test(partial(machine, world), settings=options)


def test_every_output_is_from_the_adapter_that_its_id_had_at_the_start(adapted, tmp_path):
    play(MachineWithAdapters, World("llama", tmp_path, False, adapted), 3)


def test_every_output_about_a_picture_is_a_fresh_engines(tmp_path):
    play(Machine, SeeingWorld(tmp_path), 10 if IS_EXHAUSTIVE else 1)


@pytest.mark.parametrize(
    ("variant", "speculates"), in_ci([("qwen3_next", False), ("qwen3_5", True)], [("llama", False)])
)
def test_every_output_is_a_fresh_engines_or_a_named_error(variant, speculates, tmp_path):
    """In CI, a dense model plays these rules in the test of adapters."""
    count = 10 if IS_EXHAUSTIVE else 3
    play(Machine, World(variant, tmp_path, speculates), count)
