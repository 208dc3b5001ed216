"""What is known of one kept call, beside its arguments."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

# A layout, whatever the sizes: the axes from the innermost, each with whether there are gaps
# between its items. An axis that is left out is expanded.
Pattern = list[tuple[int, bool]]


@dataclass
class Argument:
    number: int  # Among the tensors of the call's parcel.
    name: str
    is_guarded: bool  # The caller has made it contiguous, or has looked at its strides.


@dataclass
class Call:
    name: str
    location: str  # The user's line.
    site: str  # The file and the line of the call itself.
    inside: str = ""  # The autograd.Function or the operator that made it.
    definitions: dict[str, str] = field(default_factory=dict)  # Of a Function's two passes.
    binaries: list[str] = field(default_factory=list)
    arguments: list[Argument] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)  # Those among the arguments.
    # For each output that has had a gradient: its number, and a layout that the gradient came in.
    gradients: list[tuple[int, Pattern]] = field(default_factory=list)
    gradient_names: list[str] = field(default_factory=list)
    autocast: dict[str, str] = field(default_factory=dict)  # A dtype for each type of device.
    is_on_gpu: bool = False
    is_on_side_stream: bool = False
    is_on_other_gpu: bool = False  # Than the current one.
    has_returned: bool = False
    not_kept: str = ""  # Why its arguments are missing.

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Call":
        arguments = [Argument(**argument) for argument in fields["arguments"]]
        return replace(Call(**fields), arguments=arguments)

    def write(self, path: Path) -> None:
        """In one step, as the program may be ended at any time."""
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(path)


def pattern_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> Pattern:
    axes = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    pattern, dense = [], 1
    for axis in sorted(axes, key=strides.__getitem__):
        pattern.append((axis, strides[axis] != dense))
        dense = strides[axis] * shape[axis]
    return pattern + [(axis, False) for axis, size in enumerate(shape) if size <= 1]


def strides_of(shape: tuple[int, ...], pattern: Pattern) -> list[int]:
    strides, dense = [0] * len(shape), 1
    for axis, has_gaps in pattern:
        strides[axis] = dense + has_gaps
        dense = strides[axis] * max(shape[axis], 1)
    return strides
