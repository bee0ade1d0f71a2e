"""Writing a conversation as the text that the model was trained on."""

import inspect
import json
from typing import Any

import jinja2

from ...worker.errors import StartError
from .errors import ApiError
from .schemas import Conversation, ImagePart, Message, RefusalPart, TextPart, ToolCall


class ChatTemplate:
    """The tokenizer's template, or `override` in its place."""

    def __init__(self, tokenizer: Any, override: str | None) -> None:
        self._tokenizer = tokenizer
        self._override = override
        # Passed as keywords, these would steer transformers and never reach the template.
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*parameters, "self", "messages", "conversations"}
        self._compile()

    @property
    def default(self) -> str | None:
        """The template of a chat without tools."""
        template = self._override or self._tokenizer.chat_template
        return template.get("default") if isinstance(template, dict) else template

    def source(self, chat: Conversation) -> str:
        try:
            return self._tokenizer.get_chat_template(self._override, chat.tools or None)
        except ValueError:
            raise ApiError(
                "This model has no chat template. Start the server with --chat-template, "
                "or use /v1/completions.",
                "messages",
            ) from None

    def render(self, chat: Conversation, messages: list[dict[str, Any]], source: str) -> str:
        if chat.continue_final_message and chat.add_generation_prompt:
            raise ApiError(
                "continue_final_message and add_generation_prompt cannot both be true.",
                "continue_final_message",
            )
        opens_turn = not chat.continue_final_message and chat.add_generation_prompt is not False
        variables = self._variables(chat, source)
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=chat.tools or None,
                documents=chat.documents,
                chat_template=source,
                add_generation_prompt=opens_turn,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:
            # A template is a program, and may fail in any way on an unexpected conversation.
            message = f"The chat template refuses these messages: {error!s:.300}"
            raise ApiError(message, "messages") from None

    def _variables(self, chat: Conversation, source: str) -> dict[str, Any]:
        variables = chat.chat_template_kwargs
        if taken := self._reserved.intersection(variables):
            param = "chat_template_kwargs"
            raise ApiError(f"{param} may not set {', '.join(sorted(taken))}.", param)
        for field in ("reasoning_effort", "documents"):
            if getattr(chat, field) and field not in source:
                raise ApiError(f"This model's chat template has no use for {field}.", field)
        if chat.reasoning_effort:
            return {"reasoning_effort": chat.reasoning_effort, **variables}
        return variables

    def _compile(self) -> None:
        """Finds a broken template at the start, and spares the first request the wait."""
        if self.default is None:
            return
        try:
            self._tokenizer.apply_chat_template(
                [{"role": "user", "content": ""}], chat_template=self.default, tokenize=False
            )
        except jinja2.TemplateSyntaxError as error:
            raise StartError(
                f"The chat template is broken in line {error.lineno}: {error.message} "
                "Give a valid one with --chat-template."
            ) from None
        except Exception:
            # It compiled, and only dislikes this conversation.
            return


def template_messages(chat: Conversation, source: str) -> list[dict[str, Any]]:
    """The messages as plain values, in the form that templates expect."""
    return [_plain(message, source) for message in chat.messages]


def as_text(messages: list[dict[str, Any]], model: str) -> list[dict[str, Any]]:
    """Joins lists of parts into strings, for a model that takes no images."""
    for i, message in enumerate(messages):
        if isinstance(parts := message["content"], list):
            for j, part in enumerate(parts):
                if part["type"] != "text":
                    param = f"messages[{i}].content[{j}]"
                    raise ApiError(f"{param} is an image, but {model} is a text model.", param)
            message["content"] = "\n".join(part["text"] for part in parts)
    return messages


def _plain(message: Message, source: str) -> dict[str, Any]:
    content = message.content or message.refusal or ""
    plain: dict[str, Any] = {
        "role": message.role,
        "content": content if isinstance(content, str) else [_part(part) for part in content],
    }
    if message.role == "developer" and "developer" not in source:
        plain["role"] = "system"
    if message.name is not None:
        plain["name"] = message.name
    if message.tool_call_id is not None:
        plain["tool_call_id"] = message.tool_call_id
    if reasoning := message.reasoning_content or message.reasoning:
        plain["reasoning_content"] = reasoning
    if message.tool_calls:
        plain["tool_calls"] = [_call(call) for call in message.tool_calls]
    return plain


def _part(part: TextPart | ImagePart | RefusalPart) -> dict[str, Any]:
    if isinstance(part, ImagePart):
        return {"type": "image_url", "image_url": {"url": part.image_url.url}}
    return {"type": "text", "text": part.text if isinstance(part, TextPart) else part.refusal}


def _call(call: ToolCall) -> dict[str, Any]:
    """OpenAI sends arguments as a string of JSON, and templates write them out as JSON again."""
    arguments = call.function.arguments
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}")
            json.dumps(arguments, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            # A model may have written broken arguments, and its history must still be accepted.
            arguments = call.function.arguments
    function = {"name": call.function.name, "arguments": arguments}
    return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})
