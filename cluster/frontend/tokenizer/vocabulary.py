"""The tokenizer: text to ids, and ids to the exact bytes that they stand for."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Encoding, Tokenizer

from ....worker.files.tokenizer import load_tokenizer
from ..errors import ApiError
from .control_tokens import SEPARATOR, without_separator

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
        self.special_texts = {token: each.content for token, each in added.items() if each.special}
        self.special = frozenset(self.special_texts)
        self._added = frozenset(added)
        self._backend.normalizer = without_separator(self._backend.normalizer)
        # A byte-level decoder takes every token for a spelling of bytes, but an added one is text.
        decoder = self._backend.decoder
        is_byte_level = decoder is not None and decoder.decode(["a", "Ġ"]) == "a "
        self._verbatim = {
            token: each.content
            for token, each in added.items()
            if is_byte_level and self._backend.model.id_to_token(token) is None
        }
        # Some decoders strip the space before the first word, so a token is decoded after another.
        self._anchor = self.encode("a", False).ids
        self._anchor_length = len(self._backend.decode(self._anchor))
        # Whether the tokenizer puts a space before a text, which is then no part of that text.
        self.adds_prefix_space = (
            len(self._backend.decode(self._anchor * 2)) > 2 * self._anchor_length
        )
        # Filled on use: a table of the whole vocabulary would add a second to the start.
        self.bytes_of = functools.cache(self._bytes_of)
        self.spelling = functools.cache(self._spelling)

    def encode(self, text: str | tuple[str, str], add_special_tokens: bool) -> Encoding:
        # Unlike `encode`, the batch form lets other threads run.
        return self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def encode_chat(self, text: str, add_special_tokens: bool) -> list[int]:
        """The ids of a rendered chat, in which escaped special tokens are text."""
        encoding = self.encode(text, add_special_tokens)
        if SEPARATOR not in text:
            return encoding.ids
        tokens = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            # Some tokenizers look for special tokens again after the separator is gone.
            if token in self._added and SEPARATOR in (typed := text[start:end]):
                for character in typed.replace(SEPARATOR, ""):
                    tokens += self._character_tokens(character)
            else:
                tokens.append(token)
        return tokens

    def decode(self, tokens: Iterable[int]) -> str:
        text = b"".join([self.bytes_of(token) for token in tokens]).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_prefix_space else text

    def check(self, tokens: Iterable[int], param: str) -> None:
        """Refuses ids that the model has no row for."""
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.size:
                shown = token if abs(token) < 2**64 else "a huge number"
                raise ApiError(
                    f"{param} holds {shown}, but token ids run from 0 to {self.size - 1}.", param
                )

    def _character_tokens(self, character: str) -> list[int]:
        """After a line feed, which keeps the tokenizer from putting a space before it."""
        return self.encode("\n" + character, False).ids[len(self.encode("\n", False)) :]

    def _bytes_of(self, token: int) -> bytes:
        if token in self._verbatim:
            return self._verbatim[token].encode()
        decoded = self._backend.decode([*self._anchor, token], skip_special_tokens=False)
        text = decoded[self._anchor_length :]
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
