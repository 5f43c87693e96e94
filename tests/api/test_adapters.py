"""LoRA adapters through `LLM` and `AsyncLLM`, against PEFT."""

import asyncio
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from jaxllm import (
    AsyncLLM,
    CheckpointError,
    EngineClosedError,
    EngineError,
    InvalidArgumentError,
    LoRARequest,
    SamplingParams,
)
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.requests import adapter_library
from jaxllm.runtime.memory import moves
from tests.support.adapted import remove_all, run
from tests.support.adapters import make_adapter
from tests.support.engine import (
    adapters_in_steps,
    assert_nothing_held,
    handle_of,
    on_engine_thread,
    program_names,
    squeezed,
    stepping_while,
)
from tests.support.helpers import (
    assert_nothing_compiles,
    collect,
    greedy,
    random_prompts,
    tokens_of,
)

pytestmark = pytest.mark.slow

[PROMPT] = random_prompts(40)
POLICY = LoRARequest("policy", 9)
FEW_BUCKETS = {"max_num_seqs": 2, "max_num_batched_tokens": 16}


@pytest.fixture(scope="module")
def engine(adapted):
    with adapted.engine(max_cpu_loras=3) as llm:
        yield llm


@pytest.fixture
def llm(engine):
    yield engine
    assert_nothing_held(engine)
    remove_all(engine)
    engine.reset_prefix_cache()


def counted_reads():
    return mock.patch.object(adapter_library, "read_adapter", wraps=adapter_library.read_adapter)


def test_more_adapters_than_slots_share_steps_with_the_base(llm, adapted):
    prompts, requests = random_prompts(40, 3, 17, 5, 70, 9, 2, 33), adapted.every * 2
    with adapters_in_steps(llm) as counts:
        outputs = run(llm, prompts, requests, greedy(9, prompt_logprobs=2))
    assert [x.lora_request for x in outputs] == requests
    assert max(counts) == 2 + 1
    adapted.assert_right(outputs)


def test_the_adapters_of_the_tests_change_the_answer(llm, adapted):
    assert len({*map(tuple, tokens_of(run(llm, [PROMPT] * 4, adapted.every)))}) == 4


def test_samples_scores_and_preempted_requests_keep_their_adapter(llm, adapted):
    params = SamplingParams(n=2, seed=1, max_tokens=30, logprobs=1, prompt_logprobs=0)
    with squeezed(llm):
        outputs = run(llm, random_prompts(20, 31, 25, 18), adapted.every, params)
    adapted.assert_right(outputs, is_greedy=False)
    scores = run(llm, [PROMPT] * 4, adapted.every, greedy(0, prompt_logprobs=1))
    adapted.assert_right(scores, is_greedy=False)


def test_chats_and_streams_take_an_adapter(llm, adapted):
    request, messages = adapted.requests["ends"], [{"role": "user", "content": "hello"}]
    [output] = llm.chat(messages, greedy(4), False, request)  # vLLM's position
    adapted.assert_right([output], "ends")
    deltas = list(llm.stream_chat(messages, greedy(4), lora_request=request))
    assert [id_ for ids in tokens_of(deltas) for id_ in ids] == output.outputs[0].token_ids
    assert {x.lora_request for x in deltas} == {request}


def test_embeddings_take_an_adapter(llm, adapted):
    outputs = llm.embed([PROMPT] * 4, use_tqdm=False, lora_request=adapted.every)
    for output, oracle in zip(outputs, adapted.oracles.values(), strict=True):
        with torch.no_grad():
            states = oracle(torch.tensor([output.prompt_token_ids]), output_hidden_states=True)
        expected = torch.nn.functional.normalize(states.hidden_states[-1][0, -1], dim=0)
        np.testing.assert_allclose(output.outputs.embedding, expected, atol=1e-4)


def test_cached_pages_follow_the_content_and_not_the_name(llm, adapted, tmp_path):
    def num_cached(request, name, **fields):
        adapted.assert_right(outputs := run(llm, PROMPT | fields, request), name)
        return outputs[0].num_cached_tokens

    plain, dora = adapted.requests["plain"], adapted.requests["dora"]
    own = LoRARequest("own", 7, shutil.copytree(plain.path, tmp_path / "own"))
    assert [num_cached(None, None), num_cached(plain, "plain")] == [0, 0]
    assert num_cached(own, "plain") == 32
    assert num_cached(own, "plain", cache_salt="tenant") == 0
    shutil.copytree(dora.path, own.path, dirs_exist_ok=True)
    assert num_cached(own, "plain") == 32  # as in vLLM, it is not read again unasked
    assert num_cached(replace(own, load_inplace=True), "dora") == 0
    assert num_cached(own, "dora") == 32


def test_an_id_that_comes_with_another_path_is_that_other_adapter(llm, adapted):
    requests = [replace(x, lora_int_id=1) for x in adapted.every[1:]]
    adapted.assert_right(run(llm, [PROMPT] * 3, requests))


