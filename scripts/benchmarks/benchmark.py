"""Measures gridkit beside plain PyTorch and each peer that is installed."""

import argparse
import importlib.util
import json
import multiprocessing
import os
import re
import statistics
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

import scans
import timing
import torch
import workloads
from timing import BASELINE, OURS, Result

from gridkit.native import binaries


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = model[1] if model else "CPU"
    return f"{name}, {torch.get_num_threads()} threads, {binaries.cpu().BACKEND}"


def sgemm_gflops(device: torch.device) -> float:
    """The best of torch's and NumPy's, as each is slow on some processors."""
    matrix = torch.randn(3072, 3072, device=device)
    rivals = [matrix]
    if device.type == "cpu" and torch.get_num_threads() == len(os.sched_getaffinity(0)):
        rivals.append(matrix.numpy())  # type: ignore[arg-type]
    least = min(timing.seconds(lambda m=m: m @ m, device) for m in rivals for _ in range(4))  # type: ignore[misc]
    return 2 * 3072**3 / least / 1e9


def with_memory(args: argparse.Namespace, results: list[Result]) -> list[Result]:
    torch.set_num_threads(args.threads)
    works = (
        work for scan in args.scans for work in workloads.of_scan(scan, args.device, args.only)
    )
    for work, result in zip(works, results, strict=True):
        runs = timing.contenders(work, result.baseline_style)
        for name, found in result.contenders.items():
            runs[name]()
            found.peak_mb = timing.peak_mb(runs[name], args.device)
    return results


def summary(results: list[Result]) -> list[dict[str, object]]:
    """For each kind of work and contender, the geometric means of its shares of gridkit's cost."""
    groups = defaultdict(list)
    for result in results:
        for name, found in result.contenders.items():
            if name != OURS:
                groups[result.kind, name].append((found, result.contenders[OURS]))
    rows: list[dict[str, object]] = []
    for (kind, name), pairs in groups.items():
        ratios = [found.ratio for found, _ in pairs]
        memory = [
            a.peak_mb / b.peak_mb for a, b in pairs if a.peak_mb and b.peak_mb and b.peak_mb > 1
        ]
        rows.append(
            {
                "kind": kind,
                "contender": name,
                "time": statistics.geometric_mean(ratios),
                "range": [min(ratios), max(ratios)],
                "memory": statistics.geometric_mean(memory) if memory else None,
            }
        )
    return rows


def print_result(result: Result) -> None:
    parts = [f"{result.kind:<22}{result.detail:<22}{result.contenders[OURS].ms:9.2f} ms"]
    parts.append(f"{result.gflops:6.0f} GFLOP/s" if result.gflops else " " * 14)
    for name, found in result.contenders.items():
        if name != OURS:
            parts.append(
                f"{name} {found.ratio:.2f} ({found.quartiles[0]:.2f}-{found.quartiles[1]:.2f})"
            )
    print(
        *parts, *(f"[{name} {why}]" for name, why in result.left_out.items()), sep="  ", flush=True
    )
    for name, found in result.contenders.items():
        if found.launches:
            busy = f"busy for {found.busy_ms:.2f}, in {found.launches:,} launches"
            print(f"{'':4}{name:<37}{found.ms:9.2f} ms, {busy}")


def plot(results: list[Result], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 4.5), layout="constrained")
    axes = figure.subplots()
    shown = [
        r for r in results if BASELINE in r.contenders and r.kind != workloads.KINDS["chamfer"]
    ]
    kinds, names = (list(dict.fromkeys(getattr(r, key) for r in shown)) for key in ("kind", "scan"))
    for number, scan in enumerate(names):
        own = [r for r in shown if r.scan == scan]
        # Within a kind, the widths go from left to right.
        places = [
            kinds.index(r.kind) + 0.17 * (same.index(r) - (len(same) - 1) / 2) + 0.04 * number
            for r in own
            for same in [[other for other in own if other.kind == r.kind]]
        ]
        found = [r.contenders[BASELINE] for r in own]
        spread = [[abs(t.quartiles[side] - t.ratio) for t in found] for side in (0, 1)]
        axes.errorbar(places, [t.ratio for t in found], spread, fmt="o", markersize=4, label=scan)
    axes.axhline(1, color="grey", linewidth=1)
    axes.set_xticks(
        range(len(kinds)), [kind.replace(", ", ",\n").replace(" and ", " and\n") for kind in kinds]
    )
    axes.set(
        title=machine, ylabel="Speed-up over plain PyTorch (median, quartiles)", ylim=(0, None)
    )
    axes.grid(axis="y", alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    scans.add_argument(parser)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15, help="a third as many for slow work")
    parser.add_argument("--only", default=",".join(workloads.KINDS), help="some of %(default)s")
    parser.add_argument("--no-memory", action="store_true", help="skip the pass for peak memory")
    parser.add_argument("--json", type=Path, help="also save the results here")
    parser.add_argument("--plot", type=Path, help="also draw them here (needs matplotlib)")
    args = parser.parse_args()
    args.only = args.only.replace(",", " ").split()
    if not args.only or set(args.only) - set(workloads.KINDS):
        parser.error(f"--only expects some of {', '.join(workloads.KINDS)}, found {args.only}")
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch")
    if args.rounds < 2 or args.threads < 1:
        parser.error("--rounds must be 2 or more, and --threads 1 or more")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib. Run: pip install matplotlib")
    for path in filter(None, (args.json, args.plot)):
        if not path.parent.is_dir():
            parser.error(f"expected a folder for {path}, found none")
    return args


def main() -> None:
    args = _arguments()
    torch.set_num_threads(args.threads)
    machine, rate = f"{hardware(args.device)}, torch {torch.__version__}", sgemm_gflops(args.device)
    print(f"{machine}. Large sgemm: {rate:.0f} GFLOP/s.")
    print("gridkit's time, and each other's over it (with quartiles).")
    results = []
    for scan in args.scans:
        print(f"\n{scan.name}, {len(scan.coords()):,} voxels")
        for work in workloads.of_scan(scan, args.device, args.only):
            results.append(timing.race(work, scan.name, args.device, args.rounds))
            print_result(results[-1])
    if not args.no_memory:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            results = fresh.submit(with_memory, args, results).result()

    rows = summary(results)
    print(f"\n{'Geometric means, over gridkit':<42}{'time':>6}  {'range':<16}peak memory")
    for row in rows:
        span = "{:.2f} to {:.2f}".format(*row["range"])  # type: ignore[misc]
        memory = f"{row['memory']:.2f}" if row["memory"] else ""
        print(f"{row['kind']:<24}{row['contender']:<18}{row['time']:6.2f}  {span:<16}{memory}")
    if args.json:
        report = {"schema": 1, "machine": machine, "sgemm_gflops": rate, "summary": rows}
        args.json.write_text(json.dumps(report | {"results": list(map(asdict, results))}, indent=1))
    if args.plot:
        plot(results, machine, args.plot)


if __name__ == "__main__":
    main()
