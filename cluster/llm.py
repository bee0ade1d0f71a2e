"""podserve for a job script: start or attach, then generate for a list of prompts, or embed them.

with LLM.start("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    for reply in llm.generate(["The capital of France is"], max_tokens=8):
        print(reply.text)
"""

import asyncio
import sys
import uuid
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, Self, TypedDict, Unpack

import numpy as np
from anyio.from_thread import start_blocking_portal
from pydantic import BaseModel, ValidationError
from tqdm.auto import tqdm

from ..protos.errors import StartError
from .api.errors import error_body
from .api.schema.unsupported import NO_EFFECT
from .api.serving import EMBEDDINGS_ROUTE, ROUTES
from .batch import llm_inputs
from .batch.dispatch import open_dispatcher
from .batch.inputs.requests import CHAT_URL, COMPLETIONS_URL
from .batch.outputs.answers import finish_reason, first_embedding, first_text, token_counts
from .config.parsing import parse_settings
from .config.settings import DEFAULT_MODEL
from .frontend.errors import ApiError
from .runtime.launcher.engine import Engine, attach_engine, start_engine

__all__ = ["LLM", "Options", "Reply", "RequestError", "StartError"]


class Options(TypedDict, total=False):
    """Fields of the HTTP request, with the same meanings and defaults."""

    # The name of an adapter. Without it, the base model answers.
    model: str
    max_tokens: int
    min_tokens: int
    n: int
    seed: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    stop: str | list[str]
    logprobs: bool | int
    top_logprobs: int
    # A pydantic class stands for its JSON schema.
    response_format: dict[str, Any] | type[BaseModel]
    structured_outputs: dict[str, Any]
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    truncate_prompt_tokens: int
    # Of `embed` alone.
    dimensions: int
    # Any other field of the request.
    extra_body: dict[str, Any]


Prompt = str | Sequence[int] | Mapping[str, Any]
# One dict for all prompts, or one for each: a list, or the rows of a DataFrame.
OptionsForEach = Options | Iterable[Options | None] | None


class RequestError(Exception):
    """Raised on reading the result of a request that was refused, or that cannot be parsed."""


@dataclass(frozen=True)
class Reply:
    """What HTTP gives for one prompt or chat. The properties read its first choice."""

    status: int
    body: dict[str, Any]
    # Which item of the call it answers, such as "prompts[3]".
    _item: str = field(default="", compare=False, repr=False)
    _response_model: type[BaseModel] | None = field(default=None, compare=False, repr=False)

    @property
    def error(self) -> str | None:
        """Why it was refused, or why its answer is no instance of `response_format`."""
        cause = self._parsed[1] if self.status == 200 else self.body["error"]["message"]
        return f"{self._item}: {cause}" if cause is not None and self._item else cause

    @property
    def text(self) -> str:
        if (text := first_text(self._result)) is None:
            raise TypeError("A reply of embed has no text.")
        return text

    @property
    def parsed(self) -> Any:
        """The text as an instance of the pydantic class that was given as `response_format`."""
        if self.error is not None:
            raise RequestError(self.error)
        if self._response_model is None:
            raise TypeError("parsed needs a pydantic class as response_format.")
        return self._parsed[0]

    @property
    def embedding(self) -> np.ndarray:
        """[dimensions], in float32."""
        if (vector := first_embedding(self._result)) is None:
            raise TypeError("Only a reply of embed has an embedding.")
        return vector

    @property
    def finish_reason(self) -> str:
        return finish_reason(self._result) or "stop"

    @property
    def prompt_tokens(self) -> int:
        return token_counts(self._result)[0]

    @property
    def completion_tokens(self) -> int:
        return token_counts(self._result)[1]

    @property
    def _result(self) -> dict[str, Any]:
        if self.status != 200:
            raise RequestError(self.error)
        return self.body

    @cached_property
    def _parsed(self) -> tuple[BaseModel | None, str | None]:
        """The instance, or why there is none."""
        if self._response_model is None:
            return None, None
        try:
            return self._response_model.model_validate_json(self.text), None
        except ValidationError as error:
            is_cut_off = self.finish_reason == "length"
            return None, "The answer was cut off. Raise max_tokens." if is_cut_off else str(error)


class _Method(NamedTuple):
    url: str
    # The name of its first argument, and the field of the request that an item goes to.
    argument: str
    field: str
    read: Callable[[Any], Any]


_GENERATE = _Method(COMPLETIONS_URL, "prompts", "prompt", llm_inputs.read_prompt)
_CHAT = _Method(CHAT_URL, "chats", "messages", llm_inputs.read_chat)
_EMBED = _Method(EMBEDDINGS_ROUTE, "prompts", "input", llm_inputs.read_prompt)


