"""Runs one rank, and gathers all ranks' results through torch.distributed's store.

A collective would break on a dead peer, so ranks only write keys and poll with deadlines. torchrun
ends every rank as soon as one fails, so none exits before the report is out.
"""

import contextlib
import itertools
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

from gridkit.base.findings import Code, Finding, FindingError
from gridkit.build.check.report import SelfTestReport
from gridkit.build.record import CudaStatus
from gridkit.selftest.cluster import summary, tasks
from gridkit.selftest.cluster.launch import Launch
from gridkit.selftest.cluster.statuses import RankStatus, SumOutcome
from gridkit.system.machine.gpus import Gpu

_POLL = 0.1
_GRACE = 15  # After SIGTERM, which torchrun follows with SIGKILL in 30 s.
_LINGER = 3  # For the other ranks to read the verdict before the store goes.

# How many of the clock's margins before the time limit each thing is due.
_CHILDREN_STOP, _RANK_0_REPORTS, _ANOTHER_REPORTS = 3, 2, 1

Tested = Future[tuple[SelfTestReport, RankStatus]]


@dataclass(frozen=True)
class Options:
    thorough: bool
    require_gpu: bool
    all_reduce: bool
    timeout: float


class _Clock:
    """Children stop first, then rank 0 reports, and last another rank does so in its place."""

    def __init__(self, timeout: float) -> None:
        self._margin = min(2.0, timeout / 10)
        self._end = time.monotonic() + timeout
        self.interrupted = False

    def left(self, margins: int = 0) -> float:
        return self._end - margins * self._margin - time.monotonic()

    def children_must_stop(self) -> bool:
        return self.left(_CHILDREN_STOP) <= 0

    def shorten(self, seconds: float) -> None:
        if self.left() > seconds:
            self.interrupted = True
        self._end = min(self._end, time.monotonic() + seconds)


def _wait(ready: Callable[[], object], left: Callable[[], float]) -> bool:
    """Whether it became ready while there were seconds left."""
    while not ready():
        if left() <= 0:
            return False
        time.sleep(_POLL)
    return True


def _why_not_nccl(ranks: int, on_gpus: int, gpus: int) -> str | None:
    """None if NCCL serves, or if there is no GPU to expect it on."""
    if gpus == ranks or on_gpus == 0:
        return None
    if on_gpus < ranks:
        return f"CUDA is verified on only {on_gpus} of the {ranks} ranks"
    counted = f"{gpus} GPUs" if gpus > 1 else f"{gpus} GPU"
    return f"the {ranks} ranks have {counted}, and NCCL refuses to share one"


