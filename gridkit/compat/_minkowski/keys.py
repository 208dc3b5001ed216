"""The keys by which a coordinate manager names its sets of sites, and their strides."""

import operator
from dataclasses import dataclass
from typing import Any

from gridkit.compat._minkowski.regions import checked_dimension
from gridkit.compat._names import Explains
from gridkit.sparse.engine import Integers

_NOT_SET = -1  # The stride, on every axis, of a key that names no sites yet.


@dataclass(frozen=True)
class CoordinateMapKey(Explains):
    """Made from a number of columns, it is blank: a function then sets it to its output's key."""

    _LIBRARY = "MinkowskiEngine"

    _stride: Any  # A stride for each axis, once __post_init__ has run.
    _name: str = ""

    def __post_init__(self) -> None:
        given = self._stride
        if isinstance(given, int):
            given = [_NOT_SET] * checked_dimension("CoordinateMapKey", given - 1)
        object.__setattr__(self, "_stride", tuple(map(int, given)))

    def get_tensor_stride(self) -> list[int]:
        return self.get_key()[0]

    def get_key(self) -> tuple[list[int], str]:
        if not self.is_key_set():
            raise ValueError(
                "CoordinateMapKey: expected a key that is set, found a blank one.\n"
                "Give it to a function as the output's key first."
            )
        return list(self._stride), self._name

    def get_coordinate_size(self) -> int:
        return len(self._stride) + 1

    def is_key_set(self) -> bool:
        return _NOT_SET not in self._stride

    def set_key(self, tensor_stride: Any, string_id: str | None = None) -> None:
        """Also takes the pair that `get_key` returns."""
        if string_id is None:
            tensor_stride, string_id = tensor_stride
        if self.is_key_set():  # Its manager could no longer find it.
            raise ValueError(
                f"CoordinateMapKey: expected a blank key, found {self.get_key()}.\n"
                f"Make one with CoordinateMapKey({self.get_coordinate_size()})."
            )
        object.__setattr__(self, "_stride", tuple(map(int, tensor_stride)))
        object.__setattr__(self, "_name", string_id)


def coarser_stride(stride: Integers, step: Integers) -> Integers:
    return tuple(map(operator.mul, stride, step))


def finer_stride(where: str, stride: Integers, step: Integers) -> Integers:
    if 0 in stride or 0 in step or any(map(operator.mod, stride, step)):
        raise ValueError(
            f"{where}: expected a tensor_stride that is a multiple of {list(step)}, found "
            f"{list(stride)}.\nSay how coarse the input is, with SparseTensor(..., tensor_stride=)."
        )
    return tuple(map(operator.floordiv, stride, step))
