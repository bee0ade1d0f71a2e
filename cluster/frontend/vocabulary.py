"""The tokenizer: text to ids, and ids to the exact bytes that they stand for."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Encoding, Tokenizer

from .errors import ApiError
from .tokenizer_classes import load_tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the rest from U+0100 up."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = sorted(set(range(256)) - set(visible))
    return {chr(b): b for b in visible} | {chr(0x100 + i): b for i, b in enumerate(others)}


_ALPHABET = _byte_alphabet()


class Vocabulary:
    """`size` is the model's, which may be padded past the tokenizer's."""

    def __init__(self, folder: Path, size: int) -> None:
        self.size = size
        self.tokenizer = load_tokenizer(folder)
        self._backend: Tokenizer = self.tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        # Some decoders strip the space before the first word, so a token is decoded after another.
        self._anchor = self._backend.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(self.decode(self._anchor))
        # Filled on use: a table of the whole vocabulary would add a second to the start.
        self.bytes_of = functools.cache(self._bytes_of)
        self.spelling = functools.cache(self._spelling)

    def encode(self, text: str, add_special_tokens: bool) -> Encoding:
        # Unlike `encode`, the batch form lets other threads run.
        return self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)

    def check(self, tokens: Iterable[int], param: str) -> None:
        """Refuses ids that the model has no row for."""
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.size:
                shown = token if abs(token) < 2**64 else "a huge number"
                raise ApiError(
                    f"{param} holds {shown}, but token ids run from 0 to {self.size - 1}.", param
                )

    def _bytes_of(self, token: int) -> bytes:
        text = self.decode([*self._anchor, token])[self._anchor_length :]
        if "\ufffd" in text:
            piece = self._backend.id_to_token(token) or ""
            if byte := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if all(character in _ALPHABET for character in piece):
                return bytes(_ALPHABET[character] for character in piece)
        return text.encode()

    def _spelling(self, token: int) -> str:
        """A token as logprobs name it."""
        data = self.bytes_of(token)
        try:
            return data.decode() or spelled_as_id(token)
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def spelled_as_id(token: int) -> str:
    return f"token_id:{token}"
