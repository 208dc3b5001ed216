"""Lets FSDP2, DDP, Lightning and their like find the features inside a sparse tensor.

They look into tuples, dicts and dataclasses, and into nothing else. What they miss gets no hooks,
and so no gradients. A holder is therefore a dataclass too, with two fields of its own.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


def _accepting_fields(init: Callable[..., None]) -> Callable[..., None]:
    """dataclasses.replace calls the class with the fields, whatever its own arguments are."""

    @functools.wraps(init)
    def initialise(self: "FeatureHolder", *args: Any, **options: Any) -> None:
        if "_rest" in options:
            self._rest, self._box = options["_rest"], options["_box"]
        else:
            init(self, *args, **options)

    return initialise


class _Rest:
    """A holder's attributes, in a form that nobody looks into."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        self.attributes = attributes


@dataclasses.dataclass(eq=False)
class _Box:
    features: Tensor

    def __iter__(self) -> Iterator[Tensor]:
        """Lightning prefers this to the fields, and would take the rows for the batch size."""
        return iter(())


@dataclasses.dataclass(init=False, repr=False, eq=False, match_args=False)
class _Fields:
    _rest: _Rest
    _box: _Box


class FeatureHolder(_Fields):
    _FEATURES: ClassVar[str]  # The attribute that holds them.

    def __init_subclass__(cls, is_a_pytree: bool = False, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = _accepting_fields(cls.__init__)  # type: ignore[method-assign]
        if torch.__version__ < "2.13" and not is_a_pytree:  # There FSDP2 looks into pytrees only.
            pytree.register_pytree_node(
                cls,
                lambda holder: ([holder._held], holder),
                lambda leaves, holder: holder._holding(*leaves),
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Lightning copies a dataclass to convert it, and lists the fields in `memo` to spare them.

        That must spare what they stand for too: torch cannot copy features that have a graph.
        """
        if isinstance(next(iter(memo.values()), None), _Rest):
            return self._holding(self._held)
        return copy._reconstruct(self, memo, *self.__reduce_ex__(4))  # type: ignore[attr-defined]

    @property
    def _held(self) -> Tensor:
        features: Tensor = getattr(self, self._FEATURES)
        return features

    def _holding(self, features: Tensor) -> "FeatureHolder":
        return dataclasses.replace(self, _box=_Box(features))

    @property
    def _box(self) -> _Box:
        return _Box(self._held)

    @_box.setter
    def _box(self, box: _Box) -> None:
        setattr(self, self._FEATURES, box.features)

    @property
    def _rest(self) -> _Rest:
        return _Rest(dict(vars(self)))

    @_rest.setter
    def _rest(self, rest: _Rest) -> None:
        vars(self).update(rest.attributes)
