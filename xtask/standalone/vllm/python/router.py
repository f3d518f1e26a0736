"""Holds the scores of Dynamo's indexer against the cache of the Rust program in `argv[1]`."""

import hashlib
import itertools
import random
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version

import indexer
from indexer import BLOCK_SIZE, SALT_MARK, Indexer, Request, media_hash
from peer import Peer, must_fail, report, require

ADAPTERS = ["sql", "résumé"]
# A client chooses its salt, and may make it look like any other key.
SALTS = ["tenant", SALT_MARK + "tenant", "sql", "1" * 16 + "0" * 48]
IMAGE_IDS = ["cat", "dog", hashlib.sha256(b"cat").hexdigest(), "1" * 16 + "0" * 48]
# Above the workload's own token ids, so that each starts a prompt that is like no other.
FRESH_TOKENS = itertools.count(200_000)
NUM_RECENT = 60


@dataclass
class Contents:
    """Part of `Contents` of `workload.rs`."""

    num_evicted_blocks: int
    tiers: list[tuple[int, int]]
    requests: list[tuple[Request, int]]


@dataclass
class Engine:
    """The Rust process's cache, and the indexer that follows it."""

    peer: Peer
    dynamo: Indexer
    # Whether requests reach the cache as Dynamo's vLLM worker would pass them on.
    is_behind_worker: bool = False
    num_queries: int = 0
    num_hits: int = 0

    @contextmanager
    def running(self, can_replay: bool = True, **options: object) -> Iterator[None]:
        """The indexer starts late, so it has to ask for what it missed, and that has a reset in it."""
        defaults = {
            "dynamo_keys": not self.is_behind_worker,
            "adapters": [(name, name) for name in ADAPTERS],
            "salts": [SALT_MARK * self.is_behind_worker + salt for salt in SALTS],
            "image_ids": [marked(name) for name in IMAGE_IDS]
            if self.is_behind_worker
            else IMAGE_IDS,
        }
        endpoint, replay_endpoint = self.peer.ask("start", tuple[str, str], defaults | options)
        self.peer.call("run", 40)
        self.peer.call("reset")
        self.peer.call("run", 20)
        with self.dynamo.following(endpoint, replay_endpoint if can_replay else None):
            self.peer.call("await_subscriber")
            yield

    def passed_on(self, request: Request) -> Request:
        """The request as the cache gets it."""
        if not self.is_behind_worker:
            return request
        images = [(marked(name), offset, length) for name, offset, length in request.images]
        return replace(request, salt=request.salt and SALT_MARK + request.salt, images=images)

    def contents(self) -> Contents:
        return self.peer.ask("contents", Contents)

    def catch_up(self) -> None:
        newest = Request([next(FRESH_TOKENS)] * BLOCK_SIZE)
        self.peer.call("serve", newest)
        self.dynamo.catch_up(newest)

    def compare(self, stage: str) -> None:
        """Every recent request's tokens, under its own keys and under others."""
        self.catch_up()
        served = [request for request, _ in self.contents().requests[-NUM_RECENT:]]
        if self.is_behind_worker:
            served = [replace(it, salt=it.salt and it.salt[len(SALT_MARK) :]) for it in served]
        queries = [query for request in served for query in variants(request)]
        probed = self.peer.ask("probe", list[int], [self.passed_on(query) for query in queries])
        scores = [
            (query, self.dynamo.score(query), num_blocks * BLOCK_SIZE)
            for query, num_blocks in zip(queries, probed, strict=True)
        ]
        # The worst fault first: a request that is sent to blocks that it cannot use.
        for query, score, cached in sorted(scores, key=lambda each: each[2] - each[1]):
            self.require_equal(stage, query, score, cached)

    def require_equal(self, stage: str, query: Request, score: int, cached: int) -> None:
        verdict = "too high" if score > cached else "too low"
        keys = query.adapter, query.salt, query.images
        require(score == cached, f"{stage}, {score} is {verdict} for {cached} tokens with {keys}")
        self.num_queries += 1
        self.num_hits += cached > 0


