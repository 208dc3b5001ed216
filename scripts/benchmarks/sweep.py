"""Times the choices in gridkit/sparse/_ops/tiles.py on a GPU, and prints the best table."""

import argparse
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator

import scans
import timing
import torch
from torch import Tensor

from gridkit import sparse
from gridkit.sparse._ops import conv_plans, tiles

# The choices of each part are tried in every combination, and the parts one after another.
CHOICES: dict[str, dict[str, tuple[int, ...]]] = {
    "forward": {"forward_width": (32, 64, 128, 256), "forward_blocks": (1, 2, 4, 8)},
    "shares": {"forward_depth": (384, 512, 768)},
    "gradient": {"gradient_side": (32, 64, 128), "gradient_blocks": (1, 2, 3, 4)},
}


def _kernels(coords: Tensor, channels: int, part: str) -> Iterator[Callable[[], Tensor]]:
    """A 3x3x3 layer's kernel on the cloud, and on a coarse level of it that has few rows."""
    x = sparse.SparseTensor(torch.ones(len(coords), 1, device=coords.device), coords)
    for level in (x, sparse.SumPool(8)(x)):
        found = sparse.SumPool(3, 1)._link(level._sites, level._sites).map(sort_from=1)
        features = torch.randn(len(level.coords), channels, device=coords.device).half() / 8
        weight = torch.randn(27, channels, channels, device=coords.device).half()
        if part != "gradient":
            arguments = features, weight, None, *found, None, None, None
            yield functools.partial(torch.ops.gridkit.sparse_conv, *arguments)
        else:
            operator = torch.ops.gridkit.sparse_conv_weight_gradient
            pairs = torch.ops.gridkit.sparse_pairs(*found)
            yield functools.partial(operator, features, features, *found, 1, False, pairs)


def _seconds(kernel: Callable[[], Tensor], device: torch.device, repeats: int) -> float:
    """From a CUDA graph, as Python takes longer to launch a small kernel than it takes to run."""
    if device.type != "cuda":
        return timing.seconds(kernel, device, repeats)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(repeats):
            kernel()
    return timing.seconds(graph.replay, device) / repeats


def _table(channels: int, device: torch.device) -> dict[int, tiles.Tiles]:
    """The one that decides for such a layer on this device."""
    gpu = conv_plans.gpu_of(device) if device.type == "cuda" else conv_plans.EMULATED
    on_wgmma = tiles.suits_wgmma(channels, 2, gpu)
    return tiles.WGMMA_TABLE if on_wgmma else tiles.TABLE


def _choose(table: dict[int, tiles.Tiles], channels: int, row: tiles.Tiles) -> None:
    table[channels] = row
    tiles.forget_plans()


def best(clouds: list[Tensor], channels: int, part: str, repeats: int) -> tiles.Tiles:
    """Prints each choice's time, the geometric mean over the clouds and their levels."""
    kernels = [kernel for coords in clouds for kernel in _kernels(coords, channels, part)]
    table = _table(channels, clouds[0].device)
    expected, current, times = [kernel() for kernel in kernels], table[channels], {}
    try:
        for values in itertools.product(*CHOICES[part].values()):
            row = current._replace(**dict(zip(CHOICES[part], values, strict=True)))
            _choose(table, channels, row)
            if problem := timing.disagreement(expected, [kernel() for kernel in kernels]):
                raise SystemExit(f"{channels} channels with {row} {problem}")
            each = [_seconds(kernel, clouds[0].device, repeats) for kernel in kernels]
            times[row] = statistics.geometric_mean(each)
            mark = "  (current)" if row == current else ""
            print(
                f"{channels:4} channels, {part} {values}: {times[row] * 1e6:9.1f} us{mark}",
                flush=True,
            )
    finally:
        _choose(table, channels, current)
    return min(times, key=lambda row: times[row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    scans.add_argument(parser)
    parser.add_argument("--repeats", type=int, default=10, help="launches in each timed graph")
    args, device = parser.parse_args(), torch.device("cuda", 0)
    if args.repeats < 1:
        parser.error(f"--repeats must be 1 or more, found {args.repeats}")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU and a CUDA build of torch")
    clouds = [scan.coords().to(device) for scan in args.scans]
    for channels, part in itertools.product(tiles.TABLE, CHOICES):
        _choose(_table(channels, device), channels, best(clouds, channels, part, args.repeats))
    print(f"\n# The best on {torch.cuda.get_device_name(device)}")
    for name, table in {"TABLE": tiles.TABLE, "WGMMA_TABLE": tiles.WGMMA_TABLE}.items():
        rows = [f"    {channels}: Tiles{tuple(row)}," for channels, row in table.items()]
        print(f"{name} = {{", *rows, "}", sep="\n")


if __name__ == "__main__":
    main()
