"""Turns the tool calls in a model's text into deltas, as the text arrives."""

import json
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ..events import Delta, FinishReason, TextDelta, ToolCallDelta, ToolCallStart
from ..request import ToolChoice
from .call_scanner import CallScanner
from .tags import split_at
from .xml_scanner import CALL_CLOSER, FUNCTION_OPENER, XmlCallScanner, write_function


@dataclass(frozen=True)
class CallFormat:
    """How a family of models writes its calls."""

    opener: str
    # In a call that is a JSON object. A call without it is in Qwen3-Coder's XML tags.
    arguments_key: str
    # With a closer each call stands between the two tags. Without, the calls are separated by
    # semicolons, and the opener is optional at the start of the reply.
    closer: str = ""

    @property
    def is_xml(self) -> bool:
        return not self.arguments_key

    @property
    def openers(self) -> tuple[str, ...]:
        """The tags at which a call may start within content. Qwen3-Coder may skip the first."""
        return (self.opener, FUNCTION_OPENER) if self.is_xml else (self.opener,)

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        """The text of calls, each given as its name and its arguments."""
        texts = (
            write_function(name, arguments)
            if self.is_xml
            else json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
            for name, arguments in calls
        )
        if not self.closer:
            return "; ".join(texts)
        return "\n".join(f"{self.opener}\n{text}\n{self.closer}" for text in texts)


HERMES = CallFormat("<tool_call>", "arguments", closer="</tool_call>")
LLAMA3 = CallFormat("<|python_tag|>", "parameters")
QWEN3_CODER = CallFormat("<tool_call>", "", closer=CALL_CLOSER)
CALL_FORMATS = {"hermes": HERMES, "llama3_json": LLAMA3, "qwen3_coder": QWEN3_CODER}


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class ToolParser:
    """Gives the same result however the text is cut into pieces.

    Text that opens like a call counts as one once its name is known. If it ends before that, it
    is content, so nothing that the model wrote is lost.
    """

    def __init__(self, call_format: CallFormat, choice: ToolChoice, calls_in_prose: bool) -> None:
        """`calls_in_prose` is whether a call may follow content, or only open the reply."""
        self._call_format = call_format
        self._choice = choice
        self._calls_in_prose = calls_in_prose
        # Each state consumes what it can of `_text`, and returns whether another should go on.
        self._state: Callable[[bool], bool] = self._before_call
        self._text = ""
        self._deltas: list[Delta] = []
        self._num_calls = 0
        # Whether content stands before the last call, and none after it yet.
        self._has_content = self._needs_separator = False
        self._scanner: CallScanner | XmlCallScanner = CallScanner()
        # Whether the call has no tags of its own, and so may be something else.
        self._is_bare = False
        # The text of a call that has no name so far.
        self._unnamed = ""
        self._is_named = False

    def feed(self, text: str, ending: FinishReason | None) -> list[Delta]:
        """`ending` comes with the last text."""
        self._text += text
        while self._state(ending is not None):
            pass
        is_open = self._state == self._in_call and self._is_named
        if ending == "stop" and is_open and isinstance(self._scanner, XmlCallScanner):
            self._scanner.finish()
            self._pass_arguments()
        deltas, self._deltas = self._deltas, []
        return deltas

    def _add_content(self, content: str) -> None:
        if content:
            self._deltas.append(TextDelta("\n" * self._needs_separator + content))
            self._has_content, self._needs_separator = True, False

    def _add_to_call(self, delta: ToolCallStart | ToolCallDelta) -> None:
        if self._choice.parallel or delta.index == 0:
            self._deltas.append(delta)

    def _before_call(self, final: bool) -> bool:
        """At the start of the reply, or after a call."""
        opener, closer = self._call_format.opener, self._call_format.closer
        rest = self._text.lstrip()
        if self._num_calls:
            # Separators, and a brace too many.
            rest = rest.lstrip(";,} \n").removeprefix(closer).lstrip()
        if rest.startswith(opener):
            return self._open_call(rest.removeprefix(opener))
        if not closer and rest.startswith("{"):
            return self._open_call(rest)
        undecided = opener.startswith(rest) or (self._num_calls and closer.startswith(rest))
        if undecided and not final:
            return False
        if self._num_calls:
            self._text = "" if undecided else rest
        self._state = self._in_prose
        return True

    def _in_prose(self, final: bool) -> bool:
        if not self._calls_in_prose:
            self._add_content(self._text)
            self._text = ""
            return False
        splits = (split_at(self._text, tag, final) for tag in self._call_format.openers)
        content, self._text, found = min(splits, key=lambda split: len(split[0]))
        self._add_content(content)
        return found and self._open_call(self._text.lstrip().removeprefix(self._call_format.opener))

    def _open_call(self, rest: str) -> bool:
        self._unnamed = self._text.removesuffix(rest)
        if not self._call_format.closer:
            # A special token, which is never content.
            self._unnamed = self._unnamed.replace(self._call_format.opener, "")
        self._is_bare = self._call_format.opener not in self._unnamed
        self._scanner = XmlCallScanner(self._choice) if self._call_format.is_xml else CallScanner()
        self._text, self._is_named = rest, False
        self._state = self._in_call
        return True

    def _in_call(self, final: bool) -> bool:
        scanner = self._scanner
        if not self._is_named and not self._find_name():
            if not (final or scanner.ended or self._is_other_text()):
                return False
            self._add_content(self._unnamed)
            self._state = self._in_prose
            return True
        if not scanner.ended:
            self._text = scanner.feed(self._text)
        self._pass_arguments()
        if scanner.ended:
            self._state = self._before_call
        return scanner.ended

    def _pass_arguments(self) -> None:
        if arguments := self._scanner.take_arguments():
            self._add_to_call(ToolCallDelta(self._num_calls - 1, arguments))

    def _find_name(self) -> bool:
        # By single characters, so that the decision falls at the same one in a stream and a whole.
        scanner, read = self._scanner, 0
        for char in self._text:
            read += not scanner.feed(char)
            if scanner.name is not None or scanner.ended or self._is_other_text():
                break
        self._unnamed += self._text[:read]
        self._text = self._text[read:]
        if scanner.name is None or self._is_other_text():
            return False
        self._add_to_call(ToolCallStart(self._num_calls, new_call_id(), scanner.name))
        self._num_calls += 1
        self._is_named, self._needs_separator = True, self._has_content
        return True

    def _is_other_text(self) -> bool:
        """Without tags, only its keys and name tell a call from an answer."""
        if not self._is_bare:
            return False
        name = self._scanner.name
        unknown = name is not None and all(tool.name != name for tool in self._choice.tools)
        return unknown or self._scanner.has_other_keys
