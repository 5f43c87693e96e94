"""POST /tokenize and /detokenize."""

from collections.abc import AsyncGenerator

import jaxllm._checks as check
from jaxllm.server.attachments import Attachments
from jaxllm.server.chat_plan import render
from jaxllm.server.generation import Service
from jaxllm.server.openai.chat import chat_of
from jaxllm.server.openai.protocol import DetokenizeRequest, TokenizeRequest
from jaxllm.server.transport.encoding import Text
from jaxllm.server.transport.guard import Upload
from jaxllm.server.transport.replies import Reply
from jaxllm.server.turn import Chat
from jaxllm.text.detokenizer import decode_in_parts


async def encode_prompt(
    service: Service, body: TokenizeRequest, upload: Upload
) -> AsyncGenerator[Reply, None]:
    model = service.fleet.find(body.model)
    inputs = model.engine.inputs

    def read(attachments: Attachments) -> Chat | None:
        if body.messages is None:
            return None
        return chat_of(body, body.messages, body.tools, bool(body.add_special_tokens), attachments)

    def encode(chat: Chat | None) -> Reply:
        if chat is None:
            tokens = inputs.encode(body.prompt, body.add_special_tokens is not False)
        else:
            tokens = render(model, chat)["prompt_token_ids"]
        spell = inputs.require_tokenizer("/tokenize").token_text
        spelt = map(spell, tokens) if body.return_token_strs else None
        sizes = {"count": len(tokens), "max_model_len": inputs.max_model_len}
        return Reply({**sizes, "tokens": iter(tokens), "token_strs": spelt}, len(tokens) // 8)

    yield await service.media.run(inputs, upload.num_bytes, read, encode)


async def decode_tokens(
    service: Service, body: DetokenizeRequest, upload: Upload
) -> AsyncGenerator[Reply, None]:
    inputs = service.fleet.find(body.model).engine.inputs

    def decode() -> Reply:
        tokens = check.token_ids("tokens", body.tokens, inputs.vocab_size)
        parts = decode_in_parts(inputs.require_tokenizer("/detokenize"), tokens)
        return Reply({"prompt": Text(parts)}, len(tokens) // 8)

    yield await service.readers.run(upload.num_bytes, decode)
