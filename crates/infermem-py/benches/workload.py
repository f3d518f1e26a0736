"""The requests to replay: a trace in Mooncake's format, or a built-in one."""

import itertools
import json
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

BLOCK_SIZE = 16
CAPACITY_TOKENS = 3_000_000
# The tokens that one of a trace's `hash_ids` stands for.
CHUNK_TOKENS = 512
# Generated tokens have this bit set, and prompt tokens do not.
GENERATED = 1 << 30
OFFSETS = (np.arange(CHUNK_TOKENS) * 0x9E3779B1 % GENERATED).astype(np.int32)


@dataclass
class Request:
    seconds: float
    input_tokens: int
    output_tokens: int
    chunks: list[int]

    def prompt(self) -> NDArray[np.int32]:
        """An int32 array that agrees with another prompt exactly as far as their chunks do."""
        return (np.array(self.chunks, np.int32)[:, None] ^ OFFSETS).ravel()[: self.input_tokens]


def read(path: Path) -> list[Request]:
    requests = [
        Request(
            line["timestamp"] / 1e3, line["input_length"], line["output_length"], line["hash_ids"]
        )
        for line in map(json.loads, path.read_text().splitlines())
    ]
    return sorted(requests, key=lambda request: request.seconds)


def multi_turn() -> list[Request]:
    """Twenty minutes of seeded chat. Each turn resends all that came before it."""
    rng, fresh, requests = random.Random(1), itertools.count(1), []

    def between(low: int, high: int) -> int:
        return int(low * (high / low) ** rng.random())

    for _ in range(1500):
        # Chunk 0 is the system prompt.
        seconds, length, chunks = rng.uniform(0, 1200), CHUNK_TOKENS + between(50, 30_000), [0]
        for turn in itertools.count():
            chunks += itertools.islice(fresh, -(-length // CHUNK_TOKENS) - len(chunks))
            requests.append(Request(seconds, length, between(20, 1000), chunks))
            # A chunk that was not full gets more tokens, and so another id.
            chunks = chunks[: length // CHUNK_TOKENS]
            length += requests[-1].output_tokens + between(10, 2000)
            seconds += between(15, 600)
            if seconds > 1200 or rng.random() > min(0.4 + 0.1 * turn, 0.85):
                break
    return sorted(requests, key=lambda request: request.seconds)