class LLM:
    """Made by `start` or `attach`. Leaving its `with` block, or `close`, frees what it holds."""

    def __init__(self, engine: AbstractContextManager[Engine], *, background: bool) -> None:
        with ExitStack() as stack:
            running = stack.enter_context(engine)
            # On a thread of its own, so that the caller may have a loop too, as a notebook does.
            self._portal = stack.enter_context(start_blocking_portal())
            dispatching = open_dispatcher(running, background)
            self._dispatcher = stack.enter_context(
                self._portal.wrap_async_context_manager(dispatching)
            )
            self._stack: ExitStack | None = stack.pop_all()

    @classmethod
    def start(cls, model: str = DEFAULT_MODEL, **flags: Any) -> Self:
        """Starts workers, as `podserve batch` does. `flags` are engine flags with underscores."""
        return cls(start_engine(parse_settings(flags, {"model": str(model)})), background=False)

    @classmethod
    def attach(cls, ray_address: str | None = None) -> Self:
        """Uses the podserve that serves on the Ray cluster, behind its live traffic."""
        return cls(attach_engine(ray_address), background=True)

    def generate(
        self,
        prompts: Iterable[Prompt],
        options: OptionsForEach = None,
        *,
        use_tqdm: bool | None = None,
        **shared: Unpack[Options],
    ) -> list[Reply]:
        """Completes each prompt, of text or token ids. The replies are in the same order.

        As in vLLM, a prompt may also be {"prompt": text} or {"prompt_token_ids": ids}. `options`
        win over `shared`. Without `use_tqdm`, a terminal or a notebook shows a progress bar.
        """
        items = llm_inputs.prompt_list(prompts, "generate")
        return self._ask(_GENERATE, items, options, shared, use_tqdm)

    def chat(
        self,
        chats: Iterable[Sequence[Mapping[str, Any]]],
        options: OptionsForEach = None,
        *,
        use_tqdm: bool | None = None,
        **shared: Unpack[Options],
    ) -> list[Reply]:
        """Answers each chat, a list of OpenAI's messages. The replies are in the same order."""
        return self._ask(_CHAT, llm_inputs.chat_list(chats), options, shared, use_tqdm)

    def embed(
        self,
        prompts: Iterable[Prompt],
        options: OptionsForEach = None,
        *,
        use_tqdm: bool | None = None,
        **shared: Unpack[Options],
    ) -> list[Reply]:
        """Embeds each prompt, of text or token ids. The replies are in the same order."""
        items = llm_inputs.prompt_list(prompts, "embed")
        # As a list of Python's floats, a vector would take six times the memory.
        fields = {"encoding_format": "base64", **shared}
        return self._ask(_EMBED, items, options, fields, use_tqdm)

    def close(self) -> None:
        if self._stack is not None:
            stack, self._stack = self._stack, None
            stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(
        self,
        method: _Method,
        items: list[Any],
        options: OptionsForEach,
        shared: Mapping[str, Any],
        use_tqdm: bool | None,
    ) -> list[Reply]:
        if self._stack is None:
            raise RuntimeError("This LLM is closed.")
        fields = ROUTES[method.url].schema.model_fields
        known = {*fields, *NO_EFFECT, "extra_body"}
        if method is not _EMBED:
            known |= Options.__annotations__.keys() - {"dimensions"}
        common = llm_inputs.read_options(shared, known)
        if isinstance(options, Mapping):
            common, options = common | llm_inputs.read_options(options, known), None
        own = llm_inputs.options_for_each(options, len(items))
        if use_tqdm is None:
            use_tqdm = sys.stderr.isatty() or "ipykernel" in sys.modules
        replies: dict[int, Reply] = {}

        async def answer(index: int) -> None:
            name = f"{method.argument}[{index}]"
            try:
                body = common | llm_inputs.read_options(own[index], known, is_row=True)
                body[method.field] = method.read(items[index])
                if model := llm_inputs.response_model(body):
                    body["response_format"] = llm_inputs.response_format(model)
            except (TypeError, RecursionError) as error:
                replies[index] = Reply(400, error_body(ApiError(str(error)), method.url), name)
            else:
                status, result = await self._dispatcher.answer(method.url, body, uuid.uuid4().hex)
                replies[index] = Reply(status, result, name, model)
            bar.update()

        with tqdm(total=len(items), unit=f" {method.argument}", disable=not use_tqdm) as bar:
            work = self._portal.start_task_soon(self._answer_all, answer, len(items))
            try:
                work.result()
            except ExceptionGroup as group:
                raise group.exceptions[0] from None
            finally:
                work.cancel()
        return [replies[index] for index in range(len(items))]

    async def _answer_all(
        self, answer: Callable[[int], Coroutine[Any, Any, None]], count: int
    ) -> None:
        async with asyncio.TaskGroup() as group:
            for index in range(count):
                await self._dispatcher.start(group, partial(answer, index))
