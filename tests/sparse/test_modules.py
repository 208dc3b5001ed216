"""torch's layers in a Sequential, and torch's hooks on sparse layers."""

import pytest
import torch
from torch import nn

from gridkit import sparse
from tests.sparse.networks import random_tensor

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("kind", [nn.Dropout1d, nn.Dropout2d, nn.Dropout3d])
def test_dropout_takes_channels_of_each_cloud(kind, real_device):
    x, net = random_tensor(100, 64, real_device), sparse.Sequential(kind(0.5))
    scales = [cloud.features for cloud in (net(x) / x).unbatch()]
    assert all((each == each[0]).all() and set(each[0].tolist()) == {0, 2} for each in scales)
    assert not torch.equal(scales[0][0], scales[1][0])
    assert torch.equal(net.eval()(x).features, x.features)


@pytest.mark.parametrize(
    ("layer", "advice"),
    [
        (nn.GroupNorm(2, 8), "sparse.GroupNorm"),
        (nn.InstanceNorm1d(8), "sparse.InstanceNorm"),
        (type("GroupNorm32", (nn.GroupNorm,), {})(2, 8), "sparse.GroupNorm"),
        (nn.MaxPool1d(2), "sparse.MaxPool"),
        (nn.Sequential(nn.ReLU(), nn.Dropout1d()), "directly"),
    ],
)
def test_a_layer_for_another_layout_is_refused_unless_it_is_meant(layer, advice):
    x = sparse.prune(x := random_tensor(100, 8), torch.arange(len(x.coords)) < 8)
    with pytest.raises(TypeError, match=f"{advice}.*plain_features=True"):
        sparse.Sequential(layer)(x)
    meant = sparse.Sequential(layer.eval(), plain_features=True)
    assert torch.equal(meant[:1](x).features, layer(x.features))
    del meant.plain_features  # As a model of an earlier release is pickled.
    assert torch.equal(meant(x).features, layer(x.features))


@pytest.mark.parametrize(
    "layer",
    [
        sparse.Conv3d(2, 3, 2, 2),
        sparse.GlobalAvgPool(),
        sparse.Sequential(sparse.Conv3d(2, 2, 3), sparse.BatchNorm(2), nn.ReLU()),
    ],
)
def test_backward_hooks_see_and_change_the_features_gradients(layer):
    x, seen = random_tensor(50, 2), []

    def gradients():
        out = layer(x)
        out = getattr(out, "features", out)
        return torch.autograd.grad(out.sin().sum(), x.features)[0], out.detach().cos()

    def double(module, grad_input, grad_output):
        seen.append((module, grad_output[0]))
        return (grad_input[0] * 2,)

    plain, of_output = gradients()
    with (
        layer.register_full_backward_hook(double),
        layer.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 4,)),
    ):
        torch.testing.assert_close(gradients()[0], plain * 8)
    torch.testing.assert_close(gradients()[0], plain)
    ((module, found),) = seen
    assert module is layer and torch.equal(found, of_output * 4)


def test_a_hook_for_all_modules_runs_and_levels_survive_it():
    net = sparse.Sequential(sparse.Conv3d(2, 2, 2, 2), sparse.ConvTranspose3d(2, 2, 2, 2))
    seen = []
    with nn.modules.module.register_module_full_backward_hook(lambda m, *_: seen.append(m)):
        net(random_tensor(50, 2)).features.sum().backward()
    assert seen == [net[1], net[0], net]
