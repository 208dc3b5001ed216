"""What a rank's child processes do."""

import functools
from collections.abc import Callable
from datetime import timedelta

from gridkit.errors import Code, Finding, UsageError
from gridkit.selftest import through_torch
from gridkit.selftest.cluster import child
from gridkit.selftest.cluster.launch import Launch
from gridkit.selftest.report import Report
from gridkit.toolchain import driver
from gridkit.toolchain.machine import Machine

_ELEMENTS = 2**20


def _test(thorough: bool, require_gpu: bool, local_rank: int | None, tell: child.Tell) -> Report:
    tell("asking the driver", None)
    report = Report(driver.detect(), require_gpu=require_gpu, local_rank=local_rank)
    tell("loading torch and the kernels", report)
    return through_torch.fill(report, thorough, lambda step, *_: tell(step, report))


def run_kernels(
    thorough: bool,
    require_gpu: bool,
    local_rank: int | None,
    seconds: float,
    stop: Callable[[], bool] | None = None,
) -> tuple[Report, str]:
    """The report as far as it got, and "ok", "failed", "crashed" or "hung"."""
    work = functools.partial(_test, thorough, require_gpu, local_rank)
    ending = child.run(work, "the self-test", seconds, stop)
    report = ending.value if isinstance(ending.value, Report) else Report(Machine())
    report.cut_short = ending.cause
    if isinstance(ending.value, UsageError):
        report.problems += ending.value.findings
    return report, ending.status if ending.cause else "failed" if report.errors else "ok"


def _reduce(
    launch: Launch, prefix: str, gpu: int | None, seconds: float, tell: child.Tell
) -> tuple[str, str]:
    """Returns the outcome, and what went wrong."""
    import torch
    import torch.distributed as dist

    backend, limit = "gloo" if gpu is None else "nccl", timedelta(seconds=seconds)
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
        wrong = int((values != pattern * (launch.ranks * (launch.ranks + 1) // 2)).sum())
        dist.barrier()  # No rank leaves while another still reads from it.
    except RuntimeError as error:
        return "broken", f"failed over {backend}: {' '.join(str(error).split())[:300]}"
    return (
        ("wrong", f"gave {wrong:,} wrong sums of {_ELEMENTS:,} over {backend}.")
        if wrong
        else ("ok", "")
    )


def run_all_reduce(
    launch: Launch, prefix: str, gpu: int | None, seconds: float, stop: Callable[[], bool]
) -> tuple[str, Finding | None]:
    """The outcome is "ok", "wrong", "broken" or "hung"."""
    work = functools.partial(_reduce, launch, prefix, gpu, seconds)
    ending = child.run(work, "the all-reduce", seconds, stop)
    cut = "hung" if ending.status == "hung" else "broken"
    outcome, message = (cut, ending.cause.message) if ending.cause else ending.value
    fix = "Run again with NCCL_DEBUG=INFO and NCCL_DEBUG_FILE set, and check the network that "
    fix += "NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME names."
    return outcome, Finding.error(
        Code.ALL_REDUCE, "the all-reduce", message, fix
    ) if message else None
