"""`priority`, from each method to the scheduler."""

import asyncio

import numpy as np
import pytest

from jaxllm import AsyncLLM, InvalidArgumentError
from tests.support.engine import after_each_step, blocked, scheduler_of
from tests.support.helpers import collect, greedy, small_engine

HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with small_engine(tiny_folder, max_num_seqs=1) as llm:
        yield llm


@pytest.mark.slow
@pytest.mark.parametrize("method", ["generate", "chat", "stream", "stream_chat"])
def test_the_most_urgent_prompt_runs_first(llm, method):
    seen, prompts = {}, [HELLO if "chat" in method else "hi"] * 3

    def note(_):
        seen.update((x, x.priority) for x in scheduler_of(llm).running)

    with after_each_step(llm, note):
        list(getattr(llm, method)(prompts, greedy(3), priority=np.array([2, -1, 0])))
        list(getattr(llm, method)(prompts[:2], greedy(3), priority=7))
    assert list(seen.values()) == [-1, 0, 2, 7, 7]


@pytest.mark.parametrize(
    ("priority", "message"),
    [
        ([1], "1 values of priority for 2"),
        ("high", "integer"),
        ([0, 0.5], "integer"),
        (2**63, "to"),
    ],
)
def test_a_bad_priority_is_refused(llm, priority, message):
    with pytest.raises(InvalidArgumentError, match=message):
        llm.generate(["a", "b"], priority=priority)


@pytest.mark.slow
def test_an_urgent_request_overtakes_those_that_wait(tiny_folder):
    async def run(llm):
        order = []

        async def note(stream):
            order.append((await collect(stream))[-1].request_id)

        with pytest.raises(InvalidArgumentError, match="priority"):
            llm.generate("a", priority=[0])
        streams = [
            llm.generate("a", greedy(3), "late", priority=1),
            llm.generate("a", greedy(3), "usual"),
            llm.chat(HELLO, greedy(3), "urgent", priority=-1),
        ]
        with blocked(llm):
            tasks = [asyncio.create_task(note(stream)) for stream in streams]
            await asyncio.sleep(0.2)
        await asyncio.gather(*tasks)
        return order

    llm = small_engine(tiny_folder, AsyncLLM, max_num_seqs=1)
    assert asyncio.run(run(llm)) == ["urgent", "usual", "late"]
    llm.close()
