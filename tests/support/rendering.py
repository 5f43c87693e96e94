"""Renders a conversation with our code, or with transformers as the oracle."""

from copy import deepcopy

from transformers.utils.chat_template_utils import render_jinja_template

from jaxllm.text.chat_template import render_chat

_VARIABLES = {"bos_token": "<s>", "eos_token": "</s>"}
USER = {"role": "user", "content": "Hi"}
DUMP = "{{ messages | tojson }}"


def render(template, messages, **variables):
    before = deepcopy((messages, variables))
    text = render_chat(
        template,
        messages,
        add_generation_prompt=True,
        continue_final_message=False,
        variables=_VARIABLES | variables,
    )
    assert (messages, variables) == before
    return text


def oracle(template, messages, add_generation_prompt=True, **variables):
    """This is what `apply_chat_template` calls, without the need for a tokenizer."""
    [text], _ = render_jinja_template(
        [messages],
        chat_template=template,
        add_generation_prompt=add_generation_prompt,
        **_VARIABLES | variables,
    )
    return text


def call(name, arguments):
    return {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}
