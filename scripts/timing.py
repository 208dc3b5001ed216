"""Times contenders in turn in one process, once they are seen to agree."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Contender = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class Result:
    work: str
    scan: str
    gridkit_ms: float
    baseline_ms: float
    ratio: float  # The median over rounds of the baseline's time over gridkit's.
    quartiles: tuple[float, float]


def _seconds(contender: Contender, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    # Or each would pay for the caches and the heap that the other left behind.
    contender()
    wait()
    start = time.perf_counter()
    contender()
    wait()
    return time.perf_counter() - start


def _check_agreement(work: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    for found, expected in zip(ours, theirs, strict=True):
        error = float((found - expected).abs().max() / expected.abs().max())
        if not error < max(1e-4, 8 * torch.finfo(found.dtype).eps):
            raise SystemExit(f"{work}: gridkit and the baseline differ by {error:.2g}")


def race(work: str, scan: str, ours: Contender, baseline: Contender, rounds: int) -> Result:
    first = [result.detach() for result in ours()]
    _check_agreement(work, first, [result.detach() for result in baseline()])
    device = first[0].device
    del first
    times = [(_seconds(ours, device), _seconds(baseline, device)) for _ in range(rounds)]
    low, middle, high = statistics.quantiles([slow / fast for fast, slow in times], n=4)
    fast, slow = (statistics.median(column) * 1e3 for column in zip(*times, strict=True))
    return Result(work, scan, fast, slow, middle, (low, high))
