"""A router's sockets: it follows the sequence numbers, and fills a gap through replay."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import zmq
from vllm.distributed.kv_events import KVCacheEvent, KVEventBatch, ZmqEventPublisher

from peer import require

TOPIC = b"kv@pod@model"


@dataclass
class Subscriber:
    live: zmq.Socket
    replay: zmq.Socket
    # The payloads taken in, by sequence number.
    payloads: list[bytes] = field(default_factory=list)
    # The sequence numbers that had to be replayed.
    gaps: list[range] = field(default_factory=list)

    def miss(self, num_batches: int) -> dict[int, bytes]:
        """Throws batches away until that many have been published, and keeps no note of it."""
        return dict(self.arrivals(num_batches))

    def follow(self, num_batches: int) -> Iterator[KVCacheEvent]:
        """The events, in order, until that many batches have been published."""
        start = len(self.payloads)
        for sequence, payload in self.arrivals(num_batches):
            if sequence > len(self.payloads):
                self.fill(range(len(self.payloads), sequence))
            require(sequence == len(self.payloads), f"batch {sequence} is out of order")
            self.payloads.append(payload)
        return self.events(range(start, num_batches))

    def events(self, sequences: range) -> Iterator[KVCacheEvent]:
        for sequence in sequences:
            batch = msgspec.msgpack.decode(self.payloads[sequence], type=KVEventBatch)
            same = msgspec.msgpack.encode(batch) == self.payloads[sequence]
            require(same, f"vLLM would write batch {sequence} with other bytes")
            yield from batch.events

    def arrivals(self, num_batches: int) -> Iterator[tuple[int, bytes]]:
        sequence = -1
        while sequence < num_batches - 1:
            sequence, payload = parse(self.live.recv_multipart())
            yield sequence, payload

    def fill(self, gap: range) -> None:
        self.gaps.append(gap)
        self.replay.send_multipart([b"", gap.start.to_bytes(8, "big")])
        end = [b"", b"", ZmqEventPublisher.END_SEQ, b""]
        while (frames := self.replay.recv_multipart()) != end:
            require(frames[0] == b"", "a replayed batch has no delimiter")
            sequence, payload = parse(frames[1:])
            # Replay runs on to the newest batch, and those after the gap also come live.
            if sequence < gap.stop:
                require(sequence == len(self.payloads), f"batch {sequence} is out of order")
                self.payloads.append(payload)


def parse(frames: list[bytes]) -> tuple[int, bytes]:
    topic, sequence, payload = frames
    require(topic == TOPIC and len(sequence) == 8, f"a batch starts with {frames[:2]}")
    return int.from_bytes(sequence, "big"), payload
