"""What two whole networks ask of the host, counted on the simulated GPU. These are not times."""

import sys
from pathlib import Path

import backbones
import pytest
import torch

import gridkit
from gridkit import sparse


def patch(voxels=150):
    """Of a wavy surface, as scans are surfaces."""
    plane = torch.rand(20 * voxels, 2) * 16
    points = torch.cat([plane, 3 + 2 * (plane.sum(1, keepdim=True) / 5).sin()], 1)
    coords = sparse.voxelize(points + 8, 1)[0].coords
    return coords[(coords - coords.float().mean(0)).norm(dim=1).argsort()[:voxels]]


def counted(simulated, work):
    calls, package = [], str(Path(gridkit.__file__).parent)

    def hook(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            calls.append(frame.f_code.co_name)

    books = simulated.launches, simulated.operators, simulated.waits
    before = [count() for count in books]
    sys.setprofile(hook)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            work()
    finally:
        sys.setprofile(None)
    launches, operators, waits = (count() - at for count, at in zip(books, before, strict=True))
    return {"all": launches + operators, "torch": operators, "python": len(calls), "waits": waits}


@pytest.mark.parametrize(
    ("kind", "trains", "most"),
    [
        (backbones.Detector, False, {"all": 80, "torch": 15, "python": 700, "waits": 4}),
        (backbones.Segmenter, False, {"all": 240, "torch": 90, "python": 2500, "waits": 5}),
        (backbones.Segmenter, True, {"all": 850, "torch": 250, "python": 4000, "waits": 5}),
    ],
    ids=["detector", "segmenter", "segmenter in training"],
)
def test_the_trips_of_a_network(simulated, kind, trains, most):
    library, coords = backbones.Native(), patch().cuda()
    dtype, shape = torch.float32 if trains else torch.float16, backbones.shape_around(coords)
    network = kind(library).to("cuda", dtype).train(trains)
    features = torch.randn(150, backbones.INPUT_CHANNELS).to("cuda", dtype)

    def step():
        with torch.set_grad_enabled(trains), torch.autocast("cuda", enabled=trains):
            out = network(library.tensor(features, coords, shape, 1))
        if trains:
            torch.autograd.grad(out.float().square().sum() / 1000, list(network.parameters()))

    sparse.SparseTensor(features, coords)  # The first call loads the binary.
    found = counted(simulated, step)
    assert {name: count for name, count in found.items() if not 0 < count <= most[name]} == {}


def operators():
    """Each with the tensors that get a gradient. CUB sorts so few entries in one launch."""
    points, features = torch.rand(250, 3).cuda(), torch.randn(250, 16).cuda().requires_grad_()
    batch = (torch.arange(250) // 125).cuda()
    x = sparse.voxelize(points, 0.1, features.detach(), batch=batch, batch_size=2)[0]
    x, norm = x.with_features(x.features.requires_grad_()), sparse.GroupNorm(4, 16).cuda()
    a, b = (torch.rand(1, 5000, 3).cuda().requires_grad_() for _ in range(2))
    return {
        "voxelize": (lambda: sparse.voxelize(points, 0.1, features)[0].features, [features]),
        "devoxelize": (
            lambda: sparse.devoxelize(x, points, 0.1, batch=batch, mode="trilinear"),
            [x.features],
        ),
        "GroupNorm": (lambda: norm(x).features, [x.features, *norm.parameters()]),
        "chamfer": (lambda: gridkit.chamfer_distance(a, b), [a, b]),
    }


@pytest.mark.parametrize(
    ("name", "most", "waits"),
    [("voxelize", 12, 1), ("devoxelize", 16, 1), ("GroupNorm", 12, 0), ("chamfer", 20, 0)],
)
def test_the_trips_of_an_operator_and_its_gradient(simulated, name, most, waits):
    forward, leaves = operators()[name]
    gradient = torch.ones_like(forward())
    found = counted(simulated, lambda: torch.autograd.grad(forward(), leaves, gradient))
    assert 0 < found["all"] <= most and found["waits"] == waits
