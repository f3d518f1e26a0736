import os
from collections import abc
from typing import Literal, Protocol, Self, TypeAlias, final

from typing_extensions import Buffer, disjoint_base

__all__ = [
    "Adapter",
    "BlockCounts",
    "Group",
    "KvManager",
    "Media",
    "Metadata",
    "PinnedPrefix",
    "Prompt",
    "Sequence",
    "Stats",
    "Step",
    "TierConfig",
    "TierStats",
    "TieredManager",
    "Translator",
    "Worker",
    "log_to_stderr",
]

class _NumpyArray(Protocol):
    @property
    def __array_interface__(self) -> object: ...

class _Tensor(Protocol):
    def numpy(self) -> object: ...

class _CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> object: ...

class _CudaStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...
    @property
    def device_index(self) -> int: ...

_Array: TypeAlias = Buffer | _NumpyArray | _Tensor
_Tokens: TypeAlias = list[int] | tuple[int, ...] | range | _Array
_Policy: TypeAlias = Literal["adaptive", "lru"]

def log_to_stderr(level: Literal["error", "warn", "info", "debug"] = "warn") -> None: ...

@final
class Adapter:
    def __new__(cls, name: str, digest: str | bytes) -> Self: ...

@final
class Media:
    def __new__(
        cls,
        start: int,
        end: int,
        digest: str | bytes,
        *,
        bidirectional: bool = False,
        encoder_tokens: int = 0,
    ) -> Self: ...
    @staticmethod
    def embeddings(embeddings: _Array, block_size: int, *, first_token: int = 0) -> list[Media]: ...

@final
class Prompt:
    def __new__(
        cls,
        tokens: _Tokens,
        *,
        adapter: Adapter | None = None,
        salt: str | bytes | None = None,
        media: abc.Sequence[Media] | None = None,
        resumed: bool = False,
        max_hit_tokens: int | None = None,
    ) -> Self: ...

@final
class Group:
    @staticmethod
    def full() -> Group: ...
    @staticmethod
    def window(window_tokens: int, *, sink_tokens: int = 0) -> Group: ...
    @staticmethod
    def chunked(chunk_tokens: int) -> Group: ...
    @staticmethod
    def recurrent(checkpoint_tokens: int) -> Group: ...
    @staticmethod
    def cross() -> Group: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@final
class Sequence: ...

@final
class PinnedPrefix:
    @property
    def num_tokens(self) -> int: ...

@final
class Metadata:
    def __new__(
        cls,
        *,
        block_tables: _Array | None = None,
        slot_mapping: _Array | None = None,
        positions: _Array | None = None,
        context_lens: _Array | None = None,
        has_initial_state: _Array | None = None,
        cu_seqlens_q: _Array | None = None,
        cu_seqlens_k: _Array | None = None,
        flashinfer: tuple[_Array, _Array, _Array] | None = None,
        page_size: int | None = None,
    ) -> Self: ...

@final
class Step:
    num_sequences: int
    num_tokens: int
    max_query_len: int
    max_context_len: int
    copies: list[tuple[int, int]]
    clears: list[int]

@final
class BlockCounts:
    free: int
    idle: int
    held: int

@final
class Stats:
    hit_rate: float
    prompt_tokens: int
    hit_tokens: int
    cold_tokens: int
    evicted_tokens: int
    outside_window_tokens: int
    unaligned_tokens: int
    evicted_blocks: int
    dropped_sequences: int

@final
class TierStats:
    medium: Literal["host", "disk", "remote"]
    is_healthy: bool
    used_bytes: int | None
    wanted_blocks: int
    found_blocks: int
    loaded_blocks: int
    loaded_bytes: int
    unreadable_blocks: int
    saved_blocks: int
    saved_bytes: int
    unsaved_blocks: int
    missed_blocks: int
    evicted_blocks: int
    errors: int

