import threading

import pytest

from jaxllm.server.transport.replies import Generated
from tests.support.agents import save_agent
from tests.support.engine import generated_counts, stepping_while
from tests.support.servers import server_thread


def _call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}'


SCRIPTS = {
    "<cue mixed>": ["Fürst.\n" + _call("weather", '{"to'), 'wn": "A"}}\n</tool_call>\nThen.'],
    "<cue two>": [_call("weather", "{}}</tool_call>"), _call("geo__find", "{}}</tool_call>")],
    "<cue broken>": [_call("weather", '{"town": 1e999}}</tool_call>')],
    "<cue patch>": [_call("patch", '{"input": "a\\'), 'nb"}}</tool_call>'],
    "<cue fails>": ["So far", " so good", "NaN"],
}


@pytest.fixture(scope="session")
def agent_folder(tmp_path_factory):
    return save_agent(tmp_path_factory.mktemp("agent"), "qwen3", SCRIPTS)


@pytest.fixture(scope="module")
def agent_server(agent_folder):
    """With no flag for parsers. Its log has each prompt."""
    limits = {"max_body_bytes": 2**20, "max_stored_response_bytes": 2**17}
    with server_thread({"m": agent_folder}, enable_log_requests=True, **limits) as server:
        yield server


@pytest.fixture
def last_prompt(caplog):
    return lambda: [x for x in caplog.records if x.msg.startswith("request ")][-1].args[-1]


@pytest.fixture
def in_lockstep(agent_server, monkeypatch):
    """A failure waits until the stream has begun, as it would for a slower model."""
    begun, engine = threading.Event(), agent_server.fleet.models[0].engine
    stream = Generated._stream

    async def watched(*arguments):
        begun.set()
        await stream(*arguments)
        begun.clear()

    monkeypatch.setattr(Generated, "_stream", watched)
    with stepping_while(engine, lambda: begun.is_set() or not any(generated_counts(engine))):
        yield
