"""How the plug-in chooses, and what it is told, in vLLM's real engine core on workers with no model."""

import copy
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from unittest.mock import patch

import pytest
import vllm
from fake import engine as fake
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.lora.request import LoRARequest
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.extensible_kv_cache import ExtensibleKVCache

import infermem
from infermem.vllm import KVCacheManager, fingerprint
from infermem.vllm.layout import block_layout

BLOCK_SIZE = 16
FULL = managers.FullAttentionManager.config()
WINDOW = managers.SlidingWindowManager.config(sliding_window=32)
PROMPT = list(range(7001, 7041))


class Worker(fake.Worker):
    def forward(self, step: SchedulerOutput) -> dict[str, list[int]]:
        return {name: [7] for name in step.num_scheduled_tokens}

    def add_lora(self, _: LoRARequest) -> bool:
        return True


def engine(
    kinds: tuple[object, ...] = (FULL,), layout: str = "LBNHC", **flags: object
) -> AbstractContextManager[EngineCore]:
    layers = {f"layers.{at}": fake.layer(kind, BLOCK_SIZE) for at, kind in enumerate(kinds)}
    # As the class, since the harness refuses a fallback under the name.
    usual = {"scheduler_cls": infermem.vllm.Scheduler, "max_model_len": 256}
    sizes = {"block_size": BLOCK_SIZE, "num_gpu_blocks_override": 64}
    return fake.engine_core(lambda config: Worker(config, layers, layout), **usual | sizes | flags)


def connector(name: str = "InfermemConnector", **extra: object) -> KVTransferConfig:
    return KVTransferConfig(kv_connector=name, kv_role="kv_both", kv_connector_extra_config=extra)


def hit(core: EngineCore, tokens: list[int] = PROMPT, **keys: object) -> int:
    add(core, tokens, **keys)
    return finish(core)


def add(core: EngineCore, tokens: list[int], **keys: object) -> None:
    unused = dict.fromkeys(["mm_features", "pooling_params", "data_parallel_rank"])
    request = EngineCoreRequest(
        request_id="request",
        prompt_token_ids=tokens,
        sampling_params=SamplingParams(max_tokens=1),
        arrival_time=1798500000.25,
        **unused | {"lora_request": None, "cache_salt": None} | keys,
    )
    core.add_request(*core.preprocess_add_request(request))


def finish(core: EngineCore) -> int:
    """Runs the one request to its end, and gives its hit."""
    outputs = []
    while fake.is_busy(core):
        outputs += fake.step(core)
    return outputs[0].prefill_stats.num_cached_tokens


@pytest.fixture
def log() -> Iterator[list[str]]:
    """The plug-in's lines alone."""
    lines = []
    with patch("infermem.vllm.scheduler.logger") as logger:
        logger.info = logger.warning = lambda text, *values: lines.append(text % values)
        yield lines


@pytest.mark.parametrize("is_async", [False, True])
def test_it_takes_over_and_only_its_own_engine_stops_hashing(
    is_async: bool, log: list[str]
) -> None:
    with engine(async_scheduling=is_async) as core:
        assert isinstance(core.scheduler.kv_cache_manager, KVCacheManager)
        assert isinstance(core.scheduler, AsyncScheduler) == is_async
        assert core.request_block_hasher is core.prefix_hash_config is None
        assert core.get_kv_cache_group_metadata()[0]["block_size"] == BLOCK_SIZE
        assert [hit(core), hit(core), hit(core, cache_salt="half a pair: \ud800")] == [0, 32, 0]
    assert log == ["infermem manages the KV cache: 63 blocks, policy adaptive, tiers: none"]
    with engine(scheduler_cls=None) as stock:
        assert [hit(stock), hit(stock)] == [0, 32]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"kinds": (FULL, managers.RSWAManager.config(rswa_window=32))}, "RSWAManager"),
        ({"kv_transfer_config": connector("DecodeBenchConnector")}, "DecodeBenchConnector"),
        ({"kv_transfer_config": connector(), "kv_cache_metrics": True}, "No tier or offloading"),
    ],
)
def test_what_it_cannot_do_is_left_to_vllm(
    flags: dict[str, object], reason: str, log: list[str]
) -> None:
    with engine(**flags) as core:
        assert type(core.scheduler).__module__.startswith("vllm.")
        assert core.request_block_hasher is not None
        hit(core)
    [line] = log
    assert (
        line.startswith("infermem leaves vLLM's own KV cache manager in place") and reason in line
    )


