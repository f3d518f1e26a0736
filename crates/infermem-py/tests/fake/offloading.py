"""vLLM's own CPU offloading, with `memmove` in place of its worker, which needs a GPU."""

import ctypes

from vllm.config import KVTransferConfig
from vllm.v1.kv_offload.base import DevicePointers, OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


def stock_offloading(num_blocks: int, policy: str = "lru") -> KVTransferConfig:
    """The connector that `--kv-offloading-size` sets, for blocks of at most a memory page."""
    return KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_role="kv_both",
        kv_connector_extra_config={
            "spec_name": Spec.__name__,
            "spec_module_path": __name__,
            "eviction_policy": policy,
            "cpu_bytes_to_use": num_blocks * Spec.BLOCK_SIZE_ALIGNMENT,
        },
    )


class Spec(CPUOffloadingSpec):  # type: ignore[misc]
    def get_worker(self, _kv_caches: object) -> "Copier":
        return Copier()


class Copier(OffloadingWorker):  # type: ignore[misc]
    """Ends each transfer as soon as it is submitted."""

    def __init__(self) -> None:
        self.pages: dict[tuple[int, int], bytes] = {}
        self.finished: list[TransferResult] = []

    def submit_store(self, job_id: int, device: DevicePointers, host: CPULoadStoreSpec) -> bool:
        for page, address, size in pieces(device, host):
            self.pages[page] = ctypes.string_at(address, size)
        self.finished.append(TransferResult(job_id, True))
        return True

    def submit_load(
        self, job_id: int, host: CPULoadStoreSpec, device: DevicePointers, expedited: bool = False
    ) -> bool:
        for page, address, size in pieces(device, host):
            ctypes.memmove(address, self.pages[page], size)
        self.finished.append(TransferResult(job_id, True))
        return True

    def get_finished(self) -> list[TransferResult]:
        finished, self.finished = self.finished, []
        return finished

    def wait(self, _job_ids: set[int]) -> None: ...


def pieces(
    device: DevicePointers, host: CPULoadStoreSpec
) -> list[tuple[tuple[int, int], int, int]]:
    """Each host block and layer, with its address and size. vLLM lists them by group, then layer."""
    blocks, pages = host.block_ids.tolist(), []
    for count, layers in zip(device.group_block_counts, device.group_data_ref_counts, strict=True):
        pages += [(block, layer) for layer in range(layers) for block in blocks[:count]]
        del blocks[:count]
    return list(zip(pages, device.ptrs.tolist(), device.sizes.tolist(), strict=True))
