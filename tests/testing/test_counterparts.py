"""cross_check compares the operators that only a GPU has with what the CPU runs for them."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from gridkit.testing import _counterparts, cross_check


@pytest.mark.parametrize(("mode", "kind"), [(1, nn.RNN), (2, nn.LSTM), (3, nn.GRU)])
def test_those_of_rnns_give_what_the_layers_give(mode, kind):
    layer = kind(3, 4, 2, batch_first=True, bidirectional=True)
    x, hx, cx = (torch.randn(shape, requires_grad=True) for shape in [(2, 5, 3), *[(4, 2, 4)] * 2])
    states = [hx, cx] if kind is nn.LSTM else [hx]
    out, _ = layer(x, tuple(states) if kind is nn.LSTM else hx)
    seed = torch.randn_like(out)
    expected = torch.autograd.grad(out, [x, *states, *layer.parameters()], seed)
    named = SimpleNamespace(
        **{"input": x.detach(), "hx": hx.detach(), "cx": cx.detach() if mode == 2 else None},
        **{"weight": [w.detach() for w in layer.parameters()], "weight_stride0": 4, "mode": mode},
        **{"num_layers": 2, "train": True, "bidirectional": True, "batch_first": True},
        **{"batch_sizes": [], "grad_output": seed, "grad_hy": None, "grad_cy": None},
    )
    torch.testing.assert_close(_counterparts.of("aten::_cudnn_rnn")(named)[0], out)
    torch.testing.assert_close(_counterparts.of("aten::_cudnn_rnn_backward")(named), expected)


def on_gpu(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


def attention(back_end):
    with sdpa_kernel(back_end):
        inputs = [on_gpu(2, 2, 32, 64, dtype=torch.float16) for _ in range(3)]
        return F.scaled_dot_product_attention(*inputs, is_causal=True)


def packed():
    rows = nn.utils.rnn.pack_padded_sequence(on_gpu(5, 2, 3), [5, 3])
    return nn.GRU(3, 4, bias=False).cuda()(rows)[0].data


def ctc():
    targets, lengths = torch.tensor([1, 2, 3], dtype=torch.int32), ([6, 6], [2, 1])
    return F.ctc_loss(on_gpu(6, 2, 4).log_softmax(2), targets, *lengths)


def fused():
    x, weight, bias, z = (
        on_gpu(*shape).detach() for shape in [(2, 8, 6, 6), (8, 8, 3, 3), (8,), (2, 8, 4, 4)]
    )
    window = [1, 1], [0, 0], [1, 1], 1
    first = torch.cudnn_convolution_relu(x, weight, bias, *window)
    return first + torch.cudnn_convolution_add_relu(x, weight, z, 0.5, bias, *window)


CASES = {
    "LSTM": lambda: nn.LSTM(3, 4, 2, bidirectional=True).cuda()(on_gpu(5, 2, 3))[0],
    "packed GRU": packed,
    "grid_sample": lambda: F.grid_sample(
        on_gpu(2, 3, 5, 5), on_gpu(2, 4, 4, 2), align_corners=True
    ),
    "affine": lambda: torch.cudnn_affine_grid_generator(on_gpu(2, 2, 3), 2, 1, 4, 4),
    "ctc": ctc,
    "fused convolutions": fused,
    "cuDNN's attention": lambda: attention(SDPBackend.CUDNN_ATTENTION),
    "flash attention": lambda: attention(SDPBackend.FLASH_ATTENTION),
    "efficient attention": lambda: attention(SDPBackend.EFFICIENT_ATTENTION),
}


@pytest.mark.hardware
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu_they_are_checked_and_agree(name, tmp_path):
    if "attention" in name and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("fused attention needs 8.0")
    with cross_check(tmp_path) as counts:
        out = CASES[name]()
        if out.requires_grad:
            out.backward(torch.randn_like(out))
    left = [n for n in counts.unchecked if re.search("cudnn|attention", n)]
    assert not [n for n in left if not re.search("flatten_weight|_use_", n)]
