"""Checks a gated delta net's kernel against the recurrence, taken a token at a time."""

import numpy as np
import torch
from torch.nn import functional

from ...backend.device import Device
from ...backend.layers.attention_metadata import RecurrentMetadata, metadata_specs
from ...backend.registry import backend_for
from ...backend.tensors import Graph, Tensors, TensorSpec, to_numpy, torch_dtype
from ...config import WorkerConfig
from ...models.layers.context import DeltaNetInputs
from ...models.spec import GatedDeltaNetSpec
from ...weights.sharding import stored_heads
from .base import Check, RunGraph, failure, stage_mixers

# Each step has one token of a sequence, a chunk of a second one, and padding.
_TOKENS, _CHUNKS = 64, (1, 47)
# For each step: the pages that the two sequences read, and those that they write.
_STEPS = (((0, 0), (2, 3)), ((2, 3), (2, 1)))
_NUM_PAGES = 4
_BY_TOKEN = 5
# Of the largest output. It leaves room for the rounding of bfloat16.
_TOLERANCE = 0.05


def _graph(config: WorkerConfig, number: int) -> Graph:
    mixer = stage_mixers(config, GatedDeltaNetSpec)[number]
    backend, count = backend_for(config), len(DeltaNetInputs._fields)

    def delta_rule(resident: Tensors, *inputs: torch.Tensor) -> tuple[torch.Tensor]:
        values, metadata = DeltaNetInputs(*inputs[:count]), RecurrentMetadata(*inputs[count:])
        out, resident["conv_state"], resident["state"] = backend.gated_delta_rule(
            values, resident["conv_state"], resident["state"], metadata
        )
        return (out,)

    stored = stored_heads(mixer, config.tensor_parallel_size)
    heads, k_size = len(stored.queries), len(stored.kv) * mixer.k_head_dim
    sizes = (k_size, k_size, heads * mixer.v_head_dim)
    metadata = metadata_specs(max(config.shapes.max_num_seqs, 2), _TOKENS, 0)
    inputs = (
        *(TensorSpec((_TOKENS, size), config.dtype) for size in (*sizes, heads, heads)),
        *(TensorSpec((size, 1, mixer.conv_kernel_size), config.dtype) for size in sizes),
        *[TensorSpec((heads,), "float32")] * 2,
        *(metadata[field] for field in RecurrentMetadata._fields),
    )
    updates = backend.cache_specs(mixer, _NUM_PAGES)
    return Graph("check_delta_rule", number, delta_rule, inputs, updates=updates)


def _run(config: WorkerConfig, number: int, device: Device, run: RunGraph) -> None:
    graph, generator = _graph(config, number), torch.Generator().manual_seed(0)

    def random(spec: TensorSpec, *first_axes: int) -> torch.Tensor:
        values = torch.randn(*first_axes, *spec.shape, generator=generator)
        return values.to(torch_dtype(spec.dtype))

    specs = graph.inputs[: len(DeltaNetInputs._fields)]
    by_token = [random(spec, len(_STEPS)) for spec in specs[:_BY_TOKEN]]
    weights = [random(spec) for spec in specs[_BY_TOKEN:]]
    # A slow decay, so that the second step depends on the first.
    weights[-2] -= 4
    states, outputs = list(map(device.zeros, graph.updates.values())), []
    for step in range(len(_STEPS)):
        inputs = (*(x[step] for x in by_token), *weights, *_metadata_of(step, graph))
        uploaded = (device.upload(to_numpy(each)) for each in inputs)
        *states, out = run(graph.name, graph.size, *states, *uploaded)
        outputs.append(device.download(out).astype(np.float32))
    for rows in (slice(_CHUNKS[0]), slice(_CHUNKS[0], sum(_CHUNKS))):
        tokens = (x[:, rows].flatten(0, 1) for x in by_token)
        sequence = DeltaNetInputs(*(x.float() for x in (*tokens, *weights)))
        mixer = stage_mixers(config, GatedDeltaNetSpec)[number]
        expected = _plain_delta_rule(mixer, sequence).numpy()
        errors = np.concatenate([out[rows] for out in outputs]) - expected
        error = np.abs(errors).max() / np.abs(expected).max()
        if not error <= _TOLERANCE:
            raise failure(
                f"the gated delta rule differs from the plain recurrence by {error:.3g} of its "
                f"output, where {_TOLERANCE} is allowed"
            )


def _metadata_of(step: int, graph: Graph) -> RecurrentMetadata:
    specs = graph.inputs[len(DeltaNetInputs._fields) :]
    metadata = RecurrentMetadata(*(torch.zeros(each.shape, dtype=torch.int32) for each in specs))
    metadata.kv_lens[:2] = (step + 1) * torch.tensor(_CHUNKS)
    metadata.read_pages[:2], metadata.write_pages[:2] = torch.tensor(_STEPS[step])
    metadata.cu_q_lens[1], metadata.cu_q_lens[2:] = _CHUNKS[0], sum(_CHUNKS)
    metadata.num_seqs[0] = 2
    return metadata


def _plain_delta_rule(mixer: GatedDeltaNetSpec, x: DeltaNetInputs[torch.Tensor]) -> torch.Tensor:
    length, heads = x.b.shape

    def convolved(values: torch.Tensor, taps: torch.Tensor, head_dim: int) -> torch.Tensor:
        padded = functional.pad(values.T, (mixer.conv_kernel_size - 1, 0))
        mixed = functional.silu(functional.conv1d(padded, taps, groups=len(taps)))
        by_head = mixed.T.reshape(length, -1, head_dim)
        return by_head.repeat_interleave(heads // by_head.shape[1], 1)

    q = functional.normalize(convolved(x.q, x.q_conv, mixer.k_head_dim), dim=-1)
    k = functional.normalize(convolved(x.k, x.k_conv, mixer.k_head_dim), dim=-1)
    v = convolved(x.v, x.v_conv, mixer.v_head_dim)
    decays = (-x.a_log.exp() * functional.softplus(x.a + x.dt_bias)).exp()
    state, out = torch.zeros(heads, mixer.k_head_dim, mixer.v_head_dim), []
    for t in range(length):
        state = state * decays[t, :, None, None]
        delta = (v[t, :, None] - k[t, :, None] @ state) * x.b[t, :, None, None].sigmoid()
        state = state + k[t, :, :, None] * delta
        out.append((q[t, :, None] @ state).squeeze(1))
    return torch.stack(out) * mixer.k_head_dim**-0.5


CHECK = Check(lambda config: len(stage_mixers(config, GatedDeltaNetSpec)), _graph, _run)
