"""Measures exported models in ONNX Runtime, beside gridkit and plain PyTorch on the CPU."""

import argparse
import functools
import os
import time
from collections.abc import Callable, Iterator

import baselines
import networks
import onnxruntime
import scans
import timing
import torch
from benchmark import hardware
from timing import BASELINE, OURS, Run, Work
from torch import Tensor, nn

from gridkit import sparse

RUNTIME = "ONNX Runtime"
CHANNELS = (16, 32, 64, 128)


class Convolution(nn.Module):
    """One 3x3x3 layer, which builds its map."""

    def __init__(self, channels: int, layers: networks.Layers) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.conv = layers, layers.same(torch.randn(27, channels, channels), 0)

    def forward(self, features: Tensor, coords: Tensor) -> Tensor:
        return self.layers.features(self.conv(self.layers.tensor(features, coords)))


class ThereAndBack(nn.Module):
    def __init__(self, voxel: float) -> None:
        super().__init__()
        self.voxel = voxel

    def forward(self, points: Tensor) -> Tensor:
        x, _ = sparse.voxelize(points, self.voxel, points)
        return sparse.devoxelize(x, points, self.voxel, mode="trilinear")


def eagerly(model: nn.Module, *inputs: Tensor) -> Run:
    model.eval()
    return lambda: [model(*inputs)]


def exported(model: nn.Module, threads: int, *inputs: Tensor) -> Run:
    """From the first hundred rows, so that the file has never seen the size that is timed."""
    examples = tuple(each[:100].clone() for each in inputs)
    shapes = [{0: torch.export.Dim.DYNAMIC}] * len(inputs)
    program = torch.onnx.export(model.eval(), examples, dynamic_shapes=shapes, verbose=False)
    assert program is not None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Or its idle threads would take the cores from the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    given = {own.name: each.numpy() for own, each in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: [torch.from_numpy(result) for result in session.run(None, given)]


def works(scan: scans.Scan, threads: int) -> Iterator[Work]:
    coords, points = scan.coords(), scan.points()

    def on_sites(kind: str, make: Callable[[networks.Layers], nn.Module], channels: int) -> Work:
        inputs = torch.randn(len(coords), channels), coords
        plain = [eagerly(make(networks.plain(style)), *inputs) for style in baselines.STYLES]
        model, start = make(networks.native_with_own_norm()), time.perf_counter()
        others = {RUNTIME: exported(model, threads, *inputs)}
        detail = f"exported and loaded in {time.perf_counter() - start:.0f} s"
        return Work(kind, detail, eagerly(model, *inputs), plain, others)

    for channels in CHANNELS:
        yield on_sites(
            f"3x3x3, {channels} channels", functools.partial(Convolution, channels), channels
        )
    yield on_sites("U-Net", networks.UNet, 3)
    model = ThereAndBack(scan.voxel_size())
    others = {RUNTIME: exported(model, threads, points)}
    yield Work("voxelize, devoxelize", "", eagerly(model, points), others=others)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    scans.add_argument(parser)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15, help="a third as many for slow work")
    args = parser.parse_args()
    if args.rounds < 2 or args.threads < 1:
        parser.error("--rounds must be 2 or more, and --threads 1 or more")
    torch.set_num_threads(args.threads)
    cpu, names = torch.device("cpu"), (OURS, RUNTIME, BASELINE)
    print(f"{hardware(cpu)}, torch {torch.__version__}, {RUNTIME} {onnxruntime.__version__}")
    for scan in args.scans:
        print(f"\n{scan.name}, {len(scan.coords()):,} voxels. Medians in ms.")
        print(" " * 22, *(f"{name:>13}" for name in names))
        for work in works(scan, args.threads):
            result = timing.race(work, scan.name, cpu, args.rounds)
            if result.left_out:
                raise SystemExit(f"{work.kind}: {RUNTIME} {result.left_out[RUNTIME]}")
            found = map(result.contenders.get, names)
            cells = (f"{each.ms:13.1f}" if each else " " * 13 for each in found)
            print(f"{work.kind:<22}", *cells, "", work.detail, flush=True)
    print(f"\nThe machine's load over the last minute: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
