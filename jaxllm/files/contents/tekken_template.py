"""Mistral's chat format, which it keeps in code and does not publish beside `tekken.json`."""

_VERSIONS = {"v7": 7, "v11": 11, "v13": 13}
# Neighbours of one role make one turn. Refusing an id gets it shortened by the caller.
_TEMPLATE = """<s>
{%- set state = namespace(tools_at=none, start=0, calls=[]) %}
{%- for message in messages %}
  {%- if message.role == 'user' and (loop.first or loop.previtem.role != 'user') %}
    {%- if version < 13 or state.tools_at is none %}
      {%- set state.tools_at = loop.index0 %}
    {%- endif %}
  {%- endif %}
{%- endfor %}

{%- macro checked(id) %}
  {%- if id is not string or id | length != 9 %}
    {{- raise_exception('the id of a call must have nine characters') }}
  {%- endif %}
  {{- id }}
{%- endmacro %}

{%- macro declared(tool) %}
  {%- set given = tool.function or tool %}
  {%- set function = {
    'name': given.name, 'description': given.description or '', 'parameters': given.parameters or {}
  } %}
  {{- {'type': 'function', 'function': function} | tojson }}
{%- endmacro %}

{%- macro called(calls) %}
  {%- for call in calls %}
    {%- set name, arguments = (call.function or call).name, (call.function or call).arguments %}
    {%- if version == 7 %}
      {{- '[TOOL_CALLS][' if loop.first else ', ' }}
      {{- {'name': name, 'arguments': arguments, 'id': checked(call.id)} | tojson }}
      {{- ']' * loop.last }}
    {%- else %}
      {{- '[TOOL_CALLS]' + name + ('[CALL_ID]' + checked(call.id) if version == 11 else '') }}
      {{- '[ARGS]' + arguments | tojson }}
    {%- endif %}
  {%- endfor %}
{%- endmacro %}

{%- macro answered(results) %}
  {%- for result in results %}
    {%- set label = checked(result.tool_call_id) + '[TOOL_CONTENT]' if version < 13 else '' %}
    {{- '[TOOL_RESULTS]' + label + result.content + '[/TOOL_RESULTS]' }}
  {%- endfor %}
{%- endmacro %}

{%- for message in messages %}
  {%- set goes_on = not loop.first and loop.previtem.role == message.role %}
  {%- set ends = loop.last or loop.nextitem.role != message.role %}
  {%- set state.start = state.start if goes_on else loop.index0 %}
  {%- if message.role == 'system' %}
    {{- '[SYSTEM_PROMPT]' + message.content + '[/SYSTEM_PROMPT]' }}
  {%- elif message.role == 'user' %}
    {%- if tools and loop.index0 == state.tools_at %}
      {{- '[AVAILABLE_TOOLS][' }}
      {%- for tool in tools %}{{ declared(tool) + ', ' * (not loop.last) }}{% endfor %}
      {{- '][/AVAILABLE_TOOLS]' }}
    {%- endif %}
    {{- ('\\n\\n' if goes_on else '[INST]') + message.content + '[/INST]' * ends }}
  {%- elif message.role == 'assistant' %}
    {%- set state.calls = (state.calls if goes_on else []) + (message.tool_calls or []) %}
    {%- if ends %}
      {%- set texts = messages[state.start:loop.index] | map(attribute='content') | select %}
      {{- (texts | join('\\n\\n')).rstrip(' ') + called(state.calls) + '</s>' }}
    {%- endif %}
  {%- elif message.role != 'tool' %}
    {{- raise_exception('the model knows only the roles system, user, assistant and tool') }}
  {%- elif ends %}
    {#- Later versions want results in the order of their calls. #}
    {%- set results = messages[state.start:loop.index] %}
    {%- set ids = state.calls | map(attribute='id') | select | list if version > 7 else [] %}
    {%- for id in ids | unique(case_sensitive=true) %}
      {{- answered(results | selectattr('tool_call_id', '==', id)) }}
    {%- endfor %}
    {{- answered(results | rejectattr('tool_call_id', 'in', ids)) }}
  {%- endif %}
{%- endfor %}"""


def tekken_template(version: object) -> str | None:
    """None for a version whose format we do not know."""
    number = _VERSIONS.get(version) if isinstance(version, str) else None
    return f"{{%- set version = {number} -%}}{_TEMPLATE}" if number else None
