"""Decisions and checks that also hold in a traced graph, which knows neither values nor counts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gridkit.sparse._ops.marks import mark_of

is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", lambda: False)


def is_known(condition: Any) -> bool:
    """For a comparison of sizes that allows a short cut. False where a trace cannot tell."""
    if not torch.compiler.is_compiling():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # Slow to import.

    return statically_known_true(condition)


def are_known_equal(one: Any, other: Any) -> bool:
    """The same for two shapes, either of which may be None."""
    if one is None or other is None or not torch.compiler.is_compiling():
        return bool(one == other)
    return len(one) == len(other) and all(is_known(a == b) for a, b in zip(one, other, strict=True))


def least(coords: Tensor, of_none: int) -> Tensor:
    """Of each column. `of_none` is the result without rows, and no value may exceed it."""
    # Not always, as `graphed` cannot put a row after its spare ones.
    if torch.compiler.is_compiling() or coords.shape[0] == 0:
        coords = torch.nn.functional.pad(coords, (0, 0, 0, 1), value=of_none)
    return coords.amin(0)


def refuse_export(what: str, instead: str) -> None:
    """For a list with an item for each cloud, where the data gives their number."""
    if is_exporting():
        raise RuntimeError(
            f"{what}: expected a fixed number of clouds for an export, found one that depends on "
            f"the coordinates.\n{instead}"
        )


def unless(wrong: Tensor, value: Tensor, expected: str, found: Callable[[], str]) -> Tensor:
    """`value`, or a ValueError if any of `wrong` is true. A graph says only what was expected.

    The caller must go on with the result, or a compiler would drop the check.
    """
    if torch.compiler.is_compiling():
        checked: Tensor = torch.ops.gridkit.sparse_unless(value, wrong.any(), expected)
        return checked
    if wrong.any():
        raise ValueError(f"{expected}, found {found()}")
    return value


def changes(tensor: Tensor) -> int | None:
    """A number that is the same for as long as the tensor is not changed in place, if one exists.

    A traced tensor's differs from every other trace's, and from those of eager code.
    """
    if torch.compiler.is_dynamo_compiling():
        return -torch.ops.gridkit.sparse_mark(tensor).shape[0]  # type: ignore[no-any-return]
    if type(tensor) is not Tensor and torch.compiler.is_compiling():
        return -mark_of(tensor)
    return None if tensor.is_inference() else tensor._version
