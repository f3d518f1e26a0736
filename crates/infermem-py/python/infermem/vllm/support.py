"""Tells why vLLM's own manager must stay in place. Each function gives a reason, or None.

Only what is known to be exact is allowed, so a new kind of layer or connector falls back.
"""

import vllm
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from .options import CONNECTOR, connector_name

TESTED_VERSIONS = ("0.35.0",)

# Connectors that need only block ids of the manager. Most others also read vLLM's block hashes or
# reach into its pool.
PLAIN_CONNECTORS = {"ExampleConnector"}


def has_our_scheduler(config: VllmConfig) -> bool:
    chosen = config.scheduler_config.scheduler_cls
    names = [it.__module__ for it in chosen.__mro__] if isinstance(chosen, type) else [str(chosen)]
    return any(name.startswith("infermem.vllm") for name in names)


def why_not(config: VllmConfig, cache: KVCacheConfig) -> str | None:
    return why_not_version() or why_not_engine(config) or _why_not_cache(config, cache)


def why_not_version() -> str | None:
    if vllm.__version__.partition("+")[0] in TESTED_VERSIONS:
        return None
    return f"vLLM {vllm.__version__} has not been tested, only {', '.join(TESTED_VERSIONS)}"


def why_not_engine(config: VllmConfig) -> str | None:
    """What can be told before the model is loaded."""
    model, parallel = config.model_config, config.parallel_config
    return _first(
        {
            "the model has Mamba or other recurrent layers": model.has_inner_state
            or model.is_hybrid
            or model.is_attention_free,
            "the model has cross attention": model.is_encoder_decoder,
            "it is a diffusion model": config.diffusion_config is not None,
            "context parallelism is on": parallel.decode_context_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1,
            # Their clocks differ, and so would what they evict.
            "external_launcher runs a scheduler on each rank": (
                parallel.distributed_executor_backend == "external_launcher"
            ),
            "fault tolerance is on": parallel.enable_fault_tolerance,
            "auxiliary outputs are on": config.aux_output_config.enabled,
            "--kv-cache-metrics is on": config.observability_config.kv_cache_metrics,
        }
    )


def why_no_tiers(config: VllmConfig) -> str | None:
    return _first(
        {
            "tiers need prefix caching": not config.cache_config.enable_prefix_caching,
            "tiers do not support pipeline parallelism": (
                config.parallel_config.pipeline_parallel_size > 1
            ),
        }
    )


def _why_not_cache(config: VllmConfig, cache: KVCacheConfig) -> str | None:
    from .layout import Unsupported, block_layout, groups_of

    connector = connector_name(config)
    try:
        groups = groups_of(cache)
        if connector == CONNECTOR:
            block_layout(cache)
            return why_no_tiers(config)
    except Unsupported as reason:
        return str(reason)
    if connector is not None and connector not in PLAIN_CONNECTORS:
        return f"the KV connector is {connector}"
    # Such a connector would leave the blocks behind a window unwritten, and they would be cached.
    if connector is not None and any(group != group.full() for group in groups):
        return f"the KV connector is {connector}, and the model has a window"
    return None


def _first(reasons: dict[str, bool]) -> str | None:
    return next((reason for reason, applies in reasons.items() if applies), None)
