"""What the CPU runs for an operator that exists only on a GPU: cuDNN's, and fused attention.

Each takes the operator's arguments by name, and returns as many of its first results as mean the
same on any device.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Counterpart = Callable[[SimpleNamespace], Any]
aten = torch.ops.aten
_BILINEAR_WITH_ZEROS = 0, 0, True  # The only sampling that cuDNN has. It aligns the corners.


def _gradients(
    forward: Callable[[], Sequence[Tensor]], inputs: list[Tensor], seeds: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    def differentiate() -> tuple[Tensor, ...]:
        for x in inputs:
            x.requires_grad_()
        outputs = forward()
        given = [
            torch.zeros_like(out) if seed is None else seed
            for out, seed in zip(outputs, seeds, strict=False)
        ]
        return torch.autograd.grad(outputs, inputs, given)

    # Autograd is off inside an operator, but only for that thread.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(differentiate).result()


def _batch_norm(a: SimpleNamespace) -> Any:
    state = a.weight, a.bias, a.running_mean, a.running_var
    momentum = a.exponential_average_factor
    return aten.native_batch_norm(a.input, *state, a.training, momentum, a.epsilon)


def _batch_norm_backward(a: SimpleNamespace) -> Any:
    state = a.weight, a.running_mean, a.running_var, a.save_mean, a.save_var
    arguments = a.grad_output, a.input, *state, True, a.epsilon, [True] * 3
    return aten.native_batch_norm_backward(*arguments)


def _convolution(a: SimpleNamespace) -> Any:
    is_transposed = hasattr(a, "output_padding")
    extra = a.output_padding if is_transposed else [0] * len(a.stride)
    window = a.stride, a.padding, a.dilation, is_transposed, extra, a.groups
    return aten.convolution(a.self, a.weight, getattr(a, "bias", None), *window)


def _recurrent(a: SimpleNamespace) -> Any:
    cell = getattr(torch, ("rnn_relu", "rnn_tanh", "lstm", "gru")[a.mode])
    has_biases = a.weight_stride0 >= 4
    state = a.hx if a.cx is None else (a.hx, a.cx)
    layers = state, a.weight, has_biases, a.num_layers, 0.0, a.train, a.bidirectional
    if a.batch_sizes:
        return cell(a.input, torch.tensor(a.batch_sizes, device="cpu"), *layers)
    return cell(a.input, *layers, a.batch_first)


def _recurrent_backward(a: SimpleNamespace) -> Any:
    states = [x for x in (a.input, a.hx, a.cx) if x is not None]
    seeds = a.grad_output, a.grad_hy, a.grad_cy
    return _gradients(lambda: _recurrent(a), [*states, *a.weight], seeds)


def _attention(a: SimpleNamespace) -> list[Tensor]:
    mask, scale = getattr(a, "attn_bias", None), a.scale
    if a.is_causal and a.query.shape[-2] != a.key.shape[-2]:
        raise ValueError("the back ends align such a mask in different ways")
    inputs = a.query, a.key, a.value
    options = {"is_causal": a.is_causal, "scale": scale, "enable_gqa": True}
    return [aten._scaled_dot_product_attention_math(*inputs, mask, **options)[0]]


def _attention_backward(a: SimpleNamespace) -> Any:
    seed = a.grad_out if hasattr(a, "grad_out") else a.grad_out_
    if not all(getattr(a, "grad_input_mask", [True])[:3]):
        raise ValueError("the missing results would shift the others")
    return _gradients(lambda: _attention(a), [a.query, a.key, a.value], [seed])


def _ctc_loss(a: SimpleNamespace) -> Any:
    lengths = a.input_lengths, a.target_lengths
    return aten._ctc_loss(a.log_probs, a.targets, *lengths, a.blank, a.zero_infinity)[0]


_COUNTERPARTS: dict[str, Counterpart] = {
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "cudnn_convolution": _convolution,
    "cudnn_convolution_transpose": _convolution,
    "cudnn_convolution_relu": lambda a: _convolution(a).relu(),
    "cudnn_convolution_add_relu": lambda a: (
        _convolution(a) + a.z * (1 if a.alpha is None else a.alpha)
    ).relu(),
    "cudnn_grid_sampler": lambda a: aten.grid_sampler_2d(a.self, a.grid, *_BILINEAR_WITH_ZEROS),
    "cudnn_grid_sampler_backward": lambda a: aten.grid_sampler_2d_backward(
        a.grad_output, a.self, a.grid, *_BILINEAR_WITH_ZEROS, [True, True]
    ),
    "cudnn_affine_grid_generator": lambda a: functional.affine_grid(
        a.theta, [a.N, a.C, a.H, a.W], align_corners=True
    ),
    "cudnn_affine_grid_generator_backward": lambda a: aten.affine_grid_generator_backward(
        a.grad, [a.N, a.C, a.H, a.W], True
    ),
    "_cudnn_ctc_loss": _ctc_loss,
    "_cudnn_rnn": _recurrent,
    "_cudnn_rnn_backward": _recurrent_backward,
}
for _back_end in ("cudnn", "flash", "efficient"):
    _COUNTERPARTS[f"_scaled_dot_product_{_back_end}_attention"] = _attention
    _COUNTERPARTS[f"_scaled_dot_product_{_back_end}_attention_backward"] = _attention_backward


def of(name: str) -> Counterpart | None:
    return _COUNTERPARTS.get(name.removeprefix("aten::"))
