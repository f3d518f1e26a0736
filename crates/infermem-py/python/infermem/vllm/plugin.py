"""The entry point that vLLM loads in every process where this package is installed.

It changes only the configuration of an engine that has chosen infermem's scheduler or connector.
"""

import functools

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from . import support
from .options import CONNECTOR, TierOptions, connector_name, unknown_names


@functools.cache
def register() -> None:
    """Gives our connector its name, and has `--kv-offloading-size` mean our host tier."""
    KVConnectorFactory.register_connector(CONNECTOR, "infermem.vllm", CONNECTOR)
    if support.why_not_version():
        return
    choose_connector = VllmConfig._post_init_kv_transfer_config

    @functools.wraps(choose_connector)
    def choose_ours(config: VllmConfig) -> None:
        transfer = config.kv_transfer_config
        named = transfer and transfer.kv_connector
        choose_connector(config)
        if named == CONNECTOR or (named is None and _can_replace_offloading(config)):
            config.kv_transfer_config.kv_connector = CONNECTOR

    VllmConfig._post_init_kv_transfer_config = choose_ours


def _can_replace_offloading(config: VllmConfig) -> bool:
    return (
        connector_name(config) == "OffloadingConnector"
        and support.has_our_scheduler(config)
        and not unknown_names(TierOptions, config.kv_transfer_config.kv_connector_extra_config)
        and not (support.why_not_engine(config) or support.why_no_tiers(config))
    )
