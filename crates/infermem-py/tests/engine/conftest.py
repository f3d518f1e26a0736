"""Real vLLM engines on our manager. `cargo xtask conformance vllm-engine` runs these tests."""

import json
import os
from pathlib import Path
from typing import Any

import pytest
from engine import Output, start
from huggingface_hub import constants, snapshot_download

# Engines inherit the environment, and stay offline. This process fetches their model.
constants.HF_HUB_OFFLINE = False


@pytest.fixture(scope="session")
def reference() -> dict[str, Any]:
    return json.loads(Path(os.environ["INFERMEM_DATA"], "models/smollm2_greedy.json").read_text())


@pytest.fixture(scope="session")
def cases(reference: dict[str, Any]) -> list[dict[str, Any]]:
    return reference["cases"]


@pytest.fixture(scope="session")
def smollm2(reference: dict[str, Any]) -> Path:
    return Path(
        snapshot_download(reference["model"], allow_patterns=["*.json", "model.safetensors"])
    )


@pytest.fixture(scope="session")
def stock_scores(smollm2: Path, cases: list[dict[str, Any]]) -> Output:
    """The first case with its prompt's logprobs, from vLLM alone."""
    with start(smollm2) as engine:
        return engine.generate([cases[0]["prompt_ids"]], max_tokens=1, prompt_logprobs=0)[0]
