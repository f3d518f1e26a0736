"""Runs every check against the Rust program in `argv[1]`, and prints the outcomes as JSON."""

import json
import sys
import traceback
from collections.abc import Callable

import vllm

import arrays
import engine
import events
from peer import Peer, start

CHECKS: dict[str, Callable[[Peer], str]] = {
    "PyTorch tensors, both ways": arrays.check_torch,
    "NumPy arrays, both ways": arrays.check_numpy,
    "typed values, both ways": arrays.check_numbers,
    "EngineCoreRequest, both ways": engine.check_requests,
    "EngineCoreOutputs, both ways": engine.check_outputs,
    "KV events, sha256_cbor as integers": events.check_sha256,
    "KV events, xxhash_cbor as digests": events.check_xxhash,
}


def outcome(check: Callable[[Peer], str], program: str) -> dict[str, str]:
    try:
        with start(program) as peer:
            return {"found": check(peer)}
    except Exception as error:  # noqa: BLE001 (it fails this check, and the others still run)
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}"}


def main() -> None:
    checks = [{"name": name, **outcome(check, sys.argv[1])} for name, check in CHECKS.items()]
    print(json.dumps({"version": vllm.__version__, "checks": checks}))


if __name__ == "__main__":
    main()
