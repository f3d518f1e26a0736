"""infermem beside stock vLLM and SGLang. Run it with `cargo xtask bench vllm`."""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import serving
import trees
import workload

T = TypeVar("T")
ROUNDS = 5
# `vllm/step` serves this many of the first requests.
TIMED_REQUESTS = 1000
HOST_TOKENS = 10_000_000


def medians(seconds: Callable[[T], float], *contestants: Callable[[], T]) -> list[T]:
    """The median sample of each contestant. They take turns, so that a slow spell hits all alike."""
    rounds = [[contestant() for contestant in contestants] for _ in range(ROUNDS)]
    return [sorted(samples, key=seconds)[ROUNDS // 2] for samples in zip(*rounds, strict=True)]


@dataclass
class Bench:
    requests: list[workload.Request]
    sglang: Path
    json: bool

    def report(self, name: str, peer: str, ratio: float, ours: str, theirs: str) -> None:
        """A `ratio` above 1 is in our favour."""
        line = f"{name}: {ratio:.3f}× {peer} (ours {ours}; theirs {theirs})"  # noqa: RUF001
        print(line, file=sys.stderr if self.json else sys.stdout, flush=True)
        if self.json:
            print(json.dumps({"name": name, "peer": peer, "ratio": ratio}), flush=True)

    def share(self, tokens: int) -> str:
        return f"{tokens / sum(request.input_tokens for request in self.requests):.2%}"

    def step(self) -> None:
        requests = self.requests[:TIMED_REQUESTS]
        theirs, ours = medians(
            lambda served: served.scheduler_seconds,
            partial(serving.serve, requests, serving.stock()),
            partial(serving.serve, requests, serving.ours("adaptive")),
        )
        micros = [1e6 * side.scheduler_seconds / side.num_steps for side in (ours, theirs)]
        self.report(
            "vllm/step",
            "stock vLLM",
            micros[1] / micros[0],
            f"{micros[0]:.0f} µs a step, {ours.num_steps} steps",
            f"{micros[1]:.0f} µs a step, {theirs.num_steps} steps",
        )
        micros = [1e6 * side.request_seconds / len(requests) for side in (ours, theirs)]
        details = (f"{each:.0f} µs a request" for each in micros)
        self.report("vllm/request", "stock vLLM", micros[1] / micros[0], *details)

    def hits(self) -> None:
        theirs = serving.serve(self.requests, serving.stock())
        for name, policy in (("vllm/hits", "adaptive"), ("vllm/hits-lru", "lru")):
            ours = serving.serve(self.requests, serving.ours(policy))
            self.report_hits(name, "stock vLLM", ours, theirs)

    def hits_host(self) -> None:
        ours = serving.serve(self.requests, serving.ours("adaptive", HOST_TOKENS))
        for name, policy in (("vllm/hits-host", "lru"), ("vllm/hits-host-arc", "arc")):
            theirs = serving.serve(self.requests, serving.stock(HOST_TOKENS, policy))
            self.report_hits(name, f"vLLM's offloading with {policy}", ours, theirs)

    def report_hits(
        self, name: str, peer: str, ours: serving.Served, theirs: serving.Served
    ) -> None:
        def describe(side: serving.Served) -> str:
            host = f", {self.share(side.host_hit_tokens)} from the host"
            return f"{self.share(side.hit_tokens)} hits{host if side.host_hit_tokens else ''}"

        ratio = ours.hit_tokens / theirs.hit_tokens
        self.report(name, peer, ratio, describe(ours), describe(theirs))

    def python_replay(self) -> None:
        theirs, lru, adaptive = medians(
            lambda replayed: replayed.seconds,
            partial(trees.sglang, self.requests, trees.load_sglang(self.sglang)),
            partial(trees.ours, self.requests, "lru"),
            partial(trees.ours, self.requests, "adaptive"),
        )
        blocks = sum(-(-request.input_tokens // workload.BLOCK_SIZE) for request in self.requests)

        def describe(side: trees.Replayed) -> str:
            return (
                f"{1e9 * side.seconds / blocks:.1f} ns a block, {self.share(side.hit_tokens)} hits"
            )

        for name, ours in (("python/replay", lru), ("python/replay-adaptive", adaptive)):
            ratio = theirs.seconds / ours.seconds
            self.report(name, "SGLang's Rust tree", ratio, describe(ours), describe(theirs))


def main() -> None:
    parts = {
        "step": Bench.step,
        "python-replay": Bench.python_replay,
        "hits": Bench.hits,
        "hits-host": Bench.hits_host,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", type=Path, help="default: a built-in workload")
    parser.add_argument("--sglang", type=Path, help="the folder that its wheel is installed in")
    parser.add_argument("--only", action="append", choices=parts, help="default: all")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each result")
    args = parser.parse_args()
    requests = workload.read(args.trace) if args.trace else workload.multi_turn()
    for name in args.only or parts:
        parts[name](Bench(requests, args.sglang, args.json))


if __name__ == "__main__":
    main()
