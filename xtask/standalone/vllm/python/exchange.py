"""Sends a value each way. Each end builds it for itself, so nothing is an echo."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder, UtilityResult

from peer import Peer, must_fail, require


@dataclasses.dataclass
class Sample:
    kind: str
    name: object
    value: Any
    threshold_bytes: int = 256

    def made_by_rust(self, peer: Peer) -> list[Any]:
        return peer.call("make", {self.kind: self.name})

    def made_by_vllm(self) -> list[Any]:
        return list(MsgpackEncoder(self.threshold_bytes).encode(self.value))

    def check_in_rust(self, peer: Peer, message: Sequence[Any]) -> None:
        peer.call("check", {self.kind: self.name}, message)

    def check_in_vllm(self, message: Sequence[Any]) -> None:
        compare(MsgpackDecoder(type(self.value)).decode(message), self.value, str(self.name))


def both_ways(peer: Peer, sample: Sample, same_bytes: bool = False) -> int:
    """Returns the number of frames."""
    ours, theirs = sample.made_by_rust(peer), sample.made_by_vllm()
    sample.check_in_vllm(ours)
    sample.check_in_rust(peer, theirs)
    require(len(ours) == len(theirs), f"{sample.name}: {len(ours)} frames, not {len(theirs)}")
    if same_bytes:
        require(list(map(bytes, ours)) == list(map(bytes, theirs)), f"{sample.name}: other bytes")
    return len(ours)


def refuses_damage(peer: Peer, sample: Sample) -> int:
    """Both ends must notice each damaged copy of the message. Returns how many there were."""
    num_damaged = 0
    for message in damaged(sample):
        with must_fail(f"damage to {sample.name}, in vLLM,", "differs"):
            sample.check_in_vllm(message)
        with must_fail(f"damage to {sample.name}, in Rust,", "mismatch: got"):
            sample.check_in_rust(peer, message)
        num_damaged += 1
    require(num_damaged, f"{sample.name} has nothing to damage")
    return num_damaged


def damaged(sample: Sample) -> Iterator[list[bytearray]]:
    """Well-formed copies of the message, each with one bit of one frame flipped."""
    message = [bytes(frame) for frame in sample.made_by_vllm()]
    is_array = isinstance(sample.value, torch.Tensor | np.ndarray)
    for index, frame in enumerate(message):
        if index == 0 and is_array and len(message) > 1:
            continue
        # The last byte of an array's data, or a letter of a request's id.
        at = -1 if index > 0 or is_array else frame.index(b"req-")
        copy = list(map(bytearray, message))
        copy[index][at] ^= 1
        yield copy


def compare(found: object, known: object, path: str) -> None:
    """Equality in every field and every bit, which vLLM's own `==` does not give."""
    require(type(found) is type(known), f"{path} differs: a {type(found)}, not a {type(known)}")
    found_parts, known_parts = parts(found), parts(known)
    if found_parts is None or known_parts is None:
        require(found == known, f"{path} differs: {found!r:.200}, not {known!r:.200}")
        return
    require(found_parts.keys() == known_parts.keys(), f"{path} differs in its keys or length")
    for key, part in known_parts.items():
        compare(found_parts[key], part, f"{path}.{key}")


def parts(value: object) -> Mapping[Any, object] | None:
    if isinstance(value, torch.Tensor):
        # NumPy walks the strides, since PyTorch cannot copy all of its dtypes.
        size = value.element_size()
        storage = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()
        strides = [stride * size for stride in value.stride()]
        offset = value.storage_offset() * size
        data = np.ndarray(value.shape, f"V{size}", storage, offset, strides).tobytes()
        return {"dtype": value.dtype, "shape": tuple(value.shape), "data": data}
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.str, "shape": value.shape, "data": value.tobytes()}
    if isinstance(value, msgspec.Struct):
        return {name: getattr(value, name) for name in value.__struct_fields__}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, UtilityResult):
        return {"result": value.result}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else None
