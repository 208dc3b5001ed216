"""gridkit's own batch normalisation against torch's."""

import copy
import math

import pytest
import torch
from torch import nn

from gridkit import sparse
from tests.support.helpers import assert_agree


def assert_rounded(found, exact):
    """Two dictionaries, of which the second was computed in float64."""
    found = {name: value.cpu() for name, value in found.items()}
    assert_agree(found, {name: exact[name].to(value.dtype) for name, value in found.items()})


def on_a_line(features):
    rows = torch.arange(len(features))
    return sparse.SparseTensor(features, torch.stack([torch.zeros_like(rows), rows], 1))


def block(channels, relu=True, **options):
    """Ours, and torch's in float64, with the same parameters."""
    norm = sparse.BatchNorm(channels, **options)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    tail = [nn.ReLU()] if relu else []
    return sparse.Sequential(norm, *tail), copy.deepcopy(nn.Sequential(norm.bn, *tail)).double()


def results(out, features, network, gradient):
    found = torch.autograd.grad(out, [features, *network.parameters()], gradient.to(out.dtype))
    return dict(zip(["out", "features", "weight", "bias"], [out, *found], strict=False))


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False, "track_running_stats": False}]
)
def test_results_gradients_and_statistics_are_torchs(device, dtype, options, relu):
    ours, torchs = block(19, relu, **options)
    ours.to(device)
    if dtype == torch.float64:
        ours.double()
    for rows, training in ((519, True), (7, True), (60, False)):
        ours.train(training), torchs.train(training)
        features = torch.randn(19, rows).to(dtype).T.requires_grad_()
        exact, gradient = features.detach().double().requires_grad_(), torch.randn(rows, 19)
        gradient = gradient.to(dtype)
        out = ours(on_a_line(features).to(device)).features.cpu()
        assert out.dtype == dtype
        found = results(out, features, ours, gradient)
        assert_rounded(found, results(torchs(exact), exact, torchs, gradient))
    assert_rounded(ours[0].bn.state_dict(), torchs[0].state_dict())


@pytest.mark.parametrize("outlier", [0, 1e6])
def test_a_large_mean_costs_no_accuracy(device, outlier):
    features = torch.randn(3000, 4) + 1e5
    features[0] += outlier
    layer = sparse.BatchNorm(4, momentum=1.0, device=device)
    layer(on_a_line(features).to(device))
    assert_agree(layer.bn.running_var.cpu(), features.double().var(0).float())


@pytest.mark.parametrize("training", [False, True])
def test_second_derivatives(training):
    network = block(2)[0].double().train(training)
    features = torch.randn(6, 2, dtype=torch.float64, requires_grad=True)
    x = on_a_line(features)

    def run(features, weight):
        given = {"0.bn.weight": weight}
        return torch.func.functional_call(network, given, x.with_features(features)).features

    inputs = features, network[0].bn.weight
    assert torch.autograd.gradcheck(run, inputs)
    assert torch.autograd.gradgradcheck(run, inputs)
    plain = torch.autograd.grad(run(*inputs).square().sum(), inputs)
    traced = torch.autograd.grad(run(*inputs).square().sum(), inputs, create_graph=True)
    torch.testing.assert_close(traced, plain)


@pytest.mark.parametrize("name", ["0", "0.bn", "1"])
def test_no_hook_is_skipped(name):
    (ours, torchs), calls, features = block(3), [], torch.randn(9, 3)
    ours.get_submodule(name).register_forward_hook(lambda *_: calls.append(name))
    assert_agree(ours(on_a_line(features)).features, torchs(features.double()).float())
    assert calls == [name]


def test_a_later_call_does_not_disturb_a_backward_pass():
    layer, features = sparse.BatchNorm(1, eps=3.0).eval(), torch.randn(5, 1, requires_grad=True)
    outs = [layer(on_a_line(rows)).features for rows in (features, features[:1])]
    layer.train()(on_a_line(features.detach() * 9))
    assert torch.autograd.grad(outs[0].sum(), features)[0].unique() == 0.5
    assert torch.autograd.grad(outs[1].sum(), features)[0][0] == 0.5


def test_a_nan_passes_the_relu():
    out = block(1)[0].eval()(on_a_line(torch.tensor([[math.nan], [1.0]]))).features
    assert out.isnan().flatten().tolist() == [True, False]


def test_the_bits_do_not_depend_on_the_threads():
    network, before, found = block(24)[0], torch.get_num_threads(), []
    features, gradient = torch.randn(3000, 24, requires_grad=True), torch.randn(3000, 24)
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            out = network(on_a_line(features)).features
            found.append(results(out, features, network, gradient).values())
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *found))
