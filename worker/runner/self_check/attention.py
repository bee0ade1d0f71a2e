"""Checks paged attention against plain attention, for each kind of layer."""

from dataclasses import replace

import numpy as np
import torch

from ....protos.shapes_pb2 import Shapes
from ...backend.device import Device
from ...backend.layers.attention_metadata import AttentionMetadata, metadata_specs
from ...backend.registry import backend_for
from ...backend.tensors import Graph, Tensors, TensorSpec, to_numpy, torch_dtype
from ...config import WorkerConfig
from ...models.spec import AttentionSpec
from ...weights.formats import FP8
from ...weights.sharding import stored_heads
from .base import Check, RunGraph, failure, stage_mixers

# Each step has one token of a sequence, a chunk of a second one's prompt, and padding.
_TOKENS = 64
_CHUNKS = (1, 47)
_PAGES = ((2, 4), (3, 1))
# The TPU kernel's softmax in bfloat16 errs by up to 0.08 here, and a wrong key or value by over 1.
_TOLERANCE = 0.25
# A window is shortened to this, so that the sequences pass it.
_MAX_WINDOW = 40


def _graph(config: WorkerConfig, number: int) -> Graph:
    mixer, shapes = stage_mixers(config, AttentionSpec)[number], _small_pool(config.shapes)
    backend = backend_for(replace(config, shapes=shapes))

    def attend(resident: Tensors, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        q, k, v, *metadata = inputs
        sinks, window = _sinks(mixer, q), _window(mixer)
        out, resident["cache"] = backend.attend(
            q, k, v, resident["cache"], AttentionMetadata(*metadata), sinks, window
        )
        return (out,)

    heads = stored_heads(mixer, config.tensor_parallel_size)
    qkv = [
        TensorSpec((_TOKENS, len(each), mixer.head_dim), config.dtype)
        for each in (heads.queries, heads.kv, heads.kv)
    ]
    inputs = (*qkv, *_metadata_specs(shapes))
    updates = backend.cache_specs(mixer, shapes.num_pages)
    return Graph("check_attention", number, attend, inputs, updates=updates)


def _run(config: WorkerConfig, number: int, device: Device, run: RunGraph) -> None:
    """Feeds two sequences through a small cache, until one has crossed into its second page."""
    graph, shapes = _graph(config, number), _small_pool(config.shapes)
    steps = shapes.page_size // max(_CHUNKS) + 1
    mixer = stage_mixers(config, AttentionSpec)[number]
    kv_dtype = FP8 if mixer.cache_dtype == "fp8" else mixer.cache_dtype or config.dtype
    sequences = [_random_qkv(graph.inputs[:3], steps * chunk, kv_dtype) for chunk in _CHUNKS]
    expected = tuple(_plain_attention(mixer, *qkv) for qkv in sequences)
    cache = device.zeros(graph.updates["cache"])
    for step in range(steps):
        qkv = [_tokens_of(step, parts) for parts in zip(*sequences, strict=True)]
        inputs = (device.upload(to_numpy(each)) for each in (*qkv, *_metadata_of(step, shapes)))
        cache, out = run(graph.name, graph.size, cache, *inputs)
        errors = device.download(out).astype(np.float32) - _tokens_of(step, expected).numpy()
        error = np.abs(errors[: sum(_CHUNKS)]).max()
        if not error <= _TOLERANCE:
            raise failure(
                f"paged attention differs from plain attention by {error:.3g}, where "
                f"{_TOLERANCE} is allowed, with a cache of {list(cache.shape)} in {cache.dtype}"
            )


def _metadata_specs(shapes: Shapes) -> list[TensorSpec]:
    specs = metadata_specs(shapes.max_num_seqs, _TOKENS, shapes.pages_per_slot)
    return [specs[field] for field in AttentionMetadata._fields]


def _small_pool(shapes: Shapes) -> Shapes:
    """The kernel is built from these sizes, so they are the deployment's where they can be."""
    return Shapes(
        page_size=min(max(shapes.page_size, _TOKENS), 1024),
        num_pages=5,
        max_num_seqs=max(shapes.max_num_seqs, 2),
        pages_per_slot=max(shapes.pages_per_slot, 2),
    )


def _random_qkv(specs: tuple[TensorSpec, ...], length: int, kv_dtype: str) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(length)
    q, k, v = (torch.randn(length, *spec.shape[1:], generator=generator) for spec in specs)
    k, v = (x.to(torch_dtype(kv_dtype)) for x in (k, v))
    # Long queries single out a few keys. An average over many would hide a wrong one.
    return [x.to(torch_dtype(specs[0].dtype)) for x in (4 * q, k, v)]


def _window(mixer: AttentionSpec) -> int | None:
    return mixer.sliding_window and min(mixer.sliding_window, _MAX_WINDOW)


def _sinks(mixer: AttentionSpec, q: torch.Tensor) -> torch.Tensor | None:
    """Of about the size of the best scores."""
    return torch.arange(q.shape[1], device=q.device).float() % 8 + 4 if mixer.has_sinks else None


def _plain_attention(mixer: AttentionSpec, *qkv: torch.Tensor) -> torch.Tensor:
    length, heads, head_dim = qkv[0].shape
    q, k, v = (x.float().repeat_interleave(heads // x.shape[1], 1).transpose(0, 1) for x in qkv)
    distances = torch.arange(length)[:, None] - torch.arange(length)
    is_seen = (distances >= 0) & (distances < (_window(mixer) or length))
    scores = (q @ k.mT * head_dim**-0.5).masked_fill(~is_seen, -torch.inf)
    if (sinks := _sinks(mixer, qkv[0])) is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, length, 1)], dim=-1)
    return (scores.softmax(-1)[..., :length] @ v).transpose(0, 1)


def _tokens_of(step: int, sequences: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """The step's rows of each sequence, as a flat, padded batch."""
    rows = [x[step * n : (step + 1) * n] for x, n in zip(sequences, _CHUNKS, strict=True)]
    return torch.cat([*rows, rows[0].new_zeros(_TOKENS - sum(_CHUNKS), *rows[0].shape[1:])])


def _metadata_of(step: int, shapes: Shapes) -> AttentionMetadata:
    metadata = AttentionMetadata(
        *(torch.zeros(s.shape, dtype=torch.int32) for s in _metadata_specs(shapes))
    )
    pages, chunks = torch.tensor(_PAGES), torch.tensor(_CHUNKS)
    slots = (pages[..., None] * shapes.page_size + torch.arange(shapes.page_size)).flatten(1)
    metadata.slot_mapping[:] = _tokens_of(step, tuple(slots))
    metadata.kv_lens[:2] = (step + 1) * chunks
    metadata.page_indices[:2, :2] = pages
    metadata.cu_q_lens[1], metadata.cu_q_lens[2:] = _CHUNKS[0], sum(_CHUNKS)
    metadata.num_seqs[0] = 2
    return metadata


CHECK = Check(lambda config: len(stage_mixers(config, AttentionSpec)), _graph, _run)
