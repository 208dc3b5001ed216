"""What the benchmark measures, for each contender."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import backbones
import baselines
import networks
import operators
import torch
from scans import Scan
from timing import Run, Work
from torch import Tensor

import gridkit
from gridkit import sparse
from gridkit.compat import _minkowski, _spconv

CACHED, BUILT, TRAINING = "forward, map cached", "forward, map built", "forward and gradients"
CHANNELS = (16, 32, 64, 128)
KINDS = {
    "gridding": "gridding",
    "chamfer": "chamfer distance",
    "cached": CACHED,
    "built": BUILT,
    "gradients": TRAINING,
    "odd": "odd widths",
    "shuffled": "shuffled rows",
    "small": "100 voxels",
    "unet": "U-Net step",
    "segmenter": "segmenter",
    "detector": "detector",
    "operators": "each operator",
    "scaling": "ten times the voxels",
}


@functools.cache
def peers(device: torch.device) -> dict[str, Any]:
    found = {}
    for name in ("spconv", "spconv_triton") if device.type == "cuda" else ("spconv",):
        if importlib.util.find_spec(name):
            try:
                found[name] = importlib.import_module(f"{name}.pytorch")
            except Exception as error:  # Another library may raise anything.
                print(f"{name} is left out, as it cannot be imported: {error}", file=sys.stderr)
    return found


def _as_peer(run: Run, device: torch.device) -> Run:
    """spconv gives wrong results on more than one CPU thread."""

    def alone() -> Any:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return run()
        finally:
            torch.set_num_threads(threads)

    return alone if device.type == "cpu" else run


def _dtype(like: Tensor) -> torch.dtype:
    return torch.float16 if like.is_cuda else torch.float32


def gridding(cloud: Tensor) -> Work:
    low, high = cloud.aminmax(dim=0)
    unit = (cloud - (low + high) / 2) / (high - low).max() * 1.9
    points = unit[torch.randint(len(unit), (16, 16_384))].requires_grad_()
    gradient = torch.randn(16, 64, 64, 64, device=cloud.device)

    def both_ways(function: Callable[[Tensor, int], Tensor]) -> Run:
        return lambda: [grid := function(points, 64), *torch.autograd.grad(grid, points, gradient)]

    detail = "16 x 16,384 points"
    return Work(
        KINDS["gridding"], detail, both_ways(gridkit.gridding), [both_ways(baselines.gridding)]
    )


def chamfer(cloud: Tensor) -> Work:
    count = min(16_384, len(cloud))
    a, b = ((cloud - cloud.mean(0)) / cloud.std())[torch.randint(len(cloud), (2, 1, count))]
    b = b + torch.randn_like(b) / 10  # Or cdist's rounding would be all of a distance.
    return Work(
        KINDS["chamfer"],
        f"2 x {count:,} points",
        lambda: [gridkit.chamfer_distance(a, b)],
        [lambda: [baselines.chamfer_distance(a, b)]],
    )


def convolution(
    kind: str, coords: Tensor, widths: tuple[int, int], builds: bool, trains: bool
) -> Work:
    """One submanifold 3x3x3 layer."""
    like: dict[str, Any] = {"device": coords.device, "dtype": _dtype(coords)}
    weight = (torch.randn(27, *widths) / (8 * widths[0]) ** 0.5).to(**like)
    features = torch.randn(len(coords), widths[0], **like).requires_grad_(trains)
    # Small, as a weight's gradient sums over all rows, and float16 ends at 65,504.
    gradient = torch.randn(len(coords), widths[1], **like) / 8

    def on(layers: networks.Layers, as_ours: Callable[[Tensor], Tensor] = lambda w: w) -> Run:
        @functools.cache
        def prepared() -> tuple[torch.nn.Module, Any]:
            layer = layers.same(weight, 0).to(**like).requires_grad_(trains)
            # spconv keeps its maps with the output.
            x = None if builds else layer(layers.tensor(features.detach(), coords))
            return layer, x and layers.with_features(x, features)

        def run() -> list[Tensor]:
            layer, x = prepared()
            out = layers.features(layer(layers.tensor(features, coords) if builds else x))
            if not trains:
                return [out]
            found = torch.autograd.grad(out, [features, *layer.parameters()], gradient)
            return [out, found[0], as_ours(found[1])]

        return run

    others = {
        name: _as_peer(
            on(networks.like_spconv(peer, coords), lambda w: w.flatten(1, 3).permute(1, 2, 0)),
            coords.device,
        )
        for name, peer in peers(coords.device).items()
    }
    pairs = sparse.SumPool(3, 1)(
        sparse.SparseTensor(features.new_ones(len(coords), 1).float(), coords)
    )
    return Work(
        kind,
        f"{widths[0]} to {widths[1]}",
        on(networks.native()),
        [on(networks.plain(style)) for style in baselines.STYLES],
        others,
        flops=int(pairs.features.sum()) * widths[0] * widths[1] * (6 if trains else 2),
    )


def unet(coords: Tensor) -> Work:
    """Maps, forward, loss and backward. The optimiser would add the same to each."""
    features = torch.randn(len(coords), 3, device=coords.device, dtype=_dtype(coords))
    labels = torch.randint(20, [len(coords)], device=coords.device)

    def on(layers: networks.Layers) -> Run:
        network = functools.cache(lambda: networks.UNet(layers).to(features))

        def run() -> list[Tensor]:
            parameters = dict(network().named_parameters())
            scores = network()(features, coords)
            # Summed, or the gradients would underflow in float16.
            loss = torch.nn.functional.cross_entropy(scores.float(), labels, reduction="sum") / 100
            found = torch.autograd.grad(loss, list(parameters.values()))
            first = found[list(parameters).index("encoders.0.tails.0.0.bias")]
            # In float16 so many ReLUs round to the other side that even a right gradient is a
            # fifth off. There the single layers' gradients have to serve.
            return [scores] if scores.dtype == torch.float16 else [scores, first]

        return run

    spconv = SimpleNamespace(**_spconv.modules()["spconv.pytorch"])
    minkowski = SimpleNamespace(**_minkowski.modules()["MinkowskiEngine"])
    others = {
        "compat spconv": on(networks.like_spconv(spconv, coords)),
        "compat Minkowski": on(networks.like_minkowski(minkowski)),
    }
    for name, peer in peers(coords.device).items():
        others[name] = _as_peer(on(networks.like_spconv(peer, coords)), coords.device)
    plain = [on(networks.plain(style)) for style in baselines.STYLES]
    # A ReLU that rounds to the other side changes a gradient by a whole term.
    return Work(
        KINDS["unet"], f"{len(coords):,} voxels", on(networks.native()), plain, others, slack=300
    )


def backbone(key: str, coords: Tensor, trains: bool) -> Work:
    """With its maps. A GPU infers in float16, and trains under autocast."""
    kind = backbones.Segmenter if key == "segmenter" else backbones.Detector
    device, shape = coords.device, backbones.shape_around(coords)
    dtype = torch.float32 if trains else _dtype(coords)
    features = torch.randn(len(coords), backbones.INPUT_CHANNELS, device=device, dtype=dtype)

    def on(library: backbones.Native, as_a_graph: bool = False) -> Run:
        network = functools.cache(lambda: kind(library).to(device, dtype).train(trains))

        def forward(features: Tensor, coords: Tensor) -> Any:
            return network()(library.tensor(features, coords, shape, 1))

        @functools.cache
        def graphed() -> Callable[[Tensor, Tensor], Any]:
            fast = sparse.graphed(forward)
            for rows in (len(coords) - 1, len(coords)):  # So that it is for clouds that change.
                fast(features[:rows], coords[:rows])
            return fast

        def run() -> list[Tensor]:
            autocast = torch.autocast(device.type, enabled=trains and coords.is_cuda)
            with torch.set_grad_enabled(trains), autocast:
                out = (graphed() if as_a_graph else forward)(features, coords)
            if trains:
                loss = out.float().square().sum() / 1000
                torch.autograd.grad(loss, list(network().parameters()))
            # Libraries order new rows in their own ways, so only each channel's norm is compared.
            return [torch.linalg.vector_norm(out.detach(), dim=0, dtype=torch.float32)]

        return run

    spconv = SimpleNamespace(**_spconv.modules()["spconv.pytorch"])
    others = {"compat spconv": on(backbones.LikeSpconv(spconv))}
    if coords.is_cuda and not trains:
        others["as a graph"] = on(backbones.Native(), as_a_graph=True)
    for name, peer in peers(device).items():
        others[name] = _as_peer(on(backbones.LikeSpconv(peer)), device)
    title = f"{KINDS[key]} {'training' if trains else 'inference'}"
    return Work(title, f"{len(coords):,} voxels", on(backbones.Native()), others=others, slack=100)


def scaling(coords: Tensor, channels: int) -> Work:
    """The map, the forward pass and both gradients, on the cloud and on ten of it side by side."""
    step = coords.new_tensor([0, int(coords[:, 1].max()) + 2, 0, 0])
    tenfold = torch.cat([coords + copy * step for copy in range(10)])
    one, ten = (
        convolution("", c, (channels, channels), True, True).ours for c in (coords, tenfold)
    )
    return Work(KINDS["scaling"], f"{channels} to {channels}", one, larger=ten)


def of_scan(scan: Scan, device: torch.device, wanted: list[str]) -> Iterator[Work]:
    torch.manual_seed(0)
    cloud, coords = scan.points().to(device), scan.coords().to(device)
    shuffled = coords[torch.randperm(len(coords))]
    middle = coords[len(coords) // 2]
    patch = coords[(coords - middle).float().square().sum(1).argsort(stable=True)[:100]]
    even = [(channels, channels) for channels in CHANNELS]
    layers = {
        "cached": (coords, even, False, False),
        "built": (coords, even, True, False),
        "gradients": (coords, even, False, True),
        "odd": (coords, [(3, 32), (48, 48), (96, 96), (96, 20)], False, True),
        "shuffled": (shuffled, even, False, False),
        "small": (patch, even, False, False),
    }
    for key in wanted:
        if key in layers:
            sites, widths, builds, trains = layers[key]
            yield from (convolution(KINDS[key], sites, pair, builds, trains) for pair in widths)
        elif key in ("segmenter", "detector"):
            yield from (backbone(key, coords, trains) for trains in (False, True))
        elif key == "operators":
            yield from operators.works(cloud, scan.voxel_size(), KINDS[key])
        elif key == "scaling":
            yield from (scaling(coords, channels) for channels in CHANNELS)
        else:
            yield (
                unet(coords)
                if key == "unet"
                else {"gridding": gridding, "chamfer": chamfer}[key](cloud)
            )
