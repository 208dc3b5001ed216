"""Carries what a function has written into its copy of the arguments over to the caller's own."""

import collections
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from gridkit.sparse._graphed import values
from gridkit.sparse._holder import FeatureHolder

KEPT_AS_THEY_ARE = type, types.FunctionType, types.ModuleType, nn.Module
Path = tuple[tuple[bool, Any], ...]  # From the arguments: whether by an attribute, and the key.
_ABSENT = object()


def follow(value: Any, path: Path) -> Any:
    for is_attribute, key in path:
        value = getattr(value, key) if is_attribute else value[key]
    return value


def _is_gridkits(value: object) -> bool:
    return type(value).__module__.startswith("gridkit.") or isinstance(value, FeatureHolder)


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, FeatureHolder):  # The rest of a sparse tensor is its sites and caches.
        return {value._FEATURES: value._held}
    table = values.attributes_of(value)
    if _is_gridkits(value) or isinstance(value, Tensor) or table is value:
        return {}
    slots = [key for key in values.slots_of(type(value)) if hasattr(value, key)]
    return (table or {}) | {key: getattr(value, key) for key in slots}


def _entries(value: Any) -> dict[Any, Any]:
    is_a_sequence = isinstance(value, values.SEQUENCES)
    return dict(enumerate(value) if is_a_sequence else value if isinstance(value, dict) else ())


def _difference(old: dict[Any, Any], new: dict[Any, Any]) -> tuple[dict[Any, Any], list[Any]]:
    put = {key: value for key, value in new.items() if old.get(key, _ABSENT) is not value}
    return put, [key for key in old if key not in new]


class Write(NamedTuple):
    target: Any
    kind: str
    put: Any
    removed: list[Any]

    def apply(self) -> None:
        target = self.target
        if self.kind == "array":
            target[... if isinstance(target, Tensor | np.ndarray) else slice(None)] = self.put
        elif self.kind == "sequence":
            target.clear()
            (target.update if isinstance(target, set) else target.extend)(self.put)
        elif self.kind == "entries":
            for key in self.removed:
                del target[key]
            for key, value in self.put.items():  # A Counter's `update` would add.
                target[key] = value
        else:  # The function's own assignment has been through any __setattr__ already.
            for key in self.removed:
                object.__delattr__(target, key)
            for key, value in self.put.items():
                object.__setattr__(target, key, value)


class Before:
    """All that a function could change in its arguments, other than tensors on a GPU."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.paths: dict[int, Path] = {}
        self._found: list[tuple[Any, dict[Any, Any], dict[str, Any], object]] = []
        pending: collections.deque[tuple[Any, Path]] = collections.deque()
        pending += [(args, ((False, 0),)), (kwargs, ((False, 1),))]
        while pending:
            value, path = pending.popleft()
            is_fixed = values.is_plain(value) or isinstance(value, KEPT_AS_THEY_ARE)
            if is_fixed or id(value) in self.paths or (isinstance(value, Tensor) and value.is_cuda):
                continue
            entries, attributes = _entries(value), _attributes(value)
            contents = values.contents(value) if isinstance(value, values.ARRAYS) else None
            self._found.append((value, entries, attributes, contents))
            self.paths[id(value)] = path
            if not isinstance(value, set | frozenset):
                pending += [(one, (*path, (False, key))) for key, one in entries.items()]
            pending += [(one, (*path, (True, key))) for key, one in attributes.items()]

    def writes(self) -> Iterator[Write]:
        for value, entries, attributes, contents in self._found:
            if contents is not None and values.contents(value) != contents:
                copy = value.clone() if isinstance(value, Tensor) else value.copy()
                yield Write(value, "array", copy, [])
            if any(changed := _difference(entries, _entries(value))):
                if isinstance(value, dict):
                    yield Write(value, "entries", *changed)
                else:
                    yield Write(value, "sequence", list(value), [])
            if any(changed := _difference(attributes, _attributes(value))):
                yield Write(value, "attributes", *changed)
