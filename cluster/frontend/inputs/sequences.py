"""From a request's fields and the model's defaults to the sequences that the scheduler runs."""

import hmac
import os
import random
from typing import TYPE_CHECKING, Any

from ....protos.sampling_pb2 import Sampling
from ....protos.scheduler_pb2 import LAST_TOKEN, MEAN, Request
from .. import limits
from ..client.request_state import SequenceState
from ..errors import ApiError
from ..request import Chat, GenerationRequest, PoolingRequest, SamplingParams
from ..tokenizer.vocabulary import Vocabulary
from .lengths import OutputLengths
from .prompts import Prompt

if TYPE_CHECKING:
    from ...config.engine import EngineConfig

_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
# A smaller temperature would overflow float32 logits, and a smaller top_p would round to 0.
_TINY = 1e-5
# The bias of a token in suppress_tokens. It is finite, so that a grammar that needs the token wins.
_SUPPRESSED = -1e30


class SequenceBuilder:
    def __init__(
        self,
        engine_config: "EngineConfig",
        vocabulary: Vocabulary,
        rank: int,
        chat_stop_tokens: list[int],
    ) -> None:
        """`chat_stop_tokens` end a chat's reply, whether or not the model's files list them."""
        self._chat_stop_tokens = chat_stop_tokens
        self._vocabulary = vocabulary
        self._shapes = engine_config.shapes
        self._eos_tokens = engine_config.eos_tokens
        self._shares_prefixes = engine_config.settings.enable_prefix_caching
        pooling = engine_config.spec.pooling
        self._pooling = MEAN if pooling and pooling.pooling_type == "mean" else LAST_TOKEN
        given = engine_config.generation_config
        self._defaults = _NEUTRAL | {k: given[k] for k in _NEUTRAL if given.get(k) is not None}
        self._suppressed = dict.fromkeys(given.get("suppress_tokens") or (), _SUPPRESSED)
        self._lengths = OutputLengths(engine_config)
        # Without the rank, all ingress replicas would hand out the same seeds.
        seed = engine_config.settings.seed
        self._seeds = random.Random(None if seed is None else f"{seed}/{rank}")

    def sampling(self, request: GenerationRequest) -> Sampling:
        """What all of a request's sequences share. It is cheap, so it is checked first."""
        params = request.sampling
        values: dict[str, Any] = {
            name: default if (value := getattr(params, name)) is None else value
            for name, default in self._defaults.items()
        }
        if values["temperature"] < _TINY or values["top_p"] < _TINY:
            values |= {"temperature": 0.0, "top_p": 1.0}
        if not 0 < values["top_k"] < self._vocabulary.size:
            values["top_k"] = 0
        return Sampling(
            **values,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=self._bias(params.logit_bias) | self._suppressed,
            stop_tokens=self._stop_tokens(request),
            min_tokens=self._lengths.min_tokens(request),
            logprobs=self._top_logprobs(params.logprobs, request.param("logprobs")),
            prompt_logprobs=self._top_logprobs(params.prompt_logprobs, "prompt_logprobs"),
        )

    def sequences(
        self,
        request: GenerationRequest,
        sampling: Sampling,
        prompts: list[Prompt],
        key_digest: bytes,
    ) -> list[SequenceState]:
        """In the order of the reply's choices: all of the first prompt's, then the second's."""
        sequences, salt = [], self._salt(request, key_digest)
        lengths = self._max_tokens(request, prompts)
        for prompt, max_tokens in zip(prompts, lengths, strict=True):
            first = Request(
                prompt=prompt.tokens,
                sampling=sampling,
                max_tokens=max_tokens,
                priority=request.priority,
                images=prompt.images.images if prompt.images else (),
                cache_salt=salt if self._shares_prefixes else os.urandom(16),
            )
            first.sampling.seed = self._seed(request.sampling)
            sequences.append(SequenceState(first, prompt.images))
            for choice in range(1, request.sampling.n):
                other = Request()
                other.CopyFrom(first)
                other.sampling.choice = choice
                other.sampling.ClearField("prompt_logprobs")
                sequences.append(SequenceState(other, prompt.images))
        return sequences

    def pooling_sequences(
        self, request: PoolingRequest, prompts: list[list[int]], key_digest: bytes
    ) -> list[SequenceState]:
        salt = self._salt(request, key_digest)
        return [
            SequenceState(
                Request(
                    prompt=prompt,
                    pooling=self._pooling,
                    priority=request.priority,
                    cache_salt=salt if self._shares_prefixes else os.urandom(16),
                )
            )
            for prompt in prompts
        ]

    def _seed(self, params: SamplingParams) -> int:
        return self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64

    def _salt(self, request: GenerationRequest | PoolingRequest, key_digest: bytes) -> bytes:
        """Each API key has a prefix cache of its own, or `cached_tokens` would confirm a guess."""
        if not request.cache_salt:
            return key_digest
        return hmac.digest(key_digest, request.cache_salt.encode(), "sha256")

    def _max_tokens(self, request: GenerationRequest, prompts: list[Prompt]) -> list[int]:
        """For each prompt. Refuses a request whose reply could pass a limit."""
        param, params = request.input_param, request.sampling
        tokens = request.sampling.n * sum(len(prompt.tokens) for prompt in prompts)
        if tokens > limits.MAX_PROMPT_TOKENS:
            raise ApiError(
                f"The prompts, counted n times, have {tokens} tokens; the limit is "
                f"{limits.MAX_PROMPT_TOKENS}. Split the request.",
                param,
            )
        of_prompts = tokens * _logprobs_per_token(params.prompt_logprobs)
        per_token = request.sampling.n * _logprobs_per_token(params.logprobs)
        longest = max((limits.MAX_LOGPROBS - of_prompts) // max(per_token, 1), 1)
        lengths = [self._lengths.max_tokens(request, len(p.tokens), longest) for p in prompts]
        if (total := of_prompts + per_token * sum(lengths)) > limits.MAX_LOGPROBS:
            raise ApiError(
                f"The reply could hold {total} logprobs; the limit is {limits.MAX_LOGPROBS}. "
                "Split the request, or ask for fewer tokens or top logprobs.",
                param if of_prompts > limits.MAX_LOGPROBS else request.param("max_tokens"),
            )
        return lengths

    def _top_logprobs(self, count: int | None, param: str) -> int | None:
        if count is not None and count > (limit := self._shapes.max_logprobs):
            raise ApiError(f"{param} is {count}; the limit is {limit} (--max-logprobs).", param)
        return count

    def _bias(self, bias: dict[int, float]) -> dict[int, float]:
        if len(bias) > (limit := self._shapes.max_bias_entries):
            message = f"logit_bias has {len(bias)} entries; the limit is {limit}."
            raise ApiError(message, "logit_bias")
        self._vocabulary.check(bias, "logit_bias")
        return {token: value for token, value in bias.items() if value}

    def _stop_tokens(self, request: GenerationRequest) -> list[int]:
        params, ends = request.sampling, [*self._eos_tokens]
        if isinstance(request.input, Chat):
            ends += self._chat_stop_tokens
        self._vocabulary.check(params.stop_token_ids, "stop_token_ids")
        tokens = {*params.stop_token_ids, *(() if params.ignore_eos else ends)}
        if len(tokens) > (limit := self._shapes.max_stop_tokens):
            raise ApiError(
                f"stop_token_ids and the end-of-sequence tokens are {len(tokens)} ids; "
                f"the limit is {limit}.",
                "stop_token_ids",
            )
        return sorted(tokens)

    def adapt_to_grammar(
        self, request: GenerationRequest, sampling: Sampling, tag_tokens: frozenset[int]
    ) -> None:
        """A grammar decides where its text ends. It may hold `tag_tokens`."""
        params = request.sampling
        harmless = self._vocabulary.special.difference(tag_tokens).union(self._eos_tokens)
        refused = {
            "min_tokens": params.min_tokens,
            "ignore_eos": params.ignore_eos,
            "stop_token_ids": not harmless.issuperset(params.stop_token_ids),
        }
        for param in filter(refused.get, refused):
            raise ApiError(
                f"{param} cannot be used here: the grammar of a structured output or a forced "
                "tool call decides where it ends.",
                param,
            )
        sampling.min_tokens = 0


def _logprobs_per_token(top_logprobs: int | None) -> int:
    return 0 if top_logprobs is None else top_logprobs + 1