def test_an_untested_version_is_left_to_vllm(log: list[str]) -> None:
    with patch.object(vllm, "__version__", "0.36.0"), engine() as core:
        assert type(core.scheduler).__module__.startswith("vllm.")
    assert "vLLM 0.36.0 has not been tested, only 0.35.0" in log[0]


def test_the_usual_offloading_flag_gives_our_host_tier() -> None:
    with engine((FULL, WINDOW), kv_offloading_size=0.001) as core:
        hit(core)
        for other in range(8):
            hit(core, [other] * 200)
        assert hit(core) == 32
        [host] = core.scheduler.kv_cache_manager.kv.tier_stats()
        assert host.loaded_blocks == 4


@pytest.mark.parametrize("flags", [{"scheduler_cls": None}, {"kv_cache_metrics": True}])
def test_the_flag_is_vllms_own_where_our_manager_is_not_used(flags: dict[str, object]) -> None:
    class Stop(Exception): ...

    with (
        patch.object(fake, "EngineCore", side_effect=Stop) as core,
        pytest.raises(Stop),
        engine(kv_offloading_size=1, **flags),
    ):
        pass
    assert core.call_args.args[0].kv_transfer_config.kv_connector == "OffloadingConnector"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (
            {"additional_config": {"infermem": {"polcy": "lru"}}},
            "no setting 'polcy'.*policy, trace",
        ),
        ({"additional_config": {"infermem": {"policy": "fifo"}}}, "'fifo'"),
        ({"additional_config": {"infermem": "lru"}}, "Expected `object`"),
        ({"additional_config": {"infermem": {"trace": "/"}}}, "cannot record a trace"),
        ({"kv_transfer_config": connector(disk_dir="kv")}, "both disk_dir and disk_bytes"),
        ({"kv_transfer_config": connector(cpu_bytes_to_use="lots")}, "cpu_bytes_to_use"),
        ({"kv_transfer_config": connector(cpu_bytes_to_use=-1)}, "cpu_bytes_to_use"),
        ({"kv_transfer_config": connector(), "scheduler_cls": None}, "needs --scheduler-cls"),
    ],
)
def test_a_bad_setting_stops_the_start(flags: dict[str, object], cause: str) -> None:
    with pytest.raises(infermem.ConfigError, match=cause), engine(**flags):
        pass


def test_stored_blocks_follow_the_contents_of_the_weights(tmp_path: Path) -> None:
    def hits(weights: bytes | None, adapter: bytes = b"", **flags: object) -> list[int]:
        """The harness makes the model's folder anew each time, so the weights are put into it."""
        of_files = fingerprint.of_files

        def write_and_digest(folder: str) -> str | None:
            contents = adapter if folder == str(tmp_path) else weights
            if contents is not None:
                Path(folder, "weights.safetensors").write_bytes(contents)
            return of_files(folder)

        disk = connector(disk_dir=str(tmp_path / "kv"), disk_bytes=1 << 24, timeout_s=60)
        with (
            patch.object(fingerprint, "of_files", write_and_digest),
            engine(kv_transfer_config=disk, enable_lora=True, **flags) as core,
        ):
            return [hit(core), hit(core, lora_request=LoRARequest("sql", 1, str(tmp_path)))]

    assert hits(b"old") == [0, 0]
    assert hits(b"old") == [32, 32]
    assert hits(b"old", adapter=b"retrained") == [32, 0]
    assert hits(b"new") == [0, 0]
    assert hits(b"old", hf_overrides={"rms_norm_eps": 0.5}) == [0, 0]
    with pytest.raises(infermem.ConfigError, match="cannot tell which weights"):
        hits(None)


def test_an_adapter_that_is_loaded_again_gets_no_old_block() -> None:
    lora = LoRARequest("sql", 1, "adapters/sql")
    with engine(enable_lora=True) as core:
        assert [hit(core, lora_request=lora) for _ in range(2)] == [0, 32]
        core.add_lora(lora)
        assert [hit(core, lora_request=lora) for _ in range(2)] == [0, 32]


