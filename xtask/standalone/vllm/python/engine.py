"""vLLM's own requests and outputs. `engine.rs` builds the same ones."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
)
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import (
    EngineCoreEvent,
    EngineCoreEventType,
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    FinishReason,
    UtilityOutput,
)
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.serial_utils import UtilityResult

from exchange import Sample, both_ways, refuses_damage
from peer import Peer


def request(name: str, num_tokens: int, **fields: object) -> Sample:
    unset = "mm_features sampling_params pooling_params lora_request cache_salt data_parallel_rank"
    value = EngineCoreRequest(
        request_id=f"req-{name}-é",
        prompt_token_ids=np.arange(num_tokens, dtype=np.int32) * 31,
        arrival_time=1_700_000_000.25,
        **(dict.fromkeys(unset.split()) | fields),
    )
    return Sample("request", name, value)


def requests() -> Iterator[Sample]:
    yield request(
        "sampling",
        4096,
        sampling_params=SamplingParams(
            temperature=0.7,
            seed=-(2**63),
            stop=["\n\n", "終"],
            max_tokens=None,
            logprobs=5,
            logit_bias={50_256: -100.0},
        ),
        lora_request=LoRARequest("sql", 3, "adapters/sql"),
        cache_salt="tenant",
        data_parallel_rank=1,
        priority=-2,
        trace_headers={"traceparent": "00-ab-cd-01"},
    )
    yield request(
        "embeds",
        3,
        pooling_params=PoolingParams(use_activation=True, dimensions=64),
        prompt_embeds=torch.arange(192).to(torch.bfloat16).view(64, 3).T,
        prompt_is_token_ids=[True, False, False],
        client_index=2,
    )
    data: dict[str, Any] = {
        "patches": [torch.arange(2), torch.arange(40)],
        "pixel_values": (torch.arange(28 * 28 * 3) / 4).view(28, 28, 3).permute(2, 0, 1),
    }
    image = MultiModalFeatureSpec(
        data=MultiModalKwargsItem(
            {key: MultiModalFieldElem(data[key], MultiModalBatchedField()) for key in data}
        ),
        modality="image",
        identifier="cat",
        mm_position=PlaceholderRange(4, 3, torch.tensor([True, False, True])),
    )
    yield request("image", 20, mm_features=[image], sampling_params=SamplingParams())


def logprobs(num_rows: int) -> LogprobsTensors:
    ids = torch.arange(num_rows * 6, dtype=torch.int32).view(num_rows, 6)
    return LogprobsTensors(ids, -(ids + 1) / 8, torch.arange(num_rows))


def outputs() -> Iterator[Sample]:
    def step(name: str, **fields: object) -> Sample:
        return Sample("outputs", name, EngineCoreOutputs(1, timestamp=1234.5, **fields))

    def output(i: int, **fields: object) -> EngineCoreOutput:
        return EngineCoreOutput(f"req-{i}", [i * 587], **fields)

    batch = logprobs(256).tolists()
    yield step(
        "logprobs",
        outputs=[output(i, new_logprobs=batch.slice_request(i, 1)) for i in range(256)],
        scheduler_stats=SchedulerStats(num_running_reqs=256, kv_cache_usage=0.75),
    )
    stopped = output(
        0,
        new_prompt_logprobs_tensors=logprobs(100),
        finish_reason=FinishReason.STOP,
        stop_reason="終",
        events=[EngineCoreEvent(EngineCoreEventType.SCHEDULED, 0.125)],
    )
    pooled = output(
        1,
        pooling_output=torch.arange(1024).half(),
        finish_reason=FinishReason.LENGTH,
        stop_reason=2,
    )
    yield step("finished", outputs=[stopped, pooled], finished_requests={"req-0", "req-1"})
    result = UtilityResult(["req-7", -1])
    yield step("utility", utility_output=UtilityOutput(2**64 - 1, result=result))


def exchange(peer: Peer, samples: list[Sample]) -> str:
    found = [f"{sample.name} ({both_ways(peer, sample)})" for sample in samples]
    num_damaged = sum(refuses_damage(peer, sample) for sample in samples)
    return (
        f"every field of {', '.join(found)}, with frames in brackets; "
        f"both ends noticed all {num_damaged} flipped bits"
    )


def check_requests(peer: Peer) -> str:
    return exchange(peer, list(requests()))


def check_outputs(peer: Peer) -> str:
    return exchange(peer, list(outputs()))
