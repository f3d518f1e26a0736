"""Dynamo's own indexer, in a process of its own, and how Dynamo's front end would ask it."""

import fcntl
import http.client
import json
import os
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import xxhash
from dynamo.llm import compute_block_hash_for_seq

from peer import TIMEOUT_MS, require

BLOCK_SIZE = 16
PORT = 8090
WORKER = 1
SALT_MARK = "dynamo-cache-salt:"


@dataclass(frozen=True)
class Request:
    """`Request` of `workload.rs`."""

    tokens: list[int]
    adapter: str | None = None
    salt: str | None = None
    images: list[tuple[str, int, int]] = field(default_factory=list)


def media_hash(name: str) -> int:
    """What `hash_mm_identifier` of Dynamo gives, which has no Python binding."""
    is_digest = len(name) == 64 and set(name) <= set("0123456789abcdefABCDEF")
    return int(name[:16] if is_digest else xxhash.xxh3_64_hexdigest(name.encode()), 16)


def block_hashes(request: Request) -> list[int]:
    """Dynamo's own hashes, as the signed integers that its indexer takes."""

    def media(start: int) -> dict[str, Any] | None:
        objects = [
            {"mm_hash": media_hash(name), "offsets": []}
            for name, offset, length in request.images
            if offset < start + BLOCK_SIZE and start < offset + length
        ]
        return {"mm_objects": objects} if objects else None

    hashes = compute_block_hash_for_seq(
        request.tokens,
        BLOCK_SIZE,
        [media(start) for start in range(0, len(request.tokens), BLOCK_SIZE)],
        lora_name=request.adapter,
        cache_namespace=request.salt,
    )
    return [struct.unpack("q", struct.pack("Q", each))[0] for each in hashes]


class Indexer:
    """It follows one engine at a time."""

    def __init__(self) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", PORT, timeout=TIMEOUT_MS / 1000)
        self.model = 0

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:  # noqa: ANN401 (JSON)
        text = body and json.dumps({"model_name": f"model-{self.model}", **body}).encode()
        headers = {"Content-Type": "application/json"}
        self.connection.request("POST" if body else "GET", path, text or None, headers)
        response = self.connection.getresponse()
        answer = response.read()
        if response.status >= 300:
            raise RuntimeError(f"{path} gave {response.status}: {answer!r}")
        return json.loads(answer)

    @contextmanager
    def following(self, endpoint: str, replay_endpoint: str | None) -> Iterator[None]:
        self.model += 1
        engine = {"endpoint": endpoint, "replay_endpoint": replay_endpoint}
        self.call("/register", {"instance_id": WORKER, "block_size": BLOCK_SIZE, **engine})
        try:
            yield
        finally:
            self.call("/unregister", {"instance_id": WORKER})

    def score(self, request: Request, place: str = "gpu") -> int:
        """How many tokens are on the `gpu`, or in any place (`longest_matched`)."""
        if request.images:
            answer = self.call("/query_by_hash", {"block_hashes": block_hashes(request)})
        else:
            keys = {"lora_name": request.adapter, "cache_salt": request.salt}
            answer = self.call("/query", {"token_ids": request.tokens, **keys})
        return int(answer["instances"].get(str(WORKER), {}).get(place, 0))

    def catch_up(self, newest: Request) -> None:
        """Waits until it has applied all events up to those of a request that no other is like."""
        until(lambda: self.score(newest) > 0, "the indexer never heard of the newest request")
        # Each lower tier has a queue of its own, and a dump goes through them all.
        self.call("/dump")


def until(condition: Callable[[], bool], complaint: str) -> None:
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while not condition():
        require(time.monotonic() < deadline, complaint)
        time.sleep(0.002)


def bring_up_loopback() -> None:
    """Refuses to go on where there is any other interface: the indexer listens on them all."""
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"]:
        sys.exit(f"the indexer needs a network namespace with loopback alone, not {interfaces}")
    set_flags, up = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))


@contextmanager
def start() -> Iterator[Indexer]:
    bring_up_loopback()
    command = [sys.executable, "-m", "dynamo.indexer", "--port", str(PORT)]
    environment = {"DYN_LOG": "error", **os.environ}
    with subprocess.Popen(command, stdout=sys.stderr, env=environment) as process:

        def is_listening() -> bool:
            require(process.poll() is None, "the indexer has ended")
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", PORT)) == 0

        try:
            until(is_listening, "the indexer does not listen")
            yield Indexer()
        finally:
            process.kill()
