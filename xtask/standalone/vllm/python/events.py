"""Rebuilds a cache's contents from its events, across gaps."""

import os
from collections.abc import Iterator
from unittest import mock

import zmq
from msgspec.structs import replace
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, KVCacheEvent
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import init_none_hash

from mirror import ADAPTER_PATHS, Contents, HashFunction, Mirror
from peer import Peer, must_fail, open_socket, require
from subscriber import TOPIC, Subscriber


def check_sha256(peer: Peer) -> str:
    return check(peer, "sha256_cbor", whole_digests=False, hash_seed=None)


def check_xxhash(peer: Peer) -> str:
    return check(peer, "xxhash_cbor", whole_digests=True, hash_seed="42")


def check_drafts(peer: Peer) -> str:
    return check(peer, "sha256_cbor", whole_digests=False, hash_seed=None, draft_depth=3)


def check(
    peer: Peer, algorithm: str, whole_digests: bool, hash_seed: str | None, draft_depth: int = 0
) -> str:
    options = {
        "topic": TOPIC.decode(),
        "xxhash": algorithm == "xxhash_cbor",
        "whole_digests": whole_digests,
        "hash_seed": hash_seed,
        "draft_depth": draft_depth,
        "adapters": list(ADAPTER_PATHS.items()),
        "salts": [f"tenant-{number}" for number in range(3)],
        "image_ids": [f"image-{number}" for number in range(4)],
    }
    live_endpoint, replay_endpoint = peer.ask("start", tuple[str, str], options)
    with (
        mock.patch.dict(os.environ),
        open_socket(zmq.SUB) as live,
        open_socket(zmq.DEALER) as replay,
    ):
        os.environ["VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES"] = "0" if whole_digests else "1"
        os.environ.pop("PYTHONHASHSEED", None)
        os.environ.update({"PYTHONHASHSEED": hash_seed} if hash_seed else {})
        hash_function = get_hash_fn_by_name(algorithm)
        init_none_hash(hash_function)
        live.subscribe(TOPIC)
        live.connect(live_endpoint)
        replay.connect(replay_endpoint)
        peer.call("await_subscriber")
        return rebuild(peer, Subscriber(live, replay), hash_function)


def rebuild(peer: Peer, subscriber: Subscriber, hash_function: HashFunction) -> str:
    mirror = Mirror(hash_function)

    def run(num_requests: int) -> int:
        return peer.ask("run", int, num_requests)

    def catch_up(num_batches: int) -> Contents:
        mirror.apply(subscriber.follow(num_batches))
        contents = peer.ask("contents", Contents)
        mirror.require_exactly(contents.hashes(hash_function))
        return contents

    catch_up(run(150))
    catch_up(peer.ask("reset", int))
    catch_up(run(100))
    # The first gap has a reset in it. The second is so short that older blocks outlive it.
    missed = subscriber.miss(peer.ask("reset", int)) | subscriber.miss(run(100))
    catch_up(run(50))
    missed |= subscriber.miss(run(15))
    contents = catch_up(run(5))

    replayed = {n: subscriber.payloads[n] for gap in subscriber.gaps for n in gap}
    require(len(subscriber.gaps) == 2 and replayed == missed, "replay gave other batches")
    require(contents.num_evicted_blocks > 0, "nothing was evicted")
    require(mirror.kinds_of_key == {"lora", "mm", "cache_salt"}, "a kind of key was never used")

    hashes, num_faults = contents.hashes(hash_function), 0
    for fault, complaint, events in faults(subscriber):
        with must_fail(fault, complaint):
            faulty = Mirror(hash_function)
            faulty.apply(events)
            faulty.require_exactly(hashes)
        num_faults += 1
    return (
        f"exactly the cache's {len(hashes)} blocks after {len(subscriber.payloads)} batches, "
        f"{contents.num_evicted_blocks} evictions and 2 resets; {len(replayed)} batches replayed "
        f"in 2 gaps; {mirror.num_hashed} hashes recomputed; all {num_faults} faults noticed"
    )


def faults(subscriber: Subscriber) -> Iterator[tuple[str, str, list[KVCacheEvent]]]:
    """What was received, with one thing wrong, and the complaint that it must draw."""
    gap, end = subscriber.gaps[-1], len(subscriber.payloads)
    unfilled = [*subscriber.events(range(gap.start)), *subscriber.events(range(gap.stop, end))]
    yield "a gap left unfilled", "", unfilled

    events = list(subscriber.events(range(end)))
    stores = [event for event in events if isinstance(event, BlockStored)]
    removals = [event for event in events if isinstance(event, BlockRemoved)]

    def swap(old: KVCacheEvent, *new: KVCacheEvent) -> list[KVCacheEvent]:
        return [each for event in events for each in (new if event is old else [event])]

    last = stores[-1]
    yield "a lost store", "lacks", swap(last)
    yield "a lost removal", "stale", swap(removals[-1])
    yield "lost resets", "", [event for event in events if not isinstance(event, AllBlocksCleared)]
    yield "a repeated store", "twice", swap(last, last, last)
    yield "a repeated removal", "unknown block", swap(removals[-1], removals[-1], removals[-1])
    yield "an orphan", "parent is unknown", swap(last, replace(last, parent_block_hash=1))

    tokens = [*last.token_ids[:-1], last.token_ids[-1] ^ 1]
    yield "a wrong token", "another hash", swap(last, replace(last, token_ids=tokens))
    adapted = next(store for store in stores if store.lora_name)
    plain = replace(adapted, lora_name=None, extra_keys=None)
    yield "a lost adapter", "another hash", swap(adapted, plain)
    salted = next(store for store in stores if "tenant-" in str(store.extra_keys))
    keys = [each and tuple(k for k in each if "tenant-" not in k) for each in salted.extra_keys]
    yield "a lost salt", "another hash", swap(salted, replace(salted, extra_keys=keys))
