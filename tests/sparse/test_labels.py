"""Labels of voxels, and points with more columns than x, y and z."""

from collections import Counter

import numpy as np
import pytest
import torch

from gridkit import sparse
from tests.sparse.networks import three_sites

ROWS = torch.tensor([0, 0, 2])


@pytest.mark.parametrize("count", [0, 1, 300])
@pytest.mark.parametrize("kinds", [[0, 1, 2, -100], [-(2**63), 7, 2**63 - 1], [-100]])
def test_against_counting(real_device, count, kinds):
    labels = torch.tensor(kinds)[torch.randint(len(kinds), (count,))]
    rows = torch.randint(-1, 90, (count,))
    votes = [Counter() for _ in range(max(rows.tolist(), default=-1) + 1)]
    for label, row in zip(labels.tolist(), rows.tolist(), strict=True):
        if label != -100 and row >= 0:
            votes[row][label] += 1
    expected = [max(sorted(each), key=each.get, default=-100) for each in votes]
    found = sparse.voxel_labels(labels.to(real_device), rows.to(real_device))
    assert (found.tolist(), found.device) == (expected, real_device)


@pytest.mark.parametrize("kind", [torch.uint8, torch.int16, torch.uint32, torch.int64])
def test_the_ignored_label_loses_to_any_other_and_the_dtype_stays(kind):
    labels, rows = torch.tensor([255, 255, 3, 255]).to(kind), torch.tensor([0, 0, 0, 1])
    found = sparse.voxel_labels(labels, rows, ignore_index=255)
    assert (found.tolist(), found.dtype) == ([3, 255], kind)
    assert sparse.voxel_labels(labels, rows).tolist() == [255, 255]


def test_every_voxel_may_have_a_label_of_its_own():
    rows = torch.arange(300_000)  # A table of voxels by labels would take 720 GB.
    assert torch.equal(sparse.voxel_labels(rows * 2**40, rows), rows * 2**40)


@pytest.mark.parametrize(
    ("labels", "rows", "error", "words"),
    [
        (ROWS.float(), ROWS, TypeError, "labels as integers"),
        (ROWS.numpy(), ROWS, TypeError, "torch.as_tensor"),
        (ROWS[:2], ROWS, ValueError, "each of 3 points"),
        (ROWS[:, None], ROWS, ValueError, r"labels of shape \[N\]"),
        (ROWS.to("meta"), ROWS, ValueError, "one device"),
        (ROWS.byte(), ROWS, ValueError, "ignore_index that torch.uint8 can hold"),
        (ROWS, ROWS * 2**50, torch.OutOfMemoryError, "GiB"),
    ],
)
def test_wrong_arguments(labels, rows, error, words):
    with pytest.raises(error, match=words):
        sparse.voxel_labels(labels, rows)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="needs torch 2.11 to trace")
def test_a_compiled_loss_from_points_with_four_axes(real_device):
    def loss(points, labels):
        x, rows = sparse.voxelize(points, [0.5] * 4, points)
        return torch.nn.functional.cross_entropy(x.features, sparse.voxel_labels(labels, rows))

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (30, 50):
        inputs = torch.rand(count, 4).to(real_device), torch.randint(4, (count,)).to(real_device)
        torch.testing.assert_close(compiled(*inputs), loss(*inputs))


def test_a_fourth_column_is_refused_unless_it_has_its_own_size():
    points = torch.rand(50, 4)
    for size in (0.25, np.float32(0.25), torch.tensor(0.25)):
        for voxelize in (sparse.voxelize, torch.compile(sparse.voxelize, backend="eager")):
            with pytest.raises(ValueError, match=r"points\[:, :3\].*time"):
                voxelize(points, size)
    for size in ([0.25] * 4, np.full(4, 0.25), torch.full([4], 0.25)):
        x, rows = sparse.voxelize(points, size)
        assert torch.equal(x.coords[rows, 1:], (points * 4).int())
    assert sparse.voxelize(points[:, :3], 0.25, features=points)[0].features.shape[1] == 4


@pytest.mark.parametrize(
    "call",
    [
        lambda: sparse.voxelize(torch.ones(2, 5), 1),
        lambda: sparse.voxelize(torch.ones(2, 4), (1, 1, 1)),
        lambda: sparse.Conv3d(1, 1, 3)(sparse.voxelize(torch.ones(2, 4), [1] * 4)[0]),
        lambda: sparse.devoxelize(three_sites(), torch.ones(2, 4), 1),
    ],
)
def test_the_errors_that_an_intensity_leads_to_name_it(call):
    with pytest.raises(ValueError, match=r"intensity.*points\[:, :3\]"):
        call()
