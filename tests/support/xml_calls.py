"""Calls as Qwen3-Coder writes them, and the part of a chat template that writes them so."""

import json

# Like the model's own, it takes arguments only as a mapping, and prints scalars as Python does.
XML_CALL = """\
<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}<parameter={{ key }}>
{{ value | tojson if value is iterable and value is not string else value }}
</parameter>
{% endfor %}</function>"""


def xml_call(name, arguments):
    texts = {
        key: json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value
        for key, value in arguments.items()
    }
    tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"
