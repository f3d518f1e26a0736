"""`vllm serve` on our manager, as its clients see it."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pytest
import requests
import zmq
from engine import BLOCK_SIZE, MANAGES, OPTIONS, OURS, Output, verdicts
from prometheus_client.parser import text_string_to_metric_families
from vllm.distributed.kv_events import AllBlocksCleared, BlockStored, KVEventBatch

Cases = list[dict[str, Any]]
PATIENCE_S = 300


@dataclass
class Server:
    url: str
    events: zmq.Socket

    def post(self, path: str, **body: object) -> dict[str, Any]:
        response = requests.post(self.url + path, json=body, timeout=PATIENCE_S)
        assert response.ok, response.text
        return response.json()

    def cached_tokens(self, case: dict[str, Any], **more: object) -> int:
        """Checks the case's first tokens too."""
        body = {"temperature": 0, "max_tokens": 2, "return_token_ids": True, **more}
        answer = self.post("/v1/completions", prompt=case["prompt_ids"], **body)
        assert answer["choices"][0]["token_ids"] == case["output_ids"][:2]
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    def metric(self, name: str) -> float:
        text = requests.get(f"{self.url}/metrics", timeout=PATIENCE_S).text
        families = text_string_to_metric_families(text)
        [value] = [it.value for family in families for it in family.samples if it.name == name]
        return value

    def reset(self) -> None:
        assert self.post("/reset_prefix_cache") == {"success": True}

    def next_events(self) -> Iterator[Any]:
        while self.events.poll(PATIENCE_S * 100):
            yield from msgspec.msgpack.decode(
                self.events.recv_multipart()[2], type=KVEventBatch
            ).events


@pytest.fixture(scope="module")
def server(smollm2: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", tmp_path_factory.mktemp("server") / "log"
    events = zmq.Context.instance().socket(zmq.SUB)
    events.subscribe("")
    endpoint = f"tcp://127.0.0.1:{events.bind_to_random_port('tcp://127.0.0.1')}"
    options = OPTIONS | {
        "scheduler_cls": OURS,
        "host": "127.0.0.1",
        "port": port,
        "enable_prompt_tokens_details": True,
        "kv_events_config": json.dumps({"enable_kv_cache_events": True, "endpoint": endpoint}),
    }
    flags = [f"--{name}" + f"={value}" * (value is not True) for name, value in options.items()]
    with events, log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", smollm2, *flags],
            env=os.environ | {"VLLM_SERVER_DEV_MODE": "1"},  # For /reset_prefix_cache.
            stdout=file,
            stderr=file,
        )
        try:
            deadline = time.monotonic() + PATIENCE_S
            while "Application startup complete" not in log.read_text():
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            assert [line[: len(MANAGES)] for line in verdicts(log.read_text())] == [MANAGES]
            yield Server(url, events)
        finally:
            process.terminate()
            process.wait()
            print(log.read_text())


def test_chats_at_once(server: Server, cases: Cases) -> None:
    def chat(case: dict[str, Any]) -> tuple[list[int], str]:
        body = {"temperature": 0, "max_tokens": 32, "return_token_ids": True}
        if case.get("messages"):
            [choice] = server.post("/v1/chat/completions", messages=case["messages"], **body)[
                "choices"
            ]
            return choice["token_ids"], choice["message"]["content"]
        [choice] = server.post("/v1/completions", prompt=case["prompt"], **body)["choices"]
        return choice["token_ids"], choice["text"]

    with ThreadPoolExecutor(len(cases)) as clients:
        answers = list(clients.map(chat, cases))
    assert answers == [(case["output_ids"], case["output_text"]) for case in cases]


def test_metrics_count_hits_until_a_reset(server: Server, cases: Cases) -> None:
    case = cases[3]
    server.cached_tokens(case)
    hits = server.metric("vllm:prefix_cache_hits_total")
    assert server.cached_tokens(case) == 64
    assert server.metric("vllm:prefix_cache_hits_total") == hits + 64
    server.reset()
    assert server.cached_tokens(case) == 0
    assert server.metric("vllm:prefix_cache_hits_total") == hits + 64


def test_salts_share_no_blocks(server: Server, cases: Cases) -> None:
    server.cached_tokens(cases[3])
    cached = [server.cached_tokens(cases[3], cache_salt=salt) for salt in "abab"]
    assert cached == [0, 0, 64, 64]


def test_a_cached_prompt_has_all_its_logprobs(
    server: Server, cases: Cases, stock_scores: Output
) -> None:
    server.cached_tokens(cases[0])
    prompt = cases[0]["prompt_ids"]
    answer = server.post(
        "/v1/completions", prompt=prompt, temperature=0, max_tokens=1, prompt_logprobs=0
    )
    scores = zip(prompt, answer["choices"][0]["prompt_logprobs"], strict=True)
    assert [at[str(token)]["logprob"] for token, at in scores if at] == stock_scores.prompt_logprobs
    assert len(stock_scores.prompt_logprobs) == len(prompt) - 1


def test_events_tell_of_a_reset_and_of_new_blocks(server: Server, cases: Cases) -> None:
    while server.events.poll(500):
        server.events.recv_multipart()
    server.reset()
    server.cached_tokens(cases[3])
    events = server.next_events()
    assert isinstance(next(events), AllBlocksCleared)
    stored = next(events)
    assert isinstance(stored, BlockStored)
    assert (stored.parent_block_hash, stored.block_size) == (None, BLOCK_SIZE)
    assert (stored.token_ids, len(stored.block_hashes)) == (cases[3]["prompt_ids"][:64], 2)
