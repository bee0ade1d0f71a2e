"""The Lark rules of a reply in Harmony."""

import json

from ..parsers.channels.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, NAMESPACE, START
from ..parsers.reasoning import ReasoningState
from ..request import OutputFormat, ToolChoice
from .formats import arguments_schema, with_options
from .lark import LarkGrammar


def harmony_reply(
    grammar: LarkGrammar,
    state: ReasoningState,
    choice: ToolChoice | None,
    answer: OutputFormat | None,
) -> str:
    """The rule of a whole reply. A call ends it, since <|call|> is an end-of-sequence token."""
    channel, message, text = grammar.tag(CHANNEL), grammar.tag(MESSAGE), grammar.any_text()
    grammar.rules += [
        f'next_header: {grammar.tag(END)} {grammar.tag(START)} "assistant"',
        f'header_end: (" json" | " "? {grammar.tag(CONSTRAIN)} ("json" | "JSON"))? {message}',
    ]
    is_forced = choice is not None and choice.is_forced
    content = grammar.part("answer", answer) if answer and not is_forced else text
    call = choice and _call(grammar, choice)
    if state is ReasoningState.OVER:
        # The prompt has begun the final message.
        return f"next_header {call}" if is_forced else content

    reasoning = f"{text} next_header"
    if state is ReasoningState.POSSIBLE:
        reasoning = f'({channel} "analysis" {message} {reasoning})?'
    if is_forced:
        return f"{reasoning} {call}"
    final = f'{channel} "final" header_end {content}'
    preamble = "" if answer else f'({channel} "commentary" {message} {text} next_header)?'
    return f"{reasoning} {preamble} ({f'{call} | {final}' if call else final})"


def _call(grammar: LarkGrammar, choice: ToolChoice) -> str:
    """The recipient stands before or after the channel."""
    channel = grammar.named("channel{}", f'{grammar.tag(CHANNEL)} ("commentary" | "analysis")')
    before, after = [], []
    for tool in choice.tools:
        recipient = json.dumps(f" to={NAMESPACE}{tool.name}")
        arguments = grammar.json(with_options(arguments_schema(tool, choice)))
        before.append(f"{recipient} {channel} header_end {arguments}")
        after.append(f"{recipient} header_end {arguments}")
    return grammar.named("call{}", f"{' | '.join(before)} | {channel} ({' | '.join(after)})")
