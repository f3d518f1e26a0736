"""`TieredManager` and `Worker` over arrays that Python owns."""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import infermem
from infermem import TierConfig, TieredManager, Worker

NUM_BLOCKS, BLOCK_SIZE = 8, 4
# An int32 for each token, in each of two layers.
BLOCK_BYTES = 2 * 4 * BLOCK_SIZE


def prompt(number: int) -> list[int]:
    return list(range(100 * number, 100 * number + 21))


class Engine:
    """Its K and V are the token's id times the rank's and the layer's number."""

    def __init__(self, config: TierConfig, num_ranks: int = 1) -> None:
        self.kv = TieredManager(NUM_BLOCKS, config)
        # Block-major, so each layer's rows have gaps between them.
        self.memory = np.zeros((num_ranks, NUM_BLOCKS + 1, 2, BLOCK_SIZE), np.int32)
        self.workers = [
            Worker(config, [own[:, 0], own[:, 1]], rank=rank)
            for rank, own in enumerate(self.memory)
        ]

    def exchange_while(self, is_waiting: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 60
        while is_waiting():
            assert time.monotonic() < deadline
            self.kv.advance(0)
            plan = self.kv.take_transfers()
            for worker in self.workers:
                worker.start(plan)
                worker.wait(0.001)
            self.kv.finish_transfers([worker.poll() for worker in self.workers])

    def serve(self, tokens: list[int]) -> int:
        """Checks what is cached, writes the rest, and gives the hit."""
        kv, seq = self.kv, self.kv.admit(tokens)
        self.exchange_while(lambda: kv.poll_load(seq) is None)
        hit = kv.num_committed(seq)
        kv.reserve(seq, len(tokens) - hit)
        table = kv.block_table(seq)
        for position, token in enumerate(tokens):
            slots = self.memory[:, table[position // BLOCK_SIZE], :, position % BLOCK_SIZE]
            right = token * np.arange(1, slots.size + 1).reshape(slots.shape)
            if position < hit:
                np.testing.assert_array_equal(slots, right)
            slots[:] = right
        kv.commit(seq, tokens[hit:])
        kv.release(seq)
        kv.start_flush()
        self.exchange_while(lambda: kv.is_flushing or kv.is_transferring)
        kv.finish_flush()
        return hit

    def close(self) -> None:
        for worker in self.workers:
            worker.close()


def test_what_the_device_evicts_comes_back_from_host_memory() -> None:
    config = TierConfig(BLOCK_SIZE, BLOCK_BYTES, "weights", num_ranks=2, host_bytes=1 << 16)
    engine = Engine(config, num_ranks=2)
    assert [engine.serve(prompt(number)) for number in (1, 2, 3, 1, 2)] == [0, 0, 0, 20, 20]
    [host] = engine.kv.tier_stats()
    assert (host.medium, host.loaded_blocks) == ("host", 2 * 10)


def test_a_disk_serves_only_the_same_fingerprint(tmp_path: Path) -> None:
    def hit(fingerprint: str) -> int:
        engine = Engine(
            TierConfig(BLOCK_SIZE, BLOCK_BYTES, fingerprint, disk_dir=tmp_path, disk_bytes=1 << 24)
        )
        try:
            return engine.serve(prompt(1))
        finally:
            engine.close()

    assert [hit("old"), hit("new"), hit("old")] == [0, 0, 20]


def test_padding_is_not_stored(tmp_path: Path) -> None:
    disk = {"disk_dir": tmp_path, "disk_bytes": 1 << 24}
    engine = Engine(TierConfig(BLOCK_SIZE, BLOCK_BYTES, "weights", padding=[[(16, 32)]], **disk))
    engine.serve(prompt(1))
    engine.close()
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    first_block = np.array(prompt(1)[:BLOCK_SIZE], np.int32)
    assert first_block.tobytes() in stored
    assert (2 * first_block).tobytes() not in stored


ROWS = np.zeros((NUM_BLOCKS + 1, BLOCK_BYTES), np.uint8)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"buffers": []}, "bytes of a block"),
        ({"buffers": [ROWS, ROWS.copy()]}, "bytes of a block"),
        ({"buffers": [ROWS[:, :16], ROWS[:, 8:24]]}, "share memory"),
        ({"buffers": range(10**13)}, "past the limit"),
        ({"buffers": [ROWS[:, ::2]]}, "not contiguous"),
        ({"buffers": [ROWS[::-1]]}, "backwards"),
        ({"buffers": [ROWS[:0]]}, "empty"),
        ({"buffers": [np.broadcast_to(ROWS[0], ROWS.shape)]}, "read-only"),
        ({"buffers": [np.empty((9, 4), object)]}, "not Python objects"),
        ({"buffers": [ROWS], "rank": 1}, "rank"),
    ],
)
def test_bad_buffers_are_refused(arguments: dict[str, object], cause: str) -> None:
    with pytest.raises(ValueError, match=cause):
        Worker(TierConfig(BLOCK_SIZE, BLOCK_BYTES, "weights"), **arguments)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"fingerprint": ""}, "fingerprint"),
        ({"block_bytes": 0}, "bytes of a block"),
        ({"num_ranks": 0}, "shards"),
        ({"disk_dir": "kv"}, "both disk_dir and disk_bytes"),
        ({"padding": [[(0, 33)]]}, "padding"),
        ({"timeout": -1}, "timeout"),
        ({"host_bytes": 1 << 62}, "host_blocks"),
        ({"redis_url": "not a URL"}, "URL"),
    ],
)
def test_bad_tiers_are_refused(settings: dict[str, object], cause: str) -> None:
    good = {"block_size": BLOCK_SIZE, "block_bytes": BLOCK_BYTES, "fingerprint": "weights"}
    with pytest.raises(ValueError, match=cause):
        Engine(TierConfig(**good | settings))


