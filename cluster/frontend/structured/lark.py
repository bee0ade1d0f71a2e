"""Pieces of llguidance's Lark syntax."""

import re

from llguidance import regex_to_lark

ANYTHING = "(?s:.*)"


def text_without(*tags: str) -> str:
    """The definition of a terminal for any text that holds none of the tags."""
    return f"/{ANYTHING}/ & ~/{ANYTHING}({'|'.join(map(literal, tags))}){ANYTHING}/"


def literal(text: str) -> str:
    """A regex that matches this text."""
    return regex_to_lark(re.escape(text).replace("\\\n", r"\n"))
