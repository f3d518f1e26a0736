"""A paged KV cache manager with exact prefix caching, and its tiers.

>>> kv = KvManager(num_blocks=1024, block_size=4)
>>> tokens = [1, 2, 3, 4, 5, 6]
>>> seq = kv.admit(tokens)  # finds the cached prefix
>>> kv.reserve(seq, len(tokens))  # all or nothing
>>> kv.block_table(seq)  # or `prepare`, which fills your arrays
[1, 2]
>>> kv.commit(seq, tokens)  # once your kernels have written K and V
>>> kv.release(seq)
>>> kv.probe([1, 2, 3, 4, 7, 8])
4

`infermem.vllm` puts it into vLLM.
"""

from ._infermem import (
    Adapter,
    BlockCounts,
    Group,
    KvManager,
    Media,
    Metadata,
    PinnedPrefix,
    Prompt,
    Sequence,
    Stats,
    Step,
    TierConfig,
    TieredManager,
    TierStats,
    Translator,
    Worker,
    log_to_stderr,
)
from .errors import (
    Busy,
    CannotTruncate,
    ConfigError,
    Error,
    Invalidated,
    KvError,
    NeverFits,
    OutOfBlocks,
    StepTooLarge,
    TierError,
)

__all__ = [
    "Adapter",
    "BlockCounts",
    "Busy",
    "CannotTruncate",
    "ConfigError",
    "Error",
    "Group",
    "Invalidated",
    "KvError",
    "KvManager",
    "Media",
    "Metadata",
    "NeverFits",
    "OutOfBlocks",
    "PinnedPrefix",
    "Prompt",
    "Sequence",
    "Stats",
    "Step",
    "StepTooLarge",
    "TierConfig",
    "TierError",
    "TierStats",
    "TieredManager",
    "Translator",
    "Worker",
    "log_to_stderr",
]
