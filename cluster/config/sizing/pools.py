"""Divides the memory for KV and recurrent states among the pools."""

from dataclasses import dataclass

from ....protos.cache_groups import MAIN_POOL, pages_needed
from ....protos.shapes_pb2 import Shapes
from ..parallel import ParallelConfig
from ..settings import Settings
from .cache_groups import useful_pages
from .memory import DeviceMemory

_CPU_POOL_BYTES = 3 << 29


@dataclass(frozen=True)
class PoolSizer:
    settings: Settings
    parallel_config: ParallelConfig
    # Of each stage.
    memories: list[DeviceMemory]
    # The bytes that may be used of one TPU device, or of this machine.
    budget: int

    def size_pools(self, shapes: Shapes) -> None:
        """A group's own pool gets what it can use, up to half of the room. The main one is last."""
        needed = pages_needed(shapes, shapes.max_model_len)
        for pool, group in enumerate(shapes.cache_groups):
            if group.num_pages:
                useful = useful_pages(self.settings, shapes, group)
                group.num_pages = 1 + max(needed[pool], min(useful, self._half_of_room(pool)))
        shapes.num_pages = 1 + (self.settings.num_gpu_blocks_override or self._main_pages(shapes))

    def pages_on_tpu(self, shapes: Shapes) -> int:
        """The main pool's pages for requests that the fullest stage has room for."""
        pages = min(
            (self.budget - each.fixed - each.own_pools(shapes)) // max(each.pages[MAIN_POOL], 1)
            for each in self.memories
        )
        return max(0, pages - 1)

    def cpu_page_bytes(self, pool: int = MAIN_POOL) -> int:
        """CPU devices and stages share a machine's memory."""
        return sum(each.pages[pool] for each in self.memories) * self.parallel_config.shards

    def cpu_lora_bytes(self) -> int:
        return sum(each.loras for each in self.memories) * self.parallel_config.shards

    def _half_of_room(self, pool: int) -> int:
        if self.parallel_config.device == "cpu":
            return min(_CPU_POOL_BYTES, self.budget) // 2 // self.cpu_page_bytes(pool)
        stages = (each for each in self.memories if each.pages[pool])
        return min((self.budget - each.fixed) // 2 // each.pages[pool] for each in stages)

    def _main_pages(self, shapes: Shapes) -> int:
        if self.parallel_config.device == "tpu":
            return self.pages_on_tpu(shapes)
        page = self.cpu_page_bytes()
        # What a window has passed stays cached, so it can use pages for whole contexts too.
        tables = sum(group.num_tables for group in shapes.cache_groups if not group.num_pages)
        pages = min(_CPU_POOL_BYTES // page, shapes.max_num_seqs * shapes.pages_per_slot * tables)
        if self.settings.max_model_len is not None:
            pages = max(pages, pages_needed(shapes, shapes.max_model_len)[MAIN_POOL])
        return min(pages, self.budget // page)
