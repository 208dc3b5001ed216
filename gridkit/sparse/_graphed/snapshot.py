"""Tells whether the Python state that a graph was recorded from has changed since."""

import itertools
import operator
import pickle
import random
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from gridkit.sparse._graphed import values
from gridkit.sparse._graphed.reach import Reach
from gridkit.sparse._graphed.refusals import Refusal

_ABSENT = object()


def _state_of(generator: Any) -> object:
    if isinstance(generator, itertools.count):
        return repr(generator)
    # The system's has no state, and never repeats.
    return object() if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)


def _refuse(found: str, where: str, advice: str = "Keep it outside the function.") -> NoReturn:
    raise RuntimeError(*Refusal(found, advice, where).args)


def _columns(rows: list[Any]) -> tuple[list[Any], list[Any]]:
    return [row[0] for row in rows], [row[1] for row in rows]


class Snapshot:
    """Each replay asks it, so it keeps flat lists, which Python compares without a loop of ours."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._sized = [entry[0] for entry in reach.collections + reach.sizes]
        self._sizes = list(map(len, self._sized))
        self._filled = [entry for entry in reach.collections if len(entry[0])]
        self._collections = [entry[0] for entry in self._filled]
        self._items, self._attributes = _columns(reach.items), _columns(reach.attributes)
        self._values = self._current()
        self._contents = [values.contents(array) for array, _ in reach.arrays]
        self._states = [_state_of(generator) for generator, _ in reach.generators]
        self._rewritten: set[int] = set()  # The places of the values that each call makes anew.

    def _current(self) -> list[object]:
        found = list(itertools.chain.from_iterable(self._collections))
        found += map(operator.getitem, *self._items)
        found += map(getattr, *self._attributes, itertools.repeat(_ABSENT))
        return found

    def _names(self) -> Iterator[str]:
        """For each of the values."""
        for collection, name, keys in self._filled:
            if keys is None:
                yield from itertools.repeat(name, len(collection))
            else:  # Only a module's own table has the bare name of a class.
                is_a_module = "_forward_hooks" in keys
                yield from (f"{name}.{key}" if is_a_module else f"{name}[{key!r}]" for key in keys)
        yield from (entry[2] for entry in self._reach.items + self._reach.attributes)

    def _replaced(self, current: list[object]) -> Iterator[int]:
        return itertools.compress(itertools.count(), map(operator.is_not, current, self._values))

    def _change(self, is_harmless: Callable[[int, object, object], bool]) -> str | None:
        reach = self._reach
        if (sizes := list(map(len, self._sized))) != self._sizes:
            at = list(map(operator.eq, sizes, self._sizes)).index(False)
            return str([*reach.collections, *reach.sizes][at][1])
        try:
            current = self._current()
        except (KeyError, ValueError):
            return "a name that was deleted"
        if any(map(operator.is_not, current, self._values)):
            for at in self._replaced(current):
                if not is_harmless(at, self._values[at], current[at]):
                    return next(itertools.islice(self._names(), at, None))
        for (array, name), contents in zip(reach.arrays, self._contents, strict=True):
            if values.contents(array) != contents:
                return name
        return None

    def change(self) -> str | None:
        """The name of something that has changed, if anything has."""

        def is_harmless(at: int, old: object, new: object) -> bool:
            return values.are_alike(old, new, (lambda *_: True) if at in self._rewritten else None)

        return self._change(is_harmless)

    def refuse_kept_arguments(self, arguments: Collection[Tensor]) -> None:
        """The graph's own copy of one would be overwritten by the next call's."""
        addresses = {tensor.untyped_storage().data_ptr() for tensor in arguments} - {0}
        for tensor, name in self._reach.on_gpu:
            has_memory = type(tensor) is Tensor and tensor.layout == torch.strided
            if has_memory and tensor.untyped_storage().data_ptr() in addresses:
                _refuse("an argument that is kept after the call", name)

    def refuse_changes(self, read: Collection[int]) -> None:
        """After one more run, which has `read` the tensors with these ids without making them.

        A replay runs no Python, so whatever each call changes would stand still.
        """

        def is_a_by_product(old: Tensor, new: Tensor) -> bool:
            return id(old) not in read or old.data_ptr() == new.data_ptr()

        name = self._change(lambda _, old, new: values.are_alike(old, new, is_a_by_product))
        if name is not None:
            _refuse("a list, a setting or a number that each call changes", name)
        for (generator, name), state in zip(self._reach.generators, self._states, strict=True):
            if _state_of(generator) != state:
                advice = "Pass them as a tensor on the GPU."
                _refuse("values from the CPU that change", name, advice)

    def allow_rewrites_since(self, earlier: "Snapshot") -> None:
        """A call outside the graph makes those anew too, as pruning does a module's weight."""
        current = earlier._current()
        fresh = {id(current[at]) for at in earlier._replaced(current)}
        self._rewritten = {at for at, value in enumerate(self._values) if id(value) in fresh}
