"""SmolLM2 on our manager gives the tokens that transformers gives."""

from pathlib import Path
from typing import Any

import pytest
from engine import BLOCK_SIZE, Engine, on_infermem, tiers

Cases = list[dict[str, Any]]

# Room to start every case, but not to finish them all together.
TIGHT = {"num_gpu_blocks_override": 28}

both_schedulers = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


def run(engine: Engine, cases: Cases) -> list[int]:
    """Checks the output of each case, and returns its cached tokens."""
    outputs = engine.generate([case["prompt_ids"] for case in cases], max_tokens=32)
    assert [output.tokens for output in outputs] == [case["output_ids"] for case in cases]
    return [output.num_cached_tokens for output in outputs]


def full_hits(cases: Cases) -> list[int]:
    """A hit is whole blocks, and a prompt's last token is always computed."""
    return [(len(case["prompt_ids"]) - 1) // BLOCK_SIZE * BLOCK_SIZE for case in cases]


@both_schedulers
def test_equal_prompts_at_once(smollm2: Path, cases: Cases, is_async: bool) -> None:
    with on_infermem(smollm2, async_scheduling=is_async) as engine:
        cached = run(engine, [case for case in cases for _ in range(2)])
    assert cached[0] == 0
    assert cached[1::2] == full_hits(cases)


@both_schedulers
def test_preemption(smollm2: Path, cases: Cases, is_async: bool) -> None:
    with on_infermem(smollm2, async_scheduling=is_async, **TIGHT) as engine:
        run(engine, cases)
        assert engine.counter("vllm:num_preemptions") > 0


def test_host_tier(smollm2: Path, cases: Cases) -> None:
    with on_infermem(smollm2, kv_offloading_size=0.25, **TIGHT) as engine:
        run(engine, cases)
        engine.generate([[token] * 440 for token in (1000, 1001)], max_tokens=1)
        assert run(engine, cases) == full_hits(cases)
        assert engine.loaded_blocks()["host"] > 0


def test_second_process_hits_from_disk(smollm2: Path, cases: Cases, tmp_path: Path) -> None:
    disk = tiers(disk_dir=str(tmp_path), disk_bytes=1 << 30)
    with on_infermem(smollm2, **disk) as engine:
        assert run(engine, cases)[0] == 0
    with on_infermem(smollm2, **disk) as engine:
        assert run(engine, cases) == full_hits(cases)
        assert engine.loaded_blocks()["disk"] > 0
