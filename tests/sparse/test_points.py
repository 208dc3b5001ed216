"""Points find their own voxels, or the user is told."""

import numpy as np
import pytest
import torch

from gridkit import sparse

pytestmark = pytest.mark.filterwarnings("error")
UTM = torch.tensor([456_000.0, 5_428_000.0, 110.0], dtype=torch.float64)


@pytest.fixture
def samples():
    clouds = [torch.rand(count, 3) * 2 for count in (200, 0, 90, 150)]
    return [sparse.voxelize(points, 0.5, points) for points in clouds]


def test_collate_shifts_the_rows_that_are_marked(samples):
    batch = sparse.collate([{"x": x, "more": [sparse.RowsOf(x, rows)]} for x, rows in samples])
    expected = torch.cat([x.features[rows] for x, rows in samples])
    assert torch.equal(batch["x"].features[batch["more"][0]], expected)


def test_a_negative_row_stays_and_one_of_another_tensor_is_refused(samples):
    x = samples[0][0]
    rows = sparse.RowsOf(x, torch.tensor([-1, 2]))
    assert sparse.collate([rows, rows]).tolist() == [-1, 2, -1, len(x.coords) + 2]
    with pytest.raises(ValueError, match="expected rows below"):
        sparse.collate([sparse.RowsOf(x, torch.tensor([len(x.coords)]))])


@pytest.mark.parametrize(
    "form", [lambda rows: rows, lambda rows: rows.numpy(), lambda rows: rows.int().flip(0)]
)
def test_collate_refuses_plain_rows_and_joins_a_column_as_it_is(samples, form):
    with pytest.raises(ValueError, match="RowsOf"):
        sparse.collate([(x, form(rows)) for x, rows in samples])
    _, rows = sparse.collate([(x, form(rows)[:, None]) for x, rows in samples])
    assert rows[:, 0].tolist() == [row for _, rows in samples for row in form(rows).tolist()]


def test_labels_and_a_single_sample_pass(samples):
    assert len(sparse.collate([samples[1], samples[1]])[1]) == 0
    labelled = [(x, torch.randint(20, [len(x.coords)]), rows % 20, 7) for x, rows in samples]
    assert len(sparse.collate(labelled)) == 4
    assert torch.equal(sparse.collate(samples[:1])[1], samples[0][1])


@pytest.mark.parametrize(
    ("dtype", "centre"), [(torch.float32, UTM), (torch.float16, -60), (torch.bfloat16, 8)]
)
def test_points_that_their_dtype_cannot_resolve_are_refused(device, dtype, centre):
    points = torch.rand(50, 3, dtype=torch.float64).to(device)
    far = points + torch.as_tensor(centre).to(device)
    with pytest.raises(ValueError, match=f"voxelize: expected points in {dtype} within"):
        sparse.voxelize(far.to(dtype), 0.05)
    for mode in ("nearest", "trilinear"):
        with pytest.raises(ValueError, match=r"devoxelize.*too coarse"):
            sparse.devoxelize(sparse.voxelize(far, 0.05)[0], far.to(dtype), 0.05, mode=mode)
    # Both pieces of advice.
    sparse.voxelize(far, 0.05)
    sparse.voxelize((far - far.mean(0)).to(dtype), 0.05)


@pytest.mark.parametrize(
    "size", [np.float32(0.5), np.array([0.5] * 3), torch.tensor(0.5), [np.float64(0.5)] * 3]
)
def test_a_voxel_size_in_other_types(size):
    x, _ = sparse.voxelize(torch.tensor([[0.1, 0.6, 1.2]]), size)
    assert x.coords.tolist() == [[0, 0, 1, 2]]


def test_interpolation_gives_a_voxel_size_its_gradient(real_device):
    points = torch.rand(20, 3, dtype=torch.float64).to(real_device)
    x, _ = sparse.voxelize(points, 0.3, points)
    size = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda size: sparse.devoxelize(x, points, size, mode="trilinear"), [size]
    )


def test_millions_of_points_in_one_voxel_keep_their_mean():
    points = torch.full((4_000_000, 1), 0.1)
    x, _ = sparse.voxelize(points, 1, points)
    assert x.features.item() == pytest.approx(0.1, rel=1e-5)


def test_a_voxel_size_in_a_reversed_array():
    x, _ = sparse.voxelize(torch.ones(1, 3), np.array([0.25, 0.5, 1])[::-1])
    assert x.coords.tolist() == [[0, 1, 2, 4]]
