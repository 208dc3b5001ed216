from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import grid_sample

import gridkit
from gridkit.reference import grid as twins
from gridkit.testing._runs import deterministic, evaluate
from tests.grid.operators import every_operator, sample
from tests.support.helpers import assert_agree


def nonzero(grid):
    return {tuple(index): grid[tuple(index)].item() for index in grid.nonzero().tolist()}


@pytest.mark.parametrize(
    ("point", "weights"),
    [
        ((0, 0, 0.75), {(2, 2, 3): 0.5}),
        ((0.25, -0.25, 0), dict.fromkeys([(2, 1, 2), (2, 2, 2), (3, 1, 2), (3, 2, 2)], 0.25)),
        ((-1, -1, -1), {(0, 0, 0): 1}),
        ((1, 0.5, 0.5), {}),
        ((0, -0.0, 0), {}),
    ],
)
def test_known_weights(backend, dtype, point, weights):
    grid = gridkit.gridding(torch.tensor([[point]], dtype=dtype, device=backend), 4)
    assert nonzero(grid[0]) == weights


def test_an_odd_scale_puts_the_origin_between_vertices(device):
    grid = gridkit.gridding(torch.tensor([[[0.0, -1, -1]]], device=device), 3)
    assert nonzero(grid[0]) == {(1, 0, 0): 0.5, (2, 0, 0): 0.5}


@pytest.mark.parametrize(
    "file", ["gridding", "gridding_reverse", "cubic_sampling_n1", "cubic_sampling_n2"]
)
@pytest.mark.parametrize("source", [gridkit, twins], ids=["native", "twin"])
def test_grnets_recorded_outputs(backend, source, file):
    with np.load(Path(__file__).parent / "golden" / f"grnet_{file}.npz") as arrays:
        z = {key: torch.from_numpy(value).to(backend) for key, value in arrays.items()}
    if file == "gridding":
        name, function = (
            "points",
            lambda points: source.gridding(points, int(z["scale"])).flatten(1),
        )
    elif file == "gridding_reverse":
        name, function = "grid", source.gridding_reverse
    else:
        size = int(z["neighborhood_size"])
        name, function = "features", lambda f: source.cubic_feature_sampling(z["points"], f, size)
    out = function(z[name].requires_grad_())
    out.backward(z["grad_out"])
    assert_agree({"out": out, "grad": z[name].grad}, {"out": z["out"], "grad": z[f"grad_{name}"]})


@every_operator
@given(
    dtype=st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]),
    sizes=st.tuples(
        st.integers(0, 3),
        st.sampled_from([0, 1, 31, 256, 257, 600]),
        st.integers(1, 18),
        st.sampled_from([0, 1, 2, 5, 16, 33]),
    ),
    on_vertices=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_against_the_twin(backend, name, dtype, sizes, on_vertices, seed):
    torch.manual_seed(seed)
    case = sample(name, dtype, *sizes)
    if name != "reverse":
        half, points = sizes[2] / 2, case.inputs[0].data.mul_(1.3)
        points.copy_((points * half).round() / half if on_vertices else points)
    expected = evaluate(case.twin, case.inputs)
    assert_agree(evaluate(case.native, case.inputs, backend), expected)
    if seed % 3 == 0:
        with deterministic():
            assert_agree(evaluate(case.native, case.inputs, backend), expected)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("size", [(3, 5, 8), (1, 4, 1)])
def test_splat_is_the_adjoint_of_grid_sample(device, size, aligned):
    points = (torch.rand(2, 200, 3, dtype=torch.float64) * 3 - 1.5).requires_grad_()
    values = torch.randn(2, 200, 3, dtype=torch.float64, requires_grad=True)
    volume = torch.randn(2, 3, *size, dtype=torch.float64, requires_grad=True)
    sampled = grid_sample(volume, points[:, None, None], align_corners=aligned)[:, :, 0, 0]
    expected = torch.autograd.grad((sampled.mT * values).sum(), (volume, points, values))
    grid = gridkit.splat(points.to(device), values.to(device), size, aligned).cpu()
    found = grid, *torch.autograd.grad((grid * volume).sum(), (points, values))
    assert_agree(dict(enumerate(found)), dict(enumerate(expected)))


def test_a_zero_row_is_an_ordinary_point_for_splat(device):
    grid = gridkit.splat(torch.zeros(1, 1, 3).to(device), torch.ones(1, 1, 1).to(device), 3)
    assert nonzero(grid[0, 0]) == {(1, 1, 1): 1}


@pytest.mark.parametrize("name", ["gridding", "sampling", "splat"])
@pytest.mark.parametrize("far", [torch.nan, torch.inf, -3e38, 2.0**31])
def test_far_and_non_finite_points_touch_nothing(backend, name, far):
    case = sample(name)
    case.inputs[0].data[:, 0, 1] = far
    found = evaluate(case.native, case.inputs, backend)
    assert_agree(found, evaluate(case.twin, case.inputs))
    assert not found["result" if name == "sampling" else "gradient 0"][:, 0].any()


@pytest.mark.parametrize("name", ["sampling", "splat"])
@pytest.mark.parametrize("points_dtype", [torch.float16, torch.float32, torch.float64])
def test_points_may_have_another_dtype_than_values(device, name, points_dtype, dtype):
    case = sample(name, dtype)
    inputs = sample(name, points_dtype).inputs[0], case.inputs[1]
    found = evaluate(case.native, inputs, device)
    assert found["result"].dtype == dtype
    assert_agree(found, evaluate(case.twin, inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sums_are_taken_in_float32(backend, dtype):
    points = torch.full((1, 4096, 3), 0.5, dtype=dtype, device=backend)
    assert gridkit.gridding(points, 4).max() == 4096
    features = torch.ones(1, 1, 4, 4, 4, dtype=dtype, device=backend, requires_grad=True)
    gridkit.cubic_feature_sampling(points, features).sum().backward()
    assert features.grad.max() == 4096


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_widened_and_rounded_as_torch_does(backend, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[values.isfinite()]
    # Each point is an eighth of a cell off the only vertex, so its share needs rounding.
    points = torch.tensor([0.25, 0, 0]).expand(len(values), 1, 3)
    function = partial(gridkit.splat, points.to(backend), size=1)
    leaf = torch.ones(len(values), 1, 1, dtype=dtype, device=backend, requires_grad=True)
    function(leaf).backward(values.view(-1, 1, 1, 1, 1).to(backend))
    assert torch.equal(leaf.grad.flatten().cpu(), (values.float() * 0.875).to(dtype))
