"""Random histories as agents build them, and small templates with the published ones' rules."""

import itertools
import json

from tests.support.tool_schemas import SCHEMAS

_TOOLS = "{% for t in tools or [] %}<tool>{{ t | tojson }}{% endfor %}"
_END = "{% if add_generation_prompt %}<assistant>{% endif %}"
_SYSTEM_APART = """
{%- set has_system = messages[0].role == 'system' %}
{%- set turns = messages[1:] if has_system else messages %}
"""
OWN_TEMPLATES = {
    # Like SmolLM2's.
    "any_role_no_calls": "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}" + _END,
    # Like Gemma 3's.
    "alternating": _SYSTEM_APART
    + """
{%- for m in turns %}
  {%- if (m.role == 'user') != loop.index0 is even %}{{ raise_exception('alternate') }}{% endif -%}
  <{{ m.role }}>{{ messages[0].content if has_system and loop.first }}{{ m.content | trim }}
{%- endfor %}"""
    + _END,
    # Like Gemma 2's.
    "no_system": """
{%- for m in messages %}
  {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif -%}
  <{{ m.role }}>{{ m.content }}
{%- endfor %}"""
    + _END,
    # Like Qwen3.6's.
    "system_first": _TOOLS
    + """
{%- set last = namespace(user=none) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}
{%- endfor %}
{%- if not last.user %}{{ raise_exception('no user') }}{% endif %}
{%- for m in messages %}
  {%- if m.role not in ['user', 'assistant', 'tool'] + ['system'] * loop.first %}
    {{- raise_exception('misplaced') }}
  {%- endif -%}
  <{{ m.role }}>
  {%- if m.role == 'assistant' and loop.index > last.user %}({{ m.reasoning }}){% endif %}
  {{- m.content }}
  {%- for c in m.tool_calls %}<call {{ c.function.name }}>
    {%- for key, value in c.function.arguments | items %}{{ key }}={{ value }}{% endfor %}
  {%- endfor %}
{%- endfor %}"""
    + _END,
    # Like gpt-oss's.
    "one_call_named_results": """
{%- if messages[0].role in ['system', 'developer'] %}<rules>{{ messages[0].content }}{% endif %}
{%- for t in tools or [] %}{{ '<tool>' + t.function.name + t.function.description }}
  {%- for key, p in ((t.function.parameters or {}).properties or {}).items() %}
    {{- key }}{{ ' = ' + p.default if (p.enum or p.oneOf) and p.default is defined }}
  {%- endfor %}
{%- endfor %}
{%- set last = namespace(name=none) %}
{%- for m in messages %}
  {%- if m.role == 'user' %}<user>{{ m.content }}
  {%- elif m.role == 'tool' %}{{ '<result of ' + last.name + '>' + m.content }}
  {%- elif m.tool_calls %}
    {%- if m.content and m.thinking %}{{ raise_exception('not both') }}{% endif %}
    {%- set later = namespace(answer=false) %}
    {%- for x in messages[loop.index:] %}
      {%- if x.role == 'assistant' and not x.tool_calls %}{% set later.answer = true %}{% endif %}
    {%- endfor %}
    {%- set last.name = m.tool_calls[0].function.name %}
    {{- m.content or m.thinking if not later.answer -}}
    <call {{ last.name }}>{{ m.tool_calls[0].function.arguments | tojson }}
  {%- elif m.role == 'assistant' %}<assistant>{{ m.content }}{% set last.name = none %}
  {%- endif %}
{%- endfor %}"""
    + _END,
    # Like Gemma 4's.
    "results_inside_calls": _TOOLS
    + """
{%- for m in messages %}{% if m.role != 'tool' %}<{{ m.role }}>
  {%- for c in m.tool_calls %}<call {{ c.function.name }}>{{ c.function.arguments | dictsort }}
  {%- endfor %}
  {%- set scan = namespace(stopped=not m.tool_calls) %}
  {%- for k in range(loop.index, messages | length) %}
    {%- if scan.stopped %}
    {%- elif messages[k].role != 'tool' %}{% set scan.stopped = true %}
    {%- else %}<result of {% for c in m.tool_calls if c.id == messages[k].tool_call_id %}
      {{- c.function.name }}{% endfor %}>{{ messages[k].content }}
    {%- endif %}
  {%- endfor %}
  {{- m.content }}
{%- endif %}{% endfor %}"""
    + _END,
    # Like Llama 3.1's, and like Hermes's in what it asks of a tool.
    "single_calls": """
{%- for t in tools or [] %}{{ t.function.name }}
  {%- for key, p in t.function.parameters.properties.items() %}{{ key + p.type }}{% endfor %}
{%- endfor %}
{%- for m in messages %}<{{ m.role }}>
  {%- if not m.tool_calls %}{{ m.content }}
  {%- elif m.tool_calls | length > 1 %}{{ raise_exception('one call') }}
  {%- else %}{{ m.tool_calls[0].function | tojson }}
  {%- endif %}
{%- endfor %}"""
    + _END,
    # Like Mistral Nemo's, and like its successors' in refusing an empty answer.
    "short_ids": _SYSTEM_APART
    + _TOOLS
    + """
{%- for m in turns if m.role != 'tool' and not m.tool_calls %}
  {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif %}
  {%- if m.role == 'assistant' and not m.content %}{{ raise_exception('empty') }}{% endif %}
{%- endfor %}
{%- for m in turns %}<{{ m.role }}>
  {%- for id in m.tool_calls | map(attribute='id') | list + [m.tool_call_id] * (m.role == 'tool') %}
    {%- if id | length != 9 %}{{ raise_exception('nine characters') }}{% endif %}
  {%- endfor %}
  {{- messages[0].content if has_system and loop.last and m.role == 'user' }}
  {{- m.tool_calls | tojson if m.tool_calls else m.content }}
{%- endfor %}""",
    # Like DeepSeek's.
    "text_arguments": """
{%- for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}
{%- for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}
  {%- for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}
{%- endfor %}"""
    + _END,
}

