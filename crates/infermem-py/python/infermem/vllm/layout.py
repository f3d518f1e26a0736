"""vLLM's layer groups as ours, and where the bytes of a block lie in its tensors.

vLLM keeps the whole cache in one allocation. Either each block is one stretch of it, with all its
layers' pages, or each layer has a region with its page of every block. Groups lie over each other,
since a block belongs to one group at a time.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup
from vllm.v1.kv_cache_layout import KVCacheLayout

from .. import ConfigError, Group


class Unsupported(Exception):
    """The cache is of a kind that the plug-in cannot manage. The text says which."""


def groups_of(cache: KVCacheConfig) -> list[Group]:
    if not cache.kv_cache_groups or cache.num_blocks < 2:
        raise Unsupported("the model has no KV cache")
    groups = [_group(group) for group in cache.kv_cache_groups]
    if len({group.block_size for group in cache.kv_cache_groups}) > 1:
        raise Unsupported("the model's layer groups have different block sizes")
    if len(groups) > 64:
        raise Unsupported(f"the model has {len(groups)} layer groups")
    return groups


def _group(group: KVCacheGroup) -> Group:
    kind, params = group.manager_cls, group.manager_config.params
    # A subclass has rules of its own, so each class must be the very one.
    if group.prefix_cacheable and not group.prefix_replay_tokens and not group.host_resident:
        if kind is FullAttentionManager:
            return Group.full()
        if kind is SlidingWindowManager:
            return Group.window(params.sliding_window + params.extra_retained_tokens)
        if kind is ChunkedLocalAttentionManager:
            return Group.chunked(params.attention_chunk_size)
    raise Unsupported(f"the model has layers of {kind.__name__} with {params}")


@dataclass(frozen=True)
class Page:
    """One layer's part of a block."""

    region: int
    offset: int


@dataclass(frozen=True)
class BlockLayout:
    """A block is its row of each region, one after another."""

    row_bytes: list[int]
    pages: dict[str, Page]
    # For each group, the ranges of a block that none of its layers has.
    padding: list[list[tuple[int, int]]]

    def regions(self, layers: dict[str, torch.Tensor], num_blocks: int) -> list[torch.Tensor]:
        """Each region as rows of bytes, given vLLM's view of each layer."""
        regions: dict[int, torch.Tensor] = {}
        for name, page in self.pages.items():
            layer, row_bytes = layers[name], self.row_bytes[page.region]
            start = layer.storage_offset() * layer.element_size() - page.offset
            memory = layer.new_empty(0, dtype=torch.uint8).set_(layer.untyped_storage())
            rows = memory.as_strided((num_blocks, row_bytes), (row_bytes, 1), start)
            if regions.setdefault(page.region, rows).data_ptr() != rows.data_ptr():
                raise ConfigError(f"infermem's tiers expected {name} elsewhere in vLLM's cache")
        return [regions[region] for region in range(len(self.row_bytes))]


def block_layout(cache: KVCacheConfig) -> BlockLayout:
    order = KVCacheLayout[cache.kv_cache_layout]
    if not order.is_block_compact:
        raise Unsupported(f"tiers do not support the KV cache layout {order.name}")
    # For each layer: where its region's row starts in a block, that row's bytes, and where the layer's
    # page is in it. A group's regions follow each other. Their offsets would tell the same, but a
    # worker whose cache is extensible is told that each starts at 0.
    places = {}
    for group in cache.kv_cache_groups:
        row_start = 0
        for tensor in cache.kv_cache_tensors:
            for index, name in enumerate(tensor.layers):
                if name not in group.kv_cache_specs:
                    continue
                if order.is_block_outermost:
                    places[name] = (
                        0,
                        tensor.block_stride,
                        tensor.offset + index * tensor.layer_stride,
                    )
                else:
                    places[name] = (row_start, tensor.block_stride, 0)
                    row_start += tensor.block_stride
    regions = sorted({(start, row_bytes) for start, row_bytes, _ in places.values()})
    if any(a + row_bytes != b for (a, row_bytes), (b, _) in pairwise(regions)):
        raise Unsupported("tiers do not support layer groups whose blocks overlap unevenly")

    pages = {name: Page(regions.index(place[:2]), place[2]) for name, place in places.items()}
    row_bytes = [row_bytes for _, row_bytes in regions]
    row_starts = [0, *accumulate(row_bytes)]
    padding = []
    for group in cache.kv_cache_groups:
        bounds = [0, row_starts[-1]]
        for name, spec in group.kv_cache_specs.items():
            start = row_starts[pages[name].region] + pages[name].offset
            bounds += [start, start + spec.page_size_bytes]
        # In order, the bounds are a gap's start and end, then the next gap's, and so on.
        bounds.sort()
        padding.append(
            [gap for gap in zip(bounds[::2], bounds[1::2], strict=True) if gap[0] < gap[1]]
        )
    return BlockLayout(row_bytes, pages, padding)
