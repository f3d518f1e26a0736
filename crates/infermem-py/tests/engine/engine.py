"""A real vLLM engine, in a process of its own."""

import multiprocessing
import os
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from vllm import LLM, SamplingParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from infermem.vllm import KVCacheManager

OURS = "infermem.vllm.Scheduler"
MANAGES = "infermem manages the KV cache"
LEAVES = "infermem leaves vLLM's own KV cache manager in place"
BLOCK_SIZE = 32

# What the CPU platform needs, and a step so short that long prompts are computed in chunks.
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": BLOCK_SIZE,
    "kv_cache_memory_bytes": 256 << 20,
    "max_model_len": 448,
    "max_num_batched_tokens": 200,
    "max_num_seqs": 16,
}

# Importing vLLM is most of an engine's start, so engines are forked from a process that has done it.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "vllm.entrypoints.llm",
        "vllm.v1.worker.cpu_worker",
        "vllm.model_executor.layers.quantization.mxfp4",
        "compressed_tensors",
    ]
)


@dataclass
class Output:
    tokens: list[int]
    logprobs: list[float]
    prompt_logprobs: list[float]
    num_cached_tokens: int


class Engine:
    def __init__(self, process: ProcessPoolExecutor, log: Path) -> None:
        self._process, self._log = process, log

    def generate(
        self, prompts: list[Any], adapters: list[Any] | None = None, **sampling: object
    ) -> list[Output]:
        """Submits all the prompts at once. Each is a list of tokens, or one of vLLM's dicts."""
        return self._process.submit(_generate, prompts, adapters, sampling).result()

    def counter(self, name: str) -> int:
        """One of vLLM's own metrics."""
        return self._process.submit(_counter, name).result()

    def loaded_blocks(self) -> dict[str, int]:
        """What each of our tiers has loaded."""
        return self._process.submit(_loaded_blocks).result()

    def verdicts(self) -> list[str]:
        return verdicts(self._log.read_text())


def verdicts(log: str) -> list[str]:
    """The lines in which the plug-in says whose manager runs."""
    return re.findall(f"(?:{MANAGES}|{LEAVES}).*", log)


def tiers(**settings: object) -> dict[str, Any]:
    """The options that give an engine these tiers, with patience enough for a slow machine."""
    connector = {"kv_connector": "InfermemConnector", "kv_role": "kv_both"}
    extra = {"kv_connector_extra_config": {"timeout_s": 60, **settings}}
    return {"kv_transfer_config": connector | extra}


@contextmanager
def start(model: Path, **options: object) -> Iterator[Engine]:
    """An engine on whichever manager the options give."""
    with NamedTemporaryFile() as file:
        log = Path(file.name)
        try:
            with ProcessPoolExecutor(1, FORKS) as process:
                process.submit(_start, log, {"model": str(model), **OPTIONS, **options}).result()
                try:
                    yield Engine(process, log)
                finally:
                    process.submit(_stop).result()
        finally:
            print(log.read_text())  # pytest shows it if the test fails.


@contextmanager
def on_infermem(model: Path, **options: object) -> Iterator[Engine]:
    """An engine that must be on our manager, and must leave no sequence in it."""
    with start(model, scheduler_cls=OURS, **options) as engine:
        assert [line[: len(MANAGES)] for line in engine.verdicts()] == [MANAGES]
        yield engine
        engine._process.submit(_check_manager, options.get("async_scheduling", True)).result()


# The rest runs in the engine's process.

_llm: LLM


def _start(log: Path, options: dict[str, Any]) -> None:
    global _llm
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    _llm = LLM(disable_log_stats=False, **options)


def _generate(
    prompts: list[Any], adapters: list[Any] | None, sampling: dict[str, Any]
) -> list[Output]:
    def logprobs(tokens: list[int], candidates: list[Any] | None) -> list[float]:
        return [
            at[token].logprob for token, at in zip(tokens, candidates or [], strict=False) if at
        ]

    greedy = SamplingParams(temperature=0, ignore_eos=True, logprobs=0, **sampling)
    return [
        Output(
            list(result.outputs[0].token_ids),
            logprobs(result.outputs[0].token_ids, result.outputs[0].logprobs),
            logprobs(result.prompt_token_ids, result.prompt_logprobs),
            result.num_cached_tokens,
        )
        for result in _llm.generate(prompts, greedy, lora_request=adapters, use_tqdm=False)
    ]


def _counter(name: str) -> int:
    [metric] = [metric for metric in _llm.get_metrics() if metric.name == name]
    return metric.value


def _scheduler() -> Scheduler:
    return _llm.llm_engine.engine_core.engine_core.scheduler


def _loaded_blocks() -> dict[str, int]:
    return {it.medium: it.loaded_blocks for it in _scheduler().kv_cache_manager.kv.tier_stats()}


def _check_manager(is_async: bool) -> None:
    scheduler = _scheduler()
    manager = scheduler.kv_cache_manager
    assert isinstance(scheduler, AsyncScheduler) == is_async, type(scheduler)
    assert isinstance(manager, KVCacheManager), type(manager)
    assert manager.kv.stats().prompt_tokens > 0, "our manager saw no prompt"
    assert manager.kv.num_sequences == 0, "a finished request left its sequence behind"


def _stop() -> None:
    # A server goes on stepping while transfers are under way. `LLM` stops with its last request.
    while _scheduler().has_requests():
        _llm.llm_engine.step()
    _llm.llm_engine.engine_core.shutdown()
