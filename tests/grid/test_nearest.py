"""The trees find what a comparison of all pairs finds, to the index."""

import subprocess
import sys

import pytest
import torch

import gridkit
from gridkit.grid import _chamfer
from tests.support.helpers import ROOT, assert_agree
from tests.support.streams import without_synchronising


def nearest_points(queries, points):
    """In both directions, and counted within each cloud."""
    nearest, count = torch.ops.gridkit.nearest_points(queries, points)[2].cpu(), queries.shape[1]
    return torch.cat([nearest[:, :count] - count, nearest[:, count:]], 1)


def first_nearest(queries, points):
    dx, dy, dz = (queries[:, :, None, axis] - points[:, None, :, axis] for axis in range(3))
    squares = dx * dx + dy * dy + dz * dz
    squares.masked_fill_(squares.isnan(), torch.inf)
    return torch.cat([squares.argmin(2), squares.argmin(1)], 1)


def spoiled(cloud):
    largest = torch.finfo(cloud.dtype).max
    for start, value in enumerate([torch.nan, torch.inf, -torch.inf, largest, -largest]):
        cloud[:, start::17, start % 3] = value
    return cloud


def sphere(cloud):
    return torch.nn.functional.normalize(cloud, dim=2)


def at_every_scale(cloud):
    return cloud * 2.0 ** torch.randint(-120, 120, cloud.shape)


def neighbouring_numbers(cloud):
    return 1 + (cloud > 0).to(cloud.dtype) * torch.finfo(cloud.dtype).eps


# Each turns two normal clouds into the queries and the points.
SHAPES = {
    "normal": lambda a, b: (a, b),
    "ties": lambda a, b: ((a * 4).round() / 2, (b * 2).round()),
    "far apart": lambda a, b: (a + 50, b),
    "so far that distances round alike": lambda a, b: (a + 3e6, b),
    "one place": lambda a, b: (a * 0, b * 0 + 1),
    "padded": lambda a, b: (a * (a[..., :1] > 0), b * (b[..., :1] > 0)),
    "planes": lambda a, b: (a - a.mean(2, True) + 1, b - b.mean(2, True)),
    "lines": lambda a, b: (a * torch.tensor([1, 0, 0]), b * torch.tensor([0, 1, 0])),
    "inside a sphere": lambda a, b: (a / 10**7, sphere(b)),
    "every scale": lambda a, b: (at_every_scale(a), at_every_scale(b)),
    "squares underflow": lambda a, b: (a * 1e-22, b * 1e-22),
    "neighbouring numbers": lambda a, b: (neighbouring_numbers(a), neighbouring_numbers(b)),
    "some not finite": lambda a, b: (spoiled(a), spoiled(b)),
    "no finite point": lambda a, b: (a, b * torch.nan),
    "no finite query": lambda a, b: (a * torch.inf, b),
}


@pytest.fixture(scope="module", params=[torch.float32, torch.float64], ids=str)
def solved(request):
    """A batch with each shape in it, of enough points for the CPU's trees, and its answer."""
    torch.manual_seed(0)
    pairs = [
        shape(*(torch.randn(1, count, 3, dtype=request.param) for count in (1301, 1403)))
        for shape in SHAPES.values()
    ]
    queries, points = map(torch.cat, zip(*pairs, strict=True))
    return queries, points, torch.cat([first_nearest(*pair) for pair in pairs])


def test_a_tree_finds_the_first_of_the_nearest(backend, solved, monkeypatch):
    monkeypatch.setattr(_chamfer, "_trees_pay", lambda *sizes: True)
    queries, points, expected = solved
    found = nearest_points(queries.to(backend), points.to(backend)).cpu()
    right = (found == expected).all(1)
    assert [name for name, ok in zip(SHAPES, right, strict=True) if not ok] == []


@pytest.mark.parametrize("count", [1, 15, 16, 17, 32, 33])
def test_cudas_tree_may_have_one_leaf_or_empty_ones(device, count, monkeypatch):
    monkeypatch.setattr(_chamfer, "_trees_pay", lambda *sizes: True)
    queries, points = torch.randn(2, 50, 3), torch.randn(2, count, 3)
    found = nearest_points(queries.to(device), points.to(device))
    assert torch.equal(found.cpu(), first_nearest(queries, points))


@pytest.mark.gpu
def test_cudas_tree_does_not_wait_for_the_gpu():
    a, b = torch.rand(1, 40, 3), torch.rand(1, 8192, 3)
    on_gpu = [cloud.cuda().requires_grad_() for cloud in (a, b)]
    found = without_synchronising(gridkit.chamfer_distance, on_gpu)
    assert_agree(found, gridkit.chamfer_distance(a, b))


def test_millions_of_points_do_not_meet_in_all_their_pairs():
    """Those would take several times the timeout."""
    script = """if True:
        import torch, gridkit
        torch.set_num_threads(1)
        lattice = torch.cartesian_prod(*[torch.arange(128.0)] * 3)[None]
        shuffled = lattice[:, torch.randperm(128**3)]
        print(gridkit.chamfer_distance(shuffled, lattice + 0.25).item())
        print(gridkit.chamfer_distance(lattice * 0, lattice * 0 + 1).item())
    """
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert result.stdout.split() == ["0.375", "6.0"], result.stderr
