"""The chat template of a new tokenizer.

A role's marker is ordinary text unless it was made a special token. It ends in a line end, which merges with nothing,
so a prompt's ids are always the start of the whole conversation's.
"""

CHAT_TEMPLATE = r"""
{%- macro text_of(message) -%}
    {%- if message.content is string -%}
        {{- message.content -}}
    {%- elif message.content is iterable and message.content is not mapping -%}
        {%- for part in message.content -%}
            {{- part.text if part.text is string else raise_exception("A message's parts must be text.") -}}
        {%- endfor -%}
    {%- elif message.content is not none -%}
        {{- message.content | tojson -}}
    {%- endif -%}
{%- endmacro -%}

{{- bos_token -}}
{%- if tools -%}
    {{- "<|tools|>" -}}
    {%- for tool in tools -%}
        {{- "\n" + (tool.function or tool) | tojson -}}
    {%- endfor -%}
    {{- eos_token -}}
{%- endif -%}
{%- for message in messages -%}
    {%- if message.role not in ["system", "user", "assistant", "tool"] -%}
        {{- raise_exception("Unknown role '" ~ message.role ~ "'. The roles are system, user, assistant and tool.") -}}
    {%- endif -%}
    {%- set text = text_of(message) -%}
    {{- "<|" + message.role + "|>\n" -}}
    {%- if message.role == "assistant" -%}
        {%- generation -%}
            {{- text -}}
            {%- for entry in message.tool_calls or [] -%}
                {%- set call = entry.function or entry -%}
                {{- "\n" if text or not loop.first else "" -}}
                {{- '<|tool_call|>{"name": ' + call.name | tojson + ', "arguments": ' -}}
                {%- set arguments = call.arguments or {} -%}
                {{- (arguments if arguments is string else arguments | tojson) + "}" -}}
            {%- endfor -%}
            {{- eos_token -}}
        {%- endgeneration -%}
    {%- else -%}
        {{- text + eos_token -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- "<|assistant|>\n" -}}
{%- endif -%}
""".strip()
