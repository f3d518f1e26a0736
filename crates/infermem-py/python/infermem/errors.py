"""What can go wrong. An argument of the wrong type or range raises Python's own errors instead."""


class Error(Exception):
    """The base of infermem's errors."""

    def __str__(self) -> str:
        # The other arguments are the attributes. They stay in `args` so that pickling keeps them.
        return str(self.args[0]) if self.args else ""


class ConfigError(Error, ValueError):
    """A manager, a worker or the plug-in cannot be built as described."""


class TierError(Error):
    """A store or a device has failed, or a plan or a report was refused."""


class KvError(Error):
    """The manager refused a call, and nothing has changed."""


class Busy(KvError):
    """Not now. The call can succeed once sequences have been released or transfers have ended."""


class OutOfBlocks(Busy):
    """Not now: others hold the blocks. Wait for a sequence to finish, or preempt one."""

    def __init__(self, message: str, needed_blocks: int, available_blocks: int) -> None:
        self.needed_blocks = needed_blocks
        self.available_blocks = available_blocks


class NeverFits(KvError):
    """The sequence would not fit even with the pool to itself. Refuse the request."""

    def __init__(self, message: str, needed_blocks: int, num_blocks: int) -> None:
        self.needed_blocks = needed_blocks
        self.num_blocks = num_blocks


class StepTooLarge(KvError):
    """The step would not fit even with the pool to itself, though a smaller one may."""

    def __init__(self, message: str, needed_blocks: int, num_blocks: int) -> None:
        self.needed_blocks = needed_blocks
        self.num_blocks = num_blocks


class Invalidated(KvError):
    """The sequence has used an invalidated block. Release it, or truncate it to `valid_tokens`."""

    def __init__(self, message: str, valid_tokens: int) -> None:
        self.valid_tokens = valid_tokens


class CannotTruncate(KvError):
    """The sequence cannot go on from that length. The nearest that works is `possible_tokens`."""

    def __init__(self, message: str, possible_tokens: int) -> None:
        self.possible_tokens = possible_tokens
