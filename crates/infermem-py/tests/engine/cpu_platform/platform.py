"""vLLM's CPU platform, less all that needs compiled code."""

from typing import TYPE_CHECKING

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from . import kernels

if TYPE_CHECKING:
    from vllm.config import VllmConfig  # It is still being imported when vLLM loads a platform.


class TorchPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        # On x86 vLLM insists on a model runner that needs Triton.
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        for name in kernels.__all__:
            setattr(torch.ops._C, name, getattr(kernels, name))
        # Even an eager engine would compile the functions for logprobs, for longer than a test runs.
        torch.compiler.set_stance("force_eager")

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        scheduler, parallel = vllm_config.scheduler_config, vllm_config.parallel_config
        chosen = scheduler.async_scheduling, parallel.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        # `CpuPlatform` turns async scheduling off, and gives even one worker its own process. Keep
        # what an engine on a GPU would have.
        scheduler.async_scheduling, parallel.distributed_executor_backend = chosen
        vllm_config.compilation_config.custom_ops = ["none"]
