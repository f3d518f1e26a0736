"""vLLM's real engine core and KV tensors, on workers that have no model.

The core plans the cache, builds the scheduler and keeps steps in flight as it does in a server.
A subclass of `Worker` stands for the model.
"""

import copy
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from transformers import LlamaConfig
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheLayerConfig,
    ManagerConfig,
)
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import NO_OP_KV_CONNECTOR, ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes

OURS = "infermem.vllm.Scheduler"
NUM_HEADS = 2
# The K and V of one head are four 16-bit numbers, so they can be read as one int64.
HEAD_SIZE = 2
TOKEN_BYTES = NUM_HEADS * 8


def layer(
    manager: ManagerConfig,
    block_size: int,
    dtype: torch.dtype = torch.bfloat16,
    draft: bool = False,
) -> KVCacheLayerConfig:
    """What an attention layer tells vLLM of its cache."""
    spec = AttentionSpec(block_size, num_kv_heads=NUM_HEADS, head_size=HEAD_SIZE, dtype=dtype)
    return KVCacheLayerConfig(manager, spec, is_draft=draft)


class Worker:
    """One rank. It owns the tensors, and calls the connector as vLLM's GPU runner does."""

    def __init__(
        self, config: VllmConfig, layers: dict[str, KVCacheLayerConfig], layout: str = "LBNHC"
    ) -> None:
        self.config, self.layers, self.layout = config, layers, layout
        self.connector = NO_OP_KV_CONNECTOR
        self.output: Any = None

    def call(self, method: str, args: Sequence[Any]) -> object:
        return getattr(self, method)(*args)

    def prepare(self, step: SchedulerOutput) -> None:
        """Takes in what changed. This is called for empty steps too."""

    def forward(self, step: SchedulerOutput) -> dict[str, list[int]]:
        """Runs the model, and returns the tokens sampled for each request."""
        raise NotImplementedError

    def draft(self, step: SchedulerOutput) -> None:
        """Runs the drafter, which comes after the connector has reported."""

    # The rest are the calls that the engine core makes.

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return self.layers

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return [self.layout]

    def set_kv_cache_layout(self, layout: str, _interleave: int) -> None:
        self.config.cache_config.kv_cache_layout = layout

    def determine_available_memory(self) -> int:
        return 1  # `num_gpu_blocks_override` decides.

    def initialize_from_config(self, plans: list[KVCacheConfig]) -> None:
        self.plan = plans[self.config.parallel_config.rank]
        self.config.cache_config.num_gpu_blocks = self.plan.num_blocks
        layout = self.config.cache_config.get_resolved_kv_cache_layout()
        self.tensors = allocate_kv_cache(self.plan, torch.device("cpu"), layout)
        if self.config.kv_transfer_config is not None:
            half = KVConnectorFactory.create_connector(
                self.config, KVConnectorRole.WORKER, self.plan
            )
            with patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", half):
                self.connector = ActiveKVConnector(self.config, self.tensors)

    def execute_model(self, step: SchedulerOutput) -> object:
        self.prepare(step)
        if not step.total_num_scheduled_tokens:
            # The executor writes into what it gets, which in a server has come from another process.
            return copy.copy(self.connector.no_forward(step) or EMPTY_MODEL_RUNNER_OUTPUT)
        self.connector.pre_forward(step)
        sampled = self.forward(step)
        self.connector.finish_forward()
        take_transfer_results = self.connector.transfer_results_taker()
        self.output = ModelRunnerOutput(list(sampled), list(sampled.values()))
        drafts = self.config.speculative_config is not None
        self.output.kv_connector_output = self.connector.post_forward(
            step.finished_req_ids, defer_finalize=drafts
        )
        if drafts:
            self.draft(step)
            self.connector.finalize_step()
        if take_transfer_results:
            take_transfer_results(self.output)
        return None

    def sample_tokens(self, _grammar: None) -> object:
        return self.output

    def shutdown(self) -> None:
        if self.connector is not NO_OP_KV_CONNECTOR:
            self.connector.kv_connector.shutdown()

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(0, 0)

    def get_kv_connector_handshake_metadata(self) -> object:
        metadata = self.connector.kv_connector.get_handshake_metadata()
        return metadata and {(0, self.config.parallel_config.rank): metadata}

    def notify_kv_cache_ready(self) -> None: ...

    def reset_mm_cache(self) -> None: ...


class Ranks(Executor):  # type: ignore[misc]
    """Calls each worker in turn. Each has all the layers, whatever the parallelism."""

    supports_pp = True

    def __init__(self, config: VllmConfig, make_worker: Callable[[VllmConfig], Worker]) -> None:
        super().__init__(config)
        self.workers = []
        for rank in range(config.parallel_config.world_size):
            own = copy.deepcopy(config)
            own.parallel_config.rank = rank
            self.workers.append(make_worker(own))

    def _init_executor(self) -> None: ...

    def check_health(self) -> None: ...

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def collective_rpc(
        self, method: str, _timeout: None = None, args: Sequence[Any] = (), _kwargs: None = None
    ) -> list[Any]:
        return [worker.call(method, args) for worker in self.workers]

    def execute_model(self, step: SchedulerOutput, non_block: bool = False) -> object:
        return self.reply(self.collective_rpc("execute_model", args=[step]), non_block)

    def sample_tokens(self, grammar: None, non_block: bool = False) -> object:
        return self.reply(self.collective_rpc("sample_tokens", args=[grammar]), non_block)

    def reply(self, outputs: list[Any], as_future: bool) -> object:
        aggregator = self.kv_output_aggregator
        output = aggregator.aggregate(outputs) if aggregator else outputs[0]
        future: Future[Any] = Future()
        future.set_result(output)
        return future if as_future else output


@contextmanager
def engine_core(
    make_worker: Callable[[VllmConfig], Worker], **flags: object
) -> Iterator[EngineCore]:
    """An engine with these `EngineArgs`. A drafter's model is the same made-up Llama."""
    with (
        tempfile.TemporaryDirectory() as model,
        # Whatever this machine is, it must take the flags as they are.
        patch.multiple(
            current_platform,
            device_type="cpu",
            support_hybrid_kv_cache=lambda: True,
            check_and_update_config=lambda _config: None,
            uses_standalone_cpu_model_runner=lambda: False,
        ),
    ):
        LlamaConfig(
            architectures=["LlamaForCausalLM"], max_position_embeddings=1 << 24
        ).save_pretrained(model)
        drafter = flags.get("speculative_config")
        if isinstance(drafter, dict) and drafter["method"] != "ngram":
            flags["speculative_config"] = {"model": model, **drafter}
        args = EngineArgs(
            model=model,
            skip_tokenizer_init=True,
            enforce_eager=True,
            distributed_executor_backend=Ranks,
            **flags,
        )
        core = EngineCore(
            args.create_engine_config(), lambda config: Ranks(config, make_worker), True
        )
        try:
            if flags.get("scheduler_cls") == OURS:
                manager = type(core.scheduler.kv_cache_manager)
                assert manager.__module__.startswith("infermem."), "vLLM's own manager was used"
            yield core
        finally:
            core.model_executor.shutdown()
            core.scheduler.shutdown()


def is_busy(core: EngineCore) -> bool:
    return bool(core.scheduler.has_requests() or core.batch_queue)


def step(core: EngineCore) -> list[EngineCoreOutput]:
    """One turn of the engine's loop. Returns the requests' outputs."""
    outputs, executed = core.step_fn()
    core.post_step(executed)
    return [output for client in (outputs or {}).values() for output in client.outputs]
