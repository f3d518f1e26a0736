"""Serves requests on vLLM's real engine core and async scheduler, with a virtual clock for a GPU."""

import gc
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from fake.engine import OURS, TOKEN_BYTES, Worker, engine_core, is_busy, layer, step
from fake.offloading import stock_offloading
from workload import BLOCK_SIZE, CAPACITY_TOKENS, GENERATED, Request

STEP_SECONDS = 20e-3
TOKEN_SECONDS = 10e-6


class Model(Worker):
    """Takes only virtual time. Each request generates one token of its own, over and over."""

    def __init__(self, config: VllmConfig) -> None:
        super().__init__(config, {"layers.0": layer(FullAttentionManager.config(), BLOCK_SIZE)})
        self.now = 0.0
        self.left_to_prefill: dict[str, int] = {}

    def forward(self, step: SchedulerOutput) -> dict[str, list[int]]:
        self.now += STEP_SECONDS + TOKEN_SECONDS * step.total_num_scheduled_tokens
        left, sampled = self.left_to_prefill, {}
        for request in step.scheduled_new_reqs:
            left[request.req_id] = len(request.prefill_token_ids) - request.num_computed_tokens
        for name, count in step.num_scheduled_tokens.items():
            left[name] -= count
            sampled[name] = [] if left[name] > 0 else [GENERATED | int(name)]
        return sampled


@dataclass
class Stopwatch:
    """Adds up this thread's CPU time in the functions that it wraps."""

    seconds: float = 0

    def wrap(self, function: Callable[..., object]) -> Callable[..., object]:
        def timed(*args: object) -> object:
            start = time.thread_time()
            result = function(*args)
            self.seconds += time.thread_time() - start
            return result

        return timed


@dataclass
class Served:
    hit_tokens: int
    host_hit_tokens: int
    num_steps: int
    scheduler_seconds: float
    request_seconds: float


def stock(host_tokens: int = 0, host_policy: str = "lru") -> dict[str, Any]:
    """The flags of vLLM alone."""
    num_blocks = host_tokens // BLOCK_SIZE
    return {"kv_transfer_config": stock_offloading(num_blocks, host_policy) if num_blocks else None}


def ours(policy: str, host_tokens: int = 0) -> dict[str, Any]:
    """The flags of vLLM on infermem."""
    host = KVTransferConfig(
        kv_connector="InfermemConnector",
        kv_connector_module_path="infermem.vllm",
        kv_role="kv_both",
        kv_connector_extra_config={"cpu_bytes_to_use": host_tokens * TOKEN_BYTES},
    )
    return {
        "scheduler_cls": OURS,
        "additional_config": {"infermem": {"policy": policy}},
        "kv_transfer_config": host if host_tokens else None,
    }


def serve(requests: list[Request], flags: dict[str, Any]) -> Served:
    with engine_core(
        Model,
        async_scheduling=True,
        block_size=BLOCK_SIZE,
        num_gpu_blocks_override=CAPACITY_TOKENS // BLOCK_SIZE,
        max_model_len=max(request.input_tokens + request.output_tokens for request in requests) + 1,
        max_num_seqs=256,
        max_num_batched_tokens=8192,
        **flags,
    ) as core:
        served = replay(core, requests)
    # The engine hid its objects from the collector, and another engine may follow.
    gc.unfreeze()
    return served


def replay(core: EngineCore, requests: list[Request]) -> Served:
    scheduler, [model] = core.scheduler, core.model_executor.workers
    scheduler.kv_cache_manager.clock = lambda: model.now
    scheduling, making = Stopwatch(), Stopwatch()
    for name in ("add_request", "schedule", "update_from_output"):
        setattr(scheduler, name, scheduling.wrap(getattr(scheduler, name)))
    # A server does this on its input thread.
    make_request = making.wrap(core.preprocess_add_request)

    arrivals, prefills = deque(enumerate(requests)), []
    while arrivals or is_busy(core):
        if not is_busy(core):
            model.now = max(model.now, arrivals[0][1].seconds)
        while arrivals and arrivals[0][1].seconds <= model.now:
            core.add_request(*make_request(message(*arrivals.popleft())))
        prefills += [output.prefill_stats for output in step(core) if output.prefill_stats]
    assert len(prefills) == len(requests), "a request was not served"
    return Served(
        hit_tokens=sum(prefill.num_cached_tokens for prefill in prefills),
        host_hit_tokens=sum(prefill.num_external_cached_tokens for prefill in prefills),
        num_steps=core.num_executed_steps,
        scheduler_seconds=scheduling.seconds,
        request_seconds=making.seconds,
    )


def message(number: int, request: Request) -> EngineCoreRequest:
    return EngineCoreRequest(
        str(number),
        request.prompt(),
        mm_features=None,
        sampling_params=SamplingParams(max_tokens=max(1, request.output_tokens)),
        pooling_params=None,
        arrival_time=request.seconds,
        lora_request=None,
        cache_salt=None,
        data_parallel_rank=None,
    )
