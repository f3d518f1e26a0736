"""One run: a kind of model and engine, with its other settings drawn from a seed."""

import random
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from vllm.config import KVEventsConfig, KVTransferConfig
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    SlidingWindowManager,
)
from vllm.v1.engine.core import EngineCore

from .engine import OURS, TOKEN_BYTES, engine_core, layer
from .model import Model
from .offloading import stock_offloading
from .prompts import IMAGE_SIZES, Prompts
from .traffic import Traffic

Plant = Callable[[EngineCore], None]

NUM_REQUESTS = 100
MAX_MODEL_LEN = 160
# Each model's layers. vLLM puts them in groups of one kind and of equal size.
MODELS = {
    "full": ["full", "full"],
    "window": ["window", "window"],
    "hybrid": ["full", "window", "window"],
    "chunked": ["full", "chunked"],
    # Two precisions share the blocks, which must then be zeroed.
    "mixed": ["full", "window:float16"],
}


@dataclass(frozen=True)
class Scenario:
    model: str
    is_async: bool
    drafter: str | None = None
    tiers: str | None = None
    scheduler: str | None = OURS

    def __str__(self) -> str:
        parts = [self.model, "async" if self.is_async else "sync", self.drafter, self.tiers]
        return "-".join(filter(None, parts))

    def run(self, seed: int, plant: Plant | None = None) -> Counter[str]:
        """Returns how often each thing happened. `plant` may break the engine before it starts."""
        rng = random.Random(f"{self} {seed}")
        block_size = rng.choice([4, 4, 8, 16])
        layers, layout = self.layers(rng, block_size), rng.choice(["LBNHC", "LBHNC", "BLHNC"])
        prompts = Prompts(rng, MAX_MODEL_LEN - 10)
        with tempfile.TemporaryDirectory() as folder:
            flags = self.flags(rng, block_size, folder)
            kinds = [layer.manager_config.params for layer in layers.values()]
            print(f"{self}, seed {seed}: {kinds}, {layout}, {flags}")
            seen = Counter()
            # A second engine starts on the first one's disk, and with the weights that it began with.
            num_engines = 2 if "disk" in (self.tiers or "") else 1
            for _ in range(num_engines):
                make_model = partial(Model, layers=layers, layout=layout, seed=seed)
                with engine_core(make_model, **flags) as core:
                    accept_images(core.scheduler, rng)
                    if plant:
                        plant(core)
                    traffic = Traffic(core, prompts, Path(folder))
                    traffic.resend([prompt for prompt in prompts.past[:6] if not prompt.adapter])
                    seen += traffic.run(NUM_REQUESTS // num_engines)
        return seen

    def layers(self, rng: random.Random, block_size: int) -> dict[str, Any]:
        managers = {
            "full": FullAttentionManager.config(),
            "window": SlidingWindowManager.config(sliding_window=rng.choice([3, 16, 17, 30])),
            "chunked": ChunkedLocalAttentionManager.config(
                attention_chunk_size=rng.choice([16, 48])
            ),
        }
        layers = {}
        for index, description in enumerate(MODELS[self.model]):
            kind, _, dtype = description.partition(":")
            dtype = getattr(torch, dtype or "bfloat16")
            layers[f"model.layers.{index}.attn"] = layer(managers[kind], block_size, dtype)
        if self.drafter == "eagle":
            kind = MODELS[self.model][0]
            name = f"drafter.layers.{len(layers)}.attn"
            layers[name] = layer(managers[kind], block_size, draft=True)
        return layers

    def flags(self, rng: random.Random, block_size: int, folder: str) -> dict[str, Any]:
        kinds = MODELS[self.model]
        num_groups = 1 if len(set(kinds)) == 1 else len(kinds) + (self.drafter == "eagle")
        longest = num_groups * (MAX_MODEL_LEN // block_size + 1)
        num_blocks = 1 + int(longest * rng.choice([1.2, 1.6, 2.5]))
        priority = rng.random() < 0.5
        flags = {
            "scheduler_cls": self.scheduler,
            "async_scheduling": self.is_async,
            "block_size": block_size,
            "num_gpu_blocks_override": num_blocks,
            "max_model_len": MAX_MODEL_LEN,
            "max_num_seqs": rng.choice([4, 8]),
            "max_num_batched_tokens": rng.choice([32, 64, 256]),
            "long_prefill_token_threshold": rng.choice([0, 0, 21]),
            "scheduling_policy": "priority" if priority else "fcfs",
            "cache_aware_admission_window": 0 if priority else rng.choice([0, 4]),
            "scheduler_reserve_full_isl": rng.random() < 0.5,
            "watermark": rng.choice([0.0, 0.0, 0.1]),
            "disable_chunked_mm_input": rng.random() < 0.2,
            "enable_lora": True,
            "max_loras": 8,
            "enable_prompt_embeds": True,
        }
        if self.is_async:
            flags["async_scheduling_depth"] = rng.choice([2, 2, 3])
        if self.drafter:
            count = rng.choice([1, 2, 3])
            flags["speculative_config"] = {"method": self.drafter, "num_speculative_tokens": count}
        if not self.tiers and not self.drafter and rng.random() < 0.3:
            flags["pipeline_parallel_size"] = 2
        if self.scheduler and rng.random() < 0.5:
            flags["kv_events_config"] = KVEventsConfig(True, publisher="null")
            flags["prefix_caching_hash_algo"] = "sha256_cbor"
        if self.scheduler:
            flags["additional_config"] = {"infermem": {"policy": rng.choice(["adaptive", "lru"])}}
        if self.tiers and self.scheduler:
            num_ranks = flags["tensor_parallel_size"] = rng.choice([1, 1, 2])
            num_layers = len(kinds) + (self.drafter == "eagle")
            pool_bytes = (
                num_ranks * num_blocks * block_size * TOKEN_BYTES * num_layers // num_groups
            )
            flags["kv_transfer_config"] = self.connector(rng, pool_bytes, folder)
        elif self.tiers:
            flags["kv_transfer_config"] = stock_offloading(4 * num_blocks)
        return flags

    def connector(self, rng: random.Random, pool_bytes: int, folder: str) -> KVTransferConfig:
        options = {"fingerprint": "fake", "timeout_s": rng.choice([0.5, 1e6, 1e6])}
        if "host" in self.tiers:
            options["cpu_bytes_to_use"] = pool_bytes * rng.choice([1, 4])
        if "disk" in self.tiers:
            options |= {"disk_dir": f"{folder}/disk", "disk_bytes": 64 << 20}
        return KVTransferConfig(
            kv_connector="InfermemConnector",
            kv_connector_module_path="infermem.vllm",
            kv_role="kv_both",
            kv_connector_extra_config=options,
        )


def accept_images(scheduler: Scheduler, rng: random.Random) -> None:
    """vLLM takes these budgets from an image processor, which the made-up Llama lacks."""
    largest = max(IMAGE_SIZES.values())
    scheduler.max_num_encoder_input_tokens = largest
    scheduler.encoder_cache_manager = EncoderCacheManager(largest * rng.choice([1, 3]))
