"""What gridkit asks of the hook, and how the hook tells what it saw and did."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gridkit.base import startup
from gridkit.base.findings import Word
from gridkit.extensions.install.repair import Repair


class Note(Word):
    REPAIR = "repair"  # Its name and its reason.
    REFUSAL = "refusal"  # A finding that stopped the build.
    JOBS = "jobs"  # How many compiled at once.
    FAILED = "failed"  # A compile or a link failed, which the project may hide.
    SWITCH = "switch"  # The name of a variable that the project read.
    VARIABLE = "variable"  # One that it may only have copied.
    INPUT = "input"  # A file that a compiler read.
    OPENED = "opened"  # A file or a folder that Python looked at, in the copy or for the project.
    SEARCHED = "searched"  # A folder for headers.
    DOUBT = "doubt"  # Why the build may depend on more than is noted.
    FOR_OTHER_GPUS = "for_other_gpus"  # An extension that may lack a planned GPU by its own choice.
    OVERRULED = "overruled"  # Architectures were replaced that this toolkit could have built.


@dataclass(frozen=True)
class Request:
    arch_list: str = ""  # Empty: the build is for the CPU.
    repair: bool = False
    overlay: str | None = None  # The compatibility headers.
    buildable: str = ""  # The list of all that the toolkit can build.
    cuda_homes: Sequence[str] = ()
    jobs: int = 1
    keep_architectures: bool = False  # Those of the project, exactly as it gives them.
    # Only `gridkit install` gives these folders and files.
    sources: str | None = None
    objects: str | None = None
    notes_file: str | None = None
    # pip unpacks an archive or a URL in this folder. The hook notes where, and stops the build.
    find_project_in: str | None = None

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        path = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
        return startup.variables("_GRIDKIT_HOOK", asdict(self), path)

    def note(self, kind: Note, *values: object) -> None:
        if self.notes_file:
            with open(self.notes_file, "a") as file:
                file.writelines(json.dumps([kind, value]) + "\n" for value in values)

    def noted(self, kind: Note) -> list[Any]:
        if not self.notes_file or not os.path.exists(self.notes_file):
            return []
        notes = map(json.loads, Path(self.notes_file).read_text().splitlines())
        return [value for found, value in notes if found == kind]

    def tell(self, repair: Repair) -> None:
        print(f"gridkit: repaired [{repair.name}] {repair.why}", file=sys.stderr, flush=True)
        self.note(Note.REPAIR, [repair.name, repair.why])

    def told(self) -> list[Repair]:
        """One of each kind: pip runs setup.py several times."""
        reasons = dict(self.noted(Note.REPAIR))
        return [Repair(name, why, ("setup.py",)) for name, why in reasons.items()]

    @property
    def project_note(self) -> Path:
        assert self.find_project_in
        return Path(self.find_project_in, "project.txt")
