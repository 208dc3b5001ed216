import numpy as np
import pytest
import torch

import gridkit
from gridkit.testing._runs import deterministic
from tests.grid.operators import every_operator, sample

POINTS, VALUES, CUBE = torch.zeros(2, 5, 3), torch.zeros(2, 5, 4), torch.zeros(2, 4, 3, 3, 3)


@pytest.mark.parametrize("bad", [5.0, -1.5, float("nan"), float("inf")])
def test_the_first_point_out_of_range_is_named_or_dropped(backend, dtype, bad):
    points = torch.full((4, 700, 3), 0.5, dtype=dtype, device=backend)
    points[2, 317] = points[2, 600] = points[3, 1] = torch.tensor([bad, 0, 0])
    message = rf"point 317 of batch item 2 is \({bad}, 0.0, 0.0\), outside \[-1, 1\]"
    with pytest.raises(ValueError, match=message):
        gridkit.gridding(points, 4)
    with deterministic(), pytest.raises(ValueError, match=message):
        gridkit.gridding(points, 4)
    counts = gridkit.gridding(points, 4, out_of_range="drop")[:, 3, 3, 3]
    assert torch.equal(counts.cpu(), torch.tensor([700, 700, 698, 699]).to(dtype))


def test_a_point_just_outside_is_not_printed_as_if_inside():
    with pytest.raises(ValueError, match=r"\(1.0000001, "):
        gridkit.gridding(torch.tensor([[[1 + 2**-23, 0, 0]]]), 4)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: gridkit.gridding(POINTS[0], 4), ValueError, r"(?s)\[B, N, 3\].*points\[None\]"),
        (lambda: gridkit.gridding(POINTS.mT, 4), ValueError, r"found \[2, 3, 5\]"),
        (lambda: gridkit.gridding(POINTS.numpy(), 4), TypeError, "found ndarray"),
        (lambda: gridkit.gridding(POINTS.long(), 4), TypeError, "torch.int64"),
        (lambda: gridkit.gridding(POINTS.to_sparse(), 4), TypeError, "dense"),
        (lambda: gridkit.gridding(POINTS, 0), ValueError, "scale from 1"),
        (lambda: gridkit.gridding(POINTS, 1.5), TypeError, "found 1.5"),
        (lambda: gridkit.gridding(POINTS, True), TypeError, "found True"),
        (lambda: gridkit.Gridding(4, "clamp"), ValueError, "found 'clamp'"),
        (lambda: gridkit.gridding_reverse(CUBE[0, :, :2]), ValueError, "one size"),
        (lambda: gridkit.gridding_reverse(CUBE), ValueError, r"\[B, S, S, S\]"),
        (
            lambda: gridkit.cubic_feature_sampling(POINTS, CUBE[:1]),
            ValueError,
            r"\[2, C, S, S, S\]",
        ),
        (lambda: gridkit.cubic_feature_sampling(POINTS, CUBE, 0), ValueError, "neighborhood_size"),
        (lambda: gridkit.splat(POINTS, VALUES[:, :4], 4), ValueError, r"\[2, 5, C\]"),
        (lambda: gridkit.splat(POINTS, VALUES, (4, 4)), ValueError, "an integer or 3 of them"),
        (lambda: gridkit.splat(POINTS, VALUES.to("meta"), 4), ValueError, "values on meta"),
        (lambda: gridkit.gridding(POINTS, 10**7), torch.OutOfMemoryError, "GiB"),
        (lambda: gridkit.splat(POINTS, VALUES, 10**5), torch.OutOfMemoryError, "GiB"),
        (lambda: torch.ops.gridkit.gridding_backward(POINTS, CUBE[0]), ValueError, "gradient"),
    ],
)
def test_bad_arguments(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


@pytest.mark.parametrize(
    "size",
    [4, (4, 4, 4), [4] * 3, np.int32(4), np.full(3, 4), torch.tensor(4), torch.tensor([4] * 3)],
)
def test_a_size_may_be_any_kind_of_integer(size):
    assert gridkit.splat(POINTS, VALUES, size).shape == (2, 4, 4, 4, 4)


@every_operator
def test_a_second_derivative_is_refused_and_not_zero(name):
    case = sample(name)
    leaf = case.inputs[-1]
    (gradient,) = torch.autograd.grad(
        case.native(*case.inputs).square().sum(), leaf, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="differentiated once"):
        gradient.sum().backward()


@every_operator
def test_a_forward_mode_derivative_is_refused_and_not_zero(name):
    case = sample(name)
    *others, leaf = (x.detach() for x in case.inputs)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: case.native(*others, x), (leaf,), (leaf,))
