"""The manager from Python. Its logic is tested in Rust, so these test what crosses between the two."""

import array
import doctest
import inspect
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch

import infermem
from infermem import Adapter, Group, KvManager, Media, Metadata, Prompt

TOKENS = list(range(1, 11))


def serve(
    kv: KvManager, prompt: object = TOKENS, tokens: list[int] = TOKENS, **hints: object
) -> int:
    seq = kv.admit(prompt)
    hit = kv.num_committed(seq)
    kv.reserve(seq, len(tokens) - hit)
    kv.commit(seq, tokens[hit:])
    kv.release(seq, **hints)
    return hit


def test_the_examples_run(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    assert doctest.testmod(infermem) == (0, 8)
    page = Path(__file__).parents[3] / "docs/python.md"
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    for example in examples:
        exec(example, {})  # noqa: S102


def test_the_stubs_match_and_everything_has_a_docstring(tmp_path: Path) -> None:
    stubtest = [sys.executable, "-m", "mypy.stubtest", "infermem._infermem"]
    subprocess.run(stubtest, cwd=tmp_path, check=True)
    for item in map(vars(infermem).get, infermem.__all__):
        methods = [
            it
            for name, it in getattr(item, "__dict__", {}).items()
            if name[0] != "_" and callable(it)
        ]
        assert all(map(inspect.getdoc, [item, *methods])), item


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        lambda ids: range(1, 11) if ids == TOKENS else ids,
        lambda ids: array.array("i", ids),
        lambda ids: list(np.array(ids)),
        lambda ids: np.repeat(np.array(ids, np.int32), 2)[::2],
        lambda ids: np.array(ids[::-1], np.uint32)[::-1],
        *(lambda ids, t=t: np.array(ids, t) for t in ("u2", "i4", "u4", "i8", "u8")),
        *(lambda ids, t=t: torch.tensor(ids, dtype=t) for t in (torch.int32, torch.int64)),
    ],
)
def test_tokens_are_the_same_in_any_container(convert: Callable[[list[int]], object]) -> None:
    kv = KvManager(8, 4)
    serve(kv)
    assert kv.probe(convert(TOKENS)) == kv.probe(Prompt(convert(TOKENS))) == 8
    assert kv.probe(convert([*TOKENS[:5], 99, *TOKENS[6:]])) == 4


@pytest.mark.parametrize(
    ("tokens", "error", "cause"),
    [
        ([], infermem.KvError, "empty"),
        (np.zeros(0, np.uint32), infermem.KvError, "empty"),
        ([1, -2], ValueError, "token id -2"),
        (np.array([1, -2], np.int32), ValueError, "token id -2"),
        (np.array([2**32]), ValueError, "token id 4294967296"),
        ([10**40], OverflowError, "too (big|large)"),
        ([1.5], TypeError, "float"),
        ([[1, 2]], TypeError, "list"),
        (np.ones((1, 4), np.int32), ValueError, r"shape \[1, 4\]"),
        (np.ones(4), TypeError, "integers"),
        (np.ones(4, ">u4"), TypeError, "native"),
        (np.zeros(17, np.uint8)[1:].view(np.int32), TypeError, "aligned"),
        (np.broadcast_to(np.int32(1), 2**40), ValueError, "too many"),
        (b"text", TypeError, "integers"),
        (range(2**40), ValueError, "too many"),
        ("text", TypeError, "an array, not str"),
        (None, TypeError, "an array, not NoneType"),
        (torch.ones(4, dtype=torch.int32, device="meta"), TypeError, "meta"),
    ],
)
def test_bad_tokens_raise(tokens: object, error: type[Exception], cause: str) -> None:
    kv = KvManager(8, 4)
    with pytest.raises(error, match=cause):
        kv.admit(tokens)
    assert kv.num_sequences == 0


