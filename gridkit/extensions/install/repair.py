"""What the user is told of a repair."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Repair:
    name: str  # Of its kind, such as "at_check". docs/repairs.md lists them.
    why: str  # What was wrong, and what was done about it.
    files: tuple[str, ...] = ()  # Those that needed it, relative to the project.
    edited: bool = False  # Whether it changed those files, and so is in the patch.
