"""The Rust process, and the socket to it."""

import json
import subprocess
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import msgspec
import zmq

T = TypeVar("T")
TIMEOUT_MS = 30_000


class Mismatch(Exception):
    """One end found something other than what it knows to be right."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Mismatch(complaint)


@contextmanager
def must_fail(fault: str, complaint: str = "") -> Iterator[None]:
    """Shows that a check can fail: the body must raise a `Mismatch` that says `complaint`."""
    try:
        yield
    except Mismatch as error:
        require(complaint in str(error), f"{fault} failed for another reason: {error}")
    else:
        raise Mismatch(f"{fault} went unnoticed")


def open_socket(kind: int) -> zmq.Socket:
    socket = zmq.Context.instance().socket(kind)
    socket.rcvtimeo = socket.sndtimeo = TIMEOUT_MS
    socket.linger = 0
    return socket


class Peer:
    def __init__(self, socket: zmq.Socket) -> None:
        self.socket = socket

    def call(self, command: str, argument: object = None, message: Sequence[Any] = ()) -> list[Any]:
        """Sends a `Command` of `main.rs`, and returns the frames of the answer."""
        head = msgspec.msgpack.encode({command: argument})
        self.socket.send_multipart([head, *message], copy=False)
        status, *frames = self.socket.recv_multipart(copy=False)
        if status.bytes == b"ok":
            return list(frames)
        text = frames[0].bytes.decode()
        raise (Mismatch if text.startswith("mismatch") else RuntimeError)(f"Rust: {text}")

    def ask(self, command: str, answer: type[T], argument: object = None) -> T:
        return cast(T, msgspec.msgpack.decode(self.call(command, argument)[0], type=answer))


@contextmanager
def start(program: str) -> Iterator[Peer]:
    with open_socket(zmq.REQ) as socket:
        socket.bind("tcp://127.0.0.1:0")
        with subprocess.Popen([program, socket.last_endpoint.decode()]) as process:
            try:
                yield Peer(socket)
            finally:
                process.kill()


def outcome(check: Callable[[Peer], str], program: str) -> dict[str, str]:
    try:
        with start(program) as peer:
            return {"found": check(peer)}
    except Exception as error:  # noqa: BLE001 (it fails this check, and the others still run)
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}"}


def report(version: str, checks: Mapping[str, Callable[[Peer], str]], program: str) -> None:
    """Runs each check against a new process of `program`, and prints the outcomes as JSON."""
    outcomes = [{"name": name, **outcome(check, program)} for name, check in checks.items()]
    print(json.dumps({"version": version, "checks": outcomes}))
