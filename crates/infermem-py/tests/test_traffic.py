"""Seeded random traffic on vLLM's real engine core, with a model that checks every slot it reads.

By default a quarter of the scenarios run, on one seed. With INFERMEM_TRAFFIC_SEEDS=N, all of them
run on each of N seeds.
"""

import functools
import itertools
import os
from collections import Counter

import pytest
from fake.faults import FAULTS
from fake.scenario import MODELS, Scenario

AXES = [MODELS, [False, True], [None, "ngram", "eagle"], [None, "host", "disk", "host+disk"]]
NUM_SEEDS = int(os.environ.get("INFERMEM_TRAFFIC_SEEDS", "0"))


def runs() -> list[tuple[Scenario, int]]:
    chosen = []
    for choice in itertools.product(*map(enumerate, AXES)):
        indices, values = zip(*choice, strict=True)
        if NUM_SEEDS or sum(indices) % 4 == 0:
            chosen.append(Scenario(*values))
    return list(itertools.product(chosen, range(NUM_SEEDS or 1)))


@functools.cache
def run(scenario: Scenario, seed: int) -> Counter[str]:
    return scenario.run(seed)


@pytest.mark.parametrize(("scenario", "seed"), runs(), ids=str)
def test_no_slot_is_wrong_and_no_block_leaks(scenario: Scenario, seed: int) -> None:
    seen = run(scenario, seed)
    assert seen["hits"] and seen["equal prompts at once"]
    assert bool(seen["accepted drafts"]) == bool(seen["rejected drafts"]) == bool(scenario.drafter)
    assert bool(seen["reads that skip blocks"]) == (scenario.model != "full")
    assert bool(seen["zeroed blocks"]) == (scenario.model == "mixed")


@pytest.mark.parametrize(
    "feature",
    [
        "chunks",
        "chunks cut at an image",
        "preemptions under fcfs",
        "preemptions under priority",
        "aborts when waiting",
        "aborts when running",
        "aborts when preempted",
        "aborts when loading",
        "aborts when waiting_for_streaming_req",
        "hits with an adapter",
        "adapters reloaded in place",
        "adapters reloaded under a new number",
        "hits with a salt",
        "hits on images",
        "hits on embeddings",
        "prompt logprobs",
        "continued sessions",
        "early inputs of a session",
        "tokens loaded after a restart",
        "resets",
        "resets with running requests",
        "refused resets",
        "hits in the mirror",
        "BlockRemoved",
        "AllBlocksCleared",
    ],
)
def test_the_traffic_had(feature: str) -> None:
    assert any(run(*each)[feature] for each in runs())


@pytest.mark.parametrize("tiers", ["host", "disk"])
@pytest.mark.parametrize("model", MODELS)
def test_blocks_were_loaded_from(tiers: str, model: str) -> None:
    alike = [each for each in runs() if (each[0].model, each[0].tiers) == (model, tiers)]
    assert any(run(*each)["tokens loaded"] for each in alike)


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario("hybrid", is_async=False, drafter="ngram", scheduler=None),
        Scenario("mixed", is_async=True, drafter="eagle", scheduler=None),
        Scenario("full", is_async=True, tiers="host", scheduler=None),
    ],
    ids=str,
)
def test_stock_vllm_passes_the_same_checks(scenario: Scenario) -> None:
    assert scenario.run(seed=0)["hits"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault: str) -> None:
    plant, scenario, complaint = FAULTS[fault]
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(30):
            scenario.run(seed, plant)
