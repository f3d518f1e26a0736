"""Records an engine's traffic for `infermem report`, with no text and no token ids."""

import hashlib
import json
import os
from collections import defaultdict
from typing import BinaryIO, Self

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.request import Request

from ..errors import ConfigError
from .options import options
from .prompts import tokens

logger = init_logger("vllm.infermem")


class Trace:
    """Appends a line in Mooncake's form for each request that ends, with an id for each block.

    An id is a hash of the prompt up to its block's end, under a key that is drawn at the start and
    never written. So equal ids mean equal prefixes, and nobody can test a guess at a prompt.
    """

    def __init__(self, file: BinaryIO, block_size: int) -> None:
        self._file, self._block_size, self._key = file, block_size, os.urandom(32)
        self._has_failed = False

    @classmethod
    def open(cls, config: VllmConfig, block_size: int) -> Self | None:
        path, parallel = options(config).trace, config.parallel_config
        if path is None:
            return None
        # Each replica has a cache of its own, and so a trace of its own.
        if parallel.data_parallel_size > 1 or parallel.data_parallel_index > 0:
            path += f".{parallel.data_parallel_index}"
        try:
            return cls(open(path, "ab", buffering=0), block_size)
        except OSError as error:
            raise ConfigError(f"infermem cannot record a trace: {error}") from error

    def record(self, request: Request) -> None:
        # A request that was aborted in the queue never used the cache.
        if self._has_failed or not (request.num_computed_tokens or request.num_preemptions):
            return
        line = {
            "timestamp": round(request.arrival_time * 1000),
            "input_length": request.num_prompt_tokens,
            "output_length": request.num_output_tokens,
            "tokens_per_id": self._block_size,
            "hash_ids": self._hash_ids(request),
        }
        try:
            self._file.write(json.dumps(line, separators=(",", ":")).encode() + b"\n")
        except OSError as error:
            self._has_failed = True
            logger.warning("infermem has stopped recording its trace: %s", error)

    def _hash_ids(self, request: Request) -> list[int]:
        size, lora, embeddings = self._block_size, request.lora_request, request.prompt_embeds
        keys: defaultdict[int, list[object]] = defaultdict(list)
        keys[0].append((request.cache_salt or None, lora and (lora.lora_name, lora.lora_int_id)))
        for feature in request.mm_features:
            offset = feature.mm_position.offset
            keys[offset // size].append((offset, feature.identifier))

        prompt, ids = tokens(request, 0, request.num_prompt_tokens), []
        # Six bytes are exact as a JSON number in any reader.
        prefix = hashlib.blake2b(key=self._key, digest_size=6)
        for block, start in enumerate(range(0, len(prompt), size)):
            if block in keys:
                prefix.update(ascii(keys[block]).encode())
            if embeddings is not None:
                rows = embeddings[start : start + size].contiguous().view(torch.uint8)
                prefix.update(rows.numpy())
            prefix.update(prompt[start : start + size])
            ids.append(int.from_bytes(prefix.digest()))
        return ids
