"""The manager with tiers: a waiting request keeps its sequence while its prefix loads.

vLLM does not know that such a request holds blocks. It only asks the connector at each step, and
passes over the request while the answer is None. Two rules keep that from starving anyone:

- A request starts to load only if all of its prompt fits, beside those of the loading requests ahead
  of it. Otherwise the queue stops there, as it does without tiers.
- When blocks are short, the requests that this `schedule` has not come to yet give theirs back. What
  they have loaded stays cached.
"""

import dataclasses
import os
from collections.abc import Callable

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from .. import Busy, Group, OutOfBlocks, Sequence, TierConfig, TieredManager
from .layout import block_layout, groups_of
from .manager import KVCacheManager, Running
from .options import options, tier_options


def tier_config(config: VllmConfig, cache: KVCacheConfig) -> TierConfig:
    """The same in the scheduler and in every worker."""
    tiers, layout, parallel = tier_options(config), block_layout(cache), config.parallel_config
    num_ranks, replica = parallel.tensor_parallel_size, parallel.data_parallel_index
    return TierConfig(
        cache.kv_cache_groups[0].block_size,
        sum(layout.row_bytes),
        # No block is stored under this. Plans carry the real one, which only the scheduler works out.
        fingerprint="vLLM",
        groups=groups_of(cache),
        draft_depth=config.num_hash_lookahead_tokens,
        num_ranks=num_ranks,
        host_bytes=int(tiers.cpu_bytes_to_use) // num_ranks,
        disk_dir=tiers.disk_dir and os.path.join(tiers.disk_dir, f"engine-{replica}"),
        disk_bytes=None if tiers.disk_bytes is None else int(tiers.disk_bytes) // num_ranks,
        redis_url=tiers.redis_url,
        timeout=tiers.timeout_s,
        padding=layout.padding,
    )


@dataclasses.dataclass
class _Load:
    device_hit: int
    has_started: bool = False
    # The whole hit, once the load has ended.
    hit: int | None = None


class TieredKVCacheManager(KVCacheManager):
    kv: TieredManager

    def __init__(self, config: VllmConfig, cache: KVCacheConfig, collect_stats: bool) -> None:
        super().__init__(config, cache, collect_stats)
        self._max_loads: int = config.scheduler_config.max_num_seqs
        self._loads: dict[str, _Load] = {}
        # The requests that this `schedule` has come to, and the blocks that each waits to be given.
        self._visited: dict[str, int] = {}
        # A reset waits for the transfers under way. It empties the stores too if this is true.
        self._pending_reset: bool | None = None
        self._may_share = True
        self.kv.reset_to(os.urandom(32))

    def _make_manager(self, config: VllmConfig, groups: list[Group], events: bool) -> TieredManager:
        cache, policy = self.kv_cache_config, options(config).policy
        tiers = tier_config(config, cache)
        return TieredManager(
            cache.num_blocks - 1, tiers, policy=policy, append_only=True, events=events
        )

    def _has_stores(self, config: VllmConfig) -> bool:
        return tier_options(config).has_stores

    def share_as(self, fingerprint: Callable[[], str]) -> None:
        """Names the weights that the engine started with. Until then, no stored block is hit.

        vLLM repeats its handshake on waking, when the weights may be others. That is ignored.
        """
        if self._may_share:
            self._may_share = False
            self.kv.reset_to(fingerprint())

    @property
    def is_busy(self) -> bool:
        """Whether the engine must go on stepping although it has no request."""
        return self._pending_reset is not None or self.kv.is_transferring

    def num_loaded_tokens(self, request: Request) -> int | None:
        """What the tiers have added to the hit that was just looked up, or None while they load."""
        if self._visited.get(request.request_id):
            return None
        load = self._loads.get(request.request_id)
        return 0 if load is None or load.hit is None else load.hit - load.device_hit

    def reset_stores(self) -> bool:
        return self._reset(empties_stores=True)

    def new_step_starts(self) -> None:
        super().new_step_starts()
        self._visited.clear()
        if self._loads:
            self._loads = {key: load for key, load in self._loads.items() if key in self._admitted}
        self._try_reset()

    def _look_up(self, request: Request, max_hit_tokens: int | None) -> int:
        key = request.request_id
        self._visited[key] = 0
        sequence = self._admitted.get(key)
        if sequence is None:
            self._loads.pop(key, None)
            num_loading = sum(map(bool, self._visited.values()))
            if self._pending_reset is not None or num_loading >= self._max_loads:
                return 0
            if (sequence := self._admit(request, max_hit_tokens)) is None:
                return 0
            self._loads[key] = _Load(self.kv.num_committed(sequence))
        load = self._loads[key]
        if load.hit is None:
            load.hit = self._poll(request, sequence, load)
        else:
            load.hit = self.kv.refresh(sequence, self._prompts.prompt(request, max_hit_tokens))
        if load.hit is not None and request.skip_reading_external_kv:
            load.device_hit = load.hit
        return load.device_hit

    def _poll(self, request: Request, sequence: Sequence, load: _Load) -> int | None:
        if request.skip_reading_external_kv:
            return self.kv.cancel_load(sequence)
        needed = self._num_prompt_blocks(request, sequence)
        if not load.has_started and not self._has_room(needed + sum(self._visited.values())):
            return None
        load.has_started = True
        try:
            hit = self.kv.poll_load(sequence)
        except OutOfBlocks:
            self._reclaim()
            return None
        if hit is None:
            self._visited[request.request_id] = needed
        return hit

    def _start(self, request: Request, hit: int, loaded: int) -> Running | None:
        load = self._loads.get(request.request_id)
        if load is None or load.hit != hit + loaded:
            return None
        return Running(request, self._admitted[request.request_id], load.hit)

    def _end_lookups(self) -> None:
        """Requests keep what they have loaded until `_reclaim`."""

    def _reclaim(self) -> bool:
        behind = [key for key in self._admitted if key not in self._visited]
        self._release_admitted(behind)
        return bool(behind)

    def _reset(self, empties_stores: bool = False) -> bool:
        """The weights may have changed, so from now on no tier's earlier blocks are hit."""
        if self._running:
            return False
        self._release_admitted(list(self._admitted))
        self._may_share = False
        self._pending_reset = empties_stores or bool(self._pending_reset)
        self._try_reset()
        return True

    def _try_reset(self) -> None:
        if self._pending_reset is None:
            return
        try:
            if self._pending_reset:
                self.kv.reset()
            else:
                self.kv.reset_to(os.urandom(32))
        except Busy:
            # Nothing more is copied, so the transfers come to an end.
            self.kv.invalidate()
        else:
            self._pending_reset = None