def test_bad_plans_and_reports_are_refused() -> None:
    engine = Engine(TierConfig(BLOCK_SIZE, BLOCK_BYTES, "weights"))
    kv, [worker] = engine.kv, engine.workers
    plan = kv.take_transfers()
    worker.start(plan)
    other = TieredManager(NUM_BLOCKS, TierConfig(BLOCK_SIZE, BLOCK_BYTES, "other weights"))
    for bad in (b"", plan[:-1], plan, other.take_transfers()):
        with pytest.raises(infermem.TierError):
            worker.start(bad)
    with pytest.raises(infermem.TierError, match="not a report"):
        kv.finish_transfers([plan])
    worker.close()
    with pytest.raises(infermem.TierError, match="closed"):
        worker.poll()


def test_no_copy_reads_the_buffers_once_transfers_are_stopped() -> None:
    block_bytes, tokens = 8 << 20, prompt(1)
    config = TierConfig(BLOCK_SIZE, block_bytes, "weights", host_bytes=NUM_BLOCKS * block_bytes)
    engine = Engine(TierConfig(BLOCK_SIZE, BLOCK_BYTES, "weights"))
    memory = np.ones((NUM_BLOCKS + 1, block_bytes), np.uint8)
    kv, worker = TieredManager(NUM_BLOCKS, config), Worker(config, [memory])
    engine.kv, engine.workers = kv, [worker]
    seq = kv.admit(tokens)
    kv.cancel_load(seq)
    kv.reserve(seq, len(tokens))
    kv.commit(seq, tokens)
    kv.release(seq)
    kv.advance(0)
    worker.start(kv.take_transfers())
    assert kv.num_transfers > 0

    worker.stop_transfers(60)
    kv.finish_transfers([worker.poll()])
    assert kv.num_transfers == 0
    memory[:] = 0
    kv.evict_idle(NUM_BLOCKS)
    seq = kv.admit(tokens)
    engine.exchange_while(lambda: kv.poll_load(seq) is None)
    assert memory[kv.block_table(seq)].all()


def test_a_buffer_cannot_move_while_it_is_lent() -> None:
    memory = bytearray((NUM_BLOCKS + 1) * BLOCK_BYTES)
    rows = memoryview(memory).cast("B", (NUM_BLOCKS + 1, BLOCK_BYTES))
    worker = Worker(TierConfig(BLOCK_SIZE, BLOCK_BYTES, "weights", host_bytes=4096), [rows])
    del rows
    with pytest.raises(BufferError):
        memory.clear()
    worker.close()
    memory.clear()


def test_tensors_on_the_simulated_gpu() -> None:
    simulator = os.environ.get("INFERMEM_CUDASIM")
    if simulator is None:
        pytest.skip("INFERMEM_CUDASIM does not name the folder of `cargo xtask cudasim`")
    environment = os.environ | {"LD_LIBRARY_PATH": simulator}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


def serve_on_the_simulated_gpu() -> None:
    """Stands in for torch, whose build here has no CUDA: it takes the primary context, and gives
    out its memory and its stream through the same attributes."""
    driver = ctypes.CDLL("libcuda.so.1")
    context, stream, address = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()

    def call(name: str, *args: object) -> None:
        assert getattr(driver, name)(*args) == 0, name

    class GpuEngine(Engine):
        def exchange_while(self, is_waiting: Callable[[], bool]) -> None:
            call("cuMemcpyHtoDAsync_v2", address, host, size, stream)
            super().exchange_while(is_waiting)
            call("cuMemcpyDtoHAsync_v2", host, address, size, stream)
            call("cuStreamSynchronize", stream)

    config = TierConfig(BLOCK_SIZE, BLOCK_BYTES, "weights", host_bytes=1 << 16)
    engine = GpuEngine(config)
    host, size = ctypes.c_void_p(engine.memory.ctypes.data), ctypes.c_size_t(engine.memory.nbytes)
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuStreamCreate", ctypes.byref(stream), 1)
    call("cuMemAlloc_v2", ctypes.byref(address), size)
    interface = {"shape": engine.memory.shape[1:], "typestr": "<i4", "data": (address.value, False)}
    tensor = SimpleNamespace(__cuda_array_interface__=interface | {"strides": None, "version": 2})
    torch_stream = SimpleNamespace(cuda_stream=stream.value, device_index=0)
    engine.workers = [Worker(config, [tensor], stream=torch_stream)]
    assert [engine.serve(prompt(number)) for number in (1, 2, 3, 1, 2)] == [0, 0, 0, 20, 20]
    engine.close()


if __name__ == "__main__":
    serve_on_the_simulated_gpu()
