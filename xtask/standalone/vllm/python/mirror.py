"""A router's copy of the cache, and what vLLM's own hasher says that it should be."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, KVCacheEvent
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.core.kv_cache_utils import (
    get_request_block_hasher,
    hash_block_tokens,
    maybe_convert_block_hash,
)
from vllm.v1.request import Request

from peer import require

HashFunction = Callable[[object], bytes]
ADAPTER_PATHS = {"sql": "adapters/sql", "résumé": "adapters/cv"}


@dataclass
class Served:
    """`Request` of `workload.rs`."""

    tokens: list[int]
    adapter: str | None
    salt: str | None
    images: list[tuple[str, int, int]]

    def hashes(
        self, block_size: int, hash_function: HashFunction, draft_depth: int
    ) -> list[int | bytes]:
        """As a vLLM engine would compute them for this request."""
        images = [
            MultiModalFeatureSpec(None, "image", name, PlaceholderRange(offset, length))
            for name, offset, length in self.images
        ]
        request = Request(
            "req",
            self.tokens,
            SamplingParams(),
            None,
            mm_features=images,
            lora_request=self.adapter and LoRARequest(self.adapter, 1, ADAPTER_PATHS[self.adapter]),
            cache_salt=self.salt,
            block_hasher=get_request_block_hasher(block_size, hash_function, draft_depth),
        )
        return list(map(maybe_convert_block_hash, request.block_hashes))


@dataclass
class Contents:
    """`Contents` of `workload.rs`: found by probing the cache, with no help from events."""

    block_size: int
    draft_depth: int
    num_cached_blocks: int
    num_evicted_blocks: int
    requests: list[tuple[Served, int]]

    def hashes(self, hash_function: HashFunction) -> set[int | bytes]:
        hashes: set[int | bytes] = set()
        for request, num_blocks in self.requests:
            computed = request.hashes(self.block_size, hash_function, self.draft_depth)
            hashes.update(computed[:num_blocks])
        require(len(hashes) == self.num_cached_blocks, "probing did not find every cached block")
        return hashes


@dataclass
class Mirror:
    """Applies events, and refuses any that does not follow from those before it."""

    hash_function: HashFunction
    # Whole digests, by the hash that events know them by.
    blocks: dict[int | bytes, bytes] = field(default_factory=dict)
    num_hashed: int = 0
    kinds_of_key: set[object] = field(default_factory=set)

    def apply(self, events: Iterable[KVCacheEvent]) -> None:
        for event in events:
            if isinstance(event, AllBlocksCleared):
                self.blocks.clear()
                continue
            require(event.medium == "GPU", f"the medium is {event.medium}")
            if isinstance(event, BlockRemoved):
                for block in event.block_hashes:
                    require(self.blocks.pop(block, None), "an unknown block was removed")
            else:
                self.store(event)

    def store(self, event: BlockStored) -> None:
        size, parent = event.block_size, event.parent_block_hash
        require(len(event.token_ids) == size * len(event.block_hashes), "a block is not full")
        require(parent is None or parent in self.blocks, "a block's parent is unknown")
        digest = self.blocks.get(parent)
        for i, block in enumerate(event.block_hashes):
            keys = tagged(event.lora_name, event.extra_keys and event.extra_keys[i])
            tokens = event.token_ids[i * size : (i + 1) * size]
            extra: tuple[object, ...] | None = tuple(keys) or None
            if event.lookahead_token_ids:
                extra = (extra, *event.lookahead_token_ids[i])
            digest = hash_block_tokens(self.hash_function, digest, tokens, extra)
            require(maybe_convert_block_hash(digest) == block, "vLLM computes another hash")
            require(block not in self.blocks, "a block was stored twice")
            self.blocks[block] = digest
            self.num_hashed += 1
            self.kinds_of_key.update(key[0] for key in keys)

    def require_exactly(self, hashes: set[int | bytes]) -> None:
        missing, stale = hashes - self.blocks.keys(), self.blocks.keys() - hashes
        require(not missing, f"the mirror lacks {len(missing)} blocks")
        require(not stale, f"the mirror has {len(stale)} stale blocks")


def tagged(adapter: str | None, keys: Iterable[object] | None) -> list[tuple[object, ...]]:
    """Events carry a block's keys bare, but its hash covers each with a tag."""
    bare = list(keys or ())
    first: list[tuple[object, ...]] = []
    if adapter is not None:
        require(bare and bare.pop(0) == adapter, "the adapter is not the block's first key")
        first = [("lora", adapter, ADAPTER_PATHS[adapter])]
    return first + [("mm", *key) if isinstance(key, list) else ("cache_salt", key) for key in bare]
