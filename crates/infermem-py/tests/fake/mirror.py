"""A router's copy of the cache, made from the KV events alone."""

from collections import Counter

from vllm.config import VllmConfig
from vllm.distributed.kv_events import (
    MEDIUM_GPU,
    AllBlocksCleared,
    BlockStored,
    KVCacheEvent,
    KVEventBatch,
)
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import (
    get_request_block_hasher,
    init_none_hash,
    maybe_convert_block_hash,
)
from vllm.v1.request import Request

from .model import Layer


class Mirror:
    """Takes the place of the scheduler's publisher."""

    def __init__(self, config: VllmConfig, layers: list[Layer]) -> None:
        self.layers, self.block_size = layers, config.cache_config.block_size
        digest = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
        init_none_hash(digest)
        self.lookahead = config.num_hash_lookahead_tokens
        self.hasher = get_request_block_hasher(self.block_size, digest, self.lookahead)
        # By group and hash.
        self.blocks = set()
        self.seen = Counter()

    def publish(self, batch: KVEventBatch) -> None:
        self.apply(batch.events)

    def apply(self, events: list[KVCacheEvent]) -> None:
        for event in events:
            if isinstance(event, AllBlocksCleared):
                self.blocks.clear()
            elif event.medium == MEDIUM_GPU:
                keys = {(event.group_idx, block) for block in event.block_hashes}
                if isinstance(event, BlockStored):
                    assert not keys & self.blocks, "the mirror had this block already"
                    self.blocks |= keys
                else:
                    assert keys <= self.blocks, "the mirror never had this block"
                    self.blocks -= keys
            self.seen[type(event).__name__] += 1

    def shutdown(self) -> None: ...

    def check(self, request: Request, num_cached_tokens: int) -> None:
        """Compares the mirror with what the cache says of a request that has no embeddings."""
        hashes = list(map(maybe_convert_block_hash, self.hasher(request)))
        counts = range(min(len(hashes), (request.num_tokens - 1) // self.block_size) + 1)
        hits = [count * self.block_size for count in counts if self.can_hit(hashes[:count])]
        complaint = f"the mirror can hit {hits}, and the cache {num_cached_tokens}"
        assert num_cached_tokens in hits, complaint
        # Events do not tell an adapter's weights.
        assert num_cached_tokens == hits[-1] or request.lora_request, complaint
        self.seen["hits in the mirror"] += num_cached_tokens > 0

    def can_hit(self, hashes: list[int]) -> bool:
        """Whether every layer has all of this prefix that the next step may attend to."""
        # A draft layer may have to write the last positions again.
        position = max(len(hashes) * self.block_size - self.lookahead, 0)
        return all(
            (layer.group, block) in self.blocks
            for layer in self.layers
            for block in hashes[layer.first_read(position) // self.block_size :]
        )
