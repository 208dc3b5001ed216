"""The little of `cumm.tensorview` that carries NumPy arrays to and from spconv's voxelisers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gridkit.compat._names import Explains


class Tensor(Explains):
    _LIBRARY = "spconv"

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    @property
    def shape(self) -> list[int]:
        return list(self._array.shape)

    @property
    def ndim(self) -> int:
        return self._array.ndim

    def dim(self, axis: int) -> int:
        return int(self._array.shape[axis])

    def numpy(self) -> NDArray[Any]:
        return self._array.copy()

    def numpy_view(self) -> NDArray[Any]:
        return self._array

    def clone(self) -> "Tensor":
        return Tensor(self.numpy())

    def cpu(self) -> "Tensor":
        return self.clone()


def from_numpy(array: NDArray[Any]) -> Tensor:
    """Shares the array's memory."""
    if not isinstance(array, np.ndarray):
        raise TypeError(
            f"from_numpy: expected a NumPy array, found {type(array).__name__}.\n"
            "Convert it with numpy.asarray."
        )
    return Tensor(array)
