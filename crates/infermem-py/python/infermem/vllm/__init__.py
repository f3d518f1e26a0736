"""infermem as vLLM's KV cache manager: `vllm serve MODEL --scheduler-cls infermem.vllm.Scheduler`.

| Module | Its job |
|---|---|
| `scheduler` | vLLM's schedulers, with our manager put in |
| `support` | Tells when vLLM's own manager must stay |
| `manager`, `tiered` | The calls that vLLM's scheduler makes, without tiers and with them |
| `prompts`, `adapters` | A request's tokens and keys |
| `connector` | Carries plans and reports between the scheduler and the workers |
| `layout`, `fingerprint` | Where a block's bytes lie, and what they depend on |
| `options`, `plugin` | The settings, and the hook that routes `--kv-offloading-size` to us |
| `engine_core` | Two hooks in vLLM's engine core |
| `trace` | Records traffic for `infermem report` |
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .connector import InfermemConnector
    from .manager import KVCacheManager
    from .scheduler import Scheduler

__all__ = ["InfermemConnector", "KVCacheManager", "Scheduler"]

_MODULES = {"InfermemConnector": "connector", "KVCacheManager": "manager", "Scheduler": "scheduler"}


def __getattr__(name: str) -> object:
    # Every vLLM process loads `plugin`, and an untested version may lack what the others import.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
