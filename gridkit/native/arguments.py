"""Checks of arguments, with errors that say what was expected and what was found.

isinstance gets tuples, as torch 2.5 cannot trace a union of types.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def tensor(where: str, name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(
            f"{where}: expected {name} to be a tensor, found {type(value).__name__}.\n"
            "Convert it with torch.as_tensor."
        )
    if value.is_nested or value.layout != torch.strided:
        found = "a nested tensor" if value.is_nested else value.layout
        advice = "Pad it with rows of zeros." if value.is_nested else "Use .to_dense()."
        raise TypeError(f"{where}: expected {name} to be dense, found {found}.\n{advice}")
    # torch would drop the tangent without a word, and report a derivative of zero.
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None:
        raise NotImplementedError(
            f"{where}: forward-mode derivatives are not supported, and {name} carries one.\n"
            "Use backward() or torch.autograd.grad."
        )


def floats(where: str, name: str, value: torch.Tensor, *axes: int | str) -> None:
    """An axis is a size that it must have, or the letter by which the docs call it."""
    if value.dtype not in FLOATS:
        raise TypeError(
            f"{where}: expected {name} in float32, float64, float16 or bfloat16, found "
            f"{value.dtype}.\nConvert it with .float()."
        )
    shaped(where, name, value, *axes)


def holds(condition: Any) -> bool:
    """For a check of sizes. What a trace cannot tell is asserted when its graph runs."""
    if condition is True or not torch.compiler.is_compiling() or torch.__version__ < "2.11":
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_true  # Slow to import.

    if not guard_or_true(condition):
        return False
    torch._check(condition)
    return True


def _fits(shape: torch.Size, axes: tuple[int | str, ...]) -> bool:
    if len(shape) != len(axes):
        return False
    for place, axis in enumerate(axes):  # Every layer comes here, and all() is twice as slow.
        if not isinstance(axis, str) and not holds(axis == shape[place]):
            return False
    return True


def shaped(where: str, name: str, value: torch.Tensor, *axes: int | str) -> None:
    if _fits(value.shape, axes):
        return
    advice = "Reshape or permute it."
    if value.dim() == len(axes) - 1 and axes[0] == "B":
        advice = f"For a single item, pass {name}[None]."
    elif "features" in name and value.dim() == len(axes) == 2 and isinstance(axes[0], str):
        advice = "The numbers of channels differ: check what the layer before returns."
    raise ValueError(
        f"{where}: expected {name} of shape [{', '.join(map(str, axes))}], found "
        f"{list(value.shape)}.\n{advice}"
    )


def same_device(where: str, /, **tensors: torch.Tensor | None) -> None:
    devices = {value.device for value in tensors.values() if value is not None}
    if len(devices) > 1:
        given = {name: value for name, value in tensors.items() if value is not None}
        found = ", ".join(f"{name} on {value.device}" for name, value in given.items())
        raise ValueError(f"{where}: expected one device, found {found}.\nMove them with .to().")


def integer(where: str, name: str, value: Any, low: int = 1, high: int = 2**24) -> int:
    """Takes Python and NumPy integers and integer tensors of one element."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        if isinstance(value, torch.Tensor) and torch.compiler.is_compiling() and value.numel() == 1:
            return integer(where, name, value.item(), low, high)  # index() would need its value.
        if isinstance(value, torch.Tensor) and torch._C._is_tracing():
            raise RuntimeError(
                f"{where}: torch.jit.trace would fix {name}, which comes from a tensor or its "
                "shape.\nPass a Python integer, or use torch.export or torch.compile."
            )
        try:
            value = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
        except TypeError:
            raise TypeError(
                f"{where}: expected {name} to be an integer, found {value!r}."
            ) from None
    if not (holds(value >= low) and holds(value <= high)):
        raise ValueError(f"{where}: expected {name} from {low} to {high:,}, found {value:,}.")
    result: int = value
    return result


def integers(
    where: str, name: str, value: Any, count: int, low: int = 1, high: int = 2**24
) -> tuple[int, ...]:
    """One integer for all axes, or one for each."""
    several = isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
    values: Sequence[Any] = list(value) if several else [value] * count
    if len(values) != count:
        raise ValueError(
            f"{where}: expected {name} to be an integer or {count} of them, found {value!r}."
        )
    return tuple(integer(where, name, item, low, high) for item in values)
