"""Waiting for a pooling request's sequences, and making embeddings and scores of their outputs."""

import numpy as np

from ..errors import ApiError
from ..events import Usage
from .stream import OpenRequest

# As in torch.nn.functional.normalize.
_MIN_NORM = 1e-12


class PoolingStream(OpenRequest):
    async def outputs(self) -> list[np.ndarray]:
        """The pooler's float32 output for each input. Raises ApiError."""
        state = self.state
        while state.unfinished and not state.error:
            await state.updated.wait()
            state.updated.clear()
        if state.error:
            raise state.error
        outputs = [np.frombuffer(s.finish.pooled, "<f4") for s in state.sequences if s.finish]
        if not all(np.isfinite(output).all() for output in outputs):
            state.fail(error := ApiError("The model's output is NaN.", code="rejected"))
            raise error
        return outputs

    def usage(self) -> Usage:
        sequences = self.state.sequences
        cached = sum(each.finish.cached_tokens for each in sequences if each.finish)
        return Usage(sum(len(each.request.prompt) for each in sequences), cached, 0, 0)

    def finish_reasons(self) -> list[str]:
        finishes = (each.finish for each in self.state.sequences)
        return sorted({"stop" if finish and finish.pooled else "abort" for finish in finishes})


def normalized(embedding: np.ndarray) -> np.ndarray:
    return embedding / max(float(np.linalg.norm(embedding)), _MIN_NORM)


def sigmoid(logit: float) -> float:
    return float(np.exp(-np.logaddexp(0, -logit)))
