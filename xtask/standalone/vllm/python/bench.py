"""Times vLLM's own encoder and decoder, on one thread, on the messages of the wire benchmarks."""

import statistics
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
import vllm
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import LogprobsLists
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

PLAIN = Path(__file__).parents[2] / "peers/src/bin/wire/engine_outputs_256.bin"
MIB = 1 << 20
NUM_ROUNDS = 5


def outputs(with_logprobs: bool) -> EngineCoreOutputs:
    """As `peers/src/bin/wire/messages.rs` defines them."""
    step = MsgpackDecoder(EngineCoreOutputs).decode(PLAIN.read_bytes())
    rng = np.random.default_rng(1)
    for output in step.outputs if with_logprobs else ():
        output.new_logprobs = LogprobsLists(
            rng.integers(150_000, size=(1, 6), dtype=np.int32),
            -rng.random((1, 6), np.float32),
            np.ones(1, np.int64),
        )
    return step


def median_seconds(work: Callable[[], object]) -> float:
    """Each round lasts at least 0.2 s, with the garbage collector off."""
    timer = timeit.Timer(work)
    number, _ = timer.autorange()
    return statistics.median(timer.repeat(NUM_ROUNDS, number)) / number


def encode_seconds(value: object) -> float:
    """Into a reused buffer, as the engine's output thread does."""
    encoder, buffer = MsgpackEncoder(), bytearray()
    return median_seconds(lambda: encoder.encode_into(value, buffer))


def decode_seconds(value: object) -> float:
    decoder = MsgpackDecoder(type(value))
    frames = [memoryview(bytearray(frame)) for frame in MsgpackEncoder().encode(value)]
    return median_seconds(lambda: decoder.decode(frames))


def measure() -> Iterator[tuple[str, float]]:
    values = {"plain": outputs(False), "tensors": outputs(True)}
    for mib in (1, 64):
        values[f"contiguous-{mib}mib"] = torch.ones(mib * 256, 1024)
    for name, value in values.items():
        yield f"encode-{name}", encode_seconds(value)
        yield f"decode-{name}", decode_seconds(value)
    for name, dtype in {"f32": torch.float32, "bf16": torch.bfloat16}.items():
        matrix = torch.ones(64 * MIB // dtype.itemsize, dtype=dtype).view(4096, -1)
        yield f"transpose-{name}", encode_seconds(matrix.T)


def main() -> None:
    torch.set_num_threads(1)
    for name, seconds in measure():
        print(f"vLLM {vllm.__version__}  {name:<24}{seconds * 1e6:>12,.2f} µs", flush=True)


if __name__ == "__main__":
    main()
