"""What FlexGEMM's functions share: features, their coordinates, and the shape of their grid."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from torch import Tensor

from gridkit.compat._names import advice
from gridkit.native import arguments
from gridkit.sparse import engine
from gridkit.sparse.engine import COORDINATE_LIMIT, Integers, Sites


class OnlyApply(type):
    """Of the stand-ins for autograd Functions, whose other methods say that they are missing."""

    if not TYPE_CHECKING:

        def __getattr__(cls, name: str) -> NoReturn:
            raise AttributeError(advice("flexgemm", f"{cls.__name__}.{name}"))


def checked_shape(where: str, shape: Sequence[int]) -> tuple[int, Integers]:
    """The number of clouds and the three sides."""
    if not isinstance(shape, (tuple, list)) or len(shape) != 5:
        raise ValueError(
            f"{where}: expected a shape of five integers, found {shape!r}.\n"
            "Pass torch.Size([batch size, channels, W, H, D])."
        )
    clouds, _, *sides = arguments.integers(where, "shape", shape, 5, 0, COORDINATE_LIMIT)
    return clouds, tuple(sides)


def check_coords(where: str, name: str, coords: Tensor) -> None:
    engine.check_coords(where, name, coords)
    arguments.shaped(where, name, coords, "N", 4)


def check_rows(where: str, feats: Tensor, coords: Tensor) -> None:
    arguments.tensor(where, "feats", feats)
    arguments.floats(where, "feats", feats, "N", "C")
    check_coords(where, "coords", coords)
    engine.check_row_count(where, "feats", feats, coords.shape[0], "coordinates")
    arguments.same_device(where, feats=feats, coords=coords)


def checked_sites(where: str, name: str, coords: Tensor, sides: Integers | None) -> Sites:
    try:
        cells = engine.checked_coords(coords, shape=sides, refuse_repeats=True)
    except engine.RepeatedSiteError as error:
        raise ValueError(
            f"{where}: expected distinct {name}, but {error.found}.\n"
            "Merge or remove such rows. FlexGEMM's result for them is left to chance."
        ) from None
    return engine.new_sites(cells, (1, 1, 1), shape=sides)
