"""Registers operators with torch's dispatcher, as torch.ops.gridkit.*."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

_LIBRARY = torch.library.Library("gridkit", "FRAGMENT")


def save_tensors(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """Keeps the tensor arguments for the backward pass, and the others as `ctx.options`."""
    ctx.save_for_backward(*(arg for arg in inputs if isinstance(arg, torch.Tensor)))
    ctx.options = [arg for arg in inputs if not isinstance(arg, torch.Tensor)]


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    setup: Callable[..., None] | None = None,
) -> None:
    name = schema.partition("(")[0]

    # Without a rule, torch would only warn and go on with a gradient of zero.
    def refuse(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise NotImplementedError(
            f"gridkit.{name} has no derivative: gridkit's operators can be differentiated once.\n"
            "Detach the gradient, or drop create_graph=True."
        )

    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(name, kernel, device)
    torch.library.register_fake(f"gridkit::{name}", fake, lib=_LIBRARY)
    torch.library.register_autograd(
        f"gridkit::{name}", backward or refuse, setup_context=setup, lib=_LIBRARY
    )
