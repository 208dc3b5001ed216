"""What a rank's child processes do."""

import functools
from collections.abc import Callable
from datetime import timedelta

from gridkit.base import child
from gridkit.base.findings import Code, Finding, UsageError
from gridkit.build.check.report import SelfTestReport
from gridkit.selftest import through_torch
from gridkit.selftest.cluster.launch import Launch
from gridkit.selftest.cluster.statuses import RankStatus, SumOutcome
from gridkit.system.machine import driver
from gridkit.system.machine.gpus import Machine

_ELEMENTS = 2**20


def _cut_short(ending: child.Ending, what: str) -> Finding:
    fix = "Check the node with nvidia-smi and dmesg, or take it out of the job."
    if ending.hung:
        fix += " If it is only slow, raise --timeout."
        return Finding.error(Code.HUNG, what, f"hung at: {ending.step}.", fix)
    message = f"{ending.outcome.ending} at: {ending.step}.{ending.last_words}"
    return Finding.error(Code.CRASHED, what, message, fix)


def _test(
    thorough: bool, require_gpu: bool, local_rank: int | None, tell: child.Tell
) -> SelfTestReport:
    try:
        tell("asking the driver", None)
        report = SelfTestReport(driver.detect(), require_gpu=require_gpu, local_rank=local_rank)
        tell("loading torch and the kernels", report)
        return through_torch.fill(report, thorough, lambda step, *_: tell(step, report))
    except UsageError as error:
        return SelfTestReport(Machine(), problems=list(error.findings))


def run_kernels(
    thorough: bool,
    require_gpu: bool,
    local_rank: int | None,
    seconds: float,
    stop: Callable[[], bool] | None = None,
) -> tuple[SelfTestReport, RankStatus]:
    """The report as far as it got, and how it ended."""
    work = functools.partial(_test, thorough, require_gpu, local_rank)
    ending = child.run(work, seconds, stop)
    report = ending.value or SelfTestReport(Machine())
    if ending.finished:
        return report, RankStatus.FAILED if report.errors else RankStatus.OK
    report.cut_short = _cut_short(ending, "the self-test")
    return report, RankStatus.HUNG if ending.hung else RankStatus.CRASHED


def _reduce(
    launch: Launch, prefix: str, gpu: int | None, seconds: float, tell: child.Tell
) -> tuple[SumOutcome, str]:
    """Returns the outcome, and what went wrong."""
    import torch
    import torch.distributed as dist

    backend = "gloo" if gpu is None else "nccl"
    limit = timedelta(seconds=seconds)
    device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
    try:
        tell(f"connecting over {backend}", None)
        if gpu is not None:
            torch.cuda.set_device(device)
        store = dist.PrefixStore(prefix, dist.TCPStore(launch.address, launch.port, timeout=limit))
        dist.init_process_group(
            backend, store=store, rank=launch.rank, world_size=launch.ranks, timeout=limit
        )
        tell(f"reducing over {backend}", None)
        # Integers, and others on each rank, so that the sum is exact and a lost share shows.
        pattern = torch.arange(_ELEMENTS, device=device) % 1009 + 1
        values = pattern * (launch.rank + 1)
        dist.all_reduce(values)
        expected = pattern * sum(range(1, launch.ranks + 1))
        wrong = int((values != expected).sum())
        dist.barrier()  # No rank leaves while another still reads from it.
    except RuntimeError as error:
        on_one_line = " ".join(str(error).split())
        return SumOutcome.BROKEN, f"failed over {backend}: {on_one_line[:300]}"
    if wrong:
        return SumOutcome.WRONG, f"gave {wrong:,} wrong sums of {_ELEMENTS:,} over {backend}."
    return SumOutcome.OK, ""


def run_all_reduce(
    launch: Launch, prefix: str, gpu: int | None, seconds: float, stop: Callable[[], bool]
) -> tuple[SumOutcome, Finding | None]:
    work = functools.partial(_reduce, launch, prefix, gpu, seconds)
    ending = child.run(work, seconds, stop)
    if ending.finished:
        outcome, message = ending.value
    else:
        outcome = SumOutcome.HUNG if ending.hung else SumOutcome.BROKEN
        message = _cut_short(ending, "the all-reduce").message
    if outcome == SumOutcome.OK:
        return outcome, None
    fix = "Run again with NCCL_DEBUG=INFO and NCCL_DEBUG_FILE set, and check the network that "
    fix += "NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME names."
    return outcome, Finding.error(Code.ALL_REDUCE, "the all-reduce", message, fix)
