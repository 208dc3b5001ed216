"""Times two installations of gridkit in alternation, from the points of a scan to the result.

Each runs in a process of its own, and only one of them works at a time. Both run this checkout's
workloads, which use only the public interface.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import networks
import numpy as np
import scans
import timing
import torch
from numpy.typing import NDArray
from torch import Tensor

import gridkit
from gridkit import sparse

KINDS = {
    "step": "U-Net step",
    "bfloat16": "U-Net step, bfloat16",
    "inference": "U-Net inference",
    "map": "map and 4 channels",
}
# How far the two results may differ, as a share of their norm.
_AGREEMENT = {"step": 1e-3, "bfloat16": 0.1, "inference": 1e-3, "map": 1e-5}
_LEAST_SECONDS = 0.1  # Shorter work is repeated within a round.

_run: Callable[[], Tensor]  # In a worker, what it is measuring.


def workload(kind: str, scan: scans.Scan) -> Callable[[], Tensor]:
    """Every call voxelises the points and builds the maps anew."""
    points, voxel = scan.points(), scan.voxel_size()
    seeded = torch.Generator().manual_seed(0)
    features = torch.randn(len(points), 4 if kind == "map" else 3, generator=seeded)

    def voxels() -> sparse.SparseTensor:
        return sparse.voxelize(points, voxel, features)[0]

    if kind == "map":
        layer = networks.native().same(torch.randn(27, 4, 4, generator=seeded), 0)
        layer.requires_grad_(False)
        return lambda: layer(voxels()).features

    network = networks.UNet(networks.native_with_own_norm()).train(kind != "inference")
    labels = torch.randint(20, [len(voxels().coords)], generator=seeded)

    def scores() -> Tensor:
        x = voxels()
        out: Tensor = network(x.features, x.coords)
        return out

    def step() -> Tensor:
        """The optimiser would add the same to each."""
        with torch.autocast("cpu", torch.bfloat16, enabled=kind == "bfloat16"):
            out = scores()
            loss = torch.nn.functional.cross_entropy(out, labels)
        torch.autograd.grad(loss, list(network.parameters()))
        return out.detach()

    return torch.no_grad()(scores) if kind == "inference" else step


def _location() -> Path:
    return Path(gridkit.__file__).parents[1]


def _prepare(kind: str, scan: scans.Scan, threads: int) -> NDArray[np.float32]:
    global _run
    torch.set_num_threads(threads)
    _run = workload(kind, scan)
    return _run().float().numpy()


def _seconds() -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _LEAST_SECONDS:
        _run()
        calls += 1
    return elapsed / calls


def _peak_mb() -> float | None:
    return timing.peak_mb(lambda: [_run()], torch.device("cpu"))


def _worker(folder: Path) -> ProcessPoolExecutor:
    """A process that imports gridkit from the folder."""
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    # A spawned process starts with its parent's sys.path.
    sys.path.insert(0, str(folder))
    found = worker.submit(_location).result()
    del sys.path[0]
    if found != folder:
        raise SystemExit(f"expected gridkit from {folder}, found it in {found}")
    return worker


def _times(
    workers: list[ProcessPoolExecutor], kind: str, scan: scans.Scan, args: argparse.Namespace
) -> str:
    old, new = (worker.submit(_prepare, kind, scan, args.threads).result() for worker in workers)
    # Two versions may number the voxels differently, so each column is sorted.
    error = np.linalg.norm(np.sort(new, 0) - np.sort(old, 0)) / np.linalg.norm(old)
    if not error < _AGREEMENT[kind]:
        raise SystemExit(f"{KINDS[kind]}: the results differ by {error:.2g} of their norm")
    rounds = [[worker.submit(_seconds).result() for worker in workers] for _ in range(args.rounds)]
    before, after = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
    ratios = [before / after for before, after in rounds]
    return (
        f"{before:7.1f} ms to {after:7.1f} ms, {statistics.median(ratios):.2f} times as fast "
        f"({min(ratios):.2f} to {max(ratios):.2f})"
    )


def _peaks(workers: list[ProcessPoolExecutor], kind: str, scan: scans.Scan, threads: int) -> str:
    peaks = []
    for worker in workers:
        worker.submit(_prepare, kind, scan, threads).result()
        peaks.append(worker.submit(_peak_mb).result())
    before, after = peaks
    if not before or not after:
        return "peak memory unknown"
    return f"{before:7.1f} MB to {after:7.1f} MB, {after / before:.2f} times the peak memory"


def _installation(text: str) -> Path:
    folder = Path(text).resolve()
    if not all((folder / package).is_dir() for package in ("gridkit", "_gridkit_native")):
        raise argparse.ArgumentTypeError(
            f"expected a folder that holds gridkit and _gridkit_native, found {text}. "
            "Make one with: pip install --no-deps --target FOLDER CHECKOUT"
        )
    return folder


def _kinds(text: str) -> list[str]:
    if not set(text.split(",")) <= set(KINDS):
        raise argparse.ArgumentTypeError(f"expected some of {','.join(KINDS)}, found {text}")
    return text.split(",")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, found {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=_installation, help="a folder in which gridkit is installed")
    parser.add_argument("new", type=_installation, help="another")
    scans.add_argument(parser)
    parser.add_argument("--only", type=_kinds, default=list(KINDS), help=",".join(KINDS))
    parser.add_argument("--rounds", type=_positive, default=9)
    parser.add_argument("--threads", type=_positive, default=torch.get_num_threads())
    parser.add_argument("--no-memory", action="store_true", help="leave peak memory out")
    args = parser.parse_args()
    cases = [(kind, scan) for scan in args.scans for kind in args.only]
    with _worker(args.old) as old, _worker(args.new) as new:
        for kind, scan in cases:
            print(
                f"{scan.name:24}{KINDS[kind]:22}{_times([old, new], kind, scan, args)}", flush=True
            )
        # Last, as measuring memory changes malloc.
        for kind, scan in [] if args.no_memory else cases:
            print(
                f"{scan.name:24}{KINDS[kind]:22}{_peaks([old, new], kind, scan, args.threads)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
