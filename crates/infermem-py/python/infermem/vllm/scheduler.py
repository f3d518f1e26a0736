"""vLLM's schedulers, with infermem's manager in place of their own."""

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from .. import log_to_stderr
from . import support
from .options import CONNECTOR, connector_name, options

# vLLM shows only the loggers under its own name.
logger = init_logger("vllm.infermem")


class Scheduler(scheduler.Scheduler):
    """The class for `--scheduler-cls`.

    Calling it gives the asynchronous scheduler if that is configured. For whatever infermem cannot
    do exactly, it gives the scheduler that vLLM would have chosen, and logs why.
    """

    def __new__(
        cls,
        vllm_config: VllmConfig,
        kv_cache_config: KVCacheConfig,
        *args: object,
        **kwargs: object,
    ) -> scheduler.Scheduler:
        if reason := support.why_not(vllm_config, kv_cache_config):
            if connector_name(vllm_config) == CONNECTOR:
                reason += ". No tier or offloading is in use"
            logger.warning("infermem leaves vLLM's own KV cache manager in place: %s", reason)
            return _stock_class(vllm_config)(vllm_config, kv_cache_config, *args, **kwargs)
        is_async = cls is Scheduler and vllm_config.scheduler_config.async_scheduling
        return super().__new__(AsyncScheduler if is_async else cls)

    def __init__(self, *args: object, **kwargs: object) -> None:
        # These import more of vLLM than an untested version is sure to have.
        from . import engine_core
        from .manager import KVCacheManager
        from .tiered import TieredKVCacheManager

        log_to_stderr()
        super().__init__(*args, **kwargs)
        has_tiers = connector_name(self.vllm_config) == CONNECTOR
        manager_class = TieredKVCacheManager if has_tiers else KVCacheManager
        manager = manager_class(self.vllm_config, self.kv_cache_config, self.collect_stats)
        # The engine core reads each group's kind and block size from these.
        stock = vars(self)["kv_cache_manager"]
        manager.coordinator.single_type_managers = stock.coordinator.single_type_managers
        self.kv_cache_manager = manager
        if self.connector is not None:
            self.connector.bind_kv_cache_manager(manager)
        if has_tiers:
            # Our loads come after the steps before them, so a freed block can be reused at once.
            self.defer_block_free = False
        engine_core.install_hooks()
        tiers = manager.kv.tier_stats() if isinstance(manager, TieredKVCacheManager) else []
        logger.info(
            "infermem manages the KV cache: %d blocks, policy %s, tiers: %s",
            manager.kv.num_blocks,
            options(self.vllm_config).policy,
            ", ".join(tier.medium for tier in tiers) or "none",
        )

    def add_request(self, request: Request) -> None:
        lora = request.lora_request
        if lora is not None and lora.load_inplace:
            self.kv_cache_manager.note_adapter_load(lora)
        super().add_request(request)

    def _update_request_as_session(self, session: Request, update: object) -> bool:
        old_tokens, old_media = session.num_tokens, len(session.mm_features)
        is_updated: bool = super()._update_request_as_session(session, update)
        if is_updated:
            self.kv_cache_manager.continue_session(session, old_tokens, old_media)
        return is_updated


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    """What `Scheduler` gives under asynchronous scheduling."""


def _stock_class(config: VllmConfig) -> type[scheduler.Scheduler]:
    classes: tuple[type[scheduler.Scheduler], ...]
    if getattr(config, "diffusion_config", None) is None:
        classes = (scheduler.Scheduler, async_scheduler.AsyncScheduler)
    else:
        from vllm.v1.core.sched import diffusion_scheduler as diffusion

        classes = (diffusion.DiffusionScheduler, diffusion.DiffusionAsyncScheduler)
    return classes[bool(config.scheduler_config.async_scheduling)]