_TAKES_EVERYTHING = (
    _TOOLS
    + """
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}
  {%- if m.reasoning_content %}{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}
  {%- endif %}
  {{- m.content }}
  {%- for c in m.tool_calls %}{{ '\\n<tool_call>\\n' }}CALL{{ '\\n</tool_call>' }}{% endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
)
_XML_CALL = """{{ '<function=' + c.function.name + '>\\n' }}
{%- for key, x in c.function.arguments | items %}
  {{- '<parameter=' + key + '>\\n' + (x if x is string else x | tojson) + '\\n</parameter>\\n' }}
{%- endfor %}</function>"""
# Like Qwen3's and Qwen3-Coder's, these print any history, with calls that a parser can read back.
COMPLETE_TEMPLATES = {
    "json_calls": _TAKES_EVERYTHING.replace("CALL", "{{ c.function | tojson }}"),
    "xml_calls": _TAKES_EVERYTHING.replace("CALL", _XML_CALL),
}


class History:
    """Every text is a word of its own, and `words` lists those that a prompt must hold."""

    def __init__(self, random):
        self.messages, self.words, self.results = [], [], {}
        self._random, self._numbers, self._owed = random, itertools.count(), []
        names = random.sample(sorted(SCHEMAS), random.choice([0, 1, 3]))
        functions = [{"name": f"tool_{x}", "parameters": SCHEMAS[x]} for x in names]
        functions += [{"name": "bare"}] * (random.random() < 0.2)
        self.tools = [{"type": "function", "function": x} for x in functions] or None
        for _ in range(random.choice([0, 1, 1, 2, 3])):
            self._instruct()
        if random.random() < 0.85:
            self._ask()

    def extend(self):
        """Adds what an agent might between two requests."""
        moves = [self._ask, self._instruct, self._answer, self._call, self._report]
        for move in self._random.choices(moves, [3, 2, 3, 4, 1], k=self._random.randint(1, 3)):
            move()

    def _word(self):
        self.words.append(f"Word{next(self._numbers)}End")
        return self.words[-1]

    def _add(self, role, may_be_empty=False, **fields):
        form = self._random.random()
        if may_be_empty and form > 0.6:
            content = self._random.choice([None, "", []])
        elif form < 0.2:
            content = [{"type": "text", "text": self._word()} for _ in range(2)]
        else:
            content = self._word()
        self.messages.append({"role": role, "content": content, **fields})

    def _ask(self):
        self._add("user")

    def _instruct(self):
        self._add(self._random.choice(["system", "developer"]))

    def _answer(self, **fields):
        self._add("assistant", True, reasoning=self._random.choice([None, "Hm."]), **fields)

    def _call(self):
        random, calls = self._random, []
        for _ in range(random.choice([1, 1, 2, 3])):
            whole = json.dumps({"query": self._word(), "deep": [{"items": None}]})
            arguments = random.choice([whole, whole, whole[:-9], f"[{whole}]"])
            function = {"name": self._word(), "arguments": arguments}
            call_id = f"call_{next(self._numbers)}"
            calls.append({"id": call_id, "type": "function", "function": function})
        self._answer(tool_calls=calls)
        self._owed += random.sample(calls, len(calls)) if random.random() < 0.3 else calls
        while self._owed and random.random() < 0.9:
            self._report()
            if random.random() < 0.15:
                self._instruct()

    def _report(self):
        call = self._owed.pop(0) if self._owed else None
        self._add("tool", True, tool_call_id=call["id"] if call else "forgotten")
        if call and isinstance(text := self.messages[-1]["content"], str) and text:
            self.results[text] = call["function"]["name"]
