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
    """`torch.nn.init.kaiming_normal_` for a convolution's weight, whose fans torch misreads.

    They are `K * Cin / groups` in and `K * Cout` out, as in a dense convolution. That holds for a
    transposed layer too, where torch swaps the two.

    Args:
        tensor: The weight, `[K, Cin / groups, Cout]`. It is filled in place.
        a: The negative slope, for "leaky_relu".
        mode: "fan_in" or "fan_out".
        nonlinearity: As in torch.
        generator: As in torch.

    Returns:
        The same tensor.

    Examples:
        >>> layer = sparse.Conv3d(16, 32, 3)
        >>> sparse.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu").shape
        torch.Size([27, 16, 32])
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
