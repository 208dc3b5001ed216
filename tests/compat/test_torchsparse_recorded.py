"""What the real TorchSparse 2.1 gave on CUDA, replayed."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
import torch

REAL = dict(np.load(Path(__file__).parent / "golden/torchsparse21_cuda.npz"))
LAYER = re.compile(r"size=(\d|\(.*\)) stride=(.*) padding=(\d) range=(.*?)( and back)?")
AFTER_CAT = "size=3 then cat then size=2 stride=2 range=(2, 12, 12, 12)"
NAMES = [key.removesuffix("/coords") for key in REAL if key.endswith("/coords")]


@pytest.fixture
def ts(library):
    return library("torchsparse", torchsparse_version="2.1")


def cloud(ts, device, extent):
    tensors = (torch.tensor(REAL[name], device=device) for name in ("features", "coords"))
    return ts.SparseTensor(*tensors, spatial_range=extent)


def convolved(ts, x, seed, *arguments, **options):
    layer = ts.nn.Conv3d(4, 4, *arguments, **options).requires_grad_(False)
    layer.kernel.view(-1).copy_((torch.arange(layer.kernel.numel()).double() * 1.7 + seed).sin())
    return layer.to(x.F.device)(x)


def assert_as_recorded(y, name):
    coords = y.C.cpu().numpy()
    order = np.lexsort(coords.T[::-1])
    np.testing.assert_array_equal(coords[order], REAL[f"{name}/coords"])
    np.testing.assert_allclose(y.F.cpu().numpy()[order], REAL[f"{name}/features"], atol=1e-4)


@pytest.mark.parametrize(
    "name", [name for name in NAMES if LAYER.fullmatch(name) and name != AFTER_CAT]
)
def test_layers(ts, real_device, name):
    *arguments, back = LAYER.fullmatch(name).groups()
    *window, extent = map(ast.literal_eval, arguments)
    y = convolved(ts, cloud(ts, real_device, extent), 0, *window)
    assert_as_recorded(convolved(ts, y, 1, *window, transposed=True) if back else y, name)


def test_cat_forgets_the_range(ts, device):
    y = convolved(ts, cloud(ts, device, (2, 12, 12, 12)), 0, 3)
    joined = ts.cat([y, y])
    joined.F = joined.F[:, :4]
    assert_as_recorded(convolved(ts, joined, 1, 2, 2), AFTER_CAT)


@pytest.mark.parametrize("extent", [(2, 12, 12, 12), (2, 64, 64, 64)])
def test_generative_layers(ts, real_device, extent):
    x = cloud(ts, real_device, extent)
    x.s = 2
    options = {"transposed": True, "generative": True, "config": {"kmap_mode": "hashmap"}}
    y = convolved(ts, x, 0, 2, 2, **options)
    assert_as_recorded(y, f"generative size=2 stride=2 range={extent}")


def test_negative_coordinates(ts, real_device):
    x = cloud(ts, real_device, None)
    x.C[:, 1:] -= 5
    assert_as_recorded(convolved(ts, x, 0, 2, 2), "shifted by -5, size=2 stride=2")


def test_the_order_of_new_rows(ts, real_device):
    y = convolved(ts, cloud(ts, real_device, (2, 12, 12, 12)), 0, 3, 2, 1)
    recorded = REAL["row order of size=3 stride=2 padding=1 range=(2, 12, 12, 12)"]
    assert y.C.tolist() == recorded.tolist()


def test_hashes(ts, real_device):
    hashes = ts.nn.functional.sphash(cloud(ts, real_device, None).C)
    assert hashes.tolist() == REAL["sphash"].tolist()
