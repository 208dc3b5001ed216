"""Lets a drop-in's tensor be an argument or a result of an exported model.

torch's pytree functions take it apart into its features and its coordinates.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gridkit.sparse.engine import FeatureHolder

# The attribute of a tensor that is only its parts: torch puts anything in the leaves' places.
LOOSE = "_loose_parts"


class _Context(list[Any]):
    """Compares and is saved as a plain list. It also remembers the tensor, with its caches."""

    source: Any
    coords: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def loose(kind: type[Any], features: Any, coords: Any, *settings: Any) -> Any:
    made = object.__new__(kind)
    setattr(made, LOOSE, (features, coords, *settings))
    return made


def _are_equal(one: Any, other: Any) -> bool:
    if type(one) is not Tensor or type(other) is not Tensor or one.is_meta or other.is_meta:
        return False
    return torch.equal(one, other.to(one.device))


def _plain(kind: type, setting: Any) -> Any:
    if isinstance(setting, torch.SymInt):
        raise TypeError(
            f"{kind.__name__}: expected fixed sizes in a result of an exported model, found one "
            "that is computed from the data.\nReturn its features and its coordinates."
        )
    setting = setting.tolist() if hasattr(setting, "tolist") else setting
    return [_plain(kind, n) for n in setting] if isinstance(setting, (list, tuple)) else setting


def register(
    kind: type[FeatureHolder],
    name: str,
    keys: tuple[str, str],
    parts: Callable[[Any], tuple[Any, ...]],
    make: Callable[..., Any],
    keeps_coords: bool = True,
) -> None:
    """`make(features, *parts(x))` gives a new tensor like `x`. The coordinates are the first part.

    `keys` are the attributes for the two leaves. If it `keeps_coords`, the second can be assigned.
    """

    def flatten(x: Any) -> tuple[list[Any], list[Any]]:
        if LOOSE in vars(x):
            features, coords, *settings = vars(x)[LOOSE]
            return [features, coords], settings
        coords, *settings = parts(x)
        context = _plain(kind, settings)
        if not torch.compiler.is_compiling():
            context = _Context(context)
            context.source, context.coords = x, coords
        return [x._held, coords], context

    def flatten_with_keys(x: Any) -> tuple[list[tuple[Any, Any]], list[Any]]:
        leaves, context = flatten(x)
        return list(zip(map(pytree.GetAttrKey, keys), leaves, strict=True)), context

    def unflatten(leaves: Any, context: list[Any]) -> Any:
        features, coords = leaves
        if isinstance(context, _Context) and (
            coords is context.coords or _are_equal(coords, context.coords)
        ):
            made = context.source._holding(features)
            if keeps_coords:
                setattr(made, keys[1], coords)
            return made
        if isinstance(features, Tensor) and isinstance(coords, Tensor):
            return make(features, coords, *context)
        return loose(kind, features, coords, *context)

    pytree.register_pytree_node(
        kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
    )
