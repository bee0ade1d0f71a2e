"""The channel formats, and which of them a server's model writes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from .....protos.errors import StartError
from ...request import ToolChoice
from ..reasoning import ReasoningState
from . import gemma4, harmony
from .parser import ChannelParser


@dataclass(frozen=True)
class ChannelFormat:
    """One parser reads both its reasoning and its calls, so either flag chooses it."""

    tool_call_parser: str
    reasoning_parser: str
    # These need no flag.
    model_types: tuple[str, ...]
    # Its special tokens, and the one with which the model ends a reply to wait for a tool.
    tags: tuple[str, ...]
    stop_tag: str
    state_after: Callable[[str], ReasoningState]
    new_parser: Callable[[ReasoningState, ToolChoice | None], ChannelParser]


HARMONY = ChannelFormat(
    tool_call_parser="openai",
    reasoning_parser="openai_gptoss",
    model_types=("gpt_oss",),
    tags=harmony.TAGS,
    stop_tag=harmony.CALL,
    state_after=harmony.state_after,
    new_parser=harmony.HarmonyParser,
)
GEMMA4 = ChannelFormat(
    tool_call_parser="gemma4",
    reasoning_parser="gemma4",
    model_types=("gemma4", "gemma4_text"),
    tags=gemma4.TAGS,
    stop_tag=gemma4.RESPONSE_OPENER,
    state_after=gemma4.state_after,
    new_parser=gemma4.Gemma4Parser,
)
CHANNEL_FORMATS = (HARMONY, GEMMA4)


def find_channel_format(
    tool_call_parser: str | None,
    reasoning_parser: str | None,
    model_type: str,
    added_tokens: Collection[str],
) -> ChannelFormat | None:
    """The one that the flags name, or without flags the model's own. Raises StartError."""
    for format in CHANNEL_FORMATS:
        missing = [tag for tag in format.tags if tag not in added_tokens]
        if not (tool_call_parser or reasoning_parser):
            if model_type in format.model_types and not missing:
                return format
        elif (
            tool_call_parser == format.tool_call_parser
            or reasoning_parser == format.reasoning_parser
        ):
            if missing:
                raise StartError(
                    f"The parser {tool_call_parser or reasoning_parser} needs the token "
                    f"{missing[0]}, which this model lacks. Choose the model's own "
                    "--tool-call-parser and --reasoning-parser."
                )
            return format
    return None
