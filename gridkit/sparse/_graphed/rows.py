"""The numbers of rows in one padded run, and what must hold for its result to be right."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gridkit.sparse._graphed.refusals import Refusal

if TYPE_CHECKING:
    from gridkit.sparse._graphed.learning import Lesson

# Gets the report of a replay, and each source's count.
Condition = Callable[[Sequence[int], Sequence[int]], bool]


@dataclass(eq=False)
class Rows:
    number: int  # Among the sources.
    capacity: int
    count: Tensor  # Without axes, on the GPU.
    watched: int  # The count in the eager call.

    @functools.cached_property
    def is_spare(self) -> Tensor:
        return torch.arange(self.capacity, device=self.count.device) >= self.count


class Ledger:
    """All that the host has to know of a replay goes into one report, which it reads at the end."""

    def __init__(self, lesson: "Lesson", input_counts: Tensor) -> None:
        self._sources, self._answers = list(lesson.sources), list(lesson.answers)
        self.rows: list[Rows] = []  # For each source so far.
        self.count_places: list[int] = []  # In the report.
        self.conditions: list[Condition] = []
        self._parts: list[Tensor] = []
        for count in input_counts:
            self.add_rows("an input", count)

    def _differs(self) -> Refusal:
        return Refusal("other work than in the call before", "Let it do the same in every call.")

    def next_capacity(self, name: str) -> int:
        at = len(self.rows)
        if at >= len(self._sources) or self._sources[at].name != name:
            raise self._differs()
        return self._sources[at].capacity

    def add_rows(self, name: str, count: Tensor) -> Rows:
        capacity, at = self.next_capacity(name), len(self.rows)
        self.rows.append(Rows(at, capacity, count, self._sources[at].watched))
        self.count_places.append(self.note(count))
        return self.rows[-1]

    def repeat_rows(self, name: str, rows: Rows) -> None:
        """The next source is known to be the same as an earlier one."""
        self.next_capacity(name)
        self.rows.append(rows)
        self.count_places.append(self.count_places[rows.number])

    def next_answer(self) -> Any:
        if not self._answers:
            raise self._differs()
        return self._answers.pop(0)

    def note(self, number: Tensor) -> int:
        """Puts a number into the report, and returns its place."""
        self._parts.append(number.long().reshape(1))
        return len(self._parts) - 1

    def report(self, device: torch.device) -> Tensor:
        return torch.cat(self._parts) if self._parts else torch.zeros(1, device=device).long()

    def expect(self, number: Tensor, value: int) -> None:
        place = self.note(number)
        self.conditions.append(lambda report, _: report[place] == value)

    def expect_no_row(self, row: Tensor, among: int) -> None:
        """A kernel's first rejected row of so many must be -1, or a spare one."""
        place, rows = self.note(row), self.of_size(among)
        if rows is None:
            self.conditions.append(lambda report, _: report[place] < 0)
            return
        at, factor = rows.number, among // rows.capacity
        self.conditions.append(lambda report, counts: not 0 <= report[place] < counts[at] * factor)

    def expect_count(self, rows: Rows, holds: Callable[[int], bool]) -> None:
        at = rows.number
        self.conditions.append(lambda _, counts: holds(counts[at]))

    def of_size(self, size: int) -> Rows | None:
        """An axis may be a multiple of a capacity. Each row then has so many entries in a row."""
        found = {rows for rows in self.rows if size and size % rows.capacity == 0}
        if len(found) > 1 or any(size % rows.capacity**2 == 0 for rows in found):
            raise Refusal("an axis that joins two axes of rows")
        return found.pop() if found else None

    def row_axes(self, tensor: Tensor) -> list[int]:
        return [axis for axis, size in enumerate(tensor.shape) if self.of_size(size)]

    def length(self, size: int) -> Tensor | int:
        """How much of an axis of this size is in use."""
        rows = self.of_size(size)
        return (
            size if rows is None else rows.count.clamp(max=rows.capacity) * (size // rows.capacity)
        )

    def spare(self, tensor: Tensor, axes: Sequence[int] | None = None) -> Tensor | None:
        """A mask that broadcasts to the tensor, of what is spare along these axes or along any."""
        masks = []
        for axis in self.row_axes(tensor):
            rows = self.of_size(size := tensor.shape[axis])
            if rows is not None and (axes is None or axis in axes):
                each = rows.is_spare[:, None].expand(-1, size // rows.capacity)
                masks.append(each.reshape(size, *[1] * (tensor.dim() - axis - 1)))
        return functools.reduce(operator.or_, masks) if masks else None

    def filled(self, tensor: Tensor, value: float, axes: Sequence[int] | None = None) -> Tensor:
        spare = self.spare(tensor, axes)
        return tensor if spare is None else tensor.masked_fill(spare, value)