@disjoint_base
class KvManager:
    def __new__(
        cls,
        num_blocks: int,
        block_size: int,
        *,
        groups: abc.Sequence[Group] | None = None,
        draft_depth: int = 0,
        policy: _Policy = "adaptive",
        append_only: bool = False,
        events: bool = False,
        prefix_cache: bool = True,
    ) -> Self: ...
    @property
    def num_blocks(self) -> int: ...
    @property
    def block_size(self) -> int: ...
    @property
    def groups(self) -> list[Group]: ...
    @property
    def num_available_blocks(self) -> int: ...
    @property
    def num_sequences(self) -> int: ...
    def advance(self, now: float) -> None: ...
    def admit(self, prompt: Prompt | _Tokens) -> Sequence: ...
    def probe(self, prompt: Prompt | _Tokens) -> int: ...
    def refresh(self, sequence: Sequence, prompt: Prompt | _Tokens) -> int: ...
    def add_media(self, sequence: Sequence, media: abc.Sequence[Media]) -> None: ...
    def reserve(
        self, sequence: Sequence, num_slots: int, *, drafts: int = 0, lookahead: int = 0
    ) -> None: ...
    def num_needed_blocks(
        self, sequence: Sequence, num_slots: int, *, drafts: int = 0, lookahead: int = 0
    ) -> int: ...
    def prepare(self, batch: abc.Sequence[Sequence], *metadata: Metadata) -> Step: ...
    def take_copies(self) -> list[tuple[int, int]]: ...
    def block_table(self, sequence: Sequence, group: int = 0, start: int = 0) -> list[int]: ...
    def publish(self, sequence: Sequence, tokens: _Tokens) -> None: ...
    def commit(self, sequence: Sequence, tokens: _Tokens) -> None: ...
    def rollback(self, sequence: Sequence) -> None: ...
    def truncate(self, sequence: Sequence, num_tokens: int) -> None: ...
    def fork(self, sequence: Sequence) -> Sequence: ...
    def release(
        self,
        sequence: Sequence,
        *,
        priority: int = 0,
        time_to_live: float | None = None,
        will_not_return: bool = False,
    ) -> None: ...
    def num_committed(self, sequence: Sequence) -> int: ...
    def num_reserved(self, sequence: Sequence) -> int: ...
    def next_checkpoint(self, sequence: Sequence) -> int | None: ...
    def needs_encoder(self, sequence: Sequence) -> bool: ...
    def common_prefix_tokens(self, batch: abc.Sequence[Sequence], group: int = 0) -> int: ...
    def pin(self, prompt: Prompt | _Tokens) -> PinnedPrefix: ...
    def unpin(self, pinned: PinnedPrefix) -> None: ...
    def invalidate(self, blocks: abc.Collection[int] | None = None) -> None: ...
    def evict_idle(self, max_blocks: int) -> int: ...
    def reset(self) -> None: ...
    def block_counts(self) -> BlockCounts: ...
    def stats(self) -> Stats: ...

@final
class Translator:
    def __new__(
        cls,
        kv: KvManager,
        *,
        algorithm: Literal["sha256_cbor", "xxhash_cbor"] = "sha256_cbor",
        seed: str | None = None,
        whole_digests: bool = False,
        dynamo_keys: bool = False,
    ) -> Self: ...
    def set_adapter_path(self, adapter: Adapter, path: str) -> None: ...
    def drain(self, timestamp: float = 0.0) -> bytes | None: ...

@final
class TierConfig:
    def __new__(
        cls,
        block_size: int,
        block_bytes: int,
        fingerprint: str | bytes,
        *,
        groups: abc.Sequence[Group] | None = None,
        draft_depth: int = 0,
        num_ranks: int = 1,
        host_bytes: int = 0,
        disk_dir: str | os.PathLike[str] | None = None,
        disk_bytes: int | None = None,
        redis_url: str | None = None,
        timeout: float = 2.0,
        padding: abc.Sequence[abc.Sequence[tuple[int, int]]] | None = None,
    ) -> Self: ...

@final
class TieredManager(KvManager):
    def __new__(
        cls,
        num_blocks: int,
        config: TierConfig,
        *,
        policy: _Policy = "adaptive",
        append_only: bool = False,
        events: bool = False,
    ) -> Self: ...
    @property
    def is_transferring(self) -> bool: ...
    @property
    def num_transfers(self) -> int: ...
    @property
    def is_flushing(self) -> bool: ...
    def poll_load(self, sequence: Sequence) -> int | None: ...
    def cancel_load(self, sequence: Sequence) -> int: ...
    def take_transfers(self) -> bytes: ...
    def finish_transfers(self, reports: abc.Sequence[bytes]) -> None: ...
    def start_flush(self) -> None: ...
    def finish_flush(self, waited: float = 0.0) -> None: ...
    def reset_to(self, fingerprint: str | bytes) -> None: ...
    def replace_worker(self, rank: int) -> None: ...
    def tier_stats(self) -> list[TierStats]: ...

@final
class Worker:
    def __new__(
        cls,
        config: TierConfig,
        buffers: abc.Sequence[_Array | _CudaArray],
        *,
        rank: int = 0,
        stream: _CudaStream | None = None,
    ) -> Self: ...
    def start(self, plan: bytes) -> None: ...
    def poll(self) -> bytes: ...
    def wait(self, timeout: float) -> bool: ...
    def stop_transfers(self, timeout: float) -> None: ...
    def close(self) -> None: ...
