"""Replies, chat templates and tokenizers in the formats of gpt-oss and Gemma 4."""

import json
import shutil

from tests.support.models import tiny_model

HARMONY_TAGS = [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end")]
HARMONY_TAGS += ["<|call|>", "<|return|>"]
GEMMA4_TAGS = ["<|turn>", "<turn|>", "<|think|>", '<|"|>', "<|channel>", "<channel|>"]
GEMMA4_TAGS += ["<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"]
NEXT = "<|end|><|start|>assistant"

# It is as particular as the model's own: one system message, a description for each tool, one call
# for each message, never both text and thinking beside it, and results named after the last call.
HARMONY_TEMPLATE = """\
<|start|>system<|message|>Reasoning: {{ reasoning_effort | default("medium") }}<|end|>\
{% set has_system = messages[0].role in ["system", "developer"] %}\
{% if has_system or tools %}<|start|>developer<|message|>{{ messages[0].content if has_system }}\
{% for tool in tools or [] %}{{ "[" + tool.function.description + "]" + tool.function.name }}\
{% for value in (tool.function.parameters or {}).get("properties", {}).values() %}\
{{ " default: " + value.default if value.enum and value.default is defined }}\
{% endfor %}{% endfor %}<|end|>{% endif %}\
{% set last = namespace(call=none) %}{% for message in messages %}\
{% if message.role == "user" %}<|start|>user<|message|>{{ message.content }}<|end|>\
{% elif message.role == "tool" %}<|start|>functions.{{ last.call.name }} to=assistant\
<|channel|>commentary<|message|>{{ message.content | tojson }}<|end|>\
{% elif message.tool_calls %}{% set last.call = message.tool_calls[0].function %}\
{{ raise_exception("text and thinking") if message.content and message.thinking }}\
{% if message.content or message.thinking %}<|start|>assistant<|channel|>analysis<|message|>\
{{ message.content or message.thinking }}<|end|>{% endif %}\
<|start|>assistant to=functions.{{ last.call.name }}<|channel|>commentary json<|message|>\
{{ last.call.arguments | tojson }}<|call|>\
{% elif message.role == "assistant" %}<|start|>assistant<|channel|>final<|message|>\
{{ message.content }}<|end|>{% endif %}\
{% endfor %}{{ "<|start|>assistant" if add_generation_prompt }}"""

# As in the model's own, results stand within the model's turn, text follows them and then ends that
# turn, and after a result no new turn is opened.
GEMMA4_TEMPLATE = """\
{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}\
{% for key, each in v | dictsort %}{{ key }}:{{ value(each) }}{{ "," if not loop.last }}\
{% endfor %}}{% else %}{{ v | tojson }}{% endif %}{% endmacro %}\
{% if enable_thinking or tools %}<|turn>system
{{ "<|think|>" if enable_thinking }}{{ (tools or []) | map(attribute="function.name") | join }}\
<turn|>
{% endif %}{% set turns = messages | rejectattr("role", "eq", "tool") | list %}\
{% for message in turns %}{% set is_model = message.role == "assistant" %}\
{% if not (is_model and not loop.first and loop.previtem.role == "assistant") %}\
<|turn>{{ "model" if is_model else message.role }}
{% endif %}{% if message.reasoning %}<|channel>thought
{{ message.reasoning }}
<channel|>{% endif %}{% for call in message.tool_calls or [] %}\
{{ raise_exception("no mapping") if call.function.arguments is not mapping }}\
<|tool_call>call:{{ call.function.name }}{{ value(call.function.arguments) }}<tool_call|>\
{% endfor %}{% for call in message.tool_calls or [] %}\
{% for result in messages if result.tool_call_id == call.id %}<|tool_response>\
response:{{ call.function.name }}{{ value({"value": result.content}) }}<tool_response|>\
{% endfor %}{% endfor %}{{ message.content }}\
{% set goes_on = is_model and not loop.last and loop.nextitem.role == "assistant" %}\
{% if not (goes_on or loop.last and message.tool_calls and not message.content) %}<turn|>
{% endif %}{% endfor %}{% if add_generation_prompt and messages[-1].role != "tool" %}<|turn>model
{{ "<|channel>thought\\n<channel|>" if not enable_thinking }}\
{% elif add_generation_prompt and enable_thinking %}<|channel>thought
{% endif %}"""


def gemma4_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma4_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma4_value, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def gemma4_call(name, arguments):
    return f"<|tool_call>call:{name}{gemma4_value(arguments)}<tool_call|>"


def harmony_message(channel, text):
    return f"<|channel|>{channel}<|message|>{text}"


def harmony_call(name, arguments):
    header = f"commentary to=functions.{name} <|constrain|>json"
    return harmony_message(header, json.dumps(arguments, ensure_ascii=False))


def channel_model(folder, tags, template, family="llama"):
    """Random weights, whose tokenizer has `tags` as special tokens."""
    from transformers import AutoTokenizer

    shutil.copytree(tiny_model(family, vocab_size=544), folder, dirs_exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(tags, special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder
