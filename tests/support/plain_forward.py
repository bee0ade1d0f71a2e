"""The decoder in plain PyTorch, on the weights that a worker loads. Nothing is compiled."""

import numpy as np
import torch

from podserve.worker.backend.device import Device
from podserve.worker.backend.layers.experts import expert_weights
from podserve.worker.models import decoder
from podserve.worker.models.layers.rotary import rotary_table
from podserve.worker.weights.loader import load_weights
from podserve.worker.weights.quantization import dequantize


def loading(engine_config):
    config = engine_config.worker_config(0)
    device = Device(config)
    for name, array in load_weights(config, device, reshard=None):
        values = device.download(array)
        if values.itemsize == 1 and values.dtype != np.int8:
            yield name, torch.tensor(values.view(np.uint8)).view(torch.float8_e4m3fn)
        else:
            yield name, torch.tensor(values)


def loaded_logits(engine_config, prompt):
    spec, weights = engine_config.spec.decoder, dict(loading(engine_config))
    hidden = decoder.embed(spec, weights, torch.tensor(prompt))
    for index in range(spec.num_layers):
        layer = _Layer(weights, index, spec.layers[index].mixer, engine_config, len(prompt))
        hidden = decoder.layer(spec, weights, index, hidden, layer)
    return decoder.logits(spec, weights, hidden)


class _Layer:
    """Full attention without sinks, and experts with SiLU."""

    def __init__(self, weights, index, mixer, engine_config, length):
        self.rotary = rotary_table(mixer.rope, engine_config.shapes.max_model_len)[:length]
        self._weights, self._name = weights, f"layers.{index}.experts"

    def attend(self, q, k, v, sinks):
        by_head = (x.transpose(0, 1) for x in (q, k, v))
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(*by_head, is_causal=True, enable_gqa=True).transpose(0, 1)

    def run_experts(self, x, ids, topk_weights):
        stored = expert_weights(self._weights, self._name)
        gate, up, down = (
            (values if scales is None else dequantize(values, scales))[ids]
            for values, scales in zip(stored[0:6:2], stored[1:6:2], strict=True)
        )
        x = x[:, None, :, None]
        rows = down @ (torch.nn.functional.silu(gate @ x) * (up @ x))
        return (rows.squeeze(-1) * topk_weights.unsqueeze(-1)).sum(1)
