"""An agent's screenshots reach the prompt with each family's published template."""

import pytest

from tests.support import seeing
from tests.support.agents import SCHEMA, anthropic_client
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.media import media_prompt, reference_inputs
from tests.support.pictures import picture_file
from tests.support.protocol_parts import CHAT, MESSAGES, RESPONSES, count, result, user
from tests.support.published import PUBLISHED_TEMPLATES
from tests.support.servers import server_thread
from tests.support.towers import save_media_model

FAMILIES = {
    "gemma3": seeing.GEMMA3,  # its template knows no tools
    "qwen3_5": seeing.QWEN3_5,
    "qwen3_6": seeing.QWEN3_5,
    "gemma4": seeing.GEMMA4,
    "llama4": seeing.LLAMA4,
    "devstral_2507_unsloth": seeing.MISTRAL3,
    "nemotron_3_nano": seeing.IDEFICS3,  # a template that knows no parts
}
FILES = [picture_file(*size) for size in ((56, 40), (20, 37), (64, 24), (30, 30))]
FUNCTION = {"name": "look", "description": "Takes a screenshot."}
TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}],
    RESPONSES: [{"type": "function"} | FUNCTION | {"parameters": SCHEMA}],
    MESSAGES: [FUNCTION | {"input_schema": SCHEMA}],
}


def history(path, num_turns):
    """The last result has no text."""
    turns = [user(path, "Mark0", FILES[0])]
    turns += [result(path, f"Mark{x}", FILES[x], call_id=f"call0000{x}") for x in (1, 2)]
    turns += [result(path, FILES[3], call_id="call00003"), user(path, "Go on.")]
    return [message for turn in turns[:num_turns] for message in turn]


@pytest.mark.slow
@pytest.mark.skipif(not PUBLISHED_TEMPLATES, reason="needs the copies of published templates")
@pytest.mark.parametrize("name", FAMILIES if IS_EXHAUSTIVE else ["gemma3"])
def test_each_stands_at_its_place_turn_after_turn(name, tmp_path):
    model = save_media_model(FAMILIES[name], tmp_path)
    decode = model.processor.tokenizer.decode
    expanded = [
        decode(reference_inputs(model, media_prompt(model, "{}", file))["input_ids"][0])
        for file in FILES
    ]
    options = {"chat_template": PUBLISHED_TEMPLATES[name], "max_num_seqs": 2}
    with server_thread({"m": tmp_path}, 2**60, options) as server:
        server.anthropic, start = anthropic_client(server), ""
        for num_turns in range(1, 6):
            body = {"messages": history(CHAT, num_turns), "tools": TOOLS[CHAT]}
            ids = server.http.post("/tokenize", json=body).raise_for_status().json()["tokens"]
            text, end = decode(ids), 0
            for index, picture in enumerate(expanded[:num_turns]):
                end = text.index(f"Mark{index}", end) if index < 3 else end
                end = text.index(picture.strip(), end) + len(picture.strip())
            assert text.startswith(start) or num_turns == 5  # a user's turn may drop reasoning
            start = text[:end]
            for path in (RESPONSES, MESSAGES):
                assert count(server, path, history(path, num_turns), tools=TOOLS[path]) == len(ids)
