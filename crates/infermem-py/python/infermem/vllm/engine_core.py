"""Two things that vLLM's engine core has no hook for. An engine on vLLM's manager is not changed."""

import functools

from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCore

from .manager import KVCacheManager


def _our_manager(core: EngineCore) -> KVCacheManager | None:
    manager = getattr(core.scheduler, "kv_cache_manager", None)
    return manager if isinstance(manager, KVCacheManager) else None


class _NoneIfOurs:
    """An attribute that stays None, whatever it is set to, in an engine that has our manager."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __set__(self, core: EngineCore, value: object) -> None:
        is_ours = hasattr(core, "scheduler") and _our_manager(core) is not None
        vars(core)[self._name] = None if is_ours else value


@functools.cache
def install_hooks() -> None:
    # The core sets these just after it has made the scheduler. They have it and the front ends hash
    # every block of every request, for hashes that we never read.
    for name in ("request_block_hasher", "prefix_hash_config"):
        setattr(EngineCore, name, _NoneIfOurs(name))

    # An adapter that is loaded again may have other weights, although its id and path are the same.
    add_lora = EngineCore.add_lora

    @functools.wraps(add_lora)
    def add_and_note_lora(core: EngineCore, lora_request: LoRARequest) -> bool:
        is_added: bool = add_lora(core, lora_request)
        if (manager := _our_manager(core)) is not None:
            manager.note_adapter_load(lora_request)
        return is_added

    EngineCore.add_lora = add_and_note_lora
