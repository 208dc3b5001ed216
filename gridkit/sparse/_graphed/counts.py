"""What Python gets when it reads a number of rows in a padded run."""

import inspect
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from gridkit.sparse._graphed import refusals
from gridkit.sparse._graphed.refusals import Refusal
from gridkit.sparse._graphed.rows import Ledger, Rows

_AS_A_SIZE = "It can size a tensor, as in torch.zeros(n, 3), and it can be compared."
# This code is written for spare rows, and reads a capacity where a program would get a Count.
_KNOWING = tuple(
    refusals.GRIDKIT + part
    for part in ("native/", "sparse/", "compat/_spconv/tensor.py", "compat/_spconv/v1.py")
)
_GO_BETWEENS = (
    refusals.GRIDKIT + "sparse/_graphed/counts.py",
    refusals.GRIDKIT + "sparse/_graphed/padded.py",
    inspect.getfile(torch.overrides),
    inspect.getfile(torch.Tensor),
)


def is_asked_by_a_program() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename in _GO_BETWEENS:
        frame = frame.f_back
    return frame is None or not frame.f_code.co_filename.startswith(_KNOWING)


def counted(ledger: Ledger, size: int) -> "int | Count":
    rows = ledger.of_size(size)
    return size if rows is None else Count(ledger, rows, size // rows.capacity)


def used_as_a_number(*_: object) -> NoReturn:
    raise Refusal("arithmetic with a number of rows, which only the GPU knows", _AS_A_SIZE)


class Count(torch.SymInt):
    """A count times a factor. torch takes it for a size, as it does its own symbolic integers.

    A comparison gives what it gave in the eager call, and every replay checks that it still holds.
    """

    def __init__(self, ledger: Ledger, rows: Rows, factor: int) -> None:
        self._ledger, self.rows, self.factor = ledger, rows, factor

    @property
    def padded(self) -> int:
        return self.rows.capacity * self.factor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So `isinstance(count, int)` holds, as it does in an eager call."""
        return int

    def __repr__(self, *_: object) -> NoReturn:
        advice = "Return the number, and make the text outside the function."
        raise Refusal("text with a number of rows, which only the GPU knows", advice)

    __str__ = __format__ = __repr__

    def __mul__(self, other: object) -> Any:
        if isinstance(other, Count) or not isinstance(other, int) or other < 1:
            used_as_a_number()
        return Count(self._ledger, self.rows, self.factor * other)

    __rmul__ = __mul__

    def __bool__(self) -> bool:
        return self._compared(operator.ne, 0)

    def _compared(self, relation: Callable[[Any, Any], bool], other: object) -> bool:
        at, factor = self.rows.number, self.factor
        if type(other) is int and self._ledger.of_size(other) and not is_asked_by_a_program():
            return relation(self.padded, other)  # gridkit checks that two shapes agree.
        if isinstance(other, Count):
            other_at, other_factor = other.rows.number, other.factor
            answer = relation(self.rows.watched * factor, other.rows.watched * other_factor)
            self._ledger.conditions.append(
                lambda _, n: relation(n[at] * factor, n[other_at] * other_factor) == answer
            )
            return answer
        if isinstance(other, torch.Tensor):
            used_as_a_number()
        answer = bool(relation(self.rows.watched * factor, other))
        self._ledger.expect_count(self.rows, lambda n: relation(n * factor, other) == answer)
        return answer


def _comparison(relation: Callable[[Any, Any], bool]) -> Callable[[Count, object], bool]:
    return lambda count, other: count._compared(relation, other)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Count, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in ("add", "sub", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or"):
    setattr(Count, f"__{_name}__", used_as_a_number)
    setattr(Count, f"__r{_name}__", used_as_a_number)
for _name in ("index", "int", "float", "hash", "neg", "abs", "round", "ceil", "floor", "trunc"):
    setattr(Count, f"__{_name}__", used_as_a_number)
# Whatever else torch's class can do, it asks this for.
Count.node = property(used_as_a_number)
