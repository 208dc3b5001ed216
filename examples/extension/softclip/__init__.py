"""An example extension in the usual ATen style: softclip(x) = x / (1 + |x|)."""

from typing import Any

import torch
from torch import Tensor

from softclip import _C  # noqa: F401  Importing it registers the operators.


def _setup(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, gradient: Tensor) -> Tensor:
    return torch.ops.softclip.backward(gradient, *ctx.saved_tensors)


torch.library.register_autograd("softclip::forward", _backward, setup_context=_setup)


def softclip(x: Tensor) -> Tensor:
    return torch.ops.softclip.forward(x)
