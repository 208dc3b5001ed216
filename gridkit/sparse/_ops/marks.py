"""Tells, while a graph is traced, whether a tensor has been changed in place.

torch.compile hides a tensor's count of changes, but shows the shape of an operator's fake result.
Nothing reads the result itself, so compilers drop the operator.
"""

import itertools

from torch import Tensor

from gridkit.native import library

_numbers = itertools.count(1)


def mark_of(fake: Tensor) -> int:
    """A new number for each traced tensor, and again after each change."""
    version, mark = getattr(fake, "_gridkit_mark", (None, 0))
    if fake.is_inference():
        return next(_numbers)
    if version != fake._version:
        mark = next(_numbers)
        fake._gridkit_mark = fake._version, mark  # type: ignore[attr-defined]
    return mark


library.define(
    "sparse_mark(Tensor tensor) -> Tensor",
    lambda tensor: tensor.new_empty(0, 0),
    lambda tensor: tensor.new_empty(mark_of(tensor), 0),
)
