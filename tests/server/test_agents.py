"""Tool loops through the official clients, against a server process with each family's model."""

import asyncio
import re
from functools import partial

import agents
import openai
import pytest
import yaml

from tests.support.agents import (
    FORMATS,
    INSTRUCTIONS,
    ChatAgent,
    MessagesAgent,
    ResponsesAgent,
    anthropic_client,
    save_agent,
)
from tests.support.exhaustive import in_ci
from tests.support.servers import KEY, server_process, wait_until

pytestmark = pytest.mark.slow

# CI has one family for each parser of calls.
FAMILIES = in_ci(
    ["qwen3", "qwen3_5", "llama", "ministral3", "gemma4", "gpt_oss"],
    ["qwen2", "nemotron_h", "llama4"],
)
AGENTS = [ChatAgent, ResponsesAgent, partial(ResponsesAgent, is_stateful=True), MessagesAgent]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """No parser is named."""
    root = tmp_path_factory.mktemp("agents")
    models = [{"model": str(save_agent(root / x, x)), "served-model-name": x} for x in FAMILIES]
    models[0]["max-model-len"] = 400
    config = {"api-key": KEY, "max-model-len": "1K", "max-num-seqs": 1, "models": models}
    (root / "config.yaml").write_text(yaml.safe_dump(config | {"max-num-batched-tokens": 16}))
    flags = "--config", root / "config.yaml", "--enable-auto-tool-choice", "--enable-sleep-mode"
    with server_process(root / "log", *flags) as server:
        yield server


@pytest.mark.parametrize("family", FAMILIES)
def test_a_streamed_tool_loop_is_the_same_on_every_protocol_and_hits_the_cache(server, family):
    thoughts = [f"Plan {turn}." * bool(FORMATS[family][0]) for turn in range(3)]
    calls = [("", [("weather", {"town": f"T{turn}"})]) for turn in range(2)]
    expected = [
        (x, *rest) for x, rest in zip(thoughts, [*calls, ("Sunny for 2 days.", [])], strict=True)
    ]
    lengths = set()
    for make_agent in AGENTS:
        server.http.post("/reset_prefix_cache", params={"model": family}).raise_for_status()
        agent = make_agent(server, family)
        turns = [agent.turn() for _ in range(3)]
        assert [turn[:3] for turn in turns] == expected
        prompts, cached = zip(*(turn[3] for turn in turns), strict=True)
        lengths.add(prompts)
        # A recurrent model resumes up to two pages before the end of the last prompt.
        assert cached[0] == 0
        assert all(before - 33 <= hit for before, hit in zip(prompts, cached[1:], strict=False))
    assert len(lengths) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_openais_agents_sdk_runs_with_its_defaults(server, family):
    towns = []

    @agents.function_tool
    def weather(town: str) -> str:
        towns.append(town)
        return "Dry."

    async def run():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        options = {
            "base_url": f"{server.url}/v1",
            "api_key": KEY,
            "_strict_response_validation": True,
        }
        async with openai.AsyncOpenAI(**options, http_client=http) as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            agent = agents.Agent(
                "forecaster", instructions=INSTRUCTIONS, tools=[weather], model=family
            )
            streamed = agents.Runner.run_streamed(agent, "And here?", run_config=config)
            async for _ in streamed.stream_events():
                pass
            return streamed, await agents.Runner.run(agent, "And here?", run_config=config)

    agents.set_tracing_disabled(True)
    for result in asyncio.run(run()):
        assert result.final_output == "Sunny for 2 days."
        assert result.context_wrapper.usage.input_tokens_details.cached_tokens > 0
    assert towns == ["T0", "T1"] * 2


def test_each_model_has_its_own_settings(server):
    lengths = {model.id: model.max_model_len for model in server.client.models.list()}
    assert lengths == dict.fromkeys(FAMILIES, 1024) | {"qwen3": 400}
    listed = anthropic_client(server).models.list()
    assert {x.id: x.max_input_tokens + 1 for x in listed} == lengths


def test_errors_and_the_log_name_the_model_and_the_request(server):
    body = {"model": "gemma4", "input": "a", "temperature": 9, "tools": [{"type": "file_search"}]}
    reply = server.http.post("/v1/responses", json=body, headers={"X-Request-Id": "mine"})
    assert re.fullmatch(r"temperature .* \(model 'gemma4'\)", reply.json()["error"]["message"])
    mistyped = server.http.post("/v1/messages", json={"model": "llama", "messages": 1})
    assert re.fullmatch(r"messages: .* \(model 'llama'\)", mistyped.json()["error"]["message"])
    line = r'INFO jaxllm.access: \[model=gemma4 request=mine\] 127.0.0.1 "POST /v1/responses" 400 '
    wait_until(lambda: re.search(line, server.log.read_text()), 20)
    log = server.log.read_text()
    assert "WARNING jaxllm: [model=gemma4 request=mine] the model is not shown tools" in log
    assert "%|" not in log  # of a progress bar
    names = "|".join(FAMILIES)
    for line in log.splitlines():
        assert re.match(r"\d{4}-\d\d-\d\dT[\d:+-]{13} (INFO|WARNING) jaxllm", line), line
        is_general = "serving on" in line or "jaxllm.access" in line
        assert is_general or re.search(rf"jaxllm: (\[model=)?({names})\b", line), line