class _Rank:
    def __init__(self, launch: Launch, options: Options, clock: _Clock) -> None:
        import torch.distributed as dist

        self.launch, self.options, self.clock = launch, options, clock
        limit = timedelta(seconds=max(1, clock.left()))
        server = dist.TCPStore(
            launch.address,
            launch.port,
            is_master=launch.serves,
            timeout=limit,
            wait_for_workers=False,
        )
        # torchrun's store outlives a restart, which its agents count differently, and a script may
        # run the self-test twice. So join the first round that is open and lacks this rank.
        for turn in itertools.count():
            self.prefix = f"gridkit/{turn}"
            self.store = dist.PrefixStore(self.prefix, server)
            is_new_here = self.store.add(f"joined/{launch.rank}", 1) == 1
            if is_new_here and not self._count("reporter"):
                break

    def _count(self, name: str) -> int:
        return self.store.add(name, 0)

    def _publish(self, entry: dict[str, Any]) -> None:
        self.store.set(f"rank/{self.launch.rank}", json.dumps(entry))

    def test(self, tested: Tested) -> None:
        self._publish(summary.entry(self.launch))
        _wait(tested.done, lambda: 1)
        report, status = tested.result()
        if status == RankStatus.HUNG and self.clock.interrupted:
            message = "was still running when the launcher ended the job."
            status = RankStatus.STOPPED
            report.cut_short = Finding.error(Code.STOPPED, "the self-test", message)
        entry = summary.entry(self.launch, report, status)
        if self.options.all_reduce:
            passed = status == RankStatus.OK
            self._publish(summary.lost_in_all_reduce(entry) if passed else entry)
            self.store.add("failed", 0 if passed else 1)
            if report.cuda == CudaStatus.VERIFIED:
                self._claim_gpu(report.own_gpus[0])
            self.store.add("tested", 1)
            entry["all_reduce"] = self._all_reduce(report)
        self._publish(entry)
        self.store.add("finished", 1)

    def _claim_gpu(self, gpu: Gpu) -> None:
        """Counts ranks and distinct GPUs. Two launchers may share a host, and so its GPUs."""
        identity = gpu.physical_uuid or f"{self.launch.host}/{gpu.index}"
        is_first = self.store.add(f"users/{identity}", 1) == 1
        self.store.add("on a GPU", 1)
        self.store.add("GPUs", is_first)

    def _all_reduce(self, report: SelfTestReport) -> dict[str, Any] | None:
        """Only among ranks that are all sound, as one that is not would hang the others."""
        ranks = self.launch.ranks
        arrived = _wait(
            lambda: self._count("failed") or self._count("tested") == ranks,
            lambda: self.clock.left(_CHILDREN_STOP),
        )
        if not arrived or self._count("failed"):
            return None

        def stop() -> bool:
            return self.clock.children_must_stop() or self._count("broken") > 0

        # Every rank reads the same counts, so all choose the same back end.
        on_gpus, gpus = self._count("on a GPU"), self._count("GPUs")
        gpu = report.own_gpus[0].index if gpus == ranks else None
        seconds = max(1, self.clock.left(_CHILDREN_STOP))
        outcome, failure = tasks.run_all_reduce(
            self.launch, f"{self.prefix}/group", gpu, seconds, stop
        )
        if outcome == SumOutcome.BROKEN:
            was_first = self.store.add("broken", 1) == 1
            if not was_first:
                outcome = SumOutcome.ABANDONED
        elif outcome == SumOutcome.HUNG and self._count("broken"):
            outcome = SumOutcome.ABANDONED
        return {
            "backend": "gloo" if gpu is None else "nccl",
            "ok": not failure,
            "outcome": outcome,
            "why_not_nccl": _why_not_nccl(ranks, on_gpus, gpus),
            "finding": asdict(failure) if failure else None,
        }

    def _published_entries(self) -> dict[int, summary.Entry]:
        entries = {}
        for rank in range(self.launch.ranks):
            key = f"rank/{rank}"
            if self.store.check([key]):
                entries[rank] = json.loads(self.store.get(key))
        return entries

    def conclude(self, show: Callable[[dict[str, Any]], None]) -> bool:
        """Whether every rank passed."""
        store, launch = self.store, self.launch
        if launch.rank == 0:
            _wait(
                lambda: self._count("finished") == launch.ranks,
                lambda: self.clock.left(_RANK_0_REPORTS),
            )
        else:
            _wait(lambda: store.check(["verdict"]), lambda: self.clock.left(_ANOTHER_REPORTS))
        if store.add("reporter", 1) == 1:
            found = self._published_entries()
            report = summary.of(launch, found, self.options.require_gpu, self.options.all_reduce)
            show(report)
            sys.stdout.flush()
            store.set("verdict", json.dumps(report["ok"]))
        elif launch.rank == 0:
            print("Rank 0 came late, and another rank has printed the report.", file=sys.stderr)
        decided = _wait(lambda: store.check(["verdict"]), lambda: self.clock.left() + _LINGER)
        passed = decided and json.loads(store.get("verdict"))
        with contextlib.suppress(RuntimeError):
            store.add("informed", 1)
            end = time.monotonic() + _LINGER
            _wait(
                lambda: self._count("informed") >= self._count("finished"),
                lambda: end - time.monotonic(),
            )
        return passed


def _cut_off(launch: Launch, cause: str, tested: Tested) -> Finding:
    message = f"cannot use the store at {launch.address}:{launch.port}, which "
    message += "it was to open" if launch.serves else "is on rank 0's node"
    message += f": {cause.splitlines()[0][:200].rstrip('.')}."
    if tested.done():
        message += f" Its own test: {tested.result()[0].message}"
    fix = (
        "Check that node, and that the others reach it. MASTER_ADDR and MASTER_PORT move the store."
    )
    return Finding.error(Code.SILENT, f"rank {launch.rank} on {launch.host}", message, fix)


@contextlib.contextmanager
def _watchdog(clock: _Clock, last_words: Callable[[], object]) -> Iterator[None]:
    """A call to a store whose host has frozen, or never came, can outlast its own time limit."""
    over = threading.Event()

    def watch() -> None:
        if not _wait(over.is_set, lambda: clock.left() + 2 * _LINGER + 1):
            print(last_words(), file=sys.stderr, flush=True)
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def run(launch: Launch, options: Options, show: Callable[[dict[str, Any]], None]) -> bool:
    clock = _Clock(options.timeout)
    # Or each try to reach the store prints a C++ stack.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
    signal.signal(signal.SIGTERM, lambda *_: clock.shorten(_GRACE))
    local_rank = launch.local_rank if launch.local_ranks > 1 else None
    settings = options.thorough, options.require_gpu, local_rank, options.timeout
    with ThreadPoolExecutor(1) as pool:
        tested = pool.submit(tasks.run_kernels, *settings, clock.children_must_stop)
        try:
            with _watchdog(clock, lambda: _cut_off(launch, "it does not answer", tested)):
                rank = _Rank(launch, options, clock)
                rank.test(tested)
                return rank.conclude(show)
        except (RuntimeError, ImportError, OSError) as error:
            raise FindingError(_cut_off(launch, str(error) or repr(error), tested)) from None
        finally:
            clock.shorten(0)
