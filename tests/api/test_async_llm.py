import asyncio
from dataclasses import replace

import pytest
from safetensors.numpy import load_file

from jaxllm import (
    AsyncLLM,
    EngineSleepingError,
    InvalidArgumentError,
    RequestOutputKind,
    SamplingParams,
)
from tests.support.engine import (
    assert_nothing_held,
    blocked,
    generated_counts,
    handle_of,
    stats_of,
    stream_request,
    tracks_requests,
)
from tests.support.helpers import collect, generate, small_engine

SEEDED = SamplingParams(seed=3, n=2, logprobs=1, ignore_eos=True)
# Far more than can finish before the test has aborted it.
ENDLESS = SamplingParams(n=50, max_tokens=None, ignore_eos=True)


@pytest.fixture(scope="module")
def shared_llm(tiny_folder):
    llm = small_engine(tiny_folder, engine=AsyncLLM)
    yield llm
    llm.close()


@pytest.fixture
def llm(shared_llm):
    yield shared_llm
    assert_nothing_held(shared_llm)
    assert not tracks_requests(shared_llm)


def test_every_output_kind_agrees_with_the_blocking_api(llm, tiny_folder):
    with small_engine(tiny_folder) as blocking:
        expected = generate(blocking, "abc", SEEDED)[0].outputs

    def run(kind):
        return asyncio.run(collect(llm.generate("abc", replace(SEEDED, output_kind=kind), "name")))

    cumulative, deltas, [final] = map(run, RequestOutputKind)
    assert cumulative[-1].outputs == final.outputs == expected
    assert [len(output.outputs[0].token_ids) for output in cumulative[:3]] == [1, 2, 3]
    assert (final.request_id, final.finished, cumulative[0].finished) == ("name", True, False)
    for sample in expected:
        own = [
            delta for output in deltas for delta in output.outputs if delta.index == sample.index
        ]
        assert "".join(delta.text for delta in own) == sample.text


def test_concurrent_chats_with_one_id_stay_apart(llm):
    async def answer(text):
        params = SamplingParams(temperature=0, ignore_eos=True)
        outputs = await collect(llm.chat([{"role": "user", "content": text}], params, "same"))
        return outputs[-1].outputs[0].token_ids

    async def main():
        together = await asyncio.gather(*map(answer, "abcdefg"))
        assert together == [await answer(text) for text in "abcdefg"]

    asyncio.run(main())


def test_abort_ends_the_stream_and_spares_a_new_request_with_its_id(llm):
    async def main():
        old = llm.generate("a", ENDLESS, "x")
        await anext(old)
        await llm.abort("x")
        await llm.abort(["unknown"])
        new, aborted = await collect(llm.generate("a", SEEDED, "x")), await collect(old)
        assert [sample.finish_reason for sample in new[-1].outputs] == ["length"] * 2
        assert (aborted[-1].finished, aborted[-1].outputs[-1].finish_reason) == (True, "abort")

    asyncio.run(main())


@pytest.mark.parametrize("delay_s", [0, 0.05])
def test_cancelling_frees_the_request(llm, delay_s):
    async def main():
        task = asyncio.create_task(collect(llm.generate("a" * 300, ENDLESS)))
        await asyncio.sleep(delay_s)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await llm.reset_prefix_cache()  # commands run in order, so the abort is done
        assert not generated_counts(llm)

    asyncio.run(main())


def test_sleep_and_wake(llm):
    async def main():
        before = await collect(llm.generate("abc", SEEDED))
        await llm.sleep(2)
        assert await llm.is_sleeping()
        with pytest.raises(EngineSleepingError):
            await collect(llm.generate("abc", SEEDED))
        await llm.wake_up()
        assert (await collect(llm.generate("abc", SEEDED)))[-1].outputs == before[-1].outputs

    asyncio.run(main())


def test_a_stream_lives_through_sleep_an_update_and_a_save(llm, tiny_folder, tmp_path):
    async def main():
        params = SamplingParams(seed=5, max_tokens=400, ignore_eos=True)
        expected = (await collect(llm.generate("abc", params)))[-1].outputs[0]
        stream = llm.generate("abc", params)
        await anext(stream)
        assert (await llm.sleep(1, mode="keep")).is_sleeping
        assert not await llm.wake_up(["weights"])
        assert await llm.update_weights(tiny_folder, weight_version="same") == "same"
        await llm.save_checkpoint(tmp_path)
        assert await llm.wake_up(["kv_cache"])
        assert (await collect(stream))[-1].outputs[0].token_ids == expected.token_ids
        assert await llm.get_weight_version() == "same"
        assert (tmp_path / "jaxllm.json").exists()

    asyncio.run(main())


def test_updates_keep_their_order_and_one_that_is_given_up_never_runs(llm, tiny_folder):
    async def main():
        arrays = load_file(tiny_folder / "model.safetensors")
        await asyncio.gather(
            llm.update_weights(tiny_folder, weight_version="first"),
            llm.update_weights(arrays, weight_version="second"),
        )
        with blocked(llm), pytest.raises(TimeoutError):
            await asyncio.wait_for(llm.update_weights(arrays, weight_version="late"), 0.2)
        await llm.wake_up()
        assert await llm.get_weight_version() == "second"

    asyncio.run(main())


def test_bad_input_is_refused_before_the_stream_starts(llm):
    with pytest.raises(InvalidArgumentError, match="a prompt must be"):
        llm.generate(["a", "b"])


@pytest.mark.slow
def test_many_paced_streams_take_turns_and_a_pause_holds_no_token_back(tiny_folder, monkeypatch):
    monkeypatch.setattr("jaxllm.engine.requests.delivery._MIN_TURNS_IN_STEP", 1)
    monkeypatch.setattr("jaxllm.engine.requests.delivery._ROUND_S", 1e9)
    prompts, params = ["ab", "cd", "ef", "gh"], replace(SEEDED, n=1, max_tokens=300)

    async def run(llm):
        received = [[] for _ in prompts]

        async def read(stream, into):
            async for output in stream:
                into.extend(output.outputs)

        def count_tokens():
            return sum(len(piece.token_ids) for pieces in received for piece in pieces)

        deltas = replace(params, output_kind=RequestOutputKind.DELTA)
        requests = handle_of(llm).inputs.requests(prompts, deltas, streams=True)
        streams = [stream_request(llm, replace(request, is_paced=True)) for request in requests]
        reading = asyncio.gather(*map(read, streams, received))
        while count_tokens() < 40:
            await asyncio.sleep(0)
        await llm.sleep(0, "keep")
        await asyncio.sleep(0.01)
        assert count_tokens() == stats_of(llm).generated_tokens
        await llm.wake_up()
        await reading
        return received, [(await collect(llm.generate(x, params)))[-1].outputs[0] for x in prompts]

    llm = small_engine(tiny_folder, engine=AsyncLLM)
    received, expected = asyncio.run(run(llm))
    llm.close()
    for pieces, whole in zip(received, expected, strict=True):
        assert len(pieces) < 300 / 2
        assert [id_ for piece in pieces for id_ in piece.token_ids] == whole.token_ids
        assert "".join(piece.text for piece in pieces) == whole.text
        assert sum(len(piece.logprobs) for piece in pieces) == 300