def test_every_key_keeps_prompts_apart() -> None:
    rows = np.arange(20, dtype=np.float32).reshape(10, 2)
    keys = [
        {},
        {"salt": "a"},
        {"salt": b"b"},
        {"adapter": Adapter("sql", "1")},
        {"adapter": Adapter("sql", b"2")},
        {"media": [Media(1, 3, "cat")]},
        {"media": [Media(1, 3, "dog")]},
        {"media": Media.embeddings(rows, 4)},
        {"media": Media.embeddings(torch.from_numpy(rows + 1), 4)},
    ]
    kv = KvManager(64, 4)
    assert [serve(kv, Prompt(TOKENS, **key)) for key in keys] == [0] * len(keys)
    assert [kv.probe(Prompt(TOKENS, **key)) for key in keys] == [8] * len(keys)
    assert kv.probe(Prompt(TOKENS, salt=b"a", max_hit_tokens=7)) == 4
    rows[5] = 0
    assert kv.probe(Prompt(TOKENS, media=Media.embeddings(rows, 4))) == 4


@pytest.mark.parametrize("zeros", [np.zeros, lambda *shape: torch.from_numpy(np.zeros(*shape))])
def test_metadata_is_written_in_place(zeros: Callable[..., np.ndarray]) -> None:
    kv = KvManager(8, 4, groups=[Group.full(), Group.window(4)])
    seq = kv.admit(TOKENS)
    kv.reserve(seq, 5)
    tables, slots, lens = zeros((2, 3), np.int32), zeros(6, np.int64), zeros(2, np.uint32)
    flashinfer = (zeros(3, np.int32), zeros(3, np.int32), zeros(2, np.int32))
    step = kv.prepare(
        [seq],
        Metadata(block_tables=tables, slot_mapping=slots, context_lens=lens),
        Metadata(flashinfer=flashinfer, has_initial_state=zeros(2, bool)),
    )
    assert (step.num_sequences, step.num_tokens, step.copies, step.clears) == (1, 5, [], [2, 4])
    assert tables.tolist() == [[1, 2, 0], [0, 0, 0]]
    assert (slots.tolist(), lens.tolist()) == ([4, 5, 6, 7, 8, -1], [5, 0])
    assert [it.tolist() for it in flashinfer] == [[0, 2, 2], [3, 4, 0], [1, 1]]
    assert kv.block_table(seq, group=1, start=1) == [4]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"slot_mapping": np.zeros(8, np.int32)}, "slot_mapping must be int64"),
        ({"positions": np.zeros(16, np.int64)[::2]}, "positions is not contiguous"),
        ({"positions": np.frombuffer(bytes(64), np.int64)}, "positions is read-only"),
        ({"block_tables": np.zeros(8, np.int32)}, "block_tables has 1 axes"),
        ({"block_tables": np.zeros((1, 0), np.int32)}, "has room for 0"),
        ({"slot_mapping": np.zeros(4, np.int64)}, "has room for 4"),
        ({"slot_mapping": [0] * 8}, "list"),
        (dict.fromkeys(["positions", "slot_mapping"], np.zeros(8, np.int64)), "share memory"),
        ({"page_size": 0}, "page"),
    ],
)
def test_bad_metadata_raises_and_leaves_the_step(arrays: dict[str, object], cause: str) -> None:
    kv = KvManager(8, 4)
    seq = kv.admit(TOKENS)
    kv.reserve(seq, 5)
    with pytest.raises((TypeError, ValueError, infermem.KvError), match=cause):
        kv.prepare([seq], Metadata(**arrays))
    assert kv.prepare([seq], Metadata()).num_tokens == 5


def test_errors_have_their_numbers_and_can_be_pickled() -> None:
    kv = KvManager(4, 4)
    first, second = kv.admit(TOKENS), kv.admit(TOKENS)
    kv.reserve(first, 10)
    assert (kv.num_needed_blocks(second, 4, lookahead=6), kv.num_available_blocks) == (3, 1)
    with pytest.raises(infermem.OutOfBlocks) as caught:
        kv.reserve(second, 10)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.needed_blocks, error.available_blocks) == (3, 1)
    assert str(error) == "3 more blocks are needed, but only 1 are available"
    with pytest.raises(infermem.NeverFits, match="needs 5 blocks"):
        kv.admit(TOKENS * 2)
    with pytest.raises(infermem.Busy, match="in use by 2 sequences"):
        kv.reset()
    with pytest.raises(infermem.CannotTruncate) as cut:
        kv.truncate(first, 11)
    assert cut.value.possible_tokens == 10

    kv.commit(first, TOKENS)
    kv.invalidate([kv.block_table(first)[1], 2**32 - 1])
    with pytest.raises(infermem.Invalidated) as invalid:
        kv.reserve(first, 1)
    assert invalid.value.valid_tokens == kv.probe(TOKENS) == 4


