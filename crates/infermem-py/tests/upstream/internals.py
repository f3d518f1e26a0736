"""The private parts of vLLM's manager that its tests look at, worked out from our manager's state."""

from collections import Counter
from types import SimpleNamespace

from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager
from vllm.v1.request import Request

from infermem.vllm import KVCacheManager


def expose(manager: KVCacheManager, requests: list[Request]) -> None:
    """`requests` is to gain each request that the scheduler is given."""
    manager.block_pool = _Pool(manager, requests)
    groups = manager.coordinator.single_type_managers
    manager.coordinator.single_type_managers = [
        _Group(manager, index, group) for index, group in enumerate(groups)
    ]


class _Pool:
    def __init__(self, manager: KVCacheManager, requests: list[Request]) -> None:
        vars(self).update(vars(manager.block_pool))
        self._manager, self._requests = manager, requests
        self.hash_block_size = manager.kv.block_size
        # vLLM counts its null block.
        self.num_gpu_blocks = manager.kv.num_blocks + 1

    def get_cached_block(self, block_hash: bytes, _groups: list[int]) -> bool:
        """Our manager has no hashes, so it is asked for the tokens that this one stands for."""
        request = next(it for it in self._requests if block_hash in it.block_hashes)
        end = (request.block_hashes.index(block_hash) + 1) * self.hash_block_size
        # `probe` would leave out the last token.
        pinned = self._manager.kv.pin(request.all_token_ids[:end])
        is_cached = pinned.num_tokens == end
        self._manager.kv.unpin(pinned)
        return is_cached

    @property
    def free_block_queue(self) -> SimpleNamespace:
        return SimpleNamespace(num_free_blocks=self._manager.kv.num_available_blocks)

    @property
    def blocks(self) -> list[SimpleNamespace]:
        tables = [ids for key in self._manager._running for ids in self._manager.get_block_ids(key)]
        holders = Counter(block for ids in tables for block in ids)
        return [SimpleNamespace(ref_cnt=holders[block]) for block in range(self.num_gpu_blocks)]


class _Group:
    def __init__(
        self, manager: KVCacheManager, index: int, stock: SingleTypeKVCacheManager
    ) -> None:
        self._manager, self._index = manager, index
        self.block_size, self.block_pool = stock.block_size, manager.block_pool

    @property
    def req_to_blocks(self) -> dict[str, list[SimpleNamespace]]:
        def blocks(key: str) -> list[SimpleNamespace]:
            ids = self._manager.get_block_ids(key)[self._index]
            return [SimpleNamespace(block_id=block, is_null=block == 0) for block in ids]

        return {key: blocks(key) for key in self._manager._running}

    @property
    def num_cached_block(self) -> dict[str, int]:
        return {
            key: self._manager.kv.num_committed(running.sequence) // self.block_size
            for key, running in self._manager._running.items()
        }