def test_a_call_reads_each_adapter_once_and_not_on_the_engines_thread(llm, adapted):
    read, threads = adapter_library.read_adapter, []

    def record(*arguments):
        threads.append(threading.current_thread())
        return read(*arguments)

    requests = [replace(adapted.requests["plain"], load_inplace=True) for _ in range(3)]
    with mock.patch.object(adapter_library, "read_adapter", record):
        run(llm, [PROMPT] * 3, requests)
    assert threads == [threading.current_thread()]


def test_callers_who_come_together_read_an_adapter_once(llm, adapted):
    with counted_reads() as read, ThreadPoolExecutor(4) as threads:
        assert all(threads.map(llm.add_lora, [adapted.requests["plain"]] * 4))
    assert read.call_count == 1


def test_requests_go_on_while_an_adapter_is_read(llm, adapted):
    read, is_reading, may_go_on = adapter_library.read_adapter, threading.Event(), threading.Event()
    llm.add_lora(adapted.requests["plain"])

    def read_slowly(*arguments):
        is_reading.set()
        may_go_on.wait(100)
        return read(*arguments)

    with mock.patch.object(adapter_library, "read_adapter", read_slowly):
        with ThreadPoolExecutor(1) as thread:
            added = thread.submit(llm.add_lora, adapted.requests["dora"])
            is_reading.wait(100)
            outputs = run(llm, [PROMPT] * 2, adapted.every[:2])
            assert not added.done()
            may_go_on.set()
        adapted.assert_right(outputs)


def test_the_host_drops_the_least_recently_used_and_reads_it_again(llm, adapted):
    plain, ends, dora = adapted.every[1:]
    for request in (plain, ends, dora, plain, replace(plain, lora_int_id=4)):
        assert llm.llm_engine.add_lora(request)
    assert llm.llm_engine.list_loras() == {1, 3, 4}
    with counted_reads() as read:
        adapted.assert_right(run(llm, [PROMPT] * 2, [plain, ends]))
    assert read.call_count == 1
    assert [llm.llm_engine.remove_lora(2) for _ in range(2)] == [True, False]


def test_adapters_from_memory_are_never_dropped_and_are_bounded_too(llm, adapted):
    for id_ in (11, 12, 13, 13):
        llm.add_lora(LoRARequest("own", id_), adapted.oracles["dora"])
    with pytest.raises(InvalidArgumentError, match="remove_lora, or raise max_cpu_loras"):
        llm.add_lora(POLICY, adapted.oracles["dora"])
    adapted.assert_right(run(llm, [PROMPT] * 4, adapted.every))
    assert llm.list_loras() == {11, 12, 13}
    with pytest.raises(InvalidArgumentError, match=r"from memory.*load_inplace=True"):
        run(llm, PROMPT, replace(adapted.requests["plain"], lora_int_id=11))
    adapted.assert_right(run(llm, PROMPT, LoRARequest("own", 11)), "dora")


@pytest.mark.parametrize("name", ["ends", "dora"])
def test_device_arrays_may_be_donated_and_their_adapter_evicted(llm, adapted, name):
    llm.add_lora(POLICY, weights := adapted.on_device(name))
    for array in weights[0].values():
        array.delete()
    for _ in range(2):
        adapted.assert_right(run(llm, PROMPT, POLICY), name)
        run(llm, [PROMPT] * 4, adapted.every, greedy(1))
        llm.reset_prefix_cache()


def test_loading_compiles_nothing_after_warm_up(adapted, caplog):
    names = ("plain", "ends", "dora")
    given = [adapted.on_device(name) for name in names]
    with adapted.engine(max_loras=1, **FEW_BUCKETS) as llm:
        llm.warm_up()
        with assert_nothing_compiles(caplog):
            outputs = run(llm, [PROMPT] * 4, adapted.every)
            for name, weights in zip(names, given, strict=True):
                llm.add_lora(request := LoRARequest(name, 9), weights)
                outputs += run(llm, PROMPT, request)
                llm.sleep(1), llm.wake_up()
                outputs += run(llm, PROMPT, request)
    adapted.assert_right(outputs)


def test_a_failed_replacement_keeps_the_adapter_and_queues_nothing(llm, adapted, tmp_path):
    plain = adapted.requests["plain"]
    llm.add_lora(plain)
    make_adapter(adapted.base, tmp_path / "wide", r=9)
    with pytest.raises(InvalidArgumentError, match=r"'plain'.*max_lora_rank"):
        run(llm, [PROMPT] * 2, [None, LoRARequest("plain", 1, tmp_path / "wide", True)])
    with pytest.raises(CheckpointError, match="absent"):
        llm.add_lora(LoRARequest("plain", 1, tmp_path / "absent", load_inplace=True))
    assert not handle_of(llm).snapshot().has_requests
    adapted.assert_right(run(llm, PROMPT, LoRARequest("plain", 1)))


def test_an_adapter_that_the_host_has_no_room_for_is_refused(llm, adapted):
    with mock.patch.object(moves, "available_host_bytes", return_value=1000):
        with pytest.raises(EngineError, match=r"keeping an adapter needs.*max_cpu_loras"):
            llm.add_lora(adapted.requests["plain"])
        assert not llm.list_loras()


