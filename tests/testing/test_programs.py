"""Small programs with the faults that no single call shows. Each marks its guilty line."""

import ctypes
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from gridkit.testing import CrossCheckError, DtypeError, cross_check, trace_dtypes


@pytest.fixture
def cat_ignores_strides():
    def cat(tensors, dim=0):
        dense = [x.as_strided(x.shape, torch.empty(x.shape).stride()) for x in tensors]
        return torch.cat(dense, dim, out=tensors[0].new_empty(0))

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("cat", cat, "CPU")
        yield


def detector(image):
    features = nn.functional.dropout(nn.Conv2d(3, 4, 3, padding=1)(image), 0.1).relu_()
    both = torch.cat([features, features * 2], 1)
    heads = [both.permute(0, 2, 3, 1), torch.empty(2, 5, 5, 1).uniform_()]
    return torch.cat(heads, 3).sum()  # guilty


def test_a_cat_that_is_wrong_for_a_permuted_tensor(cat_ignores_strides, tmp_path):
    with pytest.raises(CrossCheckError) as caught, cross_check(tmp_path / "new"):
        detector(torch.randn(2, 3, 5, 5))
    error = caught.value
    assert (error.operator, error.location.endswith("# guilty")) == ("aten.cat.default", True)
    assert "torch.float32 on cpu, shape [2, 5, 5, 8], strides [200, 5, 1, 25]" in str(error)
    tensors, dim = torch.load(error.path, weights_only=True)["args"]
    assert not torch.equal(
        torch.cat(tensors, dim), torch.cat([x.contiguous() for x in tensors], dim)
    )


def test_a_fault_in_an_operator_that_writes_in_place(tmp_path):
    @torch.library.custom_op("planted::double_", mutates_args=["x"])
    def double_(x: torch.Tensor) -> None:
        x.as_strided([x.numel()], [1]).mul_(2)

    values = torch.arange(6.0)
    with pytest.raises(CrossCheckError, match=r"planted\.double_") as caught, cross_check(tmp_path):
        double_(values[::2])
    (saved,) = torch.load(caught.value.path)["args"]
    assert (saved.tolist(), saved.stride()) == ([0, 2, 4], (2,))


def train(device, steps=2):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.Dropout()
    attention = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    net = nn.Sequential(*layers, nn.Flatten(2), attention, nn.Flatten(), nn.Linear(128, 5)).to(
        device
    )
    optimiser = torch.optim.Adam(net.parameters(), foreach=True)
    for _ in range(steps):
        images = torch.randn(4, 10, 10, 3, device=device).permute(0, 3, 1, 2)
        loss = nn.functional.cross_entropy(scores := net(images), scores.topk(2).indices[:, 1])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return loss.item()


def test_a_sound_training_run_passes_and_is_not_changed(real_device):
    with cross_check() as counts:
        loss = train(real_device)
    assert loss == pytest.approx(train(real_device), rel=1e-3)
    assert counts.checked > 100
    assert any("bernoulli" in name or "dropout" in name for name in counts.unchecked)


def test_a_recurrent_layers_workspace_is_not_compared():
    with cross_check() as counts:
        nn.LSTM(8, 4, 2, batch_first=True)(torch.randn(3, 5, 8))[0].sum().backward()
    assert counts.checked > 0


def transform(volume):
    volume, gain = volume - volume.mean(), torch.tensor(2.0, dtype=torch.float64)
    volume = volume * torch.from_numpy(np.hanning(volume.shape[-1]))  # guilty
    return (gain * volume).flip(-1)[None]


def test_a_transform_that_hands_float64_to_a_float32_network():
    net = nn.Sequential(nn.Conv3d(1, 2, 3), nn.ReLU())
    with pytest.raises(DtypeError, match="outside the model") as caught, trace_dtypes(net):
        net(transform(torch.randn(1, 4, 4, 4)))
    assert (caught.value.dtype, caught.value.location.endswith("# guilty")) == (torch.float64, True)
    assert not net._forward_pre_hooks


class Mish(nn.Module):
    """Its fast path for validation is an extension that writes float32 through a pointer."""

    def forward(self, x):
        if self.training:
            return (x.float() * nn.functional.softplus(x.float()).tanh()).to(x.dtype)
        values = (ctypes.c_float * x.numel()).from_buffer_copy(
            nn.functional.mish(x.float()).numpy()
        )
        return torch.frombuffer(values, dtype=torch.float32).view(x.shape)  # guilty


@torch.no_grad()
def test_an_activation_that_gives_float32_to_a_half_model_in_validation_only():
    net = nn.Sequential(nn.Linear(4, 4), nn.Sequential(Mish()), nn.Linear(4, 2)).half()
    x = torch.randn(3, 4).half()
    with trace_dtypes(net):
        assert net(x).dtype == torch.float16
        with pytest.raises(DtypeError) as caught:
            net.eval()(x)
    assert (caught.value.module, caught.value.dtype) == ("1.0 (Mish)", torch.float32)
    assert caught.value.location.endswith("# guilty")


def test_autocast_and_stated_dtypes_are_expected():
    net = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    with trace_dtypes(net), torch.autocast("cpu", torch.bfloat16):
        assert net(torch.randn(3, 4)).dtype == torch.bfloat16
    early = torch.randn(3, 4).double()
    with pytest.raises(DtypeError, match="before the tracing began"), trace_dtypes(net):
        net(early)
    with trace_dtypes(net[0].double(), [torch.float64]):
        assert net[0](early).dtype == torch.float64
