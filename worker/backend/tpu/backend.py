"""The back end of a TPU."""

from collections.abc import Callable
from typing import Any

from ...weights.formats import ITEM_BYTES
from ..base import Backend
from ..distributed import Rendezvous
from ..layers.experts import GroupedMatmul
from ..layers.kv_layout import KvLayout
from .devices import open_tpu


class TpuBackend(Backend):
    def open_devices(self, rendezvous: Rendezvous | None) -> list[Any]:
        return open_tpu(self.config, rendezvous)

    @property
    def needs_self_check(self) -> bool:
        return True

    @property
    def attention_kernel(self) -> Callable[..., Any]:
        # tokamax takes seconds to import, which a worker that loads saved programs is spared.
        from .attention import paged_attention

        return paged_attention

    @property
    def delta_rule_kernel(self) -> Callable[..., Any]:
        from .gated_delta_rule import gated_delta_rule

        return gated_delta_rule

    @property
    def grouped_matmul_kernel(self) -> GroupedMatmul:
        from .grouped_matmul import grouped_matmul

        return grouped_matmul

    def page_shape(self, kv: KvLayout) -> tuple[int, ...]:
        """[page_size, words, values in a word, head_dim].

        K and V heads alternate, and fill words of 32 bits.
        """
        shapes, packing = self.config.shapes, 4 // ITEM_BYTES[kv.dtype]
        words = 2 * kv.kv_heads // packing
        return (shapes.page_size, words, packing, kv.head_dim)

    def block_depth(self, tokens: int) -> int:
        """The TPU compiler takes hardly longer for all layers than for a few."""
        return len(self.config.layers)

    @property
    def matmul_precision(self) -> str:
        """A TPU multiplies float32 in bfloat16 unless told otherwise."""
        return "highest" if self.config.dtype == "float32" else "default"
