"""Tiny seeded models on our manager give what vLLM alone gives with no prefix cache."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import pytest
import tiny
from engine import LEAVES, OURS, Engine, Output, on_infermem, start, tiers
from PIL import Image
from transformers import AutoTokenizer
from vllm.lora.request import LoRARequest

LAYERS = {
    "hybrid": ["sliding_attention", "full_attention"] * 2,
    "window": ["sliding_attention"] * 2,
}
NO_CACHE = {"enable_prefix_caching": False}

# Six chats with one system prompt, their second turns, and short prompts that outgrow a small
# cache, so that they evict the chats and preempt each other.
FIRST_TURNS = [tiny.text(0, 100) + tiny.text(seed, 23 * seed) for seed in range(1, 7)]
SECOND_TURNS = [turn + tiny.text(len(turn), 70) for turn in FIRST_TURNS]
OTHERS = [tiny.text(seed, 60) for seed in range(10, 34)]
TRAFFIC = [FIRST_TURNS, SECOND_TURNS, OTHERS, SECOND_TURNS]

Model = tuple[Path, list[list[Output]]]


@pytest.fixture(scope="module")
def models(tmp_path_factory: pytest.TempPathFactory) -> Callable[[str], Model]:
    """A model with those layers, and vLLM's own outputs for each batch of the traffic."""

    @cache
    def model(layers: str) -> Model:
        folder = tiny.text_model(tmp_path_factory.mktemp(layers), LAYERS[layers])
        with start(folder, **NO_CACHE) as engine:
            return folder, [engine.generate(batch, max_tokens=40) for batch in TRAFFIC]

    return model


def check(found: list[Output], expected: list[Output]) -> list[int]:
    """Returns the cached tokens. Logprobs show a wrong slot that happens to change no token."""
    for ours, stock in zip(found, expected, strict=True):
        assert ours.tokens == stock.tokens
        assert ours.logprobs == pytest.approx(stock.logprobs, abs=1e-3)
    return [output.num_cached_tokens for output in found]


def run(engine: Engine, expected: list[list[Output]], *batches: int) -> list[list[int]]:
    return [check(engine.generate(TRAFFIC[at], max_tokens=40), expected[at]) for at in batches]


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(("layers", "num_blocks"), [("hybrid", 40), ("window", 18)])
def test_hits_and_preemption(
    models: Callable[[str], Model], layers: str, num_blocks: int, is_async: bool
) -> None:
    model, expected = models(layers)
    options = {"async_scheduling": is_async, "num_gpu_blocks_override": num_blocks}
    with on_infermem(model, **options) as engine:
        assert any(map(any, run(engine, expected, 0, 1, 2, 3)))
        assert engine.counter("vllm:num_preemptions") > 0


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_host_tier(models: Callable[[str], Model], is_async: bool) -> None:
    model, expected = models("hybrid")
    options = {"async_scheduling": is_async, "num_gpu_blocks_override": 40}
    with on_infermem(model, kv_offloading_size=0.05, **options) as engine:
        assert all(run(engine, expected, 0, 1, 2, 3)[-1])
        assert engine.loaded_blocks()["host"] > 0


@pytest.mark.parametrize(
    ("layers", "tier", "num_ranks"),
    [("hybrid", "disk", 1), ("window", "disk", 1), ("hybrid", "remote", 1), ("hybrid", "disk", 2)],
)
def test_second_process_hits(
    models: Callable[[str], Model], layers: str, tier: str, num_ranks: int, tmp_path: Path
) -> None:
    model, expected = models(layers)
    if tier == "disk":
        options = tiers(disk_dir=str(tmp_path), disk_bytes=1 << 28)
    else:
        options = tiers(redis_url=os.environ["INFERMEM_REDIS_URL"])
    with on_infermem(model, tensor_parallel_size=num_ranks, **options) as engine:
        assert run(engine, expected, 0)[0][0] == 0
    with on_infermem(model, tensor_parallel_size=num_ranks, **options) as engine:
        assert all(run(engine, expected, 1)[0])
        assert engine.loaded_blocks()[tier] > 0


def test_adapters_share_no_blocks(models: Callable[[str], Model], tmp_path: Path) -> None:
    model, prompt = models("hybrid")[0], FIRST_TURNS[0]
    adapters = [None] + [
        LoRARequest(f"adapter {seed}", seed, str(tiny.adapter(tmp_path / str(seed), seed)))
        for seed in (1, 2)
    ]
    options = {"enable_lora": True, "max_loras": 2}

    def generate(engine: Engine) -> list[Output]:
        return engine.generate([prompt] * 3, adapters, max_tokens=16)

    with start(model, **options, **NO_CACHE) as engine:
        expected = generate(engine)
    assert len({tuple(output.tokens) for output in expected}) == 3
    with on_infermem(model, **options) as engine:
        assert check(generate(engine), expected) == [0, 0, 0]
        assert check(generate(engine), expected) == [96, 96, 96]


def test_images_share_only_the_text_before_them(tmp_path: Path) -> None:
    model = tiny.image_model(tmp_path)
    image_token = AutoTokenizer.from_pretrained(model).image_token_id
    tokens = [*tiny.text(1, 40), image_token, *tiny.text(2, 40)]
    prompts: list[Any] = [
        {"prompt_token_ids": tokens, "multi_modal_data": {"image": Image.new("RGB", (32, 32), hue)}}
        for hue in ("red", "blue")
    ]
    with start(model, **NO_CACHE) as engine:
        expected = engine.generate(prompts, max_tokens=16)
    assert expected[0].tokens != expected[1].tokens
    with on_infermem(model) as engine:
        assert check(engine.generate(prompts, max_tokens=16), expected) == [0, 32]
        assert check(engine.generate(prompts, max_tokens=16), expected) == [128, 128]


def test_an_unsupported_setup_says_so_and_still_works(models: Callable[[str], Model]) -> None:
    model, expected = models("hybrid")
    connector = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": []},
    }
    with start(model, scheduler_cls=OURS, kv_transfer_config=connector) as engine:
        assert all(run(engine, expected, 0, 1)[1])
        [line] = engine.verdicts()
    assert line.startswith(LEAVES) and connector["kv_connector"] in line
