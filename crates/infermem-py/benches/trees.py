"""Replays prompts one at a time through our manager and SGLang's Rust radix tree, from Python.

Each side gets its prompt in the form that it reads fastest, made outside the timing. SGLang's tree
is spared its Python adapter and its allocator: every prompt is given the same ready-made slots.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from workload import BLOCK_SIZE, CAPACITY_TOKENS, Request

import infermem

# The tree's name for the slots of full attention.
FULL = 0


@dataclass
class Replayed:
    hit_tokens: int
    seconds: float


def replay(serve: Callable[[float, Any], int], prompts: Iterable[tuple[float, Any]]) -> Replayed:
    replayed = Replayed(0, 0)
    for seconds, prompt in prompts:
        start = time.perf_counter()
        replayed.hit_tokens += serve(seconds, prompt)
        replayed.seconds += time.perf_counter() - start
    return replayed


def ours(requests: list[Request], policy: str) -> Replayed:
    kv = infermem.KvManager(CAPACITY_TOKENS // BLOCK_SIZE, BLOCK_SIZE, policy=policy)

    def serve(seconds: float, prompt: NDArray[np.uint32]) -> int:
        kv.advance(seconds)
        sequence = kv.admit(prompt)
        hit: int = kv.num_committed(sequence)
        kv.reserve(sequence, len(prompt) - hit)
        kv.commit(sequence, prompt[hit:])
        kv.release(sequence)
        return hit

    # Signed tokens would be checked for negative ones.
    return replay(serve, ((it.seconds, it.prompt().view(np.uint32)) for it in requests))


def load_sglang(folder: Path) -> ModuleType:
    """The extension alone, from the wheel unpacked in `folder`. It needs torch, and no GPU."""
    spec = PathFinder.find_spec("mem_cache", [str(folder / "sglang/srt/mem_cache/rust_tree_core")])
    if spec is None or spec.loader is None:
        raise SystemExit(f"{folder} has no SGLang tree for this Python")
    extension = module_from_spec(spec)
    spec.loader.exec_module(extension)
    return extension


def sglang(requests: list[Request], extension: ModuleType) -> Replayed:
    slots = torch.arange(max(request.input_tokens for request in requests))
    params = extension.TreeCoreInitParamsBinding(slots[:0], "lru", page_size=BLOCK_SIZE)
    tree = extension.RustUnifiedTreeCoreBinding(params, [(FULL, "token")])

    def evict(num_tokens: int) -> None:
        tree.evict_device_start(FULL, num_tokens)
        freed = 0
        while (leaf := tree.evict_device_next_node(FULL, {FULL: freed}).node_id) is not None:
            freed += tree.evict_device_leaf(leaf).tracker[FULL]
        tree.evict_device_end(FULL)

    def serve(_seconds: float, prompt: memoryview) -> int:
        # As on our side, the last token is never a hit.
        match = tree.match_prefix(extension.MatchParamsBinding(prompt[:-1]))
        hit: int = match.device_prefix_len
        node, end = match.last_device_node_id, len(prompt) - len(prompt) % BLOCK_SIZE
        tree.inc_lock_ref(node)
        excess = tree.evictable_size() + len(prompt) - CAPACITY_TOKENS
        if excess > 0:
            evict(excess)
        tree.insert(extension.InsertParamsBinding(prompt[:end], slots[:end], prev_prefix_len=hit))
        tree.dec_lock_ref(node, extension.DecLockRefParamsBinding(node))
        return hit

    keys = (memoryview(request.prompt().astype(np.int64)) for request in requests)
    return replay(serve, ((0, key) for key in keys))
