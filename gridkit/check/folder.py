"""The folder through which all the processes of a program share what they have kept."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gridkit.check.call import Call


@dataclass(frozen=True)
class Folder:
    """`calls` holds NAME.json for each kept call, and its arguments in NAME.case."""

    path: Path

    @property
    def calls(self) -> Path:
        return self.path / "calls"

    @property
    def enough(self) -> Path:
        """It exists once the program may be stopped."""
        return self.path / "enough"

    def kept(self) -> list[tuple[Path, Call]]:
        """In the order in which they were made."""
        files = [path for path in self.calls.glob("*.json") if path.stat().st_size]
        cases = {path: path.with_suffix(".case") for path in files}
        files.sort(key=lambda path: (cases[path] if cases[path].exists() else path).stat().st_mtime)
        return [(cases[path], Call.from_json(json.loads(path.read_text()))) for path in files]

    def note_surroundings(self, case: Path) -> None:
        """Apart from the case, which is made to be passed on, and must hold no secrets."""
        seen = {"argv": sys.argv, "environment": dict(os.environ)}
        case.with_suffix(".surroundings").write_text(json.dumps(seen))

    @staticmethod
    def surroundings(case: Path) -> dict[str, Any]:
        seen: dict[str, Any] = json.loads(case.with_suffix(".surroundings").read_text())
        return seen

    def progress_file(self) -> Path:
        """This process's. It names the call that is under way."""
        return self.path / f"{os.getpid()}.progress"

    def unfinished(self) -> list[list[str]]:
        """The name and the user's line of each call that a process did not return from."""
        lines = (path.read_text().partition("\n")[0] for path in self.path.glob("*.progress"))
        return [json.loads(line) for line in lines if line]

    def note_class(self, name: str) -> None:
        with open(self.path / "classes", "a") as file:
            print(name, file=file)

    def classes(self) -> list[str]:
        """Those that compiled extensions define."""
        path = self.path / "classes"
        return list(dict.fromkeys(path.read_text().split())) if path.exists() else []
