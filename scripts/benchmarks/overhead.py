"""Times what a convolution layer costs the host, beside nn.Linear.

Two voxels leave the kernels almost nothing to do, and the layer's map is cached. So the time is
that of Python and torch around the kernels, which a GPU waits for whenever a layer is small.
"""

import argparse
import importlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gridkit import compat, sparse

CALLS = 20  # In one timed run. It is short, so that some runs meet no other process.
KINDS = "3x3x3", "strided", "transposed"


class Case(NamedTuple):
    name: str
    beside: str  # The case by whose time this one's is divided.
    layer: nn.Module
    features: Tensor
    forward: Callable[[], Tensor]


def cases(channels: int, bias: bool, device: torch.device) -> list[Case]:
    compat.install()
    spconv = importlib.import_module("spconv.pytorch")
    minkowski = importlib.import_module("MinkowskiEngine")
    features = torch.randn(2, channels, device=device, requires_grad=True)
    coords = torch.tensor([[0, 1, 1, 1], [0, 1, 1, 2]], dtype=torch.int32, device=device)
    sizes = channels, channels

    def case(name: str, beside: str, layer: nn.Module, x: Any) -> Case:
        layer.to(device)
        if isinstance(x, Tensor):
            return Case(name, beside, layer, x, lambda: layer(x))
        return Case(name, beside, layer, x.features, lambda: layer(x).features)

    def family(library: str, x: Any, layers: list[nn.Module]) -> list[Case]:
        """A layer that keeps the sites, one of stride 2, and one that undoes that."""
        with torch.no_grad():
            coarse = layers[1].to(device)(x)
        coarse.features.requires_grad_()
        found = []
        for kind, layer, given in zip(KINDS, layers, (x, x, coarse), strict=True):
            beside = "nn.Linear" if library == "gridkit" else f"gridkit {kind}"
            found.append(case(f"{library} {kind}", beside, layer, given))
        return found

    ours: list[nn.Module] = [
        sparse.Conv3d(*sizes, 3, bias=bias),
        sparse.Conv3d(*sizes, 2, 2, bias=bias),
        sparse.ConvTranspose3d(*sizes, 2, 2, bias=bias),
    ]
    spconvs = [
        spconv.SubMConv3d(*sizes, 3, bias=bias, indice_key="same"),
        spconv.SparseConv3d(*sizes, 2, 2, bias=bias, indice_key="down"),
        spconv.SparseInverseConv3d(*sizes, 2, bias=bias, indice_key="down"),
    ]
    minkowskis = [
        minkowski.MinkowskiConvolution(*sizes, 3, bias=bias, dimension=3),
        minkowski.MinkowskiConvolution(*sizes, 2, 2, bias=bias, dimension=3),
        minkowski.MinkowskiConvolutionTranspose(*sizes, 2, 2, bias=bias, dimension=3),
    ]
    return [
        case("nn.Linear", "nn.Linear", nn.Linear(*sizes), features),
        *family("gridkit", sparse.SparseTensor(features, coords), ours),
        *family("spconv", spconv.SparseConvTensor(features, coords, [4, 4, 4], 1), spconvs),
        *family("MinkowskiEngine", minkowski.SparseTensor(features, coords), minkowskis),
    ]


def passes(case: Case) -> dict[str, Callable[[], object]]:
    leaves = [case.features, *case.layer.parameters()]
    grad_out = torch.ones_like(case.forward())
    return {
        "inference": case.forward,
        "forward": case.forward,
        "with gradients": lambda: torch.autograd.grad(case.forward(), leaves, grad_out),
    }


def microseconds(run: Callable[[], object], device: torch.device) -> float:
    """Until the last call returns: a GPU may still be at work."""
    run()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    for _ in range(CALLS):
        run()
    return (time.perf_counter() - start) / CALLS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--channels", type=int, default=8)
    parser.add_argument("--bias", action="store_true", help="nn.Linear has one in any case")
    parser.add_argument("--autocast", choices=("float16", "bfloat16"))
    parser.add_argument("--rounds", type=int, default=100, help="the least time of them counts")
    args = parser.parse_args()
    if min(args.channels, args.rounds) < 1:
        parser.error("--channels and --rounds must be 1 or more")
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch")
    torch.set_num_threads(1)
    # A network hands its backward pass to a GPU's thread once, and not for each layer.
    torch.autograd.set_multithreading_enabled(False)

    dtype = args.autocast and getattr(torch, args.autocast)
    # A training step casts each weight once, so autocast's cache would flatter nn.Linear.
    with torch.autocast(args.device.type, dtype, enabled=bool(dtype), cache_enabled=False):
        listed = cases(args.channels, args.bias, args.device)
        runs = {(case.name, part): run for case in listed for part, run in passes(case).items()}
        least = dict.fromkeys(runs, float("inf"))
        for _ in range(args.rounds):
            for (name, part), run in runs.items():
                with torch.set_grad_enabled(part != "inference"):
                    least[name, part] = min(least[name, part], microseconds(run, args.device))

    parts = list(dict.fromkeys(part for _, part in runs))
    print(f"{'us, and ratio':27}" + "".join(f"{part:>16}" for part in parts) + "  beside")
    for case in listed:
        times = [(least[case.name, part], least[case.beside, part]) for part in parts]
        cells = "".join(f"{own:10.1f}{own / other:6.2f}" for own, other in times)
        print(f"{case.name:27}{cells}  {case.beside}")


if __name__ == "__main__":
    main()
