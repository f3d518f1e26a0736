"""The calls that vLLM's scheduler makes on its `KVCacheManager`, answered by infermem's manager.

vLLM counts a request's tokens itself, and counts a step as computed once it is scheduled. So each
call here only brings the sequence up to vLLM's counts:

- **Slots** are reserved a block at a time, and never rolled back: a worker's tables only grow, and
  the next step writes over rejected drafts.
- **Tokens** are committed at the end of the `schedule` that runs them, if they are known by then and
  fill a block. Steps and transfers run in order, so whatever reads them comes after they are written.
  Only then, since a request that is scheduled can still be preempted in the same call, and since a
  commit gives back the blocks behind a window, which this step still reads.

Fifteen of sixteen decode steps therefore change nothing, and cost one comparison.
"""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import SimpleNamespace

import msgspec
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.kv_events import KVCacheEvent, KVEventBatch
from vllm.lora.request import LoRARequest
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.stats import PrefixCacheStats
from vllm.v1.request import Request, RequestStatus

from .. import (
    Busy,
    Group,
    Invalidated,
    KvManager,
    Media,
    NeverFits,
    OutOfBlocks,
    Sequence,
    StepTooLarge,
    Translator,
)
from .adapters import Adapters
from .layout import groups_of
from .options import options
from .prompts import Prompts, tokens
from .trace import Trace

BlockIds = tuple[list[int], ...]


class Blocks:
    """Stands for vLLM's `KVCacheBlocks`: block ids for each layer group."""

    __slots__ = ("_ids_or_none", "blocks")

    def __init__(self, ids: BlockIds) -> None:
        self.blocks = ids
        self._ids_or_none = ids if any(ids) else None

    def get_block_ids(self, allow_none: bool = False) -> BlockIds | None:
        return self._ids_or_none if allow_none else tuple(ids.copy() for ids in self.blocks)


class Running:
    """A request that has been given slots. Its counts are of tokens."""

    __slots__ = (
        "committed",
        "loaded",
        "next_cached",
        "published",
        "quiet",
        "request",
        "reserved",
        "sequence",
    )

    def __init__(self, request: Request, sequence: Sequence, hit: int) -> None:
        self.request, self.sequence = request, sequence
        self.committed = self.published = self.reserved = hit
        # A commit of fewer than this would cache no further block.
        self.next_cached = 0
        # A step that ends within this needs no block, and fills none.
        self.quiet = 0
        # The end of what another connector is loading, until the load is known to have worked.
        self.loaded = 0