@pytest.mark.parametrize(
    "call",
    [
        lambda: KvManager(0, 4),
        lambda: KvManager(2**40, 4),
        lambda: KvManager(-1, 4),
        lambda: KvManager(8, 0),
        lambda: KvManager(8, 4, policy="fifo"),
        lambda: KvManager(8, 4, groups=[]),
        lambda: KvManager(8, 4, groups=[Group.window(0)]),
        lambda: KvManager(8, 4, groups=[Group.recurrent(6)]),
        lambda: KvManager(8, 4).advance(float("nan")),
        lambda: KvManager(8, 4).advance(-1),
        lambda: KvManager(8, 4, groups=range(10**13)),
        lambda: KvManager(8, 4).invalidate(range(10**13)),
        lambda: KvManager(8, 4).prepare(range(10**13)),
        lambda: Prompt(TOKENS, media=range(10**13)),
        lambda: infermem.Translator(KvManager(8, 4)),
        lambda: Media.embeddings(np.zeros((2, 2)), 0),
        lambda: infermem.log_to_stderr("loud"),
    ],
)
def test_bad_settings_raise(call: Callable[[], object]) -> None:
    with pytest.raises((ValueError, OverflowError)):
        call()


@pytest.mark.parametrize("asked", ["", "infermem_kv=debug"])
def test_the_environment_can_ask_for_more_of_the_log(asked: str) -> None:
    code = "import infermem as i; i.log_to_stderr(); i.KvManager(8, 4).admit([1, 2])"
    environment = {**os.environ, "RUST_LOG": asked}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, check=True
    )
    assert (b"looked up a prompt" in done.stderr) == bool(asked)


def test_a_handle_is_released_once_and_by_its_own_manager() -> None:
    kv, other = KvManager(8, 4), KvManager(8, 4)
    seq = kv.admit(TOKENS)
    with pytest.raises(infermem.KvError, match="another manager"):
        other.release(seq)
    with pytest.raises(infermem.KvError, match="past the limit"):
        kv.reserve(seq, 2**63)
    kv.release(seq)
    for verb in (kv.release, kv.fork, kv.block_table):
        with pytest.raises(infermem.KvError, match="has been released"):
            verb(seq)

    kv.reserve(kv.admit(TOKENS), 10)
    kv.advance(1)
    assert (kv.block_counts().free, kv.stats().dropped_sequences) == (8, 1)


def test_forks_drafts_pins_and_expiry() -> None:
    kv = KvManager(16, 4)
    seq, late = kv.admit(TOKENS), kv.admit(TOKENS)
    kv.reserve(seq, 10, drafts=3)
    kv.publish(seq, TOKENS)
    assert kv.refresh(late, TOKENS) == kv.common_prefix_tokens([late]) == 8
    kv.commit(seq, TOKENS)
    kv.rollback(seq)
    fork = kv.fork(seq)
    kv.reserve(fork, 1)
    assert kv.take_copies() == [(kv.block_table(seq)[2], kv.block_table(fork)[2])]
    assert (kv.num_reserved(seq), kv.next_checkpoint(seq), kv.needs_encoder(seq)) == (
        10,
        None,
        False,
    )

    pinned = kv.pin(TOKENS[:5])
    for each in (seq, late, fork):
        kv.release(each)
    assert (pinned.num_tokens, kv.evict_idle(16), kv.probe(TOKENS)) == (4, 1, 4)
    kv.unpin(pinned)
    kv.reset()
    serve(kv, time_to_live=5)
    kv.advance(6)
    assert kv.probe(TOKENS) == 0


def test_events_are_in_vllms_form() -> None:
    kv = KvManager(8, 4, events=True)
    translator = infermem.Translator(kv)
    serve(kv, Prompt(TOKENS, salt="tenant"))
    timestamp, [stored], *_ = msgspec.msgpack.decode(translator.drain(7.5))
    assert (timestamp, stored["type"], stored["token_ids"]) == (7.5, "BlockStored", TOKENS[:8])
    assert stored["extra_keys"] == [["tenant"], None]
    assert translator.drain() is None
