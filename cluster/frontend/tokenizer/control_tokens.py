"""Keeping the special tokens that someone types into a chat from becoming control tokens.

A chat template joins its own special tokens and the messages' text into one string. So before it
runs, `escape` puts a separator into each special token of that text. The tokenizer looks for
special tokens first and finds none there; its normalizer then removes the separator, and the text
is tokenized like any other. transformers' `sanitize_control_tokens` would not do: it also takes
the special tokens out of the assistant's own turns, and leaves those in the keys of schemas.
"""

import re
import secrets
from collections.abc import Collection
from typing import Any

from tokenizers import normalizers

# Digits pass unchanged through `tojson`, `trim` and the other filters of templates.
SEPARATOR = f"{secrets.randbelow(10**30):030}"
# In a model's output, lone surrogates stand for special tokens, since no decoded text holds one.
# Markers are for those that a parser reads, and the others for those that a stop string names.
STOP_SURROGATES = "".join(map(chr, range(0xD800, 0xDFF0)))
MARKERS = "".join(map(chr, range(0xDFF0, 0xE000)))


def without_separator(normalizer: Any) -> Any:
    """A tokenizer's normalizer, preceded by the removal of the separator."""
    removal = normalizers.Replace(SEPARATOR, "")
    return removal if normalizer is None else normalizers.Sequence([removal, normalizer])


class SpecialTokenEscaper:
    def __init__(self, special_tokens: Collection[str]) -> None:
        # A token of one character cannot be split, and no chat format uses one.
        self._tokens = frozenset(token for token in special_tokens if len(token) > 1)
        self._lengths = sorted({len(token) for token in self._tokens})
        tags = [token for token in self._tokens if not token[0].isalnum()]
        self._prefixes = {tag[:end] for tag in tags for end in range(1, len(tag))}
        starts = {re.escape(token[:2]) for token in self._tokens}
        self._starts = re.compile(f"(?={'|'.join(starts) or '(?!)'})")

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value in whose strings the tokenizer finds no special token."""
        if isinstance(value, str):
            return self._escape_text(value)
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value

    def _escape_text(self, text: str) -> str:
        cuts = [
            start + 1
            for start in (match.start() for match in self._starts.finditer(text))
            if any(text[start : start + length] in self._tokens for length in self._lengths)
        ]
        # A template may put the next part of a message right after this one, or after trimming it.
        trimmed = text.rstrip()
        longest = min(self._lengths[-1] if self._lengths else 0, len(trimmed))
        if any(trimmed[-length:] in self._prefixes for length in range(1, longest + 1)):
            cuts.append(len(trimmed))
        if not cuts:
            return text
        bounds = zip([0, *cuts], [*cuts, len(text)], strict=True)
        return SEPARATOR.join(text[start:end] for start, end in bounds)
