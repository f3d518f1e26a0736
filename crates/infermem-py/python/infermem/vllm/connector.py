"""The KV connector, which carries plans to the workers and their reports back.

It decides nothing: in the scheduler it asks the manager, and in a worker it hands plans to `Worker`.
"""

from dataclasses import dataclass

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.platforms import current_platform
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from .. import ConfigError, Worker, log_to_stderr
from . import fingerprint, support
from .layout import block_layout
from .options import tier_options
from .tiered import TieredKVCacheManager, tier_config


@dataclass
class Plan(base.KVConnectorMetadata):
    encoded: bytes = b""


@dataclass
class Reports(base.KVConnectorWorkerMetadata):
    encoded: list[bytes]

    def aggregate(self, other: "Reports") -> "Reports":
        return Reports(self.encoded + other.encoded)


@dataclass
class Kernels(base.KVConnectorHandshakeMetadata):
    """A worker's device and attention back ends, which decide how K and V lie within a page."""

    names: str


class InfermemConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """infermem's tiers. It does nothing where vLLM's own manager stays in place."""

    def __init__(
        self, vllm_config: VllmConfig, role: base.KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._is_on = support.why_not(vllm_config, kv_cache_config) is None
        if self._is_on and not support.has_our_scheduler(vllm_config):
            raise ConfigError("InfermemConnector needs --scheduler-cls infermem.vllm.Scheduler")
        self._manager: TieredKVCacheManager | None = None
        self._worker: Worker | None = None
        self._stream: torch.cuda.Stream | None = None
        log_to_stderr()

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: object) -> None:
        if isinstance(kv_cache_manager, TieredKVCacheManager):
            self._manager = kv_cache_manager

    def set_xfer_handshake_metadata(self, metadata: dict[int, Kernels]) -> None:
        if self._manager is not None and tier_options(self._vllm_config).has_stores:
            kernels = [metadata[rank].names for rank in sorted(metadata)]
            config, cache = self._vllm_config, self._kv_cache_config
            self._manager.share_as(lambda: fingerprint.of_engine(config, cache, kernels))

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        # The tokens are in place by the time that they are counted, so vLLM has no load to wait for.
        return 0 if self._manager is None else self._manager.num_loaded_tokens(request), False

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Plan:
        return Plan() if self._manager is None else Plan(self._manager.kv.take_transfers())

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        reports = connector_output.kv_connector_worker_meta
        if self._manager is not None and reports is not None:
            self._manager.kv.finish_transfers(reports.encoded)

    def has_pending_block_frees(self) -> bool:
        return self._manager is not None and self._manager.kv.num_transfers > 0

    def has_pending_push_work(self) -> bool:
        return self._manager is not None and self._manager.is_busy

    def reset_cache(self) -> bool:
        return self._manager is None or self._manager.reset_stores()

    def request_finished_all_groups(self, request: Request, block_ids: object) -> tuple[bool, None]:
        # A transfer holds its own blocks.
        return False, None

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        if not self._is_on:
            return
        config, cache = self._vllm_config, self._kv_cache_config
        regions = block_layout(cache).regions(kv_caches, cache.num_blocks)
        if regions[0].device.type != "cpu":
            if not current_platform.is_cuda():
                raise ConfigError(f"infermem's tiers do not support {current_platform.device_name}")
            self._stream = torch.cuda.Stream(regions[0].device)
        rank = config.parallel_config.rank % config.parallel_config.tensor_parallel_size
        self._worker = Worker(tier_config(config, cache), regions, rank=rank, stream=self._stream)

    def get_handshake_metadata(self) -> Kernels | None:
        if self._worker is None:
            return None
        layers = self._vllm_config.compilation_config.static_forward_context.values()
        attention = [layer for layer in layers if hasattr(layer, "get_attn_backend")]
        backends = [layer.get_attn_backend().__qualname__ for layer in attention]
        device = torch.cuda.get_device_name() if self._stream else torch.cpu.get_capabilities()
        return Kernels(repr((device, backends)))

    def wait_for_save(self) -> None:
        """Called once a step, after its last kernel is queued. The plan was made after the step."""
        if self._worker is not None:
            if self._stream is not None:
                self._stream.wait_stream(torch.cuda.current_stream())
            self._worker.start(self._get_connector_metadata().encoded)

    def build_connector_worker_meta(self) -> Reports | None:
        return None if self._worker is None else Reports([self._worker.poll()])

    def unregister_kv_caches(self) -> None:
        """The tensors are about to be unmapped. They come back at the same addresses."""
        if self._worker is not None:
            self._worker.stop_transfers(timeout=60)

    def shutdown(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()

    # vLLM requires these. Whole blocks move between steps, so there is nothing to do for a layer.

    def update_state_after_alloc(self, *args: object, **kwargs: object) -> None: ...

    def start_load_kv(self, *args: object, **kwargs: object) -> None: ...

    def wait_for_layer_load(self, *args: object, **kwargs: object) -> None: ...

    def save_kv_layer(self, *args: object, **kwargs: object) -> None: ...
