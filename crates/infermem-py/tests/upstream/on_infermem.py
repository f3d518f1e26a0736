"""A pytest plug-in that runs vLLM's own scheduler tests on our manager, and counts them.

A test counts only if it passes, and every scheduler that it makes has our manager. The others that
make a scheduler are in `exceptions.toml`, and each must go just as that file says.
"""

import logging
import sys
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import internals
import pytest
import stand_in_models
from vllm.platforms import current_platform
from vllm.v1.core.sched.scheduler import Scheduler as StockScheduler
from vllm.v1.request import Request
from vllm.v1.token_buffer import TokenBuffer
from vllm.v1.utils import ConstantList

from infermem.vllm import KVCacheManager, scheduler, support

MIN_PASSED = 325
OURS, NO_MANAGER = "pass on our manager", "pass, and make no manager"
STOCK, FAIL = "pass on vLLM's manager", "fail"

_LISTED = tomllib.loads(Path(__file__).with_name("exceptions.toml").read_text())
EXCEPTIONS = {
    name: outcome
    for table, outcome in [("stock", STOCK), ("fail", FAIL)]
    for exception in _LISTED[table]
    for name in exception["tests"]
}

outcomes: dict[str, str] = {}


class Scheduler(scheduler.Scheduler):
    """The tests name the class that they want, so this stays synchronous whatever is configured."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._added: list[Request] = []
        internals.expose(self.kv_cache_manager, self._added)

    def add_request(self, request: Request) -> None:
        self._added.append(request)
        # One test puts a list in place of the array that a real request has.
        if isinstance(request._all_token_ids, list):
            request._all_token_ids = TokenBuffer(request._all_token_ids)
            request.all_token_ids = ConstantList(request._all_token_ids)
        super().add_request(request)


class AsyncScheduler(Scheduler, scheduler.AsyncScheduler):
    pass


def pytest_configure(config: pytest.Config) -> None:
    stand_in_models.write_all(config.rootpath)
    # No model runs, so the tests may configure what the CPU's model runner lacks, such as drafts.
    type(current_platform).uses_standalone_cpu_model_runner = classmethod(lambda _: False)
    # The tests' own connector, which needs only block ids.
    support.PLAIN_CONNECTORS.add("MockKVConnector")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if EXCEPTIONS.get(item.name) == FAIL:
            item.add_marker(pytest.mark.xfail(reason="see exceptions.toml"))


@pytest.fixture(autouse=True)
def our_schedulers(
    request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch
) -> Iterator[None]:
    for module in (request.module, sys.modules["tests.v1.core.utils"]):
        monkeypatch.setattr(module, "Scheduler", Scheduler, raising=False)
        monkeypatch.setattr(module, "AsyncScheduler", AsyncScheduler, raising=False)

    made, stock_init = [], StockScheduler.__init__

    def note(self: StockScheduler, *args: object, **kwargs: object) -> None:
        stock_init(self, *args, **kwargs)
        made.append(self)

    monkeypatch.setattr(StockScheduler, "__init__", note)
    yield
    is_ours = [isinstance(it.kv_cache_manager, KVCacheManager) for it in made]
    outcome = NO_MANAGER if not made else OURS if all(is_ours) else STOCK
    outcomes.setdefault(request.node.nodeid, outcome)


@pytest.fixture
def caplog_vllm(
    monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> pytest.LogCaptureFixture:
    """The one fixture that these tests take from vLLM's conftest.py."""
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm")
    return caplog


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if not report.passed:
        outcomes[report.nodeid] = FAIL


def pytest_sessionfinish(session: pytest.Session) -> None:
    counts = Counter(outcomes.values())
    found = {_name(test): it for test, it in outcomes.items() if it in (STOCK, FAIL)}
    faults = [
        f"{name}: found to {found.get(name, 'be no exception')}, unlike in exceptions.toml"
        for name in sorted(found | EXCEPTIONS)
        if found.get(name) != EXCEPTIONS.get(name)
    ]
    if counts[OURS] < MIN_PASSED:
        faults.append(f"fewer than {MIN_PASSED} {OURS}")
    print(
        "", *(f"{count:4} {outcome}" for outcome, count in counts.most_common()), *faults, sep="\n"
    )
    if faults:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def _name(test: str) -> str:
    return test.partition("::")[2]
