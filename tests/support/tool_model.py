"""A real checkpoint whose weights are set by hand, so that it uses a tool as a trained model does.

Its layers add nothing, so each token follows from the one before it. Asked by a user it reasons,
says a sentence and calls `get_weather` for a random city. Given the result it says a forecast.
"""

import atexit
import itertools
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

from tests.support.models import tiny_model
from tests.support.xml_calls import XML_CALL

PARSERS = {"tool_call_parser": "hermes", "reasoning_parser": "qwen3"}
REASONING, PREFACE = "I need the weather.", "Let me look."
CITIES = ("Oslo", "Lima", "Łódź", "Rome")
FORECASTS = ("It is sunny.", "It is rainy.", "It is cold.")
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# The prompt's last character tells the model whether a tool has answered.
TEMPLATE = """\
{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}\
{{ message.content }}{% for call in message.tool_calls or [] %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% set last = messages | rejectattr("role", "eq", "system") | map(attribute="role") | list %}\
{% if enable_thinking is false %}<think></think>{% endif %}\
{{ "\\t" if last[-1:] == ["tool"] else "\\f" if enable_thinking is false else "\\r" }}{% endif %}"""
_JSON_CALL = "{{ call.function | tojson }}"


def _successors(name, parameter, values, is_xml) -> dict[str, tuple[str, ...]]:
    head, tail = f'{{"name": "{name}", "arguments": {{"{parameter}": "', '"}}\n'
    if is_xml:
        head = f"<function={name}>\n<parameter={parameter}>\n"
        tail = "\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>\n"
    chains = [
        ["\r", "<think>", "I need", " the weather.", "</think>", "\n\n", "Let me", " look."],
        ["\f", "Let me"],
        [" look.", "<tool_call>", "\n", head],
        *([head, value, tail, "</tool_call>", "<|im_end|>"] for value in values),
        *(["\t", "It is", forecast[5:], "<|im_end|>"] for forecast in FORECASTS),
    ]
    successors = {}
    for chain in chains:
        for piece, following in itertools.pairwise(chain):
            successors[piece] = (*successors.get(piece, ()), following)
    return successors


@cache
def tool_model(name="get_weather", parameter="city", values=CITIES, is_xml=False) -> Path:
    import torch
    from tokenizers import Tokenizer, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    successors, base = _successors(name, parameter, values, is_xml), tiny_model()
    tokenizer = AutoTokenizer.from_pretrained(base)
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary = spec["model"]["vocab"]
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [*successors, "<|im_end|>"]
    spelled = {piece: byte_level.pre_tokenize_str(piece)[0][0] for piece in pieces}
    for text in spelled.values():
        vocabulary.setdefault(text, len(vocabulary))
    # A grammar that dictates two line feeds allows only the tokenizer's own spelling of them.
    spec["model"]["merges"].append([spelled["\n"]] * 2)
    tokenizer.backend_tokenizer.model = Tokenizer.from_str(json.dumps(spec)).model
    tokenizer.add_tokens(TAGS)
    tokenizer.chat_template = TEMPLATE.replace(_JSON_CALL, XML_CALL) if is_xml else TEMPLATE

    config = AutoConfig.from_pretrained(
        base, vocab_size=len(vocabulary), num_hidden_layers=1, max_position_embeddings=65536
    )
    model = AutoModelForCausalLM.from_config(config)
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    with torch.no_grad():
        for parameter_name, weight in model.named_parameters():
            weight.fill_("norm" in parameter_name)
        # Any other token ends the reply.
        embedding[:, 0], head[tokenizer.eos_token_id, 0] = 1, 5
        for axis, (piece, following) in enumerate(successors.items(), 1):
            embedding[vocabulary[spelled[piece]]] = torch.eye(config.hidden_size)[axis]
            head[[vocabulary[spelled[each]] for each in following], axis] = 5
    folder = Path(tempfile.mkdtemp(prefix="podserve-test-")) / "tool-model"
    atexit.register(shutil.rmtree, folder.parent, ignore_errors=True)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
