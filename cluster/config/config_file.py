"""Reads the YAML file of --config."""

import re
from pathlib import Path
from typing import Any

import yaml

from ...protos.errors import StartError
from ...worker.files.text import decode_text
from .parsing import takes_text

_MAX_BYTES = 1 << 20


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML readers silently keep the last, and an empty one."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ValueError(f"line {key.start_mark.line + 1} sets {key.value} again")
                # An api-key that a template left empty would otherwise leave the server open.
                if value.value == "" and value.tag.endswith(":null"):
                    raise ValueError(f"line {key.start_mark.line + 1} gives {key.value} no value")
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            _keep_text(node)
        return super().construct_document(node)


# PyYAML takes 1e-3 for text, and wants 1.0e-3.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def _keep_text(settings: yaml.Node) -> None:
    """A setting that is text keeps its spelling, though it may look like a number or a date."""
    if isinstance(settings, yaml.SequenceNode):
        for merged in settings.value:
            _keep_text(merged)
    elif isinstance(settings, yaml.MappingNode):
        for index, (key, value) in enumerate(settings.value):
            if key.tag.endswith(":merge"):
                _keep_text(value)
            elif takes_text(str(key.value)) and not value.tag.endswith(":null"):
                settings.value[index] = key, _as_text(value)


def _as_text(node: yaml.Node) -> yaml.Node:
    """A new node, since an alias may share the old one with a setting that is a number."""
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, list(map(_as_text, node.value)))
    if isinstance(node, yaml.ScalarNode) and node.tag.startswith("tag:yaml.org,2002:"):
        return yaml.ScalarNode("tag:yaml.org,2002:str", node.value)
    return node


def read_config_file(path: str) -> dict[str, Any]:
    """Its names and values, not yet checked. Raises StartError."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError("it is larger than 1 MiB")
        contents = yaml.load(_plain_spaces(decode_text(data)), _Loader)
    except OSError as error:
        raise StartError(f"Cannot read --config {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        # The whole error quotes the line, which may hold a key.
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StartError(f"--config {path} is not valid YAML{where}: {error.problem}.") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise StartError(f"Cannot read --config {path}: {' '.join(str(error).split())}.") from None
    if not isinstance(contents, dict):
        raise StartError(f"--config {path} must hold lines such as `max-model-len: 4096`.")
    return contents


def _plain_spaces(text: str) -> str:
    """Text copied from a web page has no-break spaces in its indents and after its colons."""
    structure = re.compile(r"^[ \xa0-]*(?:[\w-]+:[ \xa0]+)?", re.MULTILINE)
    return structure.sub(lambda match: match[0].replace("\xa0", " "), text)