def marked(image_id: str) -> str:
    return f"{media_hash(image_id):016x}" + "0" * 48


def variants(request: Request) -> Iterator[Request]:
    yield from (replace(request, salt=salt) for salt in [None, *SALTS])
    yield from (replace(request, adapter=adapter) for adapter in [None, *ADAPTERS])
    if request.images:
        *earlier, (_, offset, length) = request.images
        yield replace(request, images=[])
        yield from (replace(request, images=[*earlier, (it, offset, length)]) for it in IMAGE_IDS)


def check_device(
    dynamo: Indexer, peer: Peer, is_behind_worker: bool = False, **options: object
) -> str:
    engine = Engine(peer, dynamo, is_behind_worker)
    with engine.running(True, **options):
        engine.compare("after replay")
        peer.call("run", 150)
        engine.compare("after evictions")
        contents = engine.contents()
        peer.call("reset")
        engine.compare("after a reset")
        peer.call("run", 30)
        engine.compare("after a reset and more requests")

    cached = [request for request, num_blocks in contents.requests if num_blocks]
    for key in ["adapter", "salt", "images"]:
        require(any(getattr(request, key) for request in cached), f"nothing cached had {key}")
    require(contents.num_evicted_blocks > 0, "nothing was evicted")
    return (
        f"{engine.num_queries} scores equal `probe`, {engine.num_hits} of them hits, after replay, "
        f"{contents.num_evicted_blocks} evictions and a reset"
    )


def check_tiers(
    dynamo: Indexer, peer: Peer, host_blocks: int | None, disk_blocks: int | None
) -> str:
    """`probe` sees only the device, so each score is held against what serving the request loads."""
    engine, rng = Engine(peer, dynamo), random.Random(7)
    with (
        tempfile.TemporaryDirectory() as folder,
        engine.running(host_blocks=host_blocks, disk=disk_blocks and (folder, disk_blocks)),
    ):
        for _ in range(6):
            peer.call("run", 30)
            engine.compare("with tiers")
            for request, _ in rng.sample(engine.contents().requests[-200:], 20):
                engine.catch_up()
                score = dynamo.score(request, "longest_matched")
                # A hit never includes the last token.
                loaded = peer.ask("serve", int, replace(request, tokens=[*request.tokens, 0]))
                engine.require_equal("in all tiers", request, score, loaded)
        tiers = engine.contents().tiers
    require(tiers and all(map(all, tiers)), f"a tier loaded or evicted nothing: {tiers}")
    return f"{engine.num_queries} scores equal the hits; blocks loaded and evicted by tier: {tiers}"


def check_faults(dynamo: Indexer, peer: Peer) -> str:
    faults: list[tuple[str, str, bool, dict[str, object]]] = [
        ("salts with no mark", "too high", True, {"dynamo_keys": False, "image_ids": []}),
        ("images with no mark", "too high", True, {"dynamo_keys": False, "salts": []}),
        ("no replay", "too low", False, {}),
    ]
    for fault, complaint, can_replay, options in faults:
        engine = Engine(peer, dynamo)
        with engine.running(can_replay, **options), must_fail(fault, complaint):
            engine.compare(fault)
    return "noticed " + ", ".join(fault for fault, *_ in faults)


def main() -> None:
    with indexer.start() as dynamo:
        device, tiers = partial(check_device, dynamo), partial(check_tiers, dynamo)
        checks = {
            "events as maps": device,
            "events as arrays": partial(device, arrays=True),
            "keys marked by Dynamo's worker": partial(device, is_behind_worker=True),
            "host memory": partial(tiers, host_blocks=768, disk_blocks=None),
            "a disk": partial(tiers, host_blocks=None, disk_blocks=768),
            "host memory and a disk": partial(tiers, host_blocks=512, disk_blocks=1024),
            "planted faults": partial(check_faults, dynamo),
        }
        report(version("ai-dynamo-runtime"), checks, sys.argv[1])


if __name__ == "__main__":
    main()