def test_changed_files_name_no_stored_block_until_they_are_loaded(tmp_path: Path) -> None:
    weights, lora = tmp_path / "adapter.safetensors", LoRARequest("sql", 1, str(tmp_path))
    disk = {"disk_dir": str(tmp_path / "kv"), "disk_bytes": 1 << 24, "timeout_s": 60}
    flags = {"kv_transfer_config": connector(fingerprint="model", **disk), "enable_lora": True}
    other = PROMPT[::-1]
    weights.write_bytes(b"old")
    with engine(**flags) as core:
        core.add_lora(lora)
        hit(core, lora_request=lora)
        weights.write_bytes(b"retrained")
        # The workers have this id, and so keep the old weights.
        core.add_lora(lora)
        assert hit(core, lora_request=lora) == 0
        core.add_lora(LoRARequest("sql", 1, str(tmp_path), load_inplace=True))
        hit(core, other, lora_request=lora)
    with engine(**flags) as core:
        assert [hit(core, tokens, lora_request=lora) for tokens in (PROMPT, other)] == [0, 32]


def test_a_request_that_waits_for_a_tier_hears_of_a_reloaded_adapter(tmp_path: Path) -> None:
    lora = LoRARequest("sql", 1, "adapters/sql")
    disk = connector(fingerprint="model", disk_dir=str(tmp_path), disk_bytes=1 << 24, timeout_s=60)
    with engine(kv_transfer_config=disk, enable_lora=True) as core:
        hit(core, lora_request=lora)
        add(core, PROMPT * 2, lora_request=lora)
        assert not fake.step(core) and core.scheduler.kv_cache_manager.kv.num_sequences == 1
        core.add_lora(lora)
        assert finish(core) == 0


def test_a_model_on_the_hub_is_named_by_its_commit() -> None:
    class Revision(str):
        resolved = "a" * 40

    with engine() as core:
        config, cache = core.vllm_config, core.scheduler.kv_cache_config
        config.kv_transfer_config = connector()
        config.model_config.model = "maker/model"
        with pytest.raises(infermem.ConfigError, match="cannot tell which weights"):
            fingerprint.of_engine(config, cache, [])
        config.model_config.revision = Revision("main")
        first = fingerprint.of_engine(config, cache, [])
        Revision.resolved = "b" * 40
        assert fingerprint.of_engine(config, cache, []) != first


@pytest.mark.parametrize("layout", ["LBNHC", "BLHNC"])
def test_a_worker_with_an_extensible_cache_finds_the_same_blocks(layout: str) -> None:
    """That is the default on a GPU. vLLM then describes the tensors anew for the connector."""
    with engine((FULL, FULL, FULL, WINDOW, WINDOW), layout) as core:
        plan, order = core.scheduler.kv_cache_config, KVCacheLayout[layout]
    extensible = object.__new__(ExtensibleKVCache)
    extensible.size, extensible.capacity_blocks = plan.kv_cache_tensors[0].size, plan.num_blocks
    extensible._is_block_outermost = order.is_block_outermost
    extensible.segment_offsets, strides = extensible._segments(plan.kv_cache_tensors, order)
    extensible.bytes_per_block = sum(strides)
    committed = copy.copy(plan)
    committed.kv_cache_tensors = extensible.committed_kv_cache_tensors(plan, order, plan.num_blocks)
    assert block_layout(committed) == block_layout(plan)
    assert sum(block_layout(plan).row_bytes) == extensible.bytes_per_block


def test_a_trace_has_prefixes_and_no_tokens(tmp_path: Path) -> None:
    path = tmp_path / "trace.jsonl"
    for _ in range(2):
        with engine(additional_config={"infermem": {"trace": str(path)}}) as core:
            hit(core)
            hit(core, [*PROMPT[:20], 9, *PROMPT[21:]])
            hit(core, cache_salt="tenant")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    first, changed, salted, of_next_process, *_ = (line.pop("hash_ids") for line in lines)
    sizes = {"input_length": 40, "output_length": 1, "tokens_per_id": 16}
    assert lines == [{"timestamp": 1798500000250, **sizes}] * 6
    assert [a == b for a, b in zip(first, changed, strict=True)] == [True, False, False]
    assert not set(first) & {*salted, *of_next_process}
