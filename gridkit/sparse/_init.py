"""Initialisers that know the layout of a sparse convolution's weight."""

from typing import Any

import torch
from torch import Tensor, nn

from gridkit.native import arguments


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: Any = "fan_in",
    nonlinearity: Any = "leaky_relu",
    generator: torch.Generator | None = None,
) -> Tensor:
    """`torch.nn.init.kaiming_normal_` for a weight `[K, Cin / groups, Cout]`, which it returns.

    The fans are those of a dense convolution: `K * Cin / groups` in, and `K * Cout` out.
    """
    if not isinstance(tensor, Tensor) or tensor.dim() != 3:
        is_tensor = isinstance(tensor, Tensor)
        found = list(tensor.shape) if is_tensor else type(tensor).__name__
        raise (ValueError if is_tensor else TypeError)(
            f"kaiming_normal_: expected a weight [K, Cin / groups, Cout], found {found}.\n"
            "Pass the .weight of a sparse convolution. For torch's layers, use torch.nn.init."
        )
    arguments.floats("kaiming_normal_", "a weight", tensor, "K", "Cin", "Cout")
    # torch reads the fans from [Cout, Cin / groups, K].
    nn.init.kaiming_normal_(tensor.permute(2, 1, 0), a, mode, nonlinearity, generator)
    return tensor
