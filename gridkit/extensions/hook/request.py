"""What gridkit asks of the hook, and how the hook tells what it repaired."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from gridkit.extensions.repair import Repair

VARIABLE = "_GRIDKIT_HOOK"


@dataclass(frozen=True)
class Request:
    arch_list: str = ""  # Empty: the build is for the CPU.
    repair: bool = False
    overlay: str | None = None  # The compatibility headers.
    # Only `gridkit install` gives these folders and files.
    objects: str | None = None
    repairs_file: str | None = None
    # pip unpacks an archive or a URL in this folder. The hook notes where, and stops the build.
    find_project_in: str | None = None

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        startup = str(Path(__file__).with_name("_startup"))
        search = [startup, *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
        root = str(Path(__file__).parents[3])  # The folder that holds gridkit.
        return {
            "PYTHONPATH": os.pathsep.join(dict.fromkeys(search)),
            VARIABLE: json.dumps({"prefix": sys.prefix, "root": root, "request": asdict(self)}),
        }

    def tell(self, repair: Repair) -> None:
        print(f"gridkit: repaired [{repair.name}] {repair.why}", file=sys.stderr, flush=True)
        if self.repairs_file:
            with open(self.repairs_file, "a") as file:
                print(json.dumps([repair.name, repair.why]), file=file)

    def told(self) -> list[Repair]:
        """One of each kind: pip runs setup.py several times."""
        if not self.repairs_file or not os.path.exists(self.repairs_file):
            return []
        reasons = dict(map(json.loads, Path(self.repairs_file).read_text().splitlines()))
        return [Repair(name, why, ("setup.py",)) for name, why in reasons.items()]

    @property
    def project_note(self) -> Path:
        assert self.find_project_in
        return Path(self.find_project_in, "project.txt")
