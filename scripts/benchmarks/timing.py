"""Times contenders in turn in one process, once they are seen to agree."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Run = Callable[[], Sequence[Tensor]]
OURS, BASELINE = "gridkit", "PyTorch"
_M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class Work:
    kind: str
    detail: str
    ours: Run
    baselines: Sequence[Run] = ()  # The fastest of them counts.
    others: dict[str, Run] = field(default_factory=dict)
    flops: int = 0
    slack: float = 1  # Widens the agreement, for many layers in a row.
    larger: Run | None = None  # The same on ten times the voxels.
    # False for the drop-ins, which order their rows as their libraries do. The tests compare those.
    are_alike: bool = True


@dataclass
class Timing:
    ms: float
    ratio: float  # The median over rounds of this time over gridkit's.
    quartiles: tuple[float, float]
    peak_mb: float | None = None
    busy_ms: float | None = None  # For which a GPU worked.
    launches: int | None = None  # Of kernels, memsets and copies.


@dataclass
class Result:
    kind: str
    detail: str
    scan: str
    contenders: dict[str, Timing]
    left_out: dict[str, str]  # Peers that failed or disagreed, and how.
    baseline_style: int
    gflops: float | None


def seconds(run: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    def wait() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    # Or each would pay for the caches and the heap that the other left behind.
    run()
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    wait()
    return (time.perf_counter() - start) / repeats


def activity(run: Callable[[], object], device: torch.device) -> dict[str, Any]:
    """The fields of a Timing that only a GPU has. A profile slows the host, so it runs apart."""
    wanted = torch.profiler.ProfilerActivity.CUDA
    if device.type != "cuda" or wanted not in torch.profiler.supported_activities():
        return {}
    with torch.profiler.profile(activities=[wanted]) as profile:
        run()
        torch.cuda.synchronize(device)
    on_gpu = [e for e in profile.events() if e.device_type.name == "CUDA"]
    return {
        "busy_ms": sum(e.time_range.elapsed_us() for e in on_gpu) / 1e3,
        "launches": len(on_gpu),
    }


def disagreement(ours: Sequence[Tensor], theirs: Sequence[Tensor], slack: float = 1) -> str | None:
    for expected, found in zip(ours, theirs, strict=True):
        error = float(
            (found.detach() - expected.detach()).abs().max() / expected.detach().abs().max()
        )
        if not error < min(0.2, slack * max(1e-4, 8 * torch.finfo(found.dtype).eps)):
            return f"differs from gridkit by {error:.2g} of the largest value"
    return None


def contenders(work: Work, style: int) -> dict[str, Run]:
    baseline = {BASELINE: work.baselines[style]} if work.baselines else {}
    return {
        OURS: work.ours,
        **baseline,
        **work.others,
        **({"10x": work.larger} if work.larger else {}),
    }


def _fastest(
    runs: Sequence[Callable[[], object]], device: torch.device, repeats: int, trials: int
) -> int:
    """Its index. With no choice, nothing is timed."""
    if len(runs) < 2:
        return 0
    rows = [[seconds(run, device, repeats) for run in runs] for _ in range(trials)]
    best = [min(times) for times in zip(*rows, strict=True)]
    return best.index(min(best))


def race(work: Work, scan: str, device: torch.device, rounds: int) -> Result:
    expected, left_out = [result.detach().clone() for result in work.ours()], {}
    for baseline in work.baselines:
        if problem := disagreement(expected, baseline(), work.slack):
            raise SystemExit(f"{work.kind}, {work.detail}: the baseline {problem}")
    for name, run in work.others.items() if work.are_alike else ():
        try:
            problem = disagreement(expected, run(), work.slack)
        except Exception as error:  # Another library may raise anything.
            problem = f"failed: {str(error).strip().partition(chr(10))[0][:120]}"
        if problem:
            left_out[name] = problem
    del expected
    once = seconds(work.ours, device)
    repeats, is_slow = max(1, int(0.002 / once)), once > 0.2
    if is_slow:
        rounds = max(2, rounds // 3)
    style = _fastest(work.baselines, device, repeats, trials=1 if is_slow else 3)
    runs = {name: run for name, run in contenders(work, style).items() if name not in left_out}
    table = [
        {name: seconds(run, device, repeats) for name, run in runs.items()} for _ in range(rounds)
    ]
    timings = {}
    for name in runs:
        ratios = [row[name] / row[OURS] for row in table]
        low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
        timings[name] = Timing(
            statistics.median(row[name] for row in table) * 1e3,
            middle,
            (low, high),
            **activity(runs[name], device),
        )
    gflops = work.flops / timings[OURS].ms / 1e6 if work.flops else None
    return Result(work.kind, work.detail, scan, timings, left_out, style, gflops)


def _status_mb(name: str) -> float:
    found = re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def peak_mb(run: Run, device: torch.device) -> float | None:
    """Beyond what was in use before. On the CPU it changes malloc, so time nothing afterwards."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        held = torch.cuda.memory_allocated(device)
        run()
        return (torch.cuda.max_memory_allocated(device) - held) / 1e6
    # With every large block in a mapping of its own, the resident size is what is in use.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**16)
    libc.malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    before = _status_mb("VmRSS")
    run()
    return _status_mb("VmHWM") - before