class KVCacheManager:
    """infermem behind the interface of vLLM's class of this name. `kv` is the manager itself."""

    def __init__(self, config: VllmConfig, cache: KVCacheConfig, collect_stats: bool) -> None:
        self.kv_cache_config = cache
        self.max_model_len: int = config.model_config.max_model_len
        self.enable_caching: bool = config.cache_config.enable_prefix_caching
        self.watermark_blocks = int(config.scheduler_config.watermark * cache.num_blocks)
        self.prefix_cache_stats = PrefixCacheStats() if collect_stats else None
        self.clock: Callable[[], float] = time.monotonic

        groups = groups_of(cache)
        self._groups = range(len(groups))
        self._has_windows = any(group != Group.full() for group in groups)
        self._block_size: int = cache.kv_cache_groups[0].block_size
        self._draft_depth: int = config.num_hash_lookahead_tokens
        self._max_chunk = max(config.max_in_flight_tokens // self._block_size, 1) * self._block_size

        events = config.kv_events_config
        has_events = events is not None and events.enable_kv_cache_events
        self.kv = self._make_manager(config, groups, has_events)
        self._translator = _translator(self.kv, config) if has_events else None
        self._event_decoder = msgspec.msgpack.Decoder(KVEventBatch)
        self._adapters = Adapters(self._has_stores(config), self._translator)
        self._prompts = Prompts(
            self._block_size, config.model_config.is_mm_prefix_lm, self._adapters
        )
        self._trace = Trace.open(config, self._block_size)

        self._running: dict[str, Running] = {}
        # Requests that have been looked up and hold their hit, but have no slots yet.
        self._admitted: dict[str, Sequence] = {}
        # How far this `schedule` will commit each request.
        self._scheduled: dict[Running, int] = {}
        self._blocks_to_zero: list[int] = []

        self.empty_kv_cache_blocks = Blocks(tuple([] for _ in groups))
        # The few members of these two that the scheduler itself uses.
        self.block_pool = SimpleNamespace(
            free_blocks=self._release_all,
            get_num_free_blocks=lambda: self.kv.num_available_blocks,
        )
        self.coordinator = SimpleNamespace(get_num_blocks_to_allocate=self._num_missing_blocks)

    def _make_manager(self, config: VllmConfig, groups: list[Group], events: bool) -> KvManager:
        return KvManager(
            # vLLM counts the null block.
            self.kv_cache_config.num_blocks - 1,
            self._block_size,
            groups=groups,
            draft_depth=self._draft_depth,
            policy=options(config).policy,
            append_only=True,
            events=events,
            prefix_cache=self.enable_caching,
        )

    def _has_stores(self, config: VllmConfig) -> bool:
        return False

    # A step, in the order in which `schedule` calls.

    def new_step_starts(self) -> None:
        self.kv.advance(self.clock())

    def get_computed_blocks(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[Blocks, int, int]:
        """Looks a request up. Its sequence holds the blocks, so none are handed over here."""
        self._share_scheduled()
        return self.empty_kv_cache_blocks, self._look_up(request, max_cache_hit_length), 0

    def allocate_slots(
        self,
        request: Request,
        num_new_tokens: int,
        num_new_computed_tokens: int = 0,
        new_computed_blocks: Blocks | None = None,
        num_lookahead_tokens: int = 0,
        num_external_computed_tokens: int = 0,
        delay_cache_blocks: bool = False,
        num_encoder_tokens: int = 0,
        full_sequence_must_fit: bool = False,
        reserved_blocks: int = 0,
        has_scheduled_reqs: bool = True,
        skip_zeroing_group_ids: tuple[int, ...] = (),
    ) -> Blocks | None:
        """Gives the request's new blocks, or None if there are too few."""
        running = self._running.get(request.request_id)
        end = request.num_computed_tokens + num_new_tokens
        if running is not None and end + num_lookahead_tokens <= running.quiet:
            return self.empty_kv_cache_blocks

        if running is None:
            running = self._start(request, num_new_computed_tokens, num_external_computed_tokens)
            if running is None:
                return None
            end += num_new_computed_tokens + num_external_computed_tokens
        slots_end = min(end + num_lookahead_tokens, self.max_model_len)
        if request.status != RequestStatus.RUNNING:
            watermark = self.watermark_blocks if has_scheduled_reqs else 0
            needed = self._num_step_blocks(running, slots_end) + reserved_blocks
            if full_sequence_must_fit:
                needed = max(needed, self._num_prompt_blocks(request, running.sequence))
            if not self._has_room(needed + watermark):
                return None
        blocks = self._reserve(running, slots_end, zeroes_loaded=not skip_zeroing_group_ids)
        if blocks is None:
            return None

        if self._admitted.pop(request.request_id, None) is not None:
            self._running[request.request_id] = running
        if running.loaded:
            self._commit_computed(running)
        end = min(end, request.num_tokens)
        if end >= running.next_cached and not running.loaded:
            self._scheduled[running] = end
        running.quiet = min(running.reserved, running.next_cached - 1)
        return blocks

    def get_blocks(self, request_id: str) -> Blocks:
        running = self._running.get(request_id)
        return self.empty_kv_cache_blocks if running is None else self._blocks(running, 0)

    def take_boundary_state_offloads(self) -> dict[str, object]:
        return {}

    def take_kv_cache_block_copies(self) -> tuple[list[object], list[object]]:
        """The first call after the batch is settled. Nothing is forked, so there are no copies."""
        if self._scheduled:
            self._commit_scheduled()
        self._end_lookups()
        return [], []

    def take_new_block_ids(self) -> list[int]:
        blocks, self._blocks_to_zero = self._blocks_to_zero, []
        return blocks

    # After a step.

    def cache_blocks(self, request: Request, num_computed_tokens: int) -> None:
        running = self._running.get(request.request_id)
        if running is not None and num_computed_tokens >= running.next_cached:
            running.loaded = 0
            self._commit(running, min(num_computed_tokens, request.num_tokens, running.reserved))

    def free(self, request: Request) -> None:
        self._release_all(self.pop_blocks_for_free(request))

    def pop_blocks_for_free(self, request: Request) -> list[Sequence]:
        """Forgets a request. What it gives holds the blocks until `block_pool.free_blocks`."""
        if self._trace is not None and request.is_finished():
            self._trace.record(request)
        running = self._running.pop(request.request_id, None)
        if running is None:
            sequence = self._admitted.pop(request.request_id, None)
            return [] if sequence is None else [sequence]
        self._scheduled.pop(running, None)
        with suppress(Invalidated):
            self._commit_computed(running)
        return [running.sequence]

    def continue_session(self, request: Request, old_tokens: int, old_media: int) -> None:
        """A streaming session has dropped its last token of `old_tokens`, and gained more input."""
        running = self._running.get(request.request_id)
        if running is None:
            return
        media = self._prompts.media(request, request.mm_features[old_media:])
        if self._draft_depth:
            # Draft layers have seen the dropped token, so no plain prompt may hit what follows.
            media.append(Media(old_tokens - 1, old_tokens, os.urandom(32)))
        self.kv.add_media(running.sequence, media)

    def note_adapter_load(self, lora: LoRARequest) -> None:
        if self._adapters.note_load(lora):
            # A waiting request may hold a hit under the old weights.
            self._release_admitted(list(self._admitted))

    def reset_prefix_cache(self) -> bool:
        self._release_admitted(list(self._admitted))
        if not self._reset():
            return False
        if self.prefix_cache_stats is not None:
            self.prefix_cache_stats.reset = True
        return True

    def take_events(self) -> list[KVCacheEvent]:
        payload = None if self._translator is None else self._translator.drain()
        events: list[KVCacheEvent] = self._event_decoder.decode(payload).events if payload else []
        return events

    # Questions and statistics.

    @property
    def usage(self) -> float:
        return 1 - self.kv.num_available_blocks / self.kv.num_blocks

    def get_num_cached_tokens(self, request: Request) -> int:
        return self._probe(request)

    def extend_cached_prefix(self, request: Request, num_tokens: int) -> int:
        return max(num_tokens, self._probe(request))

    def estimate_cached_tokens(self, request: Request) -> int:
        running = self._running.get(request.request_id)
        if running is None or not self.enable_caching:
            return 0
        return max(running.next_cached - self._draft_depth - self._block_size, 0)

    def record_prefix_cache_stats(self, request: Request, num_hits: int) -> None:
        stats = self.prefix_cache_stats
        if stats is not None and self.enable_caching and request.prefix_cache_hit_limit != 0:
            stats.record(request.num_tokens, num_hits, preempted=request.num_preemptions > 0)

    def make_prefix_cache_stats(self) -> PrefixCacheStats | None:
        stats = self.prefix_cache_stats
        if stats is not None:
            self.prefix_cache_stats = PrefixCacheStats()
        return stats

    # What the scheduler asks only if there is a connector.

    def get_computed_blocks_for_connector(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[Blocks, int, int, bool]:
        """Every group has the same hit, so it never diverges."""
        return *self.get_computed_blocks(request, max_cache_hit_length), False

    def get_block_ids(self, request_id: str) -> BlockIds:
        return self.get_blocks(request_id).blocks

    def get_block_ids_for_computed_tokens(
        self, request_id: str, num_computed_tokens: int
    ) -> BlockIds:
        num_blocks = self._num_blocks(num_computed_tokens)
        return tuple(ids[:num_blocks] for ids in self.get_block_ids(request_id))

    def finalize_partial_tail_offloads(self, request: Request) -> list[object]:
        """Only recurrent layers have any."""
        return []

    def remove_skipped_blocks(self, request_id: str, **counts: int) -> None:
        """Each commit has given back the blocks behind the windows already."""

    def record_blocks_for_zeroing(self, request_id: str, start_token: int) -> None:
        for ids in self.get_block_ids(request_id):
            self._blocks_to_zero += ids[start_token // self._block_size :]

    def evict_blocks(self, block_ids: set[int]) -> None:
        self.kv.invalidate(block_ids)

    def _num_missing_blocks(self, request_id: str, num_tokens: int, **rest: object) -> int:
        running = self._running.get(request_id)
        if running is None:
            return self._num_blocks(num_tokens) * len(self._groups)
        return self._num_step_blocks(running, num_tokens)

    # What tiers do in another way.

    def _look_up(self, request: Request, max_hit_tokens: int | None) -> int:
        """Admits a request, and gives its hit."""
        self._end_lookups()
        sequence = self._admit(request, max_hit_tokens)
        return 0 if sequence is None else self.kv.num_committed(sequence)

    def _start(self, request: Request, hit: int, loaded: int) -> Running | None:
        """For a request that has `hit` tokens from the cache, and `loaded` more from a connector."""
        sequence = self._admitted.get(request.request_id)
        if sequence is None or self.kv.num_committed(sequence) != hit:
            self._end_lookups()
            sequence = self._admit(request, hit)
        if sequence is None or self.kv.num_committed(sequence) != hit:
            return None
        running = Running(request, sequence, hit)
        running.loaded = hit + loaded if loaded else 0
        return running

    def _end_lookups(self) -> None:
        """A request that was not scheduled holds nothing, as in vLLM."""
        if self._admitted:
            self._release_admitted(list(self._admitted))

    def _reclaim(self) -> bool:
        """Blocks are short. Tells whether some were given back."""
        return False

    def _reset(self) -> bool:
        try:
            self.kv.reset()
        except Busy:
            return False
        return True

    # The rest.

    def _probe(self, request: Request) -> int:
        try:
            return self.kv.probe(self._prompts.prompt(request))
        except NeverFits:
            return 0

    def _admit(self, request: Request, max_hit_tokens: int | None) -> Sequence | None:
        try:
            sequence = self.kv.admit(self._prompts.prompt(request, max_hit_tokens))
        except NeverFits:
            return None
        self._admitted[request.request_id] = sequence
        return sequence

    def _release_admitted(self, request_ids: Iterable[str]) -> None:
        self._release_all([self._admitted.pop(request_id) for request_id in request_ids])

    def _release_all(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            self.kv.release(sequence)

    def _num_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)

    def _num_step_blocks(self, running: Running, end: int) -> int:
        return self.kv.num_needed_blocks(running.sequence, max(end - running.reserved, 0))

    def _num_prompt_blocks(self, request: Request, sequence: Sequence) -> int:
        """The further blocks that the request will hold at once until its prefill is done."""
        end = min(request.num_tokens, self.max_model_len)
        rest = max(end - self.kv.num_reserved(sequence), 0)
        chunk = min(rest, self._max_chunk)
        return self.kv.num_needed_blocks(sequence, chunk, lookahead=rest - chunk)

    def _has_room(self, num_blocks: int) -> bool:
        kv = self.kv
        return num_blocks <= kv.num_available_blocks or (
            self._reclaim() and num_blocks <= kv.num_available_blocks
        )

    def _reserve(self, running: Running, end: int, zeroes_loaded: bool) -> Blocks | None:
        if end <= running.reserved:
            return self.empty_kv_cache_blocks
        end += -end % self._block_size
        try:
            self.kv.reserve(running.sequence, end - running.reserved)
        except (OutOfBlocks, StepTooLarge, NeverFits):
            return self._reserve(running, end, zeroes_loaded) if self._reclaim() else None
        blocks = self._blocks(running, running.reserved // self._block_size)
        if self.kv_cache_config.needs_kv_cache_zeroing:
            # A connector may be writing the first blocks while the others are zeroed.
            skipped = 0 if zeroes_loaded else self._num_blocks(running.loaded - running.reserved)
            self._blocks_to_zero += [block for ids in blocks.blocks for block in ids[skipped:]]
        running.reserved = end
        return blocks

    def _blocks(self, running: Running, start: int) -> Blocks:
        table, sequence = self.kv.block_table, running.sequence
        return Blocks(tuple([table(sequence, group, start) for group in self._groups]))

    def _share_scheduled(self) -> None:
        """Lets waiting requests hit what this step computes. By now none of it can be preempted."""
        if not self._has_windows:
            self._commit_scheduled()
        for running, end in self._scheduled.items():
            if end > running.published:
                self.kv.publish(running.sequence, tokens(running.request, running.published, end))
                running.published = end

    def _commit_scheduled(self) -> None:
        for running, end in self._scheduled.items():
            self._commit(running, end)
        self._scheduled.clear()

    def _commit_computed(self, running: Running) -> None:
        """Commits the tokens of the steps that have come back."""
        request = running.request
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        # vLLM sets the count back when a load fails, so it passes the load's end only if all is well.
        if computed > running.loaded:
            running.loaded = 0
            self._commit(running, min(computed, request.num_tokens, running.reserved))

    def _commit(self, running: Running, end: int) -> None:
        if end > running.committed:
            self.kv.commit(running.sequence, tokens(running.request, running.committed, end))
            running.committed, running.published = end, max(end, running.published)
            size, depth = self._block_size, self._draft_depth
            running.next_cached = (max(end - depth, 0) // size + 1) * size + depth
            running.quiet = min(running.reserved, running.next_cached - 1)


def _translator(kv: KvManager, config: VllmConfig) -> Translator:
    # vLLM's default hashes a pickle, which only Python can. Routers take hashes as opaque names.
    is_xxhash = config.cache_config.prefix_caching_hash_algo.startswith("xxhash")
    return Translator(
        kv,
        algorithm="xxhash_cbor" if is_xxhash else "sha256_cbor",
        seed=os.environ.get("PYTHONHASHSEED"),
        whole_digests=not envs.VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES,
        dynamo_keys=options(config).dynamo_keys,
    )
