"""Measures gridkit beside plain PyTorch, on the given scans or on a cloud of its own."""

import argparse
import json
import re
import statistics
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import baselines
import numpy as np
import torch
from timing import Contender, Result, race
from torch import Tensor

import gridkit
from gridkit import sparse
from gridkit.native import binaries


@dataclass(frozen=True)
class Scan:
    path: Path | None = None
    voxel: float | None = None

    @staticmethod
    def parse(text: str) -> "Scan":
        path, voxel = (text, "") if Path(text).is_file() else text.rpartition(":")[::2]
        if not Path(path).is_file():
            raise argparse.ArgumentTypeError(f"expected a .npy file, found nothing at {text}")
        return Scan(Path(path), float(voxel) if voxel else None)

    @property
    def name(self) -> str:
        return self.path.stem if self.path else "ball"


def default_voxel(cloud: Tensor) -> float:
    """The smallest of some usual sizes at which a voxel has 4 neighbours on average."""
    for size in (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5):
        if sparse.SumPool(3, 1)(sparse.voxelize(cloud, size)[0]).features.mean() >= 5:
            break
    return size


def load(path: Path | None) -> Tensor:
    if path is None:  # The surface of a ball, as scans are surfaces.
        return torch.nn.functional.normalize(torch.randn(100_000, 3), dim=1)
    return torch.from_numpy(np.load(path)[:, :3]).float()


def gridding(scan: str, cloud: Tensor, rounds: int) -> Result:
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
    return race(work, scan, both_ways(gridkit.gridding), both_ways(baselines.gridding), rounds)


def convolution(scan: str, x: sparse.SparseTensor, channels: int, rounds: int) -> Result:
    layer = sparse.Conv3d(channels, channels, 3, device=x.device, dtype=x.dtype).requires_grad_(
        False
    )
    x = x.with_features(torch.randn(len(x.coords), channels, device=x.device, dtype=x.dtype))
    pairs = baselines.pairs(x.coords, layer.offsets)
    return race(
        f"3x3x3 forward, {channels} channels",
        scan,
        lambda: [layer(x).features],
        lambda: [baselines.convolve(x.features, layer.weight, pairs)],
        rounds,
    )


def measure(scan: Scan, device: torch.device, rounds: int) -> Iterator[Result]:
    cloud = load(scan.path).to(device)
    yield gridding(scan.name, cloud, rounds)
    x = sparse.voxelize(cloud, scan.voxel or default_voxel(cloud))[0]
    for channels in (16, 32, 64, 128):
        yield convolution(
            scan.name, x.to(torch.float16 if cloud.is_cuda else torch.float32), channels, rounds
        )


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = model[1] if model else "CPU"
    return f"{name}, {torch.get_num_threads()} threads, {binaries.cpu().BACKEND}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", nargs="*", type=Scan.parse, metavar="SCAN.npy[:VOXEL]")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--json", type=Path, help="also save the results here")
    args = parser.parse_args()
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch")
    if args.rounds < 2:
        parser.error("--rounds must be 2 or more")
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)

    machine = f"{hardware(args.device)}, torch {torch.__version__}"
    print(f"{machine}\n{'work':<36}{'scan':<16}{'gridkit':>10}{'PyTorch':>11}  ratio (quartiles)")
    results = []
    for scan in args.scans or [Scan()]:
        for r in measure(scan, args.device, args.rounds):
            times = f"{r.gridkit_ms:7.2f} ms{r.baseline_ms:8.2f} ms"
            spread = f"({r.quartiles[0]:.1f} to {r.quartiles[1]:.1f})"
            print(f"{r.work:<36}{r.scan:<16}{times}{r.ratio:7.1f} {spread}", flush=True)
            results.append(asdict(r))
    mean = statistics.geometric_mean(r["ratio"] for r in results if "3x3x3" in r["work"])
    print(f"3x3x3 forward with the map cached, geometric mean of the ratios: {mean:.1f}")
    if args.json:
        args.json.write_text(json.dumps({"schema": 1, "machine": machine, "results": results}))


if __name__ == "__main__":
    main()
