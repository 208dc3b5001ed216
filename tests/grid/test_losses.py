from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import gridkit
from gridkit.reference import grid as twins
from gridkit.testing import check_op
from gridkit.testing._runs import deterministic, evaluate
from tests.support.helpers import assert_agree, python
from tests.support.streams import captured, without_synchronising

TERMS = {"scales": [8, 5], "alphas": [0.1, 2]}
LOSSES = {
    "chamfer": (gridkit.ChamferDistance(), twins.chamfer_distance),
    "gridding": (gridkit.GriddingLoss(**TERMS), partial(twins.gridding_loss, **TERMS)),
}
both = pytest.mark.parametrize("name", LOSSES)


def clouds(*counts, dtype=torch.float32, batch=2):
    return [(torch.rand(batch, n, 3) * 2.4 - 1.2).to(dtype).requires_grad_() for n in counts]


@pytest.mark.parametrize("source", [gridkit, twins], ids=["native", "twin"])
@pytest.mark.parametrize("file", ["chamfer", "gridding_loss"])
def test_grnets_recorded_losses(backend, source, file):
    with np.load(Path(__file__).parent / "golden" / f"grnet_{file}.npz") as arrays:
        z = {key: torch.from_numpy(value).to(backend) for key, value in arrays.items()}
    names = ["a", "b"] if file == "chamfer" else ["pred", "target"]
    inputs = [z[name].requires_grad_() for name in names]
    if file == "chamfer":
        out = source.chamfer_distance(*inputs)
    else:
        out = source.gridding_loss(*inputs, z["scales"].tolist(), z["alphas"].tolist())
    out.backward()
    found = {"out": out} | {f"grad_{name}": z[name].grad for name in names}
    assert_agree(found, {key: z[key] for key in found})


def test_known_values(backend, dtype):
    def cloud(*points):
        return torch.tensor([points], dtype=dtype, device=backend)

    assert gridkit.chamfer_distance(cloud([0, 0, 0], [0, 0, 3]), cloud([0, 0, 1])) == 3.5
    # Two corners differ by a half, on a box of 4 by 4 by 4 vertices. The zero row is padding.
    pred, target = cloud([0.75, 1, 1], [0, 0, 0]), cloud([0.25, 1, 1])
    assert gridkit.gridding_loss(pred, target, 2) == 1 / (64 * 8)


@both
@pytest.mark.parametrize("counts", [(1, 1), (33, 700), (600, 65)])
@pytest.mark.parametrize("on_vertices", [False, True])
def test_against_the_twin(backend, name, dtype, counts, on_vertices):
    inputs = clouds(*counts, dtype=dtype)
    # In one cell, or the gradient is zero and only the twin's rounding is left to compare.
    for cloud in inputs if counts == (1, 1) else ():
        cloud.data.abs_().div_(4)
    for cloud in inputs if on_vertices else ():
        cloud.data.mul_(4).round_().div_(4)
    native, twin = LOSSES[name]
    assert_agree(evaluate(native, inputs, backend), evaluate(twin, inputs))


@both
def test_equal_clouds_give_exactly_zero(device, name):
    cloud = torch.rand(2, 500, 3, device=device, requires_grad=True)
    loss = LOSSES[name][0](cloud, cloud.detach())
    loss.backward()
    assert loss == 0 and not cloud.grad.any()


@both
def test_as_a_citizen_of_torch(name):
    assert check_op(LOSSES[name][0], clouds(5, 7), reference=LOSSES[name][1]).ok


@both
def test_compiles_as_one_graph(real_device, name):
    native, twin = LOSSES[name]
    compiled = torch.compile(native, fullgraph=True, dynamic=True, backend="aot_eager")
    for inputs in (clouds(5, 7), clouds(40, 9)):
        assert_agree(evaluate(compiled, inputs, real_device), evaluate(twin, inputs))


@both
def test_bits_repeat(device, name):
    inputs = clouds(900, 800)
    with deterministic():
        first, second = (evaluate(LOSSES[name][0], inputs, device) for _ in range(2))
    assert all(torch.equal(first[key], second[key]) for key in first)


@both
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_a_point_that_is_not_finite_shows_in_the_loss(backend, name, bad, side):
    inputs = [cloud.detach().to(backend) for cloud in clouds(40, 50)]
    inputs[side][1, 7, 2] = bad
    assert not LOSSES[name][0](*inputs).isfinite()


@both
def test_two_dtypes_are_promoted(name):
    pred, target = clouds(20, 30)
    loss = LOSSES[name][0]
    assert torch.equal(loss(pred.half(), target), loss(pred.half().float(), target))


def test_an_outlier_costs_the_gridding_loss_no_memory():
    pred, target = torch.full((1, 1, 3), 1000.0), torch.full((1, 1, 3), -1000.0)
    assert gridkit.gridding_loss(pred, target, 128).item() == pytest.approx(2 / 8 / 128003**3)


def test_the_gridding_loss_refuses_a_second_derivative():
    pred, target = clouds(5, 7)
    loss = gridkit.gridding_loss(pred, target, 4)
    (gradient,) = torch.autograd.grad(loss, pred, create_graph=True)
    with pytest.raises(NotImplementedError, match="differentiated once"):
        gradient.sum().backward()


def test_chamfer_memory_is_linear():
    script = """if True:
        import resource, torch, gridkit
        a, b = torch.rand(2, 1, 30_000, 3).requires_grad_()
        gridkit.chamfer_distance(a[:, :9], b[:, :9]).backward()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        gridkit.chamfer_distance(a, b).backward()
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert int(python("-c", script).stdout) < 50_000  # KiB. All the pairs would take 3,500,000.


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda a: gridkit.chamfer_distance(a, a[:, :0]), "points in both clouds"),
        (lambda a: gridkit.chamfer_distance(a, a[:1]), r"b of shape \[2, N, 3\]"),
        (lambda a: gridkit.chamfer_distance(a[0], a[0]), r"a\[None\]"),
        (lambda a: gridkit.gridding_loss(a[:0], a[:0], 4), "a point in either"),
        (lambda a: gridkit.gridding_loss(a, a, [4, 8], [1.0]), "alphas for each"),
        (lambda a: gridkit.GriddingLoss([]), "at least one scale"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(ValueError, match=words):
        call(torch.rand(2, 5, 3))


@pytest.mark.gpu
@both
def test_no_wait_for_the_gpu(name):
    native, twin = LOSSES[name]
    inputs = [cloud.detach() for cloud in clouds(50, 70)]
    on_gpu = [cloud.cuda() for cloud in inputs]
    leaves = [cloud.clone().requires_grad_() for cloud in on_gpu]
    assert_agree(without_synchronising(native, leaves), twin(*inputs))
    assert all(leaf.grad.any() for leaf in leaves)
    assert_agree(captured(native, [cloud * 2 for cloud in on_gpu], inputs), twin(*inputs))


@pytest.mark.parametrize(("dtype", "far"), [(torch.float32, 2.0**21), (torch.float64, -(2.0**40))])
def test_the_gridding_loss_is_the_same_far_from_the_origin(backend, dtype, far):
    """Quarters of a cell can be moved that far without rounding."""
    near = [(torch.randint(1, 20, (2, count, 3)) / 4).to(dtype) for count in (200, 300)]
    loss = partial(gridkit.gridding_loss, scales=2)
    found = evaluate(loss, [(cloud + far).requires_grad_() for cloud in near], backend)
    assert_agree(found, evaluate(loss, [cloud.requires_grad_() for cloud in near]))
