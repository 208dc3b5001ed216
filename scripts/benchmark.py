"""Measures gridkit beside plain PyTorch, on the given scans or on a cloud of its own."""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

import baselines
import numpy as np
import torch
from timing import Contender, Result, race
from torch import Tensor

import gridkit
from gridkit.native import binaries


def load(path: Path | None) -> Tensor:
    if path is None:  # The surface of a ball, as scans are surfaces.
        return torch.nn.functional.normalize(torch.randn(100_000, 3), dim=1)
    return torch.from_numpy(np.load(path)[:, :3]).float()


def gridding(scan: str, cloud: Tensor, rounds: int) -> Iterator[Result]:
    low, high = cloud.aminmax(dim=0)
    unit = (cloud - (low + high) / 2) / (high - low).max() * 1.9
    points = unit[torch.randint(len(unit), (16, 16_384))].requires_grad_()
    gradient = torch.randn(16, 64, 64, 64, device=cloud.device)

    def both_ways(function: Callable[[Tensor, int], Tensor]) -> Contender:
        def run() -> tuple[Tensor, ...]:
            grid = function(points, 64)
            return grid, *torch.autograd.grad(grid, points, gradient)

        return run

    work = "gridding, forward and backward"
    yield race(work, scan, both_ways(gridkit.gridding), both_ways(baselines.gridding), rounds)


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = model[1] if model else "CPU"
    return f"{name}, {torch.get_num_threads()} threads, {binaries.cpu().BACKEND}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", nargs="*", type=Path, help=".npy files of shape [N, 3]")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--json", type=Path, help="also save the results here")
    args = parser.parse_args()
    if missing := [str(path) for path in args.scans if not path.is_file()]:
        parser.error(f"expected .npy files, found nothing at {', '.join(missing)}")
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch")
    if args.rounds < 2:
        parser.error("--rounds must be 2 or more")
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)

    machine = f"{hardware(args.device)}, torch {torch.__version__}"
    print(f"{machine}\n{'work':<36}{'scan':<16}{'gridkit':>10}{'PyTorch':>11}  ratio (quartiles)")
    results = []
    for path in args.scans or [None]:
        scan, cloud = path.stem if path else "ball", load(path).to(args.device)
        for r in gridding(scan, cloud, args.rounds):
            times = f"{r.gridkit_ms:7.2f} ms{r.baseline_ms:8.2f} ms"
            spread = f"({r.quartiles[0]:.1f} to {r.quartiles[1]:.1f})"
            print(f"{r.work:<36}{r.scan:<16}{times}{r.ratio:7.1f} {spread}", flush=True)
            results.append(asdict(r))
    if args.json:
        args.json.write_text(json.dumps({"schema": 1, "machine": machine, "results": results}))


if __name__ == "__main__":
    main()
