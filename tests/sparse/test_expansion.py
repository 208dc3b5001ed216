"""The new sites of a layer with expand=True: their order, and the memory that they take."""

import itertools
import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from gridkit import sparse
from gridkit.sparse._ops.levels import Rule
from tests.sparse.networks import random_coords

LAYERS = {1: sparse.Conv1d, 2: sparse.Conv2d, 3: sparse.Conv3d, 4: sparse.Conv4d}


@pytest.fixture(params=["cpu", "emulated"])
def code(request):
    """With the emulator, the CPU's memory holds what a GPU's would."""
    if request.param == "emulated":
        request.getfixturevalue("emulator")


def peak_bytes(work):
    """The most that torch holds at once on the CPU, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def first_reached(coords, layer, shape):
    sites = {}
    for offset, (item, *cell) in itertools.product(layer.offsets.tolist(), coords.tolist()):
        parts = [divmod(c - o, s) for c, o, s in zip(cell, offset, layer.stride, strict=True)]
        site, rests = zip(*parts, strict=True)
        inside = shape is None or all(0 <= n < side for n, side in zip(site, shape, strict=True))
        if inside and not any(rests):
            sites.setdefault((item, *site))
    return [list(site) for site in sites]


@pytest.mark.parametrize("shape", [None, 12])
@pytest.mark.parametrize("count", [0, 1, 150])
@pytest.mark.parametrize(
    ("axes", "options"),
    [
        (1, {"kernel_size": 7, "stride": 3}),
        (2, {"kernel_size": 3, "stride": 2, "dilation": 2}),
        (2, {"kernel_size": 2, "stride": 5}),
        (3, {"kernel_size": 3, "stride": 2}),
        (3, {"kernel_size": (3, 1, 4), "stride": (1, 2, 3), "padding": 0}),
        (3, {"kernel_size": 5, "stride": 2, "region": "cross"}),
        (4, {"kernel_size": 3, "stride": 2}),
    ],
)
def test_sites_are_numbered_as_they_are_first_reached(device, axes, options, count, shape):
    coords = random_coords(count, axes, side=12, low=0 if shape else -6)
    x = sparse.SparseTensor(torch.ones(len(coords), 1), coords, shape=shape).to(device)
    layer = sparse.SumPool(axes=axes, expand=True, **options)
    y = layer(x)
    assert y.coords.tolist() == first_reached(coords, layer, y.shape)


@pytest.mark.parametrize(
    ("code", "voxel", "growth"),
    # A GPU holds its map twice while it sorts it, which passes 500 bytes at twice the sites.
    [("cpu", 0.025, 1.5), ("emulated", 0.025, 1.5), ("cpu", 0.0001, 3.3)],
    indirect=["code"],
)
def test_a_3x3x3_layer_of_stride_2_takes_under_500_bytes_for_each_site(code, voxel, growth):
    # A surface with gaps, as a scan is. With the smallest voxels, no site has a neighbour.
    x = sparse.voxelize(torch.nn.functional.normalize(torch.randn(4700, 3)), voxel)[0]
    layer, outputs = sparse.Conv3d(1, 1, 3, 2, expand=True).requires_grad_(False), []
    assert peak_bytes(lambda: outputs.append(layer(x))) < 500 * len(x.coords)
    assert len(outputs[0].coords) > growth * len(x.coords)


@pytest.mark.parametrize(
    ("axes", "size", "stride"), [(1, 64, 16), (2, 7, 4), (3, 3, 2), (3, 4, 4), (3, 5, 3), (4, 3, 2)]
)
def test_memory_grows_with_the_windows_that_can_hold_a_site(code, axes, size, stride):
    coords = random_coords(1100, axes, side=10_000).int()
    offsets = LAYERS[axes](1, 1, size, stride).offsets.flatten().tolist()
    window = offsets, [stride] * axes, None, Rule.WINDOW
    peak = peak_bytes(lambda: torch.ops.gridkit.sparse_reach(coords, *window))
    # A site, its first row and up to four slots for each window, and 3 bits for each offset.
    each = math.ceil(size / stride) ** axes * (4 * (axes + 1) + 4 + 4 * 8) + size**axes / 2
    assert 0 < peak < 1.25 * each * len(coords)
