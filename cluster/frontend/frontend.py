"""The one way of a request: admit, tokenize, plan the output, submit, and stream events."""

import asyncio
import functools
import time
from typing import TYPE_CHECKING

from . import limits
from .client.request_state import RequestState
from .client.scheduler_client import SchedulerClient
from .errors import model_not_found, overloaded, unavailable
from .inputs.pooling import PoolingPromptBuilder
from .inputs.prompts import Prompt, PromptBuilder
from .inputs.sequences import SequenceBuilder
from .offload import ThreadPools
from .outputs.pooling import PoolingStream
from .outputs.processor import output_processors
from .outputs.stream import OpenRequest, OutputStream
from .parsers.channels.formats import find_channel_format
from .request import GenerationRequest, PoolingRequest
from .request_log import RequestRecord
from .structured.planner import OutputPlanner
from .tokenizer.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ..config.engine import EngineConfig

# Requests that the scheduler does not count yet, or any more: being tokenized, waiting for it to
# come back, or waiting for their client to read. A short queue must not refuse a burst of them.
_MIN_OUTSIDE_SCHEDULER = 1024


class Frontend:
    """Loads the tokenizer, which blocks. After that, use it on one event loop."""

    def __init__(
        self, engine_config: "EngineConfig", client: SchedulerClient, rank: int = 0
    ) -> None:
        """`rank` tells the ingress replicas of one deployment apart."""
        settings, vocab_size = engine_config.settings, engine_config.spec.decoder.vocab_size
        self.engine_config = engine_config
        self.client = client
        self.pools = ThreadPools()
        self.vocabulary = Vocabulary(engine_config.tokenizer_files.small_files(), vocab_size)
        parsers = settings.tool_call_parser, settings.reasoning_parser
        added_tokens = self.vocabulary.tokenizer.get_added_vocab()
        writable = [text for text, token in added_tokens.items() if token < vocab_size]
        channels = find_channel_format(*parsers, engine_config.spec.model_type, writable)
        self.prompts = PromptBuilder(engine_config, self.vocabulary, self.pools, channels)
        self._pooling_prompts = engine_config.spec.pooling and PoolingPromptBuilder(
            engine_config, self.vocabulary, self.pools
        )
        chat_stop_tokens = [added_tokens[channels.stop_tag]] if channels else []
        self._sequences = SequenceBuilder(engine_config, self.vocabulary, rank, chat_stop_tokens)
        self._planner = OutputPlanner(*parsers, added_tokens, vocab_size, self.pools, channels)

        self.open_requests = 0
        self.draining = False
        self._max_outside = max(settings.max_queued_requests, _MIN_OUTSIDE_SCHEDULER)
        self._all_closed = asyncio.Event()

    @property
    def max_body_bytes(self) -> int:
        has_images = self.engine_config.spec.vision is not None
        return limits.MAX_BODY_BYTES_WITH_IMAGES if has_images else limits.MAX_BODY_BYTES

    @property
    def model_names(self) -> list[str]:
        """Those of the base model, then those of the adapters."""
        return [*self.engine_config.served_names, *self.client.engine.loras]

    def check_model(self, name: str | None) -> None:
        """Raises a 404. While the scheduler is away, any name may turn out to be an adapter's."""
        engine = self.client.engine
        may_be_new = self.engine_config.settings.enable_lora and not engine.is_current
        if self.lora_name(name) and name not in engine.loras and not may_be_new:
            raise model_not_found(str(name), self.model_names)

    def lora_name(self, model: str | None) -> str | None:
        """None if a request's `model` means the base model."""
        return model if model and model not in self.engine_config.served_names else None

    def reply_model(self, model: str | None) -> str:
        """What a reply gives as its `model`."""
        return self.lora_name(model) or self.engine_config.served_names[0]

    async def generate(self, request: GenerationRequest, record: RequestRecord) -> OutputStream:
        """Submits the request, or raises ApiError. The caller must close the stream."""
        self._admit()
        prompts: list[Prompt] = []
        try:
            sampling = self._sequences.sampling(request)
            started = time.monotonic()
            prompts = await self.prompts.build(request)
            record.tokenize_seconds = time.monotonic() - started
            plan = await self._planner.plan(request, prompts[0].reasoning)
            if plan.grammar:
                self._sequences.adapt_to_grammar(request, sampling, plan.tag_tokens)
            run = functools.partial(self.pools.run, _size(request, prompts))
            sequences = await run(
                self._sequences.sequences, request, sampling, prompts, record.key_digest
            )
            processors = await run(
                output_processors, request, prompts, sequences, plan, self.vocabulary
            )
        except BaseException:
            if prompts and prompts[0].images:
                prompts[0].images.release()
            self._release()
            raise
        state = RequestState(
            sequences,
            grammar=plan.grammar,
            arrived=record.arrived,
            recovery_timeout=self.engine_config.settings.recovery_timeout,
            wants_each_token=request.stream or bool(request.sampling.stop),
            lora_name=request.lora_name,
        )
        on_close = functools.partial(self._on_close, record)
        stream = OutputStream(self.client, state, processors, request, on_close)
        self.client.submit(state)
        return stream

    async def pool(self, request: PoolingRequest, record: RequestRecord) -> PoolingStream:
        """As `generate`, for a model that embeds or scores."""
        assert self._pooling_prompts is not None
        self._admit()
        try:
            started = time.monotonic()
            prompts = await self._pooling_prompts.build(request)
            record.tokenize_seconds = time.monotonic() - started
            sequences = await self.pools.run(
                sum(len(prompt) // 8 + 64 for prompt in prompts),
                self._sequences.pooling_sequences,
                *(request, prompts, record.key_digest),
            )
        except BaseException:
            self._release()
            raise
        state = RequestState(
            sequences,
            grammar="",
            arrived=record.arrived,
            recovery_timeout=self.engine_config.settings.recovery_timeout,
            wants_each_token=False,
            lora_name=request.lora_name,
        )
        stream = PoolingStream(self.client, state, functools.partial(self._on_close, record))
        self.client.submit(state)
        return stream

    async def drain(self, timeout: float) -> bool:
        """Refuses new requests, and says whether the open ones ended within `timeout` seconds."""
        self.draining = True
        try:
            async with asyncio.timeout(timeout):
                while self.open_requests:
                    await self._all_closed.wait()
        except TimeoutError:
            return False
        return True

    async def close(self) -> None:
        """Ends the requests that are still open with a 503, and closes the client."""
        self.draining = True
        await self.client.close()
        await self.prompts.close()
        self.pools.close()

    def _admit(self) -> None:
        if self.draining:
            raise unavailable("The server is shutting down.")
        if self.open_requests - self.client.accepted_requests >= self._max_outside:
            raise overloaded(f"{self._max_outside} requests are waiting at the ingress already.")
        self.open_requests += 1
        self._all_closed.clear()

    def _release(self) -> None:
        self.open_requests -= 1
        if not self.open_requests:
            self._all_closed.set()

    def _on_close(self, record: RequestRecord, stream: OpenRequest) -> None:
        if images := stream.state.sequences[0].images:
            images.release()
        self._release()
        # The times of a cancelled sequence come with its Finish, a moment later.
        if stream.state.unfinished:
            stream.state.on_end = functools.partial(record.log_finished, stream)
        else:
            record.log_finished(stream)


def _size(request: GenerationRequest, prompts: list[Prompt]) -> int:
    """Of the work of setting up the sequences, in which copying a token counts for little."""
    return sum(len(prompt.tokens) // 8 + 64 * request.sampling.n for prompt in prompts)