def test_a_broken_adapter_fails_only_its_own_requests(llm, adapted):
    tensors, config = adapted.on_device("ends")
    llm.add_lora(POLICY, ({key: x * np.float32("nan") for key, x in tensors.items()}, config))
    broken, *others = run(llm, random_prompts(5, 6, 7), [POLICY, *adapted.every[:2]])
    assert "non-finite" in broken.outputs[0].stop_reason
    adapted.assert_right(others + run(llm, [PROMPT] * 4, adapted.every))


def test_a_snapshot_names_the_adapters_that_run_and_wait(llm, adapted):
    handle, steps = handle_of(llm), iter([True])
    requests = handle.inputs.requests(random_prompts(2, 3, 4, 5), greedy(), streams=False)
    with stepping_while(llm, lambda: next(steps, False)):
        handle.submit(handle.adapters.attach(requests, adapted.every), len).result()
        on_engine_thread(llm).result(), on_engine_thread(llm).result()
        now = handle.snapshot()
        handle.abort([x.id for x in requests]).result()
    assert (now.running_adapters, now.waiting_adapters) == (("ends", "plain"), ("dora",))
    assert handle.snapshot().running_adapters == handle.snapshot().waiting_adapters == ()


def test_with_one_slot_a_replaced_or_removed_adapter_finishes_its_requests(adapted):
    dora, messages = adapted.requests["dora"], [{"role": "user", "content": "a"}]

    async def main(llm):
        await llm.add_lora(POLICY, adapted.oracles["plain"])
        streams, steps = [llm.generate(PROMPT, greedy(), lora_request=POLICY)], iter([True] * 5)
        with stepping_while(llm, lambda: next(steps, False)):
            assert not (await anext(streams[0])).finished
            await llm.add_lora(POLICY, adapted.on_device("ends"))
            streams.append(llm.generate(PROMPT, greedy(), lora_request=POLICY))
            streams.append(llm.chat(messages, greedy(), lora_request=dora))
            assert await llm.remove_lora(9)
            assert await llm.list_loras() == set()
            with pytest.raises(InvalidArgumentError, match="give it to add_lora first"):
                llm.generate(PROMPT, lora_request=POLICY)
        results = await asyncio.gather(*map(collect, streams))
        for outputs, name in zip(results, ("plain", "ends", "dora"), strict=True):
            adapted.assert_right(outputs[-1:], name)
        own, base = [await llm.embed(PROMPT, lora_request=x) for x in (dora, None)]
        assert own.outputs.embedding != base.outputs.embedding
        llm.close()
        with pytest.raises(EngineClosedError):
            await llm.add_lora(dora)

    asyncio.run(main(adapted.engine(engine=AsyncLLM, max_loras=1, **FEW_BUCKETS)))


def test_an_engine_without_enable_lora_says_so_and_has_no_part_of_it(shared_llm, adapted):
    request = adapted.requests["plain"]
    for call in (
        lambda: run(shared_llm, PROMPT, request),
        lambda: shared_llm.embed(PROMPT, lora_request=[request]),
        lambda: shared_llm.add_lora(request),
        lambda: shared_llm.remove_lora(1),
    ):
        with pytest.raises(InvalidArgumentError, match="enable_lora=True"):
            call()
    assert run(shared_llm, [PROMPT], [None])[0].lora_request is None
    assert not [name for name in program_names(shared_llm) if "adapter" in name]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("folder", "lora_request must be a jaxllm.LoRARequest"),
        ([None, None], "2 lora_request for 1 prompts"),
        (POLICY, "none is loaded with lora_int_id=9"),
    ],
)
def test_a_bad_lora_request_is_refused(llm, given, message):
    with pytest.raises(InvalidArgumentError, match=message):
        run(llm, PROMPT, given)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 1), "lora_name"),
        (("a", 0), "lora_int_id"),
        (("a", 1, {}), "add_lora, as weights="),
        (("a", 1, "b", "base"), "load_inplace"),
    ],
)
def test_the_fields_of_a_lora_request_are_checked(arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        LoRARequest(*arguments)


def test_a_lora_request_has_vllms_names_and_equality():
    request = LoRARequest(lora_name="a", lora_int_id=2, lora_path="b", base_model_name="c")
    assert (request.name, request.adapter_id, request.path) == ("a", 2, "b")
    assert {request, LoRARequest("a", 3)} == {request} != {LoRARequest("z", 2, "b")}


@pytest.mark.parametrize(
    "keywords",
    [
        {"max_loras": 0},
        {"max_lora_rank": 513},
        {"max_cpu_loras": 1, "max_loras": 2},
        {"lora_target_modules": "q_proj"},
        {"default_mm_loras": {"image": "a"}},
        {"enable_tower_connector_lora": True},
    ],
)
def test_a_bad_keyword_is_refused_by_name(keywords):
    with pytest.raises(InvalidArgumentError, match=next(iter(keywords))):
        EngineOptions.from_keywords({"enable_lora": True} | keywords)


def test_lora_dtype_must_be_the_models(adapted):
    with pytest.raises(InvalidArgumentError, match=r"lora_dtype.*float32"):
        adapted.engine(lora_dtype=torch.float16)
    adapted.engine(lora_dtype=torch.float32).close()
