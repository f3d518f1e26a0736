"""Runs every check against the Rust program in `argv[1]`, and prints the outcomes as JSON."""

import sys
from collections.abc import Callable

import vllm

import arrays
import engine
import events
from peer import Peer, report

CHECKS: dict[str, Callable[[Peer], str]] = {
    "PyTorch tensors, both ways": arrays.check_torch,
    "NumPy arrays, both ways": arrays.check_numpy,
    "typed values, both ways": arrays.check_numbers,
    "EngineCoreRequest, both ways": engine.check_requests,
    "EngineCoreOutputs, both ways": engine.check_outputs,
    "KV events, sha256_cbor as integers": events.check_sha256,
    "KV events, xxhash_cbor as digests": events.check_xxhash,
    "KV events, with draft layers": events.check_drafts,
}


if __name__ == "__main__":
    report(vllm.__version__, CHECKS, sys.argv[1])
